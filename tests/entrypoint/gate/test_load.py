"""The card under load: what is found, how much is taken, and what the speed means."""

import sys
import time

import pytest

from podguard_entrypoint.gate.check import Options, run_gate
from podguard_entrypoint.gate.facts import GIB, Gpu, Health, Host, Needs, Rental
from podguard_entrypoint.gate.kernels import load
from podguard_entrypoint.gate.kernels.steps import Step, StepOutcome, WrongResultError
from podguard_entrypoint.gate.report import conclude
from podguard_entrypoint.gate.rules.health import is_shared
from podguard_entrypoint.gate.rules.smoke import is_out_of_memory, judge_smoke
from podguard_entrypoint.gate.rules.speed import judge_speed, tflops_in
from podguard_entrypoint.gate.tables import gpus
from podguard_entrypoint.gate.tables import load as table
from tests.support import cases, parts, run, write
from tests.support.machines import card, environment, gate

RENTED = {"RUNPOD_POD_ID": "pod", "PODGUARD_ON_FAIL": "exit"}
RTX_4090 = Gpu("NVIDIA GeForce RTX 4090", "sm_89")
CAPPED = RTX_4090._replace(health=Health(power_limit=300, default_power_limit=450))
OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 MiB"


def with_torch(*arguments, env=(), **settings):
    return gate("--python", parts.cuda_python(), *arguments, env={**card(**settings), **dict(env)})


def without_torch(*arguments, env=(), **settings):
    return gate(
        "--python", environment("env", {}), *arguments, env={**card(**settings), **dict(env)}
    )


def checks(verdict, status):
    return [each["check"] for each in verdict.with_status(status) if each["check"] != "workspace"]


class PaperCard:
    """Keeps only account of what is asked of it, at an H100's speeds."""

    has_own_memory = True

    def __init__(self, free, monkeypatch, can_be_had=None):
        self.free, self.can_be_had = free, can_be_had or free
        self.seconds = self.taken = self.side = self.products = 0
        self.differs = False
        monkeypatch.setattr(load, "perf_counter", lambda: self.seconds)

    def free_memory(self):
        return self.free

    def synchronize(self):
        self.seconds += 1e-5

    def has_differed(self):
        differs, self.differs = self.differs, False
        return differs

    def matmul(self, side):
        def multiply(count):
            assert count % 2
            self.seconds += count * 2 * side**3 / 700e12
            self.side, self.products = side, self.products + count

        return multiply, 2 * side**3

    def allocate(self, size):
        if self.taken + size > self.can_be_had:
            raise MemoryError
        self.taken += size
        return {"size": size}

    allocate_on_the_host = staticmethod(lambda size: {"size": size, "rate": 50e9})

    def fill(self, block, seed):
        block["seed"] = seed
        self.seconds += 2 * block["size"] / 2.5e12

    def compare(self, block, seed):
        self.differs |= block["seed"] != seed
        self.seconds += 5 * block["size"] / 2.5e12

    def copy(self, target, source):
        target["seed"] = source["seed"]
        self.seconds += source["size"] / source.get("rate", target.get("rate", 1.25e12))


def test_a_rented_card_is_filled_and_timed_in_about_three_seconds(monkeypatch):
    paper = PaperCard(79 * GIB, monkeypatch)
    under_load = load.Load(paper, is_shared=False)
    matmul, memory = under_load.large_matmul(), under_load.memory()
    assert (paper.side, memory["gib"]) == (8192, pytest.approx(0.8 * 79, abs=0.25))
    figures = (matmul["tflops"], memory["gb_per_s"], under_load.host_copy()["gb_per_s"])
    assert figures == pytest.approx((700, 2500, 50), rel=0.01)
    assert 2 < paper.seconds < 3


@pytest.mark.parametrize(("shared", "has_own_memory"), [(True, True), (False, False)])
def test_little_is_taken_of_memory_that_others_need(monkeypatch, shared, has_own_memory):
    paper = PaperCard(79 * GIB, monkeypatch)
    paper.has_own_memory = has_own_memory
    under_load = load.Load(paper, is_shared=shared)
    under_load.large_matmul(), under_load.memory()
    assert (paper.side, paper.taken) == (4096, 256 << 20)


def test_memory_that_runs_out_on_the_way_only_makes_the_pattern_smaller(monkeypatch):
    paper = PaperCard(79 * GIB, monkeypatch, can_be_had=10 * GIB)
    assert 9 < load.Load(paper, is_shared=False).memory()["gib"] < 10


def test_a_card_that_finds_no_difference_in_anything_is_found_out(monkeypatch):
    paper = PaperCard(GIB, monkeypatch)
    paper.has_differed = lambda: False
    with pytest.raises(WrongResultError, match="two different patterns"):
        load.Load(paper, is_shared=False).memory()


