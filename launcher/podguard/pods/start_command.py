"""The start command and variables that put the loader into an unchanged image."""

from __future__ import annotations

import base64
import hashlib
import json
import ssl
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

from podguard_entrypoint import archive
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.own_pod import SelfTermination
from podguard_entrypoint.protocol import wire

from ..system.shell import python_command

LONGEST_WAIT_FOR_LAUNCHER = 600
_LONGEST_VALUE = 250  # Vast.ai's specification hints at 256


class LoaderSettings(NamedTuple):
    folder: str
    """Where the agent keeps its state in the pod."""
    agent: Path
    boot_timeout: float
    has_lasting_volume: bool


@cache
def start_command() -> tuple[str, ...]:
    # Exiting would restart the container and flood its log.
    return python_command("agent/loader.py", without='sleep "$PODGUARD_POD_WAIT"')


def variables(
    loader: LoaderSettings, secret: str, pem: str | None, termination: SelfTermination | None
) -> dict[str, str]:
    """Return the loader's settings, as variables of the pod.

    The provider shows these to anyone with the account's key, so the secret goes as a hash.
    """
    settings = {
        "DIR": loader.folder,
        "HOST": "0.0.0.0",
        "PORT": str(wire.PORT),
        "SECRET": wire.checksum(authorization(secret).encode()),
        "AGENT": wire.checksum(agent_at(loader.agent)),
        "WAIT": f"{min(loader.boot_timeout, LONGEST_WAIT_FOR_LAUNCHER):g}",
        **({"LASTING": "1"} if loader.has_lasting_volume else {}),
        **_spread("TLS", pem or ""),
        **_spread("ENDING", json.dumps(termination) if termination else ""),
    }
    return {f"PODGUARD_POD_{name}": value for name, value in settings.items()}


def authorization(secret: str) -> str:
    return f"Bearer {secret}"


def agent_at(path: Path) -> bytes:
    """Return the agent's zip file from this path, where it is built on first use.

    So all pods of a run get the same agent, even if podguard is upgraded meanwhile.
    """
    if not path.exists():
        path.with_suffix(".new").write_bytes(archive.build())
        path.with_suffix(".new").replace(path)
    return path.read_bytes()


def new_certificate() -> tuple[str, str]:
    """Return a key with its self-signed certificate, and the certificate's fingerprint."""
    try:  # in two steps, since only so do all versions name the curve
        key = _openssl("ecparam -name prime256v1 -genkey -noout")
        pem = key + _openssl("req -x509 -new -subj /CN=podguard -key /dev/stdin", key)
    except (OSError, subprocess.CalledProcessError):
        raise UsageError(
            "this provider needs the openssl command, to secure the pod's port"
        ) from None
    certificate = ssl.PEM_cert_to_DER_cert(pem[pem.index(ssl.PEM_HEADER) :])
    return pem, hashlib.sha256(certificate).hexdigest()


def _openssl(arguments: str, given: str = "") -> str:
    command = ["openssl", *arguments.split()]
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout


def _spread(name: str, text: str) -> dict[str, str]:
    """Encode text as short numbered values. Vast.ai may drop white space, and a trailing `=`."""
    data = text.encode()
    encoded = base64.b64encode(data + b"\n" * (-len(data) % 3)).decode()  # which needs no padding
    starts = enumerate(range(0, len(encoded), _LONGEST_VALUE))
    return {f"{name}{n}": encoded[start : start + _LONGEST_VALUE] for n, start in starts}
