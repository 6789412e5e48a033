"""A virtual environment that lies over the packages of the Python which runs this code."""

from __future__ import annotations

import glob
import importlib.util
import json
import os
import re
import shutil
import site
import sys
from importlib import metadata
from typing import Collection, Iterable, Mapping

_STAND_IN = "podguard-stand-in"
# NVIDIA's libraries are found by their path from the package that links to them.
_ALWAYS_SHARED = "nvidia"
_INHERIT = (  # in a .pth file, a comprehension cannot see what its own line has imported
    "import site, sys; is_new = lambda p, known=sys.path: p not in known; "
    "list(map(site.addsitedir, filter(is_new, {folders!a})))\n"
)
_PUT_FIRST = (
    "import site, sys; p = {folder!a}; "
    "at = [each.endswith('-packages') for each in sys.path].index(True); "
    "p in sys.path or (sys.path.insert(at, p), site.addsitedir(p))\n"
)
_SWAP = (
    "import sys; views = {views!a}; "
    "sys.path[:] = dict.fromkeys(map(views.get, sys.path, sys.path))\n"
)

Packages = Mapping[str, metadata.Distribution]


def normal_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def packages_in(folders: list[str]) -> dict[str, metadata.Distribution]:
    """Return the packages in some folders by name. Of two with one name, the first counts."""
    found = reversed(list(metadata.distributions(path=folders)))
    named = ((each.metadata["Name"], each) for each in found if _metadata_of(each))
    return {normal_name(name): each for name, each in named if name and each.version}


def top_names(package: metadata.Distribution) -> set[str]:
    """Return the names by which a package is imported."""
    return {entry.partition(".")[0] for entry in _top_entries(package)}


def version_or_commit(package: metadata.Distribution) -> str:
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if "vcs_info" not in origin:
        return package.version
    inside = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    return f"{origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}{inside}"


