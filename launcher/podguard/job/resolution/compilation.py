"""What one run of an installer would install on the pod's platform, or why uv finds no solution."""

from __future__ import annotations

import re
import tempfile
import textwrap
import tomllib
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import tomli_w
from packaging.utils import canonicalize_name

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate.tables import torch_builds

from ... import data
from ...system import trace
from ..requirements import declared
from ..requirements.steps import InstallStep, Line, Origin, Problem
from .solution import Package, Packages
from .uv import NeedsBuildError, NoHashError, NoSolutionError, Uv

_LACKING = re.compile(
    r"([\w.-]+) was not found|no versions? of ([\w.-]+)|only ([\w.-]+)\S* (?:is|are) available"
    r"|([\w.-]+)\S* has no (?:usable )?wheels"
)
_ABOUT_PYTHON = re.compile(
    r"matching Python|(?:requires|depends on|does not satisfy) Python|for Python"
)
JOB = "podguard-job"
"""The project that uv is told it resolves."""
_MAX_SOURCE_RELEASES = 40
_WHEEL_MATTERS = ("hard_to_build", "built_with_torch", "compiled_against_torch")
_UV_SETTINGS = (
    *("index", "index-url", "extra-index-url", "index-strategy", "prerelease", "resolution"),
    *("exclude-newer", "constraint-dependencies", "override-dependencies", "exclude-dependencies"),
    *("dependency-metadata", "allow-insecure-host"),
)
_PIN = re.compile(
    r"(?m)^(?P<name>[\w.-]+)(?:==(?P<version>\S+)| @ (?P<url>\S+)).*?(?:# via (?P<via>.*))?$"
)


def is_about_python(reasons: str) -> bool:
    return bool(_ABOUT_PYTHON.search(reasons))


def problem_of(reasons: str, step: InstallStep, place: str, *, may_be_elsewhere: bool) -> Problem:
    """`may_be_elsewhere` says whether the pod may have a package that no index here has."""
    reasons = reasons.partition(" hint:")[0].replace(f"{JOB} depends on", "you require")
    lacking = [name for match in _LACKING.finditer(reasons) for name in match.groups() if name]
    named = [*lacking, *re.findall(r"[\w.-]*\w", reasons)]
    places = {line.name: line.place for line in reversed(step.requirements)}
    where = next((places[name] for name in named if name in places), place)
    of_the_system = re.compile(data.load("packages")["only_in_images"])
    may_be_there = lacking and (may_be_elsewhere or any(map(of_the_system.fullmatch, lacking)))
    message = f"{where}: {textwrap.shorten(reasons, 600)}"
    return Problem(message, not (may_be_there or step.gaps or step.may_work_anyway))


@dataclass(frozen=True)
class Platform:
    python: str
    glibc: str
    cpu: str

    @property
    def options(self) -> list[str]:
        manylinux = f"{self.cpu}-manylinux_{self.glibc.replace('.', '_')}"
        return ["--python-version", f"{self.python}.99", "--python-platform", manylinux]

    @property
    def markers(self) -> dict[str, str]:
        return {
            **dict.fromkeys(("python_full_version", "implementation_version"), f"{self.python}.99"),
            "python_version": self.python,
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
            "os_name": "posix",
            "sys_platform": "linux",
            "platform_system": "Linux",
            "platform_machine": self.cpu,
        }


@dataclass(frozen=True)
class Question:
    step: InstallStep
    platform: Platform
    installed: Mapping[str, str] = field(default_factory=dict)
    """The versions that are there already, and stay wherever they satisfy the step."""
    limits: Sequence[str] = ()
    """Constraints besides the step's own."""


def index_options(step: InstallStep) -> list[str]:
    """Return the options with which uv chooses among indexes as the project expects.

    pip takes the best version from any index, and uv the first index that has the package.
    """
    is_for_uv = step.uv.keys() & {"index", "index-strategy"}
    return [] if is_for_uv else ["--index-strategy", "unsafe-best-match"]


