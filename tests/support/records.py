"""Records for tests of policy, which need no pod."""

from dataclasses import replace

from podguard.model.attempt import Attempt
from podguard.model.lease import Lease
from podguard.model.offer import Endpoint, Offer, Terms
from podguard.model.plan import Plan
from podguard.model.request import Request
from podguard.model.run import Run


def run_of(*, volume=None, **options):
    """Return the run `id`, whose request has these options."""
    plan = Plan(Request(**options), Endpoint("runpod"), Terms(volume=volume))
    return Run("id", replace(plan, timeout=plan.request.timeout or plan.timeout), 0)


def lease_of(holder="id", **facts):
    offer = Offer("a40", "NVIDIA A40", "sm_86", 48, 0.4)
    return Lease("name", holder, Endpoint("runpod"), offer, 0, **facts)


def attempt_of(lease=None, **facts):
    lease = lease or lease_of(pod_id="pod")
    return Attempt(lease.payer, 1, lease, **facts)
