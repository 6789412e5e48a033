"""Marks by which processes are known once they have left their session and their parent.

A command's mark is inherited twice: as a variable, which `srun` passes on, and as the limit on
file locks, which Linux no longer applies and which outlasts `env -i`. That limit's upper half is
the pod's, and its lower half the command's.
"""

from __future__ import annotations

import contextlib
import os
import re
import resource
import zlib

from ..gate.probes.files import read_text
from ..gate.probes.processes import variables_of

FILE_LOCKS = 10  # RLIMIT_LOCKS
_BITS_OF_A_COMMAND = 30
_OF_NO_POD = 1 << 32


class Mark:
    def __init__(self, variable: str) -> None:
        own = int.from_bytes(os.urandom(4), "big") % (1 << _BITS_OF_A_COMMAND)
        self._number = (_pod_of(os.getpid()) or _OF_NO_POD) << _BITS_OF_A_COMMAND | own
        self._word = f"{variable}={self._number}"
        self.variables = {variable: str(self._number)}

    def take(self) -> None:
        """Give this process the limit. The variables are the caller's to set."""
        _set_limit(self._number)

    def is_on(self, pid: int) -> bool:
        return _limit_of(pid) == self._number or self._word in variables_of(pid)


class PodMark:
    def __init__(self, name: str) -> None:
        self._half = zlib.crc32(name.encode()) | 1

    def take(self) -> None:
        _set_limit(self._half << _BITS_OF_A_COMMAND)

    def is_on(self, pid: int) -> bool:
        return _pod_of(pid) == self._half


def _pod_of(pid: int) -> int:
    return _limit_of(pid) >> _BITS_OF_A_COMMAND


def _limit_of(pid: int) -> int:
    found = re.search(r"Max file locks +(\d+)", read_text(f"/proc/{pid}/limits"))
    return int(found[1]) if found else 0


def _set_limit(number: int) -> None:
    with contextlib.suppress(ValueError):  # under a lower hard limit, descent has to do
        resource.setrlimit(FILE_LOCKS, (number, resource.getrlimit(FILE_LOCKS)[1]))
