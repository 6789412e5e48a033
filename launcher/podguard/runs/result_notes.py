"""What the user is told of results that have been collected, at home or in a bucket."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from podguard_entrypoint.agent.protocol import ELSEWHERE, Collected
from podguard_entrypoint.files.result_store import EARLIER

from ..plumbing.units import counted, size
from ..records.attempt import Attempt, Reason
from ..records.run import Run
from .context import Context

_MOST_NAMED = 5


def record(context: Context, attempt: Attempt, collected: Collected) -> None:
    """Note what belongs in the closing lines, with the next save."""
    run, name = context.run, context.run.spec.results.checkpoint_dir
    run.left_behind |= collected.left
    run.caches = dict(collected.caches)
    for text in _warnings(run, collected):
        context.warn_at_the_end(text)
    if name and attempt.reason is Reason.FINISHED and not collected.has_checkpoint:
        context.warn_at_the_end(f"The job left nothing in --checkpoint-dir {name}.")


def announce(context: Context, collected: Collected, place: str) -> None:
    for pattern in collected.missing:
        text = (
            f"--collect {pattern} matched nothing that the job wrote, so everything is collected."
        )
        context.say("unmatched", text, level="warning")
    text = f"Collected {counted(collected.files, 'file')} ({size(collected.size)}) into {place}."
    if collected.is_from_elsewhere:
        text += f" What the job wrote outside its folder is in {ELSEWHERE}."
    context.say("collected", text if collected.files else "The job left no files in its folder.")
    if collected.set_aside:
        text = f"Files that a later pod began anew are kept among the results, in {EARLIER}*."
        context.say("earlier", text)
    if collected.caches:
        context.say("caches", f"Caches are not collected: {with_sizes(collected.caches)}.")


def started_over(run: Run) -> str:
    advice = "If it resumes only when told to, name its option with --resume-args."
    if run.spec.task.resume_args:
        advice = "Check that --resume-args is what it needs to resume."
    return (
        "The job has replaced the checkpoint that it was given, without reading it. "
        f"That is kept among the results, in {EARLIER}*. {advice}"
    )


def with_sizes(sizes: Mapping[str, int]) -> str:
    named = [f"{path} ({size(count)})" for path, count in sizes.items()]
    return ", ".join(named[:_MOST_NAMED]) + (" and more" if named[_MOST_NAMED:] else "")


def _warnings(run: Run, collected: Collected) -> Iterator[str]:
    if collected.started_over:
        yield started_over(run)
    for name in collected.changing:
        yield f"{name} was still being written after the job's end, and is copied as it then was."
    if renamed := [f"{name!r} is {held!r}" for name, held in collected.renamed]:
        more = f", and {len(renamed) - _MOST_NAMED} more" if renamed[_MOST_NAMED:] else ""
        yield f"Some names cannot be held there, so {', '.join(renamed[:_MOST_NAMED])}{more}."
