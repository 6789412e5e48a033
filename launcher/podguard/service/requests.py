"""What a user can ask for. The fields are named as the options of `podguard run` are."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from podguard_entrypoint.cli import split_names
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.tree import is_within

from .. import data, providers
from ..buckets import urls
from ..checks import arguments
from ..planning import buckets, names
from ..planning.plan import PlanInput
from ..plumbing import home
from ..project import commands, notebooks
from ..project.job import JobOptions, assemble
from ..project.placeholders import Each, fill
from ..project.selection import Stays
from ..providers.base import DEFAULT_VOLUME_PATH, Terms
from ..records import secrets
from ..records.batch import Variations
from ..records.spec import (
    NO_TIMEOUT,
    USUAL_TIMEOUT,
    GpuFilter,
    Invocation,
    Limits,
    ResultOptions,
)
from . import pod_paths, variations

if TYPE_CHECKING:
    from ..buckets.proving import Proven

_NOT_REPEATED = (
    "script",
    "arguments",
    "folder",
    "schedule",
    "resume",
    "notify",
    "each",
    "parallel",
    "settings_files",
)
_AT_HOME = "outputs"


@dataclass(frozen=True, kw_only=True)
class MarketRequest:
    """Which GPUs, and from where. Every method may raise UsageError."""

    gpu: str = "any"
    gpu_count: int | None = None
    min_vram: float | None = None
    min_ram: float | None = None
    min_cpus: int | None = None
    max_price: float | None = None
    prefer: str = "price"
    image: str | None = None
    provider: str = providers.DEFAULT
    cloud: str = "secure"
    region: tuple[str, ...] = ()
    spot: bool = False
    volume: str | None = None
    registry_auth: str | None = None

    def gpu_filter(self) -> GpuFilter:
        return GpuFilter(names.parse(self.gpu)[0], self.min_vram, self.max_price, self.prefer)

    def terms(self) -> Terms:
        volume, _, path = (self.volume or "").partition(":")
        if path and (not path.startswith("/") or path == "/"):
            raise UsageError("--volume takes ID, ID:/absolute/path or :/absolute/path")
        counts = set(filter(None, [names.parse(self.gpu)[1], self.gpu_count]))
        if len(counts) > 1:
            raise UsageError(f"--gpu {self.gpu} and --gpu-count {self.gpu_count} disagree")
        return Terms(
            gpu_count=max(counts, default=1),
            cloud=self.cloud,
            regions=split_names(self.region),
            volume=volume or None,
            volume_path=path.rstrip("/") or DEFAULT_VOLUME_PATH,
            registry_auth=self.registry_auth,
            spot=self.spot,
            min_ram_gb=self.min_ram or 0,
            min_cpus=self.min_cpus or 0,
        )


@dataclass(frozen=True, kw_only=True)
class RunRequest(MarketRequest):
    """A job, and the limits on running it. Sizes are in GB, times in seconds, money in dollars."""

    script: str | None = None
    arguments: tuple[str, ...] = ()
    """The script's or, without a script, the command."""
    folder: Path = Path()
    """Where the request was made, and its relative paths begin."""
    settings_files: tuple[str, ...] = ()
    """Those that have had a say, to be shown."""
    workdir: str | None = None
    schedule: str | None = None
    name: str | None = None
    resume: str | None = None
    """The run whose checkpoint to begin with. `resuming.completed` adds its options."""
    each: tuple[Each, ...] = ()
    parallel: int | None = None

    min_download: float = 5
    disk: float | None = None
    include: tuple[str, ...] = ()
    input: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    env_file: tuple[str, ...] = ()
    setup: str | None = None
    after_setup: str | None = None
    extra: tuple[str, ...] = ()
    torch: str = "keep"
    force: bool = False
    python: str | None = None
    require: tuple[str, ...] = ()
    smoke: str | None = None

    collect: tuple[str, ...] = ()
    output: str = _AT_HOME
    checkpoint_dir: str | None = None
    resume_args: str | None = None
    cache: tuple[str, ...] = ()
    restartable: bool = False
    report: str | None = None
    notify: str | None = None

    budget: float | None = None
    timeout: float | None = None
    idle_timeout: float | None = None
    boot_timeout: float = Limits.boot_timeout
    linger: float = Limits.linger
    keep: float | None = None
    keep_on_failure: float | None = None
    max_attempts: int = Limits.max_attempts
    wait: float | None = None
    on_demand_after: int | None = None

    def plan_input(
        self,
        checked_in: Callable[[Path], Mapping[str, str]] = lambda _: {},
        checkpoint_from: str | None = None,
    ) -> PlanInput:
        """Check the request, read the project that it names, and try its buckets.

        `checkpoint_from` is the URL of the run whose checkpoint to begin with.
        """
        if self.name is not None:
            check_name(self.name)
        if self.on_demand_after and not self.spot:
            raise UsageError("--on-demand-after goes with --spot")
        varied, results = self._variations(), self.result_options()
        proven = self._proven_buckets(checkpoint_from)
        options = replace(self._job_options(varied), fetched=proven.files if proven else ())
        job = assemble(options, _never_uploaded(Path(results.folder)), checked_in)
        if varied:
            variations.refuse_values_as_code(varied, job.task.command)
            variations.refuse_secrets(varied, job.task.secrets)
        script, checkpoint = job.code.script, results.checkpoint_dir
        if script and checkpoint and is_within(script, checkpoint):
            raise UsageError(f"--checkpoint-dir {self.checkpoint_dir} holds the job's own script")
        if results.collect and job.code.notebook and self.script:
            executed = notebooks.executed(str(job.code.script))
            results = replace(results, collect=(*results.collect, executed))
        return PlanInput(
            provider=self.provider,
            image=self.image or data.load("images")["default"],
            terms=replace(self.terms(), min_download=self.min_download),
            disk_gb=None if self.disk is None else max(1, math.ceil(self.disk)),
            gpu_filter=self.gpu_filter(),
            job=job,
            results=results,
            limits=self._limits(),
            schedule=self.schedule,
            may_swap_torch=self.torch == "auto",
            force=self.force,
            name=self.name,
            invocation=self._invocation(job.task.secrets),
            settings_files=self.settings_files,
            names_the_volumes_path=":" in (self.volume or ""),
            resumes=self.resume,
            buckets=buckets.fitted(proven.buckets, proven.files, job, results.checkpoint_dir)
            if proven
            else None,
            warnings=[
                *(proven.warnings if proven else ()),
                *(variations.warnings_of(varied) if varied else ()),
                *buckets.mixed_into_inputs(proven.buckets.inputs if proven else (), job),
                *arguments.limits_after_the_dashes(job, self.budget, self.max_price),
                *["--parallel does nothing without --each."] * bool(self.parallel and not varied),
            ],
            variations=varied,
        )

    def with_commands(self, change: Callable[[str], str]) -> RunRequest:
        names = ("setup", "after_setup", "smoke", "resume_args")
        changed: dict[str, Any] = {n: change(text) for n in names if (text := getattr(self, n))}
        return replace(self, arguments=tuple(map(change, self.arguments)), **changed)

    def result_options(self) -> ResultOptions:
        at_home = _AT_HOME if urls.is_url(self.output) else self.output  # if the bucket fails
        _refuse_urls("report", self.report)
        _refuse_urls("collect", self.collect)
        collect, cache = (tuple(map(self._in_the_project, p)) for p in (self.collect, self.cache))
        checkpoint = self.checkpoint_dir and self._in_the_project(self.checkpoint_dir)
        pod_paths.check(checkpoint, cache, collect, self.terms().volume_path, self._workdir)
        return ResultOptions(
            folder=_writable("--output", at_home, self.folder, is_folder=True),
            collect=collect,
            checkpoint_dir=checkpoint and os.path.normpath(checkpoint),
            cache=tuple(map(os.path.normpath, cache)),
            restartable=self.restartable,
            report=self.report and _writable("--report", self.report, self.folder, is_folder=False),
            notify=self.notify,
        )

    @property
    def _workdir(self) -> str:
        return commands.workdir_in(self.folder, self.workdir) if self.workdir else "."

    def _in_the_project(self, path: str) -> str:
        return pod_paths.in_the_project(path, self.folder, self._workdir)

    def _variations(self) -> Variations | None:
        if not self.each:
            return None
        if self.schedule or self.resume:
            why = "a schedule starts one run" if self.schedule else "--resume goes on with one job"
            raise UsageError(f"--each cannot be used here, since {why}")
        others = {k: v for k, v in vars(self).items() if k not in ("each", "arguments")}
        return variations.read(self.each, self.parallel or 1, self.arguments, others)

    def _proven_buckets(self, checkpoint_from: str | None) -> Proven | None:
        inputs = [(self._in_the_project(p), url) for p, url in map(urls.input_of, self.input)]
        output = urls.output_of(self.output) if urls.is_url(self.output) else None
        if not (inputs or output or checkpoint_from):
            return None
        from ..buckets import proving  # which few runs need

        return proving.prove(inputs, output, checkpoint_from)

    def _invocation(self, hidden: Mapping[str, str]) -> Invocation:
        masked = self.with_commands(lambda text: secrets.masked(text, hidden))
        options = {
            each.name: getattr(masked, each.name)
            for each in fields(self)
            if each.name not in _NOT_REPEATED
        }
        options["env"] = [name for name in self.env if "=" not in name]
        with_values = dict.fromkeys(each.partition("=")[0] for each in self.env if "=" in each)
        folder, had_notify = str(self.folder.absolute()), self.notify is not None
        return Invocation(
            folder, self.script, masked.arguments, options, (*with_values,), had_notify
        )

    def _job_options(self, varied: Variations | None) -> JobOptions:
        """Return the options of the job or, for a batch, of its first."""
        first, *others = varied.settings() if varied else [{}]
        return JobOptions(
            script=self.script,
            arguments=tuple(fill(word, first) for word in self.arguments),
            other_arguments=[tuple(fill(word, each) for word in self.arguments) for each in others],
            folder=self.folder,
            workdir=self.workdir,
            include=self.include,
            env=tuple(fill(text, first) for text in self.env),
            varied_variables=varied.variables if varied else (),
            env_files=self.env_file,
            setup=self.setup,
            after_setup=self.after_setup,
            extras=split_names(self.extra),
            python=self.python,
            require=split_names(self.require),
            smoke=self.smoke,
            resume_args=self._resume_args(),
            may_swap_torch=self.torch == "auto",
        )

    def _resume_args(self) -> tuple[str, ...]:
        if self.resume_args and not self.checkpoint_dir:
            raise UsageError("--resume-args goes with --checkpoint-dir")
        try:
            return tuple(shlex.split(self.resume_args or ""))
        except ValueError as error:
            raise UsageError(f"--resume-args cannot be read: {str(error).lower()}") from None

    def _limits(self) -> Limits:
        return Limits(
            budget=self.budget,
            timeout=self.timeout or (NO_TIMEOUT if self.budget else USUAL_TIMEOUT),
            boot_timeout=self.boot_timeout,
            linger=self.linger,
            keep_on_failure=self.keep_on_failure or 0,
            max_attempts=self.max_attempts,
            wait=self.wait or 0,
            on_demand_after=self.on_demand_after,
            idle_timeout=self.idle_timeout,
            keep=0 if self.schedule else self.keep or 0,
        )


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise UsageError(f"{name!r} will not do as a name; use letters, digits, dots and dashes")


