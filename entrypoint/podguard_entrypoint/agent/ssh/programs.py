"""Finds OpenSSH's programs, and fetches them for an image that has none.

Debian's packages are unpacked into podguard's own folder and not installed. So no library changes
under the job, nothing starts to listen, the job's own apt finds no lock, and root is not needed.
"""

from __future__ import annotations

import glob
import os
import shlex
import shutil
import subprocess
from typing import NamedTuple

from ..guest import own_folder

_LONGEST_FETCH = 600
_FETCH = """\
#!/bin/sh -e
cd "$(dirname "$0")"
exec 9>lock && flock 9
[ ! -e "$1.fetched" ] || exit 0
mkdir -p lists/partial cache/archives/partial
apt() {
  apt-get -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD/cache" \\
    -o Debug::NoLocking=1 -o APT::Sandbox::User=root "$@"
}
apt update || true  # one of the image's repositories may be gone
apt install --download-only --no-install-recommends --reinstall "$1"
for package in cache/archives/*.deb; do dpkg-deb --extract "$package" root && rm "$package"; done
touch "$1.fetched"
"""
_ON_FIRST_USE = """\
#!/bin/sh -e
{fetch} {package} >&2 </dev/null
LD_LIBRARY_PATH={libraries} exec {program} "$@"
"""
_FOR_COPYING = {"rsync": "rsync", "scp": "openssh-client"}
_WHAT_ELSE = "add openssh-server to the image, or use `podguard exec -it RUN -- bash`"


class NoServerError(Exception):
    """The pod cannot serve SSH. The text is for the user."""


class Programs(NamedTuple):
    sshd: str
    keygen: str
    sftp: str
    settings: list[str]
    """The lines that sshd's configuration needs in order to find its other parts."""
    variables: dict[str, str]


def folder() -> str:
    os.makedirs(path := os.path.join(own_folder(), "ssh"), mode=0o700, exist_ok=True)
    return path


def find() -> Programs | None:
    """Return the image's own programs, or else those that have been fetched."""
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin"])
    sshd, variables, parts = shutil.which("sshd", path=path), {}, {}
    if not sshd and os.path.exists(os.path.join(folder(), "openssh-server.fetched")):
        sshd, variables = _unpacked("usr/sbin/sshd"), {"LD_LIBRARY_PATH": _libraries()}
        parts = {"SshdSessionPath": "sshd-session", "SshdAuthPath": "sshd-auth"}  # from 9.8 on
    if not sshd:
        return None
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(sshd)))

    def helper(name: str) -> str | None:
        patterns = (f"{glob.escape(prefix)}/{each}/{name}" for each in ("lib*/*ssh", "libexec"))
        return next((found for pattern in patterns for found in glob.glob(pattern)), None)

    keygen = shutil.which("ssh-keygen", path=f"{prefix}/bin{os.pathsep}{path}") or "ssh-keygen"
    settings = [f'{option} "{helper(name)}"' for option, name in parts.items() if helper(name)]
    return Programs(sshd, keygen, helper("sftp-server") or "sftp-server", settings, variables)


def fetch(*, may_install: bool) -> Programs:
    """Raises NoServerError."""
    manager = next(filter(shutil.which, ("dnf", "microdnf", "yum", "zypper")), None)
    if shutil.which("apt-get"):
        command = [_script("fetch", _FETCH), "openssh-server"]
    elif manager and may_install:
        command = [manager, "install", "-y", "openssh-server", "rsync"]
    else:
        raise NoServerError(f"it has no sshd, and no package manager to get one; {_WHAT_ELSE}")
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_LONGEST_FETCH
        )
        problem = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    except subprocess.TimeoutExpired:
        problem = "its package repository does not answer"
    if not (programs := find()):
        raise NoServerError(f"it has no sshd, and none can be fetched ({problem}); {_WHAT_ELSE}")
    return programs


def for_copying() -> str:
    """Return a folder for the end of PATH, whose `rsync` and `scp` fetch the real ones."""
    for name, package in _FOR_COPYING.items() if shutil.which("apt-get") else ():
        paths = {"fetch": _script("fetch", _FETCH), "program": _unpacked(f"usr/bin/{name}")}
        words = {
            key: shlex.quote(text) for key, text in {**paths, "libraries": _libraries()}.items()
        }
        _script(f"bin/{name}", _ON_FIRST_USE.format(package=package, **words))
    return os.path.join(folder(), "bin")


def _unpacked(name: str) -> str:
    return os.path.join(folder(), "root", name)


def _libraries() -> str:
    system = f"{os.uname().machine}-linux-gnu"
    return os.pathsep.join(_unpacked(f"{top}/{system}") for top in ("usr/lib", "lib"))


def _script(name: str, text: str) -> str:
    if not os.path.exists(path := os.path.join(folder(), name)):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
            file.write(text)
    return path
