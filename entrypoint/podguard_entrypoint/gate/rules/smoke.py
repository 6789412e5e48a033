"""What a smoke test's outcomes mean, and who is to blame for a failure."""

from __future__ import annotations

import re
from typing import Iterator, Sequence

from ..facts import Gpu, Needs
from ..kernels.steps import UNDER_LOAD, StepOutcome
from ..report import Blame, Finding, softened
from . import signatures
from .health import PREFER_ANOTHER

ESSENTIAL = ("import_torch", "elementwise", "matmul", "ptx")
VERBS = {
    "wrong": "gave wrong results",
    "hang": "hung",
    "crash": "crashed",
    "error": "failed",
    "cpu": "fell back to the CPU",
    "compiling": "was still being compiled",
    "no_room": "found too little free memory",
}

_TITLES = {
    "import_torch": "Importing torch",
    "elementwise": "An elementwise kernel",
    "matmul": "A matmul in fp32",
    "fp16": "A matmul in fp16",
    "bf16": "A matmul in bf16",
    "outer_product": "A batch of outer products",
    "convolution": "A convolution",
    "convolution_backward": "A convolution's backward pass",
    "attention": "Attention",
    "nvrtc": "An operator compiled by NVRTC",
    "nms": "torchvision's nms",
    "triton": "A Triton kernel",
    "large_matmul": "A large matmul under full load",
    "memory": "A pattern in the free memory",
    "host_copy": "A copy from the host",
    "peer_copy": "A copy between GPUs",
    "all_reduce": "An all-reduce",
    "ptx": "A kernel launched through the driver",
    "command": "The --smoke command",
}
BETWEEN_GPUS = ("peer_copy", "all_reduce")
# What code that we have not read is assumed to use.
_COMMONLY_USED = ("fp16", "outer_product", "convolution", "attention", "all_reduce")
_ON_NO_ONE_GPU = ("import_torch", "command", *BETWEEN_GPUS)
# Those that cost the least speed come first.
_FOR_NCCL = ("NCCL_NVLS_ENABLE=0", "NCCL_CUMEM_HOST_ENABLE=0", "NCCL_SHM_DISABLE=1")
_WITHOUT_PEER_ACCESS = "NCCL_P2P_DISABLE=1"
_WITHOUT_TRITON = "TORCH_DISABLE_NATIVE_JIT=1"
_WITH_A_SOUND_DRIVER: dict[str, Blame] = {"cublas-start": "image"}
_FIXES: dict[Blame, str] = {
    "host": "Use another machine.",
    "image": "Repair or reinstall PyTorch and its libraries.",
    "config": "Run the command by hand to see why.",
}


def judge_smoke(outcomes: Sequence[StepOutcome], needs: Needs) -> Iterator[Finding]:
    by_name: dict[str, list[StepOutcome]] = {}
    for outcome in outcomes:
        by_name.setdefault(outcome.step.name, []).append(outcome)
    for name, group in by_name.items():
        failures = [outcome for outcome in group if outcome.failed]
        passed = [outcome for outcome in group if outcome.result == "ok"]
        yield from (_mended(each, each.earlier) for each in group if each.earlier)
        if failures:
            yield from (_failure(outcome, needs) for outcome in failures)
        elif not passed and name != "nms":
            yield Finding(f"smoke.{name}", "skipped", f"{_TITLES[name]}: {group[0].detail}.")
        elif passed and name != "import_torch":
            yield _success(passed)


def blame_for(outcome: StepOutcome) -> Blame:
    name, signature = outcome.step.name, signature_of(outcome)
    known = signature.blame if signature else None
    if name not in _TITLES:  # a package's step, which comes after a kernel has run on this GPU
        return known or "image"
    if name == "command":
        return known or "config"
    if outcome.passed_elsewhere and known not in ("gpu", "driver"):
        return "host"
    if signature and known and signature.at_start_up_is_host:
        return _WITH_A_SOUND_DRIVER.get(signature.id, known) if outcome.driver_works else "host"
    if known:
        return known
    if name == "import_torch":
        return "host" if outcome.result == "hang" else "image"
    if outcome.result in ("wrong", "hang"):
        return "host"
    is_from_the_gpu = outcome.result == "crash" or re.search("CUDA|HIP|NCCL", outcome.detail)
    # The driver's kernel speaks for each GPU, but not under load, nor for the links between them.
    is_suspect = name in (*BETWEEN_GPUS, *UNDER_LOAD) or (
        name in ESSENTIAL and not outcome.driver_works
    )
    return "host" if is_from_the_gpu and is_suspect else "image"


def is_proof(outcome: StepOutcome) -> bool:
    """Whether a failure shows a faulty host, however a second try might go."""
    is_under_load = outcome.step.name in UNDER_LOAD
    return _is_damage(outcome) or (is_under_load and blame_for(outcome) == "host")


def is_out_of_memory(outcome: StepOutcome, gpu: Gpu) -> bool:
    """On a GPU that is mostly taken, so is a library that does not start."""
    signature = signature_of(outcome)
    is_crowded = 2 * (gpu.health.used_memory or 0) > (gpu.memory or 0)
    causes = (*signatures.OUT_OF_GPU_MEMORY, *(["cublas-start"] if is_crowded else []))
    return signature is not None and signature.id in causes


def cures_for(outcome: StepOutcome) -> tuple[str, ...]:
    """Return the variables with which a step that has failed is worth trying again."""
    if outcome.step.name == "outer_product":
        return (_WITHOUT_TRITON,)
    if outcome.step.name != "all_reduce" or blame_for(outcome) not in ("host", "config"):
        return ()
    if outcome.result in ("hang", "wrong"):  # as broken peer access shows itself
        return (_WITHOUT_PEER_ACCESS, *_FOR_NCCL)
    return (*_FOR_NCCL, _WITHOUT_PEER_ACCESS)


