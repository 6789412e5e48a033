"""Explains a log: its error, and the GPU, build and driver that it mentions."""

from __future__ import annotations

import re
from collections.abc import Iterator

from podguard_entrypoint import versions
from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate import targets
from podguard_entrypoint.gate.facts import Build, Driver, Gpu
from podguard_entrypoint.gate.report import Finding, Report, conclude
from podguard_entrypoint.gate.rules import fatal_error, links, signatures
from podguard_entrypoint.gate.rules.advice import with_advice
from podguard_entrypoint.gate.rules.fit import Machine
from podguard_entrypoint.gate.tables import cuda, gpus, torch_builds

from ..providers import boot_errors
from ..system.trace import passing_over

_GPU_WITH_CAPABILITY = (
    r"((?:\S+ ){1,8}?)with CUDA capability sm_(\d+)",
    r"Found GPU\d+ (.{1,60}?) which is of (?:cuda|compute) capability (?:\(CC\) )?(\d+\.\d)",
    r"Device \d+: ([^,]{1,60}), compute capability (\d+\.\d)",
    r"()device capability sm_(\d+)",
    r"()Value 'sm_(\d+)[af]?' is not defined",
    r"()Unsupported gpu architecture 'compute_(7[5-9]|[89]\d|1\d\d)",
)
_GPU_NAME = r"\b(?:NVIDIA|Tesla|GeForce|Quadro|Radeon|Instinct|RTX|GTX)(?: [\w-]{1,16}){1,7}"
_TARGET_LIST = (
    r"(?:capabilities|arch.?list)[^a-z]{0,6}((?:'?(?:sm_|compute_|gfx)\w+'?,? ?)+)(through|to |- )?"
)
_CAPACITY = r"total capaci?ty of (\d+\.\d+) GiB|; (\d+\.\d+) GiB total capacity"
_LACKED = r"\b(lib(?:cu|nv|nccl)\w*\.so[.\d]*)(?:: cannot open| is not found)"
_OF_AN_ENGINE = re.compile(
    r"from daemon|container|\boci\b|pull(ing)? image|(register|applying) layer|exec /", re.I
)
_LARGER_SHOWN = 6
_AROUND = 4000
_TAIL_LENGTH = 1 << 18


def explain(log: str, model: gpus.Model | None = None) -> Report:
    found = signatures.recognise(log)
    if (boot := _boot_error(log)) and (not found or found[0].id == "disk-full"):
        return conclude([boot])
    if not found:
        message = "This log shows no GPU, driver or build problem that podguard knows."
        return conclude([Finding("log", "skipped", message)])
    text, ending = " ".join(signatures.plain(log).split()), log[-_TAIL_LENGTH:]
    gpu = _gpu(text) or (Gpu(model.name, model.arch) if model else None)
    fatal = fatal_error.find(ending, gpu.arch if gpu else "")
    error = fatal or fatal_error.traced(found[0], log)
    machine, build = Machine(gpu or Gpu("", ""), _driver(text)), _build(text)
    finding = error.finding("fail" if error.signature.blame else "warn")
    finding = finding._replace(found=_facts(machine, build))
    finding = finding._replace(blame=error.signature.blame_without_a_gate or finding.blame)
    if not fatal and (own := fatal_error.own_error(ending)):
        message = f"The program ended with an error of its own: {own}"
        survived = f"It had survived this: {finding.message}"
        findings = [
            Finding("log", "warn", message),
            finding._replace(status="warn", message=survived),
        ]
    elif error.signature.id == "missing-library" and (library := re.search(_LACKED, text)):
        findings = [finding._replace(needed=_with_its_wheel(library[1]))]
    elif error.package:
        findings = [finding]
    else:
        finding = finding._replace(fix="\n".join([error.signature.cure, *_hints(error, text, gpu)]))
        findings = with_advice([finding], build, machine)
    details = {
        "gpu": gpu and gpu.name,
        "arch": gpu and gpu.arch,
        "targets": list(build.targets),
        "driver": machine.driver.version,
        "driver_cuda": versions.show(machine.driver.cuda) or None,
    }
    return conclude(findings, details)


def _boot_error(log: str) -> Finding | None:
    lines = (line for line in signatures.uncoloured(log).split("\n") if _OF_AN_ENGINE.search(line))
    error = boot_errors.find("\n".join(lines))
    finding = error and error.judge(is_public=False, is_repeated=False)
    return finding._replace(fix=finding.fix or "Use another machine.") if finding else None


