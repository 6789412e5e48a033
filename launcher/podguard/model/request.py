"""What a user asks for. An option is declared here, once, and read as `run.request.NAME`.

The flags of `podguard run`, the `PODGUARD_*` variables, the keys of settings files and the
arguments of `launch()` are all made from these fields, and a run stores its request as it is.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from enum import Flag, StrEnum, auto
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from podguard_entrypoint.errors import UsageError

from . import option_values as kinds
from .offer import DEFAULT_VOLUME_PATH
from .option_values import Each, ValueKind

T = TypeVar("T")

DEFAULT_PROVIDER = "runpod"


class Topic(StrEnum):
    """A heading of the help."""

    GPU = "The GPU"
    POD = "The pod"
    JOB = "The job"
    BATCH = "Many jobs"
    SETUP = "Setup and the gate"
    RESULTS = "Results"
    LIMITS = "Money and time"
    COMMAND = "This command"


class Trait(Flag):
    NONE = 0
    OF_ONE_FOLDER = auto()
    """It speaks of one project's files, so it is not inherited from a folder above."""
    PATH_AT_HOME = auto()
    """It names a path on this machine, from the folder in which it was written."""
    OF_ONE_PROVIDER = auto()
    """--resume drops it for another provider."""
    NOT_RESUMED = auto()
    """--resume does not take it over."""
    NO_SETTING = auto()
    """No variable or settings file can give it."""
    TABLE = auto()
    """Its values are NAME=VALUE, and a settings file may have a table in their place."""


class Option(NamedTuple):
    name: str
    default: Any
    topic: Topic
    kind: ValueKind
    help: str
    traits: Trait

    @property
    def key(self) -> str:
        """Its name in a settings file, and as a flag without the dashes in front."""
        return self.name.strip("_").replace("_", "-")

    @property
    def variable(self) -> str:
        return f"PODGUARD_{self.name.strip('_').upper()}"

    @property
    def is_repeatable(self) -> bool:
        return isinstance(self.default, tuple)


class Retry(NamedTuple):
    """A job of a batch that did not succeed."""

    values: tuple[str, ...]
    """One for each --each."""
    checkpoint_of: str | None
    """The run whose checkpoint it goes on from."""


def _option(default: T, topic: Topic, kind: ValueKind, text: str, traits: Trait = Trait.NONE) -> T:
    return field(default=default, metadata={"option": (default, topic, kind, text, traits)})


