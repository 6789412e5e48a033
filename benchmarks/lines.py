"""A long line between this machine and the simulator."""

import contextlib
import queue
import socket
import threading
import time

DELAY, RATE = 0.1, 5e6
_BLOCK = 1 << 16


@contextlib.contextmanager
def long_line(url):
    """Yield the same URL behind a relay, which delays and limits each connection."""
    port = int(url.split("/")[2].rpartition(":")[2])

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near = listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", port))
                for source, target in ((near, far), (far, near)):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    under_way = queue.SimpleQueue()
                    _in_the_background(_take, source, under_way)
                    _in_the_background(_give, target, under_way)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        _in_the_background(accept)
        yield url.replace(f":{port}", f":{listener.getsockname()[1]}", 1)


def _take(source, under_way):
    free_at = 0
    with contextlib.suppress(OSError):
        while block := source.recv(_BLOCK):
            free_at = max(free_at, time.monotonic()) + len(block) / RATE
            under_way.put((free_at + DELAY / 2, block))
    under_way.put(None)


def _give(target, under_way):
    with contextlib.suppress(OSError):
        for due, block in iter(under_way.get, None):
            time.sleep(max(0, due - time.monotonic()))
            target.sendall(block)
        target.shutdown(socket.SHUT_WR)


def _in_the_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()
