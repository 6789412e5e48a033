"""The job's output at home: an exact copy of the agent's log, which resumes at its size."""

from __future__ import annotations

from collections import deque
from pathlib import Path
from typing import NamedTuple

from podguard_entrypoint.protocol import wire
from podguard_entrypoint.protocol.messages import Status

from ..system import room
from .channel import Channel

_TAIL_BYTES = 1 << 18


class Polled(NamedTuple):
    status: Status
    is_drained: bool
    """Whether all output up to that status is at home."""


def poll(channel: Channel, path: Path, earlier: Status | None = None, wait: float = 0) -> Polled:
    """Return the agent's status and store the output that came with it, or raise OSError."""
    offset = path.stat().st_size if path.exists() else 0
    status = channel.status(earlier, wait, offset)
    output = status.output
    if output:
        room.require(path.parent, len(output))
    with path.open("ab") as file:
        file.write(output)
    return Polled(status, offset + len(output) >= status.output_size)


def tail(path: Path, *streams: int) -> str:
    """Return the end of these streams, with each line whole and in the order of its end."""
    lines: deque[bytes] = deque()
    unfinished, size = dict.fromkeys(streams, b""), 0
    with path.open("rb") as file:
        for stream, data in wire.frames(file):
            if stream in streams:
                whole, end, rest = (unfinished[stream] + data).rpartition(b"\n")
                unfinished[stream] = rest[-_TAIL_BYTES:]
                lines.append(whole + end)
                size += len(lines[-1])
                while size - len(lines[0]) > _TAIL_BYTES:
                    size -= len(lines.popleft())
    return (b"".join(lines) + b"\n".join(unfinished.values())).decode(errors="replace")
