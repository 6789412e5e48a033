"""The project's files, its pins, the choice of offers, and the table of next steps."""

from dataclasses import replace
from pathlib import Path

import pytest

from podguard.images import guess
from podguard.job import variables
from podguard.model.attempt import Reason, Unknown
from podguard.model.lease import Charge
from podguard.model.offer import Endpoint, Offer, Terms
from podguard.model.plan import ExpectedSoftware, GpuFilter
from podguard.planning import cautions, ranking
from podguard.planning.constraints import Constraints
from podguard.planning.gpu_names import is_named
from podguard.providers.sim.scenario import cards
from podguard.supervisor.decisions import decide
from podguard_entrypoint.gate.facts import Build
from podguard_entrypoint.gate.tables import gpus, torch_builds
from tests.support import write
from tests.support.records import attempt_of, lease_of, run_of

INSTALLED = torch_builds.lookup("2.4.1+cu124", "linux-x86_64")


def offer(name, price=1.0, **more):
    card = cards()[name]
    return Offer(name, name, f"sm_{card['sm']}", card["vram_gb"], price, card["nickname"], **more)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_env_file_is_read_as_people_save_it(encoding):
    text = "# note\r\nexport A=\"two\r\nlines\"\r\nB = '$x # y' # note\r\n\r\nC=é#1\r\nD=\r\n"
    write({"env": text.encode(encoding)})
    assert variables.gather([Path("env")], ["E=a=b"]) == {
        "A": "two\nlines",
        "B": "$x # y",
        "C": "é#1",
        "D": "",
        "E": "a=b",
    }


@pytest.mark.parametrize(
    ("text", "torch"),
    [
        ("numpy\ntorchmetrics==1.0\n# torch==1.13.1", "unchanged"),
        ("torch", "unchanged"),
        ("torch>=2.1,<2.5", "unchanged"),
        ("torch==2.4.1", "unchanged"),
        ("torch == 2.7.1 ; python_version > '3'", "2.7.1+cu126"),
        ("torch>=2.7", "2.16.0+cu132"),
        ("--index-url https://download.pytorch.org/whl/cu128\ntorch~=2.8.0", "2.8.0+cu128"),
        ("pip install 'torch==2.9.1+cu130'", "2.9.1+cu130"),
        ("pip install -U torch", "2.16.0+cu132"),
        ("torch==2.99.0", None),
        ("torch @ https://example.invalid/torch.whl", None),
    ],
)
def test_which_torch_a_pin_installs(text, torch):
    pinned = guess.pinned_build(text, INSTALLED, "linux-x86_64")
    assert ("unchanged" if pinned is None else pinned.torch) == torch


def test_the_table_and_the_simulator_agree_on_every_runpod_id():
    in_the_table = {name: gpus.identify(name).arch for name in cards()}
    assert in_the_table == {n: offer(n).arch for n in cards()}


@pytest.mark.parametrize(
    ("name", "nicknames"),
    [
        ("h100", {"H100 SXM", "H100 PCIE", "H100 NVL"}),
        ("h100-sxm", {"H100 SXM"}),
        ("a100 80gb", {"A100 PCIE", "A100 SXM4"}),
        ("4080", {"RTX 4080"}),
        ("l40", {"L40"}),
        ("b300", {"B300"}),
        ("sm_100", {"B200"}),
        ("NVIDIA B300 SXM6 AC MIG 1g.34gb", {"B300 SXM6 AC MIG 1g.34gb"}),
    ],
)
def test_a_name_takes_its_models_and_no_others(name, nicknames):
    assert {each.nickname for each in map(offer, cards()) if is_named(each, name)} == nicknames


def test_sure_offers_come_before_doubtful_ones_and_traffic_counts():
    build = Build("2.0.1", (11, 8), targets=("sm_86", "compute_86"))
    constraints = Constraints(ExpectedSoftware("image", build=build, basis="read"), Terms())
    offers = [
        offer("NVIDIA H100 PCIe", 0.1),
        offer("NVIDIA A40", 0.4, traffic_cost=1.0),
        offer("NVIDIA L40", 0.5),
        offer("Tesla T4", 0.05),
    ]
    ranked = [
        (c.offer.nickname, c.obstacle is None)
        for c in ranking.rank(offers, GpuFilter(), constraints)
    ]
    assert ranked == [("L40", True), ("A40", True), ("H100 PCIE", True), ("Tesla T4", False)]


def next_step(reason, *, restartable=False, budget=None, times=1, **facts):
    run = run_of(restartable=restartable, budget=budget)
    attempt = attempt_of(reason=reason, **facts)
    run.attempts = [attempt] * times
    conclusion = decide(run, 0)
    return conclusion and conclusion.exit_code


def test_every_reason_has_a_next_step():
    again = {
        Reason.NO_CAPACITY,
        Reason.DECLINED,
        Reason.UNANSWERED,
        Reason.CUT_OFF,
        Reason.OVERPRICED,
        Reason.OUTBID,
        Reason.INTERRUPTED,
        Reason.POOR_HOST,
        Reason.NOT_NEEDED,
    }
    ends = {
        Reason.REFUSED: 87,
        Reason.SETUP_FAILED: 84,
        Reason.TIMEOUT: 86,
        Reason.IDLE: 86,
        Reason.BUDGET: 86,
        Reason.FINISHED: 0,
        Reason.QUEUED_TOO_LONG: 85,
        Reason.DEFECT: 1,
    }
    expected = dict.fromkeys({*again, Reason.LOST, Reason.REJECTED, Reason.CANCELLED}) | ends
    assert {reason: next_step(reason) for reason in Reason} == expected


def test_blame_losses_and_limits_decide_too():
    blames = ("gpu", "driver", "host", "image", "config")
    by_blame = [next_step(Reason.REJECTED, blame=blame) for blame in blames]
    assert by_blame == [None, None, None, 83, 84]
    after_a_loss = [next_step(Reason.LOST, job=Unknown(1), restartable=r) for r in (False, True)]
    assert after_a_loss == [85, None]
    assert [next_step(reason, times=5) for reason in (Reason.LOST, Reason.OUTBID)] == [85, None]
    half_an_hour = lease_of(pod_id="pod", price=1, bill=[Charge("id", 0, 1800)])
    assert next_step(Reason.OUTBID, times=2, budget=1, lease=half_an_hour) == 86


def test_the_worst_case_holds_although_every_move_restarts_the_timeout():
    limits = {"timeout": 3600, "boot_timeout": 0, "linger": 0, "max_attempts": 3}
    assert cautions.worst_case(run_of(**limits).plan, price=2) == 6
    assert cautions.worst_case(run_of(**limits, budget=5).plan, price=2) == 5


def test_the_worst_case_on_the_users_own_machine_costs_nothing():
    plan = replace(run_of().plan, endpoint=Endpoint("local"))
    assert cautions.worst_case(plan, price=2) == 0
