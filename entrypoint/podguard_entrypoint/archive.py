"""This package as one file. The same source and root certificates give the same bytes."""

from __future__ import annotations

import ast
import io
import re
import zipfile
from functools import lru_cache
from pathlib import Path

from . import roots

_MAIN = "from podguard_entrypoint.cli import main\nraise SystemExit(main())\n"
_ONLY_FOR_RUNS = re.compile(r"(agent|machine)/|(files|protocol)/(?!(__init__|tree|wire)\.py)")


@lru_cache(maxsize=None)
def build(*, small: bool = False) -> bytes:
    """Return this package as a zip file that Python can run.

    By default files are stored: zlib's output differs by version, and a Python may lack it.
    A `small` one is compressed, and holds the gate without the agent, the roots and docstrings.
    """
    package = Path(__file__).parent
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for pattern in ("*.py", "*.json")
        for path in package.rglob(pattern)
        if not (small and _ONLY_FOR_RUNS.match(path.relative_to(package).as_posix()))
    }
    if small:
        files = {n: _without_docstrings(c) if n.endswith(".py") else c for n, c in files.items()}
    else:
        files[f"{package.name}/{roots.FILE}"] = roots.read()
    buffer = io.BytesIO()
    buffer.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(buffer, "a") as archive:
        for name, content in sorted({**files, "__main__.py": _MAIN.encode()}.items()):
            member = zipfile.ZipInfo(name)
            member.create_system, member.external_attr = 3, 0o100644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED if small else None)
    return buffer.getvalue()


def _without_docstrings(source: bytes) -> bytes:
    """Every line keeps its number."""
    lines = source.split(b"\n")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str):
            first, last = node.lineno - 1, node.end_lineno or node.lineno
            empty = lines[first][: node.col_offset] + b'""'
            lines[first:last] = [empty, *[b""] * (last - first - 1)]
    return b"\n".join(lines)


if __name__ == "__main__":
    import sys

    if not roots.read():
        sys.exit("this Python has no root certificates to pack; install certifi or pip")
    Path(sys.argv[1]).write_bytes(build())
    Path(sys.argv[1]).chmod(0o755)
