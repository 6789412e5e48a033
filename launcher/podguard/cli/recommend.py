"""`podguard recommend`."""

from __future__ import annotations

import re

import click

from podguard_entrypoint import versions
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate.tables import gpus

from ..offline.recommendation import advise
from . import options
from .display.console import print_json


def _python_version(text: str) -> versions.Version:
    if not re.fullmatch(r"[23]\.\d+(\.\d+)?t?", text):
        raise UsageError(f"{text!r} is not a Python version such as 3.12")
    return versions.parse(text)[:2]


@click.command()
@click.option("--gpu", required=True, help="A model such as 'RTX 5090', or sm_120 or gfx1100.")
@options.for_a_described_machine
@click.option(
    "--python-version", type=options.Parsed("version", _python_version), help="Such as 3.12."
)
@options.as_json
def recommend(
    gpu: str,
    driver: str | None,
    platform: str | None,
    python_version: versions.Version | None,
    as_json: bool,
) -> int:
    """Print the pip command for the newest PyTorch that runs on a GPU."""
    model = gpus.resolve(gpu)
    platform = platform or options.usual_platform(arm_host=model.arm_host)
    advice = advise(model, options.driver_of(driver, platform), platform, python_version or ())
    best = advice.best
    if as_json:
        print_json(
            {
                "torch": best and best.torch,
                "variant": best and best.variant,
                "torchvision": best and best.torchvision,
                "command": best and best.command(),
                "plain_install_works": advice.plain_install_works,
                "plain_install_up_to": advice.plain_install_up_to,
                "held_back_by_driver": advice.held_back_by_driver,
                "notes": advice.notes,
            }
        )
    else:
        print(*([best.command()] if best else []), *advice.notes, sep="\n")
    return advice.exit_code
