"""Chooses what is installed before a job starts, from its files and options."""

from __future__ import annotations

import os
import posixpath
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from packaging.utils import canonicalize_name

from podguard_entrypoint.errors import UsageError

from ..system import text
from ..system.units import first_few
from . import commands, git_version
from .requirements import conda, declared, locks
from .requirements.declared import Declared
from .requirements.pip import Reader
from .requirements.steps import InstallStep, Line, Origin
from .selection import Selection

_GENERATED = ".podguard-requirements.txt"
_GENERATED_CONSTRAINTS = ".podguard-constraints.txt"
_GENERATED_COMMITS = ".podguard-commits.txt"
_NOT_READ = (
    *("pixi.toml", "Pipfile", "conda-lock.yml", "requirements*.txt", "requirements/*.txt"),
    *("Dockerfile", "setup.sh", "install.sh", "environment*.y*ml"),
)


@dataclass(frozen=True)
class Lock:
    folder: str
    arguments: tuple[str, ...]
    """The extras and groups, as `uv sync` takes them."""


@dataclass(frozen=True)
class Setup:
    """What podguard installs by itself."""

    command: str
    """The same as a shell command, for a pod that uv cannot be had in."""
    arguments: tuple[str, ...] = ()
    """For `uv pip install`."""
    step: InstallStep = field(default_factory=InstallStep)
    lock: Lock | None = None
    is_optional: bool = False
    """Whether the job starts even if this fails, since the file may not be meant for pip."""
    preferred_python: str = ""
    notes: tuple[str, ...] = ()
    without_the_project: tuple[str, ...] | None = None
    """The arguments for its dependencies alone, if the project is installed as a package."""


def with_packages(setup: Setup | None, names: Sequence[str], place: str) -> Setup:
    """Return a setup that also installs these packages."""
    setup = setup or Setup("")
    setup.step.requirements += [Line(name, Origin(place)) for name in names]
    also = shlex.join(
        ["uv", "pip", "install", *names] if setup.lock else ["pip", "install", *names]
    )
    command = " && ".join(filter(None, (setup.command, also)))
    alone = setup.without_the_project
    return replace(
        setup,
        command=command,
        arguments=(*setup.arguments, *names),
        without_the_project=None if alone is None else (*alone, *names),
        is_optional=False,
    )


