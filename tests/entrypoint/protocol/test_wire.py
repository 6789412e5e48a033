"""Messages arrive as the types that were sent, on every Python that an image may have."""

import json

import pytest

from podguard_entrypoint.files.tree import Entry, Piece
from podguard_entrypoint.gate.facts import Build, Gpu, Library, Survey
from podguard_entrypoint.gate.report import Finding, Report
from podguard_entrypoint.protocol import calls, wire
from podguard_entrypoint.protocol.messages import Status, Usage

BUILD = Build("2.8.0", (12, 8), libraries=(Library("a.so", ((("sm_86",), 2),)),))
REPORT = Report(
    "pass",
    None,
    (Finding("gpu", "pass", "Fine."),),
    survey=Survey((Gpu("A", "sm_86"),), build=BUILD),
)


@pytest.mark.parametrize(
    "message",
    [
        Status(3, first_gate=REPORT, usage=Usage(1.5), output=b"\n\xff"),
        calls.Write("project", (Piece(Entry("a", 3), 0, 3),), False, b"a\nb"),
        calls.Go(),
    ],
    ids=lambda message: type(message).__name__,
)
def test_a_message_arrives_as_it_was_sent(message):
    assert wire.unpack(type(message), wire.pack(message)) == message


def test_what_lies_inside_has_its_type_again():
    status = wire.unpack(Status, wire.pack(Status(first_gate=REPORT)))
    assert status.first_gate.survey.build.libraries[0].path == "a.so"


@pytest.mark.parametrize("verb", calls.BY_VERB)
def test_the_types_of_every_call_can_be_read(verb):
    kind = calls.BY_VERB[verb]
    call = wire.decode(kind, dict.fromkeys(wire.field_types(kind)))
    assert call.verb == verb


def test_an_unknown_key_is_passed_over_and_a_missing_one_has_its_default():
    assert wire.unpack(Status, b'{"boots": 2, "of_a_later_release": 1}\n') == Status(boots=2)


def test_a_message_of_another_shape_is_a_value_error():
    with pytest.raises(ValueError, match="this is no"):
        wire.unpack(Status, b'{"usage": 7}\n')


@pytest.mark.parametrize(
    ("call", "verb", "fields"),
    [
        (calls.GetStatus(0, 0, None), "status", {"revision": 0, "wait": 0, "offset": None}),
        (calls.Dismiss(), "dismiss", {}),
        (
            calls.ListFiles("moved-to-volume", "t", 0),
            "listing",
            {"what": "moved-to-volume", "token": "t", "start": 0},
        ),
    ],
)
def test_the_calls_that_end_any_releases_pod_never_change(call, verb, fields):
    assert (call.verb, json.loads(wire.pack(call))) == (verb, fields)
