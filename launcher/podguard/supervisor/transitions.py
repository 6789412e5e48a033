"""The rule for each event: what becomes of the attempt, and which state its pod goes to.

Nothing else changes an attempt, and nothing here does I/O. `permissions` says what may be done
with a pod, and `decisions` what follows once an attempt has ended.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from podguard_entrypoint import durations
from podguard_entrypoint.gate.report import Blame, Finding
from podguard_entrypoint.protocol.messages import Ending, Failure

from .. import providers
from ..model.attempt import (
    Attempt,
    Exited,
    Interrupted,
    Killed,
    NotStarted,
    Reason,
    ResultState,
    Running,
    Stage,
    Unfinished,
    Unknown,
)
from ..model.lease import LeaseState
from ..model.notice import Notice
from ..model.plan import Plan
from ..model.store import Cancellation
from ..providers import errors
from ..system.safeguards import safeguard
from . import events, permissions
from .decisions import finish_message, limit_message
from .permissions import Reach

_DISK_FULL = "The pod's disk is full; raise --disk."
_POD_FAILURES = (Reason.LOST, Reason.OUTBID, Reason.INTERRUPTED, Reason.REJECTED)
_LIMITS = {
    Ending.CANCELLED: Reason.CANCELLED,
    Ending.BUDGET: Reason.BUDGET,
    Ending.TIMEOUT: Reason.TIMEOUT,
    Ending.IDLE: Reason.IDLE,
}
ENDING_FOR = {reason: ending for ending, reason in _LIMITS.items()}


class Transition(NamedTuple):
    attempt: Attempt
    lease_state: LeaseState | None = None
    """None to leave it."""
    notice: Notice | None = None


def transition(
    attempt: Attempt,
    event: events.Event,
    plan: Plan,
    cancellation: Cancellation | None = None,
    rival: int | None = None,
) -> Transition:
    """`rival` is the number of an attempt whose pod races this one's."""
    rules = _Rules(attempt, plan, cancellation, rival)
    if isinstance(event, events.RentalEvent):
        return rules.while_renting(event)
    if isinstance(event, events.FaultEvent):
        return rules.after_a_fault(event)
    if isinstance(event, events.JobEvent):
        return rules.for_the_job(event)
    if isinstance(event, events.ResultEvent):
        return rules.for_the_results(event)
    return rules.for_the_pod(event)


def _nodes_of(findings: Iterable[Finding]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.node for each in findings if each.node))


