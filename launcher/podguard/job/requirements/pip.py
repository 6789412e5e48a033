"""Reads pip's arguments, requirements files and a shell's `pip install` lines into steps."""

from __future__ import annotations

import itertools
import os
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from packaging.utils import canonicalize_name

from podguard_entrypoint.gate import command_line

from ...system import text
from . import declared
from .declared import Declared
from .steps import InstallStep, Line, Origin, Problem

_SHORT = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable", "-i": "--index-url"}
_SHORT |= {"-f": "--find-links", "-U": "--upgrade", "-I": "--ignore-installed"}
_SHORT |= {"-C": "--config-settings", "--default-index": "--index-url"}
_FLAGS = {"--upgrade": "upgrade", "--no-deps": "no-deps", "--pre": "pre"}
_FLAGS |= dict.fromkeys(("--force-reinstall", "--ignore-installed", "--reinstall"), "reinstall")
_INDEXES = ("--index-url", "--extra-index-url", "--find-links", "--trusted-host")
_IGNORED_WITH_VALUE = (
    *("--config-settings", "--timeout", "--retries", "--cache-dir", "--progress-bar", "--hash"),
    *("--root-user-action", "--use-feature", "--no-binary", "--only-binary", "--global-option"),
)
_WITH_VALUE = ("--requirement", "--constraint", "--editable", *_INDEXES, *_IGNORED_WITH_VALUE)
_IGNORED = re.compile(
    r"-[qv]+|--(quiet|verbose|user|system|prefer-binary|require-hashes|break-system-packages"
    r"|disable-pip-version-check|no-(cache|cache-dir|build-isolation|input|compile|warn[\w-]+))"
)
_PATH = re.compile(r"(?:[\w.-]+ ?@ ?)?(?:file:(?://)?)?(?P<path>[^\[;]+?)(?:\[(?P<extras>.*)\])?")
_ARCHIVES = (".whl", ".zip", ".tar.gz")
_PIP = re.compile(r"(python[\d.]* -m |uv )?pip[\d.]*( -q)? install( |$)")
_INSTALL_NO_PACKAGE = {
    *("apt", "apt-get", "aws", "cat", "chmod", "cp", "curl", "echo", "git", "gunzip", "hf", "ln"),
    *("huggingface-cli", "ls", "mkdir", "mv", "nvidia-smi", "printf", "pwd", "rm", "set", "sleep"),
    *("df", "du", "grep", "gzip", "head", "sha256sum", "sort", "tail", "tar", "touch", "true"),
    *("unzip", "wandb", "wc", "wget"),
}


