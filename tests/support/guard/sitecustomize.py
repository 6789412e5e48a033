"""Refuses sockets other than loopback's, and the system's own programs that keep it awake.

That holds in the tests' own process and in those that they start.
"""

import os
import sys


def _refuse_the_outside(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "localhost", "::1") and not str(host).startswith("127."):
        raise PermissionError(13, f"tests may reach loopback only, not {host}")


def _refuse_real_inhibitors(event, arguments):
    if event == "subprocess.Popen":
        folder, name = os.path.split(os.fsdecode(arguments[0]))
        if name in ("caffeinate", "systemd-inhibit") and not folder.endswith("/stand-ins"):
            raise PermissionError(13, f"tests may not run the real {name}")


sys.addaudithook(_refuse_the_outside)
sys.addaudithook(_refuse_real_inhibitors)

if "SIMCARD" in os.environ:  # this file hides the simulated card's own sitecustomize
    import simcard

    simcard.install()
