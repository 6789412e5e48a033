"""A report as text for people."""

from __future__ import annotations

import os
from typing import IO

from .report import Finding, Report

_COLOURS = {"pass": "32", "warn": "33", "fail": "1;31", "skipped": "2", "unknown": "33"}
_ORDER = ("pass", "skipped", "warn", "fail")
_INDENT = " " * 9
_MEANINGS = {
    "gpu": "this GPU model cannot run this build",
    "driver": "the driver is too old for this build",
    "host": "this machine is faulty",
    "image": "no GPU would help; the software has to change",
    "config": "a setting is wrong",
}


def wants_colour(stream: IO[str]) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def render(report: Report, *, colour: bool = False) -> str:
    """Show every finding, the worst last, so that the advice is what stays on the screen."""
    findings = sorted(report.findings, key=lambda finding: _ORDER.index(finding.status))
    verdict = _paint(report.verdict.upper(), report.verdict, colour)
    if report.blame:
        verdict += f": {_MEANINGS[report.blame]} (blame: {report.blame})"
    lines = [render_finding(finding, colour=colour) for finding in findings]
    return "\n".join([*lines, f"Verdict: {verdict}"])


def render_finding(finding: Finding, *, colour: bool = False) -> str:
    lines = [f"{_paint(finding.status.ljust(8), finding.status, colour)} {finding.message}"]
    parts = (("found:", finding.found), ("needed:", finding.needed), ("do this:", finding.fix))
    for label, text in parts:
        for number, line in enumerate((text or "").splitlines()):
            lines.append(f"{_INDENT}{'' if number else label:<9}{line}")
    return "\n".join(lines)


def _paint(text: str, status: str, colour: bool) -> str:
    return f"\x1b[{_COLOURS[status]}m{text}\x1b[0m" if colour else text
