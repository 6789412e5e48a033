"""Reads and writes manifests, keeping their comments, order and indentation."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from podguard_entrypoint.errors import UsageError


class Manifest:
    def __init__(self, content: str, name: str) -> None:
        self._yaml = YAML()
        self._yaml.preserve_quotes = True
        self._yaml.width = 1 << 30
        lists = re.search(r"(?m)^( *)[\w-]+:\s*(?:#.*)?\n( *)- ", content)
        offset = max(0, len(lists[2]) - len(lists[1])) if lists else 0
        self._yaml.indent(mapping=2, sequence=offset + 2, offset=offset)
        # The parser drops comments that stand before the first "---".
        preamble = re.match(r"(?:[ \t]*(?:#.*)?\n)*---[ \t]*\n", content)
        self._preamble = preamble.group() if preamble else ""
        try:
            self.documents = [doc for doc in self._yaml.load_all(content) if doc is not None]
        except YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            where = f"{name}, line {mark.line + 1}" if mark else name
            raise UsageError(
                f"{where}: not valid YAML: {getattr(error, 'problem', error)}"
            ) from None
        have_kinds = [isinstance(each, dict) and "kind" in each for each in self.documents]
        if not (have_kinds and all(have_kinds)):
            raise UsageError(f"{name} is not a Kubernetes manifest: each document needs a kind")

    def __str__(self) -> str:
        output = io.StringIO()
        self._yaml.dump_all(self.documents, output)
        text = output.getvalue()
        is_kept = self._preamble.partition("---")[0].strip() in text
        return text if is_kept else self._preamble + text


def words(values: Iterable[Any]) -> CommentedSeq:
    """Return a list on one line, its text quoted: Kubernetes would read a bare `on` as true."""
    line = CommentedSeq(DoubleQuotedScalarString(v) if isinstance(v, str) else v for v in values)
    line.fa.set_flow_style()
    return line
