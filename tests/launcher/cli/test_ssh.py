"""The real OpenSSH at both ends of the agent's channel."""

import os
import subprocess
import time
from pathlib import Path

import pytest

from podguard.providers.sim.scenario import Fault
from podguard.providers.sim.world import ACCOUNT_KEY
from tests.support import eventually, parts, run, write
from tests.support.rentals import (
    PODGUARD,
    SLEEPS,
    kill_the_launcher,
    only_pod,
    podguard,
    podguard_json,
    results,
    run_job,
    start,
    start_job,
    strike,
    wait_for,
)
from tests.support.ssh import check_all_clients, config, ssh
from tests.support.terminals import Terminal

pytestmark = pytest.mark.slow

SECRET = 'a "secret" with\na line, $HOME, \\ and \u00e9'


@pytest.fixture(autouse=True)
def sshd():
    parts.program("sshd")


@pytest.fixture
def pod(cloud, monkeypatch):
    """A simulator, in which the run `It` goes on."""
    simulator = cloud()
    monkeypatch.setenv("MY_TOKEN", SECRET)
    process, _ = start_job(SLEEPS, "--name", "It", "--env", "MY_TOKEN")
    yield simulator
    podguard("cancel", "It")
    process.communicate()


def test_ssh_scp_rsync_and_socks_work_with_the_printed_block(pod):
    check_all_clients("It.podguard")
    podguard("cancel")
    assert results()["by-rsync-a"] == Path("../sent/data").read_bytes()
    assert not Path.home().joinpath(".ssh").exists()


def test_they_work_through_each_fault_of_the_proxy(pod):
    kinds = ("proxy-404", "proxy-502", "proxy-524", "proxy-cut", "proxy-chunks")
    faults = [
        Fault(k, 2, skip=7 + 9 * n + 61 * turn) for turn in range(12) for n, k in enumerate(kinds)
    ]
    pod.world.faults = faults
    check_all_clients("It.podguard")
    assert min(pod.world._occasions.values()) > 200  # so that each kind has struck three times


def test_a_session_has_the_jobs_folder_python_and_variables(pod):
    code = "import os, sys; print(ascii([os.listdir(), sys.prefix, os.environ['MY_TOKEN']]))"
    seen = podguard("ssh", "--", "python", "-c", code).stdout
    assert seen == podguard("exec", "--", "python", "-c", code).stdout
    assert "partial" in seen
    assert ascii(SECRET) in seen


def test_the_jobs_variables_reach_neither_the_disk_nor_a_command_line(pod):
    with Terminal(*PODGUARD, "ssh") as terminal:
        assert "a line" in terminal.ask('echo "$MY_TOKEN"')
        files = (path for path in only_pod(pod).root.rglob("*") if path.is_file())
        texts = [path.read_bytes() for path in files if path.stat().st_size < 10**6]
        texts.append(run("ps", "-axww", "-o", "args").stdout.encode())
    assert not [text for text in texts if b"a line, $HOME" in text or b"PODGUARD_POD_0" in text]


def test_a_login_shell_in_tmux_still_has_the_jobs_python(pod):
    tmux = f"cd; {parts.program('tmux')} -S socket"
    with Terminal(*PODGUARD, "ssh") as terminal:
        python = terminal.ask("command -v python")
        terminal.type(f"{tmux} new -d; {tmux} send 'command -v python > seen' Enter\n")
        eventually(lambda: terminal.ask("cat ~/seen 2>/dev/null") == python)
    assert ".podguard-agent" in python


def test_the_users_agent_is_not_forwarded(pod, tmp_path):
    with subprocess.Popen(["ssh-agent", "-D", "-a", "agent"], stdout=subprocess.PIPE) as agent:
        agent.stdout.readline()
        env = {"SSH_AUTH_SOCK": "agent"}
        asked = ssh("-A", "It.podguard", "echo $SSH_AUTH_SOCK", env=env).stdout
        usual = podguard("ssh", "--", "echo $SSH_AUTH_SOCK", env=env).stdout
        agent.terminate()
    assert "agent" in asked
    assert usual == "\n"


def test_a_host_key_other_than_the_pinned_one_is_refused(pod):
    assert podguard("ssh", "--", "true").returncode == 0
    (key,) = only_pod(pod).root.rglob("ssh/host-key")
    key.unlink()
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    for done in (podguard("ssh", "--", "touch in"), ssh("It.podguard", "touch in")):
        assert done.returncode == 255
        assert "Host key verification failed" in done.stderr


def test_the_host_key_outlasts_a_restart_that_wipes_the_disk(cloud):
    simulator = cloud()
    run_job("", "--keep", "10m")
    assert podguard("ssh", "--", "true").returncode == 0
    strike(simulator, "restart-wiped")
    assert podguard("ssh", "--", "echo again").stdout == "again\n"
    podguard("cancel")


