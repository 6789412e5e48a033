"""Asks the next questions before the last are answered, so that a long line stays full."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def answers_in_order(
    call: Callable[[T], R], questions: Iterable[T], at_once: Callable[[], int]
) -> Iterator[tuple[T, R]]:
    """Yield each question with its answer, asking ahead as far as `at_once` allows at the time."""
    pending: deque[tuple[T, Future[R]]] = deque()
    for question in questions:
        if not pending and at_once() == 1:
            yield question, call(question)
            continue
        pending.append((question, _started(call, question)))
        while len(pending) >= at_once():
            yield pending[0][0], pending.popleft()[1].result()
    while pending:
        yield pending[0][0], pending.popleft()[1].result()


def _started(call: Callable[[T], R], question: T) -> Future[R]:
    """Call in a thread that, unlike an executor's, does not keep the process from exiting."""
    answer: Future[R] = Future()

    def ask() -> None:
        try:
            answer.set_result(call(question))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    return answer
