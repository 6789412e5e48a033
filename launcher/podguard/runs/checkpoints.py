"""A job's checkpoint folder: copied home whole, carried to the next pod, delivered at the end."""

from __future__ import annotations

import filecmp
import os
import re
import shutil
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from podguard_entrypoint import durations
from podguard_entrypoint.agent.checkpoints import rank_of
from podguard_entrypoint.agent.listing import is_within

from ..agent_client.channel import Channel, Progress
from ..agent_client.local_tree import LocalTree
from ..agent_client.mirror import Mirror, listing_of
from ..buckets import urls
from ..records.attempt import Attempt, Reason, ResultState
from ..records.run import Run
from ..records.spec import Spec
from .context import Context


class CheckpointCopy:
    """Copies the folder home. Only a snapshot that has arrived whole replaces the last."""

    def __init__(
        self,
        run: Run,
        attempt: Attempt,
        channel: Channel,
        warn: Callable[[str, str], None],
        warn_after: float,
    ) -> None:
        """`warn` gets a subject and a text once no copy has been possible for so many seconds."""
        self._run = run
        self._attempt = attempt.number
        self._channel = channel
        self._warn = warn
        self._warn_after = warn_after
        self._incoming = _folder(run) / f"incoming-{attempt.number}"
        journal = run.folder / f"have-checkpoint-{attempt.number}"
        self._mirror = Mirror(channel, LocalTree(self._incoming, journal))
        self._unsaved = True
        self._blocked_since: float | None = None

    def update(self, progress: Progress) -> None:
        if not self._run.spec.results.checkpoint_dir:
            return
        listing = listing_of(self._channel, "checkpoint", progress)
        self.note_obstacle(listing.notes.obstacle)
        if listing.entries is None:
            return
        was_unsaved, self._unsaved = self._unsaved, True
        synced = self._mirror.fetch(listing, progress)
        if synced.whole:
            self._mirror.remove_deleted(listing)
            if synced.fetched or was_unsaved:
                _promote(self._incoming, rank_of(self._attempt, listing.entries))
            self._unsaved = False

    def note_obstacle(self, obstacle: str | None, *, has_copy: bool = False) -> None:
        now = time.monotonic()
        self._blocked_since = (self._blocked_since or now) if obstacle else None
        if obstacle and now - (self._blocked_since or now) >= self._warn_after:
            has_copy = has_copy or bool(last_checkpoint(self._run))
            fate = "goes back to the last whole copy" if has_copy else "starts over"
            self._warn(
                obstacle.partition(", because")[0],
                f"After {durations.show(self._warn_after)}, --checkpoint-dir "
                f"{self._run.spec.results.checkpoint_dir} still {obstacle}. If the pod is lost "
                f"now, the job {fate}.",
            )


def last_checkpoint(run: Run) -> Path | None:
    link = _folder(run) / "last"
    return link.resolve() if link.exists() else None


def rank_at_home(run: Run) -> list[int]:
    """Return the rank of the last whole checkpoint here, which is empty if there is none."""
    last = last_checkpoint(run)
    found = re.match(r"whole-(\d+)-(\d+)-", last.name) if last else None
    return [*map(int, found.groups())] if found else [0, 0] if last else []


def _promote(incoming: Path, rank: Sequence[int]) -> None:
    """Make what has arrived the last whole checkpoint, in one rename, and drop all older ones."""
    whole = Path(tempfile.mkdtemp(prefix=f"whole-{rank[0]}-{rank[1]}-", dir=incoming.parent))
    shutil.copytree(incoming, whole, symlinks=True, copy_function=_link, dirs_exist_ok=True)
    whole.with_suffix(".link").symlink_to(whole.name)
    last = whole.with_suffix(".link").replace(incoming.parent / "last")
    for path in set(incoming.parent.iterdir()) - {incoming, whole, last}:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def to_upload(context: Context, attempt: Attempt) -> Path | None:
    """Pack the last whole checkpoint, once for each attempt so that its upload can resume."""
    run = context.run
    archive, source = _folder(run) / f"for-{attempt.number}.tar", last_checkpoint(run)
    if source and not archive.exists():
        with tarfile.open(archive.with_suffix(".new"), "w") as tar:
            for child in sorted(source.iterdir()):
                tar.add(child, child.name)
        archive.with_suffix(".new").replace(archive)
    if archive.exists():
        return archive
    has_run = any(earlier.job_started for earlier in run.attempts)
    if (
        has_run
        and run.spec.results.checkpoint_dir
        and not (run.spec.terms.volume or run.bucket_folder)
    ):
        text = "No whole checkpoint was copied from --checkpoint-dir, so the job starts over."
        context.say("no-checkpoint", text, level="warning")
    return None


