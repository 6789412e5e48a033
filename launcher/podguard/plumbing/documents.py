"""Dataclasses as JSON documents, for what is stored.

A missing key takes the field's default and an unknown one is passed over, so adding a field with
a default needs no migration.
"""

from __future__ import annotations

import dataclasses
import json
import types
import typing
from enum import Enum
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def dumps(value: Any) -> str:
    return json.dumps(dataclasses.asdict(value))


def loads(kind: type[T], text: str) -> T:
    restored: T = _restore(kind, json.loads(text))
    return restored


def _restore(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if value is None:
        return None
    if origin in (types.UnionType, typing.Union):
        return _restore(arguments[0], value)
    if origin in (tuple, list):
        return origin(_restore(arguments[0], item) for item in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = _hints(kind)
        return kind(**{k: _restore(hints[k], item) for k, item in value.items() if k in hints})
    return kind(value) if isinstance(kind, type) and issubclass(kind, Enum) else value


@cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)
