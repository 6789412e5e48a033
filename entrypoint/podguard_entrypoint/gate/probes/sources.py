"""A job's Python source: the files that its command leads to, and what they import."""

from __future__ import annotations

import ast
import os
import re
import warnings
from enum import IntEnum
from functools import lru_cache
from typing import Iterator, NamedTuple

from ..tables import packages
from .command import Command
from .files import read_text

_MAX_FILES = 500
LARGEST_PARSED = 300_000
"""Parsing can take 500 times a text's size in memory."""
_NEVER = 255
_PLAIN_IMPORT = r"(?:import|from) (\w[\w.]*)"
_IMPLIED = -1
"""In place of a level: the job does not import the package, but makes a library do so."""


class Chance(IntEnum):
    """How likely a piece of code is to run."""

    MAYBE = 0
    LIKELY = 1
    """It is in a function used outside an `if` or `try`, or in a file that only some paths find."""
    SURE = 2


class Import(NamedTuple):
    name: str
    """The top-level package."""
    path: str
    line: int
    chance: Chance
    is_local: bool
    dotted: str = ""
    """The whole name, such as `torch.utils.data.DataLoader`; empty if it is only implied."""


class JobSource(NamedTuple):
    texts: dict[str, str]
    """By path. Code from the command line has the empty path."""
    chances: dict[str, Chance]
    imports: list[Import]
    is_whole: bool
    """Whether every file was found and parsed."""
    line_chances: dict[str, bytearray]

    def lines(self, at_least: Chance) -> Iterator[tuple[str, int, str, Chance]]:
        """Yield the path, number, text and chance of lines of code, but no comment or docstring."""
        for path, text in self.texts.items():
            for number, (line, chance) in enumerate(zip(text.split("\n"), self.line_chances[path])):
                if at_least <= chance < _NEVER and line.lstrip()[:1] not in ("", "#"):
                    yield path, number + 1, line, Chance(chance)


def read_source(command: Command, cwd: str = ".") -> JobSource:
    script = os.path.join(cwd, command.script) if command.script else None
    roots = [os.path.dirname(script)] if script else []
    reader = _Reader([*roots, cwd, os.path.join(cwd, "src")])
    if command.module:
        stem = os.path.normpath(os.path.join(cwd, *command.module.split(".")))
        reader.mains.update((f"{stem}.py", f"{stem}/__main__.py"))
    if script:
        reader.mains.add(os.path.normpath(script))
    if command.code:
        reader.read(command.code, "", cwd, Chance.SURE)
    if command.module:
        reader.follow(f"{command.module}.__main__", reader.roots, Chance.SURE, ("", 0))
    if script:
        reader.read_file(script, Chance.LIKELY if command.only_names_the_script else Chance.SURE)
    is_whole = bool(reader.parsed) and all(reader.parsed)
    return JobSource(reader.texts, reader.chances, reader.imports, is_whole, reader.line_chances)


class _Reader:
    def __init__(self, roots: list[str]) -> None:
        self.roots = roots
        self.mains = {""}
        """The paths that run as `__main__`."""
        self.line_chances: dict[str, bytearray] = {}
        self.texts: dict[str, str] = {}
        self.chances: dict[str, Chance] = {}
        self.imports: list[Import] = []
        self.parsed: list[bool] = []

    def read_file(self, path: str, chance: Chance) -> None:
        path = os.path.normpath(path)
        if not os.path.isfile(path) or len(self.texts) >= _MAX_FILES:
            self.parsed.append(False)
        elif chance > self.chances.get(path, -1):
            self.read(read_text(path), path, os.path.dirname(path), chance)

    def read(self, text: str, path: str, folder: str, chance: Chance) -> None:
        self.texts[path], self.chances[path] = text, chance
        likely = min(chance, Chance.LIKELY)
        lines = self.line_chances[path] = bytearray([likely]) * (text.count("\n") + 1)
        tree = _parsed(text)
        self.parsed.append(tree is not None)
        if tree is None:
            numbered = enumerate((re.match(_PLAIN_IMPORT, each) for each in text.split("\n")), 1)
            imports = [(found[1], 0, number, likely) for number, found in numbered if found]
        else:
            imports = list(_imports(tree, chance, lines, is_main=path in self.mains))
        for name, level, line, its_chance in imports:
            if level == _IMPLIED:
                self.imports.append(Import(name, path, line, min(its_chance, Chance.LIKELY), False))
                continue
            roots = [os.path.join(folder, *[".."] * (level - 1))] if level else self.roots
            self.follow(name, roots, its_chance, (path, line))

    def follow(self, name: str, roots: list[str], chance: Chance, place: tuple[str, int]) -> None:
        parts = name.split(".")
        is_local = False
        for root in roots:
            stems = [os.path.join(root, *parts[: n + 1]) for n in range(len(parts))]
            for path in (p for stem in stems for p in (f"{stem}.py", f"{stem}/__init__.py")):
                if os.path.isfile(path):
                    is_local = True
                    self.read_file(path, chance if root == roots[0] else min(chance, Chance.LIKELY))
        if roots is self.roots:
            self.imports.append(Import(parts[0], *place, chance, is_local, name))


