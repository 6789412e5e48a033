"""Starts a slot's run. Whatever goes wrong becomes an ended run, which is listed and reported."""

from __future__ import annotations

import time
from dataclasses import replace

from .. import providers
from ..records.spec import ResultOptions
from ..records.store import Store
from ..service import launching
from ..service.requests import RunRequest
from .tick import Start


def start(order: Start, request: RunRequest, store: Store) -> None:
    """Plan the run with what earlier tries have left of the budget, and start its supervisor."""
    if request.budget:
        spent = sum(earlier.cost(time.time()) for earlier in order.earlier)
        request = replace(request, budget=max(request.budget - spent, 0))
    if cut_off := [earlier for earlier in order.earlier if earlier.checkpoint]:
        request = replace(request, resume=cut_off[-1].id)
    results = ResultOptions("", notify=request.notify)
    try:
        results = request.result_options()
        plan = launching.plan(request, store)
        plan.spec = replace(plan.spec, results=order.apply_to(plan.spec.results))
        launching.launch(plan, store, order.run_id)
    except Exception as error:  # nobody is watching, so even a defect must be reported
        _record(order, error, store, request.provider, results)


def record_unstarted(order: Start, error: Exception, store: Store) -> None:
    """Report a slot whose arguments could not even be read. A run that exists is left alone."""
    _record(order, error, store, providers.DEFAULT, ResultOptions("", notify=order.schedule.notify))


def _record(
    order: Start, error: Exception, store: Store, provider: str, results: ResultOptions
) -> None:
    if store.get(order.run_id) is None:
        results = order.apply_to(results)
        failed = launching.unplanned(order.run_id, provider, results, order.schedule.name)
        launching.record_failure(store, failed, error)
