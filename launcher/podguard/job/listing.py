"""The files of a folder that git would commit, less those that `.podguardignore` names."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.tree import folders_of

from ..system import text
from ..system.trace import passing_over
from . import git

OWN_RULES = ".podguardignore"


@dataclass(frozen=True)
class GitListing:
    """Names are relative to the folder. A repository inside it has just one."""

    tracked: set[str]
    untracked: set[str]
    problem: str | None = None
    """Why git could not tell what is tracked, although there is a checkout."""

    @cached_property
    def with_tracked(self) -> set[str]:
        """The folders that hold a tracked file."""
        return folders_of(self.tracked)

    @cached_property
    def with_untracked(self) -> set[str]:
        return folders_of(self.untracked)


def list_project(folder: Path, project: Path) -> GitListing:
    """`folder` is the project, or a repository inside it."""
    outermost = top_of_the_checkout(project) or project
    if not shutil.which("git"):
        return GitListing(set(), set(_without_git(folder)))
    top, problem = top_of_the_checkout(folder), None
    if top:
        try:
            if (found := _asked(folder, top)) is not None:
                return _without_our_ignores(found, folder, project, outermost)
        except git.GitError as error:
            problem = str(error)
    with _empty_repository() as scratch:
        try:
            found = _asked(folder, top, scratch) if top and problem else None
            outermost = outermost if found else project
            found = found or _asked(folder, folder, scratch) or GitListing(set(), set())
        except git.GitError as error:
            raise UsageError(f"git cannot list {folder}: {error}") from None
    return _without_our_ignores(replace(found, problem=problem), folder, project, outermost)


def top_of_the_checkout(folder: Path) -> Path | None:
    return next(
        (parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), None
    )


def keep_out_of_commits(folder: Path, pattern: str) -> None:
    """Have git ignore some names in a folder, by a rule in the checkout that is not committed."""
    with passing_over(OSError, git.GitError, ValueError):
        top = top_of_the_checkout(folder := folder.resolve())
        if top and not _is_ignored(folder, top):
            (place,) = git.names(top, "rev-parse", "--git-path", "info/exclude")
            inside = "".join(f"/{part}" for part in folder.relative_to(top).parts)
            literal = "".join(
                f"\\{character}" if character in "\\*?[" else character for character in inside
            )
            (path := top / place.rstrip("\n")).parent.mkdir(exist_ok=True)
            with path.open("a+b") as file:
                file.seek(0)
                gap = b"" if file.read()[-1:] in (b"", b"\n") else b"\n"
                file.write(gap + os.fsencode(f"{literal}/{pattern}\n"))


def _asked(folder: Path, top: Path, repository: Path | None = None) -> GitListing | None:
    """Return None if the checkout ignores the folder whole, which is then a project of its own.

    An empty `repository` stands in where there is none that git can read.
    """
    start = (f"--git-dir={repository}/.git", f"--work-tree={top}") if repository else ()
    own = folder / OWN_RULES
    lines = text.read(own, lossy=True).split("\n") if own.is_file() else ()
    rules = ("--exclude-standard", *(f"--exclude={line}" for line in lines if line[:1] == "!"))
    with git.started(folder, *start, "ls-files", "-z", "--others", *rules) as others:
        tracked = set(git.names(folder, *start, "ls-files", "-z"))
        found = GitListing(tracked, {name.rstrip("/") for name in git.names_from(others)})
    return found if tracked or not _is_ignored(folder, top, *start) else None


def _is_ignored(folder: Path, top: Path, *start: str) -> bool:
    name = f"./{folder.relative_to(top)}"
    return top != folder and bool(
        git.names(top, *start, "check-ignore", "-z", "--stdin", given=name)
    )


def _without_our_ignores(found: GitListing, folder: Path, project: Path, top: Path) -> GitListing:
    """Let git judge by the `.podguardignore` files, as the `.gitignore`s of an empty checkout."""
    inside = (folder / name for name in found.with_tracked | found.with_untracked)
    above = (parent for parent in (folder, *folder.parents) if parent.is_relative_to(top))
    paths = [path for parent in (*inside, *above) if os.path.isfile(path := parent / OWN_RULES)]
    if not paths:
        return found
    with _empty_repository() as scratch:
        for path in paths:
            (place := scratch / path.parent.relative_to(top)).mkdir(parents=True, exist_ok=True)
            (place / ".gitignore").write_text(text.read(path, lossy=True), "utf-8")
        (here := scratch / folder.relative_to(top)).mkdir(parents=True, exist_ok=True)
        ask = ("-c", f"core.excludesFile={os.devnull}", "check-ignore", "-z", "--stdin")
        names = "\0".join(f"./{name}" for name in (*found.tracked, *found.untracked))
        if _is_ignored(here, scratch):
            return found if folder == project else GitListing(set(), set())
        hidden = {name[2:] for name in git.names(here, *ask, given=names)}
    return replace(found, tracked=found.tracked - hidden, untracked=found.untracked - hidden)


def _without_git(top: Path) -> Iterator[str]:
    """Follow the ignore files as a library does, on a machine that has no git."""
    from pathspec import GitIgnoreSpec

    pending: list[tuple[Path, list[tuple[Path, GitIgnoreSpec]]]] = [(top, [])]
    while pending:
        folder, rules = pending.pop()
        for path in filter(Path.is_file, (folder / ".gitignore", folder / OWN_RULES)):
            try:
                spec = GitIgnoreSpec.from_lines(text.read(path, lossy=True).split("\n"))
            except ValueError as error:
                raise UsageError(f"{path}: {error}; with git installed, it can be read") from None
            rules = [(folder, spec), *rules]
        for path in folder.iterdir():
            end = "/" if path.is_dir() and not path.is_symlink() else ""
            said = (s.check_file(f"{path.relative_to(at)}{end}").include for at, s in rules)
            if path.name == ".git" or next((each for each in said if each is not None), False):
                continue
            if end:
                pending.append((path, rules))
            else:
                yield path.relative_to(top).as_posix()


@contextlib.contextmanager
def _empty_repository() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="podguard-") as scratch:
        git.names(Path(scratch), "init", "--quiet", "--template=")
        yield Path(scratch)
