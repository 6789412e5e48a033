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
from ..gate.report import Report, render
from ..own_pod import OwnPod
from . import disk

_HOLD = 120.0
_LOOK_AGAIN = 60.0
_MOST_NAMED = 5
_RETRY_WAITS = (0, 1, 2, 4, 8, 15, 30)


class PodEnding:
    def __init__(
        self, pod: OwnPod | None, command: Sequence[str], notify: str | None, on_exit: str | None
    ) -> None:
        self._pod = pod
        self._command = list(command)
        self._notify = notify
        self._is_by_default = on_exit is None
        self.on_exit = on_exit or ("stop" if self._would_restart() else "exit")
        job = binascii.crc32(json.dumps(self._command).encode())
        self._marker = f"finished-{pod.id if pod else ''}-{job:08x}.json"
        self._disk = disk.ContainerDisk(pod.id) if pod and pod.stop_erases_the_disk else None

    @property
    def earlier_exit_code(self) -> int | None:
        """How this command ended on this pod before, if it did."""
        marks = (storage.load(os.path.join(folder, self._marker)) for folder in _folders())
        return next((int(mark["job_exit_code"]) for mark in marks if mark), None)

    def refuse_second_run(self) -> int:
        _say(f"this job has already finished; delete .podguard/{self._marker} to run it again")
        exit_code = self.earlier_exit_code or 0
        self._end_for_good(_HOLD)
        return exit_code

    def gate_failed(self, report: Report, action: str | None) -> None:
        text = f"podguard: the gate failed{self._place()}.\n{render(report)}"
        self._record(f"report-{self._pod.id}.json" if self._pod else "", text, report.to_json())
        if action in ("stop", "terminate"):
            self._end(action, 0, may_lose_files=True)
        elif action is None and self._would_restart():
            self._end("stop", _HOLD, may_lose_files=False)

    def job_starts(self) -> None:
        if self._is_by_default:
            _say("the job runs once, and then the pod is stopped; for a server, use --on-exit exit")
        if self._disk and self.on_exit == "stop":
            self._disk.note_start()
            if self._is_by_default and not disk.volumes():
                _say(
                    "this pod has no volume at /workspace or PODGUARD_VOLUME_PATH, so it will bill "
                    "on if the job leaves files; --on-exit stop or terminate gives them up"
                )

    def job_ended(self, report: Report, exit_code: int) -> None:
        text = f"podguard: the job exited with {exit_code}{self._place()}."
        self._record(self._marker, text, {**report.to_json(), "job_exit_code": exit_code})
        self._end_for_good(_HOLD if exit_code and self._is_by_default else 0)

    def _end_for_good(self, hold: float) -> None:
        """End the pod of a finished job. Do not exit into a restart that may have forgotten it."""
        while not self._end(self.on_exit, hold, may_lose_files=not self._is_by_default):
            may_forget = self.earlier_exit_code is None or (self._disk and not disk.volumes())
            if not (may_forget and self._would_restart()):
                return

    def _would_restart(self) -> bool:
        """Whether exiting would only make the provider start the container again.

        It would not by hand, in a Serverless worker, or in a job of `podguard run`.
        """
        by_hand = os.getpid() != 1 and _has_a_terminal()
        is_managed = "RUNPOD_ENDPOINT_ID" in os.environ or "PODGUARD_ATTEMPT" in os.environ
        return bool(self._pod and self._command) and not by_hand and not is_managed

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
        self._post(text, document)

    def _post(self, text: str, document: dict[str, Any]) -> None:
        if self._notify:
            from .. import web

            if not web.notify(self._notify, text, document):
                _say("the --notify URL did not accept the report")

    def _end(self, action: str, hold: float, *, may_lose_files: bool) -> bool:
        """Stop or delete the pod. Return whether the provider agreed."""
        if self._pod is None:
            _say(f"this is no RunPod or Vast.ai pod, so there is nothing to {action}")
            return False
        try:
            hold = durations.from_env("PODGUARD_HOLD", hold)
        except UsageError as error:  # the pod must end all the same
            _say(str(error))
        fate = "stopped; its disk goes on billing" if action == "stop" else "deleted"
        _say(f"{f'in {durations.show(hold)} ' if hold else ''}pod {self._pod.id} will be {fate}")
        time.sleep(hold)
        if action == "stop" and (at_risk := self._save_files(self._pod)):
            if may_lose_files:
                _say(at_risk)
            else:
                self._stay_with_the_files(self._pod, at_risk)
        for wait in _RETRY_WAITS:
            time.sleep(wait)
            if self._pod.termination.stop() if action == "stop" else self._pod.termination.delete():
                return True
            _say(f"{self._pod.provider} did not accept the request to {action} the pod")
        _say(f"pod {self._pod.id} is still billing; end it in {self._pod.provider}'s console")
        return False

    def _save_files(self, pod: OwnPod) -> str | None:
        """Copy to the volume what a stop would erase. If that fails, return what to say."""
        files, why = [], "the pod has no volume"
        try:
            files = self._disk.results() if self._disk else []
            if not files:
                return None
            if volumes := disk.volumes():
                folder = os.path.join(volumes[0], ".podguard", f"results-{pod.id}")
                disk.copy(files, folder)
                _say(f"what the job wrote outside the volume is now also in {folder}")
                return None
        except Exception as error:  # a defect of ours must not cost the results either
            why = f"they cannot be copied ({error})"
        rest = f" and {len(files) - _MOST_NAMED} more" if len(files) > _MOST_NAMED else ""
        return f"a stop erases the job's files, and {why}: {', '.join(files[:_MOST_NAMED])}{rest}"

    def _stay_with_the_files(self, pod: OwnPod, at_risk: str) -> None:
        text = (
            f"pod {pod.id} is NOT stopped and goes on billing, since {at_risk}. Fetch them, then "
            f"stop the pod in {pod.provider}'s console; it stops itself once they are gone."
        )
        _say(text)
        self._post(f"podguard: {text}", {})
        pause = 1.0
        while self._save_files(pod):
            time.sleep(pause)
            pause = min(pause * 2, _LOOK_AGAIN)


def _has_a_terminal() -> bool:
    """Under nohup no stream is one, but the session still has it."""
    with contextlib.suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY))
        return True
    return os.isatty(0)


def _folders() -> list[str]:
    places = (*disk.volumes(), *disk.USUAL_VOLUMES, os.environ.get("TMPDIR", "/tmp"))
    return [os.path.join(place, ".podguard") for place in places if os.path.isdir(place)]


def _say(text: str) -> None:
    print(f"podguard: {text}", file=sys.stderr, flush=True)
