"""The kernel's files that describe a simulated host: its RAM, its CPUs and its traffic.

Only podguard's own processes see them. A job must size itself by the real machine.
"""

from __future__ import annotations

import builtins
import errno
import io
from typing import Any

from . import gauges, settings


def install() -> None:
    card, real_open = settings(), builtins.open
    if "ram_gb" not in card:
        return

    def open_on_the_host(path: Any, *arguments: Any, **options: Any) -> Any:
        files = ("/sys/fs/cgroup/", "/proc/meminfo", "/proc/net/dev")
        if not (isinstance(path, str) and path.startswith(files)):
            return real_open(path, *arguments, **options)
        if content := _content(path, card):
            return io.StringIO(content)
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)

    builtins.open = open_on_the_host  # type: ignore[assignment]


def _content(path: str, card: dict[str, Any]) -> str | None:
    """Return a kernel file's text, for a host far larger than the container's share."""
    return {
        "/proc/meminfo": f"MemTotal:       {int(card['ram_gb'] * 8e6)} kB\n",
        "/proc/net/dev": f"  eth0: {gauges.received()}{' 0' * 7} {gauges.sent()}{' 0' * 7}\n",
        "/sys/fs/cgroup/memory.max": f"{int(card['ram_gb'] * 1e9)}\n",
        "/sys/fs/cgroup/cpu.max": f"{card['cpus'] * 100_000} 100000\n",
        "/sys/fs/cgroup/cpuset.cpus.effective": f"0-{card['cpus'] * 8 - 1}\n",
    }.get(path)
