"""Copies the results home, and keeps a failed job's pod for a while if asked to."""

from __future__ import annotations

import contextlib

from podguard_entrypoint import durations

from ...link.channel import AgentError, Channel, UnreachableError
from ...link.copies import EARLIER, Copies
from ...link.mirror import Synced
from ...plumbing.units import counted, size
from ...records.run import Attempt, Phase, Reason
from ..context import Context
from .silence import Silence


def collect(context: Context, attempt: Attempt) -> None:
    run = context.run
    silence = Silence(context, attempt)
    copies = Copies(run, attempt)

    def progress(done: int, total: int) -> None:
        if done:
            silence.broken()
        context.doing(f"Downloading results: {size(done)} of {size(total)}")
        if context.may_discard:
            raise UnreachableError("the download was broken off")

    context.doing("Downloading results")
    while attempt.phase is Phase.COLLECTING:
        if context.may_discard:
            return context.move(attempt, Phase.DELETING)
        try:
            synced = copies.finish(progress, with_checkpoint=attempt.reason is not Reason.FINISHED)
        except UnreachableError as error:
            silence.endure(error)
        except (AgentError, OSError) as error:
            text = f"The results cannot be copied to {run.results_folder}: {error}."
            context.say("collect-failed", text, level="warning")
            attempt.may_revive = False
            context.move(attempt, Phase.STOPPING)
        else:
            _collected(context, attempt, synced)
    return None


def keep(context: Context, attempt: Attempt) -> None:
    run, clock = context.run, context.clock
    if attempt.keep_until is None:
        attempt.keep_until = clock.now() + run.spec.limits.keep_on_failure
        context.save()
        context.say(
            "keeping",
            f"The pod is kept for {durations.show(run.spec.limits.keep_on_failure)}. Look around "
            f"with `podguard exec -it {run.id} -- bash`; `podguard cancel {run.id}` ends it.",
        )
    context.doing("Kept for debugging")
    channel, silence = Channel(run, attempt), Silence(context, attempt)
    while clock.now() < attempt.keep_until and attempt.phase is Phase.KEEPING:
        if context.cancellation or context.is_over_budget(attempt):
            break
        try:
            channel.call("status")
            silence.broken()
            clock.sleep(min(context.patience.retry, 1))
        except UnreachableError as error:
            silence.endure(error)
    context.move(attempt, Phase.DELETING)


def _collected(context: Context, attempt: Attempt, synced: Synced) -> None:
    run = context.run
    failed = attempt.reason is Reason.FINISHED and attempt.job_exit_code
    attempt.collected = True
    is_kept = failed and run.spec.limits.keep_on_failure
    context.move(attempt, Phase.KEEPING if is_kept else Phase.DELETING)
    for pattern in synced.unmatched:
        text = (
            f"--collect {pattern} matched nothing, so all that the job changed counts as results."
        )
        context.say("unmatched", text, level="warning")
    files = f"{counted(synced.files, 'file')} ({size(synced.size)})"
    text = f"Collected {files} into {run.results_folder}."
    context.say("collected", text if synced.files else "The job left no files.")
    if any(run.results_folder.glob(f"{EARLIER}*")):
        context.say("earlier", f"Files that a later pod wrote anew are kept there in {EARLIER}*.")
    with contextlib.suppress(UnreachableError):
        Channel(run, attempt).call("release")
