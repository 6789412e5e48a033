"""Our NVML calls, against a library that is compiled from NVIDIA's own header."""

import json
import sys

import pytest

from podguard_entrypoint.gate.facts import Gpu, Health, Host, Rental
from podguard_entrypoint.gate.rules.health import judge_host, judge_readings
from tests.support import ROOT, cases, parts, run

pytestmark = pytest.mark.heavy

ASK = """\
import json
from podguard_entrypoint.gate.probes.nvml import Nvml
nvml, uuid = Nvml(), "GPU-00000000-0000-0000-0000-000000000100"
assert nvml.device("GPU-other") is None
print(json.dumps([nvml.health(uuid), nvml.use(nvml.device(uuid))]))
"""


GATE = """\
import json
from podguard_entrypoint.gate.facts import Rental
from podguard_entrypoint.gate.probes.host import HostProbe
from podguard_entrypoint.gate.rules import health
probe, rental = HostProbe(60), Rental(1, float(input()))
host = probe.result()
readings = [probe.healths(host.gpus) for _ in range(3)]
found = [*health.judge_host(host, rental, {}), *health.judge_readings(host, readings, rental)]
print(json.dumps([(f.check, "poor" if f.is_poor else f.status) for f in found]))
"""


@pytest.fixture(scope="module")
def answering(tmp_path_factory):
    """Return the variables under which the compiled libraries give some answers."""
    folder, header = tmp_path_factory.mktemp("nvml"), parts.part("nvml/nvidia/*/include/nvml.h")
    options = ["-shared", "-fPIC", "-Werror", "-Wno-deprecated-declarations", "-I", header.parent]
    options += ["-I", parts.cuda_tool("nvcc").parents[1] / "include"]
    source = ROOT / "tests/support/nvml.c"
    done = run(parts.program("gcc"), *options, source, "-o", folder / "libnvidia-ml.so.1")
    assert done.returncode == 0, done.stderr
    (folder / "libcuda.so.1").symlink_to("libnvidia-ml.so.1")

    def variables(**answers):
        env = {f"NVML_{n.upper()}": str(value) for n, value in answers.items() if value is not None}
        return {**env, "LD_LIBRARY_PATH": str(folder)}

    return variables


@pytest.fixture
def ask(answering):
    def ask(**answers):
        health, use = json.loads(run(sys.executable, "-c", ASK, env=answering(**answers)).stdout)
        return Health(**health), use

    return ask


def findings_on(health, under_load=None):
    host = Host((Gpu("GeForce RTX 3090", "sm_86", memory=24 << 30, health=health),))
    readings = [[each] for each in under_load or [health] * 3]
    found = [*judge_host(host, Rental(), {}), *judge_readings(host, readings, Rental())]
    return [each for each in dict.fromkeys(found) if each.status != "pass"]


def problems(health):
    return [(each.status, each.message) for each in findings_on(health)]


def test_a_gpu_that_supports_nothing_is_unknown_and_not_faulty(ask):
    health, use = ask()
    assert not any(health)
    assert use == dict.fromkeys(use)
    assert problems(health) == []


@pytest.mark.parametrize("memory_call", ["used", "used_v1"])
def test_every_figure_arrives_in_its_unit(ask, memory_call):
    sound = {"ecc": 0, "slowdown": 0, "prohibited": 0, "remap_failed": 0, "recovery": 0}
    power = {"enforced": 350_000, "default": 350_000, "drawn": 312_500}
    more = {"lanes": 8, "most_lanes": 16, "busy": 93, memory_call: 5 << 30}
    health, use = ask(**sound, **power, **more)
    of_power = {"watts": 312.5, "power_limit": 350}
    assert use == {
        "percent": 93,
        "memory_percent": 7,
        "memory": 5 << 30,
        "ecc_errors": 0,
        **of_power,
    }
    assert (health.power_limit, health.default_power_limit) == (350, 350)
    assert (health.pcie_width, health.max_pcie_width) == (8, 16)
    assert problems(health._replace(used_memory=0)) == []


