"""The system's `ssh`, with the user's configuration, and what its refusals mean."""

from __future__ import annotations

import os
import re
import shlex

from ...system.text import plain
from ...system.transport import NoAnswerError
from ..errors import BadHostError

# A detached supervisor cannot answer a prompt. It uses a ControlMaster, but never becomes one.
_OPTIONS = (
    *("BatchMode=yes", "ControlMaster=no", "ConnectTimeout=15", "ServerAliveInterval=15"),
    *("ClearAllForwardings=yes", "RemoteCommand=none", "PermitLocalCommand=no"),
)
_LASTING = {
    r"HOST IDENTIFICATION HAS CHANGED|[Hh]ost key for .* has changed": (
        "the host key of {host} has changed; if you know why, `{ssh}` says how to accept it"
    ),
    r"Host key verification failed": "the host key of {host} is unknown; `{ssh}` shows it",
    r"Permission denied \(.*(password|keyboard-interactive)": (
        "{host} wants a password; add your key with `ssh-copy-id {quoted}`, or keep a "
        "ControlMaster open"
    ),
    r"Permission denied \(|Too many authentication failures": "{host} accepts none of your keys",
    r"Could not resolve hostname (?!.*Temporary)|(host|user)name contains invalid": (
        "there is no host {host} ({said})"
    ),
    r"[Bb]ad (configuration option|owner or permissions)": "ssh refuses its configuration: {said}",
}


def command_for(host: str) -> list[str]:
    """It has no terminal, and forwards neither the agent nor X11."""
    return ["ssh", "-T", "-a", "-x", *(f"-o{each}" for each in _OPTIONS), "--", host, "sh"]


def environment() -> dict[str, str]:
    return {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}


def error_for(host: str, printed: str) -> BadHostError | NoAnswerError:
    """Return the error for a connection that has ended before the steward spoke."""
    lines = [plain(line.strip()) for line in printed.splitlines() if line.strip()]
    quoted = shlex.quote(host)
    for pattern, text in _LASTING.items() if host else ():
        if said := next((line for line in lines if re.search(pattern, line)), None):
            said = said.removeprefix("ssh: ")
            return BadHostError(
                text.format(host=host, quoted=quoted, ssh=f"ssh {quoted}", said=said)
            )
    of_ssh = [line.removeprefix("ssh: ") for line in lines if line.startswith("ssh: ")]
    return NoAnswerError([*of_ssh, *lines[::-1], "nothing answers"][0].rstrip("."), sent=False)
