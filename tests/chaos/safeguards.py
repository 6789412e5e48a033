"""Each safeguard, a way to switch it off from outside, and a schedule that then goes wrong."""

import contextlib
import os
from dataclasses import replace
from unittest import mock

from podguard.providers.errors import UnclearCreateError
from podguard.records.attempt import Reason, Stage
from podguard.runs.job_failure import Verdict
from podguard.runs.permissions import Reach
from podguard.runs.sweep import Swept
from podguard.sim.scenario import Fault
from podguard_entrypoint.report import Finding

from .schedules import TIGHT_BUDGET, Schedule


def _repeat_blindly(original):
    def create(*arguments):
        with contextlib.suppress(UnclearCreateError):
            return original(*arguments)
        return original(*arguments)

    return create


def _believe_the_first_delete(original):
    def delete(self, pod):
        self.get = lambda *_, **__: None
        return original(self, pod)

    return delete


def _sweep_by_prefix(original):
    def sweep(self, endpoint, runs):
        ours = (
            pod for pod in self.connections.to(endpoint).pods() if pod.name.startswith("podguard-")
        )
        return [self._delete(replace(runs[0].leases[0], pod_id=pod.id)) for pod in ours]

    return sweep


def _forget_the_finish(original):
    def poll(worker):
        status, is_drained = original(worker)
        if status.boots > 1 and status.ending == "finished":
            status = status._replace(ending="interrupted", exit_code=None)
        return status, is_drained

    return poll


def _forget_late_pods(_):
    def delete_any(context):
        for lease in context.run.leases:
            lease.late_pod_until = None

    return delete_any


def _keep_for_ever(_):
    def keep(context, attempt, _seconds):
        context.channel(attempt).call("keep", seconds=10**6)

    return keep


def _take_for_gone(context, attempt):
    context.give_up(attempt, Reason.LOST, "", reach=Reach.GONE)


def _always(value):
    return lambda _: lambda *_, **__: value


