"""Which of a job's nodes this is, from the variables that whoever started it has set."""

from __future__ import annotations

import re
import socket
from typing import Mapping, NamedTuple, Sequence

from ... import durations
from ...errors import UsageError

TIMEOUT_VARIABLE = "PODGUARD_NODES_TIMEOUT"
USUAL_TIMEOUT = 600.0  # the other nodes may still be pulling their image
_USUAL_PORT = 29500
# Of each kind the first that is set counts. RANK and WORLD_SIZE may count GPUs, so they come last.
_RANK = (
    *("PET_NODE_RANK", "SKYPILOT_NODE_RANK", "DSTACK_NODE_RANK", "NODE_RANK"),
    *("JOB_COMPLETION_INDEX", "SLURM_NODEID", "RANK"),
)
_COUNT = (
    *("PET_NNODES", "SKYPILOT_NUM_NODES", "DSTACK_NODES_NUM", "NUM_NODES"),
    *("SLURM_NNODES", "WORLD_SIZE"),
)
_ADDRESSES = ("SKYPILOT_NODE_IPS", "DSTACK_NODES_IPS")
_HEAD = ("PET_MASTER_ADDR", "MASTER_ADDR", "DSTACK_MASTER_NODE_IP", *_ADDRESSES)
_PORT = ("PET_MASTER_PORT", "MASTER_PORT")


class Membership(NamedTuple):
    rank: int
    nodes: int
    head: str
    """The address of the node whose rank is 0."""
    port: int
    name: str
    timeout: float = USUAL_TIMEOUT
    """For all nodes to come."""
    names: Sequence[str] = ()
    """Those of all nodes by rank, if they are known beforehand."""

    def label_of(self, rank: int) -> str:
        known = self.names[rank:] or ([self.head] if rank == 0 else [])
        return f"{rank} ({known[0]})" if known else str(rank)


def from_env(env: Mapping[str, str]) -> Membership:
    """Raises UsageError."""
    nodes = _number(env, _COUNT, "how many nodes there are")
    rank = _number(env, _RANK, "which node this is") if nodes > 1 else 0
    if rank >= nodes:
        raise UsageError(f"--across-nodes: this is node {rank}, but there are only {nodes}")
    head = _first(env, _HEAD, "the first node's address")[1].split()[0] if nodes > 1 else ""
    port = _number(env, _PORT, "") if any(map(env.get, _PORT)) else _USUAL_PORT
    if not 0 < port < 1 << 16:
        raise UsageError(f"--across-nodes: there is no port {port}")
    return Membership(
        rank,
        nodes,
        head.partition("/")[0],  # RunPod's may end in the length of its prefix
        port,
        socket.gethostname(),
        durations.from_env(TIMEOUT_VARIABLE, USUAL_TIMEOUT, env),
        next(filter(None, map(env.get, _ADDRESSES)), "").split(),
    )


def _first(env: Mapping[str, str], names: Sequence[str], what: str) -> tuple[str, str]:
    for name in names:
        if env.get(name, "").strip():
            return name, env[name].strip()
    raise UsageError(f"--across-nodes must know {what}; set one of {', '.join(names)}")


def _number(env: Mapping[str, str], names: Sequence[str], what: str) -> int:
    name, text = _first(env, names, what)
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise UsageError(f"--across-nodes needs one whole number in {name}, not {text!r}")
    return int(text)
