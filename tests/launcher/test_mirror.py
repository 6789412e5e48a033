"""Copying results home from an agent that cannot be trusted."""

from pathlib import Path

import pytest

from podguard.link.channel import AgentError
from podguard.link.mirror import Mirror


def test_a_result_cannot_be_written_outside_its_folder():
    class HostileAgent:
        piece_size = 100

        def __init__(self, *entry):
            self.listing = {"entries": [entry], "total": 1, "missing": []}

        def call(self, verb, **_):
            return (self.listing, b"") if verb == "listing" else ({"fresh": [True]}, b"x")

    escaped = Path("escaped").absolute()
    for name, link in [("../escaped", None), (str(escaped), None), ("link", "..")]:
        mirror = Mirror(
            HostileAgent(name, "", 1, "v", 0o644, link), Path("results"), Path("journal")
        )
        with pytest.raises(AgentError, match="outside"):
            mirror.sync("results", lambda *_: None, prune=True)
    assert not escaped.exists()
