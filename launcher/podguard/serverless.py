"""The gate as a fitness check of a RunPod Serverless worker. `register` is public."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable

from podguard_entrypoint.gate.report import render

from . import check

__all__ = ["register"]


def register(
    *,
    require: Iterable[str] = (),
    smoke: str | None = None,
    strict: bool = False,
    allow: Iterable[str] = (),
) -> None:
    """Keep a worker whose GPU fails the gate from taking jobs.

    The gate runs now, so call this before loading a model: later, the model's memory would look
    like a neighbour's. The SDK acts on the verdict when the worker starts, and not in local tests.
    The arguments are those of `podguard.check`.
    """
    try:
        import runpod
    except ImportError:
        raise ImportError("this needs the RunPod SDK; install podguard[serverless]") from None

    report = check(require=require, smoke=smoke, strict=strict, allow=allow)
    os.environ.update(report.variables)

    def podguard_gate() -> None:
        print(render(report), file=sys.stderr)
        if report.verdict == "fail":
            reasons = " ".join(f.message for f in report.findings if f.status == "fail")
            raise RuntimeError(f"{reasons or 'The gate warned.'} (blame: {report.blame})")

    runpod.serverless.register_fitness_check(podguard_gate)
