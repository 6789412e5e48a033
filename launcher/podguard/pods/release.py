"""Ends a pod's bill, and has the provider confirm it. Every stop and every delete goes this way."""

from __future__ import annotations

from podguard_entrypoint.protocol import calls

from .. import providers
from ..model.lease import Lease
from ..providers.errors import NotNowError, ProviderError, RefusedError
from ..providers.provider import PodState
from ..system.safeguards import safeguard
from ..system.trace import passing_over
from .channel import AgentError, Channel, UnreachableError
from .pod import OTHER_KEY, LeasedPod, UnconfirmedError
from .pod_tree import listing_of

_TRIES_WITH_A_BAD_KEY = 4


def release(
    pod: LeasedPod, agent: Channel | None, *, keep_disk: bool, seconds: float | None = None
) -> bool:
    """Stop the pod, or delete it with its disk. Return whether it still exists.

    This changes the lease's bill and not its state, so it needs no store. Raises UnconfirmedError,
    which names the problem, if the provider does not confirm it within so many seconds.
    """
    if keep_disk and not pod.provider.capabilities.can_stop:
        raise UnconfirmedError(f"{pod.provider.title} cannot stop a pod and keep its disk")
    if keep_disk and agent:
        with passing_over(UnreachableError, AgentError):  # a stop may wipe all but the volume
            listing_of(agent, "moved-to-volume")
    problem = "it is still running" if keep_disk else "it is still listed"
    for number in pod.tries(seconds or pod.timeouts.delete):
        try:
            exists = _try_to_stop(pod) if keep_disk else _try_to_delete(pod)
        except ProviderError as error:
            problem = str(error)
            if not keep_disk:
                _ask_the_agent_instead(pod, agent, error)
                if isinstance(error, RefusedError) and number >= _TRIES_WITH_A_BAD_KEY:
                    break
            continue
        if exists is not None:
            pod.lease.stop_billing(pod.clock.now())
            return exists
    raise UnconfirmedError(problem)


def _try_to_stop(pod: LeasedPod) -> bool | None:
    """Return whether the pod exists, once it is stopped or gone, and None until then."""
    provider = pod.provider
    found = provider.get(pod.id, urgent=True)
    if found is None and pod.absence_is_certain():
        return False
    if found and found.state is PodState.FAILED:  # a host that comes back would bill again
        with passing_over(NotNowError):
            provider.stop(pod.id)
    if found and found.state in (PodState.STOPPED, PodState.FAILED):
        return True
    provider.stop(pod.id)
    return None


def _try_to_delete(pod: LeasedPod) -> bool | None:
    lease, provider = pod.lease, pod.provider
    if provider.delete(pod.id):
        lease.seen, lease.key_id = True, provider.key_id
    if _is_gone(pod):
        lease.secret = ""
        return False
    if not pod.has_same_key:
        raise UnconfirmedError(OTHER_KEY)
    return None


@safeguard("a delete is confirmed")
def _is_gone(pod: LeasedPod) -> bool:
    return pod.provider.get(pod.id, urgent=True) is None and pod.absence_is_certain()


def _ask_the_agent_instead(pod: LeasedPod, agent: Channel | None, error: ProviderError) -> None:
    """Have the pod delete itself, since its own key may still work."""
    pod.holder.doing("Deleting the pod", str(error))
    if agent:
        with passing_over(UnreachableError):
            agent.call(calls.Dismiss())
            pod.lease.key_id = None  # whichever key replaces this one will find the pod gone


def not_confirmed_gone(lease: Lease) -> str:
    """Return what is said of a pod after `delete` has failed."""
    if providers.capabilities(lease.endpoint).is_free:
        return "could not be confirmed gone"
    return "could not be confirmed gone and may still be billing"
