"""Starts an sshd for each connection, whose sessions have the job's folder and variables."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Mapping

from ...gate.probes.files import read_text
from ...protocol.messages import MAX_WAIT, AgentPhase, SshHost
from ..marks import FILE_LOCKS
from ..sessions import MARK, SILENT_FOR
from ..state import AgentState
from ..tunnels import Tunnel
from . import programs
from .programs import NoServerError, Programs

_FIRST_WAIT = 2
_LONGEST_VARIABLE = 100_000
_SETTINGS = """\
HostKey "{folder}/host-key"
AuthorizedKeysFile "{folder}/authorized"
AuthenticationMethods publickey
StrictModes no
PermitUserRC no
PrintMotd no
LogLevel ERROR
ClientAliveInterval 60
ClientAliveCountMax 5
MaxSessions 100
Subsystem sftp {sftp}
ForceCommand exec {python} -I -S {login}
"""
# sshd clears all variables. This puts the job's back, and does what sshd would have done.
_LOGIN = f"""\
import base64, contextlib, json, os, resource, signal
parts = sorted(name for name in os.environ if name.startswith("PODGUARD_POD_"))
folder, env = json.loads(base64.b64decode("".join(os.environ[name] for name in parts)))
for name, value in os.environ.items():
    if name.startswith("SSH_") or name in ("TERM", "USER", "LOGNAME"):
        env[name] = value
command = env.pop("SSH_ORIGINAL_COMMAND", None)
if command is None:
    env.setdefault("LANG", "C.UTF-8")
for number in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(number, signal.SIG_DFL)
with contextlib.suppress(ValueError):
    resource.setrlimit({FILE_LOCKS}, (int(env["{MARK}"]), resource.getrlimit({FILE_LOCKS})[1]))
