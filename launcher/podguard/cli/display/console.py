"""Text and tables: coloured on a terminal, plain lines anywhere else."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import IO, Any

from podguard_entrypoint.gate.report import Report, render, wants_colour

_USUAL_WIDTH, _NARROWEST = 80, 30
_CODES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33"}
_STYLES = {"pass": "green", "succeeded": "green", "warn": "yellow", "fail": "red", "failed": "red"}


def paint(text: str, style: str | None, stream: IO[str]) -> str:
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if style and wants_colour(stream) else text


def width_of(stream: IO[str]) -> int | None:
    """Return the columns of a terminal. In a pipe, lines are as long as they come."""
    with contextlib.suppress(OSError, ValueError):
        return max(os.get_terminal_size(stream.fileno()).columns or _USUAL_WIDTH, _NARROWEST)
    return None


def wrapped(text: str, width: int | None, indent: int = 0, *, first: int = 0) -> str:
    """Break a text into lines. The first begins `first` columns in, and the others are indented."""
    if width is None or first + _width(text) <= width:
        return text
    lines: list[str] = []
    for paragraph in text.split("\n"):
        for word in paragraph.split(" "):
            room = width - (indent if lines[1:] else first)
            if lines and _width(f"{lines[-1]} {word}") <= room:
                lines[-1] += f" {word}"
                continue
            lines.append("")
            for character in word:
                if _width(lines[-1] + character) > width - (indent if lines[1:] else first):
                    lines.append("")
                lines[-1] += character
    return f"\n{' ' * indent}".join(lines)


def table(
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    stream: IO[str],
    right: Sequence[int] = (),
    give_way: Sequence[str] = (),
) -> str:
    """Align columns. Cells are never cut, so that ids can be copied and piped.

    Columns that do not fit a terminal go below their row: those of `give_way`, and then the last.
    """
    cells = [list(headers), *map(list, rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    width, shown = width_of(stream), [*range(len(headers))]
    named = (headers.index(header) for header in give_way if header in headers)
    for column in dict.fromkeys([*named, *shown[:0:-1]]):
        if width and sum(widths[each] + 2 for each in shown) - 2 > width:
            shown.remove(column)
    lines = []
    for number, row in enumerate(cells):
        padded = []
        for column in shown:
            gap = " " * (widths[column] - _width(cell := row[column]))
            painted = paint(cell, _STYLES.get(cell) if number else "dim", stream)
            padded.append(gap + painted if column in right else painted + gap)
        lines.append("  ".join(padded).rstrip())
        below = [
            f"{h.lower()}: {row[n]}" for n, h in enumerate(headers) if n not in shown and row[n]
        ]
        if number and below:
            lines.append(paint(f"  {wrapped('; '.join(below), width, 2, first=2)}", "dim", stream))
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
