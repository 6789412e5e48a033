"""The paths in the pod that options such as --cache and --checkpoint-dir name."""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from podguard_entrypoint.agent.places import is_of_the_system
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.tree import is_within

from ..buckets import urls


def in_the_project(path: str, project: Path, workdir: str) -> str:
    """Return a path as seen from the project's top. It may be written from there or the workdir."""
    is_from_the_top = is_within(posixpath.normpath(path), workdir)
    is_from_the_top = is_from_the_top and not (project / workdir / workdir).exists()
    if workdir == "." or is_from_the_top or path.startswith(("/", "~")) or urls.is_url(path):
        return path
    return posixpath.normpath(f"{workdir}/{path}") + ("/" if path.endswith("/") else "")


def check(
    checkpoint: str | None,
    caches: Sequence[str],
    collect: Sequence[str],
    volume_path: str,
    workdir: str,
) -> None:
    """Refuse a path that is no place of its own, or that overlaps another."""
    job = f"{volume_path}/.podguard/run/job"

    def in_full(path: str) -> str:
        return posixpath.normpath(posixpath.join(job, re.sub(r"^(~|/+root)(?=/|$)", "/root", path)))

    named = [("--checkpoint-dir", checkpoint)] if checkpoint is not None else []
    named += [("--cache", path) for path in caches]
    for option, path in named:
        example = "data" if option == "--cache" else "checkpoints"
        if urls.is_url(path):
            raise UsageError(f"{option} takes a path, not the URL {path}; --output takes a bucket")
        if re.search(r"[*?\0]|^~[^/]|\$", path):
            raise UsageError(f"{option} takes one plain path, without a pattern or $, not {path!r}")
        holds_more = any(
            is_within(top, in_full(path)) for top in (in_full(workdir), "/root", "/tmp", "/usr")
        )
        is_ours = is_within(in_full(path), f"{volume_path}/.podguard")
        if (
            holds_more
            or is_of_the_system(in_full(path))
            or (is_ours and not is_within(in_full(path), posixpath.dirname(job)))
        ):
            raise UsageError(f"{option} takes a path of its own, such as {example}, not {path!r}")
    pairs = [*itertools.combinations(named, 2)]
    pairs += [(("--cache", cache), ("--collect", path)) for cache in caches for path in collect]
    for (option, path), (other_option, other) in pairs:
        if is_within(in_full(path), in_full(other)) or is_within(in_full(other), in_full(path)):
            raise UsageError(
                f"{option} {path} and {other_option} {other} overlap; "
                "give each a path that lies outside the other"
            )