os.chdir(folder)
encoded = {{name.encode(): value.encode(errors="surrogateescape") for name, value in env.items()}}
# With this variable, bash would read ~/.bashrc for a command too, which a job does not.
encoded.pop(b"SSH_CLIENT", None)
os.execve(env["SHELL"], [env["SHELL"], *([] if command is None else ["-c", command])], encoded)
"""
# /etc/profile and ~/.bashrc may set another PATH, as in each window of tmux. This comes after them.
_AT_THE_FIRST_PROMPT = '[ -n "${_podguard-}" ] || { _podguard=1; PATH=$PODGUARD_PATH:$PATH; }'


class SshConnection(Tunnel):
    def __init__(self, connection: socket.socket, sshd: subprocess.Popen[bytes]) -> None:
        super().__init__(connection)
        self._sshd = sshd
        threading.Thread(target=sshd.wait, daemon=True).start()

    @property
    def is_running(self) -> bool:
        return self._sshd.returncode is None

    @property
    def is_open(self) -> bool:
        return self.is_running and time.monotonic() - self.last_used < SILENT_FOR


class SshServer:
    def __init__(self, state: AgentState) -> None:
        self._state = state
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1)
        self._ready: Future[Programs] | None = None

    def prepare(self, public_key: str) -> SshHost:
        """Admit a key. The first call makes the server ready, and may have to be repeated."""
        if self._state.phase not in (AgentPhase.READY, AgentPhase.RUNNING, AgentPhase.ENDED):
            # What is written before the job starts counts as setup's, and is no result.
            return SshHost(problem="it is still being set up; meanwhile, `podguard exec` can look")
        with self._lock:
            patience = MAX_WAIT if self._ready else _FIRST_WAIT
            ready = self._ready = self._ready or self._thread.submit(self._make_ready)
            if public_key not in read_text(authorized := _path("authorized")):
                with open(authorized, "a") as file:
                    file.write(f"{public_key}\n")
        if not wait([ready], patience).done:
            return SshHost()
        if error := ready.exception():
            self._ready = None
            return SshHost(problem=str(error))
        key = " ".join(read_text(_path("host-key.pub")).split()[:2])
        return SshHost(key, _user(), self._state.folder_for_sessions)

    def connect(self, env: Mapping[str, str]) -> SshConnection:
        if self._ready is None:
            raise NoServerError("the agent was restarted")
        found, shell = self._ready.result(), env.get("SHELL") or shutil.which("bash") or "/bin/sh"
        path = env.get("PATH", os.defpath)
        with self._lock:
            of_a_session = {
                "HISTFILE": _path("history"),
                **env,
                "SHELL": shell,
                "PATH": os.pathsep.join([path, programs.for_copying()]),
                "PODGUARD_PATH": path,
                "PROMPT_COMMAND": _AT_THE_FIRST_PROMPT,
            }
        text = base64.b64encode(
            json.dumps([self._state.folder_for_sessions, of_a_session]).encode()
        )
        starts = range(0, len(text), _LONGEST_VARIABLE)
        parts = (f"PODGUARD_POD_{n:09}={text[n : n + _LONGEST_VARIABLE].decode()}" for n in starts)
        # Through a pipe, since the job's variables stay off the disk and out of `ps`.
        os.mkfifo(pipe := _path(f"settings-{os.urandom(8).hex()}"), 0o600)
        settings = f"{_settings(found)}SetEnv {' '.join(parts)}\n"
        threading.Thread(target=_pass_through, args=(pipe, settings), daemon=True).start()
        ours, theirs = socket.socketpair()
        with theirs:
            sshd = subprocess.Popen(
                [found.sshd, "-i", "-E", _path("log"), "-f", pipe],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                env=_variables(found),
                start_new_session=True,
            )
        return SshConnection(ours, sshd)

    def _make_ready(self) -> Programs:
        state = self._state
        found = programs.find() or programs.fetch(may_install=state.has_own_container)
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
            if state.has_own_container:
                os.makedirs("/var/empty", exist_ok=True)  # the same, for a build not Debian's
                _provide_accounts()
        self._provide_a_host_key(found)
        with open(_path("login.py"), "w") as file:
            file.write(_LOGIN)
        with open(_path("settings"), "w") as file:
            file.write(_settings(found))
        _run(found, found.sshd, "-t", "-f", _path("settings"))
        return found

    def _provide_a_host_key(self, found: Programs) -> None:
        """The key lasts as long as the pod, on a volume whose rights sshd may not accept."""
        key, kept = _path("host-key"), os.path.join(self._state.folder, "ssh-host-key")
        for end in (".pub", ""):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(key + end)
        is_new = not read_text(kept)
        if is_new:
            _run(found, found.keygen, "-q", "-t", "ed25519", "-N", "", "-f", key)
        source, target = (key, kept) if is_new else (kept, key)
        for end in (".pub", ""):
            with open(os.open(target + end, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(read_text(source + end))


def _settings(found: Programs) -> str:
    text = _SETTINGS.format(
        folder=programs.folder(),
        sftp=found.sftp,
        python=shlex.quote(sys.executable),
        login=shlex.quote(_path("login.py")),
    )
    return text + "".join(f"{line}\n" for line in found.settings)


def _pass_through(pipe: str, text: str) -> None:
    with contextlib.suppress(BrokenPipeError), open(pipe, "w") as file:
        os.unlink(pipe)
        file.write(text)


def _provide_accounts() -> None:
    """As root, sshd needs a user to drop its rights to, and refuses an account that is locked."""
    if "\nsshd:" not in read_text("/etc/passwd"):
        with open("/etc/passwd", "a") as file:
            file.write("sshd:x:65533:65534::/run/sshd:/usr/sbin/nologin\n")
    if (shadow := read_text("/etc/shadow")).startswith("root:!"):
        with open("/etc/shadow", "w") as file:
            file.write(shadow.replace("root:!", "root:*", 1))


def _run(found: Programs, *command: str) -> None:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, env=_variables(found)
    )
    if done.returncode:
        problem = " ".join(done.stderr.decode(errors="replace").split())
        raise NoServerError(f"its {os.path.basename(command[0])} fails: {problem}")


def _variables(found: Programs) -> dict[str, str]:
    return {"PATH": os.environ.get("PATH", os.defpath), **found.variables}


def _user() -> str:
    import pwd

    return pwd.getpwuid(os.geteuid()).pw_name


def _path(name: str) -> str:
    return os.path.join(programs.folder(), name)
