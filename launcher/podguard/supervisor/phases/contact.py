"""What to conclude when an agent that has answered before does not."""

from __future__ import annotations

from podguard_entrypoint.protocol.buckets import WAIT_AFTER_DELIVERY

from ...model.outcome import Conclusion, Outcome
from ...pods.pod import OTHER_KEY
from ...providers.errors import ProviderError
from ...providers.provider import Pod, PodState
from ...system import trace
from .. import deliveries, events
from ..context import AttemptContext, HoldError


class Contact:
    """Tracks whether an agent answers, and asks the provider about its pod when it does not.

    Our own network may be the cause, so only the provider's word makes a pod lost.
    """

    def __init__(self, context: AttemptContext) -> None:
        self._context = context
        self._pod = context.pod
        self._heard_at = self._informed_at = 0.0
        """When the agent last answered, and when either it or the provider did, by wall time."""
        self._since: float | None = None
        self._running_since: float | None = None
        self._next_look = 0.0
        self._warned = False
        self._was_running = False

    def note_answer(self) -> None:
        if self._warned:
            self._context.say("reconnected", "The pod answers again.")
        self._heard_at = self._informed_at = self._context.clock.now()
        self._since, self._running_since, self._warned = None, None, False

    def note_no_answer(self, cause: Exception) -> None:
        """Wait a little, and move the attempt on if the pod turns out to be gone or stopped."""
        trace.note_error(cause, "retried")
        context, clock, timeouts = self._context, self._context.clock, self._context.timeouts
        if self._since is None:
            self._was_running = self._was_just_running()
            self._since, self._next_look = clock.awake(), clock.awake() + timeouts.retry
        waited = clock.awake() - self._since
        if waited >= timeouts.provider_poll and not self._warned:
            self._warned = True
            context.say("unreachable", f"The pod does not answer ({cause}).", "warning")
        if clock.awake() >= self._next_look:
            pause = min(timeouts.retry + waited / 2, timeouts.provider_poll)
            self._next_look = clock.awake() + pause
            self._ask_provider(waited)
        clock.sleep(min(0.05 + waited / 10, 2))

    def _ask_provider(self, waited: float) -> None:
        context = self._context
        if (reason := context.limit_reached()) and context.may_delete():
            context.report(events.LimitReached(reason))
            return
        try:
            pod = self._pod.look()
            if pod is None and not self._pod.has_same_key:
                raise ProviderError(OTHER_KEY)
        except ProviderError as error:
            self._running_since = None
            may_move = self._pod.provider.capabilities.is_a_machine and context.plan.other_endpoints
            if may_move and not context.attempt.job_started and waited >= context.timeouts.port:
                context.report(events.HostFailed(f"The machine stopped answering ({error})."))
            elif waited >= context.timeouts.offline:
                message = f"Neither the pod nor its provider answers ({error})."
                raise HoldError(Conclusion.of(Outcome.UNREACHABLE, message)) from None
            return
        now = context.clock.now()
        self._was_running &= now - self._informed_at < context.timeouts.longest_gap
        self._informed_at, silent_for = now, now - self._heard_at
        if pod is None:
            if self._pod.absence_is_certain():
                waits = min(context.request.linger, WAIT_AFTER_DELIVERY)
                deliveries.note_pod_gone(context, may_have_left=silent_for >= waits)
        elif pod.state is PodState.STOPPED:
            context.lease.stop_billing(now)
            if pod.message and self._pod.provider.capabilities.queues:
                context.say("stopped", pod.message, "warning")
            context.follows_a_cancellation(pod)
            may_be_its_own_doing = silent_for >= context.request.linger
            context.report(events.PodFoundStopped(self._was_running and not may_be_its_own_doing))
        elif event := self._while_it_runs(pod):
            context.report(event)

    def _was_just_running(self) -> bool:
        context, attempt = self._context, self._context.attempt
        gap = context.clock.now() - self._heard_at
        closely = min(context.timeouts.longest_gap, context.request.linger)
        return attempt.reason is None and attempt.job_exit_code is None and gap < closely

    def _while_it_runs(self, pod: Pod) -> events.Event | None:
        context, timeouts = self._context, self._context.timeouts
        self._running_since = self._running_since or context.clock.awake()
        waited = context.clock.awake() - self._running_since
        if context.may_delete():
            is_lost = waited >= timeouts.port or pod.state.is_broken
            return events.HostFailed("The pod stopped answering.") if is_lost else None
        if (reason := context.limit_reached()) and waited >= timeouts.provider_poll:
            return events.LimitReached(reason)
        # Any other job may be running well behind a broken proxy, and gets its whole time.
        can_be_spared = context.attempt.reason or context.plan.may_start_over
        if pod.state is PodState.DEAD or (waited >= timeouts.unreachable and can_be_spared):
            return events.PodSilent(self._was_running)
        return None
