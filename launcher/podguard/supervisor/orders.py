"""What the loader and the agent are told of a run."""

from __future__ import annotations

from pathlib import PurePosixPath

from podguard_entrypoint.protocol import calls, wire
from podguard_entrypoint.protocol.messages import Downloads, Install, JobOrder, PodSettings

from .. import providers
from ..model import secrets
from ..model.attempt import Attempt, Reason
from ..model.run import Run
from ..planning import installation, swaps
from ..planning.constraints import software_of
from ..pods.start_command import LoaderSettings
from ..system.safeguards import safeguard
from . import events
from .context import AttemptContext

_SHORTEST_WAIT = 60
"""For so many seconds a new pod waits for its launcher, however small the budget."""


def for_the_loader(context: AttemptContext) -> LoaderSettings:
    run, attempt, terms = context.run, context.attempt, context.plan.terms
    own = (
        f"attempt-{run.id}-{attempt.number}" if attempt.pod_folder else f"attempt-{attempt.number}"
    )
    # Tools store absolute paths, so the job's is the same in every pod unless runs share the disk.
    of_the_run = (attempt.pod_folder or run.id) if terms.volume else "run"
    folder = PurePosixPath(terms.volume_path, ".podguard", of_the_run, own)
    wait = context.request.boot_timeout
    if (affordable := context.affordable_seconds()) is not None:
        wait = min(wait, max(affordable, _SHORTEST_WAIT))
    return LoaderSettings(str(folder), run.agent_path, wait, terms.volume is not None)


def configuration(context: AttemptContext) -> calls.Configure:
    task, floor = context.plan.task, context.plan.terms.min_download * 1e6
    is_free = providers.capabilities(context.lease.endpoint).is_free
    is_measured = task.sources and not (context.attempt.taken_from or is_free)
    return calls.Configure(
        job_of(context.run, context.attempt),
        _settings(context),
        Downloads(task.sources, floor) if is_measured else None,
        task.fingerprints,
    )


def job_of(run: Run, attempt: Attempt) -> JobOrder:
    plan, task = run.plan, secrets.without_masks(run.plan.task)
    moved = (a.number for a in run.attempts if a.reason is Reason.REJECTED and a.job_started)
    is_free, offer = providers.capabilities(attempt.lease.endpoint).is_free, attempt.lease.offer
    return JobOrder(
        run=run.id,
        attempt=attempt.number,
        command=list(task.command),
        env=task.env,
        python=task.python,
        setup=task.setup,
        require=task.require,
        smoke=task.smoke,
        gpus=plan.terms.gpu_count,
        vram_gb=(plan.gpu_filter.min_vram_gb or 0) if is_free else offer.vram_gb,
        superseded=max(moved, default=0),
        resume_args=task.resume_args,
        resumes=plan.resumes_from,
        allow=plan.software.allowed,
        is_on_own_machine=is_free,
        nodes=plan.terms.nodes,
    )


def trial(context: AttemptContext) -> calls.TryTheGate:
    """A pod that may lose its race learns neither the command nor the variables."""
    job = job_of(context.run, context.attempt)
    needs = {name: getattr(job, name) for name in ("python", "gpus", "vram_gb", "allow")}
    return calls.TryTheGate(JobOrder(job.run, job.attempt, command=(), env={}, **needs))


def installation_for(context: AttemptContext) -> Install | None:
    """Return what to install, now that the first gate has shown what the pod is.

    Whether torch is swapped is settled only here, since a tag or an offer may have been wrong.
    """
    run, first_gate = context.run, context.attempt.first_gate
    software, swap = software_of(run, context.group.attempts_for(run)), None
    if first_gate and (survey := first_gate.survey).gpus:
        own = software.build if software.replaces_torch else survey.build
        swap = swaps.swap_for(software, own, survey.gpus[0].arch, survey.driver.cuda)
        if swap and swap.torch != context.attempt.swapped_torch:
            context.report(events.TorchSwapped(swap.torch), save=False)
            text = f"{own.label} cannot run here, so {swap.torch} is installed in its place."
            context.say("torch-swapped", text)
    return installation.for_attempt(run, context.other_attempts(), swap)


@safeguard("a pod knows its limits")
def _settings(context: AttemptContext) -> PodSettings:
    plan, request, lease = context.plan, context.request, context.lease
    seconds_a_dollar = 3600 / lease.price if lease.price else 0
    return PodSettings(
        timeout=plan.timeout,
        setup_timeout=plan.setup_timeout,
        linger=request.linger,
        keep_on_failure=request.keep_on_failure,
        idle_timeout=request.idle_timeout,
        lifetime=context.affordable_seconds(),
        seconds_a_gb_in=lease.offer.traffic_price * seconds_a_dollar,
        seconds_a_gb_out=lease.offer.upload_price * seconds_a_dollar,
        lasting_volume=plan.terms.volume is not None,
        collect=plan.results.collect,
        checkpoint_dir=plan.results.checkpoint_dir,
        cache=plan.results.cache,
        workdir=plan.task.workdir,
        project=wire.checksum(ascii(plan.project).encode()),
    )
