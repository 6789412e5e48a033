"""The options of `sbatch`: the user's, and those that podguard makes from the terms."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from podguard_entrypoint.errors import UsageError

from ...model.offer import Terms

_LONG_NAMES = {
    "a": "array",
    "c": "cpus-per-task",
    "D": "chdir",
    "e": "error",
    "G": "gpus",
    "J": "job-name",
    "M": "clusters",
    "n": "ntasks",
    "N": "nodes",
    "o": "output",
    "p": "partition",
    "t": "time",
    "W": "wait",
    "x": "exclude",
}
_OURS = "array chdir clusters error job-name nodes output parsable requeue test-only wait wrap"


def of_the_user(given: Sequence[str]) -> list[str]:
    """Return each --sbatch as one word. Raises UsageError."""
    words = []
    for text in given:
        parts = re.fullmatch(r"(?s)(--[\w-]+|-\w)(?:(=|\s+|(?<=^-\w))(.*))?", text.strip())
        if not parts or "\0" in text:
            raise UsageError(f"--sbatch takes one option, as in --sbatch=--qos=long, not {text!r}")
        option, value = parts[1], parts[3] or ""
        if option[1:] in _LONG_NAMES:
            option = f"--{_LONG_NAMES[option[1:]]}"
        if option[2:] in _OURS.split():
            instead = "; use --nodes" if option == "--nodes" else ""
            raise UsageError(f"--sbatch cannot take {option}, which podguard decides{instead}")
        words.append(f"{option}={value}" if value and option[1] == "-" else option + value)
    return words


def for_a_pod(terms: Terms, gres: str, excluded: Sequence[str]) -> list[str]:
    """What the user has set, podguard leaves alone, but both exclude nodes."""
    users = of_the_user(terms.sbatch)
    ours = [f"--nodes={terms.nodes}"]
    if not sets(users, "--ntasks"):
        ours.append("--ntasks-per-node=1")
    if not any(re.match(r"--gpus|--gres=(.*,)?gpu\b", word) for word in users):
        ours.append(f"--gres={','.join([*_values(users, '--gres'), f'{gres}:{terms.gpu_count}'])}")
    if terms.min_cpus and not sets(users, "--cpus-per-"):
        ours.append(f"--cpus-per-task={terms.min_cpus}")
    if terms.min_ram_gb and not sets(users, "--mem"):
        ours.append(f"--mem={math.ceil(terms.min_ram_gb)}G")
    if excluded:
        ours.append(f"--exclude={','.join([*_values(users, '--exclude'), *sorted(excluded)])}")
    return [*users, *ours]


def sets(words: Sequence[str], start: str) -> bool:
    return any(word.startswith(start) for word in words)


def minutes_in(limit: str) -> float:
    """Read a partition's time limit as `sinfo` prints it: `2-00:00:00`, `30:00` or `infinite`."""
    parts = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit.strip())
    days, hours, minutes = (int(part or 0) for part in parts.groups()) if parts else (0, 0, 0)
    return (days * 24 + hours) * 60 + minutes or math.inf


def _values(words: Sequence[str], option: str) -> list[str]:
    return [word.partition("=")[2] for word in words if word.startswith(f"{option}=")]
