"""SQLite files that several processes share, each with a version."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from podguard_entrypoint.errors import UsageError

from . import locks


def connect(path: Path, migrations: Sequence[str], *, durable: bool = True) -> sqlite3.Connection:
    """Open a database, and run those of its migrations that it has not had yet."""
    try:
        # Switching to WAL does not wait for other connections as statements do.
        with locks.held(path.with_suffix(".lock")):
            if not path.exists():
                path.touch(0o600)
            database = sqlite3.connect(path, timeout=60, isolation_level=None)
            database.execute("PRAGMA journal_mode = WAL")
            database.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
            database.execute("PRAGMA secure_delete = ON")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            for number, script in enumerate(migrations[version:], version + 1):
                database.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")
    except (OSError, sqlite3.DatabaseError) as error:
        raise UsageError(f"cannot open {path}: {error}") from None
    if version > len(migrations):
        raise UsageError(f"{path} was written by a newer podguard; upgrade this one")
    return database


@contextlib.contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    """Take the write lock at once, so that what is read inside cannot change before the commit."""
    database.execute("BEGIN IMMEDIATE")
    try:
        yield
    except BaseException:
        database.rollback()
        raise
    database.commit()
