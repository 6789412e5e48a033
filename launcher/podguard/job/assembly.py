"""Assembles a job from a request and the folder around it, and tries its buckets."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.tree import is_within
from podguard_entrypoint.gate import command_line
from podguard_entrypoint.gate.command_line import CommandLine, split_names
from podguard_entrypoint.gate.facts import Needs
from podguard_entrypoint.gate.probes.needs import needs_of
from podguard_entrypoint.gate.probes.sources import Chance

from ..model import secrets
from ..model.batch import Variations
from ..model.plan import ResultPaths, Task
from ..model.request import Request
from ..providers import keys
from ..system import home
from . import commands, git_version, notebooks, paths, setup, variables, variations
from .buckets import urls
from .commands import THE_COMMAND, Code, read_code
from .earlier_results import EarlierResults
from .requirements import pip
from .requirements.steps import InstallStep, Origin
from .selection import Selection, Stays, select
from .setup import Lock, Setup, ignored_file_warning, unread_files_warning
from .variations import fill
from .volume_contents import VolumeContents

if TYPE_CHECKING:
    from .buckets.proof import Proven

_LAUNCHERS = re.compile(r"torchrun|torch\.distributed|accelerate|deepspeed|mpirun|\.sh\b")


@dataclass(frozen=True)
class Job:
    task: Task
    selection: Selection
    code: Code
    setup: Setup | None
    scripts: tuple[pip.Script, ...]
    """The user's own setup, and the lines with which a notebook installs packages."""
    needs: Needs
    warnings: tuple[str, ...]
    own_commands: tuple[str, ...] = ()
    """Those of --setup and --after-setup."""
    other_commands: tuple[tuple[str, ...], ...] = ()
    """Those of the other jobs of a batch."""
    unread_files: str | None = None
    """A warning, for an image that was not made for the job."""
    results: ResultPaths = ResultPaths()
    variations: Variations | None = None
    """For a batch. The rest is its first job's."""
    buckets: Proven | None = None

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
    def has_a_launcher(self) -> bool:
        return bool(_LAUNCHERS.search(" ".join(self.task.command)))

    @property
    def is_one_process(self) -> bool:
        return not self.has_a_launcher and "multi_gpu" not in self.needs.features

    def lines(self, at_least: Chance = Chance.LIKELY) -> Iterator[tuple[str, str, Chance]]:
        """Yield the command and each line of code that may run, with its place and chance."""
        for command in (self.task.command, *self.other_commands):
            yield THE_COMMAND, " ".join(command), Chance.SURE
        names = {path: self.code.name_of(path) for path in self.code.source.texts}
        for path, number, line, chance in self.code.source.lines(at_least):
            place = f"{names[path]}, line {number}" if path else self.code.place_of(path, number)
            yield place, line, chance


def assemble(
    request: Request,
    checked_in: Callable[[Path], Mapping[str, str]] = lambda _: {},
    checkpoint_from: str | None = None,
    earlier: EarlierResults | None = None,
) -> Job:
    """Return the job: its files, command, variables, setup and results. Raises UsageError.

    `checked_in` returns the stamps of a project's files that an earlier run has uploaded.
    `checkpoint_from` is the URL of the run whose checkpoint to begin with.
    """
    varied, results = variations.read(request), paths.of_results(request)
    proven = _proven_buckets(request, checkpoint_from, earlier and earlier.url)
    first, *others = varied.settings() if varied else [{}]
    filled = replace(
        request,
        arguments=tuple(fill(word, first) for word in request.arguments),
        env=tuple(fill(text, first) for text in request.env),
    )
    never_upload = {Path(results.folder): Stays.RESULTS, home.home(): Stays.SECRET}
    fetched = proven.files - proven.inherited if proven else ()
    job = _read_project(filled, varied, fetched, never_upload, checked_in)
    if earlier:
        job = _with_results(job, earlier, proven, request)
    script, checkpoint = job.code.script, results.checkpoint_dir
    if script and checkpoint and is_within(script, checkpoint):
        raise UsageError(f"--checkpoint-dir {request.checkpoint_dir} holds the job's own script")
    if results.collect and job.code.notebook and request.script:
        results = replace(results, collect=(*results.collect, notebooks.executed(str(script))))
    job = replace(job, results=results, buckets=proven)
    if varied is None:
        return job
    variations.refuse_values_as_code(varied, job.task.command)
    variations.refuse_secrets(varied, job.task.secrets)
    start = varied.start_of(job.task.command)
    of_others = ((*start, *(fill(word, each) for word in request.arguments)) for each in others)
    return replace(job, variations=varied, other_commands=tuple(dict.fromkeys(of_others)))


def _with_results(
    job: Job, earlier: EarlierResults, proven: Proven | None, request: Request
) -> Job:
    selection, told = job.selection, len(job.selection.warnings)
    if proven and earlier.url:
        proven.leave_out(earlier.make_room(selection, proven.inherited))
    else:
        earlier.add_to(selection)
        if volume := _volume_of(request):
            selection.find_on(volume, selection.inherited)
        if holders := keys.files_with_one(
            {n: selection.files[n] for n in selection.inherited & selection.statuses.keys()}
        ):
            raise UsageError(
                f"--from: {holders[0]} holds your account key, which must not enter a pod"
            )
    return replace(job, warnings=(*job.warnings, *earlier.warnings, *selection.warnings[told:]))


def _volume_of(request: Request) -> VolumeContents | None:
    volume = request.volume_and_path()[0]
    return VolumeContents(volume) if volume else None


