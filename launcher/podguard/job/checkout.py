"""Which commit a project is at, and what it has that is not committed, for a run's record."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from podguard_entrypoint import storage

from ..providers import keys
from ..system.trace import passing_over
from . import git
from .listing import top_of_the_checkout
from .selection import Selection

FACTS, PATCH = "checkout.json", "changes.patch"
_MOST_FILES, _LARGEST_FILE, _LARGEST_PATCH = 1000, 10**6, 10**7
_AS_A_PATCH = (
    *("--binary", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames", "--no-relative"),
    *("--src-prefix=a/", "--dst-prefix=b/", "--unified=3"),
)


def record(selection: Selection, secrets: Iterable[str], folder: Path) -> None:
    """Write both files to a run's folder. The patch has only what the pod gets, and no secret."""
    root = selection.root
    if not top_of_the_checkout(root):
        return
    with passing_over(git.GitError, FileNotFoundError):  # no commit yet, or no git
        if not (tracked := set(git.names(root, "ls-files", "-z"))):
            return
        commit, branch = git.names(root, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")[0].split()
        changed = git.names(root, "diff", "-z", "--name-only", "--no-renames", "--relative", "HEAD")
        uploaded = {*selection.statuses, *selection.links} - selection.inherited
        others = git.names(root, "ls-files", "-z", "--others", "--exclude-standard")
        deleted = [name for name in changed if not os.path.lexists(root / name)]
        names = sorted({*changed, *uploaded.intersection(others)}.difference(deleted))
        shown = _fit_for_a_patch(names, selection)
        parts = _patches(root, shown, [name for name in shown if name not in tracked])
        clean = [p for p in parts if not (keys.is_among([p]) or any(s in p for s in secrets))]
        clean = [part for part in clean if len(part) <= _LARGEST_PATCH]
        facts: dict[str, Any] = {
            "commit": commit,
            "branch": None if branch == "HEAD" else branch,
            "uncommitted": names[:_MOST_FILES],
            "deleted": deleted[:_MOST_FILES],  # a patch would have their content
            "patch": PATCH if clean else None,
            "patch_is_whole": shown == names and clean == parts,
        }
        (folder / PATCH).write_bytes(os.fsencode("".join(clean)))
        storage.save(str(folder / FACTS), facts)


def _fit_for_a_patch(names: Sequence[str], selection: Selection) -> list[str]:
    fitting, room = list[str](), _LARGEST_PATCH
    for name in names:
        size = selection.statuses[name].st_size if name in selection.statuses else 0
        is_sent = name in selection.statuses or name in selection.links
        is_small = size <= min(_LARGEST_FILE, room) and len(fitting) < _MOST_FILES
        if is_sent and is_small and name not in selection.named:
            fitting.append(name)
            room -= size
    return fitting


def _patches(root: Path, names: Sequence[str], new: Sequence[str]) -> list[str]:
    """Return one for each file. git learns of the new ones in an index that is thrown away."""
    if not names:
        return []
    places = git.names(root, "rev-parse", "--git-path", "index", "--git-path", "objects")
    index, objects = (root / line for line in places[0].splitlines())
    with tempfile.TemporaryDirectory(prefix="podguard-") as scratch:
        env = {
            "GIT_INDEX_FILE": shutil.copy2(index, f"{scratch}/index"),
            "GIT_OBJECT_DIRECTORY": scratch,
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": str(objects),
            "GIT_LITERAL_PATHSPECS": "1",
        }
        if new:
            git.names(root, "add", "--intent-to-add", "--", *new, env=env)
        patch = "\0".join(git.names(root, "diff", *_AS_A_PATCH, "HEAD", "--", *names, env=env))
    return re.split(r"(?m)^(?=diff --git )", patch)[1:]
