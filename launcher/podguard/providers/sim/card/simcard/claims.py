"""Packages that a simulated image only claims, and that this machine does not have.

Installers list them, as in the real image. A library that asks for one by name, to learn whether it
can import it, is told that it is absent.
"""

from __future__ import annotations

from typing import Any


def patch(metadata: Any) -> None:
    from_name = metadata.Distribution.from_name

    def unless_hollow(name: str) -> Any:
        found = from_name(name)
        if found.read_text("hollow") is not None:
            raise metadata.PackageNotFoundError(name)
        return found

    metadata.Distribution.from_name = staticmethod(unless_hollow)
