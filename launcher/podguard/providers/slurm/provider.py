"""Pods as Slurm jobs. A pod's folder lies on the shared disk, and outlasts its job."""

from __future__ import annotations

import json
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.gate.tables import gpus
from podguard_entrypoint.protocol import machine, wire
from podguard_entrypoint.protocol.machine import PodSighting, Printed

from ...model.offer import Endpoint, Offer, Terms
from ...system.text import plain
from .. import errors
from ..machines.link import command_for
from ..machines.provider import StewardedProvider, order_for
from ..provider import Hints, Pod, PodRequest, PodState
from . import options

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
_ALLOCATED = ("RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING")
_NEVER_STARTS = re.compile(r".*Max.*PerJob.*|QOSMin.*|PartitionTimeLimit|Invalid(Account|QOS)")
_NO_ANSWER = re.compile(r"(?i)unable to contact|timed out|zero bytes|temporarily|connection")
_TOO_MANY_JOBS = re.compile(r"(?i)max\w*submit")
_INTO_A_JOB = "srun --overlap --nodes=1 --ntasks=1 --mpi=none --chdir=/ --quiet"


class _Job(NamedTuple):
    id: str
    state: str
    nodes: str
    first_node: str
    limit: str
    reason: str
    name: str


class _Trial(NamedTuple):
    """What Slurm would make of a submission."""

    start: str = ""
    partition: str = ""
    refusal: str = ""