class Compiler:
    def __init__(self, uv: Uv) -> None:
        self._uv = uv
        self._source_releases: list[dict[str, Any]] = []
        self.unreadable: dict[str, str] = {}
        """The source releases whose dependencies are unknown, each with that as a sentence."""

    def packages(self, question: Question) -> Packages:
        """Return what would be installed. Raise NoSolutionError or UnansweredError."""
        folder, pins = self._resolve(question)
        known = data.load("packages")
        watched = {"torch", *(name for kind in _WHEEL_MATTERS for name in known[kind])}
        found = {}
        for pin in _PIN.finditer(pins):
            name, version, asked_by = pin["name"], pin["version"], _dependents(pin, question)
            if pin["url"]:
                found[name] = _at_a_url(pin["url"], asked_by)
            elif name in watched and question.installed.get(name) != version:
                wheel = self._wheel_of(f"{name}=={version}", question, folder)
                found[name] = Package(version, asked_by, wheel)
            else:
                found[name] = Package(version, asked_by)
        return found

    def objection(self, question: Question) -> str | None:
        """Return why the requirements cannot be met, or None if they can."""
        try:
            self._resolve(question)
        except NoSolutionError as error:
            return str(error)
        return None

    def check_url(self, line: str, platform: Platform) -> None:
        """Raise UnansweredError unless uv can read a requirement that is a URL."""
        folder = Path(tempfile.mkdtemp(dir=self._uv.scratch))
        (folder / "url.in").write_text(line, "utf-8")
        alone = ["pip", "compile", "url.in", "--no-deps", "--no-build-isolation"]
        self._uv.run([*alone, *platform.options], folder, seconds=25)

    def _resolve(self, question: Question) -> tuple[Path, str]:
        folder, step = Path(tempfile.mkdtemp(dir=self._uv.scratch)), question.step
        _write_question(question, folder)
        named = [line.text for line in step.requirements if line.name]
        first = ["--output-file", "pins.txt", "--annotation-style", "line"]
        while True:
            (folder / "pyproject.toml").write_text(self._pyproject(step, named), "utf-8")
            try:
                return folder, self._uv.run([*_arguments(question), *first], folder)
            except NeedsBuildError as error:
                self._read_source_release(error)
            except NoSolutionError as error:
                if "was not found" in str(error):
                    self._check_logins(question, folder)
                raise

    def _check_logins(self, question: Question, folder: Path) -> None:
        """Raise UnansweredError if an index wants a login, which `index_options` hides."""
        with trace.passing_over(NoSolutionError, NeedsBuildError):
            self._uv.run(_arguments(question, as_pip_does=False), folder)

    def _wheel_of(self, pin: str, question: Question, folder: Path) -> str:
        """Return the URL of a resolved release's wheel, or nothing if it has none.

        uv would download a wheel whose index gives no hash. Offline, it names the URL instead.
        """
        (folder / "pyproject.toml").write_text(self._pyproject(question.step, [pin]), "utf-8")
        (folder / "requirements.in").write_text("\n".join(question.step.options), "utf-8")
        alone = replace(question, step=replace(question.step, flags={"no-deps"}))
        only_wheels = ["--offline", "--only-binary", ":all:", "--format", "pylock.toml"]
        try:
            lock = tomllib.loads(self._uv.run([*_arguments(alone), *only_wheels], folder))
        except NoSolutionError:
            return ""
        except NoHashError as error:
            return error.url
        wheels = (wheel for row in lock.get("packages", ()) for wheel in row.get("wheels", ()))
        return next((wheel.get("url") or wheel["path"] for wheel in wheels), "")

    def _read_source_release(self, error: NeedsBuildError) -> None:
        name, _, version = error.release.partition("==")
        if not version or len(self._source_releases) >= _MAX_SOURCE_RELEASES:
            raise error
        needed = requirements_in(error.folder)
        if needed is None:
            self.unreadable[name] = str(error)
        extras = sorted(set(re.findall(r"""extra *== *['"]([\w.-]+)""", " ".join(needed or ()))))
        self._source_releases.append(
            {
                "name": name,
                "version": version,
                "requires-dist": needed or [],
                "provides-extras": extras,
            }
        )

    def _pyproject(self, step: InstallStep, requirements: list[str]) -> str:
        """Return a project with these requirements, since only there does uv follow sources."""
        settings = {key: step.uv[key] for key in _UV_SETTINGS if key in step.uv}
        own = settings.get("dependency-metadata")
        settings["dependency-metadata"] = [
            *(own if isinstance(own, list) else ()),
            *self._source_releases,
        ]
        if step.index_url:  # in a requirements file, it would rank below the configured one
            settings["index-url"] = step.index_url
        if requirements:
            settings["sources"] = _remote_sources(step.uv.get("sources"))
        project = {"name": JOB, "version": "0", "dependencies": requirements}
        return tomli_w.dumps({"project": project, "tool": {"uv": settings}})


