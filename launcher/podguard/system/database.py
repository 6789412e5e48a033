"""SQLite files that several processes share, each with a version."""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from podguard_entrypoint.errors import UsageError

from . import locks, room

T = TypeVar("T")
Migrate = Callable[[sqlite3.Connection, int], int]
"""Takes a database from a version as far as it can, and returns the version that it reached."""
Statement = tuple[str, Sequence[Any]]
_ERASE_HISTORY = "PRAGMA wal_checkpoint(TRUNCATE)"
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


class StoreError(UsageError):
    """A database cannot be read or written, as on a full disk."""

    @classmethod
    def damaged(cls, path: Path) -> StoreError:
        return cls(f"{path} is damaged; move {path.name}* aside, and podguard starts a new one")


class Database:
    """A SQLite file whose failures are StoreErrors. The first on a full disk frees the reserve."""

    def __init__(self, path: Path, version: int, migrate: Migrate, *, durable: bool = True) -> None:
        """Open a database, and migrate it in one transaction if it is older than this version."""
        self.path = path
        self._connection = self._guarded(lambda: _connect(path, version, migrate, durable))
        self._file = self._guarded(path.stat)

    @property
    def is_in_place(self) -> bool:
        """False once the file has been deleted or moved aside."""
        with contextlib.suppress(OSError):
            return os.path.samestat(self._file, self.path.stat())
        return False

    def execute(self, query: str, *values: Any) -> list[Any]:
        return self._guarded(lambda: self._connection.execute(query, values).fetchall())

    def execute_together(
        self, statements: Sequence[Statement], only_after: Statement | None = None
    ) -> bool:
        """Write all or nothing. A full disk undoes the transaction, so it is repeated whole.

        `only_after` comes first. If it changes no row, nothing is written, and False is returned.
        """

        def write() -> bool:
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                if only_after and not self._connection.execute(*only_after).rowcount:
                    return False
                for statement in statements:
                    self._connection.execute(*statement)
            return True

        return self._guarded(write)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Take the write lock at once, so that what is read inside cannot change meanwhile."""
        self.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        finally:
            self._guarded(self._connection.rollback)

    def erase_history(self) -> None:
        """Empty the write-ahead log, which holds earlier versions of rows while others read."""
        self.execute(_ERASE_HISTORY)

    def _guarded(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except (OSError, sqlite3.DatabaseError) as error:
            if getattr(error, "sqlite_errorname", "").startswith(_DAMAGE):
                raise StoreError.damaged(self.path) from None
            try:
                room.require(self.path.parent, 0)
            except OSError:
                if room.release(self.path.parent):
                    return self._guarded(action)
                raise StoreError(f"cannot use {self.path}: its disk is full") from None
            raise StoreError(f"cannot use {self.path}: {error}") from None


def creating(script: str) -> Migrate:
    """Return the migration of a database that has had only its first version."""

    def migrate(database: sqlite3.Connection, _: int) -> int:
        for statement in script.split(";"):
            database.execute(statement)
        return 1

    return migrate


def _connect(path: Path, latest: int, migrate: Migrate, durable: bool) -> sqlite3.Connection:
    # Switching to WAL does not wait for other connections as statements do.
    with locks.held(path.with_suffix(".lock")):
        if not path.exists():
            path.touch(0o600)
        database = sqlite3.connect(path, timeout=60, isolation_level=None)
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
        database.execute("PRAGMA secure_delete = ON")
        database.execute("PRAGMA wal_autocheckpoint = 100")  # the log must fit into the reserve
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version < latest:
            with database:
                database.execute("BEGIN IMMEDIATE")
                if (reached := migrate(database, version)) != version:
                    database.execute(f"PRAGMA user_version = {reached}")
            if version and (reached != version or database.total_changes):
                database.execute(_ERASE_HISTORY)  # what was replaced may have held secrets
    if version > latest:
        raise UsageError(f"{path} was written by a newer podguard; upgrade this one")
    return database
