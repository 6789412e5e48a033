"""The gate: probe the machine and the software, judge them, then prove the verdict with kernels."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Iterator, Literal, NamedTuple

from .. import durations, own_pod
from . import allowances
from .facts import Build, Gpu, Health, Host, Rental, Survey, variables_in
from .probes import amd, resources
from .probes import command as commands
from .probes.host import HostProbe, ProbeError
from .probes.software import SoftwareProbe
from .report import Finding, Report, conclude, fails, report_of_crash, softened
from .rules import health
from .rules.advice import with_advice
from .rules.architecture import cpu_only
from .rules.compatibility import judge_build
from .rules.fit import Loader, Machine
from .tables import gpus, packages

if TYPE_CHECKING:
    from .kernels.runner import Conditions, SmokeTest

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
    """By default, what the provider's variables say."""
    usual_python: str | None = None
    """The Python to check if neither `python` nor the command names one."""
    allow: tuple[str, ...] = ()
    """The checks whose findings only warn."""


def run_gate(options: Options) -> Report:
    """Check this machine. Slow steps are left out once a quick one has failed."""
    deadline = step_deadline()
    options = options._replace(rental=options.rental or own_pod.rental(os.environ))
    command = commands.understand(options.command)
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(_with_variables(command.variables))
        probe = cleanup.enter_context(contextlib.closing(HostProbe(deadline / 4)))
        software = _read_software(command, options)
        try:
            host = probe.result()
            host = probe.with_memory_confirmed(
                host, lambda seen: health.lacking_memory(seen, options.rental)
            )
        except ProbeError as error:
            return report_of_crash(str(error))
        if not host.gpus and software.build.rocm and amd.is_out_of_sight():
            message = "AMD GPUs cannot be examined on Windows or under WSL."
            return _conclude([Finding("gpu", "skipped", message)], software, host, options)
        findings = list(health.judge_host(host, options.rental, os.environ))
        host = _without_spare_cards(host, software, options, findings)
        quick_findings = _judge_software(software, host)
        if _stops(findings + quick_findings, options):
            findings += quick_findings
        else:
            findings += _run_slow_checks(software, host, probe, options, deadline)
        return _conclude(findings, software, host, options)


def step_deadline() -> float:
    return durations.from_env(durations.STEP_TIMEOUT, _STEP_TIMEOUT)


def check_expected(options: Options, names: str) -> Report:
    """Judge this machine's software against GPUs that it does not have."""
    models = [gpus.resolve(name) for name in names.split(",") if name.strip()]
    software = _read_software(commands.understand(options.command), options)
    software.scan_extensions()
    host = Host(tuple(Gpu(model.name, model.arch) for model in models))
    findings = [*_judge_software(software, host), *_judge_links(software, host).values()]
    return _conclude(findings, software, host, options)


def _read_software(command: commands.Command, options: Options) -> SoftwareProbe:
    python = options.python
    if not (python or command.python or command.may_switch):
        python = options.usual_python
    return SoftwareProbe(command, python, options.require)


def _conclude(
    findings: list[Finding], software: SoftwareProbe, host: Host, options: Options
) -> Report:
    findings = allowances.applied(dict.fromkeys(findings), options.allow)
    if host.gpus or host.driver.cuda:
        doubted = host.gpus if _has_failure(findings) and host.gpus[1:] else ()
        unfit = [gpu for gpu in doubted if not _fits(software, host, gpu)]
        suspects = unfit or host.gpus or [Gpu("", "")]
        machine = Machine(suspects[-1], host.driver)
        findings = with_advice(findings, software.build, machine, software.needs)
    findings = [
        allowances.with_allow_hint(each) if fails(each, strict=options.strict) else each
        for each in findings
    ]
    survey = Survey(host.gpus, host.driver, software.build, resources.memory(), resources.cpus())
    return conclude(findings, strict=options.strict)._replace(survey=survey)


def _run_slow_checks(
    software: SoftwareProbe, host: Host, probe: HostProbe, options: Options, deadline: float
) -> list[Finding]:
    """Scan the extensions and the workspace while torch loads, then judge the kernels."""
    from .kernels.runner import Conditions, run_user_command

    is_shared = health.is_shared(host, options.rental)
    conditions = Conditions(host.gpus, deadline, is_shared, options.allow)
    with contextlib.ExitStack() as cleanup:
        if test := _start_kernels(software, host, options, conditions):
            cleanup.callback(test.close)

        from .probes.workspace import read_workspace
        from .rules.smoke import judge_smoke
        from .rules.workspace import judge_workspace

        software.scan_extensions()
        findings, needs = _judge_software(software, host), software.needs
        workspace = read_workspace(os.environ)
        findings += judge_workspace(workspace, needs, len(host.gpus), rented=bool(options.rental))
        links = _judge_links(software, host)
        if _stops(findings, options):
            return [*findings, *links.values()]
        findings += _judge_kernels(test, software, host, probe, options)
    with _with_variables(tuple(word for each in findings for word in each.variables)):
        if options.kernels == "all" and not _stops(findings, options):
            findings += _try_packages(software, links, findings, conditions)
        else:
            findings += links.values()
        if options.smoke and not _stops(findings, options):
            outcome = run_user_command(options.smoke, software.build.python, deadline)
            findings += judge_smoke([outcome], needs)
    return findings