class Overlay:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.python = os.path.join(folder, "bin", "python")
        (self._packages,) = glob.glob(
            os.path.join(glob.escape(folder), "lib/python*/site-packages")
        )

    def all_packages(self) -> dict[str, metadata.Distribution]:
        """Return its own, and the stand-ins."""
        return packages_in([self._packages])

    def own_packages(self) -> dict[str, metadata.Distribution]:
        found = self.all_packages().items()
        return {name: each for name, each in found if each.read_text(_STAND_IN) is None}

    def inherit(self) -> None:
        """Let the environment import the image's packages, after its own."""
        self._write("zz_podguard_image.pth", _INHERIT.format(folders=_image_folders()))

    def stand_in_for(self, packages: Packages) -> None:
        """Make uv take the image's packages for installed, although it ignores inherited ones.

        Each gets its metadata here and an empty list of files. So uv keeps it where it satisfies
        the requirements, and otherwise removes only that metadata.
        """
        for name, package in packages.items():
            folder = f"{name.replace('-', '_')}-{package.version}.dist-info"
            self._write(f"{folder}/METADATA", _with_requirements(package))
            self._write(f"{folder}/{_STAND_IN}", "")
            # A build in the environment finds setuptools' commands through these.
            self._write(f"{folder}/entry_points.txt", package.read_text("entry_points.txt") or "")
            listed = ("METADATA", "entry_points.txt", _STAND_IN, "RECORD")
            self._write(f"{folder}/RECORD", "".join(f"{folder}/{file},,\n" for file in listed))

    def drop_stand_ins(self, names: Collection[str]) -> None:
        for mark in glob.glob(os.path.join(glob.escape(self._packages), "*", _STAND_IN)):
            folder = os.path.dirname(mark)
            if normal_name(os.path.basename(folder).partition("-")[0]) in names:
                shutil.rmtree(folder)

    def hide(self, hidden: Packages, image: Packages) -> None:
        """Put a folder of links to all else in the place of each that holds one of these packages.

        So neither an import nor a search of the metadata finds them, and the image stays as it is.
        """
        if not hidden:
            return
        shared = {
            e for name, each in image.items() if name not in hidden for e in _top_entries(each)
        }
        gone = {entry for each in hidden.values() for entry in _top_entries(each)} - shared
        views: dict[str, str] = {}
        for folder in filter(os.path.isdir, sys.path):
            entries = set(os.listdir(folder))
            unwanted = {e for e in entries if e in gone or _described_by(e) in hidden}
            if any(map(_described_by, unwanted)):
                views[folder] = view = os.path.join(self._folder, "image", str(len(views)))
                os.makedirs(view)
                for entry in entries - unwanted:
                    os.symlink(os.path.join(folder, entry), os.path.join(view, entry))
        self._write("zzz_podguard_hidden.pth", _SWAP.format(views=views))

    def link_command(self, program: str) -> None:
        """Put a program first on the job's PATH, unless the job has installed its own."""
        link = os.path.join(os.path.dirname(self.python), os.path.basename(program))
        if not os.path.lexists(link):
            os.symlink(program, link)

    def link_shared_folders(self, packages: Iterable[metadata.Distribution]) -> None:
        """Complete the folders that a new package shares with one of the image's, and hides."""
        shared = {_ALWAYS_SHARED, *os.listdir(self._packages)} - {"__pycache__"}
        for package in packages:
            self._link(package, (name for name in _files(package) if name.split("/")[0] in shared))

    def link_whole(self, packages: Iterable[metadata.Distribution]) -> None:
        """Make some of the image's packages part of an environment that inherits nothing."""
        for package in packages:
            self._link(package, _files(package))
            for entry in package.entry_points:
                if entry.group == "console_scripts":
                    self._write_command(entry.name, entry.value)

    def link_pip(self) -> None:
        """Lend the image's pip to an environment that has none."""
        pip, link = importlib.util.find_spec("pip"), os.path.join(self._packages, "pip")
        if pip and pip.origin and not os.path.lexists(link):
            os.symlink(os.path.dirname(pip.origin), link)

    def show_to_the_image(self) -> None:
        """Put the environment first in the image's own Python too.

        The image's commands, such as torchrun, start that Python and must find the job's packages.
        """
        with open(os.path.join(_image_folders()[0], "zzz_podguard_overlay.pth"), "w") as file:
            file.write(_PUT_FIRST.format(folder=self._packages))

    def _link(self, package: metadata.Distribution, names: Iterable[str]) -> None:
        for name in names:
            link, target = os.path.join(self._packages, name), str(package.locate_file(name))
            if not os.path.lexists(link) and os.path.exists(target):
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(target, link)

    def _write_command(self, name: str, function: str) -> None:
        path = os.path.join(os.path.dirname(self.python), name)
        module, _, attribute = function.partition(":")
        with open(path, "w", encoding="utf-8") as file:
            file.write(f"#!{self.python}\nimport sys, importlib\n")
            file.write(f"sys.exit(importlib.import_module({module!r}).{attribute}())\n")
        os.chmod(path, 0o755)

    def _write(self, name: str, content: str) -> None:
        path = os.path.join(self._packages, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w", encoding="utf-8") as file:
            file.write(content)


def _image_folders() -> list[str]:
    users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [folder for folder in (*users, *site.getsitepackages()) if os.path.isdir(folder)]


def _metadata_of(package: metadata.Distribution) -> str | None:
    try:
        return (
            package.read_text("METADATA") or package.read_text("PKG-INFO") or package.read_text("")
        )
    except (OSError, ValueError):
        return None


def _with_requirements(package: metadata.Distribution) -> str:
    """Return the metadata that a resolver needs, also of a package that has only an egg-info."""
    fields = package.metadata
    lines = [
        *("Metadata-Version: 2.1", f"Name: {fields['Name']}", f"Version: {package.version}"),
        *(f"Provides-Extra: {extra}" for extra in fields.get_all("Provides-Extra") or ()),
        *(f"Requires-Dist: {requirement}" for requirement in package.requires or ()),
    ]
    return "\n".join([*lines, ""])


def _top_entries(package: metadata.Distribution) -> set[str]:
    named = (package.read_text("top_level.txt") or "").split()
    return {*named, *(name.partition("/")[0] for name in _files(package))}


def _described_by(entry: str) -> str | None:
    return normal_name(entry.partition("-")[0]) if entry.endswith("-info") else None


def _files(package: metadata.Distribution) -> list[str]:
    lines = (package.read_text("RECORD") or "").splitlines()
    names = (line.rsplit(",", 2)[0] for line in lines)
    return [name for name in names if not name.startswith(("..", "/")) and ".pyc" not in name]