def signature_of(outcome: StepOutcome) -> signatures.Signature | None:
    found = signatures.recognise(outcome.detail) if outcome.detail else []
    return next((signature for signature in found if not signature.only_warns), None)


def symptom_of(outcome: StepOutcome) -> str:
    signature = signature_of(outcome)
    return f"{outcome.step.name} {outcome.result} {signature.id if signature else ''}"


def cure_of(signature: signatures.Signature, outcome: StepOutcome) -> str:
    return signature.cure_for(signatures.squashed(outcome.detail))


def excerpt(detail: str) -> str:
    """Keep the first line, which names the error, a compiler's last, and NCCL's warnings."""
    lines = [line.strip()[:300] for line in detail.splitlines() if line.strip()]
    last = [line for line in lines[-3:] if "rror" in line][-1:]
    of_nccl = [line for line in lines if "NCCL WARN" in line][-2:]
    return "\n".join(dict.fromkeys([*lines[:1], *last, *of_nccl]))


def _is_damage(outcome: StepOutcome) -> bool:
    """Whether the driver has reported what only broken hardware causes, such as an ECC error."""
    signature = signature_of(outcome)
    return signature is not None and signature.blame == "host" and bool(signature.proofs)


def _success(passed: Sequence[StepOutcome]) -> Finding:
    first = passed[0]
    how = "succeeded" if first.step.name == "command" else "matched the CPU"
    if len(passed) > 1:
        how += f" on {len(passed)} GPUs"
    if first.step.name == "memory":
        how += f", over {min(each.figures['gib'] for each in passed):.1f} GiB"
    if first.step.name == "all_reduce":
        how += f", at {first.figures['gb_per_s']:.3g} GB/s"
        if first.transport:
            how += f" through {first.transport}"
    return Finding(f"smoke.{first.step.name}", "pass", f"{_TITLES[first.step.name]} {how}.")


def _mended(second: StepOutcome, first: StepOutcome) -> Finding:
    """Judge a step that has failed, and then passed."""
    finding = _described(first)
    if cure := " and ".join(second.cured_by):
        cause = signature.cause if (signature := signature_of(first)) else ""
        message = (
            f"{_TITLES[first.step.name]} {VERBS[first.result]}, but works with {cure}. {cause}"
        )
        fix = "A job that podguard starts gets that. Set it for anything else that you run here."
        return finding._replace(
            status="warn", message=message.strip(), fix=fix, variables=second.cured_by
        )
    if first.result == "wrong":
        message = f"{finding.message} A second try was right, which is how silent corruption looks."
        return finding._replace(message=message)
    return softened(finding._replace(fix=None), "It passed when it was tried again.")


def _failure(outcome: StepOutcome, needs: Needs) -> Finding:
    name, finding, signature = outcome.step.name, _described(outcome), signature_of(outcome)
    if outcome.result in ("compiling", "no_room"):
        message = f"{_TITLES[name]} {VERBS[outcome.result]}, and so proves nothing."
        return Finding(finding.check, "skipped", message, found=finding.found)
    cannot_compile = name == "ptx" and re.search(r"cuModuleLoadData|error 801", outcome.detail)
    if cannot_compile and not (signature and finding.blame == "host"):
        # A driver that will not compile PTX may still run the job's cubins.
        return Finding("smoke.ptx", "skipped", f"{finding.message} ({outcome.detail})")
    is_faulty = finding.blame == "host" and (
        outcome.passed_elsewhere or name in UNDER_LOAD or (signature and signature.blame == "host")
    )
    may_be_our_call = name in BETWEEN_GPUS and finding.blame == "image" and not signature
    if is_faulty or (_is_used(name, needs) and not may_be_our_call):
        return finding
    fix = PREFER_ANOTHER if finding.fix == _FIXES["host"] else finding.fix
    return softened(finding._replace(fix=fix), "The job is not known to use this.")


def _described(outcome: StepOutcome) -> Finding:
    name, blame, signature = outcome.step.name, blame_for(outcome), signature_of(outcome)
    where = "" if name in _ON_NO_ONE_GPU else f" on GPU {outcome.step.gpu}"
    message, fix = f"{_TITLES[name]} {VERBS[outcome.result]}{where}.", _FIXES.get(blame)
    if signature and signature.blame == blame:
        message = f"{message} {signature.cause}"
        fix = (
            _FIXES["host"]
            if name == "all_reduce" and blame == "host"
            else cure_of(signature, outcome)
        )
    if outcome.passed_elsewhere:
        message += " It passed on another GPU of the same model."
    elif outcome.driver_works and blame != "host":
        message += " A kernel that needs only the driver does run here."
    found, symptom = excerpt(outcome.detail), None if _is_damage(outcome) else symptom_of(outcome)
    return Finding(f"smoke.{name}", "fail", message, fix, blame, found, symptom=symptom)


def _is_used(name: str, needs: Needs) -> bool:
    if name in ("nms", "triton"):
        return ("torchvision" if name == "nms" else name) in needs.packages
    if name == "convolution_backward":
        return "convolution" in needs.features and (needs.opaque or "backward" in needs.features)
    return (
        name in (*ESSENTIAL, "command")
        or ("multi_gpu" if name == "all_reduce" else name) in needs.features
        or (needs.opaque and name in _COMMONLY_USED)
    )
