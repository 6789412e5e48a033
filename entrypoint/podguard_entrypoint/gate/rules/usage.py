"""Which of an environment's software does a job's GPU work."""

from __future__ import annotations

from typing import Iterable, Mapping, Sequence

from ..facts import Build, Library, Needs
from ..tables import packages
from ..tables.packages import KnownPackage


def with_known_packages(needs: Needs) -> Needs:
    """Add the packages that those named are known to use, and say whether torch is among them."""
    known = [packages.named(name) for name in sorted(needs.packages)]
    for package in known:
        known += [used for used in map(packages.named, package.uses) if used not in known]
    uses_torch = "torch" in needs.features or any("torch" in package.uses for package in known)
    frameworks = {each for each in map(_name_if_framework, known) if each}
    on_the_cpu = {package.name for package in known if package.is_often_on_the_cpu}
    on_the_cpu.update(name for name in frameworks if needs.devices.get(name) == "cpu")
    unused = on_the_cpu if uses_torch or frameworks - on_the_cpu else set()
    names = needs.packages.union(package.name for package in known) - unused
    features = {"triton"} & names | ({"torch"} if uses_torch else set())
    return needs._replace(
        packages=frozenset(names),
        features=needs.features | features,
        torch=uses_torch or (needs.torch and not frameworks),
    )


def with_torch(needs: Needs) -> Needs:
    return with_known_packages(needs._replace(features=needs.features | {"torch"}))


def with_dependencies(needs: Needs, reached: Mapping[str, Sequence[str]], build: Build) -> Needs:
    """Follow the job's imports to what they depend on. `reached` lists that for each of them.

    A library that is built on torch seldom needs all the GPU packages that it installs. One that
    is not has no other way to the GPU.
    """
    if not needs.only_assumes_torch:
        return needs
    if any("torch" in names for names in reached.values()):
        return needs._replace(features=needs.features | {"torch"})
    with_code = {package_of(library).name for library in build.libraries}
    ways = with_code & {packages.named(n).name for names in reached.values() for n in names}
    if not ways or "torch" in needs.packages:
        return needs
    return with_known_packages(needs._replace(packages=needs.packages | ways, torch=False))


def for_an_unknown_job(needs: Needs, build: Build) -> Needs:
    """Take an environment's other frameworks for its purpose, if it has no torch for a GPU."""
    frameworks = {_name_if_framework(package_of(library)) for library in build.libraries} - {""}
    if not frameworks or "torch" in needs.features or (build.torch and not build.cpu_only):
        return needs
    return with_known_packages(needs._replace(packages=needs.packages | frameworks))


def package_of(library: Library) -> KnownPackage:
    return packages.named(library.package)


def is_needed(libraries: Iterable[Library], needs: Needs) -> bool:
    names = (name for library in libraries for name in (package_of(library).name, *library.names))
    return not needs.packages.isdisjoint(names)


def without_gpu_code(build: Build, needs: Needs) -> list[KnownPackage]:
    """Return the frameworks that were built for the CPU, if nothing else would use the GPU."""
    has_another_way = needs.torch or is_needed(build.libraries, needs)
    return [] if has_another_way else built_for_the_cpu(build, needs)


def built_for_the_cpu(build: Build, needs: Needs) -> list[KnownPackage]:
    with_code = {package_of(library).name for library in build.libraries}
    wanted = (package for package in packages.known() if package.name in needs.packages - with_code)
    return [package for package in wanted if package.gpu_build and build.version_of(package.name)]


def _name_if_framework(package: KnownPackage) -> str:
    return package.name if package.is_framework else ""
