"""The steps of a smoke test and their outcomes, as both processes know them."""

from __future__ import annotations

import time
from typing import Any, Callable, NamedTuple, Sequence

from ...child import Send


class Step(NamedTuple):
    name: str
    gpu: int = 0
    subject: str = ""
    """The name to import, or the way in which the job uses a package."""


class StepOutcome(NamedTuple):
    step: Step
    result: str
    """`ok`, `absent`, `wrong`, `cpu`, `error`, `hang` or `crash`."""
    detail: str = ""
    seconds: float = 0
    cured_by: str | None = None
    driver_works: bool = False
    """Whether, after this failure, a kernel that needs only the driver was seen to run."""
    figures: Sequence[float] = ()
    """What the step has measured."""

    @property
    def failed(self) -> bool:
        return self.result not in ("ok", "absent")


class WrongResultError(Exception):
    """A kernel ran, but did not compute what the CPU does."""


class FellBackError(Exception):
    """A framework has chosen the CPU, where it would let the job go on."""


class AbsentError(Exception):
    """The card or the environment does not have what the step tests."""


def perform(steps: Sequence[Sequence[Any]], run: Callable[[Step], Any], send: Send) -> None:
    """Report on steps in turn, and stop at a failure: a CUDA context stays failed."""
    for step in steps:
        started = time.monotonic()
        result, detail, figures = "ok", "", None
        try:
            figures = run(Step(*step))
        except AbsentError as error:
            result, detail = "absent", str(error)
        except WrongResultError as error:
            result, detail = "wrong", str(error)
        except FellBackError as error:
            result, detail = "cpu", str(error)
        except Exception as error:
            result, detail = "error", f"{type(error).__name__}: {error}"
        seconds = time.monotonic() - started
        send({"result": result, "detail": detail, "seconds": seconds, "figures": figures or ()})
        if StepOutcome(Step(*step), result).failed:
            return
