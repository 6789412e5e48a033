"""Leads the agent through gate, upload, setup and job, and brings the output home."""

from __future__ import annotations

import signal

from podguard_entrypoint import durations
from podguard_entrypoint.gate.report import Report
from podguard_entrypoint.protocol import calls
from podguard_entrypoint.protocol.buckets import Transfer
from podguard_entrypoint.protocol.messages import (
    GRACE,
    AgentPhase,
    Ending,
    Software,
    Status,
)

from ...model.attempt import Exited, Interrupted, Killed, Reason, Stage, Unknown
from ...pods import output
from ...pods.channel import AgentError, UnreachableError
from ...pods.output import Polled
from ...system.safeguards import safeguard
from ...system.units import size
from .. import (
    alerts,
    blame,
    checkpoints,
    deliveries,
    events,
    host_watch,
    limits,
    orders,
    record,
    results,
    upload,
)
from ..buckets import BucketOrders
from ..context import AttemptContext
from ..transitions import ENDING_FOR
from .contact import Contact
from .shutdown import delete_strays

_POLL = 1.0
_CLOCK_JUMP = 30
"""Our idea of the job's age differs by so many seconds from the pod's only if our clock was set."""
_MAX_RESTARTS = 3
_WORTH_A_SAVE = 0.001  # dollars
_ACTIVITIES = {
    AgentPhase.GATING: "Checking the GPU",
    AgentPhase.SETUP: "Setting up",
    AgentPhase.GATING_AGAIN: "Running the gate's kernels",
}


def work(context: AttemptContext) -> None:
    contact = Contact(context)
    worker = _Worker(context, contact)
    try:
        while context.attempt.phase is Stage.WORKING:
            delete_strays(context)
            try:
                worker.respond(*worker.poll())
                contact.note_answer()  # not sooner, or an upload could fail for ever
            except UnreachableError as error:
                contact.note_no_answer(error)
    except AgentError as error:
        context.report(events.AgentFailed(error.failure))
    except upload.SourceChangedError as error:
        context.report(events.UploadFailed(str(error)))
    finally:
        worker.copies.stop()