class Reader:
    """Collects one step. Paths are seen from `folder`, a path in the project."""

    def __init__(self, root: Path, env: Mapping[str, str], folder: str = ".") -> None:
        self.step = InstallStep()
        self.files: list[str] = []
        """The requirements files that were read."""
        self.written: list[str] = []
        """What they hold, as one file without includes and constraints."""
        self.projects: dict[str, Declared] = {}
        """The project's folders that are installed as packages."""
        self._root = root
        self._env = env
        self._folder = folder
        self._seen: set[tuple[str, str]] = set()

    def arguments(self, words: Sequence[str], place: Origin, beside: str | None = None) -> None:
        """Read what follows `pip install` or, `beside` some files, a line of options."""
        for option, value in _options(words):
            if option in ("--requirement", "--constraint"):
                name = value if "://" in value else self._path(value, beside)
                self.file(name, place, constrains=option == "--constraint")
            elif option in ("", "--editable"):
                self.requirement(Line(value, place))
            elif option in _FLAGS:
                self.step.flags.add(_FLAGS[option])
            elif option == "--find-links" and "://" not in value:
                choices = [self._root / self._path(value, base) for base in (beside, None)]
                self.step.options += [f"{option} {p.as_uri()}" for p in choices if p.exists()][:1]
            elif option in (*_INDEXES, "--no-index"):
                self.step.options.append(f"{option} {value}".strip())
            elif option not in _IGNORED_WITH_VALUE and not _IGNORED.fullmatch(option):
                self.step.gaps.append(f"{place} has {option}, which podguard cannot follow")

    def file(self, name: str, place: Origin, *, constrains: bool = False) -> None:
        if "://" in name:
            self.step.gaps.append(f"{place} reads requirements from a URL")
        elif not (self._root / name).is_file():
            self.step.problems.append(Problem(f"{place}: there is no file {name}.", True))
        elif self._is_new(name, "constraints" if constrains else "requirements"):
            self.files.append(name)
            for number, line in _logical_lines(text.read(self._root / name, lossy=True)):
                written = Line(line, Origin(name, number))
                self.line(written, beside=posixpath.dirname(name), constrains=constrains)

    def requirement(self, line: Line) -> None:
        parsed = line.requirement
        wanted = parsed.url or parsed.name if parsed else line.text
        if re.match(r"(?!file:)[\w+]+://", wanted) or (
            parsed and not parsed.url and not wanted.endswith(_ARCHIVES)
        ):
            self.step.requirements.append(line)
        elif (
            re.match(r"[./~]|file:|[^=<>]*/", wanted) or (self._root / self._path(wanted)).exists()
        ):
            self._local(line)
        else:
            advice = " Write == for a version." if re.search(r"\w ?= ?\d", wanted) else ""
            message = f"{line.place}: {line.text!r} is not a requirement.{advice}"
            is_forgiven = bool(
                re.match(r"[\w.\[\],-]+ *\(?([<>=!~]=|[<>])", wanted)
            )  # by older pips
            self.step.problems.append(Problem(message, not is_forgiven))

    def project(self, folder: str, extras: Iterable[str], place: Origin) -> None:
        """Add the dependencies of a folder that is installed as a package."""
        found = self.projects.get(folder) or declared.of_folder(self._root / folder, folder)
        self.projects[folder] = found
        self.step.local_packages.add(canonicalize_name(found.name))
        self.step.insist_on(found.pythons)
        if found.requirements is None:
            self.step.gaps.append(f"{place} has dependencies that only its build code knows")
        self.declared(found, extras, folder)

    def declared(self, found: Declared, extras: Iterable[str], folder: str = ".") -> None:
        self.step.uv = self.step.uv or found.uv
        for extra in ("", *map(canonicalize_name, extras)):
            lines = (
                found.extras.get(extra) or found.groups.get(extra) if extra else found.requirements
            )
            for line in (lines or ()) if self._is_new(folder, f"[{extra}]") else ():
                if line.requirement and line.name == canonicalize_name(found.name):
                    self.declared(found, line.requirement.extras, folder)
                else:
                    self._dependency(line, found, folder)

    def _dependency(self, line: Line, of: Declared, folder: str) -> None:
        """Add a requirement, or the folder that `[tool.uv.sources]` puts in its place."""
        sources = of.uv.get("sources")
        source = sources.get(line.name) if isinstance(sources, dict) else None
        if isinstance(source, dict) and source.get("workspace"):
            self._member(line, folder)
        elif isinstance(source, dict) and "path" in source and line.requirement:
            path = os.path.relpath(posixpath.join(folder, str(source["path"])), self._folder)
            self._local(Line(f"{path}[{','.join(line.requirement.extras)}]", line.place))
        else:
            self.requirement(line)

    def _member(self, line: Line, folder: str) -> None:
        above = (folder, *map(str, PurePosixPath(folder).parents))
        if any("workspace" in declared.of_folder(self._root / each, each).uv for each in above):
            self.step.gaps.append(f"{line.place} names a member of the workspace")
        else:
            advice = "Run podguard in the workspace's top folder."
            message = (
                f"{line.place}: {line.name} lies outside the folder that is uploaded. {advice}"
            )
            self.step.problems.append(Problem(message, True))

    def line(self, given: Line, beside: str, *, constrains: bool = False) -> None:
        """Read one line of a requirements file that lies in the folder `beside`."""
        written, place = given
        line = re.sub(r"\$\{([A-Z0-9_]+)\}", lambda m: self._env.get(m[1], m[0]), written)
        if not (constrains or re.match(r"-[rc]|--(requirement|constraint)", line)):
            self.written.append(written)
        if "://" in written:
            self.step.lines_with_urls.append(written)
        if unset := re.search(r"\$\{([A-Z0-9_]+)\}", line):
            self.step.problems.append(Problem(f"{place} needs a variable; add --env {unset[1]}."))
            self.step.gaps.append(f"{place} has a variable that is not set")
        elif line.startswith("-"):
            self.arguments(_words(line), place, beside)
        elif constrains:
            self.step.constraints += filter(lambda each: each.name, [_without_options(line, place)])
        else:
            self.requirement(_without_options(line, place))

    def _local(self, line: Line) -> None:
        wanted, _, marker = line.text.partition(";")
        named = _PATH.fullmatch(wanted.strip())
        name = self._path(named["path"].strip() if named else wanted)
        path = self._root / name
        if posixpath.isabs(name) or name.startswith("~"):
            self.step.gaps.append(f"{line.place} installs {name}, which only the pod may have")
        elif not path.exists():
            message = f"{line.place}: there is no file or folder {name}."
            beside = posixpath.dirname(self.files[-1]) if self.files else ""
            if beside and (self._root / beside / name).exists():
                message += f" To have it seen from {beside}, add --workdir {shlex.quote(beside)}."
            self.step.problems.append(Problem(message, not marker))
        elif name.split("/")[0] == "..":
            top = Path(os.path.commonpath([self._root, os.path.normpath(path)]))
            workdir = shlex.quote(os.path.relpath(self._root / self._folder, top))
            message = f"{line.place}: {name} lies outside the folder that is uploaded."
            advice = f"Run podguard in {top}, with --workdir {workdir}."
            self.step.problems.append(Problem(f"{message} {advice}", not marker))
        elif path.is_dir():
            self.project(
                name, re.findall(r"[\w.-]+", (named and named["extras"]) or ""), line.place
            )
        elif name.endswith(".whl"):
            wheel = f"{path.name.partition('-')[0]} @ {path.as_uri()}"
            self.step.requirements.append(line._replace(text=f"{wheel} ;{marker}".rstrip(" ;")))
        else:
            self.step.gaps.append(f"{line.place} installs an archive, which has to be built")

    def _path(self, name: str, beside: str | None = None) -> str:
        start = self._folder if beside is None else beside
        return posixpath.normpath(name if name.startswith("~") else posixpath.join(start, name))

    def _is_new(self, name: str, role: str) -> bool:
        key = (os.path.realpath(self._root / name), role)
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