def _start_kernels(
    software: SoftwareProbe, host: Host, options: Options, conditions: Conditions
) -> SmokeTest | None:
    from .kernels.runner import SmokeTest

    build, needs = software.build, software.needs
    if options.kernels == "none" or not host.gpus:
        return None
    torch_fits = build.torch and needs.torch and not _stops(_judge_builds(software, host), options)
    if options.kernels == "all" and build.python and torch_fits:
        return SmokeTest.through_torch(build.python, needs, conditions)
    if host.driver.cuda:
        return SmokeTest.through_driver(conditions, with_load=options.kernels == "all")
    return None


def _judge_kernels(
    test: SmokeTest | None, software: SoftwareProbe, host: Host, probe: HostProbe, options: Options
) -> list[Finding]:
    from .rules.smoke import judge_smoke
    from .rules.speed import judge_speed

    if test is None:
        reason = "as AMD GPUs need torch for it" if host.gpus else "for want of a GPU"
        reason = "on request" if options.kernels == "none" else reason
        return [Finding("smoke", "skipped", f"No kernel was run, {reason}.")]
    readings: list[list[Health] | None] = []
    has_nvml = host.driver.cuda and not host.nvml_breakdown
    outcomes = test.outcomes(
        (lambda: readings.append(probe.healths(host.gpus))) if has_nvml else None
    )
    return [
        *(_softened_if_unsure(software, each) for each in judge_smoke(outcomes, software.needs)),
        *health.judge_readings(host, readings, options.rental),
        *judge_speed(outcomes, host.gpus),
    ]


def _try_packages(
    software: SoftwareProbe,
    links: dict[str, Finding],
    earlier: list[Finding],
    conditions: Conditions,
) -> list[Finding]:
    """Import the job's GPU packages and compute with them, which settles doubts about links."""
    from .kernels.runner import SmokeTest
    from .rules import trials

    build, needs = software.build, software.needs
    steps = trials.steps_for(build, needs, software.imports_with_gpu_code())
    if not (steps and build.python):
        return list(links.values())
    with contextlib.closing(SmokeTest.through_packages(build.python, steps, conditions)) as test:
        found = list(trials.judge_trials(test.outcomes(), build, needs, earlier))
    found = [_softened_if_unsure(software, each) for each in found]
    return [*trials.overrule(links, found), *found]


def _judge_links(software: SoftwareProbe, host: Host) -> dict[str, Finding]:
    from .rules import links

    build, arch = software.build, host.gpus[0].arch if host.gpus else ""
    wanted = links.to_examine(build, arch, software.needs)
    found = links.judge_links(software.unresolved(wanted), [lib for lib, _ in wanted], build, arch)
    return {name: _softened_if_unsure(software, finding) for name, finding in found}


def _without_spare_cards(
    host: Host, software: SoftwareProbe, options: Options, findings: list[Finding]
) -> Host:
    """Drop the GPUs from the first that cannot run the build, and add a warning to `findings`.

    One's own machine may also have an integrated or display GPU, which jobs leave alone.
    """
    fits = [_fits(software, host, gpu) for gpu in host.gpus]
    if options.rental or all(fits) or not fits[0]:
        return host
    count = fits.index(False)
    message = f"The {host.gpus[count]} cannot run this build, so only GPUs before it were checked."
    fix = "Hide it with CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES."
    findings.append(Finding("gpu", "warn", message, fix, "gpu"))
    return host._replace(gpus=host.gpus[:count])


def _fits(software: SoftwareProbe, host: Host, gpu: Gpu) -> bool:
    return not _has_failure(_judge_builds(software, host._replace(gpus=(gpu,))))


def _judge_software(software: SoftwareProbe, host: Host) -> list[Finding]:
    build = software.build
    findings = [_not_installed(name, build, sure) for name, sure in software.missing.items()]
    findings += _judge_builds(software, host)
    if not host.gpus and build.cpu_only and software.needs.torch:
        findings.append(cpu_only(build))
    if host.gpus and not build.torch and not findings:
        where = build.python or "this machine"
        findings.append(Finding("architecture", "skipped", f"There is no PyTorch in {where}."))
    return [_softened_if_unsure(software, finding) for finding in findings]


def _judge_builds(software: SoftwareProbe, host: Host) -> list[Finding]:
    machines = (Machine(gpu, host.driver, Loader.from_env(os.environ)) for gpu in host.gpus)
    return [f for m in machines for f in judge_build(software.build, m, software.needs, os.environ)]


def _softened_if_unsure(software: SoftwareProbe, finding: Finding) -> Finding:
    """Turn a failure of the software into a warning if the command may use another Python."""
    is_sure = finding.status != "fail" or finding.blame == "host" or software.certain
    return finding if is_sure else softened(finding, _UNSURE)


@contextlib.contextmanager
def _with_variables(assignments: tuple[str, ...]) -> Iterator[None]:
    """See the machine as a command does that sets variables in front of itself."""
    wanted = variables_in(assignments)
    before = {name: os.environ[name] for name in wanted.keys() & os.environ.keys()}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            del os.environ[name]
        os.environ.update(before)


def _not_installed(name: str, build: Build, is_sure: bool) -> Finding:
    message = f"The job needs {name}, but {build.python or 'this machine'} does not have it."
    what = packages.named(name).gpu_build or "it"
    fix = f"Install {what}, or name the Python that has it with --python."
    finding = Finding("package", "fail", message, fix, "image")
    return finding if is_sure else softened(finding, "It may not reach that import.")


def _stops(findings: list[Finding], options: Options) -> bool:
    """Whether the gate has failed, so that slower checks are of no use."""
    return _has_failure(allowances.applied(findings, options.allow))


def _has_failure(findings: list[Finding]) -> bool:
    return any(finding.status == "fail" for finding in findings)
