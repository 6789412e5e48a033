"""`--allow`: the names of the checks, and what becomes of a finding that the user overrules."""

from __future__ import annotations

from typing import Collection, Iterable

from ..errors import UsageError
from .report import Finding, fails

_OF_THE_MACHINE = "gpu driver vram health remap throttling power pcie speed workspace"
_OF_THE_SOFTWARE = "architecture card toolkit package extension links import"
_KERNELS = """
    ptx import_torch elementwise matmul fp16 bf16 outer_product convolution convolution_backward
    attention nvrtc nms triton large_matmul memory host_copy all_reduce peer_copy nodes
    jax tensorflow onnxruntime cupy ctranslate2 xformers flash_attn bitsandbytes command
"""
CHECKS = (
    *_OF_THE_MACHINE.split(),
    *_OF_THE_SOFTWARE.split(),
    *(f"smoke.{name}" for name in _KERNELS.split()),
)


def checks_in(values: Iterable[str]) -> tuple[str, ...]:
    """Return the checks that --allow names, perhaps several to a value. Raises UsageError."""
    names = tuple(name for value in values for name in value.lower().replace(",", " ").split())
    for name in names:
        if name not in CHECKS:
            raise UsageError(
                f"there is no check {name!r} to allow; choose from {', '.join(CHECKS)}"
            )
    return names


def applied(findings: Iterable[Finding], allowed: Collection[str]) -> list[Finding]:
    """Let the findings of the allowed checks only warn."""
    return [_overruled(each) if each.check in allowed else each for each in findings]


def with_allow_hint(finding: Finding) -> Finding:
    """End a finding's advice with the option that overrules it."""
    if finding.check not in CHECKS:
        return finding
    hint = f"If this is a false alarm, --allow {finding.check} makes it a warning."
    return finding._replace(fix="\n".join(filter(None, (finding.fix, hint))))


def _overruled(finding: Finding) -> Finding:
    if finding.status == "fail":
        message = f"{finding.message} --allow {finding.check} lets this pass."
        finding = finding._replace(status="warn", message=message)
    if fails(finding, strict=True) or finding.is_poor:
        return finding._replace(only_warns=True, is_poor=False)
    return finding
