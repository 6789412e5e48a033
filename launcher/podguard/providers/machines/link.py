"""The one connection that a process has to podguard's steward on a machine, and its calls.

It is `sh` on a pair of pipes, here or behind the system's `ssh`. All that a user has typed travels
through those, so the login shell of the other end never sees it.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import re
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import cache
from typing import IO, cast

from podguard_entrypoint import archive
from podguard_entrypoint.machine import bootstrap
from podguard_entrypoint.protocol import machine, wire
from podguard_entrypoint.protocol.calls import Answer, Call
from podguard_entrypoint.protocol.machine import Frame, Refusal
from podguard_entrypoint.protocol.messages import NO_PYTHON_MARKER

from ...model.offer import Endpoint
from ...model.secrets import looks_secret
from ...system.shell import python_command
from ...system.transport import NoAnswerError
from ..connection import AgentReply
from ..errors import BadHostError, ProviderError
from . import ssh_client

_TIME_TO_CONNECT, _TIME_TO_ANSWER = 60.0, 90.0
_LONGEST_PAUSE = 30.0
_NOT_PASSED_ON = re.compile(r"PODGUARD_|SLURM_(?!CONF)|SRUN_")
_PYTHONS_AT_HOME = "~/miniconda3/bin/python ~/miniforge3/bin/python ~/anaconda3/bin/python"


class StewardRefusedError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.reason)
        self.is_for_now = refusal.is_for_now


def title_of(endpoint: Endpoint) -> str:
    return endpoint.url or "this machine"


def command_for(endpoint: Endpoint, module: str, *arguments: str) -> list[str]:
    """Return the command that runs one of the modules for a user's machine there."""
    start = python_command("machine/bootstrap.py", more_places=_PYTHONS_AT_HOME)
    return [*start, endpoint.folder, wire.checksum(archive.build())[:16], module, *arguments]


@cache
def link_to(endpoint: Endpoint, through: tuple[str, ...] = ()) -> Link:
    """`through` is the start of a command line that leads on from there to another machine."""
    return Link(endpoint, through)


class Link:
    """Connects when it is needed, and again after that connection has ended."""

    def __init__(self, endpoint: Endpoint, through: Sequence[str]) -> None:
        self._endpoint, self._through = endpoint, through
        self._connecting = threading.Lock()
        self._pipes: _Pipes | None = None
        self._failure: NoAnswerError | ProviderError | None = None
        self._failing_since = self._next_try = 0.0

    def call(self, call: Call[Answer], timeout: float = _TIME_TO_ANSWER) -> Answer:
        """Raises NoAnswerError, StewardRefusedError or BadHostError."""
        frame = self._connected().exchange(call.verb, wire.pack(call), timeout)
        if frame.verb == machine.REFUSAL:
            raise StewardRefusedError(wire.unpack(Refusal, frame.message))
        return call.read_answer(frame.message)

    def hang_up(self) -> None:
        if self._pipes:
            self._pipes.close()

    def _connected(self) -> _Pipes:
        """Failed logins get ever rarer, since servers ban those who keep trying."""
        with self._connecting:
            if self._pipes and self._pipes.is_open:
                return self._pipes
            if self._failure and time.monotonic() < self._next_try:
                raise self._failure.with_traceback(None)
            try:
                self._pipes, self._failure = _Pipes(self._endpoint, self._through), None
            except (NoAnswerError, BadHostError) as error:
                now = time.monotonic()
                self._failing_since = self._failing_since if self._failure else now
                self._next_try = now + min((now - self._failing_since) / 2, _LONGEST_PAUSE)
                self._failure = error
                raise
            return self._pipes


