"""Answers the launcher's calls on a user's machine, for as long as their connection lasts."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from functools import singledispatchmethod

from ..errors import UsageError
from ..protocol import calls, machine, wire
from ..protocol.machine import (
    Claim,
    Existence,
    Frame,
    Hardware,
    OwnSoftware,
    Printed,
    Refusal,
    Relayed,
    Sightings,
)
from . import docker, gpu_locks, keeper, pod_folders
from .bootstrap import READY
from .pod_folders import PodFolder

_TIME_TO_STOP, _TIME_FOR_A_PROGRAM = 15.0, 50.0
_LONGEST_LOG = 1 << 16


def main(runs: str) -> None:
    steward, replies, writing = Steward(runs), os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)
    if "CUDA_VISIBLE_DEVICES" not in os.environ:  # so that a GPU has the number of nvidia-smi's
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")

    def send(data: bytes) -> None:
        with writing, contextlib.suppress(OSError):
            replies.write(data)
            replies.flush()

    def serve(frame: Frame) -> None:
        try:
            verb = machine.ANSWER
            answer = steward.answer(wire.unpack(calls.BY_VERB[frame.verb], frame.message))
        except Exception as error:  # the launcher shows it
            verb = machine.REFUSAL
            answer = Refusal(str(error) or repr(error), not isinstance(error, UsageError))
        send(Frame(frame.number, verb, wire.pack(answer)).packed())

    # A call that has begun is carried through, whatever becomes of the connection.
    signal.signal(signal.SIGHUP, lambda *_: None)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    signal.alarm(int(machine.QUIET_AT_MOST))
    send(f"\n{READY}\n".encode())
    while frame := Frame.read(sys.stdin.buffer):
        signal.alarm(int(machine.QUIET_AT_MOST))
        is_relayed = calls.BY_VERB.get(frame.verb) is machine.PassOn
        threading.Thread(target=serve, args=(frame,), daemon=is_relayed).start()


class Steward:
    def __init__(self, runs: str) -> None:
        self._runs = runs
        self._relayed_to: dict[str, PodFolder] = {}

    @singledispatchmethod
    def answer(self, call: object) -> object:
        raise LookupError(f"the steward does not know {type(call).__name__}")

    @answer.register
    def _find_hardware(self, _: machine.FindHardware) -> Hardware:
        from . import survey

        return survey.hardware()

    @answer.register
    def _find_software(self, call: machine.FindSoftware) -> OwnSoftware:
        from . import survey

        return survey.software(call.python)

    @answer.register
    def _check_docker(self, _: machine.CheckDocker) -> None:
        docker.program()

    @answer.register
    def _create(self, call: machine.CreatePod) -> Claim:
        with contextlib.ExitStack() as held:
            try:
                locks = gpu_locks.take(call.order.gpus or (), held)
            except OSError:
                return Claim(is_taken=False)
            try:
                pod = PodFolder.make(self._runs, call.order)
            except OSError as error:
                raise UsageError(f"{self._runs} cannot be used: {error.strerror}") from None
            try:
                keeper.spawn(pod, locks, is_first=True)
            except OSError as error:
                self._delete(machine.DeletePod(call.order.name))
                raise UsageError(f"nothing can be started there: {error.strerror}") from None
        return Claim(is_taken=True)

    @answer.register
    def _list(self, _: machine.ListPods) -> Sightings:
        return Sightings(pod_folders.sightings(self._runs))

    @answer.register
    def _read_log(self, call: machine.ReadPodLog) -> Printed:
        path = pod_folders.log_of(self._runs, call.pod)
        with contextlib.suppress(OSError), open(path, "rb") as log:
            log.seek(max(0, os.path.getsize(path) - _LONGEST_LOG))
            return Printed(log.read().decode(errors="replace"))
        return Printed("")

    @answer.register
    def _stop(self, call: machine.StopPod) -> None:
        if pod := pod_folders.find(self._runs, call.pod):
            _signal_the_keeper(pod, signal.SIGTERM, _TIME_TO_STOP)
            _kill(pod)
            if pod.order.image:
                docker.stop(pod)

    @answer.register
    def _start(self, call: machine.StartPod) -> None:
        if not (pod := self._pod(call.pod)).runs_here():
            pod.end_processes()
            keeper.spawn(pod, is_first=False)

    @answer.register
    def _delete(self, call: machine.DeletePod) -> Existence:
        if pod := pod_folders.find(self._runs, call.pod):
            _kill(pod)
            if pod.order.image:
                docker.remove(pod)
            pod.remove()
            return Existence(True)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(pod_folders.log_of(self._runs, call.pod))
            return Existence(True)
        return Existence(False)

    @answer.register
    def _run(self, call: machine.RunProgram) -> Printed:
        try:
            done = subprocess.run(
                call.command,
                input=call.input,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                cwd=self._runs,
                timeout=_TIME_FOR_A_PROGRAM,
            )
        except FileNotFoundError:
            raise UsageError(f"it has no {call.command[0]} on the PATH") from None
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{call.command[0]} does not answer") from None
        return Printed(done.stdout, done.stderr, done.returncode)

    @answer.register
    def _relay(self, call: machine.PassOn) -> Relayed:
        import http.client

        if call.pod not in self._relayed_to:
            self._relayed_to[call.pod] = self._pod(call.pod)
        with contextlib.closing(http.client.HTTPConnection("pod")) as connection:
            connection.sock = self._relayed_to[call.pod].connect()
            connection.sock.settimeout(call.timeout)
            connection.request("POST", call.path, call.body, dict(call.headers))
            reply = connection.getresponse()
            return Relayed(reply.status, reply.headers.get(wire.CHECKSUM_HEADER, ""), reply.read())

    def _pod(self, name: str) -> PodFolder:
        if pod := pod_folders.find(self._runs, name):
            return pod
        raise LookupError(f"there is no pod {name}")


def _kill(pod: PodFolder) -> None:
    """The keeper goes last, since orphans are known by being its children."""
    pod.end_processes()
    _signal_the_keeper(pod, signal.SIGKILL, _TIME_TO_STOP / 3)
    pod.end_processes()


def _signal_the_keeper(pod: PodFolder, number: int, patience: float) -> None:
    deadline = time.monotonic() + patience
    if pid := pod.keeper():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    while pod.keeper() and time.monotonic() < deadline:
        time.sleep(0.02)
