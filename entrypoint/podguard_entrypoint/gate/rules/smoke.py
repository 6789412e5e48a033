"""What a smoke test's outcomes mean, and who is to blame for a failure."""

from __future__ import annotations

import re
from typing import Iterator, Sequence

from ..facts import Needs
from ..kernels.steps import StepOutcome
from ..report import Blame, Finding, softened
from . import signatures
from .health import judge_speeds

ESSENTIAL = ("load", "elementwise", "matmul", "ptx")
VERBS = {
    "wrong": "gave wrong results",
    "hang": "hung",
    "crash": "crashed",
    "error": "failed",
    "cpu": "fell back to the CPU",
}

_TITLES = {
    "load": "Importing torch",
    "elementwise": "An elementwise kernel",
    "matmul": "A matmul in fp32",
    "fp16": "A matmul in fp16",
    "bf16": "A matmul in bf16",
    "convolution": "A convolution with its backward pass",
    "attention": "Attention",
    "nvrtc": "An operator compiled by NVRTC",
    "nms": "torchvision's nms",
    "triton": "A Triton kernel",
    "peer_copy": "A copy between GPUs",
    "all_reduce": "An all-reduce",
    "ptx": "A kernel launched through the driver",
    "command": "The --smoke command",
}
_BETWEEN_GPUS = ("peer_copy", "all_reduce")
# What code that we have not read is assumed to use.
_COMMONLY_USED = ("fp16", "convolution", "attention", "multi_gpu")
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
        passed = sum(outcome.result == "ok" for outcome in group)
        if name == "speed":
            yield judge_speeds(group[0])
        elif failures:
            yield from (_failure(outcome, needs) for outcome in failures)
        elif not passed and name != "nms":
            yield Finding(f"smoke.{name}", "skipped", f"{_TITLES[name]}: {group[0].detail}.")
        elif passed and name != "load":
            how = "succeeded" if name == "command" else "matched the CPU"
            how += f" on {passed} GPUs" if passed > 1 else ""
            how += f" in {group[0].seconds:.1f} s" if name == "all_reduce" else ""
            yield Finding(f"smoke.{name}", "pass", f"{_TITLES[name]} {how}.")


def blame_for(outcome: StepOutcome) -> Blame:
    name = outcome.step.name
    signature = signature_of(outcome)
    if name not in _TITLES:  # a package's step, which comes after a kernel has run on this GPU
        return (signature and signature.blame) or "image"
    if name == "command":
        return (signature and signature.blame) or "config"
    if outcome.cured_by:
        return "host" if outcome.cured_by == "NCCL_P2P_DISABLE" else "config"
    if signature and signature.blame and not signature.at_start_up_is_host:
        return signature.blame
    if signature and signature.blame:
        innocent = _WITH_A_SOUND_DRIVER.get(signature.id, signature.blame)
        return innocent if outcome.driver_works else "host"
    if name == "load":
        return "host" if outcome.result == "hang" else "image"
    if outcome.result in ("wrong", "hang"):
        return "host"
    is_from_the_gpu = outcome.result == "crash" or re.search("CUDA|HIP|NCCL", outcome.detail)
    # The driver's kernel speaks for each GPU, but not for the links between them.
    is_suspect = name in _BETWEEN_GPUS or (name in ESSENTIAL and not outcome.driver_works)
    return "host" if is_from_the_gpu and is_suspect else "image"


def signature_of(outcome: StepOutcome) -> signatures.Signature | None:
    found = signatures.recognise(outcome.detail) if outcome.detail else []
    return next((signature for signature in found if not signature.only_warns), None)


def excerpt(detail: str) -> str:
    """Keep the first line, which names the error, and the last, where compilers put theirs."""
    lines = [line.strip()[:300] for line in detail.splitlines() if line.strip()]
    return "\n".join(dict.fromkeys(lines[:1] + [ln for ln in lines[-3:] if "rror" in ln][-1:]))


def _failure(outcome: StepOutcome, needs: Needs) -> Finding:
    name = outcome.step.name
    blame, signature = blame_for(outcome), signature_of(outcome)
    where = "" if name in ("load", "command", "all_reduce") else f" on GPU {outcome.step.gpu}"
    message = f"{_TITLES[name]} {VERBS[outcome.result]}{where}."
    fix = _FIXES.get(blame)
    if signature and signature.blame == blame:
        message, fix = f"{message} {signature.cause}", signature.cure
    if outcome.driver_works and blame != "host":
        message += " A kernel that needs only the driver does run here."
    if outcome.cured_by:
        fix = f"Set {outcome.cured_by}=1, with which it works on this machine."
    finding = Finding(f"smoke.{name}", "fail", message, fix, blame, excerpt(outcome.detail))
    cannot_compile = name == "ptx" and re.search(r"cuModuleLoadData|error 801", outcome.detail)
    if cannot_compile and not (signature and blame == "host"):
        # A driver that will not compile PTX may still run the job's cubins.
        return Finding("smoke.ptx", "skipped", f"{message} ({outcome.detail})")
    is_hosts_fault = signature is not None and signature.blame == "host"
    is_doubtful = name in _BETWEEN_GPUS and outcome.result == "error"
    if is_hosts_fault or _is_used(name, needs._replace(opaque=needs.opaque and not is_doubtful)):
        return finding
    return softened(finding, "The job is not known to use this.")


def _is_used(name: str, needs: Needs) -> bool:
    if name in ("nms", "triton"):
        return ("torchvision" if name == "nms" else name) in needs.packages
    feature = "multi_gpu" if name in _BETWEEN_GPUS else name
    return (
        name in (*ESSENTIAL, "command")
        or feature in needs.features
        or (needs.opaque and feature in _COMMONLY_USED)
    )
