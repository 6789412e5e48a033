"""The commands that reach into a run's pod: `exec`, `cp` and `port`."""

from __future__ import annotations

import errno
import re
import sys
import threading
import time

import click

from podguard_entrypoint.errors import UsageError

from ..model.store import Store
from ..pods.channel import PodGoneError
from ..pods.port_forwarding import Forwarder
from ..service import copy
from ..service import runs as service
from ..system.units import counted, size
from . import terminal
from .display import progress
from .runs import ANY_RUN, TakesRunAndCommand

_IN_A_POD = re.compile(r"(\w[\w.-]*)?:(.*)", re.S)
_LOOK_EVERY = 2


@click.command("exec", cls=TakesRunAndCommand)
@click.option("-i", "--interactive", is_flag=True, help="Pass standard input on.")
@click.option("-t", "--tty", is_flag=True, help="Give the command a terminal.")
@ANY_RUN
@click.argument("command", nargs=-1, metavar="-- COMMAND")
def exec_(run_id: str | None, command: tuple[str, ...], interactive: bool, tty: bool) -> int:
    """Run COMMAND in a run's pod, with the job's folder and variables."""
    if not command:
        raise click.UsageError("name a command to run, such as: podguard exec RUN -- ls")
    remote = service.command_in(service.for_its_pod(Store(), run_id), command)
    return terminal.run_attached(remote, interactive=interactive, terminal=tty)


@click.command()
@click.argument("source", type=click.Path(readable=False))
@click.argument("target", type=click.Path(readable=False))
def cp(source: str, target: str) -> int:
    """Copy a file or folder out of a run's pod, or into it.

    One of SOURCE and TARGET is [RUN]:PATH, where a relative path begins in the job's folder.
    """
    out, into = _IN_A_POD.fullmatch(source), _IN_A_POD.fullmatch(target)
    remote = out or into
    if remote is None or (out and into):
        raise click.UsageError("one of the two must be RUN:PATH; write a local a:b as ./a:b")
    run = service.for_its_pod(Store(), remote[1])
    view = progress.view_for(run, as_json=False)

    def show(done: int, total: int) -> None:
        view.activity(f"Copying: {size(done)} of {size(total)}")

    try:
        if out:
            copied = copy.from_pod(run, remote[2], target, show)
        else:
            copied = copy.to_pod(run, source, remote[2], show)
    finally:
        view.close()
    view.note(f"Copied {counted(copied.files, 'file')} ({size(copied.size)}) to {copied.place}.")
    for name, held in copied.renamed:
        view.note(f"This disk cannot hold the name {name!r}, so that is {held!r}.")
    return 0


@click.command()
@ANY_RUN
@click.argument("ports", metavar="[LOCAL:]PORT", required=False)
def port(run_id: str | None, ports: str | None) -> int:
    """Open a port of a run's pod on this machine's loopback, until Ctrl-C.

    LOCAL is by default the same number; 0 takes any that is free.
    """
    if ports is None:
        run_id, ports = None, run_id or ""
    local, remote = _parse_ports(ports)
    store = Store()
    run = service.for_its_pod(store, run_id)
    channel = service.agent_of(run)

    def tell_of_refusal() -> None:
        print(f"podguard: nothing in the pod answers on port {remote}.", file=sys.stderr)

    try:
        forwarder = Forwarder(channel, local, remote, tell_of_refusal)
    except OSError as error:
        problem = (
            "is in use" if error.errno == errno.EADDRINUSE else f"cannot be had: {error.strerror}"
        )
        raise UsageError(f"port {local} {problem}; take another, as with 0:{remote}") from None
    with forwarder:
        threading.Thread(target=forwarder.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{forwarder.server_address[1]}"
        print(f"{url} leads to port {remote} of run {run.id}.", flush=True)
        pod = run.main_attempts[-1].lease.name
        while store.pod_is_running(pod):
            time.sleep(_LOOK_EVERY)
    raise PodGoneError(f"the pod of run {run.id} is no longer running")


def _parse_ports(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(?:([0-9]{0,5}):)?([0-9]{1,5})", text)
    remote = int(match[2]) if match else 0
    local = remote if not match or match[1] is None else int(match[1] or 0)
    if not (0 < remote < 1 << 16 and local < 1 << 16):
        raise click.UsageError(f"{text!r} is no port; write it like 6006 or 8080:6006")
    return local, remote
