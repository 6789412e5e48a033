"""What a pod puts into the bucket besides the job's own files."""

from __future__ import annotations

import os
from datetime import datetime, timezone
from typing import Any

from ..output import Output
from ..protocol import Ending, Status, frames
from . import layout
from .orders import BucketOrder

_ONLY_FOR_A_LIVE_POD = ("first_gate", "second_gate", "last_gate", "transfer")


def write_output(output: Output, size: int, folder: str) -> tuple[str, str]:
    """Write so many bytes of the output as text and as frames, and return the two paths."""
    text, framed = os.path.join(folder, "output.log"), os.path.join(folder, "output.frames")
    with open(framed, "w+b") as copy, open(text, "wb") as plain:
        while block := output.read(copy.tell())[: size - copy.tell()]:
            copy.write(block)
        copy.seek(0)
        plain.writelines(data for _, data in frames(copy))
    return text, framed


def receipt(status: Status) -> dict[str, Any]:
    fields = {k: v for k, v in status._asdict().items() if k not in _ONLY_FOR_A_LIVE_POD}
    return {"format": layout.FORMAT, "status": fields}


def report(order: BucketOrder | None, status: Status) -> dict[str, Any]:
    """Complete the launcher's report as far as a pod can. The launcher replaces it later."""
    draft, conclusions = (order.report, order.conclusions) if order else ({}, {})
    code, seconds = status.exit_code, status.job_age or 0
    conclusion = conclusions.get(status.ending or "", {})
    if status.ending == Ending.FINISHED:
        message = f"The job exited with code {code}." if code else "The job succeeded."
        outcome = "failed" if code else "succeeded"
        conclusion = {"outcome": outcome, "exit_code": code, "message": message}
    cost = seconds * order.price / 3600 + status.uploaded * order.upload_price / 1e9 if order else 0
    return {
        **draft,
        **conclusion,
        "job_exit_code": code,
        "ended": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "cost_usd": round(draft.get("cost_usd", 0) + cost, 6),
    }
