"""Dotted versions as tuples of integers, so that 570.26 sorts before 570.124.06."""

from __future__ import annotations

import re
from typing import Tuple

Version = Tuple[int, ...]


def parse(text: str | None) -> Version:
    """Return the leading numbers of `text`: `2.4.1+cu124` gives (2, 4, 1), nonsense gives ()."""
    match = re.match(r"\d{1,9}(\.\d{1,9})*", text or "")
    return tuple(map(int, match.group().split("."))) if match else ()


def show(version: Version) -> str:
    return ".".join(map(str, version))


def satisfies(version: str, specifier: str) -> bool:
    """Whether a release meets clauses such as `>=2.4,<3` or `==2.6.*`, by its numbers alone."""
    return all(
        _meets(parse(version), sign, parse(number), is_prefix=number.endswith("*"))
        for sign, number in re.findall(r"([<>=!~]+) *([\d.*]+)", specifier)
    )


def _meets(have: Version, sign: str, wanted: Version, *, is_prefix: bool) -> bool:
    if sign == "~=":
        return have[: len(wanted) - 1] == wanted[:-1] and _meets(
            have, ">=", wanted, is_prefix=False
        )
    length = len(wanted) if is_prefix else max(len(have), len(wanted))
    have, wanted = ((*version, *[0] * length)[:length] for version in (have, wanted))
    if have == wanted:
        return "=" in sign and sign != "!="
    return sign == "!=" or ("<" if have < wanted else ">") in sign


def public(version: str | None) -> str:
    """Return a version without its local part, such as `+cu128`."""
    return (version or "").partition("+")[0]