@pytest.mark.parametrize(
    ("answers", "status", "words"),
    [
        ({"enforced": 200_000, "default": 350_000}, "warn", "capped at 200 of its 350 W"),
        ({"lanes": 1, "most_lanes": 16}, "warn", "1 of its 16 PCIe lanes"),
        *(({"slowdown": reason}, "warn", "slowed down") for reason in (1, 2, 3, 4)),
        ({"retiring": 1}, "warn", "will retire"),
        ({"ecc": 1 << 33}, "fail", f"{1 << 33} uncorrected"),
        ({"remap_failed": 1}, "fail", "could not remap"),
        ({"recovery": 1}, "fail", "asks for a reset"),
        ({"recovery": 5}, "warn", "NVLink to other machines"),
        ({"prohibited": 1}, "fail", "no computing"),
        ({"lost": 1}, "fail", "fallen off the bus"),
    ],
)
def test_each_signal_is_understood(ask, answers, status, words):
    ((found, message),) = problems(ask(**answers)[0])
    assert found == status
    assert words in message


@pytest.mark.parametrize(
    "answers", [{"enforced": 200_000}, {"enforced": 280_000, "default": 350_000}, {"lanes": 1}]
)
def test_half_an_answer_or_a_mild_cap_is_no_complaint(ask, answers):
    assert problems(ask(**answers)[0]) == []


def test_full_use_without_any_process_is_no_use(ask):
    assert [ask(busy=100, used=used)[1]["percent"] for used in (0, 1 << 29)] == [0, 100]


@pytest.mark.parametrize(
    ("idle", "under_load", "is_poor"),
    [
        (0x80, [0, 0, 0], True),
        (0x1, [0x1, 0x20, 0x24], True),
        (0x1, [0x8, 0x8, 0x8], True),
        (0x8, [0x8, 0x4, 0x4], False),
        (0x21, [0x21, 0x4, 0x4], False),
    ],
    ids=["a brake", "heat", "a lasting slowdown", "a clock change", "heat at rest"],
)
def test_a_slowdown_counts_if_it_lasts(idle, under_load, is_poor):
    readings = [Health(throttle_reasons=bits) for bits in (*under_load, 0)]
    found = findings_on(Health(throttle_reasons=idle), readings)
    assert [finding.is_poor for finding in found] == [True] * is_poor


def test_a_link_that_widens_under_load_is_no_complaint():
    narrow, wide = (Health(pcie_width=lanes, max_pcie_width=16) for lanes in (1, 16))
    assert findings_on(narrow, [narrow, wide, narrow]) == []


def test_an_ecc_error_that_the_load_has_caused_is_the_hosts():
    sound, damaged = Health(uncorrected_ecc=0), Health(uncorrected_ecc=1)
    (finding,) = findings_on(sound, [sound, damaged])
    assert (finding.status, finding.blame) == ("fail", "host")


@pytest.mark.parametrize("card", cases("cards"), ids=lambda card: card["name"])
def test_what_real_cards_have_answered(answering, card):
    def scaled(key, factor):
        return None if card.get(key) is None else int(card[key] * factor)

    env = answering(
        name=card["name"],
        total=(card["total_mib"] - card.get("reserved_mib", 0)) << 20,
        used=card["used_mib"] << 20,
        enforced=scaled("power_limit_w", 1000),
        default=scaled("default_power_limit_w", 1000),
        lanes=card.get("pcie_width"),
        most_lanes=card.get("max_pcie_width"),
        reasons=card["throttle_reasons"],
        ecc=card.get("volatile_uncorrected_ecc"),
        rows=card.get("remapped_uncorrectable"),
        pending=int(card.get("remap_pending") == "Yes"),
        remap_failed={"No": 0, None: None}[card.get("remap_failed")],
        recovery={"None": 0, None: None}[card.get("recovery_action")],
    )
    done = run(sys.executable, "-c", GATE, env=env, input=str(card["total_mib"] // 1024))
    found = {tuple(pair) for pair in json.loads(done.stdout) if pair[1] != "pass"}
    is_idle = card["used_mib"] <= 2048
    expected = {
        ("throttling", "poor"): card["throttle_reasons"] in (0x88, 0xA4),
        ("remap", "poor"): card.get("remap_pending") == "Yes",
        ("power", "warn"): card["file"] == "rtx-3090-v12.xml",
    }
    found = {pair for pair in found if is_idle or pair[0] != "vram"}
    assert found == {pair for pair, applies in expected.items() if applies}
