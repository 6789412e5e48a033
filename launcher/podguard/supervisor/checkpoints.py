"""The copy at home from which a job goes on: on its next pod, or in a run that resumes it."""

from __future__ import annotations

import contextlib
import os
import posixpath
import shutil
from dataclasses import replace
from pathlib import Path

from podguard_entrypoint.files.local import LocalTree, entry_at, remove_path, walk
from podguard_entrypoint.files.manifests import CHECKPOINT, Manifest, is_of_the_checkpoint
from podguard_entrypoint.files.names import OWN_FOLDER, fitted
from podguard_entrypoint.files.result_store import DamagedCopyError, ResultStore
from podguard_entrypoint.files.tree import Entry, Progress, is_within, silent, sync
from podguard_entrypoint.protocol.messages import MANIFEST, RESTORED, stored_name

from ..job.buckets import urls
from ..model.attempt import Attempt, Reason, ResultState
from ..model.plan import Plan
from ..model.run import Run
from ..pods.channel import UnreachableError
from ..pods.pod_tree import PodTree
from ..system import room
from ..system.trace import passing_over
from .context import AttemptContext


def store_of(run: Run, *, with_journal: bool = True) -> ResultStore[LocalTree]:
    root = run.results_folder
    tree = LocalTree(
        str(root),
        str(root / OWN_FOLDER / "arriving"),
        str(run.folder / "have") if with_journal else None,
        require_room=lambda needed: room.require(root, needed),
    )
    return ResultStore(tree)


def rank_at_home(run: Run) -> list[int]:
    """Return the rank of the best copy here, which is empty if there is none."""
    best = store_of(run).best()
    return best.rank if best else []


def upload(context: AttemptContext, progress: Progress) -> bool:
    """Give a pod the best copy here, less what the user has deleted. Return if there is one."""
    run, store = context.run, store_of(context.run)
    manifest, have = store.best(), store.tree.list()
    if manifest:
        gone = [e for e in manifest.entries if e.is_file and e.path not in have]
        lacks_a_part = any(map(is_of_the_checkpoint, gone))
        unusable = {*gone, *(manifest.checkpoint if lacks_a_part else ())}
        manifest = manifest._replace(entries=[e for e in manifest.entries if e not in unusable])
    has_run = any(earlier.job_started for earlier in run.attempts)
    is_elsewhere = run.plan.terms.volume or run.bucket_folder or not run.plan.results.checkpoint_dir
    if has_run and not (is_elsewhere or (manifest and manifest.checkpoint)):
        text = "No whole checkpoint was copied from --checkpoint-dir, so the job starts over."
        context.say_once("no-checkpoint", text)
    if manifest is None:
        return False
    pod = PodTree(context.channel(), RESTORED)
    pod.save(MANIFEST, manifest.dump())  # from which the pod tells what it lacks
    files = {stored_name(e.version): e for e in manifest.to_restore() if e.is_file}
    entries = [e._replace(name=name, path=have[e.path].path) for name, e in files.items()]
    if sync(entries, pod, progress):
        raise UnreachableError("the last copy of the job's files changed while it was sent")
    return True


def is_trusted(attempt: Attempt) -> bool:
    """Whether the job succeeded. One that failed may have done so in the middle of a save."""
    return attempt.reason is Reason.FINISHED and not attempt.job_exit_code


def is_on_a_volume_of_both(plan: Plan, volume: str | None) -> bool:
    """Whether a run's checkpoint lies on the network volume that another run has too."""
    folder, terms = plan.results.checkpoint_dir, plan.terms
    return bool(
        folder and volume and volume == terms.volume and is_within(folder, terms.volume_path)
    )


def is_in_place(earlier: Plan, volume: str | None, folder: str) -> bool:
    """Whether a new run finds an earlier one's checkpoint on their volume, newer than any copy."""
    return is_on_a_volume_of_both(earlier, volume) and folder == earlier.results.checkpoint_dir


def in_a_bucket(run: Run) -> str | None:
    """Return the URL of the run's folder that holds an ended run's last whole checkpoint."""
    if run.checkpoint:
        return run.checkpoint if urls.is_url(run.checkpoint) else None
    has_succeeded = any(is_trusted(a) and a.results is ResultState.BUCKET for a in run.attempts)
    return run.bucket_folder if has_succeeded and run.plan.results.checkpoint_dir else None


def at_home(run: Run) -> Path | None:
    """Return the last whole checkpoint of an ended run, if it is still where it was put."""
    place = Path(run.checkpoint) if run.checkpoint else None
    if place is None and run.plan.results.checkpoint_dir and any(map(is_trusted, run.attempts)):
        place = run.results_folder / _name_among_the_results(run, _last_copy(run))
    return place if place and next(walk(str(place.resolve())), None) else None


def settle(run: Run) -> Path | None:
    """Leave plain files among an ended run's results, and return its last whole checkpoint.

    What came from the last pod may be newer, so that stays, and the whole one goes beside it.
    Raises OSError.
    """
    store, place = store_of(run), None
    if not (manifests := store.manifests()):
        return at_home(run) if run.checkpoint else None
    store.show(manifests[-1])
    best, have = max(manifests, key=lambda manifest: manifest.rank), store.tree.list()
    names = {entry.version: name for name, entry in have.items() if not is_within(name, OWN_FOLDER)}
    entries = [e._replace(path=names.get(e.version, e.path)) for e in best.entries]
    if best.is_whole and best.checkpoint:
        best, top = best._replace(entries=entries), _name_among_the_results(run, best)
        place = run.results_folder / top
        if _described(best.checkpoint) != _described(manifests[-1].checkpoint):
            place = run.results_folder / _put_beside(run, best, top)
        (run.folder / MANIFEST).write_bytes(best.dump())
    needed = {e.path for e in entries if place and not is_of_the_checkpoint(e)}
    store.tree.remove([n for n in have if is_within(n, OWN_FOLDER) and n not in needed])
    if not any(is_within(name, OWN_FOLDER) for name in needed):
        remove_all(run)
    return place


def remove_all(run: Run) -> None:
    shutil.rmtree(run.results_folder / OWN_FOLDER, ignore_errors=True)
    with contextlib.suppress(OSError):  # it is not empty, or not there
        run.results_folder.rmdir()


def go_on_from(run: Run, earlier: Run) -> None:
    """Let a run that is not stored yet resume an earlier one. Raises OSError."""
    buckets = run.plan.buckets
    if buckets and run.batch:
        buckets = replace(buckets, checkpoint_from=in_a_bucket(earlier))
    run.plan = replace(run.plan, resumes_from=earlier.created, buckets=buckets)
    _inherit(run, earlier)


def _inherit(run: Run, earlier: Run) -> None:
    """Let a new run begin with an earlier one's files, as they now are here. Raises OSError."""
    folder, entries = run.plan.results.checkpoint_dir, []
    if not folder or not (source := at_home(earlier)):
        return
    last = _last_copy(earlier)
    if not is_in_place(earlier.plan, run.plan.terms.volume, folder):
        top = _name_among_the_results(run, None)
        names = {entry.path: entry.place for entry in last.checkpoint} if last else {}
        for entry in walk(str(source.resolve())):
            place = names.get(os.path.relpath(entry.path, earlier.results_folder))
            name = posixpath.join(top, entry.name).rstrip("/")
            entries.append(entry._replace(name=name, place=place or f"{CHECKPOINT}:{entry.name}"))
    for entry in (e for e in last.entries if not is_of_the_checkpoint(e)) if last else ():
        with passing_over(FileNotFoundError):
            found = (
                entry_at(str(earlier.results_folder / entry.path), "") if entry.is_file else entry
            )
            entries.append(found._replace(name=entry.name, place=entry.place))
    entries = [e._replace(version=f"{earlier.id}-{number}") for number, e in enumerate(entries)]
    try:
        store_of(run).inherit(entries)
    except DamagedCopyError as error:
        raise OSError(str(error)) from None


def _last_copy(run: Run) -> Manifest | None:
    """Return where an ended run's files lay in its pod, unless that note has been deleted."""
    with passing_over(FileNotFoundError):
        return Manifest.parse((run.folder / MANIFEST).read_bytes())
    return None


def _name_among_the_results(run: Run, copy: Manifest | None) -> str:
    for entry in (e for e in copy.checkpoint if e.name) if copy else ():
        return entry.name.removesuffix(entry.place.partition(":")[2]).rstrip("/")
    return os.path.normpath(f"/{run.plan.results.checkpoint_dir}").lstrip("/")


def _described(entries: list[Entry]) -> set[tuple[str, int, int]]:
    return {(entry.name, entry.size, entry.modified) for entry in entries if entry.is_file}


def _put_beside(run: Run, whole: Manifest, top: str) -> str:
    tree, beside = store_of(run, with_journal=False).tree, f"{top}.last-whole"
    remove_path(tree.path_of(beside))
    of_it = (entry for entry in whole.entries if entry.name and is_within(entry.name, top))
    renamed = [entry._replace(name=beside + entry.name[len(top) :]) for entry in of_it]
    entries = [entry for _, entry in fitted(renamed, tree)]
    tree.link([entry for entry in entries if entry.is_file])
    tree.write([entry for entry in entries if not entry.is_file], silent)
    return beside
