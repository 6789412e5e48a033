"""Stands for `python -m MODULE ARGUMENTS`, which `server.py` really runs."""

import json
import os
import signal
import socket
import sys

server = socket.socket(socket.AF_UNIX)
try:
    server.connect(os.environ["TEST_WARM_SERVER"])
    order = {"arguments": sys.argv[1:], "env": dict(os.environ), "folder": os.getcwd()}
    text = json.dumps(order).encode()
    socket.send_fds(server, [b"%8d" % len(text)], [0, 1, 2])
    server.sendall(text)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGWINCH):
        signal.signal(number, lambda received, _: server.send(bytes([received])))
    status = int(server.recv(8))
except (OSError, ValueError):  # it needs a Python of its own
    os.execv(sys.executable, [sys.executable, "-P", "-m", *sys.argv[1:]])
os._exit(status if status >= 0 else 128 - status)
