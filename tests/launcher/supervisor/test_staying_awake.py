"""This machine is kept awake while it has a pod, and no longer."""

import os
import sys
from pathlib import Path

import pytest

from tests.support import eventually, is_alive, write
from tests.support.rentals import kill_the_launcher, podguard, start_job, supervisor_of, wait_for

STAND_INS = {
    "caffeinate": 'while ps -o stat= -p "$3" | grep -qv Z; do sleep 0.05; done',
    "systemd-inhibit": 'shift 3; exec "$@"',
}


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_inhibitors_last_as_long_as_the_supervisor(cloud, tmp_path, monkeypatch, is_killed):
    cloud()
    folder = tmp_path / "stand-ins"
    for name, script in STAND_INS.items():
        write({name: f'#!/bin/sh\necho $$ "$@" >"$0.new"; mv "$0.new" "$0.said"\n{script}'}, folder)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    process, run_id = start_job(f"print('ready')\n{wait_for('../go')}")
    eventually(lambda: len(list(folder.glob("*.said"))) == 2)
    mac, linux = ((folder / f"{name}.said").read_text().split() for name in STAND_INS)
    assert mac[1:] == ["-i", "-w", str(supervisor_of(run_id))]
    assert linux[1] == "--what=idle:sleep"
    assert is_alive(mac[0]) and is_alive(linux[0])
    if is_killed:
        kill_the_launcher(process, run_id)
    Path("../go").touch()
    eventually(lambda: not is_alive(mac[0]) and not is_alive(linux[0]))
    if not is_killed:
        process.communicate()
    assert podguard("attach", run_id).returncode == 0


@pytest.mark.parametrize("name", STAND_INS)
def test_the_suite_refuses_the_real_ones(name):
    with pytest.raises(PermissionError, match="may not run"):
        sys.audit("subprocess.Popen", f"/usr/bin/{name}", [], None, None)
