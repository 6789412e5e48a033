"""What the system's `ssh` needs to reach a run's pod: a key, a pinned host key, and a way in."""

from __future__ import annotations

import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.protocol import calls
from podguard_entrypoint.protocol.messages import SshHost

from ..model.run import Run
from ..model.store import Store
from ..pods.channel import AgentError, PodGoneError
from ..pods.tunnel import RemoteSocket
from ..supervisor import orders
from ..system import home, locks, processes
from .runs import agent_of, refuse_the_account_key

SUFFIX = ".podguard"
USUAL_USER = "root"


def settings() -> dict[str, str]:
    """Return the options of ssh_config with which `RUN.podguard` is a host."""
    folder = str(home.folder("ssh")).replace("%", "%%")
    words = ["env", f"PODGUARD_HOME={home.home()}", *processes.PYTHON_MODULE, "podguard"]
    return {
        "ProxyCommand": f"{shlex.join(words).replace('%', '%%')} ssh --stdio '%r@%n'",
        "User": USUAL_USER,
        "IdentityFile": f'"{folder}/key"',
        "IdentitiesOnly": "yes",
        "UserKnownHostsFile": f'"{folder}/known_hosts"',
        "StrictHostKeyChecking": "yes",
        "UpdateHostKeys": "no",
        "ForwardAgent": "no",
        "ControlPath": "none",  # a name may come to mean another pod
    }


def config() -> str:
    _public_key()  # which ssh reads before it starts the ProxyCommand
    options = (f"  {key} {text}" for key, text in settings().items())
    advice = "# Put this at the top of ~/.ssh/config, since the first value of an option wins."
    return "\n".join([advice, f"Host *{SUFFIX}", *options, "Host *"])


def refuse_a_weaker_config(login: str) -> None:
    """Refuse if the user's configuration has our block, and overrules what makes it safe."""
    done = subprocess.run([_program("ssh"), "-G", "--", login], capture_output=True, text=True)
    found = dict(line.partition(" ")[::2] for line in done.stdout.splitlines())
    if " ssh --stdio " not in found.get("proxycommand", ""):
        return
    safe = {"ForwardAgent": ("no",), "StrictHostKeyChecking": ("true", "ask")}
    for option, values in safe.items():
        if found.get(option.lower()) not in values:
            raise UsageError(
                f"~/.ssh/config sets {option} for this host too; move podguard's block to its top"
            )


def prepare(run: Run, on_wait: Callable[[], None]) -> SshHost:
    """Have a run's pod get its sshd ready. `on_wait` is called once if that takes a while."""
    channel, call, is_told = agent_of(run), calls.SshPrepare(_public_key()), False
    try:
        while not (host := channel.call(call)).key:
            if host.problem:
                raise UsageError(f"the pod of run {run.id} cannot serve SSH: {host.problem}")
            if not is_told:
                on_wait()
            is_told = True
    except AgentError as error:
        raise PodGoneError(f"the pod of run {run.id} cannot serve SSH: {error}") from None
    return host


def command_for(run: Run, host: SshHost, command: Sequence[str], *, terminal: bool) -> list[str]:
    """Return the command line of `ssh`. As with `exec`, each word of a command stays one."""
    refuse_the_account_key(command)
    chosen = settings() | {"User": host.user}
    chosen["ProxyCommand"] += " --without-config"
    options = [f"-o{key}={text}" for key, text in chosen.items()]
    remote = [command[0] if len(command) == 1 else shlex.join(command)] if command else []
    if terminal:
        options.append("-t")
    return [_program("ssh"), *options, "-oLogLevel=ERROR", "--", run.id + SUFFIX, *remote]


def editor_link(run: Run, host: SshHost) -> str:
    from urllib.parse import quote

    user = "" if host.user == USUAL_USER else f"{host.user}@"
    return f"vscode://vscode-remote/ssh-remote+{user}{run.id}{SUFFIX}{quote(host.folder)}"


def connect(store: Store, login: str, on_wait: Callable[[], None]) -> RemoteSocket:
    """Open a connection for `USER@RUN.podguard`, and tell ssh which host key to expect."""
    user, _, name = login.rpartition("@")
    run = store.find(name.removesuffix(SUFFIX), for_its_pod=True)
    host = prepare(run, on_wait)
    if user != host.user:
        raise UsageError(f"the user of this pod is {host.user}; connect to {host.user}@{name}")
    _pin(store, name.lower(), run.main_attempts[-1].lease.name, str(host.key))
    channel = agent_of(run, to_write=True)
    tunnel = RemoteSocket(channel)
    try:
        channel.call(calls.SshOpen(tunnel.name, orders.job_of(run, run.main_attempts[-1])))
    except AgentError as error:
        raise PodGoneError(f"the pod of run {run.id} cannot serve SSH: {error}") from None
    return tunnel


def _pin(store: Store, name: str, pod: str, key: str) -> None:
    """Let a host name stand for the key that its pod showed first, for as long as that exists."""
    path = home.folder("ssh") / "known_hosts"
    with locks.held(path.with_suffix(".lock")):
        rows = (line.partition(" ") for line in _text_of(path).splitlines())
        pods = {lease.name for run in store.unfinished() for lease in run.leases}
        pods |= {run.main_attempts[-1].lease.name for run in store.with_a_kept_pod()}
        known = {host: rest for host, _, rest in rows if rest.rpartition(" ")[2] in pods}
        known[name] = known.setdefault(pod, f"{key} {pod}")
        path.with_suffix(".new").write_text("".join(f"{h} {rest}\n" for h, rest in known.items()))
        path.with_suffix(".new").replace(path)


def _public_key() -> str:
    """Return podguard's own key, which opens nothing without a pod's secret."""
    path = home.folder("ssh") / "key"
    with locks.held(path.with_suffix(".lock")):
        if not (path.exists() and _text_of(path.with_suffix(".pub"))):
            path.unlink(missing_ok=True)
            make = [
                _program("ssh-keygen"),
                "-q",
                "-t",
                "ed25519",
                "-N",
                "",
                "-C",
                "",
                "-f",
                str(path),
            ]
            done = subprocess.run(make, capture_output=True, text=True)
            if done.returncode:
                raise UsageError(f"cannot make a key in {path.parent}: {done.stderr.strip()}")
        return _text_of(path.with_suffix(".pub")).strip()


def _text_of(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def require_a_client() -> None:
    _program("ssh")
    _public_key()


def _program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise UsageError(f"this machine has no {name}; install OpenSSH's client")
    return path
