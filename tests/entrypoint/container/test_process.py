"""Once the gate has passed, the job cannot tell that the entrypoint was there."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from podguard_entrypoint import archive
from tests.support import eventually, is_alive, run, write
from tests.support.machines import ENTRYPOINT, card, environment, torch_files

BOTH_WAYS = pytest.mark.parametrize("mode", [[], ["--on-exit", "stop"]], ids=["exec", "as-parent"])


@pytest.fixture(autouse=True)
def passing_gate(monkeypatch):
    for name, value in {**card(), "PODGUARD_PYTHON": str(environment("env", {}))}.items():
        monkeypatch.setenv(name, value)


@BOTH_WAYS
def test_arguments_streams_and_exit_code_are_the_jobs_own(mode):
    script = 'printf "[%s]" "$@"; cat; echo oops >&2; exit 7'
    done = run(
        *ENTRYPOINT,
        *mode,
        "--",
        "sh",
        "-c",
        script,
        "sh",
        "a b",
        "",
        "--",
        "--json",
        "é",
        input="in",
    )
    assert (done.returncode, done.stdout) == (7, "[a b][][--][--json][é]in")
    assert "oops\n" in done.stderr


@BOTH_WAYS
def test_the_environment_is_unchanged_even_in_the_c_locale(mode):
    names = ("PATH", "PYTHONPATH", "SIMCARD", "PODGUARD_PYTHON")
    bare = ("env", "-i", "odd.name=1", *(f"{name}={os.environ[name]}" for name in names))
    assert run(*bare, *ENTRYPOINT, *mode, "--", "env").stdout == run(*bare, "env").stdout


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@BOTH_WAYS
@pytest.mark.parametrize("before", [[], ["nohup"]])
def test_signal_dispositions_and_open_files_are_unchanged(mode, before):
    command = ("sh", "-c", "ls /proc/self/fd; exec grep -E 'Sig(Blk|Ign)' /proc/self/status")
    assert run(*before, *ENTRYPOINT, *mode, "--", *command).stdout == run(*before, *command).stdout


@BOTH_WAYS
def test_a_command_that_cannot_run_fails_as_in_a_shell(mode):
    write({"plain": "exit 5", "bare": "exit 5"})
    Path("bare").chmod(0o755)
    codes = [
        run(*ENTRYPOINT, *mode, "--", name).returncode for name in ("absent", "./plain", "./bare")
    ]
    assert codes == [127, 126, 5]


@BOTH_WAYS
def test_signals_reach_the_job(mode):
    script = "trap 'exit 42' TERM; echo ready; while :; do sleep 0.05; done"
    with subprocess.Popen(
        [*ENTRYPOINT, *mode, "--", "sh", "-c", script], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == 42


@BOTH_WAYS
def test_the_job_has_the_terminal_and_gets_ctrl_c(mode):
    script = "trap 'exit 43' INT; test -t 0 && echo ready; while :; do sleep 0.05; done"
    pid, terminal = pty.fork()
    if pid == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(sys.executable, [*ENTRYPOINT, *mode, "--", "sh", "-c", script])
    seen = b""
    while b"ready" not in seen:
        seen += os.read(terminal, 4096)
    os.write(terminal, b"\x03")
    assert os.WEXITSTATUS(os.waitpid(pid, 0)[1]) == 43
    os.close(terminal)


@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_ends_the_gate_and_its_children(number, exit_code):
    hang = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(600)"
    python = environment("slow", {**torch_files(), "torch/__init__.py": hang})
    with subprocess.Popen([*ENTRYPOINT, "--python", str(python), "--", "touch", "ran"]) as process:
        child = eventually(lambda: Path("pid").exists() and Path("pid").read_text())
        process.send_signal(number)
    assert process.returncode == exit_code
    assert not Path("ran").exists()
    eventually(lambda: not is_alive(child))


@pytest.mark.parametrize(
    ("command", "runs"),
    [
        (["sh", "-c", "touch ran; true"], False),
        (["sh", "-c", "python -c \"open('ran', 'w')\""], False),
        (["sh", "-c", "touch ran; . /venv/bin/activate"], True),
        (["sh", "start.sh"], True),
        (["sh", "start.sh", "-c", "config.yaml"], True),
        (["sh", "-eo", "nounset", "-c", "touch ran; . /venv/bin/activate"], True),
        (["sh", "-eo", "nounset", "-c", "touch ran; true"], False),
    ],
)
def test_a_mismatch_only_warns_where_the_command_may_use_another_python(command, runs, monkeypatch):
    write({"start.sh": "touch ran\nconda run python train.py"})
    python = environment("old", torch_files())
    tools = Path("tools").absolute()
    tools.mkdir()
    for name in ("sh", "touch"):
        (tools / name).symlink_to(f"/bin/{name}")
    monkeypatch.delenv("PODGUARD_PYTHON")
    env = {**card(120), "PATH": f"{python.parent}:{tools}"}
    done = run(python, *ENTRYPOINT[1:], "--", *command, env=env)
    assert (Path("ran").exists(), "--python" in done.stderr) == (runs, runs), done.stderr


def test_on_fail_warn_runs_the_job_all_the_same():
    done = run(
        *ENTRYPOINT, "--", "echo", "ran", env={**card(fault="ecc"), "PODGUARD_ON_FAIL": "warn"}
    )
    assert (done.returncode, done.stdout) == (0, "ran\n")


def test_the_single_file_is_reproducible_and_needs_nothing_else():
    Path("gate.pyz").write_bytes(archive.build())
    assert archive.build.__wrapped__() == archive.build()
    without_source = {"PYTHONPATH": os.environ["PYTHONPATH"].replace("entrypoint:", "nowhere:")}
    done = run(os.environ["PODGUARD_PYTHON"], "gate.pyz", "--", "echo", "ran", env=without_source)
    assert done.stdout == "ran\n", done.stderr
    assert "Verdict: PASS" in done.stderr or "Verdict: WARN" in done.stderr
