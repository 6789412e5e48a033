"""Runs the gate in a process that has the job's environment and working directory."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator, Mapping, Sequence

from ..child import Child, Send
from ..errors import UsageError
from ..gate.check import Options, run_gate
from ..gate.facts import Rate
from ..gate.nodes.membership import Membership
from ..gate.report import Finding, Report, conclude, report_of_bad_setting, report_of_crash
from ..protocol import wire
from ..protocol.messages import Downloads
from .nodes import Allocation

_DEADLINE = 3600  # each of the gate's steps has a far shorter one
_DEADLINE_FOR_A_SOURCE = 90
_AFFECT_ANY_PYTHON = ("PYTHON", "LD_")


class Gate:
    """One check of the pod, which another thread may break off."""

    def __init__(
        self, options: Options, cwd: str, member: Membership | None = None, way: Sequence[str] = ()
    ) -> None:
        """With several nodes, `way` leads to the one that it is for."""
        self._options = options
        self._member, self._way = member, way
        self._cwd = cwd
        self._child: Child | None = None
        self._is_closed = False

    def run(self, env: Mapping[str, str], own_names: list[str]) -> Report:
        """Return the report. After a crash, find out whether the job's own variables cause it."""
        report = self._run_once(env)
        if self._member:  # one node cannot try again alone
            return report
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
        order = wire.encode([self._options, self._member])
        with Child.of_module(
            "agent.gate_process", order, env=env, cwd=self._cwd, through=self._way
        ) as child:
            self._child = child
            try:
                report = child.receive(_DEADLINE)
            except TimeoutError:
                report = None
            if report:
                return wire.decode(Report, report)
            problem = f"it {child.ending()}\n{child.last_output()[-500:].strip()}"
            return report_of_crash(problem.strip())


class GateOfNodes:
    """The same, on all nodes at once."""

    def __init__(self, options: Options, cwd: str, allocation: Allocation) -> None:
        self._options, self._cwd, self._allocation = options, cwd, allocation
        self._gates: list[Gate] = []
        self.cures: list[Mapping[str, str]] = []
        """The variables that each node needs."""

    def run(self, env: Mapping[str, str], own_names: list[str]) -> Report:
        """Return the first node's report, which speaks for all."""
        from concurrent.futures import ThreadPoolExecutor, as_completed

        members = self._allocation.members(env)
        self._gates = [
            Gate(self._options, self._cwd, each, self._allocation.way_to(each.rank))
            for each in members
        ]
        with ThreadPoolExecutor(len(members)) as pool:
            running = [pool.submit(gate.run, env, own_names) for gate in self._gates]
            for done in as_completed(running):
                if (report := done.result()).has_crashed:
                    self.close()  # or the others would wait for it
                    rank = running.index(done)
                    return _of_a_lost_node(members[rank].name, report) if rank else report
        self.cures = [each.result().variables for each in running]
        return running[0].result()

    def close(self) -> None:
        for gate in self._gates:
            gate.close()


def _of_a_lost_node(name: str, crash: Report) -> Report:
    message = f"Node {name} did not come: the gate could not run there."
    fix = "All nodes need the same Python, and the disk with the run's folder."
    found = crash.findings[0].found
    return conclude([Finding("nodes", "fail", message, fix, "host", found, node=name)])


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


def work(order: list[Any], send: Send) -> None:
    options, member = wire.decode(Options, order[0]), wire.decode(Membership, order[1])
    try:
        if member:
            from ..gate.nodes.check import run_gate_across

            report = run_gate_across(options, member)
        else:
            report = run_gate(options)
    except UsageError as error:
        report = report_of_bad_setting(error)
    send(wire.encode(report))
