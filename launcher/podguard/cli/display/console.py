"""Text and tables: coloured on a terminal, plain lines anywhere else."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from typing import IO, Any

from podguard_entrypoint.gate.report import Report, render, wants_colour

_CODES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33"}
_STYLES = {"pass": "green", "succeeded": "green", "warn": "yellow", "fail": "red", "failed": "red"}


def paint(text: str, style: str | None, stream: IO[str]) -> str:
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if style and wants_colour(stream) else text


def table(
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    stream: IO[str],
    right: Sequence[int] = (),
) -> str:
    """Align columns. Cells are never cut or wrapped, so that ids can be copied and piped."""
    cells = [list(headers), *map(list, rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for number, row in enumerate(cells):
        padded = []
        for column, cell in enumerate(row):
            gap = " " * (widths[column] - _width(cell))
            shown = paint(cell, _STYLES.get(cell) if number else "dim", stream)
            padded.append(gap + shown if column in right else shown + gap)
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps({"schema": 1, **document}))


def print_report(report: Report, *, as_json: bool) -> None:
    if as_json:
        print_json(report.to_json())
    else:
        print(render(report, colour=wants_colour(sys.stdout)))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # which takes a while to import

    return cell_len(text)
