"""Which of a job's packages to try for real, and what the outcomes mean.

The trials come after a kernel has run on the GPU. So a failure counts only where its words show
the cause, or where the job surely makes that very import. Any other may come from the way in which
we call a version that we have not met.
"""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

from ..facts import Build, Needs
from ..kernels.steps import Step, StepOutcome
from ..report import Blame, Finding, softened
from ..tables import packages
from ..tables.packages import KnownPackage
from . import libraries, usage
from .signatures import Signature
from .smoke import VERBS, cure_of, excerpt, signature_of

_TRIED_WITH_TORCH = ("torchvision", "triton")


def steps_for(build: Build, needs: Needs, imports: Sequence[str]) -> list[Step]:
    """Return the imports and operations to try.

    `imports` are the job's imports that lead to GPU code, in its own order.
    """
    operations = [
        Step(package.name, 0, _way_of_use(package.name, needs))
        for package in packages.known()
        if package.has_a_step
        and package.name in needs.packages
        and _can_be_tried(package, build, needs)
    ]
    tops = {_top(name) for name in imports}.difference(_TRIED_WITH_TORCH)
    if not (tops or operations):
        return []
    # torch loads CUDA libraries, on which the others may rely.
    torch = ["torch"] if build.torch and "torch" in needs.packages else []
    sure_first = sorted(imports, key=lambda name: name not in needs.sure_imports)
    names = dict.fromkeys([*torch, *(name for name in sure_first if _top(name) in tops)])
    return [*(Step("import", 0, name) for name in names), *operations]


def judge_trials(
    outcomes: Sequence[StepOutcome], build: Build, needs: Needs, earlier: Sequence[Finding]
) -> Iterator[Finding]:
    """A failure is also shown by an `earlier` finding that its package lacks kernels."""
    causes = {finding.lacks_kernels: finding for finding in earlier}
    imported = (_top(each.step.subject) for each in outcomes if each.step.name == "import")
    failed = {_top(each.step.subject) for each in outcomes if each.failed}
    if names := [name for name in dict.fromkeys(imported) if name not in (*failed, "torch")]:
        yield Finding("import", "pass", f"{', '.join(names)} can be imported.")
    for outcome in outcomes:
        if outcome.result in ("error", "crash") and (cause := causes.get(outcome.step.name)):
            message = f"{_title(outcome)} {VERBS[outcome.result]}. {cause.message}"
            found = excerpt(outcome.detail)
            yield Finding(_check(outcome), "fail", message, cause.fix, cause.blame, found)
        elif outcome.failed:
            yield _failure(outcome, build, needs)
        elif outcome.result == "absent":
            yield Finding(_check(outcome), "skipped", f"{_title(outcome)}: {outcome.detail}.")
        elif outcome.step.name != "import":
            yield Finding(_check(outcome), "pass", f"{_title(outcome)} matched the CPU.")


def overrule(links: Mapping[str, Finding], trials: Sequence[Finding]) -> Iterator[Finding]:
    """Keep a doubt about a package's links only as far as real code has not settled it."""
    passed = {finding.check for finding in trials if finding.status == "pass"}
    is_borne_out = any(finding.status == "fail" for finding in trials)
    for name, finding in links.items():
        if f"smoke.{name}" not in passed:
            yield (
                finding if is_borne_out else softened(finding, "No trial has shown that to matter.")
            )


def _can_be_tried(known: KnownPackage, build: Build, needs: Needs) -> bool:
    """Whether a package is there and meant for the GPU. Beside torch, one for the CPU is not."""
    if not known.is_framework:
        return bool(build.torch and build.version_of(known.name))
    has_code = known.name in libraries.by_package(build)
    return has_code or known in usage.without_gpu_code(build, needs)


def _way_of_use(package: str, needs: Needs) -> str:
    if package == "ctranslate2":
        return "whisper" if any("whisper" in name for name in needs.packages) else "text"
    if package == "onnxruntime":  # a library in between may preload, unseen
        is_direct = "onnxruntime" in map(_top, needs.imports)
        return "preload" if "preload_dlls" in needs.features or not is_direct else ""
    return ""


def _failure(outcome: StepOutcome, build: Build, needs: Needs) -> Finding:
    signature, check = signature_of(outcome), _check(outcome)
    message = f"{_title(outcome)} {VERBS[outcome.result]}."
    if signature and signature.id == "not-simulated":
        return Finding(check, "skipped", f"{_title(outcome)} cannot be tried in the simulator.")
    known = packages.named(_top(outcome.step.subject) if check == "import" else outcome.step.name)
    blame: Blame = "image"
    fix = f"Repair or reinstall {known.label}."
    is_shown = outcome.result in ("cpu", "wrong") or outcome.detail.startswith("ImportError")
    is_shown = is_shown or (check == "import" and _would_befall_the_job(outcome, needs))
    if known in usage.without_gpu_code(build, needs):
        fix = f"Install {known.replacement}."
    elif signature and signature.blame and _is_telling(signature):
        blame, fix, is_shown = signature.blame, cure_of(signature, outcome), True
        message += f" {signature.cause}"
    finding = Finding(check, "fail", message, fix, blame, excerpt(outcome.detail))
    if outcome.result == "cpu" and needs.devices.get(known.name) == "cpu":
        return softened(finding, "The job may want that.")
    if blame == "image" and "own_loading" in needs.features:
        return softened(finding, "The job may see to that itself.")
    return finding if is_shown else softened(finding, "The job may not meet that.")


def _would_befall_the_job(outcome: StepOutcome, needs: Needs) -> bool:
    """An import may be slow, or depend on a variable that the job sets before it."""
    may_be_cured = "sets_variables" in needs.features and "ModuleNotFound" not in outcome.detail
    is_sure = outcome.step.subject in needs.sure_imports
    return is_sure and outcome.result != "hang" and not may_be_cured


def _is_telling(signature: Signature) -> bool:
    """Whether an error speaks of more than our call. torch's kernels have just run on this host."""
    return bool(signature.proofs) if signature.blame == "host" else signature.blame != "config"


def _check(outcome: StepOutcome) -> str:
    return "import" if outcome.step.name == "import" else f"smoke.{outcome.step.name}"


def _title(outcome: StepOutcome) -> str:
    if outcome.step.name == "import":
        return f"Importing {outcome.step.subject}"
    return f"An operation through {packages.named(outcome.step.name).label}"


def _top(dotted: str) -> str:
    return dotted.partition(".")[0]
