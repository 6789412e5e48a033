"""A run may wait for more than one pod. The first to answer does the work."""

import pytest

from podguard.model.store import Store
from podguard.pods.pod import Accounts
from podguard.providers.sim.scenario import GpuSpec, HostSpec
from podguard.service import launch
from podguard.supervisor import emergency
from podguard.supervisor.context import RunContext
from podguard.supervisor.loop import supervise
from podguard.supervisor.phases import rental
from podguard.system.clock import Clock
from tests.support import write
from tests.support.plans import quote_for
from tests.support.rentals import A40, RTX_4090, TIMEOUTS, attempts, podguard, results

JOB = "print('once'); open('result', 'w').write('x')"


def rent_both(cloud, stuck):
    """Begin the run `id` with two pods, of which one never starts."""
    hosts = {stuck: {"hosts": (HostSpec(fault="never-starts"),)}}
    simulator = cloud(gpus=[GpuSpec(name, 0.4, **hosts.get(name, {})) for name in (A40, RTX_4090)])
    write({"job.py": JOB})
    quote = quote_for(["job.py"], Store())
    context = RunContext(launch.commit(quote, Store(), "id"), Store(), Accounts(Clock(), TIMEOUTS))
    for candidate in sorted(quote.usable, key=lambda each: each.offer.gpu):
        rental.create(context, candidate, context.constraints()[0])
    return simulator


@pytest.mark.parametrize(
    ("stuck", "reasons"),
    [(A40, ["not-needed", "finished"]), (RTX_4090, ["finished", "not-needed"])],
)
def test_the_other_pod_is_deleted_and_not_blamed(cloud, stuck, reasons):
    simulator = rent_both(cloud, stuck)
    supervise("id", Clock(), TIMEOUTS)
    assert Store().find("id").conclusion.outcome == "succeeded"
    assert (attempts("reason"), attempts("blame")) == (reasons, [None, None])
    assert not simulator.world.living
    assert results() == {"result": b"x"}
    assert podguard("logs", "id").stdout == "once\n"


def test_without_a_store_the_bills_of_both_are_ended(cloud):
    simulator = rent_both(cloud, A40)
    emergency.cancel(Store().find("id"), Accounts(Clock(), TIMEOUTS), discard=True)
    assert not simulator.world.living
