"""The gate: probe the machine and the software, judge them, then prove the verdict with kernels."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Literal, NamedTuple

from . import durations
from .facts import Build, Gpu, Host, Rental, build_to_json
from .probes import command as commands
from .probes.host import HostProbe
from .probes.software import Software
from .report import Finding, Report, conclude, softened
from .rules.advice import with_advice
from .rules.architecture import cpu_only
from .rules.compatibility import judge_build
from .rules.fit import Loader
from .rules.health import judge_host
from .rules.machine import Machine
from .tables import gpus

_STEP_TIMEOUT = 240.0
_UNSURE = "It is not certain that the command uses this Python; name the right one with --python."


class Options(NamedTuple):
    command: tuple[str, ...] = ()
    python: str | None = None
    kernels: Literal["none", "driver", "all"] = "all"
    require: tuple[str, ...] = ()
    smoke: str | None = None
    strict: bool = False
    rental: Rental | None = None
    usual_python: str | None = None
    """The Python to check if neither `python` nor the command names one."""


def run_gate(options: Options) -> Report:
    """Check this machine. Slow steps are left out once a quick one has failed."""
    deadline = durations.from_env("PODGUARD_STEP_TIMEOUT", _STEP_TIMEOUT)
    with contextlib.ExitStack() as cleanup:
        probe = cleanup.enter_context(contextlib.closing(HostProbe(deadline / 4)))
        software = _read_software(options)
        host = probe.result()
        findings = list(judge_host(host, options.rental, os.environ))
        about_software = _judge_software(software, host)
        if not _has_failure(findings + about_software):
            about_software, about_kernels = _look_closer(software, host, options, deadline, cleanup)
            findings += about_kernels
    if _has_failure(about_software) and not software.certain:
        about_software = [softened(finding, _UNSURE) for finding in about_software]
    return _conclude(findings + about_software, software, host, options)


def check_expected(options: Options, names: str) -> Report:
    """Judge this machine's software against GPUs that it does not have."""
    models = [gpus.resolve(name) for name in names.split(",") if name.strip()]
    software = _read_software(options)
    software.scan_extensions()
    host = Host(tuple(Gpu(model.name, model.arch) for model in models))
    return _conclude(_judge_software(software, host), software, host, options)


def _read_software(options: Options) -> Software:
    command = commands.understand(options.command)
    python = options.python
    if not (python or command.python or command.may_switch):
        python = options.usual_python
    return Software(command, python, options.require)


def _conclude(findings: list[Finding], software: Software, host: Host, options: Options) -> Report:
    if host.gpus or host.driver.cuda:
        failures = " ".join(f.message for f in findings if f.status == "fail")
        suspects = [gpu for gpu in host.gpus if str(gpu) in failures] or host.gpus or [Gpu("", "")]
        machine = Machine(suspects[-1], host.driver)
        findings = with_advice(findings, software.build, machine, software.needs)
    return conclude(findings, _details(host, software.build), strict=options.strict)


def _look_closer(
    software: Software, host: Host, options: Options, deadline: float, cleanup: contextlib.ExitStack
) -> tuple[list[Finding], list[Finding]]:
    """Scan extensions while the kernels run. Return findings on the software and on the rest."""
    from .probes.workspace import read_workspace
    from .rules.smoke import judge_smoke
    from .rules.workspace import judge_workspace
    from .smoke.runner import SmokeTest, run_user_command

    build, needs, count = software.build, software.needs, len(host.gpus)
    test = None
    if options.kernels == "all" and build.python and build.torch and needs.torch:
        test = SmokeTest.through_torch(build.python, count, needs, deadline)
    elif options.kernels != "none" and host.driver.cuda:
        test = SmokeTest.through_driver(count, deadline)
    if test:
        cleanup.callback(test.close)
    software.scan_extensions()
    about_software = _judge_software(software, host)
    workspace = read_workspace(os.environ)
    rest = list(judge_workspace(workspace, needs, count, rented=options.rental is not None))
    if _has_failure(about_software) and software.certain:
        return about_software, rest
    if test is None:
        reason = "on request" if options.kernels == "none" else "as AMD GPUs need torch for it"
        rest.append(Finding("smoke", "skipped", f"No kernel was run, {reason}."))
    for finding in judge_smoke(test.outcomes() if test else (), needs):
        (rest if finding.blame in (None, "host") else about_software).append(finding)
    if options.smoke and not _has_failure(rest + about_software):
        rest += judge_smoke([run_user_command(options.smoke, build.python, deadline)], needs)
    return about_software, rest


def _judge_software(software: Software, host: Host) -> list[Finding]:
    build, needs = software.build, software.needs
    loader = Loader.from_env(os.environ)
    findings = [_not_installed(name, build) for name in software.missing()]
    for gpu in host.gpus:
        findings += judge_build(build, Machine(gpu, host.driver, loader), needs, os.environ)
    if not host.gpus and build.cpu_only and needs.torch:
        findings.append(cpu_only(build))
    if host.gpus and not build.torch and not findings:
        where = build.python or "this machine"
        findings.append(Finding("architecture", "skipped", f"There is no PyTorch in {where}."))
    return findings


def _not_installed(name: str, build: Build) -> Finding:
    return Finding(
        "package",
        "fail",
        f"The job needs {name}, but {build.python or 'this machine'} does not have it.",
        "Install it, or name the Python that has it with --python.",
        "image",
    )


def _has_failure(findings: list[Finding]) -> bool:
    return any(finding.status == "fail" for finding in findings)


def _details(host: Host, build: Build) -> dict[str, Any]:
    return {
        "gpus": [
            {"name": gpu.name, "arch": gpu.arch, "uuid": gpu.uuid, "memory_bytes": gpu.memory}
            for gpu in host.gpus
        ],
        "driver": {
            "version": host.driver.version,
            "cuda": ".".join(map(str, host.driver.cuda)) or None,
            "library": host.driver.library,
        },
        "python": build.python,
        "torch": build.torch,
        "_build": build_to_json(build),
    }
