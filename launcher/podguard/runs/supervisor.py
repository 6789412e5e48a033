"""The process that owns a run and drives it to its end, whatever becomes of the terminal."""

from __future__ import annotations

import sys

import structlog

from podguard_entrypoint import durations, targets, versions
from podguard_entrypoint.errors import PodguardError

from .. import providers
from ..planning import dead_ends, lessons, ranking
from ..planning.decision import EXIT_NOT_GONE, decide, for_error
from ..plumbing import locks
from ..plumbing.clock import Clock, Patience
from ..providers.errors import OutageError
from . import closing, ownership, twins
from .context import Context, HoldError
from .phases import STEPS
from .phases.creating import create
from .records import Conclusion, Phase, State
from .store import Store

_log = structlog.get_logger()
_CRASHES_IN_A_ROW = 3


def supervise(run_id: str, clock: Clock, patience: Patience) -> None:
    """Drive a run to its end, unless it has an owner. While a pod may be billing, come back."""
    store = Store()
    give_up_at = None
    while _own(store, run_id, clock, patience) and _may_be_billing(store, run_id):
        give_up_at = give_up_at or clock.awake() + patience.offline
        again_at = clock.awake() + 4 * patience.provider_poll
        while clock.awake() < again_at and _may_be_billing(store, run_id):
            clock.sleep(patience.retry)
        if clock.awake() >= give_up_at or not _may_be_billing(store, run_id):
            return
        ownership.reopen(store, run_id, may_start_pod=False)


def _own(store: Store, run_id: str, clock: Clock, patience: Patience) -> bool:
    with locks.held_if_free(ownership.lock_path(run_id)) as mine:
        run = store.get(run_id)
        if not mine or run is None:
            return False
        provider = providers.connect(run.spec.endpoint, clock, patience)
        context = Context(run, store, provider, clock, patience)
        _drive(context)
        closing.announce(context)
        give_up_at = clock.awake() + patience.offline
        while (
            run.state is State.ENDED and twins.are_possible(context) and clock.awake() < give_up_at
        ):
            twins.delete_any(context)
            clock.sleep(patience.provider_poll)
        return True


def _may_be_billing(store: Store, run_id: str) -> bool:
    run = store.find(run_id)
    return run.state is State.HELD and bool(
        run.conclusion and run.conclusion.exit_code == EXIT_NOT_GONE
    )


def _drive(context: Context) -> None:
    crashes = 0
    while context.run.state is State.ACTIVE:
        began = context.clock.awake()
        try:
            _step(context)
            crashes = 0
        except HoldError as hold:
            closing.hold(context, hold.conclusion)
        except Exception as error:
            _log.exception("crashed")
            crashes = crashes + 1 if context.clock.awake() - began < context.patience.glance else 1
            if crashes >= _CRASHES_IN_A_ROW:
                _wind_down(context, error)
            context.clock.sleep(context.patience.provider_poll)


def _step(context: Context) -> None:
    run, cancellation = context.run, context.cancellation
    if attempt := run.current:
        STEPS[attempt.phase](context, attempt)
    elif conclusion := decide(run, context.clock.now(), cancellation and cancellation.signal):
        closing.end(context, conclusion)
    else:
        _rent(context)


def _rent(context: Context) -> None:
    run, now = context.run, context.clock.now()
    spec = run.spec
    twins.delete_any(context)
    learnt = lessons.learn(run, context.store.faulty_machines(spec.endpoint.url, now))
    try:
        offers = context.provider.offers(learnt.terms, ranking.hints(spec.wish, learnt))
    except PodguardError as error:
        lasts = (
            max(context.patience.outage, spec.limits.wait)
            if isinstance(error, OutageError)
            else None
        )
        return _wait_or_end(context, for_error(error), lasts)
    candidates = ranking.rank(offers, spec.wish, learnt)
    _tell_what_changed(context, candidates, learnt)
    if candidates and candidates[0].obstacle is None:
        return create(context, candidates[0], learnt.terms)
    dead_end = dead_ends.explain(candidates, spec.wish, learnt)
    return _wait_or_end(
        context, dead_end.conclusion, spec.limits.wait if dead_end.waiting_may_help else None
    )


def _tell_what_changed(
    context: Context, candidates: list[ranking.Candidate], learnt: lessons.Lessons
) -> None:
    run = context.run
    last = run.attempts[-1] if run.attempts and run.waiting_since is None else None
    unfit = [c.offer for c in candidates if c.obstacle is ranking.Obstacle.BUILD]
    if last and last.blame == "gpu" and unfit:
        archs = ", ".join(targets.ordered(offer.arch or "unknown" for offer in unfit))
        text = f"Dropped {len(unfit)} offer{'s' * (len(unfit) != 1)} that would fail too ({archs})."
        context.say("replanned", text)
    elif last and last.blame == "driver":
        text = f"Asking for a host whose driver has CUDA {versions.show(learnt.min_cuda)} or later."
        context.say("replanned", text)
    elif last and last.offer.bid and not learnt.terms.spot:
        context.say("replanned", "Renting on demand from now on, as --on-demand-after asks.")


def _wait_or_end(context: Context, conclusion: Conclusion, seconds: float | None) -> None:
    run, clock = context.run, context.clock
    since = run.waiting_since or clock.now()
    left = since + (seconds or 0) - clock.now()
    if left <= 0:
        return closing.end(context, conclusion)
    if run.waiting_since is None:
        context.say("waiting", f"{conclusion.message} Waiting up to {durations.show(left)}.")
    context.doing("Waiting for a GPU")
    # Vast.ai counts the rows that an account reads in a day, so a long wait asks less often.
    pause = min(max(context.patience.stock_poll, (clock.now() - since) / 10), left)
    until = clock.now() + pause
    run.waiting_since, run.offers_valid_from = since, until
    context.save()
    while clock.now() < until and not context.cancellation:
        clock.sleep(min(0.25, pause))
    return None


def _wind_down(context: Context, error: Exception) -> None:
    """A defect of ours must not leave a pod billing."""
    run, attempt = context.run, context.run.current
    message = f"podguard failed ({error!r}); the details are in {run.folder / 'supervisor.log'}."
    if (
        attempt
        and attempt.pod
        and attempt.phase not in (Phase.STOPPING, Phase.STOPPED, Phase.DELETING)
    ):
        context.say("crashed", message, level="warning")
        attempt.may_revive, run.rents_no_more = False, True
        attempt.message = attempt.message or message
        context.move(attempt, Phase.STOPPING)
    elif attempt:
        closing.hold(context, Conclusion("error", 1, message))
    else:
        closing.end(context, Conclusion("error", 1, message))


def main() -> None:
    steps = structlog.processors
    structlog.configure([steps.TimeStamper("iso"), steps.format_exc_info, steps.JSONRenderer()])
    try:
        supervise(sys.argv[1], Clock(), Patience())
    except PodguardError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
