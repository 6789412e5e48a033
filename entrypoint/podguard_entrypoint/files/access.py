"""How to reach a store, and what it answers. Unlike the client, these need no library."""

from __future__ import annotations

from typing import NamedTuple


class Access(NamedTuple):
    """How to reach a store. Without a key, requests are anonymous."""

    key: str | None = None
    secret: str | None = None
    token: str | None = None
    region: str | None = None
    endpoint: str | None = None
    """None for Amazon's own."""
    addressing_style: str | None = None
    ca_bundle: str | None = None
    """The file of the certificates to trust in place of the usual ones."""


class BucketError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, if the store has answered."""


class Object(NamedTuple):
    url: str
    size: int
    etag: str
    modified: float = 0
    is_archived: bool = False