@dataclass(frozen=True)
class _Rules:
    attempt: Attempt
    plan: Plan
    cancellation: Cancellation | None
    rival: int | None

    def while_renting(self, event: events.RentalEvent) -> Transition:
        match event:
            case events.CreateRefused(error):
                return self._refused(error)
            case events.CreateUnanswered(problem):
                error_text = self.attempt.lease.create_error
                message = f"{error_text or 'A request for a pod was cut off.'} No pod came of it."
                reason = Reason.UNANSWERED if problem or error_text else Reason.CUT_OFF
                return self._end(reason, problem or message)
            case events.Overpriced():
                return self._end(Reason.OVERPRICED, "The pod costs more than --max-price allows.")
            case events.QueuedTooLong(seconds):
                message = f"No machine came free in {durations.show(seconds)}; --wait allows more."
                return self._end(Reason.QUEUED_TOO_LONG, message)
            case events.NotNeeded():
                message = f"Pod {self.attempt.lease.pod_id} is not needed."
                return self._end(Reason.NOT_NEEDED, message)._replace(notice=None)
            case events.AgentAnswered():
                return self._out_of_sight(seen_running=False)._begin(Stage.WORKING)

    def after_a_fault(self, event: events.FaultEvent) -> Transition:
        match event:
            case events.HostFailed(message):
                return self._end(Reason.REJECTED, message, blame="host")
            case events.HostIsPoor(message, error_id):
                rules = self._with(error_id=error_id)
                return rules._end(
                    Reason.POOR_HOST, f"{message} The host is replaced.", blame="host"
                )
            case events.Rejected(failures, blame, error_id, needed_cuda):
                return self._with(error_id=error_id, needed_cuda=needed_cuda)._rejected(
                    failures, blame
                )
            case events.AgentFailed(failure):
                return self._agent_failed(failure)
            case events.UploadFailed(message):
                return self._end(Reason.SETUP_FAILED, message, blame="config")
            case events.SupervisorFailed(message):
                return self._with(starts_left=0)._end(Reason.DEFECT, message)
            case events.LimitReached(reason, is_unkillable):
                message = limit_message(reason, self.plan)
                if is_unkillable:
                    return self._end(
                        reason, f"{message} It cannot be killed.", then=Stage.COLLECTING
                    )
                return self._end(reason, message)
            case events.PodGone():
                is_new = self.attempt.phase in (LeaseState.QUEUED, LeaseState.BOOTING)
                message = (
                    "The pod vanished while it was starting." if is_new else "The pod is gone."
                )
                return self._end(Reason.LOST, message, reach=Reach.GONE)
            case events.PodFoundStopped(seen_running):
                return self._found_stopped(seen_running=seen_running)
            case events.PodSilent(seen_running):
                return self._out_of_sight(seen_running=seen_running)._move(LeaseState.STOPPING)

    def for_the_job(self, event: events.JobEvent) -> Transition:  # noqa: C901
        attempt, job = self.attempt, self.attempt.job
        match event:
            case events.GateReported(report, is_first):
                return self._note(
                    gate=report, first_gate=report if is_first else attempt.first_gate
                )
            case events.TorchSwapped(torch):
                return self._note(swapped_torch=torch)
            case events.PackagesInstalled(versions):
                return self._note(installed=versions)
            case events.JobStarted(started):
                return self._note(job=Running(started), results=ResultState.PENDING)
            case events.JobNotStarted() if isinstance(job, Unfinished):
                return self._note(job=NotStarted(), results=ResultState.NONE)
            case events.JobExited(code):
                return self._exited(code)._note()
            case events.JobForgotten():
                message = "The pod has lost its record of the job, which is not run again."
                return self._with(starts_left=0)._end(Reason.LOST, message)
            case events.UsageSampled(usage):
                # Once it works again, a later hang is news.
                is_working = usage.gpu_percent and not (usage.gpu_idle_for or usage.spinning_for)
                alerts = (
                    kind for kind in attempt.alerts if not (is_working and kind == "job-idle")
                )
                return self._note(usage=usage, alerts=tuple(alerts))
            case events.Alerted(kind):
                return self._note(alerts=(*attempt.alerts, kind))
            case events.LimitsChanged():
                return self._note(
                    alerts=tuple(k for k in attempt.alerts if not k.endswith("-near"))
                )
            case events.BucketChanged(is_failing):
                return self._note(bucket_was_failing=is_failing)
            case events.ClockSet(jump) if not isinstance(job, NotStarted):
                return self._note(job=replace(job, started=job.started + jump))
            case events.WorkEnded():
                return self._work_ended(event)
        return self._note()

    def for_the_results(self, event: events.ResultEvent) -> Transition:
        attempt = self.attempt
        match event:
            case events.ResultsCollected(place):
                rules = self._with(results=place, collected_to=place)
                has_failed = attempt.reason is Reason.FINISHED and attempt.job_exit_code
                if has_failed and self.plan.request.keep_on_failure and attempt.open_since is None:
                    return rules._begin(Stage.OPEN_TO_EXEC)
                return rules._release()
            case events.ResultsLeft():
                return self._with(starts_left=0)._release()
            case events.ResultsAboveLimit():
                return self._note(takes_any_size=True)
            case events.ResultsDiscarded() if attempt.lease.state is LeaseState.READY:
                return self._release()
            case events.ResultsDiscarded():
                return self._end(Reason.CANCELLED, "The pod's disk was given up.")
            case events.OpenedToExec(since):
                return self._opened_to_exec(since)._note()
            case events.ClosedToExec():
                return self._begin(Stage.COLLECTING)
            case events.NothingWritten():
                was_collected = attempt.results is ResultState.REOPENED
                results = attempt.collected_to if was_collected else ResultState.NONE
                return self._with(results=results)._release()

    def for_the_pod(self, event: events.PodEvent) -> Transition:
        attempt = self.attempt
        match event:
            case events.PodStopped(may_start_again):
                starts_left = attempt.starts_left if may_start_again else 0
                return self._with(starts_left=starts_left)._move(LeaseState.STOPPED)
            case events.StopRefused():
                is_discarded = self.cancellation and self.cancellation.discard
                why = "were given up" if is_discarded else "are on the network volume"
                return self._end(Reason.LOST, f"The results {why}.", reach=Reach.UNSTOPPABLE)
            case events.StartTried(was_cut_off):
                rules = self._out_of_sight(seen_running=True) if was_cut_off else self
                return rules._with(starts_left=attempt.starts_left - 1)._move(LeaseState.STARTING)
            case events.StartFailed(is_up):  # if it is, the fault may well be on our side
                rules = self._out_of_sight(seen_running=False) if is_up else self
                return rules._move(LeaseState.STOPPING)
            case events.Unstartable(code):
                return self._unstartable(code)
            case events.Attached():
                return self._note(starts_left=1)
            case events.PodTaken(answer) if answer.is_taken:
                torch = attempt.swapped_torch if answer.has_setup else None
                return self._with(swapped_torch=torch)._begin(Stage.WORKING)
            case events.PodTaken():
                return self._end(Reason.LOST, "The kept pod can no longer be had.")
            case events.PodEntered(now):
                return self._opened_to_exec(now)._note(starts_left=1, stage=Stage.COLLECTING)

    def _refused(self, error: errors.ProviderError) -> Transition:
        message = f"{error}."
        match error:
            case errors.NoCapacityError():
                return self._end(Reason.NO_CAPACITY, message)
            case errors.DeclinedError():
                rules = self._with(error_id="key" if error.may_be_the_key else "request")
                return rules._end(Reason.DECLINED, message)
            case errors.BadImageError():
                return self._end(Reason.REJECTED, message, blame="image")
            case errors.BadRequestError():
                return self._end(Reason.REJECTED, message, blame="config")
            case errors.OutageError():
                return self._end(Reason.UNANSWERED, message)
        return self._end(Reason.REFUSED, message)

    def _rejected(self, failures: tuple[Finding, ...], blame: Blame | None) -> Transition:
        message = next(f.message for f in failures if blame in (None, f.blame or "config"))
        reason = Reason.REJECTED if blame else Reason.DEFECT
        rules = self._with(blamed_nodes=_nodes_of(failures))
        return rules._end(reason, message, blame=blame, findings=failures)

    def _agent_failed(self, failure: Failure, then: Stage | None = None) -> Transition:
        """An error in the agent is the host's only if its disk failed. Otherwise it is ours."""
        error, errno = failure
        if errno in ("ENOSPC", "EDQUOT"):
            return self._end(Reason.REJECTED, _DISK_FULL, blame="config", then=then)
        if errno in ("EIO", "EROFS", "ESTALE", "ENOTCONN"):
            message = f"The pod's disk failed: {error}."
            return self._end(Reason.REJECTED, message, blame="host", then=then)
        if errno:  # such as a file where --checkpoint-dir needs a folder
            message = f"The job cannot be prepared: {error}."
            return self._end(Reason.SETUP_FAILED, message, blame="config", then=then)
        return self._end(Reason.DEFECT, f"podguard's agent failed: {error}.", then=then)

    def _found_stopped(self, *, seen_running: bool) -> Transition:
        """One that holds results may hold a finished job, so it is started again to find out."""
        if not self._may_delete():
            return self._out_of_sight(seen_running=seen_running)._move(LeaseState.STOPPED)
        is_new = self.attempt.phase is LeaseState.BOOTING
        if self.attempt.lease.offer.bid:
            when = " while it was starting" if is_new else ""
            return self._end(Reason.OUTBID, f"The pod was outbid{when}.")
        if is_new:
            message = "The pod is stopped, and its container never answered."
            return self._end(Reason.REJECTED, message, blame="host")
        return self._end(Reason.LOST, "The pod was stopped.")

    def _unstartable(self, logged_exit_code: int | None) -> Transition:
        if logged_exit_code is not None:
            text = "The pod's log shows that the job finished before the stop."
            noted = self._exited(logged_exit_code)._note(starts_left=1)
            return noted._replace(notice=Notice("finished-unseen", text))
        if self.attempt.lease.offer.bid:
            return self._end(Reason.OUTBID, "The pod was outbid.", reach=Reach.UNSTARTABLE)
        message = "The pod cannot be reached or started again."
        return self._end(Reason.LOST, message, reach=Reach.UNSTARTABLE)

    def _work_ended(self, event: events.WorkEnded) -> Transition:
        """The ending goes on record before anything is collected, so that it is never run again."""
        status, rules, job = event.status, self, self.attempt.job
        if status.ending != Ending.FINISHED and isinstance(job, Unfinished):
            rules = rules._with(job=Killed(job.started, status.exit_code or None))
        if not event.is_from_a_receipt:
            may_hold_results = self.attempt.job_started or self.attempt.holds_results
            return rules._ended(event, Stage.COLLECTING if may_hold_results else None)
        bucket, usage = ResultState.BUCKET, status.usage or self.attempt.usage
        ended = rules._with(results=bucket, collected_to=bucket, usage=usage)._ended(event, None)
        return ended._replace(
            attempt=replace(ended.attempt, stage=self.attempt.stage),
            lease_state=LeaseState.DELETING,
        )

    def _ended(self, event: events.WorkEnded, then: Stage | None) -> Transition:
        status, failure = event.status, event.status.failure or Failure("")
        match status.ending:
            case Ending.FINISHED:
                nodes = _nodes_of(event.diagnosis.findings) or (
                    *filter(None, [status.failed_node]),
                )
                rules = self._with(blamed_nodes=self.attempt.blamed_nodes or nodes)
                return rules._finished(status.exit_code or 0, event.diagnosis)
            case Ending.FAILED:
                return self._agent_failed(failure, then)
            case Ending.SETUP_FAILED:
                code = status.exit_code
                message = f"Setup failed with exit code {code}." if code else "Setup failed."
                if status.disk_full:
                    message += f" {_DISK_FULL}"
                then = Stage.OPEN_TO_EXEC if self.plan.request.keep_on_failure else then
                return self._end(Reason.SETUP_FAILED, message, blame="config", then=then)
            case Ending.FETCH_FAILED:
                return self._not_fetched(failure, event.diagnosis)
            case Ending.SETUP_TIMEOUT:
                limit = durations.show(self.plan.setup_timeout)
                message = f"Setup was ended after {limit}, the limit that --boot-timeout sets."
                return self._end(Reason.TIMEOUT, message, then=then)
            case str(ending) if ending in _LIMITS:
                reason = _LIMITS[ending]
                return self._end(reason, limit_message(reason, self.plan), then=then)
            case Ending.INTERRUPTED:
                return self._interrupted(then)
        # The job may have finished, so it must not run again.
        message = f"podguard does not know the ending that its agent reports, {status.ending!r}."
        return self._end(Reason.DEFECT, message, then=then)

    def _interrupted(self, then: Stage | None) -> Transition:
        lease = self.attempt.lease
        reason = Reason.OUTBID if lease.offer.bid else Reason.LOST
        message = "The container was stopped or restarted under the job."
        if providers.capabilities(lease.endpoint).spans_nodes:
            reason = Reason.INTERRUPTED if self.plan.results.checkpoint_dir else reason
            message = "The allocation has ended under the job."
        elif providers.capabilities(lease.endpoint).is_a_machine:
            message = "The job was ended from outside, as by a restart of its machine."
        return self._end(reason, message, then=then)

    def _finished(self, code: int, diagnosis: events.Diagnosis) -> Transition:
        if self.attempt.is_diagnosed:  # before the pod was stopped
            return self._begin(Stage.COLLECTING)
        findings, blame, error_id, needed_cuda = diagnosis
        reason, message = Reason.FINISHED, finish_message(code)
        if blame:
            reason = Reason.REJECTED
            message = f"The job died of a fault that is not its own. {findings[0].message}"
        rules = self._exited(code)._with(
            reason=reason, message=message, blame=blame, error_id=error_id, needed_cuda=needed_cuda
        )
        notice = Notice("job-ended", message, "warning" if code else "success", findings)
        return rules._begin(Stage.COLLECTING)._replace(notice=notice)

    def _not_fetched(self, failure: Failure, diagnosis: events.Diagnosis) -> Transition:
        if failure.errno:  # of the pod's disk
            return self._agent_failed(failure)
        if diagnosis.blame == "host":
            message = f"{failure.error}. The bucket answers here, so the host is replaced."
            rules = self._with(error_id=diagnosis.error_id)
            return rules._end(Reason.POOR_HOST, message, blame="host")
        return self._end(Reason.SETUP_FAILED, f"{failure.error}.", blame="config")

    # What the rules are made of

    def _end(
        self,
        reason: Reason,
        message: str,
        *,
        blame: Blame | None = None,
        findings: tuple[Finding, ...] = (),
        then: Stage | None = None,
        reach: Reach = Reach.POSSIBLE,
    ) -> Transition:
        """End the attempt for a reason. A reason on record, such as a finished job, stands.

        Unless `then` names a stage to go on with, the pod is released.
        """
        attempt = self.attempt
        if attempt.reason is not None:
            rules = self
        elif reason in _POD_FAILURES and permissions.has_finished(attempt, self.plan):
            rules = self._with(
                reason=Reason.FINISHED, message=finish_message(attempt.job_exit_code)
            )
        else:
            rules = self._with(reason=reason, blame=blame, message=message)._out_of_the_race()
        moved = rules._begin(then) if then else rules._release(reach)
        return moved._replace(notice=Notice(reason, message, "warning", findings))

    @safeguard("the loser of a race decides nothing")
    def _out_of_the_race(self) -> _Rules:
        """Leave the run to a rival, unless this pod has shown that no other is wanted."""
        attempt = self.attempt
        is_final = attempt.reason is Reason.CANCELLED or not permissions.may_run_again(
            attempt, self.plan
        )
        return self if is_final and attempt.lease.pod_id else self._with(outlived_by=self.rival)

    def _release(self, reach: Reach = Reach.POSSIBLE) -> Transition:
        """Let go of the pod: have it kept or deleted if that is allowed, and otherwise stopped."""
        is_running, lease = isinstance(self.attempt.job, Running), self.attempt.lease
        rules = self._out_of_sight(seen_running=False) if is_running else self
        is_usable = lease.state is LeaseState.READY and reach is Reach.POSSIBLE
        if lease.pod_id is None:
            return rules._move(LeaseState.GONE)
        if is_usable and permissions.may_keep(rules.attempt, self.plan, self.cancellation):
            return rules._begin(Stage.OFFERING)
        if rules._may_delete(reach):
            return rules._with(results=self._results_without_pod(reach))._move(LeaseState.DELETING)
        return rules._move(
            lease.state if lease.state is LeaseState.STOPPED else LeaseState.STOPPING
        )

    def _results_without_pod(self, reach: Reach) -> ResultState:
        attempt = self.attempt
        if attempt.results is ResultState.REOPENED:
            return attempt.collected_to
        if attempt.results is not ResultState.PENDING:
            return attempt.results
        if self.plan.terms.volume:
            return ResultState.DURABLE
        return ResultState.LOST if reach is Reach.GONE else ResultState.DISCARDED

    def _may_delete(self, reach: Reach = Reach.POSSIBLE) -> bool:
        return permissions.may_delete(self.attempt, self.plan, self.cancellation, reach)

    def _exited(self, code: int) -> _Rules:
        started = self.attempt.job_started
        return self._with(job=Exited(started, code)) if started else self

    def _out_of_sight(self, *, seen_running: bool) -> _Rules:
        """A job that has ended stays as it is."""
        if not isinstance(job := self.attempt.job, Unfinished):
            return self
        return self._with(job=Interrupted(job.started) if seen_running else Unknown(job.started))

    def _opened_to_exec(self, since: float) -> _Rules:
        results = ResultState.REOPENED if self.attempt.is_collected else ResultState.PENDING
        return self._with(results=results, open_since=since)

    def _with(self, **changes: Any) -> _Rules:
        return replace(self, attempt=replace(self.attempt, **changes))

    def _note(self, **changes: Any) -> Transition:
        return Transition(self._with(**changes).attempt)

    def _begin(self, stage: Stage) -> Transition:
        return self._with(stage=stage)._move(LeaseState.READY)

    def _move(self, state: LeaseState) -> Transition:
        return Transition(self.attempt, state)
