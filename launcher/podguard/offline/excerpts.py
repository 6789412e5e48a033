"""Cuts a log of any size down to the parts that can explain it.

Logs repeat a few lines with other numbers in them. So a line is searched only when its shape, which
is what remains without the numbers, is new.
"""

from __future__ import annotations

import itertools
import string
from collections import Counter, deque
from collections.abc import Iterable, Iterator

from podguard_entrypoint.gate.rules import signatures

_OVERLAP = 4096
_FIRST_BLOCKS, _LAST_BLOCKS = 16, 8
_BLOCKS_A_CLUE = 2
# Words, in squashed text, near which a log names its GPU, build or driver.
_CLUES = (
    *("capabilit", "arch_list", "archlist", "driver", "foundversion", "+cu", "+rocm", "gfx"),
    *("nvidia", "geforce", "tesla", "radeon", "instinct", "site-packages"),
)
# Hexadecimal ids are numbers too. The point tells a measurement from an error's code.
_IN_A_SHAPE = set(f"{string.ascii_letters}.\n") - set(string.hexdigits)
_NOT_IN_A_SHAPE = bytes(byte for byte in range(256) if chr(byte) not in _IN_A_SHAPE)
_SHAPES_BYTES, _BYTES_A_SHAPE = 8_000_000, 100
_CONTEXT_LETTERS, _CONTEXT_LINES = 48, 24
"""How far around a new line the rest of a wrapped error may lie, in lines of known shapes."""


def of(blocks: Iterable[bytes]) -> str:
    """Keep the start, the end, and the first places where each error or clue occurs."""
    kept: list[bytes] = []
    recent = deque[tuple[bytes, bytes]]()
    """The last blocks, each with what to keep of it once it is no longer among them."""
    seen: Counter[str] = Counter()
    before, was_telling, shapes = b"", False, _Shapes()
    for number, block in enumerate(blocks):
        window = before + block
        text = shapes.news_in(window)
        marks = [signature.id for signature in signatures.within(text)] if text else []
        marks += [clue for clue in _CLUES if seen[clue] < _BLOCKS_A_CLUE and clue in text]
        is_telling = number < _FIRST_BLOCKS or any(seen[mark] < _BLOCKS_A_CLUE for mark in marks)
        seen.update(marks)
        if is_telling:
            recent.append((block, block if was_telling else b"\n" + window))
        else:
            recent.append((block, _whole_lines(block[:_OVERLAP]) if was_telling else b""))
        if len(recent) > _LAST_BLOCKS:
            kept += filter(None, [recent.popleft()[1]])
        before, was_telling = window[-_OVERLAP:], is_telling
    return b"".join([*kept, *(block for block, _ in recent)]).decode(errors="replace")


def _whole_lines(text: bytes) -> bytes:
    """Drop a last line that is cut, since half a number can pass for an error's code."""
    return text[: text.rfind(b"\n") + 1] or text


class _Shapes:
    """The shapes of the lines that need no second look."""

    def __init__(self) -> None:
        self._known: set[bytes] = set()
        self._latest: set[bytes] = set()
        self._bytes = 0

    def news_in(self, window: bytes) -> str:
        """Return, squashed, the lines of new shapes and those around them."""
        shapes = window.translate(None, _NOT_IN_A_SHAPE).split(b"\n")
        # A line that the window cuts is whole in its neighbour, unless it is very long.
        start = int(len(window) > _OVERLAP and 0 <= window.find(b"\n") < _OVERLAP // 4)
        end = len(shapes) - (b"\n" in window[-_OVERLAP // 4 :])
        if self._known.issuperset(itertools.islice(shapes, start, end)):
            return ""
        lines = window.split(b"\n")
        new = [n for n in range(start, end) if shapes[n] not in self._known]
        text = _squashed(b"\n".join(_with_context(lines, new)))
        examples = {shapes[n]: lines[n] for n in new}
        if signatures.turns_on_a_number(text):
            examples = {
                shape: line
                for shape, line in examples.items()
                if not signatures.turns_on_a_number(_squashed(line))
            }
        self._learn(set(examples))
        return text

    def _learn(self, shapes: set[bytes]) -> None:
        """Learn them one search late, since an error may go on in the next window."""
        self._bytes += sum(len(shape) + _BYTES_A_SHAPE for shape in self._latest - self._known)
        if self._bytes > _SHAPES_BYTES:
            self._known, self._bytes = set(), 0
        self._known |= self._latest
        self._latest = shapes


def _with_context(lines: list[bytes], chosen: list[int]) -> Iterator[bytes]:
    taken = set(chosen)
    for number, step in itertools.product(chosen, (-1, 1)):
        letters = 0
        for near in range(number + step, number + step * _CONTEXT_LINES, step):
            if near in taken or not 0 <= near < len(lines) or letters >= _CONTEXT_LETTERS:
                break
            taken.add(near)
            letters += len(_squashed(lines[near]))
    return (lines[number] for number in sorted(taken))


def _squashed(text: bytes) -> str:
    return signatures.squashed(signatures.plain(text.decode(errors="replace")))
