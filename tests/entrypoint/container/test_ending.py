"""On a rented pod a job runs once, and the pod is stopped if that destroys no result."""

import json
import os
import pty
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.support import eventually, run, write
from tests.support.machines import ENTRYPOINT, card, environment

STOP = ("/v2/pods/abc/action", {"action": "stop"})
SECRET = "hf_0123456789abcdef"


@pytest.fixture(autouse=True)
def calls(tmp_path, monkeypatch):
    """Make this a RunPod pod with a volume. Yields what its API and its webhook are sent."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append(
                (self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            self.send_response_only(200)
            self.end_headers()

        do_PUT = do_POST

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {"RUNPOD_POD_ID": "abc", "RUNPOD_API_BASE_URL": url, "VAST_URL": url}
        settings.update(card(), PODGUARD_STATIC="1", PODGUARD_HOLD="0")
        settings.update(PODGUARD_PYTHON=str(environment(tmp_path / "env", {})))
        for name, folder in (("PODGUARD_VOLUME_PATH", "volume"), ("TMPDIR", "tmp")):
            (tmp_path / folder).mkdir()
            settings[name] = str(tmp_path / folder)
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        yield seen
        server.shutdown()


def job(script, *options, env=None):
    return run(*ENTRYPOINT, *options, "--", "sh", "-c", script, env=env, start_new_session=True)


def start(script):
    hook = os.environ["RUNPOD_API_BASE_URL"] + "/hook"
    command = [*ENTRYPOINT, "--notify", hook, "--", "sh", "-c", script]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)


def saved():
    top = Path(f"../volume/.podguard/results-abc{Path.cwd().parent}")
    return {str(p.relative_to(top)): p.read_text() for p in top.rglob("*") if p.is_file()}


@pytest.mark.parametrize("exit_code", [0, 3])
def test_a_job_runs_once_however_often_its_container_starts(calls, exit_code):
    first, second = (job(f"echo ran; exit {exit_code}") for _ in range(2))
    assert (first.stdout, second.stdout) == ("ran\n", "")
    assert first.returncode == second.returncode == exit_code
    assert calls == [STOP, STOP]


def test_what_the_job_wrote_is_saved_but_for_caches_software_and_logins():
    write({"code.py": "", "log": "old\n"})
    script = """echo new >>log; echo 1 >~/model; echo 2 >$TMPDIR/plot; ln -s log latest
        mkdir -p ~/.cache/pip site-packages tagged; mkfifo pipe
        touch ~/.cache/pip/a site-packages/b tagged/CACHEDIR.TAG ~/.netrc ../volume/own"""
    assert job(script).returncode == 0
    assert saved() == {
        **dict.fromkeys(("project/log", "project/latest"), "old\nnew\n"),
        "home/model": "1\n",
        "tmp/plot": "2\n",
    }


def test_what_was_written_before_a_restart_is_saved_too():
    script = "test -e early && exit; echo 1 >early; kill -9 $PPID"
    assert [job(script).returncode for _ in range(2)] == [-9, 0]
    assert saved() == {"project/early": "1\n"}


@pytest.mark.parametrize("volume", ["absent", "unwritable"])
def test_a_pod_stays_up_for_as_long_as_a_stop_would_destroy_results(calls, monkeypatch, volume):
    write({"../volume/.podguard/results-abc": "a file in the way"})
    if volume == "absent":
        monkeypatch.delenv("PODGUARD_VOLUME_PATH")
    with start("echo 1 >model") as process:
        try:
            eventually(lambda: "NOT stopped" in str(calls))
            assert STOP not in calls
            assert str(Path("model").absolute()) in calls[-1][1]["text"]
        finally:
            Path("model").unlink()
    assert (process.returncode, calls[-1]) == (0, STOP)


def test_an_explicit_stop_gives_up_what_cannot_be_saved(calls):
    done = job("touch model", "--on-exit", "stop", env={"PODGUARD_VOLUME_PATH": ""})
    assert "a stop erases the job's files" in done.stderr
    assert calls == [STOP]


def test_vast_keeps_its_disk_so_its_pod_stops_without_a_volume(calls):
    env = {"RUNPOD_POD_ID": "", "CONTAINER_ID": "7", "CONTAINER_API_KEY": "key"}
    for _ in range(2):
        job("echo ran >>model", env={**env, "PODGUARD_VOLUME_PATH": ""})
    assert Path("model").read_text() == "ran\n"
    assert calls == [("/api/v0/instances/7/", {"state": "stopped"})] * 2


@pytest.mark.parametrize(
    "env",
    [
        {"PODGUARD_ON_EXIT": "exit"},
        {"RUNPOD_POD_ID": ""},
        {"RUNPOD_ENDPOINT_ID": "worker"},
        {"PODGUARD_ATTEMPT": "1"},
    ],
)
def test_elsewhere_and_for_a_server_the_command_takes_the_entrypoints_place(calls, env):
    assert job("echo $PPID", env=env).stdout == f"{os.getpid()}\n"
    assert calls == []


def test_from_a_terminal_the_pod_is_left_alone_also_under_nohup(calls):
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv("/bin/sh", ["sh", "-c", 'exec nohup "$@" -- touch ran', "sh", *ENTRYPOINT])
    assert os.waitpid(pid, 0)[1] == 0
    os.close(terminal)
    assert (Path("ran").exists(), calls) == (True, [])


@pytest.mark.parametrize(
    ("words", "env"),
    [
        (["--", f"HF_TOKEN={SECRET}", "python"], {}),
        (["--", f"python a.py --token {SECRET}"], {}),
        ([f"--token={SECRET}", "--", "true"], {}),
        (["--smoke", "echo Error: $HF_TOKEN; false", "--", "true"], {"HF_TOKEN": SECRET}),
        (["--smoke", f"echo Error: --api-key {SECRET} && false", "--", "true"], {}),
        (["--smoke", "echo Error: $JWT_KEY; false", "--", "true"], {"JWT_KEY": SECRET * 30}),
        (["--smoke", "echo Error: $DB; false", "--", "true"], {"DB": f"postgres://me:{SECRET}@db"}),
    ],
)
def test_no_secret_is_printed_posted_or_saved(calls, words, env):
    hook = os.environ["RUNPOD_API_BASE_URL"] + "/hook"
    done = run(*ENTRYPOINT, "--notify", hook, *words, env=env, start_new_session=True)
    reports = [path.read_text() for path in Path("../volume/.podguard").glob("*.json")]
    assert "***" in done.stderr or "..." in done.stderr
    assert SECRET not in str([done.stdout, done.stderr, calls, reports])
