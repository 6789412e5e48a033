"""Boots that take minutes, on a clock that skips the wait."""

import math
import time

from podguard.system.clock import Clock


class QuickClock(Clock):
    """It skips a sleep while all pods pull their image, or wait to be found. All else is real.

    Each new pod takes the next of the `boots`, in seconds. The simulator must start none itself.
    """

    def __init__(self, simulator, boots):
        assert simulator.world.scenario.boot_seconds == math.inf
        self._world, self._boots = simulator.world, iter(boots)
        self.skipped, self.created, self._due = 0, {}, {}

    def now(self):
        return time.time() + self.skipped

    def awake(self):
        return time.monotonic() + self.skipped

    def sleep(self, seconds):
        with self._world.lock:
            pods = self._world.living
            for pod in (each for each in pods if each.id not in self._due):
                self.created[pod.id] = pod.created + self.skipped
                self._due[pod.id] = self.created[pod.id] + next(self._boots)
            for pod in (each for each in pods if self._due[each.id] <= self.now()):
                pod.start_at = min(pod.start_at, time.time())
            all_wait = pods and all(map(_waits, pods))
        if all_wait:
            self.skipped += seconds
        else:
            time.sleep(seconds)


def _waits(pod):
    is_listening = pod.up_since and time.time() - pod.up_since > 0.5
    has_an_agent = any(pod.workspace.glob(".podguard/*/attempt-*/agent.pyz"))
    return pod.start_at == math.inf or (is_listening and not has_an_agent)
