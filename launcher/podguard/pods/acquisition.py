"""Creates a pod, and finds out what became of a create call that was not answered."""

from __future__ import annotations

import secrets

from ..model.lease import LeaseState
from ..model.offer import Terms
from ..providers.errors import ProviderError, UnclearCreateError
from ..providers.provider import Pod, PodRequest
from ..system.safeguards import safeguard
from ..system.trace import passing_over
from . import start_command
from .pod import LeasedPod, UnconfirmedError


def prepare(
    pod: LeasedPod, image: str, terms: Terms, loader: start_command.LoaderSettings
) -> PodRequest:
    """Give a new lease its secrets, and return the request for its pod."""
    lease, provider = pod.lease, pod.provider
    pem, lease.fingerprint = (
        start_command.new_certificate() if provider.capabilities.needs_certificate else (None, None)
    )
    lease.secret, lease.key_id = secrets.token_urlsafe(32), provider.key_id
    termination = provider.self_termination() if provider.capabilities.ends_itself else None
    env = start_command.variables(loader, lease.secret, pem, termination)
    return PodRequest(
        name=lease.name,
        image=image,
        offer=lease.offer,
        terms=terms,
        command=start_command.start_command(),
        env=env | provider.pod_env(),
        min_cuda=lease.min_cuda,
        run=lease.payer,
    )


def create(pod: LeasedPod, request: PodRequest) -> None:
    """Rent the pod, or raise the provider's error.

    After an UnclearCreateError the pod may exist all the same, and `recover` finds out.
    """
    record_intent(pod)
    pod.holder.doing(f"Asking for {request.offer.gpu}")
    try:
        created = pod.provider.create(request)
    except UnclearCreateError as error:
        pod.lease.create_error = f"{error}."
        raise
    _adopt(pod, created, billed_from=pod.clock.now())


@safeguard("intent before create")
def record_intent(pod: LeasedPod) -> None:
    """Save the pod's name before creating it, so that no crash can lose the pod."""
    pod.holder.save()


def recover(pod: LeasedPod) -> bool:
    """Look for the pod by its name, and return whether there is one.

    Raises UnconfirmedError if the provider cannot be asked.
    """
    lease, clock, timeouts = pod.lease, pod.clock, pod.timeouts
    pod.holder.doing("Looking for the pod")
    lease.answered, began = clock.now(), clock.awake()
    lag = 0 if pod.provider.capabilities.answers_at_once else timeouts.listing_lag
    while True:
        waited = clock.awake() - began
        with passing_over(ProviderError):
            if found := pod.look():
                _adopt(pod, found, billed_from=lease.began)
                return True
            if waited >= lag:
                lease.late_pod_until = clock.now() + (timeouts.late_pod if lag else 0)
                return False
        if waited >= lag + timeouts.delete:
            billing = "" if pod.provider.capabilities.is_free else " and be billing"
            raise UnconfirmedError(
                f"A pod named {lease.name} may exist{billing}, but "
                f"{pod.provider.title} cannot be asked. Run `podguard sweep` once it can."
            )
        clock.sleep(timeouts.retry * 3)


def leave_queue(pod: LeasedPod) -> None:
    """Record that the provider has found a machine, from which time the pod bills."""
    pod.lease.start_billing(pod.clock.now())
    pod.move(LeaseState.BOOTING)


def _adopt(pod: LeasedPod, found: Pod, billed_from: float) -> None:
    lease = pod.lease
    lease.pod_id, lease.answered = found.id, pod.clock.now()
    lease.address, lease.region, lease.host_cuda = found.address, found.region, found.cuda
    lease.price = found.price or lease.offer.price
    if pod.provider.capabilities.queues:
        pod.move(LeaseState.QUEUED)
    else:
        lease.start_billing(billed_from)
        pod.move(LeaseState.BOOTING)
