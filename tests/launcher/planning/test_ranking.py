"""Which offer comes first: Vast.ai's filters, floors for the machine, and --prefer."""

import pytest

from podguard import data
from podguard.planning import ranking
from podguard.providers.sim.scenario import GpuSpec, HostSpec, cards
from tests.support.plans import dry_run
from tests.support.rentals import A40, RTX_4090, podguard, podguard_json, run_job

H100, L4 = "NVIDIA H100 80GB HBM3", "NVIDIA L4"
COMMAND = ("--", "true")
DOUBTFUL = [
    (HostSpec(reliability=0.8), "a reliability of 80.0%"),
    (HostSpec(megabits=40), "a line of 40 Mb/s"),
    (HostSpec(contract_hours=3), "a contract that ends in 3h"),
    (HostSpec(datacenter="CN"), "a place (CN) from which the image may be out of reach"),
]


def beside_a_dearer_one(cloud, *hosts):
    gpus = (GpuSpec(A40, 0.4, hosts=hosts), GpuSpec(RTX_4090, 0.9, hosts=(HostSpec(),)))
    return cloud(provider="vast", gpus=gpus)


@pytest.mark.parametrize(("host", "doubt"), DOUBTFUL)
def test_a_doubtful_host_is_only_the_last_resort(cloud, host, doubt):
    beside_a_dearer_one(cloud, host)
    plan, last_resort = dry_run(*COMMAND), dry_run("--gpu", "a40", *COMMAND)
    assert (plan.gpus, last_resort.gpus) == (["RTX 4090"], ["A40"])
    assert "loosened" not in plan.text
    assert f"the filters are loosened: this one has {doubt}." in last_resort.text


def test_the_gravest_doubt_is_the_last_to_be_put_up_with(cloud):
    beside_a_dearer_one(cloud, *(host for host, _ in DOUBTFUL[::-1]))
    doubts = [offer["doubts"][0] for offer in dry_run("--gpu", "a40", *COMMAND).offers]
    assert doubts[2:] == [doubt for _, doubt in DOUBTFUL[2:]]


@pytest.mark.parametrize(
    ("limits", "capped"),
    [([125, 350, 350], [125]), ([125, 200, 210, 350], [125, 200, 210]), ([300] * 7 + [480], [])],
)
def test_cards_with_far_less_power_than_others_of_their_model_go_last(cloud, limits, capped):
    hosts = tuple(HostSpec(watts=watts) for watts in limits)
    frugal = GpuSpec("NVIDIA L4", 0.5, hosts=(HostSpec(watts=72),))
    cloud(provider="vast", gpus=(GpuSpec(A40, 0.4, hosts=hosts), frugal))
    doubts = [offer["doubts"] for offer in dry_run(*COMMAND).offers]
    last = [[f"a GPU capped at {watts} W, where others have 350 W"] for watts in capped]
    assert doubts == [[]] * (len(limits) + 1 - len(capped)) + last


def test_doubtful_hosts_do_not_fill_the_search_and_gpus_lists_both(cloud):
    beside_a_dearer_one(cloud, *[HostSpec(datacenter="CN")] * 70)
    assert dry_run(*COMMAND).gpus == ["RTX 4090"]
    assert {offer["gpu"] for offer in podguard_json("gpus")["offers"]} == {"A40", "RTX 4090"}


@pytest.mark.parametrize(
    ("host", "options"),
    [
        (HostSpec(contract_hours=3), ["--timeout", "1h"]),
        (HostSpec(datacenter="CN"), ["--region", "cn"]),
    ],
)
def test_a_doubt_depends_on_the_job(cloud, host, options):
    beside_a_dearer_one(cloud, host)
    first = dry_run(*options, *COMMAND).offers[0]
    assert (first["gpu"], first["doubts"]) == ("A40", [])


@pytest.mark.slow
def test_a_run_on_a_doubtful_host_warns_and_its_table_parts_rent_from_traffic(cloud):
    beside_a_dearer_one(cloud, HostSpec(reliability=0.8))
    done = run_job("", "--gpu", "a40")
    (attempt,) = done.report["attempts"]
    assert "podguard: No better host is on offer" in done.stderr
    header, row = (line.split() for line in done.stderr.splitlines()[-3:-1])
    rent, traffic, cost = (float(word.lstrip("$")) for word in row[-3:])
    assert header[-3:] == ["RENT", "TRAFFIC", "COST"]
    assert (traffic, rent + traffic) == pytest.approx((attempt["traffic_usd"], cost), abs=2e-4)
    assert 0 < rent < traffic


def test_floors_that_no_host_meets_are_named(cloud):
    cloud(provider="vast")
    why = dry_run("--min-ram", "500", "--min-cpus", "64", *COMMAND).why
    assert (why.exit_code, "--min-ram 500 and --min-cpus 64" in why.message) == (85, True)


@pytest.mark.parametrize("provider", ["runpod", "vast"])
@pytest.mark.parametrize(
    ("prefer", "order"),
    [("price", "L4 4090 H100"), ("value", "4090 H100 L4"), ("speed", "H100 4090 L4")],
)
def test_prefer(cloud, provider, prefer, order):
    prices = {L4: 0.45, RTX_4090: 0.6, H100: 2.9}
    gpus = tuple(GpuSpec(gpu, price, hosts=(HostSpec(),)) for gpu, price in prices.items())
    cloud(provider=provider, gpus=gpus)
    plan = dry_run("--prefer", prefer, "--max-price", "3", *COMMAND)
    assert all(word in gpu for word, gpu in zip(order.split(), plan.gpus, strict=True))
    assert ("an estimate from vendors' figures" in plan.text) == (prefer != "price")
    assert len(dry_run("--prefer", prefer, *COMMAND).gpus) == 2


def test_the_fastest_is_found_behind_a_whole_search_of_cheaper_ones(cloud):
    cloud(provider="vast", gpus=(GpuSpec(L4, 0.2, hosts=(HostSpec(),) * 70), GpuSpec(H100, 1.9)))
    assert dry_run("--prefer", "speed", *COMMAND).gpus[0] == "H100 SXM"
    assert "H100" in podguard("gpus", "--prefer", "speed").stdout.splitlines()[1]


def test_both_providers_names_for_a_card_have_one_speed_and_a_slice_has_none():
    for name, card in cards().items():
        speed = ranking.estimate(name)
        assert speed == ranking.estimate(card["nickname"]), name
        assert (speed is None) == ("MIG" in name), name
    assert [ranking.estimate(name) for name in ("RTX 4090", "RTX 4080 laptop", "X9")] == [
        1,
        None,
        None,
    ]


def test_every_figure_has_a_source():
    table = data.load("gpu_speeds")
    assert {row["source"] for row in table["gpus"]} <= table["sources"].keys()


@pytest.mark.parametrize(
    "options",
    [
        *("--min-ram lots", "--min-cpus 0", "--min-download -1", "--min-download 5Mbit"),
        *("--prefer cheap", "--idle-timeout 0", "--provider runpod,lambda", "--provider ,"),
        "--provider sim,vast",
    ],
)
def test_a_bad_value_names_its_option(options):
    done = podguard("run", *options.split(), *COMMAND)
    assert (done.returncode, options.split()[0] in done.stderr) == (2, True)
