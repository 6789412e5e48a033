"""One schedule's folder in a real bucket, behind a gateway that fails as the schedule says."""

import time

from tests.support.buckets import Folder, Gateway, settings_for

from .launcher import TIMEOUTS

_ENOUGH_FOR_A_FETCH = 4


class Bucket(Gateway):
    def __init__(self, schedule, port):
        super().__init__(port)
        self._schedule, self._folder = schedule, Folder(port)
        self._faults, self._is_down, self._is_mended = iter(schedule.bucket_faults), False, False
        self.fault, self.failures, self.has_pods = self._fault, 0, lambda: False
        self._failing_since, self._to_let_through = None, 0
        self.is_used = schedule.to_a_bucket or schedule.has_an_input
        self.settings = settings_for(self.url)
        self.options = ["--output", f"{self._folder.url}/out"] * schedule.to_a_bucket
        if schedule.has_an_input:
            self._folder.write({"data/in": "input" * 50_000})
            self.options += ["--input", f"data={self._folder.url}/data", "--env", "HAS_INPUT=1"]

    def note_start(self):
        self._is_down = not self._is_mended

    def mend(self):
        """Do what a user would whose run is held."""
        self._is_down, self._is_mended = False, True

    def results(self, run_id):
        return self._folder.results(f"out/{run_id}") if self._schedule.to_a_bucket else {}

    def _fault(self, *_):
        lasting = self._schedule.bucket_down if self._is_down else ""
        fault = lasting or (self.has_pods() and self._passing_fault())
        self.failures += bool(fault)
        return fault

    def _passing_fault(self):
        """Put off the next faults once they have gone on for long, or they would not be passing.

        A bucket that fails for longer than a pod waits for it is what `bucket_down` is for.
        """
        now = time.monotonic()
        if self._failing_since and now - self._failing_since > TIMEOUTS.bucket / 3:
            self._failing_since, self._to_let_through = None, _ENOUGH_FOR_A_FETCH
        if self._to_let_through:
            self._to_let_through -= 1
            return ""
        if fault := next(self._faults, ""):
            self._failing_since = self._failing_since or now
        return fault