def _with_its_wheel(library: str) -> str:
    """Name a library's package too, where its version is that of CUDA."""
    numbered = re.fullmatch(r"lib(?:cudart|cublas|cublasLt|nvrtc)\.so\.(1\d)[.\d]*", library)
    return f"{library}, from {links.wheel_of(library, int(numbered[1]))}" if numbered else library


def _facts(machine: Machine, build: Build) -> str | None:
    facts = {
        "GPU": str(machine.gpu),
        "PyTorch": build.torch,
        "built for": " ".join(build.targets),
        "driver": machine.driver_label.removeprefix("driver ") if machine.driver.cuda else "",
    }
    return "\n".join(f"{name}: {value}" for name, value in facts.items() if value) or None


def _hints(error: fatal_error.FatalError, text: str, gpu: Gpu | None) -> Iterator[str]:
    known = error.signature
    if known.blame in ("gpu", "driver") and gpu is None and not known.no_build_helps:
        yield "For the exact pip command, name your card: podguard explain --gpu GPU."
    if known.id in signatures.OUT_OF_GPU_MEMORY and (had := _memory_gb(text, gpu)):
        sizes = _larger_cards(had, gpu.arch if gpu else "sm_80")
        if nearest := sorted(sizes, key=sizes.__getitem__)[:_LARGER_SHOWN]:
            yield f"These have more: {', '.join(f'{n} ({sizes[n]} GB)' for n in nearest)}."
            yield f"podguard gpus --min-vram {sizes[nearest[0]]} lists the offers."


def _larger_cards(had: float, arch: str) -> dict[str, int]:
    """Return the well-known cards of the same vendor that are no older, with their next size."""
    return {
        gpus.short_name(model.name): min(larger)
        for model in gpus.models()
        if model.common and not model.arm_host
        if targets.is_amd(model.arch) == targets.is_amd(arch)
        if targets.capability(model.arch)[0] >= targets.capability(arch)[0]
        if (larger := [size for size in model.vram_gb if size >= had * gpus.NOTABLY_MORE])
    }


def _memory_gb(text: str, gpu: Gpu | None) -> float | None:
    if stated := re.search(_CAPACITY, text):
        return float(stated[1] or stated[2])
    model = gpu and gpus.identify(gpu.name)
    return min(model.vram_gb, default=None) if model else None


def _gpu(text: str) -> Gpu | None:
    for pattern in _GPU_WITH_CAPABILITY:
        anchor = re.search(pattern.replace(r"((?:\S+ ){1,8}?)", "()"), text)  # fast in megabytes
        match = anchor and re.search(pattern, text[max(0, anchor.start() - 200) :][:_AROUND])
        if match:
            arch = f"sm_{match[2].replace('.', '')}"
            model = gpus.identify(match[1])
            return Gpu(model.name if model and model.arch == arch else arch, arch)
    for name in re.finditer(_GPU_NAME, text):
        if model := gpus.identify(name.group()):
            return Gpu(model.name, model.arch)
    gfx = re.search(r"(?:arch\w*|device|gpu)\W{1,4}(gfx[0-9a-f]{3,4})\b(?!,? ?gfx)", text, re.I)
    return Gpu(gfx[1], gfx[1]) if gfx else None


def _build(text: str) -> Build:
    windows = re.search(r"[A-Z]:\\\w", text)
    platform = (
        "windows-x86_64" if windows else "linux-aarch64" if "aarch64" in text else "linux-x86_64"
    )
    version = re.search(r"torch\D{0,12}(\d\.\d+\.\d+\+(?:cu\d+|rocm[\d.]*\d))", text, re.I)
    build = (version and torch_builds.lookup(version[1], platform)) or Build(platform=platform)
    listed = re.search(_TARGET_LIST, text)
    # The second group holds the "through" or "to" of a range, which is no list.
    names = targets.parse_list(listed[1]) if listed and not listed[2] else None
    table = re.findall(r"- (\d+\.\d) which supports hardware CC", text)
    names = names or targets.parse_list(" ".join(table))
    python = re.search(r"python(3)\.?(\d{1,2})[/\\]", text, re.I)
    return build._replace(
        targets=names or build.targets,
        python_version=(int(python[1]), int(python[2])) if python else (),
    )


def _driver(text: str) -> Driver:
    if level := re.search(r"found version (\d{4,5})\b", text):
        return Driver((int(level[1]) // 1000, int(level[1]) % 1000 // 10))
    if version := re.search(r"[dD]river(?: [vV]ersion)?:? (\d{3}\.\d+(?:\.\d+)?)", text):
        with passing_over(UsageError):
            return cuda.parse_driver(version[1])
    return Driver()
