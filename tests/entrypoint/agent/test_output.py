"""The log of a job's output in the pod."""

import errno
import io
import os
import threading

from podguard_entrypoint.agent.output import Output
from podguard_entrypoint.protocol.wire import frames


def test_output_that_a_full_disk_refuses_is_served_from_memory_and_keeps_its_end(monkeypatch):
    output = Output("output", threading.Condition())
    output.write(1, b"first")

    def refuse(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "pwrite", refuse)
    for _ in range(400):
        output.write(1, bytes(1 << 16))
    output.write(2, b"Traceback")
    output.flush()
    whole = io.BytesIO()
    while whole.tell() < output.size:
        whole.write(output.read(whole.tell()))
    whole.seek(0)
    blocks = [data for _, data in frames(whole)]
    assert (blocks[0], blocks[-1]) == (b"first", b"Traceback")
    (note,) = (data for data in blocks if b"missing here" in data)
    assert int(note.split()[6]) + sum(len(b) for b in blocks if not any(b)) == 400 << 16
