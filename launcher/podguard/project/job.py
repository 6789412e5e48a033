"""Assembles a job from a script or command and the folder around it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.facts import Needs
from podguard_entrypoint.probes.needs import needs_of
from podguard_entrypoint.probes.sources import Chance

from ..plumbing import text
from ..providers import keys
from ..records.spec import Task
from ..requirements import shell
from ..requirements.steps import InstallStep
from . import git_version, notebooks, setup, variables
from .code import Code, read_code
from .entry import CommandEntry, entry_of
from .selection import Selection, select
from .setup import Lock, Setup

_NOTEBOOK_COPY = ".podguard-notebook.ipynb"
_LAUNCHERS = re.compile(r"torchrun|torch\.distributed|accelerate|deepspeed|mpirun|\.sh\b")


@dataclass(frozen=True)
class JobOptions:
    script: str | None
    arguments: tuple[str, ...] = ()
    other_arguments: Sequence[tuple[str, ...]] = ()
    """Those of the other jobs of a batch."""
    folder: Path = Path()
    """Where the relative paths begin."""
    include: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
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
    other_commands: tuple[tuple[str, ...], ...] = ()
    """Those of the other jobs of a batch."""

    def with_each_script(self) -> Iterator[Job]:
        """Yield the job, and one for each other script or module that its batch runs."""
        yield self
        entries = dict.fromkeys(map(entry_of, self.other_commands))
        entries.pop(entry_of(self.task.command), None)
        yield from (replace(self, code=read_code(entry, self.code.root)) for entry in entries)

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
    def setup_command(self) -> str | None:
        commands = (self.setup.command if self.setup else None, self.task.setup)
        return " && ".join(filter(None, commands)) or None

    @property
    def is_one_process(self) -> bool:
        has_launcher = _LAUNCHERS.search(" ".join(self.task.command))
        return not has_launcher and "multi_gpu" not in self.needs.features

    def likely_lines(self) -> Iterator[tuple[str, str]]:
        """Yield the command, and each line of code in the files likely to run, with its place."""
        for command in (self.task.command, *self.other_commands):
            yield "The command", " ".join(command)
        for path, content in self.code.source.texts.items():
            if self.code.source.chances[path] >= Chance.LIKELY:
                name = self.code.name_of(path)
                for number, line in enumerate(content.split("\n"), 1):
                    if not line.lstrip().startswith("#"):
                        place = (
                            f"{name}, line {number}" if path else self.code.place_of(path, number)
                        )
                        yield place, line


def assemble(
    options: JobOptions,
    never_upload: Sequence[Path],
    checked_in: Callable[[Path], Mapping[str, str]] = lambda _: {},
) -> Job:
    """Return the job: its files, command, variables and setup.

    `checked_in` returns the stamps of a project's files that an earlier run has uploaded.
    """
    root, script = _locate(options)
    checked = checked_in(root)
    includes = [*options.include, *([str(root / script)] if script else [])]
    env_files = [options.folder / name for name in options.env_files]
    never = [*never_upload, *env_files, *_among(options.fetched, root)]
    selection = select(root, includes, never, options.folder, checked)
    interpreter = _interpreter(selection, script)
    command = (*interpreter, *options.arguments)
    env = variables.gather(env_files, options.env)
    own = _own_setup(options)
    texts = (*command, *options.resume_args, own or "", options.smoke or "")
    warnings = [*selection.warnings, *_withhold_keys(selection, checked, env, script, texts)]
    code = read_code(CommandEntry(script, is_sure=True) if script else entry_of(command), root)
    needs = needs_of(code.source) if code.source.texts else Needs()
    chosen = _chosen_setup(options, selection, env, code, needs)
    scripts = _scripts(options, selection, env, code)
    if chosen:
        warnings += chosen.notes
    elif options.setup is None and (ignored := setup.ignored_files(selection)):
        warnings.append(
            f"{ignored[0]} is ignored, so it is not installed. Add --include {ignored[0]}."
        )
    elif options.setup is None and (unread := setup.unread_files(selection)):
        warnings.append(
            f"Nothing is installed: podguard does not read {', '.join(unread[:3])} by itself. "
            "Use --setup to install what the job needs."
        )
    if keys.is_among(selection.generated.values()):
        raise UsageError("a file that is needed holds your account key, which must not enter a pod")
    task = Task(
        command=command,
        env=env,
        setup=own,
        python=options.python,
        require=options.require,
        smoke=options.smoke,
        resume_args=options.resume_args,
        runs_images_torch=command[0] in ("python", "python3", "torchrun")
        and needs.torch
        and not (needs.only_assumes_torch and needs.imports)
        and not (chosen or own or options.python or options.may_swap_torch),
    )
    others = tuple(dict.fromkeys((*interpreter, *each) for each in options.other_arguments))
    return Job(task, selection, code, chosen, scripts, needs, tuple(warnings), others)


def _among(names: Collection[str], root: Path) -> list[Path]:
    """Return those of the files that the project has too."""
    tops = set(os.listdir(root)) if names else ()
    paths = (root / name for name in names if name.partition("/")[0] in tops)
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def _own_setup(options: JobOptions) -> str | None:
    commands = [each for each in (options.setup, options.after_setup) if each and each.strip()]
    if len(commands) > 1:  # in brackets, so that neither's `;` or comment reaches the other
        return " && ".join(f"({command}\n)" for command in commands)
    return commands[0] if commands else None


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
        chooser = setup.Chooser(selection, env, options.extras, needs.packages)
        chosen = chooser.default(script, is_named=options.script is not None)
    if code.notebook:
        return setup.with_packages(chosen, notebooks.RUNNER, str(code.script))
    return chosen


def _scripts(
    options: JobOptions, selection: Selection, env: dict[str, str], code: Code
) -> tuple[shell.Script, ...]:
    commands = {
        "--setup": options.setup,
        "--after-setup": options.after_setup,
        str(code.script): code.notebook and code.notebook.installs,
    }
    scripts = [shell.read(c, place, selection.root, env) for place, c in commands.items() if c]
    for reader in (reader for script in scripts for reader in script.readers):
        git_version.provide(reader.projects, selection)
        reader.step.may_work_anyway |= any(script.unknown for script in scripts)
    return tuple(scripts)


def _locate(options: JobOptions) -> tuple[Path, str | None]:
    """Return the project's folder, and the script's path in it.

    The project is the folder of the request or, for a script outside it, the script's own.
    """
    here = options.folder.resolve()
    if options.script is None:
        if not options.arguments:
            raise UsageError("name a script to run, or give a command after --")
        return here, None
    script = options.folder / options.script
    if not script.is_file():
        hint = "it is a folder" if script.is_dir() else "no such file (a command goes after --)"
        raise UsageError(f"{options.script}: {hint}")
    script = script.parent.resolve() / script.name
    root = here if script.is_relative_to(here) else script.parent
    return root, script.relative_to(root).as_posix()


def _interpreter(selection: Selection, script: str | None) -> tuple[str, ...]:
    if script is None:
        return ()
    name = f"./{script}" if script.startswith("-") else script
    if script.endswith(".py"):
        return "python", name
    if script.endswith(".ipynb"):  # papermill reads only plain UTF-8, so it gets a copy
        path = selection.root / script
        selection.generated[_NOTEBOOK_COPY] = text.read(path, limit=notebooks.MAX_BYTES)
        return notebooks.command(script, _NOTEBOOK_COPY)
    if os.access(selection.root / script, os.X_OK):
        return (f"./{script}",)
    if script.endswith((".sh", ".bash")):
        return "bash", name
    raise UsageError(
        f"{script} is not a .py, .ipynb or .sh file, nor executable; give a command after --"
    )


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
        selection.size -= os.path.getsize(selection.files.pop(name))
        del selection.stamps[name]
    for name in names:
        del env[name]
    return [f"{name} holds your account key, so it stays at home." for name in (*files, *names)]
