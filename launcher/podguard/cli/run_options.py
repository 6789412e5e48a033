"""The options of `podguard run`. Each is a field of the service's `RunRequest`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from podguard_entrypoint.errors import UsageError

from .. import providers
from ..project import placeholders
from .options import (
    DOLLARS,
    DURATION,
    GIGABYTES,
    RATE,
    TIME_LIMIT,
    URL,
    Parsed,
    combined,
    for_the_gate,
    setting,
    under,
)

_COUNT = click.IntRange(min=1)
_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class _Providers(click.Choice[str]):
    """One or more of the providers that are registered when it is used, not when it is defined."""

    case_sensitive = False

    def __init__(self) -> None:
        pass

    @property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(each.name for each in providers.registered())

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return ",".join(each.name for each in providers.listed(str(value)))
        except UsageError as error:
            self.fail(str(error), param, ctx)


class _Each(Parsed):
    def __init__(self) -> None:
        super().__init__("name=a,b", placeholders.parse)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Leave alone the values of a settings file, which are a list already."""
        return value if isinstance(value, placeholders.Each) else super().convert(value, param, ctx)


market: _Decorator = under(
    "The GPU",
    setting("--gpu", "Such as 4090, h100,l40s, H100:8 or ampere+.", default="any"),
    setting("--gpu-count", "GPUs in the pod.  [default: 1]", type=_COUNT, metavar="N"),
    setting(
        "--min-vram", "Memory of each GPU.  [default: 16 unless a GPU is named]", type=GIGABYTES
    ),
    setting("--min-ram", "RAM of the pod.", type=GIGABYTES),
    setting("--min-cpus", "CPUs of the pod.", type=_COUNT, metavar="N"),
    setting(
        "--max-price", "For a GPU and an hour.  [default: 2 unless a GPU is named]", type=DOLLARS
    ),
    setting(
        "--prefer",
        "The cheapest offer, the most speed for the money, or the fastest.",
        type=click.Choice(["price", "value", "speed"], case_sensitive=False),
        default="price",
    ),
    setting("--image", "The container image.  [default: RunPod's PyTorch image]"),
    setting(
        "--provider",
        "Where to rent. runpod,vast takes the best offer of either.",
        type=_Providers(),
        default=providers.DEFAULT,
    ),
    setting(
        "--cloud",
        "Hosts in vetted data centres, or anyone's.",
        type=click.Choice(["secure", "community"], case_sensitive=False),
        default="secure",
    ),
    setting("--region", "A RunPod data centre or a Vast.ai country code.", multiple=True),
    setting("--spot", "Bid for an interruptible pod, on Vast.ai.", is_flag=True),
)
pod_and_job: _Decorator = combined(
    under(
        "The pod",
        setting(
            "--on-demand-after", "Stop bidding after N interruptions.", type=_COUNT, metavar="N"
        ),
        setting(
            "--min-download", "Replace a host that is slower; 0 for any.", type=RATE, default="5"
        ),
        setting("--registry-auth", "A registry credential stored with the provider.", metavar="ID"),
        setting("--disk", "The size of the pod's disks.  [default: 50 or more]", type=GIGABYTES),
        setting("--volume", "A network volume, by default at /workspace.", metavar="[ID][:PATH]"),
        setting("--wait", "For a GPU to come into stock.", type=DURATION),
        setting("--max-attempts", "The most pods to try.", type=_COUNT, default=5, metavar="N"),
    ),
    under(
        "The job",
        setting("--name", "A name that serves wherever the run's id does.", metavar="NAME"),
        click.option(
            "--resume", metavar="RUN", help="Go on from its checkpoint, with its options."
        ),
        setting("--workdir", "The project's folder in which setup and the job run.", metavar="DIR"),
        setting("--include", "Upload this, although it is ignored.", multiple=True, metavar="PATH"),
        setting(
            "--input",
            "Fetch from s3://... into the job's folder.",
            multiple=True,
            metavar="PATH=URL",
        ),
        setting("--env", "A variable for the job.", multiple=True, metavar="NAME[=VALUE]"),
        setting("--env-file", "A file of variables for the job.", multiple=True, metavar="FILE"),
    ),
    under(
        "Many jobs",
        setting(
            "--each",
            "A job for each value; {NAME} in ARGS and --env stands for it.",
            type=_Each(),
            multiple=True,
        ),
        setting(
            "--parallel",
            "The most jobs, and pods, at a time.  [default: 1]",
            type=_COUNT,
            metavar="N",
        ),
    ),
    under(
        "Setup and the gate",
        setting("--setup", "Run this first, in place of installing dependencies.", metavar="CMD"),
        setting("--after-setup", "Run this once the dependencies are installed.", metavar="CMD"),
        setting(
            "--extra", "Also install this extra or dependency group.", multiple=True, metavar="NAME"
        ),
        setting(
            "--torch",
            "With auto, install another PyTorch where the job's cannot run.",
            type=click.Choice(["keep", "auto"], case_sensitive=False),
            default="keep",
        ),
        for_the_gate,
        setting("--force", "Rent although the job seems certain to fail.", is_flag=True),
    ),
    under(
        "Results",
        setting(
            "--collect", "Copy this home, not all that changed.", multiple=True, metavar="PATH"
        ),
        setting(
            "--output",
            "Results go to DIR/RUN-ID; DIR may be s3://...",
            default="outputs",
            metavar="DIR",
        ),
        setting(
            "--cache",
            "The job can make this again; leave it in the pod.",
            multiple=True,
            metavar="PATH",
        ),
        setting(
            "--checkpoint-dir", "The folder or file that the job resumes from.", metavar="PATH"
        ),
        setting("--resume-args", "Add these when a checkpoint was restored.", metavar="ARGS"),
        setting("--restartable", "The job may start over if its pod is lost.", is_flag=True),
        setting("--report", "Write the run's report here, as JSON.", metavar="FILE"),
        setting("--notify", "Post the report here: Slack, Discord or any webhook.", type=URL),
    ),
    under(
        "Money and time",
        setting("--budget", "The most to spend, over all attempts and jobs.", type=DOLLARS),
        setting(
            "--timeout", "For the job.  [default: 24h, or none with --budget]", type=TIME_LIMIT
        ),
        setting(
            "--idle-timeout", "End a job that does nothing at all for so long.", type=TIME_LIMIT
        ),
        setting(
            "--boot-timeout", "For a pod to start; again for setup.", type=TIME_LIMIT, default="30m"
        ),
        setting("--linger", "For someone to collect the results.", type=TIME_LIMIT, default="10m"),
        setting("--keep", "Keep the pod for this project's next run.", type=DURATION),
        setting("--keep-on-failure", "Keep a failed job's pod for `podguard exec`.", type=DURATION),
    ),
)
