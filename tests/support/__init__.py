"""What tests and benchmarks share. It runs on every Python that the entrypoint does."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GUARD = ROOT / "tests" / "support" / "guard"
CARD = ROOT / "launcher" / "podguard" / "providers/sim/card"
_RECORD = re.compile(r"\.podguard/(report\.json|changes\.patch|attempt-\d+/output\.log)")


def cases(name):
    return json.loads((ROOT / "tests" / "cases" / f"{name}.json").read_text())


def run(*command, env=None, timeout=500, **options):
    """Run a command to its end. No command of ours may ever show a traceback of its own."""
    options.setdefault("text", True)
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **(env or {})},
        capture_output=True,
        timeout=timeout,
        **options,
    )
    errors = done.stderr if options["text"] else done.stderr.decode(errors="replace")
    assert not re.search(
        r'File ".*/(podguard_entrypoint|podguard(?!/providers/sim/card))/', errors
    ), errors
    return done


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value:
            return value
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def write(files, root="."):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def results_in(folder):
    """Return the paths of a run's results by their names, without podguard's record of it."""
    files = {str(path.relative_to(folder)): path for path in Path(folder).rglob("*")}
    return {n: path for n, path in files.items() if path.is_file() and not _RECORD.fullmatch(n)}


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return bool(state.strip()) and not state.strip().startswith(b"Z")


def git(*arguments):
    done = run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout
