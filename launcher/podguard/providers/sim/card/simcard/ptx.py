"""Interprets simple PTX, which is enough to tell a right kernel from a wrong one."""

from __future__ import annotations

import ctypes
import operator
import re
from typing import Any

_ARITHMETIC: dict[str, Any] = {
    **dict.fromkeys(("mov", "cvta"), lambda a: a),
    **dict.fromkeys(("mad", "fma"), lambda a, b, c: a * b + c),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor")},
    "div": operator.floordiv,
    "rem": operator.mod,
    **dict.fromkeys(("setp.ne", "setp.neu"), operator.ne),
}
_TYPES: dict[str, Any] = {"u32": ctypes.c_uint32, "u64": ctypes.c_uint64, "f32": ctypes.c_float}
_LINE = re.compile(r"^(?:(\w+):\s*|\s+)(?:@(%\w+) )?([a-z][\w.]*) ([^;]+);", re.M)


def launch(entry: str, groups: int, threads: int, arguments: int) -> int:
    """Run one `.entry`, and return its first argument."""
    head, _, body = entry.partition("{")
    declared = re.findall(r"\.param \.(\w+) (\w+)", head)
    places = (ctypes.c_size_t * len(declared)).from_address(arguments)
    given = {
        name: _TYPES[kind].from_address(at).value for (kind, name), at in zip(declared, places)
    }
    lines = _LINE.findall(body)
    labels = {label: number for number, (label, *_) in enumerate(lines) if label}
    code = [
        (guard, opcode.split("."), re.findall(r"[%\w.]+", text)) for _, guard, opcode, text in lines
    ]
    numbers = {w: float(w) if "." in w else int(w) for *_, ws in code for w in ws if w[0].isdigit()}
    for group in range(groups):
        for thread in range(threads):
            ids = {"%tid.x": thread, "%ntid.x": threads, "%ctaid.x": group}
            _run(code, labels, {**given, **numbers, **ids})
    return int(given[declared[0][1]])


def _run(code: list[Any], labels: dict[str, int], registers: dict[str, Any]) -> None:
    at = 0
    while at < len(code):
        guard, (name, *kinds), (target, *sources) = code[at]
        at += 1
        if guard and not registers[guard]:
            continue
        values = [registers[source] for source in sources]
        if name == "bra":
            at = labels[target]
        elif name == "st":
            _TYPES[kinds[-1]].from_address(registers[target]).value = values[0]
        elif name == "ld":
            is_given = kinds[0] == "param"
            registers[target] = (
                values[0] if is_given else _TYPES[kinds[-1]].from_address(*values).value
            )
        else:
            result = _ARITHMETIC[f"{name}.{kinds[0]}" if name == "setp" else name](*values)
            is_narrow = kinds[-1] in ("u32", "b32") and kinds[0] != "wide"
            registers[target] = result & 0xFFFFFFFF if is_narrow else result