@dataclass(frozen=True, kw_only=True)
class Request:
    """A job, and the limits on running it. Sizes are in GB, times in seconds, money in dollars."""

    script: str | None = None
    arguments: tuple[str, ...] = ()
    """The script's or, without a script, the command."""
    folder: Path = Path()
    """Where the request was made, and its relative paths begin."""
    settings_files: tuple[str, ...] = ()
    """Those that have had a say, to be shown."""
    schedule: str | None = None
    """The schedule that has made it."""
    saved_job: str | None = None
    is_dev: bool = False
    """Whether it asks for a pod to work in, and has no command."""
    retries: tuple[Retry, ...] = ()
    """The jobs that are to run, where `resume` names a batch."""

    gpu: str = _option("any", Topic.GPU, kinds.NAMES, "Such as 4090, h100,l40s, H100:8 or ampere+.")
    gpu_count: int | None = _option(
        None, Topic.GPU, kinds.COUNT, "GPUs in the pod, or in each node.  [default: 1]"
    )
    min_vram: float | None = _option(
        None, Topic.GPU, kinds.GIGABYTES, "Memory of each GPU.  [default: 16 unless a GPU is named]"
    )
    min_ram: float | None = _option(None, Topic.GPU, kinds.GIGABYTES, "RAM of the pod.")
    min_cpus: int | None = _option(None, Topic.GPU, kinds.COUNT, "CPUs of the pod.")
    max_price: float | None = _option(
        None, Topic.GPU, kinds.DOLLARS, "For a GPU and an hour.  [default: 2 unless a GPU is named]"
    )
    prefer: str = _option(
        "price",
        Topic.GPU,
        kinds.one_of("price", "value", "speed"),
        "The cheapest offer, the most speed for the money, or the fastest.",
    )
    image: str | None = _option(
        None,
        Topic.GPU,
        kinds.TEXT,
        "The container image.  [default: the provider's own, as small as will do]",
    )
    provider: str = _option(
        DEFAULT_PROVIDER,
        Topic.GPU,
        kinds.NAMES,
        "Where to run. runpod,vast takes the best offer of either.",
    )
    host: tuple[str, ...] = _option(
        (),
        Topic.GPU,
        kinds.NAMES,
        "Your machines, as ssh takes them; for slurm, its login host.",
    )
    nodes: int = _option(
        1, Topic.GPU, kinds.COUNT, "On Slurm, machines for one job.", Trait.OF_ONE_PROVIDER
    )
    sbatch: tuple[str, ...] = _option(
        (), Topic.GPU, ValueKind("OPTION"), "An option for sbatch.", Trait.OF_ONE_PROVIDER
    )
    cloud: str = _option(
        "secure",
        Topic.GPU,
        kinds.one_of("secure", "community"),
        "Hosts in vetted data centres, or anyone's.",
    )
    region: tuple[str, ...] = _option(
        (),
        Topic.GPU,
        kinds.TEXT,
        "A RunPod data centre or a Vast.ai country code.",
        Trait.OF_ONE_PROVIDER,
    )
    spot: bool = _option(
        False,
        Topic.GPU,
        kinds.SWITCH,
        "Bid for an interruptible pod, on Vast.ai.",
        Trait.OF_ONE_PROVIDER,
    )

    on_demand_after: int | None = _option(
        None, Topic.POD, kinds.COUNT, "Stop bidding after N interruptions.", Trait.OF_ONE_PROVIDER
    )
    min_download: float = _option(
        5, Topic.POD, kinds.RATE, "Replace a host that is slower; 0 for any."
    )
    registry_auth: str | None = _option(
        None,
        Topic.POD,
        ValueKind("ID"),
        "A registry credential stored with the provider.",
        Trait.OF_ONE_PROVIDER,
    )
    disk: float | None = _option(
        None, Topic.POD, kinds.GIGABYTES, "The size of the pod's disks.  [default: 50 or more]"
    )
    volume: str | None = _option(
        None,
        Topic.POD,
        ValueKind("[ID][:PATH]"),
        "A network volume, by default at /workspace.",
        Trait.OF_ONE_PROVIDER,
    )
    wait: float = _option(0, Topic.POD, kinds.DURATION, "For a GPU to come into stock.")
    max_attempts: int = _option(5, Topic.POD, kinds.COUNT, "The most pods to try.")
    hedge: float | None = _option(
        None,
        Topic.POD,
        kinds.DELAY_OR_OFF,
        "Rent a second pod if the first is not up after so long. The default goes by the "
        "provider and the image.",
    )

    name: str | None = _option(
        None, Topic.JOB, kinds.NAME, "A name that serves wherever the run's id does."
    )
    resume: str | None = _option(
        None,
        Topic.JOB,
        ValueKind("RUN"),
        "Go on from its checkpoint, or with a batch's unsuccessful jobs.",
        Trait.NO_SETTING | Trait.NOT_RESUMED,
    )
    from_: str | None = _option(
        None,
        Topic.JOB,
        ValueKind("RUN"),
        "Put that run's results into the job's folder.",
        Trait.OF_ONE_FOLDER,
    )
    workdir: str | None = _option(
        None,
        Topic.JOB,
        kinds.FOLDER,
        "The project's folder in which setup and the job run.",
        Trait.OF_ONE_FOLDER,
    )
    include: tuple[str, ...] = _option(
        (),
        Topic.JOB,
        kinds.PATH,
        "Upload this, although it is ignored.",
        Trait.OF_ONE_FOLDER | Trait.PATH_AT_HOME,
    )
    input: tuple[str, ...] = _option(
        (),
        Topic.JOB,
        ValueKind("PATH=URL"),
        "Fetch from s3://... into the job's folder.",
        Trait.OF_ONE_FOLDER | Trait.TABLE,
    )
    env: tuple[str, ...] = _option(
        (), Topic.JOB, ValueKind("NAME[=VALUE]"), "A variable for the job.", Trait.TABLE
    )
    env_file: tuple[str, ...] = _option(
        (), Topic.JOB, kinds.FILE, "A file of variables for the job.", Trait.PATH_AT_HOME
    )

    each: tuple[Each, ...] = _option(
        (),
        Topic.BATCH,
        kinds.EACH,
        "A job for each value; {NAME} in ARGS and --env stands for it.",
        Trait.OF_ONE_FOLDER | Trait.NOT_RESUMED,
    )
    parallel: int | None = _option(
        None,
        Topic.BATCH,
        kinds.COUNT,
        "The most jobs, and pods, at a time.  [default: 1]",
        Trait.NOT_RESUMED,
    )

    setup: str | None = _option(
        None,
        Topic.SETUP,
        kinds.COMMAND,
        "Run this first, in place of installing dependencies.",
        Trait.OF_ONE_FOLDER,
    )
    after_setup: str | None = _option(
        None,
        Topic.SETUP,
        kinds.COMMAND,
        "Run this once the dependencies are installed.",
        Trait.OF_ONE_FOLDER,
    )
    extra: tuple[str, ...] = _option(
        (),
        Topic.SETUP,
        kinds.NAME,
        "Also install this extra or dependency group.",
        Trait.OF_ONE_FOLDER,
    )
    torch: str = _option(
        "keep",
        Topic.SETUP,
        kinds.one_of("keep", "auto"),
        "With auto, install another PyTorch where the job's cannot run.",
    )
    python: str | None = _option(
        None, Topic.SETUP, kinds.PATH, "The Python to use; by default, the one with torch."
    )
    require: tuple[str, ...] = _option(
        (),
        Topic.SETUP,
        ValueKind("PACKAGE"),
        "A package, binary or folder that must run on the GPU.",
        Trait.OF_ONE_FOLDER,
    )
    smoke: str | None = _option(
        None,
        Topic.SETUP,
        kinds.COMMAND,
        "A shell command that must succeed too.",
        Trait.OF_ONE_FOLDER,
    )
    allow: tuple[str, ...] = _option(
        (), Topic.SETUP, kinds.CHECKS, "A check of the gate whose findings only warn."
    )
    force: bool = _option(
        False, Topic.SETUP, kinds.SWITCH, "Rent although the job seems certain to fail."
    )

    collect: tuple[str, ...] = _option(
        (), Topic.RESULTS, kinds.PATH, "Copy this home, not all that changed.", Trait.OF_ONE_FOLDER
    )
    output: str = _option(
        "outputs",
        Topic.RESULTS,
        kinds.FOLDER,
        "Results go to DIR/RUN-ID; DIR may be s3://...",
        Trait.PATH_AT_HOME,
    )
    cache: tuple[str, ...] = _option(
        (),
        Topic.RESULTS,
        kinds.PATH,
        "The job can make this again; leave it in the pod.",
        Trait.OF_ONE_FOLDER,
    )
    checkpoint_dir: str | None = _option(
        None,
        Topic.RESULTS,
        kinds.PATH,
        "The folder or file that the job resumes from.",
        Trait.OF_ONE_FOLDER,
    )
    resume_args: str | None = _option(
        None,
        Topic.RESULTS,
        kinds.ARGUMENTS,
        "Add these when a checkpoint was restored.",
        Trait.OF_ONE_FOLDER,
    )
    restartable: bool = _option(
        False, Topic.RESULTS, kinds.SWITCH, "The job may start over if its pod is lost."
    )
    report: str | None = _option(
        None, Topic.RESULTS, kinds.FILE, "Write the run's report here, as JSON.", Trait.PATH_AT_HOME
    )
    notify: str | None = _option(
        None,
        Topic.RESULTS,
        kinds.URL,
        "Post the report here: Slack, Discord or any webhook.",
        Trait.NOT_RESUMED,
    )

    budget: float | None = _option(
        None, Topic.LIMITS, kinds.DOLLARS, "The most to spend, over all attempts and jobs."
    )
    timeout: float | None = _option(
        None, Topic.LIMITS, kinds.TIME_LIMIT, "For the job.  [default: 24h, or none with --budget]"
    )
    idle_timeout: float | None = _option(
        None, Topic.LIMITS, kinds.TIME_LIMIT, "End a job that does nothing at all for so long."
    )
    boot_timeout: float = _option(
        1800, Topic.LIMITS, kinds.TIME_LIMIT, "For a pod to start; again for setup."
    )
    linger: float = _option(
        600, Topic.LIMITS, kinds.TIME_LIMIT, "For someone to collect the results."
    )
    keep: float = _option(
        0, Topic.LIMITS, kinds.DURATION, "Keep the pod for this project's next run."
    )
    keep_on_failure: float = _option(
        0, Topic.LIMITS, kinds.DURATION, "Keep a failed job's pod for `podguard ssh`."
    )

    detach: bool = _option(
        False, Topic.COMMAND, kinds.SWITCH, "Return once the job has started.", Trait.NOT_RESUMED
    )
    dry_run: bool = _option(
        False, Topic.COMMAND, kinds.SWITCH, "Show the plan, and rent nothing.", Trait.NOT_RESUMED
    )

    @property
    def may_swap_torch(self) -> bool:
        return self.torch == "auto"

    def volume_and_path(self) -> tuple[str | None, str]:
        """Return the id of the network volume, and its place in the pod. Raises UsageError."""
        volume, _, path = (self.volume or "").partition(":")
        if path and (not path.startswith("/") or path == "/"):
            raise UsageError("--volume takes ID, ID:/absolute/path or :/absolute/path")
        return volume or None, path.rstrip("/") or DEFAULT_VOLUME_PATH

    @property
    def hosts(self) -> list[str]:
        return [*dict.fromkeys(filter(None, map(str.strip, ",".join(self.host).split(","))))]

    def with_commands(self, change: Callable[[str], str]) -> Request:
        """Return the request with a change to each text that the pod will run."""
        names = (each.name for each in OPTIONS if each.kind in (kinds.COMMAND, kinds.ARGUMENTS))
        changed: Any = {n: change(text) for n in names if (text := getattr(self, n))}
        return replace(self, arguments=tuple(map(change, self.arguments)), **changed)


OPTIONS = tuple(
    Option(each.name, *each.metadata["option"]) for each in fields(Request) if each.metadata
)


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise UsageError(f"{name!r} will not do as a name; use letters, digits, dots and dashes")
