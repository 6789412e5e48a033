"""Whole runs on a simulated Vast.ai whose hosts boot as 50 real ones did, with each --hedge."""

import math
import os
import statistics
import tempfile
from unittest import mock

from podguard.model.store import Store
from podguard.providers.sim.scenario import GpuSpec, HostSpec, ImageSpec
from podguard.service import launch
from podguard.supervisor.loop import supervise
from podguard.system.clock import Timeouts
from tests.support import write
from tests.support.boots import QuickClock
from tests.support.plans import quote_for
from tests.support.rentals import A40, settings_for, simulator

from .measuring import Row

# Seconds by rank, for an image of 1.3 GB. Reported were a median of 69, a 90th percentile of 226
# or 278 by the way of counting, four above 300, a mean of 130, and 107 as the 90th percentile of
# the first of two. The quickest is assumed, and the slowest follows from the mean.
RANKS = {1: 25, 25: 68, 26: 70, 35: 107, 45: 226, 46: 278, 47: 310, 50: 920}
STRIDE = 19  # pairs each host with another, evenly over all ranks


def boot_times():
    times = []
    for low, high in zip(RANKS, [*RANKS][1:], strict=False):
        step = (RANKS[high] - RANKS[low]) / (high - low)
        times += [RANKS[low] + step * n for n in range(high - low)]
    return [*times, RANKS[50]]


def measure():
    write({"job.py": ""})
    times = boot_times()
    pairs = [(first, times[(n * STRIDE + 9) % len(times)]) for n, first in enumerate(times)]
    off_wait, off_billed = summary(pairs, "--hedge", "off")
    for name, options, most in (("The default", (), 0.6), ("`--hedge 0`", ("--hedge", "0"), 0.45)):
        wait, billed = summary(pairs, *options)
        yield Row(
            f"{name}: 90th percentile to the job's start on Vast.ai; against `--hedge off`",
            f"{wait:.0f} s",
            f"{off_wait:.0f} s",
            f"{wait / off_wait:.2f} times as long",
            f"at most {most}",
            wait / off_wait <= most,
        )
        yield Row(
            "Its pods' mean time until then",
            f"{billed:.0f} s",
            f"{off_billed:.0f} s",
            f"{billed / off_billed:.2f} times as long",
            "" if options else "at most 1.15",
            bool(options) or billed / off_billed <= 1.15,
        )


def summary(pairs, *options):
    waits, billed = zip(*(one_run(boots, options) for boots in pairs), strict=True)
    return statistics.quantiles(waits, n=10)[-1], statistics.mean(billed)


def one_run(boots, options):
    """Return the seconds until the job starts, and for how many all pods have existed by then."""
    scenario = {
        "provider": "vast",
        "boot_seconds": math.inf,
        "gpus": (GpuSpec(A40, 0.4, hosts=(HostSpec(), HostSpec())),),
        "images": (ImageSpec(size_gb=1.3),),
    }
    with (
        simulator(**scenario) as cloud,
        tempfile.TemporaryDirectory() as state,
        mock.patch.dict(os.environ, settings_for(cloud) | {"PODGUARD_HOME": state}),
    ):
        clock = QuickClock(cloud, boots)
        launch.commit(quote_for(["job.py", *options], Store()), Store(), "id")
        began = clock.now()
        supervise("id", clock, Timeouts())
        run = Store().find("id")
        assert (run.conclusion.outcome, cloud.world.living) == ("succeeded", [])
        ends = {pod.id: pod.deleted + clock.skipped for pod in cloud.world.pods.values()}
        billed = sum(min(ends[pod], run.started) - since for pod, since in clock.created.items())
        return run.started - began, billed
