"""How a message travels: one line of JSON and then any bytes, with the SHA-256 of both in a header.

A message is a named tuple or a dataclass, and its annotations say how to read it. A key that is
missing takes its default, and one that is unknown is passed over.
"""

from __future__ import annotations

import collections.abc
import dataclasses
import hashlib
import json
import struct
import sys
from functools import lru_cache
from typing import (
    IO,
    Any,
    Callable,
    Dict,
    Iterator,
    List,
    Mapping,
    Tuple,
    TypeVar,
    cast,
    get_args,
    get_origin,
)

from ..files.tree import Entry, Piece

T = TypeVar("T")

VERSION = 1
PORT = 8723
CHECKSUM_HEADER = "X-Podguard-Sha256"
MAX_PIECE = 4 << 20
# The loader's answers
AGENT_WANTED, AGENT_ACCEPTED = 428, 202

# Output is a log of frames: stream, length, bytes. Setup's output is kept apart from the job's.
STDOUT, STDERR, SETUP = 1, 2, 3
FRAME = struct.Struct("<BI")

_AS_ROWS = (Entry, Piece)  # they come by the thousand
_GENERICS_OF_PYTHON_3_8 = {"tuple": Tuple, "list": List, "dict": Dict}
_PLAIN = (str, int, float, type(None), *_AS_ROWS)


def pack(message: object) -> bytes:
    """Return a message, which may be None, as it is sent."""
    fields = _fields_of(message) if message is not None else {}
    payload = b"".join(value for value in fields.values() if isinstance(value, bytes))
    return json.dumps(encode(fields)).encode() + b"\n" + payload


def unpack(kind: type[T], packed: bytes) -> T:
    """Undo `pack`. Raises ValueError."""
    line, _, payload = packed.partition(b"\n")
    payloads = {
        name: payload for name, each in field_types(cast(type, kind)).items() if each is bytes
    }
    return decode(kind, {**json.loads(line), **payloads})


def encode(value: Any) -> Any:
    """Return a message, or anything that holds some, as `json` takes it. Bytes are left out."""
    if isinstance(value, _PLAIN):
        return value
    if hasattr(value, "_fields") or dataclasses.is_dataclass(value):
        value = _fields_of(value)
    if isinstance(value, collections.abc.Mapping):
        return {key: encode(item) for key, item in value.items() if not isinstance(item, bytes)}
    return [encode(item) for item in value]


def decode(kind: type[T], data: Any) -> T:
    """Undo `encode`. Raises ValueError."""
    try:
        message: T = _decoder(cast(type, kind))(data)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"this is no {kind}: {error}") from None
    return message


@lru_cache(maxsize=None)
def field_types(kind: type) -> dict[str, type]:
    """Return the type of each field. Any may hold None, so `| None` is dropped."""
    names = vars(sys.modules[kind.__module__])
    types = {}
    for name, annotation in getattr(kind, "__annotations__", {}).items():
        text = getattr(annotation, "__forward_arg__", annotation)
        types[name] = eval(text.replace(" | None", ""), names, _GENERICS_OF_PYTHON_3_8)
    return types


def checksum(message: bytes) -> str:
    return hashlib.sha256(message).hexdigest()


def frames(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield whole frames, and leave the file at the start of the first that is not whole yet."""
    while True:
        start = file.tell()
        header = file.read(FRAME.size)
        stream, length = FRAME.unpack(header) if len(header) == FRAME.size else (0, 0)
        data = file.read(length) if length <= MAX_PIECE else b""
        if not stream or len(data) < length:
            file.seek(start)
            return
        yield stream, data


def _fields_of(message: Any) -> Mapping[str, object]:
    """A call leaves out what has its default, since an old agent refuses fields that are new."""
    if not dataclasses.is_dataclass(message):
        return dict(message._asdict())
    values = ((field, getattr(message, field.name)) for field in dataclasses.fields(message))
    return {field.name: value for field, value in values if value != field.default}


@lru_cache(maxsize=None)
def _decoder(kind: Any) -> Callable[[Any], Any]:
    read = _reader(kind)
    return lambda data: None if data is None else read(data)


def _reader(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Entry:
        return lambda row: Entry(*row)
    if kind is Piece:
        return lambda row: Piece(Entry(*row[0]), *row[1:])
    if hasattr(kind, "_fields") or dataclasses.is_dataclass(kind):
        readers = {name: _decoder(each) for name, each in field_types(kind).items()}
        return lambda data: kind(**{k: readers[k](v) for k, v in data.items() if k in readers})
    if origin in (dict, collections.abc.Mapping):
        value = _decoder(arguments[1])
        return lambda data: {key: value(item) for key, item in data.items()}
    if origin is tuple and arguments[-1] is not Ellipsis:
        return lambda data: tuple(_decoder(each)(item) for each, item in zip(arguments, data))
    if origin in (tuple, list, collections.abc.Sequence):
        return lambda data: (list if origin is list else tuple)(map(_decoder(arguments[0]), data))
    return lambda data: data
