"""Keeps the card under the Pythons that a process starts with a PYTHONPATH of its own."""

from __future__ import annotations

import os
from typing import Any

_CARD = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def patch(subprocess: Any) -> None:
    start = subprocess.Popen.__init__

    def start_on_the_card(self: Any, *arguments: Any, **options: Any) -> None:
        if options.get("env") is not None:
            env = {os.fsencode(name): os.fsencode(text) for name, text in options["env"].items()}
            folders = [*filter(None, env.get(b"PYTHONPATH", b"").split(b":")), os.fsencode(_CARD)]
            env.setdefault(b"SIMCARD", os.environb.get(b"SIMCARD", b"{}"))
            options["env"] = {**env, b"PYTHONPATH": b":".join(dict.fromkeys(folders))}
        start(self, *arguments, **options)

    subprocess.Popen.__init__ = start_on_the_card
