"""The paths that options name for results: at home, such as --output, and in the pod."""

from __future__ import annotations

import itertools
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.software import is_of_the_system
from podguard_entrypoint.files.tree import is_within

from ..model.plan import ResultPaths
from ..model.request import Request
from . import commands
from .buckets import urls


def of_results(request: Request) -> ResultPaths:
    """Return the request's paths, or raise UsageError."""
    at_home = (
        Request.output if urls.is_url(request.output) else request.output
    )  # if the bucket fails
    _refuse_a_url("--report", request.report or "")
    for path in request.collect:
        _refuse_a_url("--collect", path)
    collect = tuple(in_the_project(path, request) for path in request.collect)
    cache = tuple(in_the_project(path, request) for path in request.cache)
    checkpoint = request.checkpoint_dir and in_the_project(request.checkpoint_dir, request)
    _check(checkpoint, cache, collect, request.volume_and_path()[1], _workdir(request))
    folder = request.folder
    return ResultPaths(
        folder=_writable("--output", at_home, folder, is_folder=True),
        collect=collect,
        checkpoint_dir=checkpoint and os.path.normpath(checkpoint),
        cache=tuple(map(os.path.normpath, cache)),
        report=request.report and _writable("--report", request.report, folder, is_folder=False),
    )


def in_the_project(path: str, request: Request) -> str:
    """Return a path as seen from the project's top. It may be written from there or the workdir."""
    project, workdir = request.folder, _workdir(request)
    is_from_the_top = is_within(posixpath.normpath(path), workdir)
    is_from_the_top = is_from_the_top and not (project / workdir / workdir).exists()
    if workdir == "." or is_from_the_top or path.startswith(("/", "~")) or urls.is_url(path):
        return path
    return posixpath.normpath(f"{workdir}/{path}") + ("/" if path.endswith("/") else "")


def _workdir(request: Request) -> str:
    return commands.workdir_in(request.folder, request.workdir) if request.workdir else "."


def _check(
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
        _refuse_a_url(option, path)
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


def _refuse_a_url(option: str, path: str) -> None:
    if urls.is_url(path):
        raise UsageError(f"{option} takes a path, not the URL {path}; --output takes a bucket")


def _writable(option: str, name: str, folder: Path, *, is_folder: bool) -> str:
    """Find out now, and not after the job, that its results have nowhere to go."""
    path = (folder / os.path.expanduser(name)).absolute()
    existing = next(place for place in (path, *path.parents) if os.path.lexists(place))
    wants_folder = is_folder or existing != path
    if existing.is_dir() != wants_folder or not (is_folder or path.parent.is_dir()):
        raise UsageError(
            f"{option} {name}: cannot make a {'folder' if is_folder else 'file'} there"
        )
    if not os.access(existing, os.W_OK):
        raise UsageError(f"{option} {name}: no permission to write there")
    return str(path)
