"""Keeps secret values out of the commands that are stored, printed and posted.

Such a command has `<secret NAME>` in the value's place. Only the order for the pod has the value.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from .plan import Task
from .request import Request

_SECRET_NAME = re.compile(
    r"(?i)(^|_)(\w*(TOKEN|SECRET|PASSWORD|APIKEY)|KEY|PASS|PASSWD|PAT|CREDENTIALS?|AUTH)(_|$)"
)
_WITH_A_LOGIN = re.compile(r"://[^/@\s]+@")
_MASK = re.compile(r"<secret (\w+)>")
_SHORTEST_WITH_SUCH_A_NAME, _SHORTEST = 6, 12


def looks_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def among(env: Mapping[str, str], assignments: Iterable[str], root: Path) -> dict[str, str]:
    """Return the secrets of a job: what is named like one, also at home, and what was not typed."""
    typed = {each.partition("=")[0] for each in assignments if "=" in each}

    def is_one(name: str, value: str) -> bool:
        if os.path.exists(root / value) or re.fullmatch(r"(?i)true|false|[\d.]*", value):
            return False
        if looks_secret(name) or _WITH_A_LOGIN.search(value):
            return len(value) >= _SHORTEST_WITH_SUCH_A_NAME
        return name in env and name not in typed and len(value) >= _SHORTEST

    return {name: value for name, value in (os.environ | env).items() if is_one(name, value)}


def masked(text: str, secrets: Mapping[str, str]) -> str:
    names = {value: name for name, value in secrets.items()}
    if not names:
        return text
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(longest_first, lambda found: f"<secret {names[found[0]]}>", text)


def revealed(text: str, secrets: Mapping[str, str]) -> str:
    return _MASK.sub(lambda found: secrets.get(found[1], found[0]), text)


def names_in(text: str) -> list[str]:
    return _MASK.findall(text)


def for_the_store(request: Request, secrets: Mapping[str, str]) -> Request:
    """Mask a request's commands, and the value of every variable but a bare {NAME}."""
    named = (each.partition("=") for each in request.env)
    of_a_batch = {f"{{{each.name}}}" for each in request.each}
    env = tuple(
        f"{name}=<secret {name}>" if sign and value not in of_a_batch else name + sign + value
        for name, sign, value in named
    )
    request = request.with_commands(lambda text: masked(text, secrets))
    return replace(request, env=env, folder=request.folder.absolute())


def with_masks(task: Task) -> Task:
    """Mask a task's commands, and forget the secrets that none of them holds."""
    texts = "\0".join((*task.command, *task.resume_args, task.setup or "", task.smoke or ""))
    used = {name: value for name, value in task.secrets.items() if value in texts}
    return replace(task.with_commands(lambda text: masked(text, used)), secrets=used)


def without_masks(task: Task) -> Task:
    return task.with_commands(lambda text: revealed(text, task.secrets))
