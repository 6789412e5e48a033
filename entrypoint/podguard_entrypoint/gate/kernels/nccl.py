"""What NCCL's own log says of an all-reduce. torch passes on only "unhandled cuda error"."""

from __future__ import annotations

import os
import re

from ..probes.files import entries, read_text
from .steps import StepOutcome

SOCKETS = "TCP sockets"
_TRANSPORTS = {
    r" via P2P/": "peer access",
    r"\b[1-9]\d* nvls channels": "NVLS",
    r" via SHM/": "shared memory",
    r" via NET/Socket": SOCKETS,
    r" via NET/IB": "InfiniBand or RoCE",
    r" via NET/(?!Socket|IB)": "the network",
}


def log_into(folder: str, rank: int) -> None:
    """Have this process's NCCL write its log, which it settles when it is first used."""
    path = os.path.join(folder, f"log-{rank}")
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=path.replace("%", "%%"))
    os.environ.pop("NCCL_DEBUG_SUBSYS", None)


def with_the_log(outcome: StepOutcome, folder: str) -> StepOutcome:
    """Add NCCL's warnings to a failure's detail, and its transports to a success."""
    paths = sorted(entry.path for entry in entries(folder) if entry.name.startswith("log-"))
    log = "\n".join(map(read_text, paths))
    if outcome.result == "ok":
        used = (name for words, name in _TRANSPORTS.items() if re.search(words, log))
        return outcome._replace(transport=" and ".join(used))
    warnings = dict.fromkeys(re.findall(r"[\w/.]+:\d+ (?:\(\w+\) )?NCCL WARN .*", log))
    return outcome._replace(detail="\n".join([outcome.detail, *warnings]))
