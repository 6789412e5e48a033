"""`podguard k8s`."""

from __future__ import annotations

import sys
from functools import cache, partial
from pathlib import Path

import click

from ..images.facts import learn
from ..offline.kubernetes.manifests import MAX_BYTES, ManifestFile
from ..offline.kubernetes.workloads import Guard
from ..system import text
from . import options


@click.command()
@click.argument("manifest", shell_complete=options.files)
@click.option("--deep", is_flag=True, help="Read the images' layers, and do not guess.")
@click.option("--no-affinity", is_flag=True, help="Add no affinity, for nodes without GPU labels.")
def k8s(manifest: str, deep: bool, no_affinity: bool) -> int:
    """Print MANIFEST (- for standard input) with the gate and a node affinity added."""
    path = None if manifest == "-" else Path(manifest)
    parsed = ManifestFile(text.read(path, lossy=path is None, limit=MAX_BYTES), text.name_of(path))
    guard = Guard(cache(partial(learn, deep=deep)), with_affinity=not no_affinity)
    config_maps = guard.apply(parsed.documents)
    for note in dict.fromkeys(guard.notes):
        print(f"podguard: {note}", file=sys.stderr)
    sys.stdout.buffer.write(parsed.write(config_maps).encode())
    return 0
