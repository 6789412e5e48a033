import contextlib
import secrets
import signal
import sys
import tempfile
import time

from podguard.model.attempt import Stage
from podguard.model.run import RunState
from podguard.model.store import Store
from podguard.pods.channel import AgentError, UnreachableError
from podguard.pods.pod import Accounts
from podguard.providers.errors import ProviderError
from podguard.providers.vast.provider import Vast
from podguard.service import launch
from podguard.supervisor import ownership, phases
from podguard.supervisor.context import RunContext
from podguard.supervisor.loop import supervise
from podguard.supervisor.orders import job_of
from podguard.supervisor.phases.rental import create
from podguard.system import locks, trace
from podguard.system.clock import Clock, Timeouts
from podguard_entrypoint.errors import PodguardError
from podguard_entrypoint.protocol import calls
from podguard_entrypoint.protocol.messages import PodSettings
from tests.support.plans import quote_for

from .assumptions import ALL, ONLY_ON_VAST

ARGUMENTS = "--min-vram 0 --max-price 0.6 --budget 1 --boot-timeout 20m -- true"
TRANSIENT = (UnreachableError, AgentError, ProviderError)


class LivePod:
    def __init__(self, context):
        self.context, self.attempt, self.timeouts = context, context.attempt, context.timeouts
        self._pod, self.channel = context.pod, context.channel()
        self.id, self.provider = self._pod.id, self._pod.provider

    def soon(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self.context.is_over_budget():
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
        settings = PodSettings(60, 60, 60, lifetime=self.context.affordable_seconds())
        self.channel.call(calls.Configure(self._job(), settings))
        self.soon(lambda: self.channel.status().first_gate)
        return self.channel.status().first_gate

    def shell(self, script, may_be_cut_off=False):
        job, session = self._job()._replace(command=["sh", "-c", script]), secrets.token_hex(4)
        with contextlib.suppress(*TRANSIENT if may_be_cut_off else ()):
            self.channel.call(calls.ExecStart(session, job, interactive=False, terminal=None))
            self.channel.call(calls.ExecRead(session, 0))

    def _job(self):
        return job_of(self.context.run, self.attempt)

    def _state(self):
        pod = self._pod.look()
        return pod and pod.state


def rent(context, quote):
    for candidate in quote.usable[:5]:
        create(context, candidate, context.constraints()[0])
        while (attempt := context.run.current) and attempt.phase is not Stage.WORKING:
            phases.advance(context)
        if context.run.current:
            return LivePod(context.of(context.run.current))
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
    store, clock, timeouts = Store(), Clock(), Timeouts()
    with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
        quote = quote_for(ARGUMENTS.split(), store)
        stored = launch.commit(quote, store)
    # The run is on the books like any other, so a sweep finds its pod whatever happens here.
    context = RunContext(stored, store, Accounts(clock, timeouts))
    try:
        print(f"Each call is in {stored.log_path}.", flush=True)
        with locks.held(ownership.lock_path(stored.id)), trace.recording(stored.log_path):
            failures = try_all(rent(context, quote))
    finally:
        store.request_cancel(stored.id, signal.SIGTERM, discard=True)
        supervise(stored.id, clock, timeouts)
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