def _never_uploaded(results: Path) -> dict[Path, Stays]:
    """Return our own state, and what runs have put into the folder for results."""
    names = os.listdir(results) if results.is_dir() else ()
    of_runs = (results / name for name in names if (home.home() / "runs" / name).is_dir())
    return {home.home(): Stays.SECRET, **dict.fromkeys(of_runs, Stays.RESULTS)}


def _refuse_urls(option: str, value: str | tuple[str, ...] | None) -> None:
    for path in (value,) if isinstance(value, str) else value or ():
        if urls.is_url(path):
            raise UsageError(
                f"--{option} takes a path, not the URL {path}; --output takes a bucket"
            )


def _writable(option: str, name: str, folder: Path, *, is_folder: bool) -> str:
    """Find out now, and not after the job, that its results have nowhere to go."""
    path = (folder / os.path.expanduser(name)).absolute()
    existing = next(place for place in (path, *path.parents) if os.path.lexists(place))
    wants_folder = is_folder or existing != path
    if existing.is_dir() != wants_folder or not (is_folder or path.parent.is_dir()):
        raise UsageError(
            f"{option} {name}: cannot make a {'folder' if is_folder else 'file'} there"
        )
    if not os.access(existing, os.W_OK):
        raise UsageError(f"{option} {name}: no permission to write there")
    return str(path)
