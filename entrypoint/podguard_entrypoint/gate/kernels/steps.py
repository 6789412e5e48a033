"""The steps of a smoke test and their outcomes, as the gate and its workers know them."""

from __future__ import annotations

import time
from typing import Any, Callable, Mapping, NamedTuple

from ...child import Send, orders
from ..facts import NOTHING

UNDER_LOAD = ("large_matmul", "memory", "host_copy")


class Step(NamedTuple):
    name: str
    gpu: int = 0
    subject: str = ""
    """The name to import, the way in which the job uses a package, a dtype, or a folder."""


class Setting(NamedTuple):
    """What a worker is told of the machine."""

    gpus: int = 1
    """Of all nodes."""
    is_shared: bool = True
    first_rank: int = 0
    """That of this node's first GPU."""
    store: tuple[str, int] | None = None
    """The address at which the GPUs of several nodes meet."""


class StepOutcome(NamedTuple):
    step: Step
    result: str
    """`ok`, `absent`, `wrong`, `cpu`, `error`, `hang`, `crash`, `compiling` or `no_room`."""
    detail: str = ""
    seconds: float = 0
    figures: Mapping[str, float] = NOTHING
    """What the step has measured."""
    transport: str = ""
    """How an all-reduce got from one GPU to another."""
    earlier: StepOutcome | None = None
    """The failure of which this was a second try."""
    cured_by: tuple[str, ...] = ()
    """The NAME=VALUE words that the second try had, and the first did not."""
    passed_elsewhere: bool = False
    """Whether it passed on another GPU of the same model."""
    driver_works: bool = False
    """Whether, after this failure, a kernel that needs only the driver was seen to run."""

    @property
    def failed(self) -> bool:
        return self.result not in ("ok", "absent")


class WrongResultError(Exception):
    """A kernel ran, but did not compute what the CPU does."""


class FellBackError(Exception):
    """A framework has chosen the CPU, where it would let the job go on."""


class AbsentError(Exception):
    """The card or the environment does not have what the step tests."""


def perform(run: Callable[[Step], Any], send: Send) -> None:
    """Do each step that the gate asks for, and stop at a failure: a CUDA context stays failed."""
    for step in map(Step._make, orders()):
        started = time.monotonic()
        result, detail, figures = "ok", "", None
        try:
            figures = run(step)
        except AbsentError as error:
            result, detail = "absent", str(error)
        except WrongResultError as error:
            result, detail = "wrong", str(error)
        except FellBackError as error:
            result, detail = "cpu", str(error)
        except Exception as error:
            result, detail = "error", f"{type(error).__name__}: {error}"
        seconds = time.monotonic() - started
        send({"result": result, "detail": detail, "seconds": seconds, "figures": figures or {}})
        if StepOutcome(step, result).failed:
            return
