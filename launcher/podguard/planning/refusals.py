"""Which of a run's providers are still worth asking for a pod, after those that gave none."""

from __future__ import annotations

from itertools import takewhile

from ..providers.registration import Endpoint
from ..records.attempt import Attempt, Reason
from ..records.run import Run

_UNANSWERED_IN_A_ROW = 3
_DECLINES_IN_A_ROW = 8


def providers_left(run: Run) -> list[Endpoint]:
    """Return the providers that have neither refused the account nor stopped answering.

    Only refusals since the run's last pod count: a balance may have been topped up meanwhile.
    """
    return [endpoint for endpoint in run.spec.endpoints if not dropped_by(run, endpoint)]


def dropped_by(run: Run, endpoint: Endpoint) -> Attempt | None:
    """Return the attempt after which a provider is no longer asked, if there is one."""
    tries = _since_the_last_pod(run, endpoint)
    unanswered = [*takewhile(lambda attempt: attempt.reason is Reason.UNANSWERED, tries)]
    is_refused = bool(tries) and tries[0].reason in (Reason.REFUSED, Reason.REJECTED)
    return tries[0] if is_refused or len(unanswered) >= _UNANSWERED_IN_A_ROW else None


def keeps_declining(run: Run, endpoint: Endpoint) -> bool:
    """Whether so many creates in a row were declined that no more are worth trying.

    A market of single machines has no last offer, so some refusals in a row stand for all.
    """
    latest = _since_the_last_pod(run, endpoint)[:_DECLINES_IN_A_ROW]
    return len(latest) == _DECLINES_IN_A_ROW and all(
        attempt.reason is Reason.DECLINED
        and attempt.lease.offer.machine
        and attempt.lease.began >= run.offers_valid_from
        for attempt in latest
    )


def _since_the_last_pod(run: Run, endpoint: Endpoint) -> list[Attempt]:
    """Return the attempts at a provider since the run last had a pod, the latest first."""
    since = takewhile(lambda attempt: not attempt.lease.pod_id, reversed(run.attempts))
    return [attempt for attempt in since if attempt.lease.endpoint == endpoint]
