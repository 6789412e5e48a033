"""The nodes of the agent's Slurm allocation. It runs on the first; `srun` reaches the others."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from typing import Mapping, MutableMapping, NamedTuple, Sequence

from .. import durations
from ..gate.nodes.membership import TIMEOUT_VARIABLE, Membership

_TIME_TO_COME = 120.0
_PATIENCE = 60
# Lightning and many scripts take these for a sign that srun has started a process for each GPU.
_OF_SLURMS_TASKS = re.compile(
    r"SLURM_(NTASKS.*|NPROCS|PROCID|LOCALID|GTIDS|(STEP_)?TASKS_PER_NODE)|PMIX?_.*"
)
# `accelerate launch` reads no variables. The user's own options come later, and so win.
_ACCELERATE = """#!/bin/sh
PATH=$(printf %s ":$PATH" | sed 's,:[^:]*/{own}:,:,g; s,^:,,')
[ "$1" = launch ] || exec accelerate "$@"
shift
case " $* " in *" --use"[_-]*|*" --config"[_-]file*|*" --cpu "*) kind=;; *) kind=--multi_gpu;; esac
exec accelerate launch $kind --num_machines "$PET_NNODES" --machine_rank "$PET_NODE_RANK" \\
  --num_processes $((PET_NNODES * PET_NPROC_PER_NODE)) --same_network \\
  --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" \\
  --deepspeed_multinode_launcher standard "$@"
"""
_COMMANDS = "bin-for-nodes"


class Allocation(NamedTuple):
    names: Sequence[str]
    """The agent's own comes first."""
    head: str
    """Its address."""

    @classmethod
    def find(cls) -> Allocation:
        own = os.environ["SLURMD_NODENAME"]
        names = _ask_slurm("hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
        address = re.search(r"\bNodeAddr=(\S+)", _ask_slurm("node", own))
        return cls(sorted(names, key=lambda name: name != own), address[1] if address else own)

    def way_to(self, rank: int) -> list[str]:
        """Return the start of a command line that runs the rest on a node."""
        if rank == 0:
            return []
        srun = "srun --overlap --nodes=1 --ntasks=1 --export=ALL --mpi=none --quiet"
        return [*shlex.split(srun), f"--nodelist={self.names[rank]}"]

    def members(self, env: Mapping[str, str]) -> list[Membership]:
        from ..gate.nodes.meeting import unused_port

        port, timeout = unused_port(), durations.from_env(TIMEOUT_VARIABLE, _TIME_TO_COME, env)
        return [
            Membership(rank, len(self.names), self.head, port, name, timeout, self.names)
            for rank, name in enumerate(self.names)
        ]


def variables_of(member: Membership, gpus: int) -> dict[str, str]:
    """Return what torchrun and Lightning read. Without LOCAL_RANK, the latter starts its own."""
    for_both = {"NODE_RANK": member.rank, "MASTER_ADDR": member.head, "MASTER_PORT": member.port}
    variables = {
        **for_both,
        **{f"PET_{name}": value for name, value in for_both.items()},
        "PET_NNODES": member.nodes,
        "PET_NPROC_PER_NODE": gpus,
        "NUM_NODES": member.nodes,
    }
    return {name: str(value) for name, value in variables.items()}


def folder_of_commands(parent: str) -> str:
    """Return a folder for the front of PATH, whose `accelerate` knows of the nodes."""
    os.makedirs(folder := os.path.join(parent, _COMMANDS), exist_ok=True)
    with open(path := os.path.join(folder, "accelerate"), "w") as file:
        file.write(_ACCELERATE.format(own=_COMMANDS))
    os.chmod(path, 0o755)
    return folder


def forget_slurms_tasks(env: MutableMapping[str, str]) -> None:
    for name in [*filter(_OF_SLURMS_TASKS.fullmatch, env)]:
        del env[name]


def _ask_slurm(*what: str) -> str:
    command = ["scontrol", "show", *what]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=_PATIENCE, check=True
    ).stdout
