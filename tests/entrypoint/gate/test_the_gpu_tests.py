"""`tests/gpu` must not waste a real card on a mistake of its own, so it is rehearsed here."""

import pytest

from tests.support import ROOT, run
from tests.support.machines import card, installed
from tests.support.packages import assembled, site_packages


@pytest.mark.heavy
@pytest.mark.slow
def test_they_pass_on_a_simulated_card_and_leave_nothing_in_the_tree():
    python = assembled(over=["cuda-torch"])
    tools = installed(
        "pytest", "_pytest", "pluggy*", "iniconfig*", "packaging*", "pygments*", "py.py"
    )
    for path in (*tools, *site_packages("frameworks").glob("onnxruntime*")):
        (next(python.parents[1].glob("lib/*/site-packages")) / path.name).symlink_to(path)
    env = {**card(90, "NVIDIA H100 80GB HBM3", count=2), "TEST_NEEDS_GPU": "1", "TEST_NO_SKIPS": ""}
    before = sorted(ROOT.glob("tests/cases/drivers/*"))
    only_a_card_can = "not (spinning or binary or triton)"
    done = run(
        python,
        "-m",
        "pytest",
        "-qs",
        "-p",
        "no:cacheprovider",
        "tests/gpu",
        "-k",
        only_a_card_can,
        env=env,
        cwd=ROOT,
    )
    assert done.returncode == 0, done.stdout
    assert "TFLOPS (published: 759)" in done.stdout
    assert "this build of onnxruntime has no GPU code" in done.stdout
    assert sorted(ROOT.glob("tests/cases/drivers/*")) == before
