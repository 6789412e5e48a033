"""What setup.py, setup.cfg and `[tool.setuptools]` say, as far as shows without running them."""

from __future__ import annotations

import ast
import configparser
import re
import warnings
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ...system import text
from ...system.trace import passing_over
from .steps import Line, Origin, place_of
from .toml_tables import Document

_KEYS = ("name", "install_requires", "extras_require", "python_requires")
_UNKNOWN = object()
_MAX_VALUES = 20_000


class SetupArguments(NamedTuple):
    name: str
    requirements: list[Line] | None
    extras: dict[str, list[Line]]
    pythons: str


class _File(NamedTuple):
    """A value that is read from a requirements file."""

    name: str


def read(path: Path, shown: str, document: Document) -> SetupArguments:
    values: dict[str, Any] = {}
    origin = ("", "")
    for name, parse in (("setup.cfg", _from_config), ("setup.py", _from_script)):
        content = text.read(path / name, lossy=True) if (path / name).is_file() else None
        found = {} if content is None else parse(content)
        if "install_requires" in found or not origin[1]:
            origin = (str(PurePosixPath(shown, name)), content or "")
        values |= found
    values |= _from_pyproject(document)

    def lines(value: Any) -> list[Line] | None:
        if isinstance(value, _File):
            return _in_file(path / value.name, str(PurePosixPath(shown, value.name)))
        if isinstance(value, str):
            return [Line(each, place_of(each, *origin)) for _, each in _plain_lines(value)]
        parts = [lines(item) for item in value] if isinstance(value, list) else [None]
        return None if None in parts else [line for part in parts for line in part or ()]

    extras = values.get("extras_require")
    own_name, pythons = (values.get(key) for key in ("name", "python_requires"))
    is_left_to_others = document.table("project") is not None or not origin[1]
    return SetupArguments(
        own_name if isinstance(own_name, str) else "",
        lines(values.get("install_requires", _UNKNOWN if is_left_to_others else [])),
        {str(k): lines(v) or [] for k, v in extras.items()} if isinstance(extras, dict) else {},
        pythons if isinstance(pythons, str) else "",
    )


class _Script:
    """Follows the arguments of `setup()` through literals, and names that are set only once."""

    def __init__(self, tree: ast.Module) -> None:
        self._nodes = list(ast.walk(tree))
        self._values_left = _MAX_VALUES

    def arguments(self) -> dict[str, Any]:
        calls = (node for node in self._nodes if isinstance(node, ast.Call))
        call = next((c for c in calls if ast.unparse(c.func).rpartition(".")[2] == "setup"), None)
        given = {keyword.arg: keyword.value for keyword in call.keywords} if call else {}
        values = {key: self._value(given[key]) for key in _KEYS if key in given}
        is_hidden = call is None or None in given or "pbr" in given
        return {"install_requires": _UNKNOWN, **values} if is_hidden else values

    def _value(self, node: ast.AST) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise RecursionError
        match node:
            case ast.Constant(str(literal)):
                return literal
            case ast.List(items) | ast.Tuple(items):
                return [self._value(item) for item in items]
            case ast.Starred(inner):
                return self._value(inner)
            case ast.Dict(keys, items):
                pairs = zip(keys, items, strict=True)
                return {k.value: self._value(v) for k, v in pairs if isinstance(k, ast.Constant)}
            case ast.BinOp(left, ast.Add(), right):
                parts = [self._value(left), self._value(right)]
                return _UNKNOWN if any(isinstance(part, str) for part in parts) else parts
            case ast.Name(name):
                return self._named(name)
        return self._read_by(node)

    def _named(self, name: str) -> Any:
        uses = [node for node in self._nodes if isinstance(node, ast.Name) and node.id == name]
        is_changed = any(isinstance(n, ast.Attribute) and n.value in uses for n in self._nodes)
        stores = [node for node in uses if isinstance(node.ctx, ast.Store)]
        setting = (n for n in self._nodes if isinstance(n, ast.Assign) and n.targets == stores)
        assignment = next(setting, None)
        return _UNKNOWN if assignment is None or is_changed else self._value(assignment.value)

    def _read_by(self, node: ast.AST) -> Any:
        """Return the requirements file that an expression names or, failing that, the script."""
        for nodes in (ast.walk(node), self._nodes):
            literals = {str(each.value) for each in nodes if isinstance(each, ast.Constant)}
            files = [name for name in literals if re.fullmatch(r"[\w./-]*req[\w./-]*\.txt", name)]
            if len(files) == 1:
                return _File(files[0])
        return _UNKNOWN


def _in_file(path: Path, shown: str) -> list[Line] | None:
    if not path.is_file():
        return None
    numbered = _plain_lines(text.read(path, lossy=True))
    return [Line(each, Origin(shown, n)) for n, each in numbered if not each.startswith("-")]


def _plain_lines(content: str) -> list[tuple[int, str]]:
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in content.splitlines())
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def _from_pyproject(document: Document) -> dict[str, Any]:
    def files(*key: str) -> list[_File]:
        named = (document.table("tool", "setuptools", "dynamic", *key) or {}).get("file", [])
        return [_File(str(name)) for name in (named if isinstance(named, list) else [named])]

    extras = document.table("tool", "setuptools", "dynamic", "optional-dependencies") or ()
    values = {
        "install_requires": files("dependencies"),
        "extras_require": {name: files("optional-dependencies", name) for name in extras},
    }
    return {key: value for key, value in values.items() if value}


def _from_config(content: str) -> dict[str, Any]:
    def value(written: str) -> Any:
        names = written.removeprefix("file:").split(",")
        return [_File(name.strip()) for name in names] if written.startswith("file:") else written

    config = configparser.ConfigParser(interpolation=None, strict=False)
    with passing_over(configparser.Error):
        config.read_string(content)
    sections = [config[name] for name in ("metadata", "options") if name in config]
    values = {key: value(section[key]) for section in sections for key in _KEYS if key in section}
    if "options.extras_require" in config:
        extras = config["options.extras_require"]
        values["extras_require"] = {name: value(written) for name, written in extras.items()}
    return values


def _from_script(content: str) -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _Script(ast.parse(content)).arguments()
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {"install_requires": _UNKNOWN}
