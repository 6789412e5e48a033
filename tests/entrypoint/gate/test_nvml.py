"""Our NVML calls, against a library that is compiled from NVIDIA's own header."""

import json
import sys

import pytest

from podguard_entrypoint.gate.facts import Gpu, Health, Host, Rental
from podguard_entrypoint.gate.rules.health import judge_host, judge_limits
from tests.support import ROOT, parts, run

pytestmark = pytest.mark.heavy

ASK = """\
import json
from podguard_entrypoint.gate.probes.nvml import Nvml
nvml, uuid = Nvml(), "GPU-00000000-0000-0000-0000-000000000100"
assert nvml.device("GPU-other") is None
print(json.dumps([nvml.health(uuid), nvml.use(nvml.device(uuid))]))
"""


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder, header = tmp_path_factory.mktemp("nvml"), parts.part("nvml/nvidia/*/include/nvml.h")
    options = ["-shared", "-fPIC", "-Werror", "-Wno-deprecated-declarations", "-I", header.parent]
    source = ROOT / "tests/support/nvml.c"
    done = run(parts.program("gcc"), *options, source, "-o", folder / "libnvidia-ml.so.1")
    assert done.returncode == 0, done.stderr

    def ask(**answers):
        env = {f"NVML_{name.upper()}": str(value) for name, value in answers.items()}
        done = run(sys.executable, "-c", ASK, env={**env, "LD_LIBRARY_PATH": str(folder)})
        health, use = json.loads(done.stdout)
        return Health(**health), use

    return ask


def problems(health):
    gpus = (Gpu("GeForce RTX 3090", "sm_86", memory=24 << 30, health=health),)
    findings = [*judge_host(Host(gpus), Rental(), {}), *judge_limits(gpus)]
    return [(each.status, each.message) for each in findings if each.status != "pass"]


def test_a_gpu_that_supports_nothing_is_unknown_and_not_faulty(ask):
    health, use = ask()
    assert not any(health)
    assert use == dict.fromkeys(("percent", "memory", "watts", "ecc_errors"))
    assert problems(health) == []


@pytest.mark.parametrize("memory_call", ["used", "used_v1"])
def test_every_figure_arrives_in_its_unit(ask, memory_call):
    sound = {"ecc": 0, "slowdown": 0, "prohibited": 0, "remap_failed": 0, "recovery": 0}
    power = {"enforced": 350_000, "default": 350_000, "drawn": 312_500}
    more = {"lanes": 8, "most_lanes": 16, "busy": 93, memory_call: 5 << 30}
    health, use = ask(**sound, **power, **more)
    assert use == {"percent": 93, "memory": 5 << 30, "watts": 312.5, "ecc_errors": 0}
    assert (health.power_limit, health.default_power_limit) == (350, 350)
    assert (health.pcie_width, health.max_pcie_width) == (8, 16)
    assert problems(health._replace(used_memory=0)) == []


@pytest.mark.parametrize(
    ("answers", "status", "words"),
    [
        ({"enforced": 200_000, "default": 350_000}, "warn", "capped at 200 of its 350 W"),
        ({"lanes": 1, "most_lanes": 16}, "warn", "1 of its 16 PCIe lanes"),
        *(({"slowdown": reason}, "warn", "slowed down") for reason in (1, 2, 3)),
        ({"retiring": 1}, "warn", "will retire"),
        ({"ecc": 1 << 33}, "fail", f"{1 << 33} uncorrected"),
        ({"remap_failed": 1}, "fail", "could not remap"),
        ({"recovery": 1}, "fail", "asks for a reset"),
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
