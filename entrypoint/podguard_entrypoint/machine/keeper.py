"""A pod's first process on a user's machine. It does for the pod what a container runtime would."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import threading
from typing import Sequence

from ..child import python_calling
from ..container.process import act_as_init, become
from ..gate.targets import is_amd
from ..protocol import wire
from ..protocol.machine import PodOrder
from ..protocol.messages import EXIT_NOTHING_LEFT, GUEST
from . import docker
from .pod_folders import SOCKET, PodFolder

_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER


def main(runs: str, order: str) -> None:
    """Be the script that a scheduler starts."""
    keep(PodFolder.make(runs, wire.decode(PodOrder, json.loads(order))).path, "first")


def spawn(pod: PodFolder, locks: Sequence[int] = (), *, is_first: bool) -> None:
    """Start a keeper that outlives this process and its connection."""
    with open(pod.log, "ab") as log:
        process = subprocess.Popen(
            python_calling("machine.keeper", "keep", pod.path, "first" if is_first else "again"),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            pass_fds=locks,
            start_new_session=True,
        )
    pod.note_keeper(process.pid)
    threading.Thread(target=process.wait, daemon=True).start()


def keep(path: str, start: str) -> None:
    """Run the pod's command, and leave no process of it behind."""
    pod, is_first = PodFolder(path), start == "first"
    pod.note_keeper(os.getpid())
    pod.mark.take()
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)

    def start_the_command() -> None:
        if pod.order.image:
            become(docker.command_for(pod, is_first=is_first))
        os.environ.update(_variables(pod, has_gpus=is_first))
        become(pod.order.command)

    exit_code, _ = act_as_init(start_the_command)
    pod.end_processes()
    if exit_code == EXIT_NOTHING_LEFT:
        if pod.order.image:
            docker.remove(pod)
        pod.remove()
        return
    with contextlib.suppress(OSError):
        if pod.order.image:
            docker.stop(pod)
    pod.forget_keeper()


def _variables(pod: PodFolder, *, has_gpus: bool) -> dict[str, str]:
    order, env = pod.order, dict(pod.order.env)
    on_the_volume = os.path.relpath(env.get("PODGUARD_POD_DIR", "/"), order.volume_path)
    env.update(
        PODGUARD_POD_DIR=os.path.join(pod.path, "volume", on_the_volume),
        PODGUARD_POD_SOCKET=os.path.join(pod.door, SOCKET),
        PODGUARD_POD_CODE=pod.code,
        PATH=os.pathsep.join(dict.fromkeys([*os.get_exec_path(), os.path.dirname(sys.executable)])),
    )
    env[GUEST] = pod.path
    gpus = order.gpus if has_gpus else ()
    if gpus is not None:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(each.number for each in gpus)
        if any(is_amd(each.gpu.arch) for each in order.gpus or ()):
            env["HIP_VISIBLE_DEVICES"] = env["CUDA_VISIBLE_DEVICES"]
    return env
