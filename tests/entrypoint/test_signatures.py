"""Telling a GPU's fault from a job's own."""

import textwrap

import pytest

from podguard_entrypoint.rules import signatures

TRACEBACK = (
    'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    step()\n'
)
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
OWN_BUG = f"{TRACEBACK}KeyError: 'label'\n"
CHAIN = "\nDuring handling of the above exception, another exception occurred:\n\n"


@pytest.mark.parametrize(
    ("log", "blame"),
    [
        (TRACEBACK + ECC, "host"),
        (TRACEBACK + ECC + CHAIN + OWN_BUG, "host"),
        (f"{TRACEBACK}{ECC}{TRACEBACK}torch.distributed.elastic.ChildFailedError: \n", "host"),
        (textwrap.indent(TRACEBACK + ECC, "[rank1]: "), "host"),
        ("CUDA error 209: something\nAborted", "gpu"),
        (OWN_BUG, None),
        (f"{TRACEBACK}{ECC}recovered\n{OWN_BUG}", None),
        (f"sm_120 is not compatible with the current PyTorch installation.\n{OWN_BUG}", None),
        (f"{TRACEBACK}    check('no kernel image is available')\nValueError: bad\n", None),
        (f"{TRACEBACK}RuntimeError: CUDA error: device-side assert triggered\n", None),
        (ECC + "step\n" * 50, None),
    ],
)
def test_only_the_error_that_ended_the_job_counts(log, blame):
    cause = signatures.cause_of_death(log)
    assert (cause and cause.blame) == blame


@pytest.mark.parametrize("width", [7, 20, 41])
def test_a_line_may_be_wrapped_coloured_and_stamped(width):
    text = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
    lines = (text[start : start + width] for start in range(0, len(text), width))
    log = "".join(f"2026-01-02T03:04:05.678Z \x1b[31m{line}\x1b[0m\r\n" for line in lines)
    assert signatures.recognise(log)[0].blame == "gpu"
