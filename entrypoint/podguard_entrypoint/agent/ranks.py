"""A job on several nodes, as one command: it ends when any node's part fails, and says whose did.

`conduct` is the command that the agent sees. On each node, `run_part` runs the job's own.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from typing import Mapping, NamedTuple, Sequence

from .. import storage
from ..child import python_calling
from ..container.process import become, exit_code_of, returncode_of
from ..gate.probes.processes import Family, send_signal
from . import nodes
from .marks import Mark

_TAIL_BYTES, _TAIL_LINES = 1 << 16, 120
_TIME_FOR_THE_CAUSE, _TIME_TO_END, _TIME_TO_COPY = 20.0, 15.0, 2.0
_PASSED_ON = (signal.SIGTERM, signal.SIGINT)
_OF_A_LOST_PEER = re.compile(
    rb"(?i)connection (closed|reset) by (remote )?peer|connection was likely closed|broken pipe"
    rb"|remote process exited|ncclRemoteError|Dist(Network|Store)Error|RendezvousConnectionError"
    rb"|collective operation timeout|gloo/transport"
)
_SRUNS_ECHO = re.compile(rb"(?m)^srun: .*: Exited with exit code \d+\n")
_AN_EXCEPTION = re.compile(rb"(?m)^(?:\[rank\d+\]: )?[\w.]*(?<!ChildFailed)(?:Error|Exception)\b.*")


class NodesPart(NamedTuple):
    node: str
    way: Sequence[str]
    """The start of a command line that runs the rest there."""
    variables: Mapping[str, str]


def command_for(parts: Sequence[NodesPart], verdict: str, command: Sequence[str]) -> list[str]:
    """`verdict` is the file that gets the name of the node which fails first."""
    return python_calling("agent.ranks", "conduct", json.dumps(parts), verdict, *command)


class _Started:
    """One node's part. Its standard error passes through here, and its last lines are kept."""

    def __init__(
        self, part: NodesPart, command: Sequence[str], ended: queue.SimpleQueue[_Started]
    ) -> None:
        runner = python_calling("agent.ranks", "run_part", json.dumps(part.variables), *command)
        self.node, self.tail, self.is_muted = part.node, b"", False
        self._process = subprocess.Popen(
            [*part.way, *runner],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        threading.Thread(target=self._follow, args=(ended,), daemon=True).start()

    @property
    def exit_code(self) -> int:
        return exit_code_of(self._process.returncode)

    @property
    def has_only_lost_a_peer(self) -> bool:
        errors = _AN_EXCEPTION.findall(self.tail)
        return bool(_OF_A_LOST_PEER.search(self.tail)) and all(map(_OF_A_LOST_PEER.search, errors))

    def signal(self, number: int) -> None:
        """It goes down the pipe, since srun would answer SIGTERM with SIGKILL."""
        with contextlib.suppress(OSError):
            if self._process.stdin:
                self._process.stdin.write(b"%d\n" % number)

    def _follow(self, ended: queue.SimpleQueue[_Started]) -> None:
        copier = threading.Thread(target=self._copy, daemon=True)
        copier.start()
        self._process.wait()
        copier.join(_TIME_TO_COPY)
        ended.put(self)

    def _copy(self) -> None:
        while self._process.stderr and (block := self._process.stderr.read(_TAIL_BYTES)):
            if not self.is_muted:
                self.tail = (self.tail + block)[-_TAIL_BYTES:]
                sys.stderr.buffer.write(block)
                sys.stderr.buffer.flush()


def conduct(parts: str, verdict: str, *command: str) -> int:
    ended: queue.SimpleQueue[_Started] = queue.SimpleQueue()
    running = [_Started(NodesPart(*part), command, ended) for part in json.loads(parts)]
    told_to_end = threading.Event()

    def pass_on(number: int, _: object) -> None:
        told_to_end.set()
        for each in running:
            each.signal(number)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    failed: list[_Started] = []
    deadline = None
    # The others often exit before the node whose failure they have noticed.
    while running and (told_to_end.is_set() or all(each.has_only_lost_a_peer for each in failed)):
        try:
            last = ended.get(timeout=deadline and max(deadline - time.monotonic(), 0))
        except queue.Empty:
            break
        running.remove(last)
        if last.exit_code:
            failed.append(last)
            if not (deadline or told_to_end.is_set()):
                deadline = time.monotonic() + _TIME_FOR_THE_CAUSE
    if not failed or told_to_end.is_set():
        return failed[0].exit_code if failed else 0
    _end(running, ended)
    return _blame(min(failed, key=lambda each: each.has_only_lost_a_peer), verdict)


def _end(running: list[_Started], ended: queue.SimpleQueue[_Started]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        for each in running:
            each.is_muted = True
            each.signal(number)
        with contextlib.suppress(queue.Empty):
            while running:
                running.remove(ended.get(timeout=_TIME_TO_END))


def _blame(first: _Started, verdict: str) -> int:
    """Let the job's output end with that node's error, where people and podguard look for it."""
    with contextlib.suppress(OSError):
        storage.save(verdict, first.node)
    lines = _SRUNS_ECHO.sub(b"", first.tail).splitlines(keepends=True)[-_TAIL_LINES:]
    more = " Its last lines were:" if lines else ""
    text = f"\npodguard: node {first.node} failed first, with exit code {first.exit_code}.{more}\n"
    sys.stderr.buffer.write(b"".join([text.encode(), *lines]))
    sys.stderr.buffer.flush()
    return first.exit_code


def run_part(variables: str, *command: str) -> int:
    """Run the job here. Standard input brings signals, and its end is the job's."""
    mark = Mark("PODGUARD_PART")
    nodes.forget_slurms_tasks(os.environ)
    os.environ.update({**json.loads(variables), **mark.variables})
    if (job := os.fork()) == 0:
        os.setsid()
        mark.take()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        become(command)

    def pass_on(number: int, _: object = None) -> None:
        with contextlib.suppress(OSError):
            os.killpg(job, number)

    def listen() -> None:
        with open(0, "rb", buffering=0, closefd=False) as signals:
            for line in signals:
                pass_on(int(line))
        pass_on(signal.SIGKILL)

    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    threading.Thread(target=listen, daemon=True).start()
    status = os.waitpid(job, 0)[1]
    left = Family(job, mark.is_on).members()  # such as the workers of a torchrun that was killed
    send_signal((member.pid for member in left), signal.SIGKILL)
    return exit_code_of(returncode_of(status))
