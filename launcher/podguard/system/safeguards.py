"""The steps on which a promise rests, each under a name.

The chaos tests replace one at a time, and require that a promise is then seen to break.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")

BY_NAME: dict[str, Callable[..., Any]] = {}


def safeguard(name: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    def register(function: Callable[P, T]) -> Callable[P, T]:
        BY_NAME[name] = function

        @functools.wraps(function)
        def call(*arguments: P.args, **options: P.kwargs) -> T:
            return cast(T, BY_NAME[name](*arguments, **options))

        return call

    return register
