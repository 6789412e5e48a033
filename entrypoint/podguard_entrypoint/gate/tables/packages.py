"""What is known of widely used GPU packages, beyond what their files show."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Mapping, NamedTuple, Sequence

from ..facts import NOTHING
from . import load


class KnownPackage(NamedTuple):
    name: str
    title: str = ""
    names: str = ""
    """A pattern for its other distributions and modules."""
    uses: Sequence[str] = ()
    """The packages through which it surely reaches the GPU."""
    implied_by: Sequence[str] = ()
    """Methods, and keyword arguments with their value, that make another library import it."""
    is_framework: bool = False
    """Whether it reaches the GPU without torch."""
    is_often_on_the_cpu: bool = False
    """Whether its usual wheel has GPU code, which jobs that have another framework leave unused."""
    asks_for_cpu: str = ""
    asks_for_gpu: str = ""
    """Patterns for the words with which a job's source chooses a device for it."""
    core: Mapping[str, str] = NOTHING
    """Patterns for the files that must run, each with one for the cards that need it, or all.

    A file goes by its path within the package's folder, here and in `optional`.
    """
    optional: str = ""
    """A pattern for the other files that it can do without."""
    ptx_is_intended: bool = False
    """Whether its makers serve supported cards through PTX."""
    loads: Sequence[str] = ()
    """The libraries of its CUDA version that it opens while it runs, without linking to them."""
    oldest_card: str = ""
    oldest_card_in: str = ""
    """The versions to which that applies, if not all."""
    has_a_step: bool = False
    """Whether a smoke step of its name runs an operation through it."""
    gpu_build: str = ""
    """What to install where it has no GPU code."""
    cpu_build: str = ""
    """The distribution that has to make way for that one."""
    in_logs: str = ""
    """A pattern for the words and paths by which an error shows that it comes from this package."""

    @property
    def label(self) -> str:
        return self.title or self.name

    @property
    def replacement(self) -> str:
        """What to install where it has no GPU code, with what to remove for it."""
        if self.cpu_build:
            return f"{self.gpu_build} in place of {self.cpu_build}"
        return self.gpu_build


class BadPair(NamedTuple):
    package: str
    versions: str
    problem: str
    fix: str
    source: str
    cards: str = ""
    beside: Sequence[str] = ()
    """Another package and its versions."""


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


@lru_cache(maxsize=None)
def known() -> tuple[KnownPackage, ...]:
    return tuple(KnownPackage(n, **row) for n, row in load("gpu_packages")["packages"].items())


def named(name: str) -> KnownPackage:
    """Return the package that a distribution or module belongs to, or one with just its name."""
    match = _any_name().fullmatch(normalised(name))
    return known()[int(match.lastgroup[1:])] if match and match.lastgroup else KnownPackage(name)


def is_known(name: str) -> bool:
    return bool(_any_name().fullmatch(normalised(name)))


def bad_pairs() -> list[BadPair]:
    return [BadPair(**row) for row in load("gpu_packages")["bad_pairs"]]


@lru_cache(maxsize=None)
def _any_name() -> re.Pattern[str]:
    groups = (f"(?P<p{n}>{p.name}|{p.names or p.name})" for n, p in enumerate(known()))
    return re.compile("|".join(groups))
