"""Python source as a command for `sh`, on a machine whose Python is yet to be found."""

from __future__ import annotations

import ast
import base64
import zlib
from importlib import resources

from podguard_entrypoint.protocol.messages import NO_PYTHON_MARKER

_PYTHONS = "python3 python /opt/conda/bin/python /opt/*venv*/bin/python /venv/*/bin/python"


def python_command(file: str, *, more_places: str = "", without: str = "") -> tuple[str, ...]:
    """Return a command of one line that runs a file of the entrypoint package.

    Its code has no white space that a provider could cut. `without` runs if there is no Python.
    """
    source = resources.files("podguard_entrypoint").joinpath(file).read_text("utf-8")
    packed = base64.b64encode(zlib.compress(_shrunk(source).encode(), 9))
    code = f"exec(__import__('zlib').decompress(__import__('base64').b64decode({packed!r})))"
    script = (
        "cd /;"  # the working directory may have a json.py of its own
        f"for p in {f'{_PYTHONS} {more_places}'.strip()};do "
        '"$p" -c "import sys,zlib;sys.exit(sys.version_info<(3,8))" 2>/dev/null&&'
        'exec "$p" -c "$@";done;'
        f"echo {NO_PYTHON_MARKER};{without}"
    )
    return ("/bin/sh", "-c", script, "podguard", code)


def _shrunk(source: str) -> str:
    """Drop docstrings, comments and annotations."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(tree)
