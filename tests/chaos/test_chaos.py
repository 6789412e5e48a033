"""A quick set of chaos schedules, and proof that the judge notices each missing safeguard."""

import pytest

from podguard.sim.faces.vast import VastFace
from podguard.sim.faces.wire import Reply

from .harness import play
from .safeguards import SAFEGUARDS
from .schedules import Schedule, draw


@pytest.mark.parametrize("seed", range(0, 60, 5))
def test_a_schedule_breaks_no_promise(seed):
    assert play(draw(seed))[0] == []


def test_an_outbid_job_moves_on_although_its_log_cannot_be_read(monkeypatch):
    monkeypatch.setattr(VastFace, "_log", lambda *_: Reply(403, b"AccessDenied"))
    complaints, figures = play(Schedule("vast", spot=True, midway=("outbid",)))
    assert (complaints, figures["pods"]) == ([], 2)


@pytest.mark.parametrize("safeguard", SAFEGUARDS)
def test_each_safeguard_is_needed(safeguard):
    *_, schedule, complaint = SAFEGUARDS[safeguard]
    assert play(schedule)[0] == []
    assert complaint in " ".join(play(schedule, safeguard, 12 if "never" in complaint else 100)[0])
