"""Assembles a job from a script or command and the folder around it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from podguard_entrypoint import command_line
from podguard_entrypoint.command_line import CommandLine
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.facts import Needs
from podguard_entrypoint.probes.needs import needs_of
from podguard_entrypoint.probes.sources import Chance

from ..providers import keys
from ..records import secrets
from ..records.spec import Task
from ..requirements import shell
from ..requirements.steps import InstallStep
from . import commands, git_version, notebooks, setup, unused_files, variables
from .code import Code, read_code
from .selection import Selection, Stays, select
from .setup import Lock, Setup

_LAUNCHERS = re.compile(r"torchrun|torch\.distributed|accelerate|deepspeed|mpirun|\.sh\b")


@dataclass(frozen=True)
class JobOptions:
    script: str | None
    arguments: tuple[str, ...] = ()
    other_arguments: Sequence[tuple[str, ...]] = ()
    """Those of the other jobs of a batch."""
    folder: Path = Path()
    """Where the relative paths begin."""
    workdir: str | None = None
    include: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    varied_variables: Collection[str] = ()
    """Those of `env` that differ between the jobs of a batch."""
    env_files: tuple[str, ...] = ()
    setup: str | None = None
    after_setup: str | None = None
    extras: tuple[str, ...] = ()
    python: str | None = None
    require: tuple[str, ...] = ()
    smoke: str | None = None
    resume_args: tuple[str, ...] = ()
    may_swap_torch: bool = False
    fetched: Collection[str] = ()
    """The files that the pod gets from a bucket, in place of any that the project has."""


@dataclass(frozen=True)
class Job:
    task: Task
    selection: Selection
    code: Code
    setup: Setup | None
    scripts: tuple[shell.Script, ...]
    """The user's own setup, and the lines with which a notebook installs packages."""
    needs: Needs
    warnings: tuple[str, ...]
    own_commands: tuple[str, ...] = ()
    """Those of --setup and --after-setup."""
    other_commands: tuple[tuple[str, ...], ...] = ()
    """Those of the other jobs of a batch."""
    unread_files: str | None = None
    """A warning, for an image that was not made for the job."""

    def with_each_script(self) -> Iterator[Job]:
        """Yield the job, and one for each other script or module that its batch runs."""
        yield self
        code = self.code
        entries = dict.fromkeys(command_line.parse(each).entry for each in self.other_commands)
        entries.pop(command_line.parse(self.task.command).entry, None)
        for entry in entries:
            yield replace(self, code=read_code(entry, code.root, code.workdir))

    @property
    def steps(self) -> list[InstallStep]:
        """All that is installed, in order."""
        own = [step for script in self.scripts for step in script.steps]
        return [self.setup.step, *own] if self.setup else own

    @property
    def lock(self) -> Lock | None:
        return self.setup.lock if self.setup else None

    @property
    def unknown_installer(self) -> str | None:
        """A command of the setup that may install anything."""
        return next((script.unknown for script in self.scripts if script.unknown), None)

    @property
    def setup_makes_files(self) -> bool:
        return any(script.makes_files for script in self.scripts)

    @property
    def command_may_install(self) -> bool:
        call = command_line.parse(self.task.command)
        return call.program == "uv" or "install" in (call.shell_line or "")

    def setup_may_make(self, path: str) -> bool:
        return bool(self.unknown_installer) or os.path.basename(path) in (self.task.setup or "")

    @property
    def setup_command(self) -> str | None:
        """All of the setup as one line, to be shown."""
        parts = (self.setup.command if self.setup else "", *self.own_commands)
        return secrets.masked(" && ".join(filter(None, parts)), self.task.secrets) or None

    @property
    def is_one_process(self) -> bool:
        has_launcher = _LAUNCHERS.search(" ".join(self.task.command))
        return not has_launcher and "multi_gpu" not in self.needs.features

    def lines(self, at_least: Chance = Chance.LIKELY) -> Iterator[tuple[str, str, Chance]]:
        """Yield the command and each line of code that may run, with its place and chance."""
        for command in (self.task.command, *self.other_commands):
            yield "The command", " ".join(command), Chance.SURE
        names = {path: self.code.name_of(path) for path in self.code.source.texts}
        for path, number, line, chance in self.code.source.lines(at_least):
            place = f"{names[path]}, line {number}" if path else self.code.place_of(path, number)
            yield place, line, chance