_LATE = Schedule(faults=(Fault("create-late", delay=2.5),))
_FULL_HOST = Fault("start-refused", times=6)
_UNWATCHED = Schedule(midway=("launcher-dies",), afterwards="pod-stopped")
# name: (what to replace, its replacement given the original, the schedule, the expected complaint)
SAFEGUARDS = {
    "intent before create": (
        "podguard.leases.acquiring.record_intent",
        _always(None),
        Schedule(kills=(4,)),
        "leaked",
    ),
    "no blind retry": (
        "podguard.providers.api.Api.create",
        _repeat_blindly,
        Schedule(faults=(Fault("create-500"),)),
        "leaked",
    ),
    "late pods": ("podguard.runs.late_pods.delete_any", _forget_late_pods, _LATE, "leaked"),
    "confirmed delete": (
        "podguard.providers.runpod.provider.RunPod.delete",
        _believe_the_first_delete,
        Schedule(faults=(Fault("delete-ignored"),)),
        "leaked",
    ),
    "doubt of an early 404": (
        "podguard.leases.pod.LeasedPod.absence_is_certain",
        _always(True),
        Schedule(bad_host="never-starts", listing_lag=1.2),
        "leaked",
    ),
    "boot deadline": (
        "podguard.runs.phases.booting._is_overdue",
        _always(False),
        Schedule(bad_host="never-starts"),
        "never ended",
    ),
    "finished marker": (
        "podguard.runs.phases.working._Worker.poll",
        _forget_the_finish,
        Schedule(midway=("launcher-dies",), afterwards="restart"),
        "ran again",
    ),
    "a stopped pod may have finished": (
        "podguard.runs.phases.starting._start",
        lambda _: _take_for_gone,
        _UNWATCHED,
        "ran again",
    ),
    "the log tells of a finish": (
        "podguard.runs.phases.starting._logged_exit_code",
        _always(None),
        Schedule("vast", spot=True, afterwards="pod-stopped", unheard=True, faults=(_FULL_HOST,)),
        "ran again",
    ),
    "collect before delete": (
        "podguard.runs.phases.STEPS",
        lambda steps: steps.update({Stage.COLLECTING: _take_for_gone}) or steps,
        Schedule(),
        "lost",
    ),
    "a pod that holds results is not deleted": (
        "podguard.runs.permissions.may_delete",
        _always(True),
        replace(_UNWATCHED, restartable=False),  # or a second run might make up for the loss
        "lost",
    ),
    "a finished job is not run again": (
        "podguard.runs.next_step.may_run_again",
        _always(True),
        Schedule(),
        "ran again",
    ),
    "only whole checkpoints": (
        "podguard.runs.copies.listing_of",
        lambda original: lambda *a, **k: original(*a, **k)._replace(is_whole=True, torn=()),
        Schedule(midway=("restart",), checkpoint=True),
        "resumed from half",
    ),
    "the gate confirms a suspicion": (
        "podguard.runs.job_failure._by_the_gate",
        _always(Verdict([Finding("suspicion", "fail", "", None, "host")], "host")),
        Schedule(failure="its own doing"),
        "ran again",
    ),
    "a pod is stopped without the store": (
        "podguard.runs.emergency.end_bill",
        _always(Swept("stopped", "", None, "")),
        Schedule(kills=(10,), disk_full_at=10, takes_reserve=True),
        "billed on",
    ),
    "idle timeout": (
        "podguard.service.requests.Limits",
        lambda limits: lambda **values: limits(**values | {"idle_timeout": None}),
        Schedule(hangs=True, idle_timeout=True),
        "never ended",
    ),
    "another provider": (
        "podguard.planning.refusals.providers_left",
        lambda original: lambda run: [e for e in original(run) if e == run.spec.endpoint],
        Schedule(across=True, trouble="broke"),
        "did not",
    ),
    "a kept pod deletes itself": (
        "podguard.runs.phases.reusing._obstacle_to_keeping",
        _keep_for_ever,
        Schedule(finds_a_kept_pod=True, deadline_in=-0.5),
        "after its deadline",
    ),
    "deleted files leave a kept pod": (
        "podguard.runs.phases.working.sync",
        lambda original: lambda *arguments, **_: original(*arguments, prune=False),
        Schedule(finds_a_kept_pod=True),
        "stale",
    ),
    "what exec wrote in a kept pod is collected": (
        "podguard.runs.kept_pods._collect_late_writes",
        lambda _: lambda context: context.run,
        Schedule(finds_a_kept_pod=True, execs=True),
        "exec wrote",
    ),
    "a renamed result leaves its old name": (
        "podguard_entrypoint.files.result_store.ResultStore._remove_others",
        _always(None),
        Schedule(awaits_a_copy=True),
        "out/early",
    ),
    "the receipt tells of a finish": (
        "podguard.runs.buckets.deliveries.adopt",
        _always(None),
        Schedule(to_a_bucket=True, midway=("launcher-dies",), stays_away=True),
        "ran again",
    ),
    "results come home if the bucket fails": (
        "podguard.runs.buckets.deliveries.wait_for",
        _always({"files": 0}),
        Schedule(to_a_bucket=True, bucket_down="garbled"),
        "lost",
    ),
    "a bucket's keys are erased": (
        "podguard.runs.closing.BucketKeys",
        lambda keys: lambda: keys({"secret": os.environ["AWS_SECRET_ACCESS_KEY"]}),
        Schedule(to_a_bucket=True),
        "bucket's key",
    ),
    "a batch's pods hold its budget": (
        "podguard.runs.context.Context.affordable_seconds",
        lambda _: lambda context, *_: context.run.spec.limits.budget * 3600 / 0.4 * 0.6,
        Schedule(jobs=3, budget=TIGHT_BUDGET / 2, midway=("", "launcher-dies"), stays_away=True),
        "overspent",
    ),
    "a job of a batch has one run": (
        "podguard.batches.jobs.without_a_run",
        lambda original: lambda batch, _: original(batch, ()),
        Schedule(jobs=3, midway=("", "", "launcher-dies")),
        "ran again",
    ),
    "only our own pods": (
        "podguard.runs.sweep._Sweeper.sweep",
        _sweep_by_prefix,
        Schedule(),
        "foreign",
    ),
    "keys by value": ("podguard.providers.keys.all_known", _always(frozenset()), Schedule(), "key"),
}


def switch_off(name):
    if name:
        target, replacement, *_ = SAFEGUARDS[name]
        mock.patch(target, replacement(mock.patch(target).get_original()[0])).start()
