"""Waits for the first answer of a new pod's agent, and asks the provider why there is none.

Of two pods, the first to pass a trial of the first gate is used.
"""

from __future__ import annotations

import queue
import threading

from podguard_entrypoint import durations
from podguard_entrypoint.gate.report import Finding

from ... import providers
from ...model.lease import LeaseState
from ...pods import acquisition
from ...pods.channel import AgentError, UnreachableError
from ...providers import boot_errors
from ...providers.errors import ProviderError
from ...providers.provider import Pod, PodState
from ...system import trace
from ...system.safeguards import safeguard
from ...system.trace import passing_over
from .. import blame, events, limits, orders
from ..context import AttemptContext, RunContext
from .hedging import Hedge
from .shutdown import delete_strays

_WAITING = (LeaseState.QUEUED, LeaseState.BOOTING)
_RESTART_LOOP = 4


def wait_for_a_pod(context: RunContext) -> None:
    """Watch the run's new pods until one is ready or fails, or another is rented."""
    clock, began = context.clock, context.clock.awake()
    waiting = [each for each in context.run.open_attempts if each.phase in _WAITING]
    watches = [_BootWatch(context.of(attempt)) for attempt in waiting]
    while True:
        if any(watch.has_come_up() for watch in watches):
            return
        limits.renew(context)
        for watch in watches:
            if event := watch.look(watches):
                watch.context.report(event)
                return
        if any(watch.is_nearly_up for watch in watches):
            clock.sleep(0.05)
        elif len(watches) == 1 and watches[0].hedge():
            return
        else:
            delete_strays(context)
            clock.sleep(min(0.1 + (clock.awake() - began) / 50, 1))


