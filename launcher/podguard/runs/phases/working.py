"""Leads the agent through gate, upload, setup and job, and brings the output home."""

from __future__ import annotations

import signal
from typing import Any

from podguard_entrypoint import durations
from podguard_entrypoint.agent import protocol
from podguard_entrypoint.agent.protocol import Status
from podguard_entrypoint.agent.workflow import GRACE
from podguard_entrypoint.files.tree import sync

from ...agent_client import orders, output
from ...agent_client.channel import AgentError, UnreachableError
from ...agent_client.output import Polled
from ...agent_client.pod_tree import PodTree
from ...plumbing.units import size
from ...project.snapshot import Snapshot
from ...records.attempt import Attempt, Exited, Interrupted, Killed, Reason, Stage, Unknown
from .. import blaming, checkpoints, copies, installing, late_pods, poor_hosts, shares, usage
from ..buckets import deliveries
from ..buckets.ordering import Orders, transfer_in
from ..context import Context
from ..next_step import limit_message
from .unreachable import Contact

_POLL = 1.0
_CLOCK_JUMP = 30
"""Our idea of the job's age differs by so many seconds from the pod's only if our clock was set."""
_MAX_RESTARTS = 3
_WORTH_A_SAVE = 0.001  # dollars
_ACTIVITIES = {
    protocol.AgentPhase.GATING: "Checking the GPU",
    protocol.AgentPhase.SETUP: "Setting up",
    protocol.AgentPhase.GATING_AGAIN: "Running the gate's kernels",
}


def work(context: Context, attempt: Attempt) -> None:
    contact = Contact(context, attempt)
    worker = _Worker(context, attempt, contact)
    try:
        while attempt.phase is Stage.WORKING:
            late_pods.delete_any(context)
            try:
                worker.respond(*worker.poll())
                contact.note_answer()  # not sooner, or an upload could fail for ever
            except UnreachableError as error:
                contact.note_no_answer(error)
    except AgentError as error:
        blaming.blame_agents_error(context, attempt, error)
    finally:
        worker.copies.stop()


