"""`ps` and the plan in a terminal of 80 columns."""

import re

import pytest
from rich.cells import cell_len

from tests.support import write
from tests.support.rentals import PODGUARD, SLEEPS, podguard, run_job, start_job
from tests.support.terminals import Terminal

pytestmark = pytest.mark.slow


def on_80_columns(*words):
    with Terminal(*PODGUARD, *words) as terminal:
        assert terminal.finish() == 0, terminal.shown
    assert [line for line in terminal.lines if cell_len(line) > 80] == []
    return terminal.shown


def test_the_plan_fits_and_loses_no_word(two_clouds):
    two_clouds({}, {})
    write({"job.py": "", ".env": "", f"{'d' * 90}/.env": ""})
    words = ["run", "job.py", "--dry-run", "--prefer", "value", "--parallel", "2", "--"]
    words += ["\u6a21\u578b" * 30, "x" * 100]
    shown = re.sub(r"\s", "", on_80_columns(*words)).lower()
    assert [word for word in podguard(*words).stdout.lower().split() if word not in shown] == []


def test_ps_fits_and_keeps_ids_whole(cloud):
    cloud()
    process, run_id = start_job(SLEEPS, "--name", "n" * 64, "--", "--an-argument" * 9)
    batch = run_job("open('a', 'w')", "--each", f"n=1,{'2' * 50}", "--keep", "9m", "--", "{n}")
    assert re.search(rf"(?m)^{run_id} ", on_80_columns("ps", "--all"))
    assert f"outputs/{batch.report['id']}-2" in on_80_columns("ps", batch.report["id"])
    podguard("cancel", "--all"), process.communicate()
