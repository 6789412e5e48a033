"""Why a container does not start, as far as the provider's log shows, and who is to blame."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from podguard_entrypoint import versions
from podguard_entrypoint.gate.report import Finding

from .. import data


@dataclass(frozen=True)
class BootError:
    row: dict[str, Any]
    line: str

    @property
    def id(self) -> str:
        return str(self.row["id"])

    @property
    def needed_cuda(self) -> versions.Version:
        needed = re.search(r"unsatisfied condition: cuda>=([\d.]+)", self.line)
        return versions.parse(needed[1]) if needed else ()

    def judge(self, *, is_public: bool, is_repeated: bool) -> Finding:
        """Return the finding for this error.

        `is_repeated` says that another host has been blamed for the same.
        """
        row = self.row
        row = row.get("if_public", row) if is_public else row
        row = row.get("if_repeated", row) if is_repeated else row
        found = self.line.strip()[:300]
        return Finding("boot", "fail", row["message"], row.get("fix"), row["blame"], found)


def find(log: str) -> BootError | None:
    for row in data.load("boot_errors")["errors"]:
        lines = [line for line in log.splitlines() if re.search(row["pattern"], line, re.I)]
        if len(lines) >= row.get("times", 1):
            return BootError(row, lines[-1])
    return None
