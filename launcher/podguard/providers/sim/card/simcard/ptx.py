"""Interprets straight-line integer PTX, which is enough to tell a right kernel from a wrong one."""

from __future__ import annotations

import ctypes
import re

_ARITHMETIC = {
    "mov": lambda a: a,
    "cvta": lambda a: a,
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "mad": lambda a, b, c: a * b + c,
}


def launch(source: str, threads: int, parameters: list[int]) -> None:
    names = re.findall(r"\.param \.u64 (\w+)", source)
    instructions = re.findall(r"^\s*([a-z][\w.]*) ([^;]+);", source.partition("{")[2], re.M)
    for thread in range(threads):
        registers = {"%tid.x": thread, **dict(zip(names, parameters))}
        for opcode, text in instructions:
            _execute(opcode, [operand.strip(" []") for operand in text.split(",")], registers)


def _execute(opcode: str, operands: list[str], registers: dict[str, int]) -> None:
    target, *sources = operands
    values = [registers[name] if name in registers else int(name) for name in sources]
    if opcode == "ld.param.u64":
        registers[target] = values[0]
    elif opcode == "ld.global.u32":
        registers[target] = ctypes.c_uint32.from_address(values[0]).value
    elif opcode == "st.global.u32":
        ctypes.c_uint32.from_address(registers[target]).value = values[0]
    else:
        registers[target] = _ARITHMETIC[opcode.partition(".")[0]](*values)  # type: ignore[operator]
