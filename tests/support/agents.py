"""Agents that differ from today's."""

import io
import zipfile

from podguard_entrypoint import archive


def changed_agent(module, old, new):
    """Return a stand-in for `archive.build` whose agent has one text replaced."""
    changed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive.build())) as real, zipfile.ZipFile(
        changed, "w"
    ) as ours:
        assert f"podguard_entrypoint/{module}" in real.namelist()
        for name in real.namelist():
            content = real.read(name).decode()
            if name == f"podguard_entrypoint/{module}":
                assert content.count(old) == 1, old
                content = content.replace(old, new)
            ours.writestr(name, content)
    return changed.getvalue


def broken_agent(module, signature):
    """Return one in which the function with this first line raises."""
    indent = "    " * (2 if "self" in signature else 1)
    return changed_agent(module, signature, f"{signature}\n{indent}raise KeyError('a defect')")
