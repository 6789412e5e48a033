"""The driver probe against recordings, which `make test-gpu` adds to `tests/cases/drivers`."""

import json
import sys

from tests.support import ROOT, driver_answers, run
from tests.support.machines import card


def recorded_on(env):
    done = run(sys.executable, "-m", driver_answers.__name__, env=env, cwd=ROOT)
    return json.loads(done.stdout)


def test_the_probe_makes_the_same_facts_of_every_recording():
    stored = [json.loads(path.read_text()) for path in ROOT.glob("tests/cases/drivers/*.json")]
    simulated = [recorded_on(card(count=2, fault=f)) for f in ("", "ecc", "unknown-error")]
    for recording in stored + simulated:
        assert driver_answers.replay(recording) == recording["facts"]


def test_a_replay_follows_the_recorded_bytes():
    recording = recorded_on(card())
    (call,) = (call for call in recording["calls"] if call["function"] == "cuDriverGetVersion")
    call["after"]["0"] = (12040).to_bytes(4, "little").hex()
    assert (recording["facts"]["cuda"], driver_answers.replay(recording)["cuda"]) == (
        [13, 0],
        [12, 4],
    )
