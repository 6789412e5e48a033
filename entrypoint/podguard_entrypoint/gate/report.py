"""Findings, the verdict that they add up to, its exit code, and its text for people."""

from __future__ import annotations

import os
from typing import IO, Any, Iterable, Literal, Mapping, NamedTuple

from .. import versions
from .facts import NOTHING, Rate, Survey, variables_in

CheckStatus = Literal["pass", "warn", "fail", "skipped"]
Verdict = Literal["pass", "warn", "fail", "unknown"]
Blame = Literal["gpu", "driver", "host", "image", "config"]

# In order of precedence: a cause that no other pod would cure comes first.
EXIT_CODES: dict[Blame, int] = {"image": 83, "config": 84, "gpu": 80, "driver": 81, "host": 82}
EXIT_DEFECT, EXIT_NO_VERDICT = 1, 89

_SHOWN = ("check", "status", "message", "fix", "blame", "found", "needed")
_NOT_SURVEYED = Survey()
_PROOFS = ("architecture", "smoke.elementwise", "smoke.ptx")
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


class Finding(NamedTuple):
    """The result of one check."""

    check: str
    status: CheckStatus
    message: str
    fix: str | None = None
    blame: Blame | None = None
    found: str | None = None
    needed: str | None = None
    subject: str | None = None
    """The path of the library that it is about. Like those below, it is not shown."""
    figures: tuple[float, ...] = ()
    """What was measured, for each GPU."""
    lacks_kernels: str | None = None
    """The package of which some part cannot run on this GPU."""
    symptom: str | None = None
    """How a kernel failed, in the same words on any machine, unless only hardware fails so."""
    variables: tuple[str, ...] = ()
    """The NAME=VALUE words with which the kernel works."""
    is_poor: bool = False
    """Whether the host works, but is worth replacing."""
    only_warns: bool = False
    """Whether even --strict lets it pass."""
    share_of_speed: float | None = None
    """What the slowest GPU has of the speed that it should have."""
    node: str | None = None
    """Where it was found, if the job has several nodes."""

    def to_json(self) -> dict[str, str | None]:
        return {name: getattr(self, name) for name in _SHOWN}


class Report(NamedTuple):
    """A verdict with the findings behind it."""

    verdict: Verdict
    blame: Blame | None
    findings: tuple[Finding, ...]
    details: Mapping[str, Any] = NOTHING
    """More for `--json`, from a command that examines no machine."""
    survey: Survey = _NOT_SURVEYED
    downloads: tuple[Rate, ...] = ()
    """What a new pod has measured beside its first gate."""
    is_of_an_earlier_run: bool = False
    """Whether a kept pod has repeated its last report, since nothing has changed."""

    @property
    def has_crashed(self) -> bool:
        return self.verdict == "fail" and self.blame is None

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "fail"]

    @property
    def variables(self) -> dict[str, str]:
        """What the job must be given, since some kernel works only so."""
        return variables_in(word for finding in self.findings for word in finding.variables)

    @property
    def exit_code(self) -> int:
        if self.blame:
            return EXIT_CODES[self.blame]
        return {"unknown": EXIT_NO_VERDICT, "fail": EXIT_DEFECT}.get(self.verdict, 0)

    def to_json(self) -> dict[str, Any]:
        """Return the document that `--json` prints."""
        return {
            "schema": 1,
            "verdict": self.verdict,
            "blame": self.blame,
            "findings": [finding.to_json() for finding in self.findings],
            **self.details,
            **({"variables": self.variables} if self.variables else {}),
            **({} if self.survey == _NOT_SURVEYED else _survey_to_json(self.survey)),
        }


def conclude(
    findings: Iterable[Finding], details: Mapping[str, Any] = NOTHING, *, strict: bool = False
) -> Report:
    """Add findings up. Unless the GPU was compared with a build or ran a kernel, nothing passes."""
    unique = tuple(dict.fromkeys(findings))
    blames = {f.blame or "config" for f in unique if fails(f, strict=strict)}
    if blames:
        return Report("fail", next(b for b in EXIT_CODES if b in blames), unique, details)
    if not any(f.check in _PROOFS and f.status != "skipped" for f in unique):
        return Report("unknown", None, unique, details)
    doubtful = any(f.status == "warn" for f in unique)
    return Report("warn" if doubtful else "pass", None, unique, details)


def fails(finding: Finding, *, strict: bool = False) -> bool:
    is_doubt = finding.status == "warn" and not finding.only_warns
    return finding.status == "fail" or (strict and is_doubt)


def report_of_bad_setting(error: Exception) -> Report:
    return conclude([Finding("settings", "fail", f"{error}.", blame="config")])


def report_of_crash(problem: str) -> Report:
    """Return a failure without a blame: the gate's own crash says nothing about the machine."""
    message = "The gate itself failed, so nothing is known about this machine."
    fix = "Report this to podguard's maintainers."
    return Report("fail", None, (Finding("gate", "fail", message, fix, found=problem),))


def softened(finding: Finding, reason: str) -> Finding:
    """Turn a failure into a warning, and say why it is no more than that."""
    if finding.status != "fail":
        return finding
    return finding._replace(status="warn", message=f"{finding.message} {reason}")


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


def _survey_to_json(survey: Survey) -> dict[str, Any]:
    driver = survey.driver
    return {
        "gpus": [
            {"name": gpu.name, "arch": gpu.arch, "uuid": gpu.uuid, "memory_bytes": gpu.memory}
            for gpu in survey.gpus
        ],
        "driver": {
            "version": driver.version,
            "cuda": versions.show(driver.cuda) or None,
            "library": driver.library,
        },
        "python": survey.build.python,
        "torch": survey.build.torch,
    }


def _paint(text: str, status: str, colour: bool) -> str:
    return f"\x1b[{_COLOURS[status]}m{text}\x1b[0m" if colour else text