def warn_if_none(run: Run, results: Sequence[str]) -> Iterator[str]:
    """Yield a warning if none of a finished job's results lies in its checkpoint folder."""
    name = run.spec.results.checkpoint_dir
    if name and not any(f"{result}/".startswith(f"{name.lstrip('/')}/") for result in results):
        yield f"The job left nothing in --checkpoint-dir {name}."


def is_trusted(attempt: Attempt) -> bool:
    """Whether the job succeeded. One that failed may have done so in the middle of a save."""
    return attempt.reason is Reason.FINISHED and not attempt.job_exit_code


def is_on_a_volume_of_both(spec: Spec, volume: str | None) -> bool:
    """Whether a run's checkpoint folder lies on the network volume that another run has too."""
    folder, terms = spec.results.checkpoint_dir, spec.terms
    return bool(
        folder and volume and volume == terms.volume and is_within(folder, terms.volume_path)
    )


def is_in_place(earlier: Spec, volume: str | None, folder: str) -> bool:
    """Whether a new run finds an earlier one's folder on their volume, newer than any copy."""
    return is_on_a_volume_of_both(earlier, volume) and folder == earlier.results.checkpoint_dir


def in_a_bucket(run: Run) -> str | None:
    """Return the URL of the run's folder that holds an ended run's last whole checkpoint."""
    if run.checkpoint:
        return run.checkpoint if urls.is_url(run.checkpoint) else None
    has_succeeded = any(is_trusted(a) and a.results is ResultState.BUCKET for a in run.attempts)
    return run.bucket_folder if has_succeeded and run.spec.results.checkpoint_dir else None


def at_home(run: Run) -> Path | None:
    """Return the last whole checkpoint of an ended run, if it is still where it was put."""
    place = Path(run.checkpoint) if run.checkpoint else last_checkpoint(run)
    if place is None and run.spec.results.checkpoint_dir and any(map(is_trusted, run.attempts)):
        place = _among_the_results(run)
    return place if place and place.is_dir() and any(place.iterdir()) else None


def deliver(context: Context) -> None:
    """Move the last whole checkpoint among the results, for a job that did not finish."""
    run = context.run
    try:
        if folder := _copy_to_results(run):
            run.checkpoint = str(folder)
            context.say("checkpoint", f"The last whole checkpoint is in {folder}.")
    except OSError as error:
        text = f"The last whole checkpoint stays in {last_checkpoint(run)}: {error}."
        context.say("checkpoint", text, level="warning")
    else:
        remove_all(run)


def remove_all(run: Run) -> None:
    shutil.rmtree(_folder(run), ignore_errors=True)


def inherit(run: Run, earlier: Run) -> None:
    """Let a new run begin with an earlier one's checkpoint, if there is one. Raises OSError."""
    folder = run.spec.results.checkpoint_dir
    is_needed = folder and not is_in_place(earlier.spec, run.spec.terms.volume, folder)
    if is_needed and (source := at_home(earlier)):
        whole = _folder(run) / "whole-inherited"
        shutil.copytree(source, whole, symlinks=True)
        whole.with_name("last").symlink_to(whole.name)


def _among_the_results(run: Run) -> Path:
    return run.results_folder / os.path.normpath(f"/{run.spec.results.checkpoint_dir}").lstrip("/")


def _folder(run: Run) -> Path:
    return run.folder / "checkpoints"


def _copy_to_results(run: Run) -> Path | None:
    """Copy the last whole checkpoint into the results, and return its place there.

    What was collected from the last pod may be newer, so it stays, and the copy goes beside it.
    """
    source, name = last_checkpoint(run), run.spec.results.checkpoint_dir
    if not (source and name):
        return None
    target = _among_the_results(run)
    if run.rented and run.rented[-1].results is ResultState.HOME and target.exists():
        if _is_same(source, target):
            return target
        target = target.with_name(f"{target.name}.last-whole")
    elif target.is_symlink():  # it leads to files of the pod that the copy must not overwrite
        target.unlink()
    for link in filter(Path.is_symlink, source.rglob("*")):
        (target / link.relative_to(source)).unlink(missing_ok=True)
    shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
    return target


def _link(source: str, target: str) -> None:
    """Give a checkpoint's file a second name.

    The mirror replaces files and never rewrites them, so a hard link is as good as a copy.
    """
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _is_same(one: Path, other: Path) -> bool:
    ours, theirs = (
        sorted(path.relative_to(root) for path in root.rglob("*") if path.is_file())
        for root in (one, other)
    )
    return ours == theirs and all(filecmp.cmp(one / n, other / n, shallow=False) for n in ours)