class _Worker:
    def __init__(self, context: Context, attempt: Attempt, contact: Contact) -> None:
        self._context = context
        self._contact = contact
        self._attempt = attempt
        self._channel = context.channel(attempt)
        self._output = context.run.output_path(attempt)
        self._is_short_of_room = False
        self._status = Status()
        self._lead = (0, 0.0)
        """The agent's last boot, and how far our clock was ahead of its own."""
        self._has_acted = True
        self._saved_traffic_cost = attempt.lease.traffic_cost
        self._cancellations_sent = 0
        self._asked_to_end: float | None = None
        self._accepted_boot: int | None = None
        self._uploaded_boot: int | None = None
        self._orders = Orders(context, attempt, self._channel)
        self._share = shares.PodsShare(context, attempt)
        self._host_watch = poor_hosts.HostWatch(context, attempt)
        self._job_watch = usage.JobWatch(context, attempt)
        self.copies = copies.Copies(context.run, attempt, context.timeouts)

    def poll(self) -> Polled:
        """Return the agent's status. Without room for it, the output waits in the pod."""
        wait, self._has_acted = (_POLL if self._has_acted else 0), False
        try:
            polled = output.poll(self._channel, self._output, self._status, wait)
        except OSError as error:
            if not self._is_short_of_room:
                text = f"The job's output cannot be copied home: {copies.describe(error)}."
                self._context.say("copy-failed", text, level="warning")
            self._is_short_of_room = True
            polled = Polled(self._channel.status(self._status, wait), is_drained=True)
        self._status = polled.status
        return polled

    def respond(self, status: Status, is_drained: bool) -> None:
        context, attempt, phase = self._context, self._attempt, status.phase
        self._note_start(status)
        self._note_clock(status)
        if status.installed is not None and attempt.installed is None:
            attempt.installed = dict(status.installed)
            context.save()
        self._note_traffic(status)
        if status.usage and status.job_age is not None:
            used = protocol.updated(protocol.Usage(), status.usage)
            self._job_watch.note(used, has_ended=status.ending is not None)
        for subject, text in self.copies.warnings():
            if subject == copies.TOO_LARGE:
                self._job_watch.alert(subject, text)
            else:
                context.say("copy-failed", text, level="warning")
        if status.ending == protocol.Ending.FINISHED and attempt.job_exit_code is None:
            attempt.note_exit(status.exit_code or 0)  # before the rest of the output has come
            context.save()
        if not status.ending:
            self._share.renew()
        if phase == protocol.AgentPhase.ENDED:
            if is_drained:
                blaming.record_ending(context, attempt, status)
        elif stop := context.reason_to_stop(attempt) or self._found_idle(status):
            self._end_early(*stop)
        elif not attempt.job_started and status.boots > _MAX_RESTARTS:
            context.blame_host(attempt, "The container keeps restarting.")
        else:
            self._advance(status, is_drained)
        self._has_acted = True

    def _found_idle(self, status: Status) -> tuple[Reason, str] | None:
        """Return the one reason to stop that only the agent sees. Such a job may be unkillable."""
        message = limit_message(Reason.IDLE, self._context.run.spec)
        return (Reason.IDLE, message) if status.ending == protocol.Ending.IDLE else None

    def _advance(self, status: Status, is_drained: bool) -> None:
        context, attempt, phase = self._context, self._attempt, status.phase
        if phase == protocol.AgentPhase.NEW:
            seconds = context.affordable_seconds(attempt)
            self._channel.call("configure", **orders.configuration(context.run, attempt, seconds))
        elif phase == protocol.AgentPhase.GATING and attempt.lease.taken_from:
            self._upload(status)  # it has passed this gate before, so the two can overlap
        elif phase == protocol.AgentPhase.GATED:
            if self._accepts(status):
                self._prepare(status)
        elif phase == protocol.AgentPhase.READY:
            if is_drained:
                self._start(status.second_gate or {})
        elif phase == protocol.AgentPhase.RUNNING:
            used = attempt.used
            context.doing(f"Running: {usage.at_the_moment(used)}" if used else "Running")
            self._keep_copies(status)
        elif (transfer := transfer_in(status)).what:
            context.doing(
                f"Fetching the {transfer.what}: {size(transfer.done)} of {size(transfer.total)}"
            )
            self._orders.keep_up(status)
            self._host_watch.note_fetch(transfer)
        else:
            context.doing(_ACTIVITIES[phase])
            if phase == protocol.AgentPhase.SETUP and status.usage:
                self._host_watch.note_setup(protocol.updated(protocol.Usage(), status.usage))

    def _keep_copies(self, status: Status) -> None:
        """Copy the job's work home, unless the pod gets it to the bucket."""
        context, attempt, transfer = self._context, self._attempt, transfer_in(status)
        self._orders.keep_up(status)
        has_failed = attempt.bucket_was_failing or deliveries.has_failed(transfer, context.timeouts)
        is_failing = bool(context.run.bucket_folder and transfer.problem and has_failed)
        if is_failing != attempt.bucket_was_failing:
            attempt.bucket_was_failing = is_failing
            context.save()
            if is_failing:
                text = f"The bucket fails: {transfer.problem}. Until it works, copies come home."
                context.say("bucket-failed", text, level="warning")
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
        context, attempt = self._context, self._attempt
        if self._accepted_boot != status.boots:
            is_sound = blaming.accept_first_gate(context, attempt, status.first_gate or {})
            if is_sound and (attempt.lease.taken_from or self._host_watch.accepts()):
                self._accepted_boot = status.boots
        return self._accepted_boot == status.boots

    def _prepare(self, status: Status) -> None:
        install = installing.order_for(self._context, self._attempt)
        self._upload(status)
        self._orders.give()
        self._channel.call("prepare", install=install)

    def _note_start(self, status: Status) -> None:
        """Record whether and when the job started.

        The agent knows best whether the job has started; until it says, assume that it has.
        """
        attempt, phase = self._attempt, status.phase
        if status.job_age is None:
            if phase != protocol.AgentPhase.READY:
                attempt.take_back_start()
            return
        started, recorded = self._context.clock.now() - status.job_age, attempt.job_started
        if not recorded:
            attempt.note_start(started)
            self._context.save()
        elif phase == protocol.AgentPhase.RUNNING:
            if isinstance(attempt.job, Unknown | Interrupted):
                attempt.note_start(recorded)
                self._context.save()
            if abs(started - recorded) > _CLOCK_JUMP:
                attempt.follow_clock(started - recorded)
                self._context.save()

    def _note_clock(self, status: Status) -> None:
        """Notice that our clock was set before the job starts. After that, its age tells."""
        (boots, before), lead = self._lead, self._context.clock.now() - status.clock
        self._lead = (status.boots, lead)
        is_set = boots == status.boots and abs(lead - before) > _CLOCK_JUMP
        if is_set and not self._attempt.job_started:
            self._attempt.follow_clock(lead - before)
            self._context.save()

    def _note_traffic(self, status: Status) -> None:
        lease = self._attempt.lease
        lease.meter.note_traffic(status)
        if lease.traffic_cost >= self._saved_traffic_cost + _WORTH_A_SAVE:
            self._saved_traffic_cost = lease.traffic_cost
            self._context.save()

    def _start(self, report: dict[str, Any]) -> None:
        context, attempt = self._context, self._attempt
        if isinstance(attempt.job, Exited | Killed):
            attempt.lease.starts_left = 0
            message = "The pod has lost its record of the job, which is not run again."
            context.give_up(attempt, Reason.LOST, message)
            return
        is_first = not attempt.job_started
        attempt.gate = report
        attempt.note_start(context.clock.now())
        context.save()
        if is_first:
            blaming.announce_pass(context, report)
        self._orders.give()  # with a report that has the job's start
        self._channel.call("go", idle_timeout=context.run.spec.limits.idle_timeout)

    def _upload(self, status: Status) -> None:
        """Send what the pod lacks of the project, and of the job's files from an earlier pod."""
        if self._uploaded_boot == status.boots:
            return
        context, attempt, sizes = self._context, self._attempt, [0]

        def progress(done: int, total: int) -> None:
            self._contact.note_answer()
            sizes[-1] = total
            context.doing(f"Uploading: {size(done)} of {size(total)}")
            if context.reason_to_stop(attempt):
                raise UnreachableError("the upload was broken off")

        if not status.has_run_here:
            project = PodTree(self._channel, protocol.PROJECT)
            if sync(Snapshot(context.run.folder).entries(), project, progress, prune=True):
                raise OSError(f"the project's copy in {context.run.folder} is damaged")
        what = "changes" if attempt.lease.taken_from else "project"
        text = f"Uploaded the {what} ({size(sizes[0])})"
        sizes.append(0)
        if checkpoints.upload(context, attempt, progress):
            text += f" and the job's last copy ({size(sizes[1])})"
        context.say("uploaded", f"{text}.")
        self._uploaded_boot = status.boots

    def _end_early(self, reason: Reason, message: str) -> None:
        context, attempt, cancellation = self._context, self._attempt, self._context.cancellation
        if context.may_delete(attempt):
            return context.give_up(attempt, reason, message)
        times = cancellation.times if cancellation else 1
        if times > self._cancellations_sent:
            gentle = cancellation.signal if cancellation else signal.SIGTERM
            number = signal.SIGKILL if times > 1 else gentle
            self._channel.call("cancel", signal=number, ending=blaming.ENDING_FOR[reason])
            self._cancellations_sent = times
            self._asked_to_end = self._asked_to_end or context.clock.awake()
            context.doing(f"Waiting up to {durations.show(GRACE)} for the job to end")
        elif context.clock.awake() - (self._asked_to_end or 0) > GRACE + context.timeouts.port:
            message += " It cannot be killed."
            context.give_up(attempt, reason, message, then=Stage.COLLECTING)
        return None
