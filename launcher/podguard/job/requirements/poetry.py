"""Poetry's own tables, as ordinary requirements."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from packaging.utils import canonicalize_name

from podguard_entrypoint import versions

from .steps import Line
from .toml_tables import Document

_TABLE = ("tool", "poetry")
_CLAUSE = re.compile(r"(\^|~=?|[<>=!]=?|)\s*(\d[\w.*+!-]*)")


def is_package(document: Document) -> bool:
    return (document.table(*_TABLE) or {}).get("package-mode") is not False


def pythons(document: Document) -> str:
    return _specifier(document.text(*_TABLE, "dependencies", "python"))


def requirements(document: Document) -> tuple[list[Line], dict[str, list[Line]]]:
    """Return what is always needed, and the extras."""
    listed = list(_listed(document, "dependencies"))
    extras = {}
    for extra in document.table(*_TABLE, "extras") or ():
        names = {canonicalize_name(n) for n in document.list_of(str, *_TABLE, "extras", extra)}
        extras[extra] = [line for line, _ in listed if line.name in names]
    return [line for line, is_optional in listed if not is_optional], extras


def groups(document: Document) -> dict[str, list[Line]]:
    return {
        canonicalize_name(n): [line for line, _ in _listed(document, "group", n, "dependencies")]
        for n in document.table(*_TABLE, "group") or ()
    }


def _listed(document: Document, *key: str) -> Iterator[tuple[Line, bool]]:
    for name, value in (document.table(*_TABLE, *key) or {}).items():
        for choice in value if isinstance(value, list) else [value]:
            fields = choice if isinstance(choice, dict) else {"version": choice}
            if name != "python":
                line = document.line(_requirement(name, fields), written=f"{name} =")
                yield line, bool(fields.get("optional"))


def _requirement(name: str, fields: dict[str, Any]) -> str:
    if "path" in fields:
        return str(fields["path"])
    extras = fields.get("extras")
    named = f"{name}[{','.join(map(str, extras))}]" if isinstance(extras, list) and extras else name
    revision = next((f"@{fields[key]}" for key in ("rev", "tag", "branch") if key in fields), "")
    url = f"git+{fields['git']}{revision}" if "git" in fields else fields.get("url")
    wanted = f"{named} @ {url} " if url else named + _specifier(str(fields.get("version", "")))
    clauses = _CLAUSE.findall(_specifier(str(fields.get("python", ""))))
    markers = [_python_marker(sign, version) for sign, version in clauses]
    if "platform" in fields:
        markers.append(f"sys_platform == '{fields['platform']}'")
    if "markers" in fields:
        markers.append(f"({fields['markers']})")
    return f"{wanted}; {' and '.join(markers)}" if markers else wanted.strip()


def _python_marker(sign: str, version: str) -> str:
    is_a_series = sign in ("==", "!=") and version.count(".") == 1
    return f"{'python_version' if is_a_series else 'python_full_version'} {sign} '{version}'"


def _specifier(constraint: str) -> str:
    """Translate `^1.2` and `~1.2`. A specifier cannot say `||`, so that leaves it open."""
    clauses = []
    for sign, version in [] if "|" in constraint else _CLAUSE.findall(constraint):
        number = versions.parse(version)
        if sign in ("^", "~"):
            first_not_zero = next((n for n, part in enumerate(number) if part), len(number) - 1)
            at = first_not_zero if sign == "^" else min(1, len(number) - 1)
            clauses += [f">={version}", f"<{versions.show((*number[:at], number[at] + 1))}"]
        else:
            clauses.append(f"{'==' if sign in ('', '=') else sign}{version}")
    return ",".join(clauses)
