"""The result of resolving: packages with their versions, and who asked for each."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..requirements.steps import Origin, Problem


@dataclass(frozen=True)
class Package:
    version: str = ""
    """Empty if it is not known."""
    asked_by: tuple[Origin, ...] = ()
    """The packages that depend on it, and the places that list it."""
    wheel: str = ""
    """Its URL; empty if it has none. It is looked up only for the packages where that matters."""
    is_from_an_index: bool = True
    is_preinstalled: bool = False

    @property
    def needs_a_build(self) -> bool:
        return self.is_from_an_index and not (self.wheel or self.is_preinstalled)


Packages = dict[str, Package]


@dataclass
class Resolution:
    packages: Packages = field(default_factory=dict)
    """What the job asks for, after all steps. Of the image's packages, only torch's are known."""
    planned: Packages = field(default_factory=dict)
    """The same after the first step."""
    python: str = ""
    """The version to use in place of the image's."""
    spare_python: str = ""
    """The version that suits the job, where the image's is unknown and may be that very one."""
    torch_pinned_by: tuple[str, ...] = ()
    """Who rules out the image's torch."""
    torch_held_by: tuple[str, ...] = ()
    """The packages that allow no other torch than the resolved one."""
    torch_is_open: bool = False
    """Whether the image's torch, which is unknown, may do in place of the resolved one."""
    other_torches: tuple[str, ...] = ()
    """The versions of torch that meet the job's pins, if that was asked."""
    torches_on_the_index: tuple[str, ...] = ()
    gaps: list[str] = field(default_factory=list)
    """Why the job may install more or other packages."""
    troubles: list[str] = field(default_factory=list)
    """Those of them that would not be if all were well, as sentences."""
    problems: list[Problem] = field(default_factory=list)
