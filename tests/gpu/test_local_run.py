"""A whole `podguard run --provider local` on a real card, where the launcher can run."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, run, write

pytestmark = pytest.mark.gpu

PODGUARD = (sys.executable, "-m", "podguard")
JOB = """\
import torch
x = torch.ones(256, 256, device="cuda")
open("result", "w").write(f"{torch.cuda.device_count()} GPU: {int((x @ x).sum())}")
"""


def test_a_run_on_this_machine_computes_on_one_gpu_and_leaves_nothing(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'launcher'}{os.pathsep}{os.environ['PYTHONPATH']}")
    monkeypatch.setenv("PODGUARD_HOME", str(tmp_path / "state"))
    loads = "import podguard.cli.run, podguard.supervisor.loop"
    if lacking := run(
        sys.executable, "-c", f"try: {loads}\nexcept Exception as e: print(e)"
    ).stdout:
        pytest.skip(f"needs the launcher's dependencies: {lacking.strip()}")
    write({"project/job.py": JOB})
    options = ("--provider", "local", "--python", sys.executable, "--volume", f":{tmp_path}")
    done = run(*PODGUARD, "run", "job.py", *options, "--report", "../report.json", cwd="project")
    print(f"\n{done.stderr}")
    assert done.returncode == 0
    report = json.loads(Path("report.json").read_text())
    assert Path(report["results"], "result").read_text() == f"1 GPU: {256**3}"
    assert [each.name[:5] for each in (tmp_path / ".podguard-runs").iterdir()] == ["code-"]