class _Pipes:
    def __init__(self, endpoint: Endpoint, through: Sequence[str]) -> None:
        self._endpoint = endpoint
        self._numbers = itertools.count()
        self._awaited: dict[int, Future[Frame]] = {}
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        # A ControlMaster would hold a pipe open for as long as it lives.
        with tempfile.TemporaryFile() as errors:
            self._process = _start(endpoint, errors)
            self._output = cast(IO[bytes], self._process.stdout)
            threading.Thread(target=self._write, daemon=True).start()
            self._greet([*through, *command_for(endpoint, "steward")], errors)
        self.is_open = True
        threading.Thread(target=self._read, daemon=True).start()

    def exchange(self, verb: str, message: bytes, timeout: float) -> Frame:
        number = next(self._numbers)
        self._awaited[number] = answer = Future[Frame]()
        try:
            if not self.is_open:
                raise NoAnswerError("the connection has ended", sent=False)
            self._outgoing.put(Frame(number, verb, message).packed())
            return answer.result(timeout)
        except TimeoutError:
            raise NoAnswerError(f"no answer came in {timeout:g} s") from None
        finally:
            self._awaited.pop(number, None)

    def _greet(self, command: Sequence[str], errors: IO[bytes]) -> None:
        """Wait for the steward, past whatever the user's start-up files print."""
        self._outgoing.put(os.fsencode(f"exec {shlex.join(command)}\n"))
        patience, problem = threading.Timer(_TIME_TO_CONNECT, self._process.kill), None
        patience.daemon = True
        patience.start()
        for line in (each.decode(errors="replace").strip() for each in self._output):
            if line == bootstrap.READY:
                patience.cancel()
                return
            if line == bootstrap.WANTS_CODE:
                self._outgoing.put(b"%d\n%s" % (len(archive.build()), archive.build()))
            elif line.endswith(NO_PYTHON_MARKER):
                problem = "it has no Python 3.8 or later on its PATH"
            elif line.startswith(bootstrap.CANNOT):
                problem = line.removeprefix(bootstrap.CANNOT).strip()
                problem += "; --volume :/PATH names another folder"
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        patience.cancel()
        self.close()
        self._output.close()
        if problem:
            raise BadHostError(f"{title_of(self._endpoint)} cannot be used: {problem}")
        errors.seek(0)
        raise ssh_client.error_for(self._endpoint.url, errors.read().decode(errors="replace"))

    def _write(self) -> None:
        """It has a thread of its own, since a dead line takes nothing and says nothing."""
        with contextlib.suppress(OSError), cast(IO[bytes], self._process.stdin) as pipe:
            for data in iter(self._outgoing.get, None):
                pipe.write(data)
                pipe.flush()

    def _read(self) -> None:
        with self._output:
            while frame := Frame.read(self._output):
                if answer := self._awaited.pop(frame.number, None):
                    answer.set_result(frame)
        self.is_open = False
        for number in list(self._awaited):
            if answer := self._awaited.pop(number, None):
                answer.set_exception(NoAnswerError("the connection was cut"))
        self.close()

    def close(self) -> None:
        """The end of its input ends the other side, once that has finished what it has begun."""
        self.is_open = False
        self._outgoing.put(None)
        threading.Thread(target=self._process.wait, daemon=True).start()


def _start(endpoint: Endpoint, errors: IO[bytes]) -> subprocess.Popen[bytes]:
    """A job on this machine gets the user's variables, less the secrets, as a pod would.

    Nor do those of an allocation count, in which the launcher may run.
    """
    if endpoint.url:
        command, env = ssh_client.command_for(endpoint.url), ssh_client.environment()
    else:
        ours = (n for n in os.environ if _NOT_PASSED_ON.match(n) or looks_secret(n))
        command, env = ["/bin/sh"], {n: os.environ[n] for n in os.environ.keys() - set(ours)}
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=env,
            start_new_session=True,  # without a terminal, not even a jump host can prompt
        )
    except OSError as error:
        raise BadHostError(f"{command[0]} cannot be run: {error.strerror}") from None


class RelayedConnection:
    """To an agent's socket. The address is the pod's name, after any command that leads to it."""

    def __init__(self, endpoint: Endpoint, address: str) -> None:
        *through, self._pod = shlex.split(address)
        self._link = link_to(endpoint, tuple(through)) if through else link_to(endpoint)

    def post(
        self, path: str, headers: Mapping[str, str], body: bytes, timeout: float
    ) -> AgentReply:
        try:
            reply = self._link.call(
                machine.PassOn(self._pod, path, headers, timeout, body), timeout
            )
        except (StewardRefusedError, BadHostError) as error:
            raise NoAnswerError(str(error)) from None
        return AgentReply(reply.status, {wire.CHECKSUM_HEADER: reply.checksum}, reply.data)
