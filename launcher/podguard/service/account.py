"""podguard's pods that this machine's store does not know, such as those of a CI runner.

A pod that has come up ends itself. One that has not, and has lost its launcher, bills for ever.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from podguard_entrypoint import durations
from podguard_entrypoint.errors import PodguardError, UsageError
from podguard_entrypoint.protocol.messages import IN_USE_MARKER, NO_PYTHON_MARKER, STARTED_MARKER

from .. import providers
from ..model.lease import Lease
from ..model.offer import Endpoint, Offer
from ..model.store import Store
from ..pods import names
from ..pods.pod import Accounts, NoStore, UnconfirmedError
from ..pods.release import release
from ..providers.provider import Pod, PodState
from ..supervisor.emergency import Swept
from ..system.database import StoreError
from ..system.trace import passing_over
from . import settings

_SHARE_OF_TIMEOUT = 1 / 4


@dataclass(frozen=True)
class ListedPod(Swept):
    provider: str
    state: str
    age_seconds: float | None
    price_usd_per_hour: float | None
    cost_usd: float | None
    """Its rent, as if it had run all the time. Of a stopped pod it is not known."""


def to_ask(given: str | None) -> list[Endpoint]:
    """Return the providers that were named, or else all for which there is a key.

    Whoever has set the simulator as their provider does not mean a real account.
    """
    chosen = providers.listed(given or settings.resolve({}).request.provider)
    if not (given or any(each.capabilities.is_simulated for each in chosen)):
        chosen = [each for each in providers.registered() if each.key and each.key.is_set]
    if free := next((each.name for each in chosen if each.capabilities.is_free), None):
        raise UsageError(f"--provider {free} has no account, since nothing is rented there")
    return [each.locate(os.environ) for each in chosen]


def sweep(endpoints: list[Endpoint], accounts: Accounts, *, dry_run: bool) -> Iterator[Swept]:
    if not endpoints:
        variables = (each.key.variable for each in providers.registered() if each.key)
        raise UsageError(f"--account needs a key; set {' or '.join(variables)}")
    known = _names_in_the_store()
    for endpoint in endpoints:
        try:
            for pod, name in _ours(accounts, endpoint, known):
                yield _swept(endpoint, pod, name, accounts, dry_run=dry_run)
        except PodguardError as error:
            yield Swept("unchecked", None, None, f"{endpoint.label}: {error}")


def discard(pod_id: str, endpoints: list[Endpoint], accounts: Accounts) -> Swept | None:
    """Delete the pod with this id, if it is podguard's. Raises if a provider cannot tell."""
    failure = None
    for endpoint in endpoints:
        try:
            found = [each for each in _ours(accounts, endpoint, ()) if each[0].id == pod_id]
        except PodguardError as error:
            failure, found = error, []
        for pod, name in found:
            try:
                leased = accounts.pod(_lease_for(endpoint, pod, name), NoStore(may_discard=True))
                release(leased, None, keep_disk=False)
            except UnconfirmedError as problem:
                return Swept("failed", name.run, pod_id, f"it may still be billing: {problem}")
            return Swept("deleted", name.run, pod_id, f"{leased.provider.title} confirms it")
    if failure:
        raise failure
    return None


def _reason_to_spare(pod: Pod, name: names.PodName, log: str, now: float) -> str | None:
    """A container that restarts looks like one that has never started, but for its log."""
    if pod.state is PodState.STOPPED:
        return f"it is stopped and may hold results; {_how_to_delete(pod)}"
    if pod.state is PodState.FAILED:
        return "its host is out of sight, and a job may be working"
    if now < name.up_by and pod.state is not PodState.RUNNING:
        return f"it has {durations.show(name.up_by - now)} left to come up, and may be working"
    if IN_USE_MARKER in log or STARTED_MARKER in log:
        return "it has a job, and ends itself after that"
    if pod.state is PodState.RUNNING and not (NO_PYTHON_MARKER in log and now >= name.up_by):
        return "it is up, and ends itself"
    return None


def _swept(
    endpoint: Endpoint, pod: Pod, name: names.PodName, accounts: Accounts, *, dry_run: bool
) -> ListedPod:
    provider, now, log = accounts.to(endpoint), accounts.clock.now(), ""
    if now >= name.up_by and pod.state is not PodState.STOPPED:
        with passing_over(PodguardError):
            log = provider.logs(pod.id)
    why = f"it has not come up in time; {_how_to_delete(pod)}"
    swept = Swept("stopped", name.run, pod.id, why)
    if reason := _reason_to_spare(pod, name, log, now):
        swept = Swept("spared", name.run, pod.id, reason)
    elif not log.strip():
        why = f"it is late, but without its log it may be restarting; {_how_to_delete(pod)}"
        swept = Swept("unchecked", name.run, pod.id, why)
    elif not dry_run:
        leased = accounts.pod(_lease_for(endpoint, pod, name), NoStore())
        try:
            release(
                leased, None, keep_disk=True, seconds=leased.timeouts.delete * _SHARE_OF_TIMEOUT
            )
        except UnconfirmedError as problem:
            swept = Swept("failed", name.run, pod.id, f"{problem}; {_how_to_delete(pod)}")
    age = pod.created and max(now - pod.created, 0)
    price = None if pod.state is PodState.STOPPED else pod.price
    return ListedPod(
        **vars(swept),
        provider=endpoint.name,
        state=pod.state,
        age_seconds=age and round(age),
        price_usd_per_hour=price,
        cost_usd=age and price and round(age * price / 3600, 4),
    )


def _ours(
    accounts: Accounts, endpoint: Endpoint, but: Collection[str]
) -> list[tuple[Pod, names.PodName]]:
    pods = (pod for pod in accounts.to(endpoint).pods() if pod.name not in but)
    return [(pod, name) for pod in pods if (name := names.read(pod.name))]


def _names_in_the_store() -> set[str]:
    with passing_over(StoreError):
        return {lease.name for run in Store().all() for lease in run.leases}
    return set()


def _lease_for(endpoint: Endpoint, pod: Pod, name: names.PodName) -> Lease:
    offer = Offer("", "", None, 0, 0)
    return Lease(pod.name, name.run, endpoint, offer, began=0, pod_id=pod.id, seen=True)


def _how_to_delete(pod: Pod) -> str:
    return f"`podguard cancel --discard {pod.id}` deletes it"
