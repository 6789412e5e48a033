"""Dataclasses as JSON documents, for what is stored.

A missing key takes the field's default and an unknown one is passed over, so adding a field with
a default needs no migration.
"""

from __future__ import annotations

import json
from typing import Any, TypeVar

import cattrs

from podguard_entrypoint.protocol import wire

T = TypeVar("T")
Document = dict[str, Any]

_PLAIN = (str, int, float, bool)


def _as_stored(value: Any, kind: Any) -> Any:
    """Leave a plain value alone, where cattrs would turn 50.5 into 50 and null into "None"."""
    return value if kind in _PLAIN else kind(value)


_converter = cattrs.Converter(detailed_validation=False)
for _kind in _PLAIN:
    _converter.register_structure_hook(_kind, _as_stored)


def _is_a_message(kind: Any) -> bool:
    return hasattr(kind, "_fields")


# By their fields' names, where cattrs would store a named tuple as a list.
_converter.register_unstructure_hook_func(_is_a_message, wire.encode)
_converter.register_structure_hook_func(_is_a_message, lambda data, kind: wire.decode(kind, data))


def to_document(value: Any) -> Document:
    document: Document = _converter.unstructure(value)
    return document


def from_document(kind: type[T], document: Document) -> T:
    """Return the value that a document describes, or raise ValueError."""
    try:
        return _converter.structure(document, kind)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"this is no stored {kind.__name__}: {error!r}") from None


def dumps(value: Any) -> str:
    return json.dumps(to_document(value))


def loads(kind: type[T], text: str) -> T:
    return from_document(kind, json.loads(text))