def assemble(
    options: JobOptions,
    never_upload: Mapping[Path, Stays],
    checked_in: Callable[[Path], Mapping[str, str]] = lambda _: {},
) -> Job:
    """Return the job: its files, command, variables and setup.

    `checked_in` returns the stamps of a project's files that an earlier run has uploaded.
    """
    place = commands.locate(options.folder, options.script, options.workdir)
    root, workdir, script = place
    checked = checked_in(root)
    includes = [*options.include, *([str(root / script)] if script else [])]
    env_files = [options.folder / name for name in options.env_files]
    never = dict.fromkeys(_among(options.fetched, root), Stays.REPLACED)
    never |= {**never_upload, **dict.fromkeys(env_files, Stays.SECRET)}
    selection = select(root, includes, never, options.folder, checked)
    start = commands.start_of(selection, place, options.arguments)
    command = (*start, *options.arguments)
    env = variables.gather(env_files, options.env)
    own = tuple(each for each in (options.setup, options.after_setup) if each and each.strip())
    texts = (*command, *options.resume_args, *own, options.smoke or "")
    for each in texts:
        variables.check_length("an argument or command", each)
    warnings = [*selection.warnings, *_withhold_keys(selection, checked, env, script, texts)]
    call = command_line.parse(command)
    entry = (
        CommandLine(script=place.from_the_workdir(script), is_sure=True) if script else call.entry
    )
    code = read_code(entry, root, workdir)
    needs = needs_of(code.source) if code.source.texts else Needs()
    chosen = _chosen_setup(options, selection, env, code, needs)
    scripts = _scripts(options, selection, env, code)
    unread = None
    if chosen:
        warnings += chosen.notes
        chosen = chosen if chosen.command else None
    elif not own and options.setup is None:
        warnings += filter(None, [unused_files.ignored(selection, workdir)])
        unread = unused_files.unread(selection, workdir)
    if keys.is_among(selection.generated.values()):
        raise UsageError("a file that is needed holds your account key, which must not enter a pod")
    task = Task(
        command=command,
        env=env,
        setup=_in_turn(own),
        python=options.python,
        require=options.require,
        smoke=options.smoke,
        resume_args=options.resume_args,
        workdir=workdir,
        secrets=_secrets_of(options, env, call, root),
        runs_images_torch=call.program in ("python", "python3", "torchrun")
        and not call.variables
        and needs.torch
        and not (needs.only_assumes_torch and needs.imports)
        and not (chosen or own or options.python or options.may_swap_torch),
    )
    others = tuple(dict.fromkeys((*start, *each) for each in options.other_arguments))
    return Job(task, selection, code, chosen, scripts, needs, tuple(warnings), own, others, unread)


def _secrets_of(
    options: JobOptions, env: Mapping[str, str], call: CommandLine, root: Path
) -> dict[str, str]:
    in_front = dict(word.partition("=")[::2] for word in call.variables)
    fixed = {name: value for name, value in env.items() if name not in options.varied_variables}
    return secrets.among(fixed | in_front, [*options.env, *call.variables], root)


def _among(names: Collection[str], root: Path) -> list[Path]:
    """Return those of the files that the project has too."""
    tops = set(os.listdir(root)) if names else ()
    paths = (root / name for name in names if name.partition("/")[0] in tops)
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def _in_turn(lines: Sequence[str]) -> str | None:
    if len(lines) > 1:  # in brackets, so that neither's `;` or comment reaches the other
        return " && ".join(f"({line}\n)" for line in lines)
    return lines[0] if lines else None


def _chosen_setup(
    options: JobOptions, selection: Selection, env: dict[str, str], code: Code, needs: Needs
) -> Setup | None:
    if options.setup is not None and options.extras:
        raise UsageError(
            "--extra is for the default setup, which --setup replaces; see --after-setup"
        )
    chosen = None
    if options.setup is None:
        is_left_to_uv = options.script is None and options.arguments[0] == "uv"
        script = None if is_left_to_uv else code.script
        chooser = setup.Chooser(selection, code.workdir, env, options.extras, needs.packages)
        chosen = chooser.default(script, is_named=options.script is not None)
    if code.notebook:
        return setup.with_packages(chosen, notebooks.RUNNER, str(code.script))
    return chosen


def _scripts(
    options: JobOptions, selection: Selection, env: dict[str, str], code: Code
) -> tuple[shell.Script, ...]:
    lines = {
        "--setup": options.setup,
        "--after-setup": options.after_setup,
        str(code.script): code.notebook and code.notebook.installs,
    }
    scripts = [
        shell.read(line, place, selection.root, code.workdir, env)
        for place, line in lines.items()
        if line
    ]
    for reader in (reader for script in scripts for reader in script.readers):
        git_version.provide(reader.projects, selection)
        reader.step.may_work_anyway |= any(script.unknown for script in scripts)
    return tuple(scripts)


def _withhold_keys(
    selection: Selection,
    checked: Mapping[str, str],
    env: dict[str, str],
    script: str | None,
    texts: Sequence[str],
) -> list[str]:
    """Take account keys out of the job, by their value and not by their name."""
    known = keys.all_known()
    new = (name for name, stamp in selection.stamps.items() if checked.get(name) != stamp)
    files = keys.files_with_one({name: selection.files[name] for name in new})
    if script in files or keys.is_among(texts):
        raise UsageError("the script or command holds your account key, which must not enter a pod")
    names = [name for name, value in env.items() if any(key in value for key in known)]
    for name in files:
        selection.withhold(name)
    for name in names:
        del env[name]
    return [f"{name} holds your account key, so it stays at home." for name in (*files, *names)]
