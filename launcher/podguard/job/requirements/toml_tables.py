"""A TOML document whose values are checked as they are taken."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from podguard_entrypoint.errors import UsageError

from ...system import text
from .steps import Line, place_of


class Document:
    def __init__(self, name: str, content: str, *, inside: str | None = None) -> None:
        """`inside` is the file that holds the TOML, if it is only a part of that."""
        self.name = name
        self._file = inside or content
        self._values = text.parse_toml(content, name)

    @classmethod
    def read(cls, name: str, path: Path) -> Document:
        return cls(name, text.read(path) if path.is_file() else "")

    def table(self, *key: str) -> dict[str, Any] | None:
        value = self._get(key)
        if value is not None and not isinstance(value, dict):
            dotted = ".".join(key)
            raise UsageError(f"{self.name}: {dotted} must be a table, written [{dotted}]")
        return value

    def list_of(self, kind: type, *key: str) -> list[Any]:
        value = self._get(key)
        if value is None:
            return []
        if not (isinstance(value, list) and all(isinstance(item, kind) for item in value)):
            expected = "tables" if kind is dict else 'texts, such as ["torch"]'
            raise UsageError(f"{self.name}: {'.'.join(key)} must be a list of {expected}")
        return value

    def text(self, *key: str) -> str:
        value = self._get(key)
        return value if isinstance(value, str) else ""

    def lines(self, *key: str) -> list[Line]:
        return [self.line(item) for item in self.list_of(str, *key)]

    def line(self, requirement: str, written: str | None = None) -> Line:
        return Line(requirement, place_of(written or requirement, self.name, self._file))

    def _get(self, key: tuple[str, ...]) -> Any:
        parent = self.table(*key[:-1]) if len(key) > 1 else self._values
        return (parent or {}).get(key[-1])
