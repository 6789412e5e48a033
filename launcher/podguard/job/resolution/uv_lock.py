"""What a uv.lock installs on the pod's platform."""

from __future__ import annotations

import tomllib
from pathlib import Path
from urllib.parse import unquote

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from podguard_entrypoint import versions

from ...system import text
from ..requirements.steps import Line, Origin
from ..setup import Lock
from .compilation import Platform
from .solution import Package, Packages
from .uv import NoSolutionError, Uv

_OLD_MANYLINUX = ("manylinux2014", "manylinux2010", "manylinux1", "linux")


def locked_packages(uv: Uv, root: Path, lock: Lock, platform: Platform) -> Packages:
    """Raise NoSolutionError if a package has no file that the platform can install."""
    export = ["export", "--frozen", "--offline", "--no-build", "--no-hashes", "--no-emit-local"]
    export.append("--no-config")  # whose required-version may not be that of our uv
    exported = uv.run([*export, *lock.arguments], root / lock.folder)
    rows = tomllib.loads(text.read(root / lock.folder / "uv.lock")).get("package", ())
    markers, accepted, packages = platform.markers, _tags(platform), {}
    for line in exported.splitlines():
        wanted = Line(line).requirement
        if not wanted or (wanted.marker and not wanted.marker.evaluate(markers)):
            continue
        pinned = str(wanted.specifier).removeprefix("==")
        row = next(r for r in rows if r["name"] == wanted.name and pinned in ("", r.get("version")))
        places = (wheel.get("url") or wheel.get("path", "") for wheel in row.get("wheels", ()))
        wheel = next((place for place in places if _tags_of(place) & accepted), "")
        if row.get("wheels") and not wheel and "sdist" not in row:
            locked = f"{wanted.name}=={row.get('version')}"
            raise NoSolutionError(f"{locked} has no wheels for Python {platform.python} on Linux.")
        packages[wanted.name] = Package(
            row.get("version", ""), (Origin("uv.lock"),), wheel, not wanted.url
        )
    return packages


def _tags(platform: Platform) -> set[tags.Tag]:
    python, glibc = versions.parse(platform.python), versions.parse(platform.glibc)
    names = (*(f"manylinux_2_{minor}" for minor in range(glibc[1] + 1)), *_OLD_MANYLINUX)
    systems = [f"{name}_{platform.cpu}" for name in names]
    abi = f"cp{python[0]}{python[1]}"
    return {*tags.cpython_tags(python, [abi], systems), *tags.compatible_tags(python, abi, systems)}


def _tags_of(place: str) -> frozenset[tags.Tag]:
    try:
        return parse_wheel_filename(unquote(place).rpartition("/")[2])[3]
    except InvalidWheelFilename:
        return frozenset()
