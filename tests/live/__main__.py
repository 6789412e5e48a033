import contextlib
import logging
import secrets
import signal
import sys
import tempfile
import time

from podguard.agent_client.channel import AgentError, UnreachableError
from podguard.agent_client.orders import job_of
from podguard.leases.pod import Connections
from podguard.plumbing import locks
from podguard.plumbing.clock import Clock, Timeouts
from podguard.providers.errors import ProviderError
from podguard.providers.vast.provider import Vast
from podguard.records.attempt import Stage
from podguard.records.run import RunState
from podguard.records.store import Store
from podguard.runs import ownership, supervisor
from podguard.runs.context import Context
from podguard.runs.phases import STEPS
from podguard.runs.phases.creating import create
from podguard.service import launching
from podguard_entrypoint.agent.protocol import PodSettings
from podguard_entrypoint.errors import PodguardError
from tests.support.plans import plan_for

from .assumptions import ALL, ONLY_ON_VAST

ARGUMENTS = "--min-vram 0 --max-price 0.6 --budget 1 --boot-timeout 20m -- true"
TRANSIENT = (UnreachableError, AgentError, ProviderError)


class LivePod:
    def __init__(self, context):
        self.context, self.attempt, self.timeouts = context, context.run.current, context.timeouts
        self._pod, self.channel = context.pod(self.attempt), context.channel(self.attempt)
        self.id, self.provider = self._pod.id, self._pod.provider

    def soon(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self.context.is_over_budget(self.attempt):
            with contextlib.suppress(*TRANSIENT):
                if condition():
                    return True
            with contextlib.suppress(*TRANSIENT):
                self._state()  # the address can change
            time.sleep(1)
        return False

    def soon_after_its_end(self, condition, seconds=900):
        """Nothing bills any more, so the budget sets no limit."""
        return any(condition() for _ in self._pod.tries(seconds))

    def reaches(self, state, *seconds, meanwhile=None):
        def is_reached():
            if meanwhile:
                with contextlib.suppress(*TRANSIENT):
                    meanwhile()
            return self._state() is state

        return self.soon(is_reached, *seconds)

    def boots(self):
        return self.channel.status().boots

    def first_gate(self):
        plan = PodSettings(60, 60, 60, lifetime=self.context.affordable_seconds(self.attempt))
        order = {"job": self._job()._asdict(), "plan": plan._asdict()}
        self.channel.call("configure", **order, downloads=None, fingerprints={})
        self.soon(lambda: self.channel.status().first_gate)
        return self.channel.status().first_gate

    def shell(self, script, may_be_cut_off=False):
        job, session = self._job()._replace(command=["sh", "-c", script]), secrets.token_hex(4)
        with contextlib.suppress(*TRANSIENT if may_be_cut_off else ()):
            self.channel.call(
                "exec_start", session=session, job=job._asdict(), interactive=False, terminal=None
            )
            self.channel.call("exec_read", session=session, offset=0)

    def _job(self):
        return job_of(self.context.run, self.attempt)

    def _state(self):
        pod = self._pod.look()
        return pod and pod.state


def rent(context, plan):
    for candidate in plan.usable[:5]:
        create(context, candidate, plan.spec.terms)
        while (attempt := context.run.current) and attempt.phase is not Stage.WORKING:
            STEPS[attempt.phase](context, attempt)
        if context.run.current:
            return LivePod(context)
        if context.run.rented:
            break
    raise PodguardError("no pod came up")


def try_all(pod):
    failures = 0
    is_vast = isinstance(pod.provider, Vast)
    for assumption in (each for each in ALL if is_vast or each not in ONLY_ON_VAST):
        try:
            verdict = "holds" if assumption(pod) else "FAILS"
        except (*TRANSIENT, AttributeError, TypeError) as error:
            verdict = f"FAILS ({error})"
        failures += verdict != "holds"
        print(f"{verdict}: {assumption.__name__.replace('_', ' ')}", flush=True)
    return failures


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("podguard").setLevel(logging.INFO)
    store, clock, timeouts = Store(), Clock(), Timeouts()
    with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
        plan = plan_for(ARGUMENTS.split(), store)
        stored = launching.commit(plan, store)
    # The run is on the books like any other, so a sweep finds its pod whatever happens here.
    context = Context(stored, store, Connections(clock, timeouts))
    try:
        with locks.held(ownership.lock_path(stored.id)):
            failures = try_all(rent(context, plan))
    finally:
        store.request_cancel(stored.id, signal.SIGTERM, discard=True)
        supervisor.supervise(stored.id, clock, timeouts)
        ended = store.find(stored.id)
        print(
            f"Spent ${ended.cost(time.time()):.3f}.",
            "No pod is left." if ended.state is RunState.ENDED else ended.conclusion.message,
        )
    return 1 if failures or ended.state is not RunState.ENDED else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except PodguardError as problem:
        sys.exit(f"podguard: {problem}")
