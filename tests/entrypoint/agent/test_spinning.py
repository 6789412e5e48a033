"""Hangs that keep GPUs and CPUs busy, and the healthy jobs that look like them."""

import contextlib
import os
import sys

import pytest

from podguard_entrypoint.agent.usage import Reading, UsageTotals
from podguard_entrypoint.child import Child
from podguard_entrypoint.gate.probes.processes import Member, Work

SPINS = {"percent": 100, "memory_percent": 0, "memory": 10**10, "watts": 84, "power_limit": 300}
SPINS["ecc_errors"] = 0
RESTS = {**SPINS, "percent": 0, "watts": 55}
SAMPLES = 6
NAMES_ITSELF = """import os, time
print(os.environ.get("NAME", "pt_nccl_watchdg"), end="", file=open("/proc/self/comm", "w"))
print("{}", flush=True), time.sleep(600)"""


@pytest.fixture(scope="module")
def ranks():
    """The ids of real processes: ranks 0 and 1 of a group, one without a rank, and a loner."""
    with contextlib.ExitStack() as stack:
        variables = ({"LOCAL_RANK": "0"}, {"LOCAL_RANK": "1"}, {}, {"NAME": "python"})
        command = [sys.executable, "-c", NAMES_ITSELF]
        children = [stack.enter_context(Child(command, {**os.environ, **env})) for env in variables]
        assert [child.receive(60) for child in children] == [{}] * 4
        yield [child.pid for child in children]


def watched(ranks, gpus=(SPINS, SPINS), busy=(0, 1), pages=0, watts=(0,), written=0, **growing):
    """Return the usage after some samples, in each of which the counters named grow by so much."""
    totals = None
    for n in range(SAMPLES + 2):
        members = [
            Member(
                pid, "python", rank in busy, 1, 1, 1, 2.0 * n * (rank in busy), 0, 0, pages * n, 2
            )
            for rank, pid in enumerate(ranks)
        ]
        reading = Reading(
            2 * n,
            Work(2.0 * n * len(busy), 0, written * n, 0, 0),
            [
                {**gpu, "watts": gpu["watts"] and gpu["watts"] + watts[n % len(watts)]}
                for gpu in gpus
            ],
            wants_a_cpu=bool(busy),
            members=members,
            **{name: step * n for name, step in growing.items()},
        )
        totals = totals or UsageTotals(reading)
        if n:
            totals.add(reading)
    return totals.usage


@pytest.mark.parametrize(
    "hang",
    [
        {},
        {"busy": ()},
        {"busy": (1,), "gpus": (RESTS, SPINS)},
        {"busy": (0, 2)},
        {"watts": (0, 4, -3)},
        {"gpus": (SPINS, SPINS, {**RESTS, "memory": 0})},
    ],
    ids=["all spin", "the CPUs sleep", "one rank is stuck elsewhere", "spawn", "noise", "a spare"],
)
def test_a_hung_collective_counts(ranks, hang):
    usage = watched(ranks, **hang)
    assert (usage.hung_for, usage.still_for) == (2 * SAMPLES, 0)


@pytest.mark.parametrize(
    "healthy",
    [
        pytest.param({"gpus": (RESTS, SPINS), "busy": (1,), "written": 1}, id="a rank saves"),
        pytest.param({"gpus": (RESTS, SPINS), "busy": (1,), "sent": 10**6}, id="a rank uploads"),
        pytest.param({"gpus": (RESTS, SPINS)}, id="a rank computes on its CPU"),
        pytest.param({"gpus": (RESTS, SPINS), "busy": (0,)}, id="the same, and the other sleeps"),
        pytest.param({"gpus": (RESTS, SPINS), "busy": (2,)}, id="the same, under spawn"),
        pytest.param({"busy": (0, 1, 2)}, id="a helper computes"),
        pytest.param({"pages": 500}, id="a compiler"),
        pytest.param({"gpus": ({**SPINS, "percent": 30}, SPINS)}, id="a rank evaluates"),
        pytest.param({"gpus": ({**SPINS, "memory_percent": 1},) * 2}, id="a small model"),
        pytest.param({"gpus": ({**SPINS, "watts": 290},) * 2}, id="hashing in registers"),
        pytest.param({"watts": (0, 40)}, id="work in bursts"),
        pytest.param({"output": 1}, id="a job that prints"),
        pytest.param({"gpus": ({**SPINS, "watts": None},) * 2}, id="power cannot be read"),
        pytest.param({"gpus": ({**RESTS, "percent": None}, SPINS)}, id="use cannot be read"),
    ],
)
def test_a_healthy_look_alike_does_not(ranks, healthy):
    usage = watched(ranks, **healthy)
    assert (usage.hung_for, usage.spinning_for) == (0, 0)


@pytest.mark.parametrize("spare", [(), ({**RESTS, "memory": 0},)])
def test_on_one_gpu_it_may_be_a_long_kernel_and_is_only_pointed_out(ranks, spare):
    usage = watched(ranks, gpus=(SPINS, *spare), busy=(0,))
    assert (usage.hung_for, usage.spinning_for) == (0, 2 * SAMPLES)


def test_so_it_is_with_a_kernel_on_each_of_several_gpus_that_form_no_group(ranks):
    usage = watched(ranks[3:], busy=(0,))
    assert (usage.hung_for, usage.spinning_for) == (0, 2 * SAMPLES)