@pytest.mark.parametrize(
    ("rental", "used_here", "expected"),
    [
        (Rental(), False, False),
        (Rental(), True, True),
        (Rental(fresh=False), False, True),
        (Rental(is_own=True), False, True),
        (None, False, True),
    ],
)
def test_only_a_new_pod_is_the_gates_alone(rental, used_here, expected):
    assert is_shared(Host(used_here=used_here), rental) == expected


@pytest.mark.heavy
def test_no_partial_sum_of_the_full_matmul_leaves_what_fp16_holds_exactly():
    """Whichever stretch of terms cuBLAS adds up first, even on top of a whole product."""
    code = """if True:
        import torch
        from podguard_entrypoint.gate.kernels import load, torch_card
        for side in (load.SIDE, load.SIDE // 2):
            rows, columns = torch_card.TorchCard.operands(torch, side)
            sums = [(row * columns).cumsum(1) for row in rows]
            print(max(int((s.amax(1) - s.amin(1) + s[:, -1].abs()).max()) for s in sums))"""
    largest = run(parts.cuda_python(), "-c", code).stdout.split()
    assert [200 < int(each) <= 2048 for each in largest] == [True, True]


@pytest.mark.heavy
def test_a_matmul_of_many_tiles_matches_on_a_healthy_card():
    assert "smoke.large_matmul" in checks(with_torch(side=512), "pass")


def test_so_does_that_of_the_driver():
    assert "smoke.large_matmul" in checks(without_torch(side=256), "pass")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ("ecc-under-load", "smoke.large_matmul", "memory is damaged"),
        ("nan-under-load", "smoke.large_matmul", "gave wrong results"),
        ("bad-memory", "smoke.memory", "differs from what was written"),
        ("wrong-once", "smoke.matmul", "silent corruption"),
    ],
)
def test_one_wrong_result_or_uncorrected_error_is_the_hosts(fault, check, words):
    verdict = with_torch(fault=fault, broken_mark="mark")
    assert (verdict.exit_code, checks(verdict, "fail")[0]) == (82, check), verdict
    assert words in verdict.text


@pytest.mark.parametrize(
    ("fault", "check"), [("ecc-under-load", "smoke.large_matmul"), ("bad-memory", "smoke.memory")]
)
def test_a_job_without_torch_gets_a_card_that_was_loaded_too(fault, check):
    verdict = without_torch(fault=fault)
    assert (verdict.exit_code, checks(verdict, "fail")[0]) == (82, check), verdict


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("kernel", "rental", "blame"),
    [("addmm_", Rental(), None), ("matmul", None, None), ("matmul", Rental(), "config")],
)
def test_running_out_of_memory_is_no_fault_of_a_shared_card_or_of_the_load(
    monkeypatch, kernel, rental, blame
):
    for name, value in card(errors={kernel: OUT_OF_MEMORY}).items():
        monkeypatch.setenv(name, value)
    report = run_gate(Options(python=str(parts.cuda_python()), rental=rental))
    assert report.blame == blame
    assert any("too little free memory" in each.message for each in report.findings) == (not blame)


@pytest.mark.parametrize(("used", "expected"), [(23, True), (1, False)])
def test_a_cublas_that_does_not_start_on_a_crowded_card_has_run_out_too(used, expected):
    outcome = StepOutcome(Step("matmul"), "error", "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED")
    gpu = RTX_4090._replace(memory=24 * GIB, health=Health(used_memory=used * GIB))
    assert is_out_of_memory(outcome, gpu) == expected


@pytest.mark.heavy
def test_where_fp16_is_broken_and_allowed_the_load_does_without_it():
    error = "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx`"
    errors = {f"{kernel} torch.float16": error for kernel in ("matmul", "addmm_")}
    verdict = with_torch("--allow", "smoke.fp16", errors=errors)
    assert (verdict.exit_code, checks(verdict, "warn")) == (0, ["smoke.fp16"]), verdict
    assert "smoke.large_matmul" in checks(verdict, "pass")


@pytest.mark.heavy
def test_only_on_amd_may_a_product_miss_by_a_little():
    code = """if True:
        import torch, types
        from podguard_entrypoint.gate.kernels.torch_card import TorchCard
        torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(major=11, minor=0)
        add = torch.Tensor.addmm_
        for torch.version.hip, miss in ((None, 0.001), ("7.0", 0.001), ("7.0", 1)):
            torch.Tensor.addmm_ = lambda *given, **options: add(*given, **options).add_(miss)
            card = TorchCard(torch, "cpu")
            card.matmul(64)[0](1), print(card.has_differed())"""
    assert run(parts.cuda_python(), "-c", code).stdout.split() == ["True", "False", "True"]


