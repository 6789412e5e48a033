"""Carries a stream of bytes to a socket in the pod and back, in ordinary calls to its agent."""

from __future__ import annotations

import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterator

from podguard_entrypoint.protocol import calls
from podguard_entrypoint.protocol.messages import TUNNEL_PIECE

from ..system.pipelining import answers_in_order
from ..system.trace import passing_over
from .channel import AgentError, PodGoneError, RetryingChannel

FAILURES = (AgentError, PodGoneError, OSError)
_FEWEST_READS, _MOST_AT_ONCE = 2, 40
"""With two reads, one waits in the pod while the other brings its answer."""
_A_BURST = 0.05


class RemoteSocket:
    """The caller opens it, with a call that has its name."""

    def __init__(self, channel: RetryingChannel) -> None:
        self.name = secrets.token_hex(8)
        self._channel = channel
        self._confirmed, self._reads_at_once = 0, _FEWEST_READS
        self._is_over = False

    def send_in_the_background(self, read: Callable[[int], bytes]) -> threading.Thread:
        """Pass on what `read` gives, up to its end."""
        sender = threading.Thread(target=self._send, args=(read,), daemon=True)
        sender.start()
        return sender

    def received(self) -> Iterator[bytes]:
        """Yield what the pod's server sends. Raises AgentError or PodGoneError."""
        last, numbers = 0.0, itertools.count()
        for number, data in answers_in_order(self._read, numbers, lambda: self._reads_at_once):
            if not data:
                return
            yield data
            now, self._confirmed = time.monotonic(), number + 1
            wanted = self._reads_at_once + (1 if now - last < _A_BURST else -1)
            last, self._reads_at_once = now, max(_FEWEST_READS, min(wanted, _MOST_AT_ONCE))

    def close(self) -> None:
        self._is_over = True
        with passing_over(*FAILURES):
            self._channel.call(calls.TunnelClose(self.name))

    def _read(self, number: int) -> bytes:
        while not self._is_over:
            has_ended, data = self._channel.call(
                calls.TunnelRead(self.name, number, self._confirmed)
            )
            if data or has_ended:
                return data
        return b""

    def _send(self, read: Callable[[int], bytes]) -> None:
        total = 0

        def pieces() -> Iterator[tuple[int, bytes]]:
            nonlocal total
            while data := read(TUNNEL_PIECE):
                yield total, data
                total += len(data)

        try:
            for _ in answers_in_order(self._write, pieces(), lambda: _MOST_AT_ONCE):
                pass
            self._channel.call(calls.TunnelWrite(self.name, total))
        except AgentError:
            pass  # the server takes no more, and what it has answered is still to be read
        except (PodGoneError, OSError):
            self.close()

    def _write(self, piece: tuple[int, bytes]) -> None:
        offset, data = piece
        try:
            while data:
                written = self._channel.call(calls.TunnelWrite(self.name, offset, data)).written
                offset, data = max(written, offset), data[max(written - offset, 0) :]
        except PodGoneError:
            self._is_over = True  # or both ends would wait for this piece
            raise
