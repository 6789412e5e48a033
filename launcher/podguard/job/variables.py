"""The job's environment variables, from `--env` and `--env-file`."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from dotenv.parser import parse_stream

from podguard_entrypoint import durations
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate.probes.files import hugging_face_home

from ..system import text

_LONGEST_WORD = 1 << 17
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def gather(files: Sequence[Path], assignments: Sequence[str]) -> dict[str, str]:
    """Later values win. Nothing is expanded: a `$` arrives as it was written."""
    env = {name: value for file in files for name, value in _read(file)}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not _NAME.fullmatch(name):
            raise UsageError(f"--env takes NAME or NAME=VALUE, and {name!r} is not a name")
        if not equals and at_home(name) is None:
            raise UsageError(f"--env {name}: there is no such variable here to pass on")
        env[name] = value if equals else at_home(name) or ""
    for name, value in env.items():
        check_length(f"the variable {name}", f"{name}={value}")
    durations.from_env(durations.STEP_TIMEOUT, 0, env)  # to refuse it before a pod does
    return env


def at_home(name: str) -> str | None:
    """Return a variable of this machine. The Hub's token may also be in the file of its login."""
    if name != "HF_TOKEN" or os.environ.get(name):
        return os.environ.get(name)
    login = os.environ.get("HF_TOKEN_PATH") or os.path.join(hugging_face_home(os.environ), "token")
    path = Path(os.path.expanduser(login))
    return text.read(path).strip() if path.is_file() else os.environ.get(name)


def check_length(what: str, word: str) -> None:
    if len(os.fsencode(word)) >= _LONGEST_WORD:
        limit = f"the {_LONGEST_WORD >> 10} KiB that Linux passes to a program"
        raise UsageError(f"{what} is longer than {limit}; put it into a file")


def _read(path: Path) -> Iterator[tuple[str, str]]:
    for binding in parse_stream(io.StringIO(text.read(path))):
        name, value = binding.key, binding.value
        if binding.error or (name and not _NAME.fullmatch(name)) or "\0" in (value or ""):
            written = binding.original.string
            line = binding.original.line + written.count("\n", 0, -len(written.lstrip()))
            # The line itself may hold a secret, so it is not shown.
            raise UsageError(f"{path}, line {line}: expected NAME=VALUE, with any quotes closed")
        if name and (value is not None or name in os.environ):
            yield name, os.environ[name] if value is None else value