@pytest.mark.parametrize(("first", "status"), [("hang", "warn"), ("wrong", "fail")])
def test_a_failure_that_does_not_repeat_is_never_passed_over(first, status):
    step = Step("bf16")
    second = StepOutcome(step, "ok", earlier=StepOutcome(step, first))
    assert next(judge_smoke([second], Needs(opaque=False))).status == status


def test_a_load_that_this_torch_cannot_express_refuses_nothing():
    outcome = StepOutcome(Step("memory"), "error", "AttributeError: no mem_get_info")
    assert [finding.status for finding in judge_smoke([outcome], Needs())] == ["warn"]


@pytest.mark.parametrize("settings", [{"fault": "memory-cached"}, {"fault": "memory-taken"}])
def test_memory_that_is_only_cached_or_is_being_freed_is_no_fault(settings):
    verdict = without_torch(env=RENTED, freed_at=time.time() + 3, **settings)
    assert (verdict.exit_code, checks(verdict, "warn")) == (0, []), verdict


def test_an_nvml_that_hangs_is_a_warning():
    verdict = without_torch(fault="nvml-hang", env={"PODGUARD_STEP_TIMEOUT": "16s"})
    assert (verdict.exit_code, checks(verdict, "warn")) == (0, ["health"]), verdict
    assert "smoke.memory" in checks(verdict, "pass")


def speed_of(gpu, *tflops):
    steps = (Step("large_matmul", index) for index in range(len(tflops)))
    outcomes = [StepOutcome(s, "ok", figures={"tflops": each}) for s, each in zip(steps, tflops)]
    (finding,) = judge_speed(outcomes, [gpu] * len(tflops))
    assert tflops_in([finding]) == list(tflops)
    return finding


@pytest.mark.parametrize(
    ("gpu", "tflops", "expected"),
    [
        (RTX_4090, [96], "pass"),
        (RTX_4090, [95], "warn"),
        (RTX_4090, [79], "poor"),
        (RTX_4090, [160, 150], "pass"),
        (RTX_4090, [160, 160, 110], "warn"),
        (CAPPED, [130], "pass"),
        (CAPPED, [110], "poor"),
        (Gpu("NVIDIA GeForce RTX 5090", "sm_120"), [140], "pass"),
        (Gpu("NVIDIA GeForce RTX 4090 Laptop GPU", "sm_89"), [60], "pass"),
        (Gpu("NVIDIA H100 80GB HBM3", "sm_90", mig=True), [100], "pass"),
        (Gpu("NVIDIA H100 80GB HBM3", "sm_90"), [190] * 8, "poor"),
        (Gpu("NVIDIA RTX A5000", "sm_86"), [10], "pass"),
        (Gpu("NVIDIA RTX A5000", "sm_86"), [90, 40], "poor"),
    ],
    ids=str,
)
def test_speed_is_judged_by_the_published_figure_and_by_the_other_gpus(gpu, tflops, expected):
    finding = speed_of(gpu, *tflops)
    assert ("poor" if finding.is_poor else finding.status) == expected


def test_speed_fails_not_even_a_strict_gate():
    finding = speed_of(RTX_4090, 1)
    assert "1 TFLOPS (published: 159)" in finding.found
    assert conclude([finding], strict=True).blame is None


def test_every_figure_has_a_source_and_a_name_that_drivers_give():
    figures = table("figures")
    for row in figures["gpus"]:
        assert all(map(gpus.identify, row["names"]))
        assert {row[key][1] for key in row if key != "names"} <= figures["sources"].keys()
    with_figures = {card["name"] for card in cases("cards") if any(gpus.figures_of(card["name"]))}
    assert len(with_figures) == 10, with_figures


BACKWARD = {"backward": "Could not load library libcudnn_cnn_train.so.8"}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("import torch\ntry: import transformers\nexcept ImportError: pass", "warn"),
        ("import torch\ntorch.nn.Conv2d", "warn"),
        ("import torch\ntorch.nn.Conv2d(x).backward()", "fail"),
    ],
)
def test_a_broken_backward_pass_fails_only_a_job_that_trains_convolutions(script, status):
    write({"job.py": f"exit()\n{script}"})
    verdict = gate("--", parts.cuda_python(), "job.py", env=card(errors=BACKWARD))
    assert checks(verdict, status) == ["smoke.convolution_backward"], verdict


@pytest.mark.heavy
def test_a_torch_that_lacks_a_compiler_is_told_to_do_without_one():
    code = "import os, torch; print(torch.bmm(*torch.ones(2, 1, 1, 1).cuda()).item())"
    command = (sys.executable, "-m", "podguard_entrypoint", "--", parts.cuda_python(), "-c", code)
    done = run(*command, env=card(lacks_compiler=True))
    assert (done.returncode, done.stdout) == (0, "1.0\n"), done.stderr
    assert "but works with TORCH_DISABLE_NATIVE_JIT=1" in done.stderr
