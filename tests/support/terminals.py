"""A command in a real terminal, at which a test types."""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time


class Terminal:
    def __init__(self, *command, columns=80, env=None):
        self._ours, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env={**os.environ, "TERM": "xterm", "NO_COLOR": "1", **(env or {})},
        )
        os.close(theirs)
        self.shown, self._read_to = "", 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)

    def type(self, text):
        os.write(self._ours, text.encode())

    def expect(self, pattern, timeout=90):
        """Wait for a pattern in what has been shown since the last match, and return the match."""
        deadline = time.monotonic() + timeout
        while not (found := re.compile(pattern).search(self.shown, self._read_to)):
            assert self._read(deadline), f"{pattern!r} is not in:\n{self.shown}"
        self._read_to = found.end()
        return found

    def ask(self, command):
        """Run a command in the terminal's shell, and return its output."""
        self.type(f'echo "<""<$({command})>"">"\n')
        return self.expect(r"(?s)<<(.*?)>>")[1].replace("\r", "")

    def finish(self, timeout=90):
        deadline = time.monotonic() + timeout
        while self._read(deadline):
            pass
        return self.process.wait(5)

    @property
    def lines(self):
        return self.shown.replace("\r", "").splitlines()

    def _read(self, deadline):
        if not select.select([self._ours], [], [], max(deadline - time.monotonic(), 0))[0]:
            return False
        try:
            data = os.read(self._ours, 1 << 16)
        except OSError:  # the command has closed the terminal
            return False
        self.shown += data.decode(errors="replace")
        return bool(data)