class _BootWatch:
    def __init__(self, context: AttemptContext) -> None:
        self.context = context
        self.channel = context.channel()
        self._pod = context.pod
        self._pause = context.timeouts.retry / 2
        self._next_look = context.clock.awake() + (self._pause * 3 if context.lease.address else 0)
        self._up_since: float | None = None
        self._was_up = False
        self._starts = 0
        self._is_on_trial = False
        self._hedge = Hedge(context)
        self._news = ("", context.clock.awake())
        """What the provider last said of the pod, and since when."""
        self._log = _LogReader(context)
        self._message = ""
        self._begin()

    @property
    def is_nearly_up(self) -> bool:
        return self._is_on_trial or self.channel.agent_is_starting

    def has_come_up(self) -> bool:
        """Return whether the wait is over, having reported how."""
        context, self._is_on_trial = self.context, False
        if self._is_queued:
            return False
        try:
            self.channel.status()
            report = self.channel.call(orders.trial(context)).report if context.rival else None
        except UnreachableError as error:
            trace.note_error(error, "retried")
            return False
        except AgentError as error:
            context.report(events.AgentFailed(error.failure))
            return True
        with passing_over(ProviderError):
            if not self._pod.lease.seen:  # only then can a later 404 be believed
                self._pod.look()
        self._is_on_trial = bool(context.rival and not report)
        if not self._is_on_trial and (not report or blame.accept_first_gate(context, report)):
            context.report(events.AgentAnswered())
        return not self._is_on_trial

    def hedge(self) -> bool:
        """Rent a second pod if this one is late, and return whether one was asked for."""
        now = self.context.clock.awake()
        log, since = self._news
        silent_for = now - since if log.strip() else 0  # a key may lack the right to read logs
        return self._hedge.rent_if_due(now - self._deadline + self._limit, silent_for)

    def look(self, rivals: list[_BootWatch]) -> events.Event | None:
        """Return what ends the wait for this pod, if anything does."""
        context = self.context
        if reason := context.limit_reached():
            return events.LimitReached(reason)
        if self.channel.agent_is_starting:
            return None
        if context.clock.awake() >= self._next_look:
            with passing_over(ProviderError):
                if event := self._ask_provider():
                    return event
            if not self._pod.provider.capabilities.answers_at_once:
                self._pause = min(self._pause * 1.5, context.timeouts.provider_poll)
            now = context.clock.awake()
            self._next_look = now + self._pause
            for rival in rivals:  # of two calls in a row, a rate limit would always refuse one
                rival._next_look = max(rival._next_look, now + self._pause / 2)
        if (log := self._log.take()) is not None and (event := self._in_the_log(log)):
            return event
        if not self._is_overdue():
            return None
        if self._is_queued:
            return events.QueuedTooLong(self._limit)
        limit = durations.show(self._limit)
        return events.HostFailed(
            f"The pod did not start in {limit}, the limit that --boot-timeout sets."
        )

    @property
    def _is_queued(self) -> bool:
        return self._pod.lease.state is LeaseState.QUEUED

    def _begin(self) -> None:
        """Begin to wait in the queue, or for the boot. Setting the clock then changes nothing."""
        context, lease = self.context, self._pod.lease
        context.doing("Waiting in the queue" if self._is_queued else "Starting the container")
        in_the_queue = context.request.wait or context.timeouts.queue
        self._limit = in_the_queue if self._is_queued else context.request.boot_timeout
        since = max([lease.answered, *(charge.since for charge in lease.bill)])
        self._deadline = context.clock.awake() + self._limit - max(0, context.clock.now() - since)

    @safeguard("boot deadline")
    def _is_overdue(self) -> bool:
        return self.context.clock.awake() >= self._deadline

    def _ask_provider(self) -> events.Event | None:
        known_address, pod = self._pod.lease.address, self._pod.look()
        if pod is None:
            return events.PodGone() if self._pod.absence_is_certain() else None
        if self.context.follows_a_cancellation(pod):
            return None
        if pod.state is PodState.IMPOSSIBLE:
            return events.Rejected((Finding("settings", "fail", pod.message),), "config")
        if pod.state is PodState.QUEUED:
            self.context.doing("Waiting in the queue", pod.message)
            return None
        if self._is_queued:
            acquisition.leave_queue(self._pod)
            if pod.region and self._pod.provider.capabilities.spans_nodes:
                _tell_of_the_allocation(self.context, pod)
            self._begin()
        is_new_address = pod.address not in (None, known_address)
        # Not every provider logs restarts, but the state or the port shows them.
        is_up = pod.state is PodState.RUNNING
        if is_up and (is_new_address or not self._was_up):
            self._starts += 1
        self._was_up = is_up
        if is_new_address and self._starts < _RESTART_LOOP:
            return None  # the agent may well answer there
        self._message = pod.message
        if event := self._in_the_state(pod):
            return self._in_the_log(self._log.read()) or event  # the log may name the cause
        self._log.begin()
        return None

    def _in_the_log(self, logged: str) -> events.Event | None:
        context, log = self.context, f"{self._message}\n{logged}"
        if log != self._news[0]:
            self._news = (log, context.clock.awake())
        if last_line := (self._message.strip() or logged.strip()).rpartition("\n")[2]:
            whose = f"pod {context.lease.pod_id}: " if context.rival else ""
            context.doing("Starting the container", whose + last_line[:80])
        if not (error := boot_errors.find(log)):
            return None
        finding = error.judge(
            is_public=context.software.is_public and not context.plan.terms.registry_auth,
            is_repeated=context.failed_before(error.id),
        )
        return events.Rejected((finding,), finding.blame, error.id, error.needed_cuda)

    def _in_the_state(self, pod: Pod) -> events.Event | None:
        now = self.context.clock.awake()
        if pod.state is PodState.STOPPED:
            return events.PodFoundStopped()
        if pod.state.is_broken:
            said = f" ({pod.message.strip()[-200:]})" if pod.message else ""
            return events.HostFailed(
                f"The pod is {pod.state}, and its container never answered{said}."
            )
        if self._starts >= _RESTART_LOOP:
            return events.HostFailed("The container keeps restarting.")
        if pod.state is PodState.RUNNING:
            self._up_since = self._up_since or now
            if now - self._up_since >= self.context.timeouts.port:
                return events.HostFailed("The container runs, but its port never answers.")
        return None


class _LogReader:
    """A log can take ten seconds to come, in which a pod may be ready or a run cancelled."""

    def __init__(self, context: AttemptContext) -> None:
        self._context = context
        self._arrived: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._reading: threading.Thread | None = None

    def read(self) -> str:
        """It has a provider of its own, since none can be shared between threads."""
        context, lease = self._context, self._context.lease
        with passing_over(ProviderError):
            provider = providers.connect(lease.endpoint, context.clock, context.timeouts)
            return provider.logs(str(lease.pod_id))
        return ""

    def begin(self) -> None:
        if not (self._reading and self._reading.is_alive()):
            work = trace.carried(lambda: self._arrived.put(self.read()))
            self._reading = threading.Thread(target=work, daemon=True)
            self._reading.start()

    def take(self) -> str | None:
        return None if self._arrived.empty() else self._arrived.get()


def _tell_of_the_allocation(context: AttemptContext, pod: Pod) -> None:
    plan, limit = context.plan, pod.time_limit
    text = f"The job has {pod.region}{f' for {durations.show(limit)}' if limit else ''}."
    if limit and limit < plan.timeout and not (plan.results.checkpoint_dir or plan.request.is_dev):
        advice = "That ends it before --timeout; with --checkpoint-dir it would go on afterwards."
        context.say("allocated", f"{text} {advice}", "warning")
    else:
        context.say("allocated", text)
