"""Runs the gate in a process that has the job's environment and working directory."""

from __future__ import annotations

from typing import Any, Mapping

from ..child import Child, Send
from ..errors import UsageError
from ..facts import Rental
from ..gate import Options, run_gate
from ..report import Finding, conclude, report_of_bad_setting

_DEADLINE = 3600  # each of the gate's steps has a far shorter one


def start(options: Options, env: Mapping[str, str], cwd: str) -> Child:
    return Child.of_module("agent.gating", options._asdict(), env=env, cwd=cwd)


def report_of(child: Child) -> dict[str, Any]:
    with child:
        try:
            report: dict[str, Any] | None = child.receive(_DEADLINE)
        except TimeoutError:
            report = None
        if report:
            return report
        message = f"The gate {child.ending()}."
        found = child.last_output()[-500:].strip() or None
        return conclude([Finding("gate", "fail", message, None, "host", found)]).to_json()


def work(values: dict[str, Any], send: Send) -> None:
    try:
        report = run_gate(Options(**{**values, "rental": Rental(*values["rental"])}))
    except UsageError as error:
        report = report_of_bad_setting(error)
    send(report.to_json())
