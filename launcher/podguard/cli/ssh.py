"""`podguard ssh`."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
from functools import partial

import click

from ..model.store import Store
from ..pods.channel import AgentError, PodGoneError
from ..service import runs
from ..service import ssh as service
from .runs import ANY_RUN, TakesRunAndCommand

_PIPE_SIZE = 1 << 20


@click.command(cls=TakesRunAndCommand)
@click.option("-t", "--tty", is_flag=True, help="Give the command a terminal.")
@click.option("--config", is_flag=True, help="Print the block for ~/.ssh/config.")
@click.option("--stdio", metavar="USER@HOST", hidden=True)
@click.option("--without-config", is_flag=True, hidden=True)
@ANY_RUN
@click.argument("command", nargs=-1, metavar="[-- COMMAND]")
def ssh(
    run_id: str | None,
    command: tuple[str, ...],
    tty: bool,
    config: bool,
    stdio: str | None,
    without_config: bool,
) -> int:
    """Open a shell in a run's pod, or run COMMAND there, with the job's folder and variables.

    With the block that --config prints, ssh, scp, rsync and VS Code reach the host RUN.podguard.
    """
    if config:
        print(service.config())
    elif stdio:
        if not without_config:
            service.refuse_a_weaker_config(stdio)
        _be_the_proxy(stdio)
    else:
        run = runs.for_its_pod(Store(), run_id)
        words = service.command_for(run, service.prepare(run, tell_of_fetch), command, terminal=tty)
        os.execv(words[0], words)
    return 0


def tell_of_fetch() -> None:
    print("podguard: the image has no sshd, so the pod fetches one ...", file=sys.stderr)


def _be_the_proxy(login: str) -> None:
    tunnel = service.connect(Store(), login, tell_of_fetch)
    with contextlib.suppress(OSError, AttributeError):  # fewer and larger pieces, on Linux
        fcntl.fcntl(0, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
    signal.signal(signal.SIGHUP, lambda *_: sys.exit())  # as ssh says that it is done
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # which is for ssh
    tunnel.send_in_the_background(partial(os.read, 0))
    try:
        for data in tunnel.received():
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    except AgentError:
        raise PodGoneError("the pod has been restarted, or has given this connection up") from None
    except (SystemExit, BrokenPipeError):
        pass
    os.dup2(quiet := os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(quiet, 2)  # whoever reads ssh's errors need not wait for us
    tunnel.close()
