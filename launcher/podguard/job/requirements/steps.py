"""What one run of an installer is asked for, whichever file or command asked."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name


@dataclass(frozen=True)
class Problem:
    """Something that is wrong with a job, as a sentence that begins with its place."""

    message: str
    is_certain: bool = False
    """Whether the job cannot possibly work."""


class Origin(NamedTuple):
    """Where a requirement comes from: a file, an option, or a package that depends on it."""

    name: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.name}, line {self.line}" if self.line else self.name


class Line(NamedTuple):
    text: str
    """A requirement, a path or a URL."""
    place: Origin = Origin()

    @property
    def requirement(self) -> Requirement | None:
        try:
            return Requirement(self.text)
        except InvalidRequirement:
            return None

    @property
    def name(self) -> str | None:
        requirement = self.requirement
        return canonicalize_name(requirement.name) if requirement else None


@dataclass
class InstallStep:
    """The project's own packages are not among the requirements, but their dependencies are."""

    requirements: list[Line] = field(default_factory=list)
    constraints: list[Line] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    """Lines of a requirements file, such as `--index-url URL`."""
    flags: set[str] = field(default_factory=set)
    """Any of `upgrade`, `reinstall`, `no-deps` and `pre`."""
    uv: dict[str, Any] = field(default_factory=dict)
    """The project's `[tool.uv]`."""
    pythons: str = ""
    """The versions of Python that it insists on, as a specifier."""
    local_packages: set[str] = field(default_factory=set)
    lines_with_urls: list[str] = field(default_factory=list)
    """As they are written, before variables are filled in."""
    gaps: list[str] = field(default_factory=list)
    """Why it may install more than is known here."""
    problems: list[Problem] = field(default_factory=list)
    may_work_anyway: bool = False
    """Whether other commands may cure or forgive what is wrong with it."""

    @property
    def index_url(self) -> str | None:
        """The index that it names in place of the configured one."""
        options = (option.partition(" ") for option in reversed(self.options))
        return next((value for name, _, value in options if name == "--index-url"), None)

    def insist_on(self, pythons: str) -> None:
        self.pythons = ",".join(filter(None, (self.pythons, pythons)))


def place_of(words: str, name: str, content: str) -> Origin:
    """Return the file and the first line that holds some words, for formats that lose the line."""
    quoted = (content.find(f"{quote}{words}{quote}") for quote in ('"', "'", ""))
    at = next((at for at in quoted if at >= 0), None)
    return Origin(name, 0 if at is None else content.count("\n", 0, at) + 1)
