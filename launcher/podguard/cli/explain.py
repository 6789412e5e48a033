"""`podguard explain`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from podguard_entrypoint.gate.tables import gpus

from ..offline import excerpts, logs
from ..system import text
from . import options
from .display.console import print_report


@click.command()
@click.argument("log", default="-", shell_complete=options.files)
@click.option("--gpu", help="The GPU, for a log that does not name it.")
@options.as_json
def explain(log: str, gpu: str | None, as_json: bool) -> int:
    """Give the cause and cure of an error in LOG, a file or standard input."""
    model = gpus.resolve(gpu) if gpu else None
    if log == "-" and sys.stdin and sys.stdin.isatty():
        print("Paste the log, then press Ctrl-D.", file=sys.stderr)
    blocks = text.log_blocks(None if log == "-" else Path(log))
    report = logs.explain(excerpts.of(blocks), model)
    print_report(report, as_json=as_json)
    return report.exit_code