def _proven_buckets(
    request: Request, checkpoint_from: str | None, results_from: str | None
) -> Proven | None:
    named = map(urls.input_of, request.input)
    inputs = [(paths.in_the_project(path, request), url) for path, url in named]
    output = urls.output_of(request.output) if urls.is_url(request.output) else None
    if not (inputs or output or checkpoint_from or results_from):
        return None
    from .buckets import proof  # which few runs need

    return proof.prove(inputs, output, checkpoint_from, results_from)


def _read_project(
    request: Request,
    varied: Variations | None,
    fetched: Collection[str],
    never_upload: Mapping[Path, Stays],
    checked_in: Callable[[Path], Mapping[str, str]],
) -> Job:
    """`fetched` are the files that the pod gets from a bucket, in place of the project's."""
    resume_args = _resume_args(request)
    place = commands.locate(request.folder, request.script, request.workdir)
    root, workdir, script = place
    checked = checked_in(root)
    includes = [*request.include, *([str(root / script)] if script else [])]
    env_files = [request.folder / name for name in request.env_file]
    never = {**never_upload, **dict.fromkeys(_among(fetched, root), Stays.REPLACED)}
    never |= dict.fromkeys(env_files, Stays.SECRET)
    selection = select(root, includes, never, request.folder, checked, _volume_of(request))
    start = () if request.is_dev else commands.start_of(selection, place, request.arguments)
    command = (*start, *request.arguments)
    env = variables.gather(env_files, request.env)
    own = tuple(each for each in (request.setup, request.after_setup) if each and each.strip())
    texts = (*command, *resume_args, *own, request.smoke or "")
    for each in texts:
        variables.check_length("an argument or command", each)
    warnings = [*selection.warnings, *_withhold_keys(selection, checked, env, script, texts)]
    call = command_line.parse(command)
    entry = (
        CommandLine(script=place.from_the_workdir(script), is_sure=True) if script else call.entry
    )
    code = read_code(entry, root, workdir)
    needs = needs_of(code.source) if code.source.texts else Needs()
    chosen = _chosen_setup(request, selection, env, code, needs)
    scripts = _scripts(request, selection, env, code)
    unread = None
    if chosen:
        warnings += chosen.notes
        chosen = chosen if chosen.command else None
    elif not own and request.setup is None:
        warnings += filter(None, [ignored_file_warning(selection, workdir)])
        unread = unread_files_warning(selection, workdir)
    if keys.is_among(selection.generated.values()):
        raise UsageError("a file that is needed holds your account key, which must not enter a pod")
    task = Task(
        command=command,
        env=env,
        setup=_in_turn(own),
        python=request.python,
        require=split_names(request.require),
        smoke=request.smoke,
        resume_args=resume_args,
        workdir=workdir,
        secrets=_secrets_of(request, varied, env, call, root),
        runs_images_torch=call.program in ("python", "python3", "torchrun")
        and not call.variables
        and needs.torch
        and not (needs.only_assumes_torch and needs.imports)
        and not (chosen or own or request.python or request.may_swap_torch),
    )
    return Job(task, selection, code, chosen, scripts, needs, tuple(warnings), own, (), unread)


def _resume_args(request: Request) -> tuple[str, ...]:
    if request.resume_args and not request.checkpoint_dir:
        raise UsageError("--resume-args goes with --checkpoint-dir")
    try:
        return tuple(shlex.split(request.resume_args or ""))
    except ValueError as error:
        raise UsageError(f"--resume-args cannot be read: {str(error).lower()}") from None


def _secrets_of(
    request: Request,
    varied: Variations | None,
    env: Mapping[str, str],
    call: CommandLine,
    root: Path,
) -> dict[str, str]:
    in_front = dict(word.partition("=")[::2] for word in call.variables)
    differing = varied.variables if varied else ()
    fixed = {name: value for name, value in env.items() if name not in differing}
    return secrets.among(fixed | in_front, [*request.env, *call.variables], root)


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
    request: Request, selection: Selection, env: dict[str, str], code: Code, needs: Needs
) -> Setup | None:
    if request.setup is not None and request.extra:
        raise UsageError(
            "--extra is for the default setup, which --setup replaces; see --after-setup"
        )
    chosen = None
    if request.setup is None:
        is_left_to_uv = request.script is None and request.arguments[:1] == ("uv",)
        script = None if is_left_to_uv else code.script
        chooser = setup.Chooser(
            selection, code.workdir, env, split_names(request.extra), needs.packages
        )
        chosen = chooser.default(script, is_named=request.script is not None)
    if code.notebook:
        return setup.with_packages(chosen, notebooks.RUNNER, str(code.script))
    return chosen


def _scripts(
    request: Request, selection: Selection, env: dict[str, str], code: Code
) -> tuple[pip.Script, ...]:
    lines = {
        "--setup": request.setup,
        "--after-setup": request.after_setup,
        str(code.script): code.notebook and code.notebook.installs,
    }
    scripts = [
        pip.read_script(line, Origin(place), selection.root, code.workdir, env)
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
    files = keys.files_with_one(
        {n: selection.files[n] for n in new if n not in selection.on_the_volume}
    )
    if script in files or keys.is_among(texts):
        raise UsageError("the script or command holds your account key, which must not enter a pod")
    names = [name for name, value in env.items() if any(key in value for key in known)]
    for name in files:
        selection.withhold(name)
    for name in names:
        del env[name]
    return [f"{name} holds your account key, so it stays at home." for name in (*files, *names)]
