"""How a run can end, and the one table from that to its exit code."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import StrEnum

from podguard_entrypoint.gate.report import EXIT_CODES, Blame

from ..exit_codes import EXIT_LIMIT, EXIT_NO_POD, EXIT_NOT_GONE, EXIT_PROVIDER


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INCOMPATIBLE = "incompatible"
    INVALID = "invalid"
    SETUP_FAILED = "setup-failed"
    NO_POD = "no-pod"
    LOST = "lost"
    UNCOLLECTED = "uncollected"
    TIMEOUT = "timeout"
    IDLE = "idle"
    OVER_BUDGET = "over-budget"
    REFUSED = "refused"
    OUTAGE = "outage"
    UNREACHABLE = "unreachable"
    POD_NOT_GONE = "pod-not-gone"
    ERROR = "error"


# The other outcomes take their code from the job, the signal, the blame or the error.
_EXIT_CODES = {
    Outcome.SUCCEEDED: 0,
    Outcome.ERROR: 1,
    Outcome.SETUP_FAILED: EXIT_CODES["config"],
    Outcome.NO_POD: EXIT_NO_POD,
    Outcome.LOST: EXIT_NO_POD,
    Outcome.UNCOLLECTED: EXIT_NO_POD,
    Outcome.TIMEOUT: EXIT_LIMIT,
    Outcome.IDLE: EXIT_LIMIT,
    Outcome.OVER_BUDGET: EXIT_LIMIT,
    Outcome.REFUSED: EXIT_PROVIDER,
    Outcome.OUTAGE: EXIT_PROVIDER,
    Outcome.UNREACHABLE: EXIT_PROVIDER,
    Outcome.POD_NOT_GONE: EXIT_NOT_GONE,
}


@dataclass(frozen=True)
class Conclusion:
    outcome: Outcome
    exit_code: int
    message: str

    @classmethod
    def of(cls, outcome: Outcome, message: str, exit_code: int | None = None) -> Conclusion:
        """Return the conclusion for an outcome.

        `exit_code` takes the place of the outcome's usual one.
        """
        return cls(outcome, exit_code or _EXIT_CODES[outcome], message)

    @classmethod
    def blaming(cls, blame: Blame, message: str) -> Conclusion:
        return cls(Outcome.INCOMPATIBLE, EXIT_CODES[blame], message)

    def adding(self, sentence: str) -> Conclusion:
        return replace(self, message=f"{self.message} {sentence}")
