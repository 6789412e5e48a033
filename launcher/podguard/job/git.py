"""Runs git in a folder. Everything here may raise GitError or OSError."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

_OF_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")  # as set in a hook


class GitError(Exception):
    pass


def names(
    folder: Path, *arguments: str, given: str = "", env: Mapping[str, str] | None = None
) -> list[str]:
    """Return what a command prints, split at each NUL."""
    with started(folder, *arguments, env=env) as git:
        return names_from(git, given)


def started(
    folder: Path, *arguments: str, env: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    ours = {name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_REPOSITORY}
    pipes = subprocess.PIPE
    command, env = ["git", *arguments], {**ours, "GIT_FLUSH": "0", **(env or {})}
    return subprocess.Popen(command, cwd=folder, env=env, stdin=pipes, stdout=pipes, stderr=pipes)


def names_from(git: subprocess.Popen[bytes], given: str = "") -> list[str]:
    output, errors = git.communicate(os.fsencode(given))
    if git.returncode > 1 or git.returncode < 0:  # 1 says that nothing is ignored
        raise GitError(os.fsdecode(errors).strip().partition("\n")[0])
    return [name for name in os.fsdecode(output).split("\0") if name]
