"""Helper processes that report in JSON lines. A sick driver may hang or crash them, but not us."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from typing import IO, Any, Callable, Iterator, Mapping, NoReturn, Sequence

# The package's folder leaves sys.path again at once: it may be a site-packages with another torch.
_BOOTSTRAP = """\
import sys
sys.path[:] = [sys.argv[1]] + [p for p in sys.path if p]
import podguard_entrypoint
del sys.path[0]
from podguard_entrypoint.{module} import {function}
sys.exit({function}(*sys.argv[2:]))"""
_ENDING_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
_TAIL_BYTES = 16 << 10
_UNKILLABLE_AFTER = 5.0
_LAST_READ = 0.5

Send = Callable[[Mapping[str, Any]], None]
_from_the_parent: queue.SimpleQueue[bytes] = queue.SimpleQueue()


def runs_a_module(command: str) -> bool:
    """Whether a command line is one that `Child.of_module` has made."""
    return "from podguard_entrypoint.child import serve" in command


def python_calling(
    module: str, function: str, *arguments: str, python: str = sys.executable
) -> list[str]:
    """Return the command with which any Python calls a function of one of our modules."""
    root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return [python, "-c", _BOOTSTRAP.format(module=module, function=function), root, *arguments]


class Child:
    """A process in a group of its own. Closing it ends the whole group."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        *,
        reports: bool = True,
    ) -> None:
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE if reports else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if reports else subprocess.STDOUT,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._tail = b""
        noise = self._process.stderr if reports else self._process.stdout
        self._tail_reader = _in_background(self._keep_tail, noise)
        self._readers = [self._tail_reader]
        if reports:
            self._readers.append(_in_background(self._parse, self._process.stdout))

    @classmethod
    def of_module(
        cls,
        module: str,
        argument: Any = None,
        *,
        python: str = sys.executable,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        through: Sequence[str] = (),
    ) -> Child:
        """Call `work(argument, send)` of one of our modules, in any Python.

        `through` is the start of a command line that runs it on another node.
        """
        command = python_calling("child", "serve", module, json.dumps(argument), python=python)
        return cls([*through, *command], env, cwd)

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    def tell(self, order: Any) -> None:
        """Send something short to the process's `orders`. If it has died, `receive` shows that."""
        if self._process.stdin:
            with contextlib.suppress(OSError, ValueError):
                os.write(self._process.stdin.fileno(), json.dumps(order).encode() + b"\n")

    def receive(self, timeout: float) -> Any:
        """Return the next message, or None once the process has no more. Raises TimeoutError."""
        try:
            return self._messages.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None

    def wait(self, timeout: float) -> int | None:
        """Return the exit status, or None if the process is still running."""
        try:
            return self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None

    def ending(self) -> str:
        """Say how the process ended."""
        status = self.wait(_UNKILLABLE_AFTER)
        if status is None or status >= 0:
            return f"exited with status {status}" if status is not None else "stopped answering"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"

    def last_output(self) -> str:
        self._tail_reader.join(1)
        return self._tail.decode(errors="replace")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)
        if self._process.stdin:
            self._process.stdin.close()
        self.wait(_UNKILLABLE_AFTER)  # a process stuck inside the driver outlives even SIGKILL
        # A thread that wakes while Python shuts down aborts the process where libgcc_s is missing.
        for reader in self._readers:
            reader.join(_LAST_READ)

    def _parse(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                if line.startswith(b"{"):  # a site hook may have printed something first
                    with contextlib.suppress(ValueError):
                        self._messages.put(json.loads(line))
        self._messages.put(None)

    def _keep_tail(self, stream: IO[bytes]) -> None:
        with stream:
            for block in iter(lambda: os.read(stream.fileno(), _TAIL_BYTES), b""):
                self._tail = (self._tail + block)[-_TAIL_BYTES:]


def serve(module: str, argument: str) -> None:
    """Be the process that `Child.of_module` starts."""
    import importlib

    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if sys.platform != "win32":
        _in_background(_end_with_parent)

    def send(message: Mapping[str, Any]) -> None:
        print("\n" + json.dumps(message), file=channel, flush=True)

    importlib.import_module(f"{__package__}.{module}").work(json.loads(argument), send)
    os._exit(0)  # unloading torch or the driver is slow, and can hang


def orders() -> Iterator[Any]:
    """Yield what the parent tells this process, as it comes."""
    # On Windows, a thread that waits for a pipe keeps the others from loading libraries.
    lines = sys.stdin.buffer if sys.platform == "win32" else iter(_from_the_parent.get, b"")
    return map(json.loads, lines)


def leave_on_signals() -> None:
    """Exit through the clean-up code. The kernel gives PID 1 no default action for a signal."""

    def leave(number: int, _: object) -> NoReturn:
        # Then skip Python's shutdown: a thread that wakes in it aborts an image without libgcc.
        atexit.register(os._exit, 128 + number)
        raise SystemExit(128 + number)

    for name in _ENDING_SIGNALS:
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, leave)


def _end_with_parent() -> None:
    with open(0, "rb", buffering=0, closefd=False) as pipe:
        for line in pipe:  # until the parent's end closes, however the parent died
            _from_the_parent.put(line)
    os.killpg(0, signal.SIGKILL)


def _in_background(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
