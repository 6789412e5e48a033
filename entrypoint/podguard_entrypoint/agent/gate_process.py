"""Runs the gate in a process that has the job's environment and working directory."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator, Mapping

from ..child import Child, Send
from ..errors import UsageError
from ..gate.check import Options, run_gate
from ..gate.facts import Rate
from ..gate.report import Finding, Report, conclude, report_of_bad_setting, report_of_crash
from ..protocol import wire
from ..protocol.messages import Downloads

_DEADLINE = 3600  # each of the gate's steps has a far shorter one
_DEADLINE_FOR_A_SOURCE = 90
_AFFECT_ANY_PYTHON = ("PYTHON", "LD_")


class Gate:
    """One check of the pod, which another thread may break off."""

    def __init__(self, options: Options, cwd: str) -> None:
        self._options = options
        self._cwd = cwd
        self._child: Child | None = None
        self._is_closed = False

    def run(self, env: Mapping[str, str], own_names: list[str]) -> Report:
        """Return the report. After a crash, find out whether the job's own variables cause it."""
        report = self._run_once(env)
        if report.has_crashed:
            report = self._run_once(env)
        if not (report.has_crashed and own_names):
            return report
        without = {name: value for name, value in env.items() if name not in own_names}
        if self._run_once({**os.environ, **without}).has_crashed:
            return report
        suspects = [name for name in own_names if name.startswith(_AFFECT_ANY_PYTHON)] or own_names
        message = "Python does not work with the job's variables, although it does without them."
        fix = f"Correct or drop {', '.join(suspects)}."
        found = report.findings[0].found
        return conclude([Finding("gate", "fail", message, fix, "config", found)])

    def close(self) -> None:
        self._is_closed = True
        if self._child:
            self._child.close()

    def _run_once(self, env: Mapping[str, str]) -> Report:
        if self._is_closed:
            return report_of_crash("it was broken off")
        options = wire.encode(self._options)
        with Child.of_module("agent.gate_process", options, env=env, cwd=self._cwd) as child:
            self._child = child
            try:
                report = child.receive(_DEADLINE)
            except TimeoutError:
                report = None
            if report:
                return wire.decode(Report, report)
            problem = f"it {child.ending()}\n{child.last_output()[-500:].strip()}"
            return report_of_crash(problem.strip())


@contextlib.contextmanager
def measuring_downloads(order: Downloads | None, env: Mapping[str, str]) -> Iterator[list[Rate]]:
    """Measure the job's sources while the block runs. The list is filled when it ends."""
    rates: list[Rate] = []
    if not order:
        yield rates
        return
    with Child.of_module("gate.probes.download_rate", wire.encode(order), env=env) as child:
        yield rates
        with contextlib.suppress(TimeoutError):
            while rate := child.receive(_DEADLINE_FOR_A_SOURCE):
                rates.append(Rate(**rate))


def work(values: dict[str, Any], send: Send) -> None:
    try:
        report = run_gate(wire.decode(Options, values))
    except UsageError as error:
        report = report_of_bad_setting(error)
    send(wire.encode(report))
