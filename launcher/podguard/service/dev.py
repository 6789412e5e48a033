"""A pod to work in: its request, the one that a folder has already, and sending it changes."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.tree import FOLDER_VERSION, Progress, lacking
from podguard_entrypoint.protocol import calls
from podguard_entrypoint.protocol.messages import CHANGES, AgentPhase

from ..job import checkout, fingerprints
from ..job.assembly import assemble
from ..job.snapshot import Snapshot
from ..model import secrets
from ..model.attempt import Stage
from ..model.request import OPTIONS
from ..model.run import Run, RunState
from ..model.store import Store
from ..pods.channel import AgentError, Channel, PodGoneError, UnreachableError
from ..pods.pod_tree import PodTree
from ..system import home, locks
from ..system.trace import passing_over
from . import settings
from .runs import agent_of
from .settings import Settings

USUAL_IDLE_TIMEOUT = 1800.0
ONLY_FOR_JOBS = ("each", "parallel", "resume", "resume_args")
_MEANT_FOR_JOBS = (*ONLY_FOR_JOBS, "collect", "idle_timeout", "name")
"""In a settings file. --collect would leave the user's edits in the pod."""
_MAY_DIFFER = ("name", "detach", "dry_run", "force")
_EXTENDED = ("timeout", "budget", "keep")


class Changes(NamedTuple):
    sent: list[str]
    removed: list[str]
    conflicts: list[str]
    """Changed on both sides."""
    for_setup: list[str]
    """Those of the sent files that setup has read."""


def settings_for(given: Mapping[str, Any]) -> Settings:
    asked = settings.resolve(given, not_from_files=_MEANT_FOR_JOBS)
    idle_timeout = asked.request.idle_timeout or USUAL_IDLE_TIMEOUT
    request = replace(asked.request, is_dev=True, idle_timeout=idle_timeout)
    return asked._replace(request=replace(request, each=(), parallel=None, resume_args=None))


def of_this_folder(store: Store, name: str | None) -> list[Run]:
    """Return its unfinished dev runs and those of folders above, the nearest and latest first."""
    runs = (run for run in reversed(store.unfinished()) if run.request.is_dev)
    here = (run for run in runs if run.plan.is_of_this_folder and name in (None, run.request.name))
    return sorted(here, key=lambda run: -len(run.request.folder.parts))


def alone_in_this_folder() -> AbstractContextManager[None]:
    """Keep another `dev` from looking for a pod until ours is stored."""
    name = hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:16]
    return locks.held(home.folder("dev") / f"{name}.lock")


def refuse_other_options(run: Run, asked: Settings, store: Store) -> None:
    """A pod that is there cannot become another, and an option must not be ignored."""
    request = secrets.for_the_store(asked.request, run.plan.task.secrets)
    if request.from_:
        request = replace(request, from_=store.find(request.from_).id)
    for option in (each for each in OPTIONS if each.name in asked.given.difference(_MAY_DIFFER)):
        if option.name == "env":
            env, given = run.plan.task.env, (each.partition("=") for each in asked.request.env)
            is_same = all(name in env and (not s or env[name] == text) for name, s, text in given)
        else:
            is_same = getattr(request, option.name) == getattr(run.request, option.name)
        if not is_same:
            way = f"`podguard cancel {run.id}` ends it, and another --name starts a second"
            way = f"`podguard extend {run.id}` changes that" if option.name in _EXTENDED else way
            raise UsageError(f"this folder's dev pod, {run.id}, has another --{option.key}; {way}")


def is_open(run: Run) -> bool:
    """Whether the pod says so itself. It may have ended while nobody was watching."""
    attempt = run.current
    if run.state is RunState.ACTIVE and attempt and attempt.phase is Stage.WORKING:
        with passing_over(UnreachableError, AgentError):
            status = Channel(attempt.lease, run.agent_path).status()
            return status.phase == AgentPhase.RUNNING and not status.ending
    return False


def send_changes(run: Run, progress: Progress) -> Changes:
    """Bring the pod's project up to date, and the copy from which a later pod would get it."""
    task, snapshot = run.plan.task, Snapshot(run.folder)
    env = tuple(f"{name}={value}" for name, value in task.env.items())
    request = run.request.with_commands(lambda text: secrets.revealed(text, task.secrets))
    with locks.held(run.folder / "changes.lock"):
        job = assemble(replace(request, env=env), lambda _: snapshot.stamps())
        if not snapshot.update(job.selection, since=run.created):
            raise PodGoneError(
                f"the pod of run {run.id} has just ended; `podguard dev` starts another"
            )
        checkout.record(job.selection, job.task.secrets.values(), run.folder)
        entries, channel = snapshot.entries(), agent_of(run)
        try:
            tree = PodTree(channel, CHANGES)
            have = tree.list()
            new, removed = lacking(entries, have), sorted(have.keys() - {e.name for e in entries})
            if changed := tree.write(new, progress):
                raise UsageError(f"{min(changed)} changed while it was sent; try again")
            conflicts = set(channel.call(calls.MergeChanges(removed)).conflicts)
        except (AgentError, UnreachableError) as error:
            raise PodGoneError(f"the changes cannot be sent: {error}") from None
    sent = [e.name for e in new if (e.is_file or e.link) and e.name not in conflicts]
    for_setup = [name for name in sent if job.setup_command and fingerprints.is_for_builds(name)]
    gone = [n for n in removed if n not in conflicts and have[n].version != FOLDER_VERSION]
    return Changes(sent, gone, sorted(conflicts), for_setup)