@dataclass
class Script:
    readers: list[Reader] = field(default_factory=list)
    makes_files: bool = False
    """Whether it runs anything besides pip."""
    unknown: str | None = None
    """The first command that may install packages in a way that cannot be followed."""

    @property
    def steps(self) -> list[InstallStep]:
        return [reader.step for reader in self.readers]


def read_script(
    command: str, place: Origin, root: Path, folder: str, env: Mapping[str, str]
) -> Script:
    """`folder` is where in the project the command begins."""
    script = Script()
    for words, is_forgiven in _commands(command):
        variables = list(itertools.takewhile(command_line.is_assignment, words))
        words = words[len(variables) :]
        line = " ".join(words)
        is_plain = not any(re.match(r"PIP_|UV_|PATH=", word) for word in variables)
        if (pip := _PIP.match(line)) and is_plain and not re.search(r"[$`*{](?<![.=]\*)", line):
            reader = Reader(root, env, folder)
            reader.arguments(words[len(pip[0].split()) :], place)
            if script.makes_files:
                _turn_problems_into_gaps(reader.step)
            reader.step.may_work_anyway = is_forgiven
            script.readers.append(reader)
            continue
        script.makes_files = True
        if words[:1] == ["cd"] and len(words) == 2:
            folder = posixpath.join(folder, words[1])
        elif not (is_plain and words and words[0] in _INSTALL_NO_PACKAGE):
            script.unknown = script.unknown or (words or variables)[0].partition("=")[0]
    if "||" in command:
        script.unknown = script.unknown or "one command in place of another"
    return script


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each option in its long form with its value, and ("", word) for any other word."""
    rest = iter(words)
    for word in rest:
        if joined := re.fullmatch(r"(-[qvU]+)([rceif].*)", word):  # as in -qr
            yield from _options([joined[1]])
            word = f"-{joined[2]}"
        if not word.startswith("-"):
            yield "", word
        elif re.fullmatch(r"-[qvU]{2,}", word):
            yield "--upgrade" if "U" in word else word, ""
        else:
            option, value = word.partition("=")[::2] if word[:2] == "--" else (word[:2], word[2:])
            option = _SHORT.get(option, option)
            yield option, value or (next(rest, "") if option in _WITH_VALUE else "")


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        return line.split()


def _without_options(line: str, place: Origin) -> Line:
    return Line(re.split(r"\s+--(?=hash|config-|global-|install-)", line)[0], place)


def _logical_lines(content: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, joined at backslashes and without comments."""
    first, joined = 1, ""
    for number, line in enumerate([*content.split("\n"), ""], 1):
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            joined += line[:-1]
            continue
        if whole := re.sub(r"(^|\s)#.*", "", joined + line).strip():
            yield first, whole
        first, joined = number + 1, ""


def _turn_problems_into_gaps(step: InstallStep) -> None:
    """Turn a missing file into a gap, where an earlier command may have made it."""
    step.gaps += [problem.message.rstrip(".") + " yet" for problem in step.problems]
    step.problems.clear()


def _commands(line: str) -> Iterator[tuple[list[str], bool]]:
    """Yield each simple command, and whether its failure ends nothing."""
    commands = list(command_line.simple_commands(line))
    stops_at_errors = bool(re.search(r"\bset -\w*e", line))
    for at, (words, _) in enumerate(commands):
        goes_on = any(after and "&&" not in after for _, after in commands[at:])
        yield words, goes_on and not stops_at_errors