class Chooser:
    def __init__(
        self,
        selection: Selection,
        workdir: str,
        env: Mapping[str, str],
        extras: Sequence[str],
        imported: Collection[str],
    ) -> None:
        self._selection = selection
        self._extras = [canonicalize_name(name) for name in extras]
        self._imported = imported
        self._env = env
        self._script = ""
        self._workdir = workdir
        self._reader = Reader(selection.root, env, workdir)

    def default(self, script: str | None, *, is_named: bool) -> Setup | None:
        """Return the setup from the script's own metadata, or from the file nearest to it.

        A script that a command only mentions comes after the project's own top folder.
        """
        near = [str(parent) for parent in PurePosixPath(script or "x").parents]
        below = [
            each for each in near if is_named and PurePosixPath(each).is_relative_to(self._workdir)
        ]
        above = map(str, PurePosixPath(self._workdir).parents)
        folders = list(dict.fromkeys([*below, self._workdir, *near, *above]))
        self._script = script or ""
        setup = next(filter(None, self._choices(script, folders)), None)
        if setup is None:
            self._check_extras(Declared())
            return None
        git_version.provide(self._reader.projects, self._selection)
        if not setup.step.uv and self._file(self._workdir, "pyproject.toml"):
            of_uv = self._declared(self._workdir).uv
            setup.step.uv = {key: value for key, value in of_uv.items() if key != "sources"}
        return setup

    def _choices(self, script: str | None, folders: Sequence[str]) -> Iterator[Setup | None]:
        yield self._inline(script) if script and script.endswith(".py") else None
        for folder in folders:
            yield self._listed(folder) or self._locked(folder) or self._project(folder)
        for folder in folders:
            yield self._conda(folder) or self._setuptools(folder)

    def _inline(self, script: str) -> Setup | None:
        path = self._selection.path_of(script) if self._selection.has_file(script) else None
        found = path and declared.of_script(script, text.read(path, lossy=True))
        if not (found and found.requirements):
            return None
        has_sources = found.uv.keys() & {"sources", "index"}
        for folder in () if has_sources else map(str, PurePosixPath(script).parents):
            own = self._declared(folder) if self._file(folder, "pyproject.toml") else Declared()
            name = canonicalize_name(own.name)
            if line := next((listed for listed in found.requirements if listed.name == name), None):
                others = [listed for listed in found.requirements if listed is not line]
                return self._with_the_checkout(replace(found, requirements=others), folder, line)
        return self._dependencies(found, self._workdir, script)

    def _with_the_checkout(self, others: Declared, folder: str, line: Line) -> Setup:
        """Install the package that a script lies in from its folder, with the user's edits."""
        extras = sorted(line.requirement.extras if line.requirement else ())
        self._reader.project(folder, extras, line.place)
        self._dependencies(others, self._workdir, self._script)  # which adds them to the step
        listed = [each.text for each in others.requirements or ()]
        return self._by_pip(["-e", self._target(folder, extras), *listed])

    def _listed(self, folder: str) -> Setup | None:
        if not (name := self._file(folder, "requirements.txt")):
            return None
        self._reader.file(name, Origin(name))
        if not (self._reader.written or self._reader.step.problems):
            return None
        if not all(map(self._selection.has_file, self._reader.files)):
            name = self._generate()
        arguments = ["-r", self._seen(name)]
        if self._extras:
            found = self._declared(folder)
            self._check_extras(found)
            self._reader.declared(replace(found, requirements=[], uv={}), self._extras, folder)
            arguments += self._texts(found, self._extras)
        return self._by_pip(arguments)

    def _locked(self, folder: str) -> Setup | None:
        if not self._file(folder, "pyproject.toml") or not (lock := self._lock_for(folder)):
            return None
        member = lock.member_with(self._script) or folder
        found, folder = self._declared(member), lock.folder
        self._check_extras(found)
        chosen = [f"--{'extra' if n in found.extras else 'group'}={n}" for n in self._extras]
        if member != folder:
            chosen.append(f"--package={found.name}")
        where = [] if folder == self._workdir else ["--project", self._seen(folder)]
        options = shlex.join(["--frozen", *where, *chosen])
        command = (
            "{ command -v uv >/dev/null || pip install -q uv; } && "
            f'UV_PROJECT_ENVIRONMENT="$PWD/.venv" uv sync {options}'
        )
        self._reader.projects[member] = found
        step = InstallStep(
            uv={key: value for key, value in found.uv.items() if key == "required-version"},
            pythons=lock.pythons,
            local_packages={canonicalize_name(found.name), *lock.members.values()},
        )
        pinned = self._file(folder, ".python-version") or self._file(".", ".python-version")
        python = text.read(self._selection.path_of(pinned), lossy=True).strip() if pinned else ""
        notes = [
            f"{line.place}: uv.lock lacks {line.name}, so it is not installed. Run `uv lock`."
            for line in found.requirements or ()
            if line.name and line.name not in lock.names
        ]
        locked = Lock(folder, tuple(chosen))
        return Setup(
            command, step=step, lock=locked, preferred_python=python, notes=tuple(notes[:3])
        )

    def _lock_for(self, folder: str) -> locks.LockFile | None:
        """Return the folder's own lock file, or that of the workspace that it is a member of."""
        for above in (folder, *map(str, PurePosixPath(folder).parents)):
            if name := self._file(above, "uv.lock"):
                lock = locks.of_uv(name, self._selection.path_of(name))
                return lock if above == folder or folder in lock.members else None
        return None

    def _project(self, folder: str) -> Setup | None:
        if not (name := self._file(folder, "pyproject.toml")):
            return None
        found = self._declared(folder)
        if found.is_package:
            return self._held_to_its_lock(self._package(found, folder, name), folder)
        is_listed_here = any(line.place.name == name for line in found.requirements or ())
        if is_listed_here or (self._extras and not self._file(folder, "setup.py")):
            return self._held_to_its_lock(self._dependencies(found, folder, name), folder)
        return None

    def _held_to_its_lock(self, setup: Setup, folder: str) -> Setup:
        """Add the pins of Poetry's or PDM's lock, but none that the project has since outgrown."""
        name = self._file(folder, "poetry.lock") or self._file(folder, "pdm.lock")
        lines = (
            list(dict.fromkeys(locks.pins_in(name, self._selection.path_of(name)))) if name else []
        )
        if not lines:
            return setup
        step, commits = setup.step, {line.name: line for line in lines if " @ git+" in line.text}
        outgrown = [line for line in lines if any(_rules_out(r, line) for r in step.requirements)]
        pins = [line for line in lines if line.name and line.name not in commits]
        indexes = [line.text for line in lines if line.text.startswith("--")]
        step.constraints += [line for line in pins if line not in outgrown]
        step.options += indexes
        step.requirements = [commits.get(line.name, line) for line in step.requirements]
        texts = [*indexes, *(line.text for line in step.constraints)]
        for_pip = ["-c", self._seen(self._write(_GENERATED_CONSTRAINTS, texts))]
        for_uv = [*for_pip]
        if commits:
            path = self._write(_GENERATED_COMMITS, [line.text for line in commits.values()])
            for_uv += ["--override", self._seen(path)]
        alone = setup.without_the_project
        notes = [
            f"{name} is out of date for {line.name}, so that is not pinned." for line in outgrown
        ]
        return replace(
            setup,
            command=f"{setup.command} {shlex.join(for_pip)}",
            arguments=(*setup.arguments, *for_uv),
            without_the_project=None if alone is None else (*alone, *for_uv),
            notes=tuple(notes[:3]),
        )

    def _setuptools(self, folder: str) -> Setup | None:
        name = self._file(folder, "setup.py")
        content = text.read(self._selection.path_of(name), lossy=True) if name else ""
        if not (name and ("setuptools" in content or "distutils" in content)):
            return None
        return replace(self._package(self._declared(folder), folder, name), is_optional=True)

    def _conda(self, folder: str) -> Setup | None:
        name = self._file(folder, "environment.yml") or self._file(folder, "environment.yaml")
        if name is None:
            return None
        try:
            found = conda.read(name, self._selection.path_of(name), self._imported)
        except ValueError as error:
            note = f"{name} is not installed, since {error}. Mend it, or use --setup."
            return Setup("", notes=(note,))
        self._check_extras(Declared())
        self._reader = Reader(self._selection.root, self._env, folder)
        for line in found.lines:
            self._reader.line(line, beside=folder)
        cure = "What PyPI has too can go into its pip: list."
        notes = [f"{name}: podguard uses pip, and leaves out {first_few(found.left_out)}. {cure}"]
        setup = self._by_pip(["-r", self._seen(self._generate())])
        noted = tuple(notes) if found.left_out else ()
        return replace(setup, is_optional=True, preferred_python=found.python, notes=noted)

    def _package(self, found: Declared, folder: str, place: str) -> Setup:
        self._check_extras(found)
        self._reader.project(folder, self._extras, Origin(place))
        extras = [name for name in self._extras if name not in found.groups or name in found.extras]
        groups = [
            name for name in self._extras if name in found.groups and name not in found.extras
        ]
        setup = self._by_pip(["-e", self._target(folder, extras), *self._texts(found, groups)])
        if found.requirements is None or "sources" in found.uv:
            return setup
        listed = (line.text for line in self._reader.step.requirements)
        return replace(setup, without_the_project=tuple(listed))

    def _dependencies(self, found: Declared, folder: str, name: str) -> Setup:
        """Install what a file lists. Only uv's own reading of it follows its choice of sources."""
        self._check_extras(found)
        self._reader.step.insist_on(found.pythons)
        self._reader.declared(found, self._extras, folder)
        listed = [
            *(line.text for line in found.requirements or ()),
            *self._texts(found, self._extras),
        ]
        setup = self._by_pip(listed)
        if not found.uv.keys() & {"sources", "index"}:
            return setup
        chosen = (
            f"--extra={n}" if n in found.extras else f"--group={self._seen(name)}:{n}"
            for n in self._extras
        )
        return replace(setup, arguments=("-r", self._seen(name), *chosen))

    def _by_pip(self, arguments: Sequence[str]) -> Setup:
        return Setup(
            shlex.join(["pip", "install", *arguments]), tuple(arguments), self._reader.step
        )

    def _generate(self) -> str:
        """Put what was read into files that go along, in place of some that cannot."""
        lines = list(self._reader.written)
        if constraints := self._reader.step.constraints:
            self._write(_GENERATED_CONSTRAINTS, [line.text for line in constraints])
            lines.append(f"-c {_GENERATED_CONSTRAINTS}")
        return self._write(_GENERATED, lines)

    def _write(self, name: str, lines: Sequence[str]) -> str:
        self._selection.generated[name] = "".join(f"{line}\n" for line in lines)
        return name

    def _seen(self, name: str) -> str:
        return commands.seen_from(self._workdir, name)

    def _target(self, folder: str, extras: Sequence[str]) -> str:
        path = self._seen(folder)
        path = path if path.partition("/")[0] in (".", "..") else f"./{path}"
        return f"{path}[{','.join(extras)}]" if extras else path

    def _check_extras(self, found: Declared) -> None:
        known = sorted({*found.extras, *found.groups})
        for name in self._extras:
            if name not in known and (found.requirements is not None or not found.name):
                has = f"it has {', '.join(known)}" if known else "it has none"
                raise UsageError(f"--extra {name}: the project has no such extra or group; {has}")

    def _texts(self, found: Declared, names: Sequence[str]) -> list[str]:
        lists = (found.extras.get(name) or found.groups.get(name, ()) for name in names)
        return [line.text for lines in lists for line in lines]

    def _declared(self, folder: str) -> Declared:
        return declared.of_folder(self._selection.root / folder, folder)

    def _file(self, folder: str, name: str) -> str | None:
        path = posixpath.normpath(f"{folder}/{name}")
        return path if self._selection.has_file(path) else None


