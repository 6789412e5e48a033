"""`podguard wrap`."""

from __future__ import annotations

import os

import click

from ..images import wrap as wrapping
from ..images.image import Reference
from ..system import engine
from . import options
from .display.console import print_json


@click.command()
@click.argument("image")
@click.option("-t", "--tag", required=True, help="The name of the new image.")
@options.as_json
def wrap(image: str, tag: str, as_json: bool) -> int:
    """Make a copy of IMAGE that runs the gate before its own ENTRYPOINT.

    The copy has a label with its build's facts, which `inspect` and `run` read from the manifest.
    """
    Reference.parse(tag)
    wrapped, build = wrapping.wrap(engine.connect(engine.chosen(os.environ)), image, tag)
    if as_json:
        print_json(
            {"tag": tag, "id": wrapped, "torch": build.torch, "targets": list(build.targets)}
        )
    else:
        held = f"{build.label} ({' '.join(build.targets) or 'no GPU code'})"
        print(f"{tag} now has the gate, and holds {held if build.torch else 'no PyTorch'}.")
        print(
            "On RunPod and Vast.ai its command runs once, and then the pod is stopped. "
            "For a server, set PODGUARD_ON_EXIT=exit there."
        )
    return 0