def _parsed(text: str) -> ast.AST | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text) if len(text) <= LARGEST_PARSED else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # as for a newer Python
        return None


def _imports(
    tree: ast.AST, at_most: Chance, lines: bytearray, *, is_main: bool
) -> Iterator[tuple[str, int, int, Chance]]:
    """Yield each import's name, level, line and chance, and note the chance of every line."""
    reached = _walk(tree, Chance.SURE, None, is_main)
    used = {n.id for n, chance in reached if isinstance(n, ast.Name) and chance >= Chance.LIKELY}
    for node, chance in _walk(tree, at_most, used, is_main):
        if isinstance(node, ast.stmt):
            is_prose = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            first, last = node.lineno - 1, min(node.end_lineno or 0, len(lines))
            lines[first:last] = bytes([_NEVER if is_prose else chance]) * (last - first)
        if isinstance(node, ast.Import):
            yield from ((alias.name, 0, node.lineno, chance) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            yield from (
                (prefix + each.name, node.level, node.lineno, chance) for each in node.names
            )
        else:
            yield from ((name, _IMPLIED, line, chance) for name, line in _implied_by(node))


def _walk(
    tree: ast.AST, chance: Chance, used: set[str] | None, is_main: bool
) -> Iterator[tuple[ast.AST, Chance]]:
    """Yield the nodes in order, with their chance. Only `used` functions are called, or all."""
    pending = [(tree, chance)]
    while pending:
        node, chance = pending.pop()
        yield node, chance
        chance, children = min(chance, _chance_inside(node, used, is_main)), []
        for child in ast.iter_child_nodes(node):
            children.append((child, chance))
            if isinstance(child, ast.If) and isinstance(child.body[-1], ast.Return):
                chance = Chance.MAYBE
        pending += reversed(children)


def _implied_by(node: ast.AST) -> Iterator[tuple[str, int]]:
    """Yield the package that a call or attribute makes another library import, with its line."""
    if isinstance(node, ast.keyword) and isinstance(node.value, ast.Constant):
        words, line = f"{node.arg}={node.value.value!s}", node.value.lineno
    elif isinstance(node, ast.Attribute):
        words, line = node.attr, node.lineno
        if _is_torch_compile(node):
            yield "triton", line
    else:
        return
    if words in _implications():
        yield (_implications()[words], line)


@lru_cache(maxsize=None)
def _implications() -> dict[str, str]:
    return {words: package.name for package in packages.known() for words in package.implied_by}


def _is_torch_compile(node: ast.Attribute) -> bool:
    is_compile = node.attr == "compile" and getattr(node.value, "id", "") == "torch"
    return is_compile and os.environ.get("TORCHDYNAMO_DISABLE") != "1"


def _chance_inside(node: ast.AST, used: set[str] | None, is_main: bool) -> Chance:
    if isinstance(node, (ast.If, ast.IfExp)):
        return Chance.LIKELY if is_main and "__main__" in ast.dump(node.test) else Chance.MAYBE
    if isinstance(node, ast.With):
        return Chance.MAYBE if "suppress" in ast.dump(node.items[0]) else Chance.LIKELY
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        return Chance.LIKELY if used is None or node.name in used else Chance.MAYBE
    handlers = getattr(node, "handlers", ())
    if any(getattr(handler.type, "id", "") != "KeyboardInterrupt" for handler in handlers):
        return Chance.MAYBE
    is_branch = hasattr(node, "orelse") or hasattr(node, "cases")
    return Chance.LIKELY if is_branch else Chance.SURE