def requirements_in(folder: Path) -> list[str] | None:
    """Return the requirements that an unpacked release states, without those that are not valid."""
    try:
        stated = declared.of_source_release(folder)
    except UsageError as error:
        trace.note_error(error)
        return None
    return stated and [text for text in stated if Line(text).name]


def _at_a_url(url: str, asked_by: tuple[Origin, ...]) -> Package:
    name = unquote(urlsplit(url).path).rpartition("/")[2]
    version, wheel = (name.split("-")[1], url) if name.endswith(".whl") else ("", "")
    return Package(version, asked_by, wheel, is_from_an_index=False)


def _arguments(question: Question, *, as_pip_does: bool = True) -> list[str]:
    flags = question.step.flags
    return [
        *("pip", "compile", "pyproject.toml", "requirements.in", "--constraint", "limits.in"),
        *("--find-links", "installed", "--no-build-isolation", "--no-header"),
        *question.platform.options,
        *(index_options(question.step) if as_pip_does else ()),
        *(["--no-deps"] if "no-deps" in flags else []),
        *(["--prerelease", "allow"] if "pre" in flags else []),
    ]


def _write_question(question: Question, folder: Path) -> None:
    """Write uv's input. What is installed becomes a wheel without files, and uv's first choice."""
    step = question.step
    files = {
        "requirements.in": [
            *step.options,
            *(line.text for line in step.requirements if not line.name),
        ],
        "limits.in": [*(line.text for line in step.constraints), *question.limits],
        "pins.txt": [f"{name}=={version}" for name, version in question.installed.items()],
    }
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines), "utf-8")
    (folder / "installed").mkdir()
    for name, version in question.installed.items():
        stem = f"{name.replace('-', '_')}-{version}"
        with zipfile.ZipFile(folder / "installed" / f"{stem}-py3-none-any.whl", "w") as wheel:
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            if torch := torch_builds.torch_required_by(name, version):
                metadata += f"Requires-Dist: torch=={torch}\n"
            wheel.writestr(f"{stem}.dist-info/METADATA", metadata)


def _dependents(pin: re.Match[str], question: Question) -> tuple[Origin, ...]:
    listed = [line.place for line in question.step.requirements if line.name == pin["name"]]
    via = (pin["via"] or "").split(", ")
    return (*listed[:1], *(Origin(name) for name in via if re.fullmatch(r"[\w.-]+", name)))


def _remote_sources(sources: Any) -> dict[str, Any]:
    """Return the sources that are no folders. The dependencies of those are in the step already."""
    kept: dict[str, Any] = {}
    for name, source in sources.items() if isinstance(sources, dict) else ():
        choices = [
            each
            for each in (source if isinstance(source, list) else [source])
            if isinstance(each, dict)
        ]
        remote = [
            each for each in choices if not each.keys() & {"path", "workspace", "extra", "group"}
        ]
        if remote:
            kept[canonicalize_name(name)] = remote
    return kept