class SlurmProvider(StewardedProvider):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.title = f"Slurm at {endpoint.url}" if endpoint.url else "Slurm"
        self._deleted: set[str] = set()

    def accept(self, terms: Terms) -> Terms:
        if terms.names_an_image:
            raise UsageError(
                "--image cannot be used on Slurm, where a job runs over the cluster's own Python; "
                "--python names another"
            )
        options.of_the_user(terms.sbatch)
        return super().accept(terms)

    def offers(self, terms: Terms, hints: Hints) -> list[Offer]:
        """Offer each type of GPU that Slurm would grant, the soonest first."""
        partitions = self._partitions_by_gres()
        wanted = [offer for offer in map(_offer, partitions) if (hints.is_named or bool)(offer)]
        trials = {offer: self._try(terms, offer, hints.avoided_machines) for offer in wanted}
        if granted := [offer for offer in wanted if not trials[offer].refusal]:
            return sorted(granted, key=lambda offer: trials[offer].start)
        if not wanted:
            return [*map(_offer, partitions)]
        if _TOO_MANY_JOBS.search(refusal := trials[wanted[0]].refusal):
            return [replace(offer, stock="none") for offer in wanted]
        if hints.avoided_machines:
            return [replace(offer, machine=hints.avoided_machines[0]) for offer in wanted]
        names = dict.fromkeys(name for offer in wanted for name in partitions[offer.id])
        is_elsewhere = not (any("*" in name for name in names) or _names_a_partition(terms))
        hint = (
            f"; GPUs are in {', '.join(names)}, see --sbatch=--partition=" if is_elsewhere else ""
        )
        raise errors.BadRequestError(f"{self.title} can never meet this request: {refusal}{hint}")

    def create(self, request: PodRequest) -> Pod:
        order = json.dumps(wire.encode(order_for(request)))
        script = f"#!/bin/sh\nexec {shlex.join(command_for(self._endpoint, 'keeper', order))}\n"
        words = options.for_a_pod(request.terms, request.offer.id, request.avoided_machines)
        if not options.sets(words, "--time="):
            words.append(f"--time={self._minutes_for(request)}")
        own = (f"--job-name={request.name}", f"--output={request.name}.log", "--no-requeue")
        done = self._ask(machine.RunProgram(["sbatch", *words, *own], script), creates=True)
        if not done.exit_code:
            return Pod(request.name, request.name, PodState.QUEUED)
        message = f"{self.title} answered: {_said(done)}"
        if _NO_ANSWER.search(done.errors) or done.exit_code < 0:
            raise errors.UnclearCreateError(message)
        is_for_now = _TOO_MANY_JOBS.search(done.errors)
        raise errors.NoCapacityError(message) if is_for_now else errors.BadRequestError(message)

    def get(self, pod: str, *, urgent: bool = False) -> Pod | None:
        found = next((each for each in self._pods(f"--name={pod}") if each.name == pod), None)
        is_only_remembered = found and found.state is PodState.DEAD and pod in self._deleted
        return None if is_only_remembered else found

    def pods(self, *, as_a_poll: bool = False) -> list[Pod]:
        return [pod for pod in self._pods() if not (pod.was_cancelled and pod.state.is_broken)]

    def stop(self, pod: str) -> None:
        self._cancel(pod)
        super().stop(pod)

    def delete(self, pod: str) -> bool:
        """The folder stays for as long as the job's processes may write to it."""
        had_a_job, found = self._cancel(pod), self.get(pod)
        is_on_a_node = found and found.address not in (None, pod)
        if is_on_a_node:
            return True
        existed = super().delete(pod)
        self._deleted.add(pod)
        return existed or had_a_job

    def _cancel(self, pod: str) -> bool:
        jobs = [job.id for job in self._jobs(f"--name={pod}") if job.state in _WAITING + _ALLOCATED]
        if jobs:
            self._run("scancel", "--quiet", *jobs)
        return bool(jobs)

    def _pods(self, *filters: str) -> list[Pod]:
        jobs = {job.name: job for job in self._jobs(*filters)}
        folders = {each.name: each for each in self._ask(machine.ListPods()).pods}
        found = (self._pod(name, jobs.get(name), folders.get(name)) for name in jobs | folders)
        return [pod for pod in found if pod]

    def _pod(self, name: str, job: _Job | None, folder: PodSighting | None) -> Pod | None:
        if folder and folder.runs_here and not (job and job.state in _ALLOCATED):
            return Pod(name, name, PodState.RUNNING, address=name)
        if job and job.state in _WAITING:
            if _NEVER_STARTS.fullmatch(job.reason):
                message = f"Slurm would never start job {job.id}: {job.reason}; see --sbatch."
                return Pod(name, name, PodState.IMPOSSIBLE, message=message)
            return Pod(name, name, PodState.QUEUED, message=f"job {job.id}, {job.reason}")
        is_ending = job and job.state == "COMPLETING" and folder and folder.kept_on
        if job and (job.state in _ALLOCATED or is_ending):
            way = f"{_INTO_A_JOB} --jobid={job.id} --nodelist={shlex.quote(job.first_node)}"
            minutes = options.minutes_in(job.limit)
            return Pod(
                name,
                name,
                PodState.RUNNING,
                region=job.nodes,
                address=f"{way} {name}",
                time_limit=minutes * 60 if minutes < math.inf else None,
            )
        was_cancelled = bool(job and job.state == "CANCELLED")
        if not (folder or was_cancelled):
            return None
        state = PodState.STOPPED if folder and folder.has_begun else PodState.DEAD
        return Pod(
            name,
            name,
            state,
            region=job.nodes if job else None,
            message=f"Slurm has ended job {job.id} ({job.state})." if job else "",
            was_cancelled=was_cancelled,
        )

    def _jobs(self, *filters: str) -> list[_Job]:
        listed = self._run(
            "squeue",
            "--me",
            "--all",
            "--noheader",
            "--states=all",
            "-o%A|%T|%N|%B|%l|%r|%j",
            *filters,
        )
        rows = (line.split("|", 6) for line in listed.splitlines())
        return [_Job(*row) for row in rows if len(row) == len(_Job._fields)]

    def _partitions_by_gres(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for line in self._run("sinfo", "--noheader", "--exact", "-o%P %G").splitlines():
            partition, _, resources = re.sub(r"\(.*?\)", "", line).partition(" ")
            for kind in re.findall(r"(?:^|,)gpu:(?:([^:,]*):)?\d+", resources):
                found.setdefault(f"gpu:{kind}" if kind else "gpu", []).append(partition)
        if not found:
            raise errors.BadHostError(f"{self.title} has no GPUs that you can see")
        return found

    def _try(self, terms: Terms, offer: Offer, excluded: Sequence[str]) -> _Trial:
        words = options.for_a_pod(terms, offer.id, excluded)
        done = self._ask(machine.RunProgram(["sbatch", "--test-only", *words], "#!/bin/sh\n"))
        if done.exit_code and _NO_ANSWER.search(done.errors):
            raise errors.OutageError(f"cannot reach {self.title}: {_said(done)}")
        if done.exit_code:
            return _Trial(refusal=_said(done))
        told = re.search(r"to start at (\S+).* in partition (\S+)", done.errors)
        return _Trial(*told.groups()) if told else _Trial()

    def _minutes_for(self, request: PodRequest) -> int:
        """Return as long as the run may take, or the partition allows."""
        partition = self._try(request.terms, request.offer, request.avoided_machines).partition
        asking = ("sinfo", "--noheader", "-o%l", f"--partition={partition}")
        limits = self._run(*asking).split() if partition else []
        longest = min(map(options.minutes_in, limits), default=math.inf)
        return max(int(min(math.ceil(request.seconds / 60), longest)), 1)

    def _run(self, *command: str) -> str:
        done = self._ask(machine.RunProgram(command))
        if done.exit_code:
            hint = "" if self._endpoint.url else "; --host names a cluster's login host"
            raise errors.OutageError(f"cannot reach {self.title}: {_said(done)}{hint}")
        return done.output


def _offer(gres: str) -> Offer:
    """A type's name is the cluster's own choice. What it does not tell, the gate will."""
    name = re.sub(r"[_-]", " ", gres.partition(":")[2]).upper() or "GPU"
    models = gpus.matching(name) if ":" in gres else []
    archs = {model.arch for model in models}
    arch = archs.pop() if len(archs) == 1 else None
    return Offer(gres, name, arch, vram_gb=0, price=0, stock="queue")


def _names_a_partition(terms: Terms) -> bool:
    return options.sets(options.of_the_user(terms.sbatch), "--part")


def _said(done: Printed) -> str:
    lines = (re.sub(r"^s\w+: (error: )?", "", line).strip() for line in done.errors.splitlines())
    return plain("; ".join(dict.fromkeys(filter(None, lines)))).rstrip(".") or "nothing"