def ignored_file_warning(selection: Selection, workdir: str) -> str | None:
    """Return a warning if a dependency file would be installed, but stays at home."""
    for name in ("requirements.txt", "pyproject.toml", "environment.yml"):
        name = posixpath.normpath(f"{workdir}/{name}")
        if (selection.root / name).is_file() and not selection.has(name):
            return f"{name} is ignored, so it is not installed. Add --include {name}."
    return None


def unread_files_warning(selection: Selection, workdir: str) -> str | None:
    """Return a warning if the project says what it needs, in files that are not read."""
    patterns = (f"{'*/' * depth}{pattern}" for depth in range(3) for pattern in _NOT_READ)
    found = (
        str(p.relative_to(selection.root)) for each in patterns for p in selection.root.glob(each)
    )
    if not (names := list(dict.fromkeys(filter(selection.has_file, found)))[:3]):
        return None
    first = shlex.quote(os.path.relpath(names[0], workdir))
    cures = {".sh": f"--setup 'bash {first}'", ".txt": f"--setup 'pip install -r {first}'"}
    cure = cures.get(PurePosixPath(names[0]).suffix, "--setup to install what the job needs")
    if names[0].endswith("Dockerfile"):
        cure = f"--image with an image built from it, or {cure}"
    return (
        f"Nothing is installed: podguard does not read {', '.join(names)} by itself. Use {cure}; "
        "--setup '' says that the job needs nothing."
    )


def _rules_out(line: Line, pin: Line) -> bool:
    wanted, pinned = line.requirement, pin.requirement
    if not (wanted and pinned and line.name == pin.name) or wanted.marker or pinned.marker:
        return False
    return not all(wanted.specifier.contains(s.version, prereleases=True) for s in pinned.specifier)
