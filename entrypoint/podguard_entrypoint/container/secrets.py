"""Keeps secrets out of a report, which goes to the provider's log, the volume and a webhook."""

from __future__ import annotations

import os
import re
from typing import Sequence

from ..gate.report import Report

_NAME = r"(?:token|secret|key|password|passwd|credential|auth)s?(?:[_-][\w-]{0,40})?"
_IN_A_COMMAND = re.compile(
    rf"""(?:{_NAME}=|(?<!\S)-[\w-]*{_NAME}\s+|bearer\s+)["']?([^\s"';&|]+)""", re.I
)
_IN_A_URL = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
_SHORTEST, _ENOUGH_TO_TELL = 6, 16


def hidden_in(report: Report, commands: Sequence[str]) -> Report:
    """Hide what a variable or an option with a secret's name holds, and the passwords of URLs."""
    line = " ".join(commands)
    secrets = {value for name, value in os.environ.items() if re.search(f"{_NAME}$", name, re.I)}
    secrets.update(_IN_A_COMMAND.findall(line))
    secrets.update(_IN_A_URL.findall(" ".join([line, *os.environ.values()])))
    longest_first = sorted((s for s in secrets if len(s) >= _SHORTEST), key=len, reverse=True)

    def hide(text: str) -> str:
        for secret in longest_first:
            text = text.replace(secret, "***")
            if len(secret) > _ENOUGH_TO_TELL:  # a long line of output may end in the middle of it
                text = re.sub(re.escape(secret[:_ENOUGH_TO_TELL]) + r"\S*", "***", text)
        return text

    findings = (
        finding._replace(
            message=hide(finding.message),
            fix=finding.fix and hide(finding.fix),
            found=finding.found and hide(finding.found),
        )
        for finding in report.findings
    )
    return report._replace(findings=tuple(findings))


def name_in(word: str) -> str:
    """Return a word of a command up to its first value or argument, which may be a secret."""
    return re.sub(r"(?s)([=\s]).+", r"\1...", word)
