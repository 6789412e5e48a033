"""Reads and writes manifests, keeping their comments, order and indentation."""

from __future__ import annotations

import copy
import io
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.comments import Comment, CommentedMap, CommentedSeq, Format
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from podguard_entrypoint.errors import UsageError

from ...system.text import MAX_DEPTH

MAX_BYTES = 8_000_000
MAX_REPEATED = 50_000
"""How many values a file's aliases may stand for. Long text counts as one for each 100 letters."""
_SEPARATOR = re.compile(r"(^(?:%.*\n)*---[ \t]*(?:#.*)?(?:\n|\Z))", re.M)
_BOOLEAN_TO_KUBERNETES = ("y", "n", "yes", "no", "on", "off")


class _Constructor(RoundTripConstructor):
    """To Kubernetes, what looks like a date is text."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_scalar)


class _Part(NamedTuple):
    """A separator, or what stands between two."""

    text: str
    as_read: list[Any]
    now: list[Any]


class ManifestFile:
    """Change `documents` in place. One that stays as it was is written back to the letter."""

    def __init__(self, content: str, name: str) -> None:
        self._yaml = YAML()
        self._yaml.Constructor = _Constructor
        self._yaml.preserve_quotes = True
        self._yaml.width = 1 << 30
        lists = re.search(r"(?m)^( *)[\w-]+:\s*(?:#.*)?\n( *)- ", content)
        offset = max(0, len(lists[2]) - len(lists[1])) if lists else 0
        self._yaml.indent(mapping=2, sequence=offset + 2, offset=offset)
        self._parts: list[_Part] = []
        self._repeated = 0
        line = 1
        for text in _SEPARATOR.split(content):
            self._parts.append(self._read(text, name, line))
            line += text.count("\n")
        self.documents = [document for part in self._parts for document in part.now]
        have_kinds = [isinstance(each, dict) and "kind" in each for each in self.documents]
        if not (have_kinds and all(have_kinds)):
            raise UsageError(f"{name} is not a Kubernetes manifest: each document needs a kind")

    def write(self, added: Iterable[Any]) -> str:
        parts = [p.text if p.now == p.as_read else self._write(p.now) for p in self._parts]
        text = "".join(parts).rstrip(" ").removesuffix("\n") + "\n"
        text += "".join(f"---\n{self._write([document])}" for document in added)
        is_taken_for_json = text.lstrip().startswith("{") and _from_json(text) is None
        return f"---\n{text}" if is_taken_for_json else text

    def _read(self, text: str, name: str, first_line: int) -> _Part:
        try:
            found = () if _SEPARATOR.match(text) else _from_json(text) or self._yaml.load_all(text)
            documents = [document for document in found if document is not None]
            self._count_values(documents, name, {}, 0)
            return _Part(text, documents, list(map(unshared, documents)))
        except RecursionError:
            raise UsageError(
                f"{name} is nested deeper than the limit of {MAX_DEPTH} levels, or has an alias "
                "inside its own anchor"
            ) from None
        except UsageError:
            raise
        except (YAMLError, ValueError, TypeError) as error:
            mark = getattr(error, "problem_mark", None)
            where = f"{name}, line {first_line + mark.line}" if mark else name
            problem = getattr(error, "problem", error)
            raise UsageError(f"{where}: not valid YAML: {problem}") from None

    def _count_values(self, node: Any, name: str, seen: dict[int, int], depth: int) -> int:
        """Return how many values a node has with its aliases written out, without doing that."""
        if depth > MAX_DEPTH:
            raise RecursionError
        if id(node) in seen:
            self._repeated += seen[id(node)]
            if self._repeated > MAX_REPEATED:
                raise UsageError(
                    f"{name}: aliases repeat more than the limit of {MAX_REPEATED:,} values"
                )
            return seen[id(node)]
        inner = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        weight = 1 + sum(self._count_values(each, name, seen, depth + 1) for each in inner)
        if isinstance(node, str):
            weight += len(node) // 100
        if weight > 1:
            seen[id(node)] = weight
        return weight

    def _write(self, documents: list[Any]) -> str:
        output = io.StringIO()
        self._yaml.dump_all(documents, output)
        return output.getvalue()


def words(values: Iterable[Any]) -> CommentedSeq:
    """Return a list on one line, its text quoted: Kubernetes would read a bare `on` as true."""
    line = CommentedSeq(map(_quoted, values))
    line.fa.set_flow_style()
    return line


def unshared(node: Any) -> Any:
    """Write aliases and merge keys out, so that a change in one place shows in no other."""
    own: CommentedMap | CommentedSeq
    if isinstance(node, dict):
        own = CommentedMap((key, unshared(value)) for key, value in node.items())
    elif isinstance(node, list):
        own = CommentedSeq(map(unshared, node))
    else:
        return node
    for style in (Comment.attrib, Format.attrib):
        if hasattr(node, style):
            setattr(own, style, copy.deepcopy(getattr(node, style)))
    return own


def _quoted(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            _quoted(key) if key.lower() in _BOOLEAN_TO_KUBERNETES else key: _quoted(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return list(map(_quoted, value))
    return DoubleQuotedScalarString(value) if isinstance(value, str) else value


def _from_json(text: str) -> list[Any] | None:
    try:
        return [_quoted(json.loads(text))]
    except ValueError:
        return None