class _Worker:
    def __init__(self, context: AttemptContext, contact: Contact) -> None:
        self._context = context
        self._contact = contact
        self._channel = context.channel()
        self._is_short_of_room = False
        self._status = Status()
        self._software: Software | None = None
        self._lead = (0, 0.0)
        """The agent's last boot, and how far our clock was ahead of its own."""
        self._has_acted = True
        self._saved_traffic_cost = context.attempt.traffic_cost
        self._cancellations_sent = 0
        self._asked_to_end: float | None = None
        self._accepted_boot: int | None = None
        self._uploaded_boot: int | None = None
        self._bucket_orders = BucketOrders(context, self._channel)
        self._limits = limits.LimitsInThePod(context)
        self._host_watch = host_watch.HostWatch(context)
        self._job_watch = alerts.JobWatch(context)
        self.copies = results.Copies(context.run, context.attempt, context.timeouts)

    @safeguard("the agent remembers a finish")
    def poll(self) -> Polled:
        """Return the agent's status. Without room for it, the output waits in the pod."""
        wait, self._has_acted = (_POLL if self._has_acted else 0), False
        try:
            polled = output.poll(self._channel, self._context.output_path, self._status, wait)
        except OSError as error:
            if not self._is_short_of_room:
                text = f"The job's output cannot be copied home: {results.describe(error)}."
                self._context.say("copy-failed", text, "warning")
            self._is_short_of_room = True
            polled = Polled(self._channel.status(self._status, wait), is_drained=True)
        self._status = polled.status
        return polled

    def respond(self, status: Status, is_drained: bool) -> None:
        context = self._context
        self._record(status)
        if not status.ending:
            self._limits.renew()
        # Only the agent sees that a job is idle, and such a job may be unkillable.
        is_idle = status.ending == Ending.IDLE
        if status.phase == AgentPhase.ENDED:
            if is_drained:
                blame.report_ending(context, status)
        elif reason := context.limit_reached() or (Reason.IDLE if is_idle else None):
            self._end_early(reason)
        elif not context.attempt.job_started and status.boots > _MAX_RESTARTS:
            context.report(events.HostFailed("The container keeps restarting."))
        else:
            self._advance(status, is_drained)
        self._has_acted = True

    def _record(self, status: Status) -> None:
        context = self._context
        self._note_start(status)
        self._note_clock(status)
        if status.installed is not None and context.attempt.installed is None:
            context.report(events.PackagesInstalled(status.installed))
        if status.software != self._software:
            self._software = status.software
            record.note_software(context.run, status.software)
        context.lease.note_traffic(status)
        if context.attempt.traffic_cost >= self._saved_traffic_cost + _WORTH_A_SAVE:
            self._saved_traffic_cost = context.attempt.traffic_cost
            context.save()
        if status.usage and status.job_age is not None:
            self._job_watch.note(status.usage, has_ended=status.ending is not None)
        for subject, text in self.copies.warnings():
            if subject == results.TOO_LARGE:
                self._job_watch.alert(subject, text)
            else:
                context.say("copy-failed", text, "warning")
        if status.ending == Ending.FINISHED and context.attempt.job_exit_code is None:
            context.report(events.JobExited(status.exit_code or 0))

    def _advance(self, status: Status, is_drained: bool) -> None:
        context, phase = self._context, status.phase
        if phase == AgentPhase.NEW and context.lease.has_lost_its_gpus:
            context.report(events.PodFoundStopped())
        elif phase == AgentPhase.NEW:
            self._channel.call(orders.configuration(context))
        elif phase == AgentPhase.GATING and context.attempt.taken_from:
            self._upload(status)  # it has passed this gate before, so the two can overlap
        elif phase == AgentPhase.GATED:
            if self._accepts(status):
                self._prepare(status)
        elif phase == AgentPhase.READY:
            if is_drained and status.second_gate:
                self._start(status.second_gate)
        elif phase == AgentPhase.RUNNING:
            usage = context.attempt.usage
            context.doing("Running", alerts.at_the_moment(usage) if usage else "")
            self._keep_copies(status.transfer or Transfer())
        elif (transfer := status.transfer) and transfer.what:
            progress = f"{size(transfer.done)} of {size(transfer.total)}"
            context.doing(f"Fetching the {transfer.what}", progress)
            self._bucket_orders.keep_up(transfer)
            self._host_watch.note_fetch(transfer)
        else:
            context.doing(_ACTIVITIES[phase])
            if phase == AgentPhase.SETUP and status.usage:
                self._host_watch.note_setup(status.usage)

    def _keep_copies(self, transfer: Transfer) -> None:
        """Copy the job's work home, unless the pod gets it to the bucket."""
        context, was_failing = self._context, self._context.attempt.bucket_was_failing
        self._bucket_orders.keep_up(transfer)
        has_failed = was_failing or deliveries.has_failed(transfer, context.timeouts)
        is_failing = bool(context.run.bucket_folder and transfer.problem and has_failed)
        if is_failing != was_failing:
            context.report(events.BucketChanged(is_failing))
            if is_failing:
                text = f"The bucket fails: {transfer.problem}. Until it works, copies come home."
                context.say("bucket-failed", text, "warning")
        if is_failing or not context.run.bucket_folder:
            self.copies.keep_up()
        else:
            self.copies.stop()
            self.copies.note_checkpoint(
                transfer.obstacle,
                has_copy=transfer.has_checkpoint,
                started_over=transfer.started_over,
            )

    def _accepts(self, status: Status) -> bool:
        """Judge the first gate, once for each start of the container."""
        context = self._context
        if self._accepted_boot != status.boots and status.first_gate:
            is_sound = blame.accept_first_gate(context, status.first_gate)
            if is_sound and (
                context.attempt.taken_from or self._host_watch.accepts(status.first_gate)
            ):
                self._accepted_boot = status.boots
        return self._accepted_boot == status.boots

    def _prepare(self, status: Status) -> None:
        install = orders.installation_for(self._context)
        self._upload(status)
        self._bucket_orders.give()
        self._channel.call(calls.Prepare(install))

    def _note_start(self, status: Status) -> None:
        """The agent knows best whether the job has started; until it says, assume that it has."""
        context, recorded = self._context, self._context.attempt.job_started
        if status.job_age is None:
            if recorded and status.phase != AgentPhase.READY:
                context.report(events.JobNotStarted(), save=False)
            return
        started = context.clock.now() - status.job_age
        if not recorded:
            context.report(events.JobStarted(started))
        elif status.phase == AgentPhase.RUNNING:
            if isinstance(context.attempt.job, Unknown | Interrupted):
                context.report(events.JobStarted(recorded))
            if abs(started - recorded) > _CLOCK_JUMP:
                self._follow_clock(started - recorded)

    def _note_clock(self, status: Status) -> None:
        """Notice that our clock was set before the job starts. After that, its age tells."""
        (boots, before), lead = self._lead, self._context.clock.now() - status.clock
        self._lead = (status.boots, lead)
        is_set = boots == status.boots and abs(lead - before) > _CLOCK_JUMP
        if is_set and not self._context.attempt.job_started:
            self._follow_clock(lead - before)

    def _follow_clock(self, jump: float) -> None:
        self._context.lease.follow_clock(jump)
        self._context.report(events.ClockSet(jump))

    def _start(self, report: Report) -> None:
        context = self._context
        if isinstance(context.attempt.job, Exited | Killed):
            context.report(events.JobForgotten())
            return
        is_first = not context.attempt.job_started
        context.report(events.GateReported(report), save=False)
        if is_first and not self._host_watch.accepts_under_load(report):
            return
        context.report(events.JobStarted(context.clock.now()))
        if is_first:
            blame.announce_pass(context, report)
        self._bucket_orders.give()  # with a report that has the job's start
        self._channel.call(calls.Go())

    def _upload(self, status: Status) -> None:
        """Send what the pod lacks of the project, and of the job's files from an earlier pod."""
        if self._uploaded_boot == status.boots:
            return
        context, sizes = self._context, [0]

        def progress(done: int, total: int) -> None:
            self._contact.note_answer()
            sizes[-1] = total or sizes[-1]
            context.doing("Uploading", f"{size(done)} of {size(total)}" if total else "")
            self._limits.renew()
            if context.limit_reached():
                raise UnreachableError("the upload was broken off")

        if not status.has_run_here:
            upload.project(context, progress)
        what = "changes" if context.attempt.taken_from else "project"
        text = f"Uploaded the {what} ({size(sizes[0])})"
        sizes.append(0)
        if checkpoints.upload(context, progress):
            text += f" and the job's last copy ({size(sizes[1])})"
        context.say("uploaded", f"{text}.")
        self._uploaded_boot = status.boots

    def _end_early(self, reason: Reason) -> None:
        context, cancellation = self._context, self._context.cancellation
        times = cancellation.times if cancellation else 1
        if context.may_delete():
            context.report(events.LimitReached(reason))
        elif times > self._cancellations_sent:
            gentle = cancellation.signal if cancellation else signal.SIGTERM
            number = signal.SIGKILL if times > 1 else gentle
            self._channel.call(calls.Cancel(number, ENDING_FOR[reason]))
            self._cancellations_sent = times
            self._asked_to_end = self._asked_to_end or context.clock.awake()
            context.doing(f"Waiting up to {durations.show(GRACE)} for the job to end")
        elif context.clock.awake() - (self._asked_to_end or 0) > GRACE + context.timeouts.port:
            context.report(events.LimitReached(reason, is_unkillable=True))
