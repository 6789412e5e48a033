"""What happens after a failed gate or a finished job, on a pod where exiting would only restart."""

from __future__ import annotations

import binascii
import contextlib
import json
import os
import sys
import time
from typing import Any, Sequence

from .. import durations, storage
from ..errors import UsageError
from ..own_pod import OwnPod
from ..render import render
from ..report import Report

_HOLD = 120.0
_VOLUMES = ("/workspace", "/runpod-volume")
_RETRY_WAITS = (0, 1, 2, 4, 8, 15, 30)


class PodEnding:
    def __init__(self, pod: OwnPod | None, command: Sequence[str], notify: str | None) -> None:
        self._pod = pod
        self._command = list(command)
        self._notify = notify
        job = binascii.crc32(json.dumps(self._command).encode())
        self._marker = f"finished-{pod.id if pod else ''}-{job:08x}.json"

    @property
    def earlier_exit_code(self) -> int | None:
        """How this command ended on this pod before, if it did."""
        marks = (storage.load(os.path.join(folder, self._marker)) for folder in _folders())
        return next((int(mark["job_exit_code"]) for mark in marks if mark), None)

    def refuse_second_run(self, action: str) -> int:
        _say(f"this job has already finished; delete .podguard/{self._marker} to run it again")
        exit_code = self.earlier_exit_code or 0
        self._end(action, _HOLD)
        return exit_code

    def gate_failed(self, report: Report, action: str | None) -> None:
        text = f"podguard: the gate failed{self._place()}.\n{render(report)}"
        self._record(f"report-{self._pod.id}.json" if self._pod else "", text, report.to_json())
        if action in ("stop", "terminate"):
            self._end(action, 0)
        elif action is None and self._would_restart():
            self._end("stop", _HOLD)

    def job_ended(self, report: Report, exit_code: int, action: str) -> None:
        text = f"podguard: the job exited with {exit_code}{self._place()}."
        self._record(self._marker, text, {**report.to_json(), "job_exit_code": exit_code})
        self._end(action, 0)

    def _would_restart(self) -> bool:
        """Whether exiting would only make the provider start the container again.

        Someone who tries the gate by hand, or a Serverless worker, has no restart to fear.
        """
        by_hand = os.getpid() != 1 and os.isatty(0)
        serverless = "RUNPOD_ENDPOINT_ID" in os.environ
        return bool(self._pod and self._command) and not by_hand and not serverless

    def _place(self) -> str:
        return f" on {self._pod.provider} pod {self._pod.id}" if self._pod else ""

    def _record(self, name: str, text: str, document: dict[str, Any]) -> None:
        """Save the report and post it.

        A pod's log vanishes with it, so the report goes to the volume and the webhook first.
        """
        for folder in _folders() if self._pod else ():
            with contextlib.suppress(OSError):
                os.makedirs(folder, exist_ok=True)
                storage.save(os.path.join(folder, name), document)
                _say(f"the report is in {os.path.join(folder, name)}")
                break
        if self._notify:
            from .. import web

            if not web.notify(self._notify, text, document):
                _say("the --notify URL did not accept the report")

    def _end(self, action: str, hold: float) -> None:
        if self._pod is None:
            _say(f"this is no RunPod or Vast.ai pod, so there is nothing to {action}")
            return
        try:
            hold = durations.from_env("PODGUARD_HOLD", hold)
        except UsageError as error:  # the pod must end all the same
            _say(str(error))
        fate = "stopped; its disk goes on billing" if action == "stop" else "deleted"
        _say(f"{f'in {durations.show(hold)} ' if hold else ''}pod {self._pod.id} will be {fate}")
        time.sleep(hold)
        for wait in _RETRY_WAITS:
            time.sleep(wait)
            if self._pod.ways.stop() if action == "stop" else self._pod.ways.delete():
                return
            _say(f"{self._pod.provider} did not accept the request to {action} the pod")
        _say(f"pod {self._pod.id} is still billing; end it in {self._pod.provider}'s console")


def _folders() -> list[str]:
    volumes = (
        os.environ.get("PODGUARD_VOLUME_PATH", ""),
        *_VOLUMES,
        os.environ.get("TMPDIR", "/tmp"),
    )
    return [os.path.join(volume, ".podguard") for volume in volumes if os.path.isdir(volume)]


def _say(text: str) -> None:
    print(f"podguard: {text}", file=sys.stderr, flush=True)