def test_a_name_leads_to_its_next_pod_with_that_pods_key(cloud):
    cloud()
    for _ in range(2):
        run_job("", "--keep", "10m", "--name", "exp")
        assert ssh("exp.podguard", "echo in").stdout == "in\n"
        podguard("cancel")


def test_the_provider_sees_no_key_of_ssh(pod):
    podguard("ssh", "--", "true")
    assert "ssh-ed25519" not in repr([call.body for call in pod.world.calls])


def test_what_a_process_writes_after_its_session_in_a_kept_pod_comes_home(cloud):
    cloud()
    run_job("", "--keep", "10m")
    go = Path("../go").absolute()
    later = f"until [ -e {go} ]; do sleep 0.1; done; echo late > late; rm {go}"
    podguard("ssh", "--", f"setsid sh -c '{later}' >/dev/null 2>&1 </dev/null &")
    go.touch()
    eventually(lambda: not go.exists())
    podguard("cancel")
    assert results() == {"late": b"late\n"}


@pytest.mark.parametrize("option", ["--keep", "--keep-on-failure"])
def test_a_session_in_a_waiting_pod_is_warned_and_does_not_hold_it(cloud, option):
    simulator = cloud()
    Path("job.py").write_text("raise SystemExit(3)")
    podguard("run", "job.py", option, "10m", "--detach")
    eventually(lambda: podguard_json("ps")["runs"][0]["state"] == "kept")
    with Terminal(*PODGUARD, "ssh") as terminal:
        terminal.ask("echo mine > note")
        assert podguard("extend", "--keep", "15s").returncode == 0
        terminal.expect("--keep ends this pod in")
        eventually(lambda: not podguard_json("ps")["runs"])
    assert only_pod(simulator).state == "deleted"
    assert results() == {"note": b"mine\n"}


def test_a_session_does_not_hold_a_pod_whose_launcher_is_gone(cloud):
    simulator = cloud()
    process, run_id = start_job(f"print('ready')\n{wait_for('../go')}", "--linger", "9s")
    with Terminal(*PODGUARD, "ssh") as terminal:
        terminal.ask("true")
        kill_the_launcher(process, run_id)
        Path("../go").touch()
        eventually(
            lambda: terminal.type("\n") or time.sleep(1) or only_pod(simulator).state == "stopped"
        )
    assert podguard("attach").returncode == 0


def test_ssh_opens_only_once_what_is_written_would_be_a_result(cloud):
    cloud()
    process = start("--setup", "echo ready >&2; sleep 600", "--", "true")
    eventually(lambda: "ready" in podguard("logs").stderr)
    assert "still being set up" in podguard("ssh", "--", "touch lost").stderr
    podguard("cancel"), process.communicate()


@pytest.mark.parametrize("line", ["ForwardAgent yes", "StrictHostKeyChecking no"])
def test_a_config_that_overrules_the_block_is_refused(pod, tmp_path, line):
    path = tmp_path / "own_config"  # ssh finds ~ in the list of users, so a wrapper names this file
    write({"bin/ssh": f'#!/bin/sh\nexec {parts.program("ssh")} -F {path} "$@"\n'}, tmp_path)
    (tmp_path / "bin/ssh").chmod(0o755)
    env, block = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}, config().read_text()
    path.write_text(f"Host *\n{line}\n{block}")
    assert "move podguard's block to its top" in run("ssh", "It.podguard", "true", env=env).stderr
    assert podguard("ssh", "--", "true", env=env).returncode == 0
    path.write_text(f"{block}{line}\n")
    assert run("ssh", "It.podguard", "echo in", env=env).stdout == "in\n"


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["nothing"], "there is no run 'nothing'"),
        (["it"], "has no running pod"),
        ([], "no run is going on"),
    ],
)
def test_without_a_pod_there_is_one_clear_line(cloud, words, problem):
    cloud()
    run_job("", "--name", "it")
    done = podguard("ssh", *words)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert problem in done.stderr


def test_the_account_key_is_kept_out_of_a_command(pod):
    assert "account key" in podguard("ssh", "--", "echo", ACCOUNT_KEY).stderr


def test_a_state_folder_with_odd_characters_works(cloud, monkeypatch):
    monkeypatch.setenv("PODGUARD_HOME", os.environ["PODGUARD_HOME"] + " it's 100%")
    cloud()
    run_job("", "--keep", "10m", "--name", "it")
    assert podguard("ssh", "--", "echo", "a  b").stdout == "a  b\n"
    assert ssh("it.podguard", "echo in").stdout == "in\n"
    podguard("cancel")
