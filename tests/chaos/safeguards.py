"""Each safeguard, a way to switch it off from outside, and a schedule that then goes wrong."""

import contextlib
from dataclasses import replace
from unittest import mock

from podguard.providers.errors import UnclearCreateError
from podguard.providers.sim.scenario import Fault
from podguard.supervisor import events
from podguard.supervisor.emergency import Swept
from podguard.supervisor.results import Copies
from podguard.system.safeguards import BY_NAME
from podguard_entrypoint.files.local import LocalTree
from podguard_entrypoint.files.tree import sync
from podguard_entrypoint.gate.report import Finding
from podguard_entrypoint.protocol.messages import Collected

from .schedules import TIGHT_BUDGET, Schedule


def _repeat_blindly(original):
    def create(*arguments):
        with contextlib.suppress(UnclearCreateError):
            return original(*arguments)
        return original(*arguments)

    return create


def _find_by_prefix(_):
    def find(provider, leases):
        return [(pod, leases[0]) for pod in provider.pods() if pod.name.startswith("podguard-")]

    return find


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


def _forget_late_writes(_):
    def collect(context):
        context.run.leases[-1].was_entered = False
        context.store.change_idle(context.run.leases[-1])

    return collect


def _keep_old_names(original):
    def update(copies, *arguments, **options):
        with mock.patch.object(LocalTree, "remove"):
            return original(copies, *arguments, **options)

    return update


def _take_for_gone(_):
    Copies.keep_up = lambda _: None  # or a copy just after the job's end would hide the loss
    return lambda context: context.report(events.PodGone())


def _always(value):
    return lambda _: lambda *_, **__: value


_LATE = Schedule(faults=(Fault("create-late", delay=2.5),))
_FULL_HOST = Fault("start-refused", times=6)
_UNWATCHED = Schedule(midway=("launcher-dies",), afterwards="pod-stopped")
# name of the safeguard: (its replacement given the original, the schedule, the expected complaint)
SAFEGUARDS = {
    "intent before create": (_always(None), Schedule(kills=(4,)), "leaked"),
    "a create is not repeated": (
        _repeat_blindly,
        Schedule(faults=(Fault("create-500"),)),
        "leaked",
    ),
    "late pods are deleted": (_forget_late_pods, _LATE, "leaked"),
    "a delete is confirmed": (_always(True), Schedule(faults=(Fault("delete-ignored"),)), "leaked"),
    "an early 404 is doubted": (
        _always(True),
        Schedule(bad_host="never-starts", listing_lag=1.2),
        "leaked",
    ),
    "boot deadline": (_always(False), Schedule(bad_host="never-starts"), "never ended"),
    "the agent remembers a finish": (
        _forget_the_finish,
        Schedule(midway=("launcher-dies",), afterwards="restart"),
        "ran again",
    ),
    "a stopped pod is started again": (_take_for_gone, _UNWATCHED, "ran again"),
    "the log tells of a finish": (
        _always(None),
        Schedule("vast", spot=True, afterwards="pod-stopped", unheard=True, faults=(_FULL_HOST,)),
        "ran again",
    ),
    "collect before delete": (_take_for_gone, Schedule(), "lost"),
    "results outlast their pod": (
        _always(True),
        replace(_UNWATCHED, restartable=False),  # or a second run might make up for the loss
        "lost",
    ),
    "a finished job is final": (_always(True), Schedule(), "ran again"),
    "a listing says what is whole": (
        lambda original: lambda *a, **k: original(*a, **k)._replace(is_whole=True, torn=()),
        Schedule(midway=("restart",), checkpoint=True),
        "resumed from half",
    ),
    "the gate confirms a suspicion": (
        _always(events.Diagnosis((Finding("suspicion", "fail", "", None, "host"),), "host")),
        Schedule(failure="its own doing"),
        "ran again",
    ),
    "a bill ends without the store": (
        _always(Swept("stopped", "", None, "")),
        Schedule(kills=(10,), disk_full_at=10, takes_reserve=True),
        "billed on",
    ),
    "a pod knows its limits": (
        lambda original: lambda context: original(context)._replace(idle_timeout=None),
        Schedule(hangs=True, idle_timeout=True),
        "never ended",
    ),
    "a pod learns its new limits": (_always(True), Schedule(extends=True), "did not"),
    "another provider is asked": (
        lambda original: lambda run: [e for e in original(run) if e == run.plan.endpoint],
        Schedule(across=True, trouble="broke"),
        "did not",
    ),
    "a kept pod has a deadline": (
        lambda original: lambda context, _seconds: original(context, 10**6),
        Schedule(finds_a_kept_pod=True, deadline_in=-0.5),
        "after its deadline",
    ),
    "the pod mirrors the project": (
        lambda _: sync,
        Schedule(finds_a_kept_pod=True),
        "stale",
    ),
    "late writes are collected": (
        _forget_late_writes,
        Schedule(finds_a_kept_pod=True, execs=True),
        "exec wrote",
    ),
    "a copy mirrors the pod": (_keep_old_names, Schedule(awaits_a_copy=True), "out/early"),
    "the receipt tells of a finish": (
        _always(None),
        Schedule(to_a_bucket=True, midway=("launcher-dies",), stays_away=True),
        "ran again",
    ),
    "a delivery is awaited": (
        _always(Collected()),
        Schedule(to_a_bucket=True, bucket_down="garbled"),
        "lost",
    ),
    "secrets are erased": (lambda _: lambda plan: plan, Schedule(to_a_bucket=True), "bucket's key"),
    "a pod knows its budget": (
        lambda _: lambda context, *_: context.request.budget * 3600 / 0.4 * 0.6,
        Schedule(jobs=3, budget=TIGHT_BUDGET / 2, midway=("", "launcher-dies"), stays_away=True),
        "overspent",
    ),
    "a job has one run": (
        lambda original: lambda batch, _: original(batch, ()),
        Schedule(jobs=3, midway=("", "", "launcher-dies")),
        "ran again",
    ),
    "the loser of a race decides nothing": (
        lambda _: lambda rules: rules,
        Schedule(
            race="first is slow", faults=(Fault("create-fails", skip=1),), afterwards="restart"
        ),
        "did not",
    ),
    "only our own pods": (_find_by_prefix, Schedule(), "foreign"),
    "keys are known by value": (_always(frozenset()), Schedule(), "key"),
}


def switch_off(name):
    if name:
        BY_NAME[name] = SAFEGUARDS[name][0](BY_NAME[name])
