"""Defines the schema of the state's SQLite database, and opens and migrates the database."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal

from dnsguard.errors import InputError
from dnsguard.store.lock import is_held

# A new database runs every migration in order, so a released migration must never be edited.
_MIGRATIONS = (
    """
    CREATE TABLE history (first INTEGER NOT NULL, last INTEGER NOT NULL, keys BLOB, windows BLOB);
    CREATE INDEX history_by_time ON history (first, last);
    CREATE TABLE incidents (
        id TEXT PRIMARY KEY, key BLOB NOT NULL, opened INTEGER NOT NULL, last_alert INTEGER NOT NULL
    );
    CREATE INDEX incidents_by_time ON incidents (last_alert);
    CREATE TABLE health (
        hour INTEGER PRIMARY KEY,
        lost_packets INTEGER NOT NULL,
        largest_evicted_bytes REAL NOT NULL,
        case_randomisers INTEGER NOT NULL
    );
    CREATE TABLE models (generation INTEGER PRIMARY KEY, promoted INTEGER NOT NULL)
    """,
    """
    ALTER TABLE history ADD COLUMN clients BLOB;
    ALTER TABLE history ADD COLUMN leaders BLOB;
    CREATE TABLE decisions (
        id INTEGER PRIMARY KEY,
        seconds INTEGER NOT NULL,
        action TEXT NOT NULL,
        generation INTEGER NOT NULL,
        reason TEXT NOT NULL,
        leak_bound REAL,
        is_reported INTEGER NOT NULL DEFAULT 0
    );
    INSERT INTO decisions
        SELECT generation, promoted, 'promoted', generation, 'It was the latest.', NULL, 1
        FROM models;
    DROP TABLE models;
    CREATE TABLE lessons (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        key BLOB NOT NULL,
        first INTEGER NOT NULL,
        last INTEGER NOT NULL,
        peaks BLOB NOT NULL,
        is_settled INTEGER NOT NULL DEFAULT 0,
        strength REAL NOT NULL DEFAULT 1
    );
    CREATE TABLE exclusions (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        key BLOB,
        first INTEGER NOT NULL,
        last INTEGER NOT NULL,
        reason TEXT NOT NULL
    );
    ALTER TABLE incidents ADD COLUMN closed INTEGER;
    ALTER TABLE incidents ADD COLUMN client BLOB;
    ALTER TABLE incidents ADD COLUMN bytes REAL;
    ALTER TABLE incidents ADD COLUMN verdict TEXT;
    ALTER TABLE incidents ADD COLUMN note TEXT;
    ALTER TABLE incidents ADD COLUMN judged INTEGER;
    ALTER TABLE incidents ADD COLUMN lesson INTEGER;
    ALTER TABLE incidents ADD COLUMN exclusion INTEGER;
    ALTER TABLE incidents ADD COLUMN is_heard INTEGER NOT NULL DEFAULT 1;
    UPDATE incidents SET closed = (last_alert / 86400 + 2) * 86400
        WHERE (last_alert / 86400 + 2) * 86400 < CAST(strftime('%s', 'now') AS INTEGER);
    CREATE TABLE evidence (incident TEXT PRIMARY KEY, state TEXT NOT NULL);
    CREATE TABLE events (
        id INTEGER PRIMARY KEY AUTOINCREMENT, seconds INTEGER NOT NULL, line TEXT NOT NULL
    );
    CREATE TABLE deliveries (output TEXT PRIMARY KEY, event INTEGER NOT NULL);
    CREATE TABLE requests (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        seconds INTEGER NOT NULL,
        forget BLOB,
        is_heard INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE settings (name TEXT PRIMARY KEY, value);
    ALTER TABLE health ADD COLUMN queries INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE health ADD COLUMN unparsed INTEGER NOT NULL DEFAULT 0
    """,
    """
    ALTER TABLE history ADD COLUMN meter_started INTEGER;
    INSERT INTO settings SELECT 'first_meter_started', min(first) FROM history;
    ALTER TABLE history ADD COLUMN has_new_bytes INTEGER NOT NULL DEFAULT 0;
    DROP INDEX history_by_time;
    CREATE INDEX history_by_time ON history (first, last, meter_started);
    CREATE TABLE losses (hour INTEGER PRIMARY KEY, first INTEGER NOT NULL, last INTEGER NOT NULL);
    ALTER TABLE incidents ADD COLUMN subtrees TEXT;
    ALTER TABLE incidents ADD COLUMN is_of_new_names INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE incidents ADD COLUMN parent TEXT;
    CREATE INDEX incidents_by_parent ON incidents (parent);
    DELETE FROM requests;
    ALTER TABLE requests RENAME TO commands;
    ALTER TABLE commands RENAME COLUMN is_heard TO is_applied;
    ALTER TABLE incidents RENAME COLUMN is_heard TO is_applied;
    ALTER TABLE incidents RENAME COLUMN lesson TO verdict_baseline;
    ALTER TABLE history RENAME COLUMN leaders TO top_clients;
    ALTER TABLE lessons RENAME TO verdict_baselines;
    ALTER TABLE verdict_baselines RENAME COLUMN is_settled TO is_final;
    ALTER TABLE verdict_baselines RENAME COLUMN strength TO weight
    """,
)
SCHEMA_VERSION = len(_MIGRATIONS)
_MAX_WAL_BYTES = 2**23
_WAIT_SECONDS, _DAEMONS_WAIT_SECONDS = 60, 2  # How long to wait for another writer's lock.


# "write" is for the one process that records traffic, "edit" for a command that changes the state
# while that process may be running, and "read" for a command that changes nothing.
Access = Literal["write", "edit", "read"]


class _ImmutableConnection(sqlite3.Connection):
    """A read-only connection to an idle database, for when SQLite cannot create its lock files.

    SQLite then assumes that the file never changes, and may give wrong answers if the file does. So
    a change to the file raises InputError, at the latest when the connection closes.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._modified_ns = path, path.stat().st_mtime_ns
        super().__init__(f"{path.resolve().as_uri()}?immutable=1", uri=True, isolation_level=None)

    def _check(self) -> None:
        if self._path.stat().st_mtime_ns != self._modified_ns:
            raise InputError(f"{self._path.parent} changed while it was being read. Try again.")

    def backup(self, target: sqlite3.Connection, **options: Any) -> None:
        super().backup(target, **options)
        self._check()

    def close(self) -> None:
        super().close()
        self._check()


def _open(path: Path, access: Access) -> sqlite3.Connection:
    """Connect to an existing database, in autocommit mode.

    A reader that can neither find nor create the WAL files gets an immutable connection.
    """

    def in_mode(mode: str) -> sqlite3.Connection:
        wait = _DAEMONS_WAIT_SECONDS if access == "write" else _WAIT_SECONDS
        uri = f"{path.resolve().as_uri()}?mode={mode}"
        return sqlite3.connect(uri, timeout=wait, uri=True, isolation_level=None)

    if access != "read":
        return in_mode("rw")
    if path.with_name(f"{path.name}-wal").exists():
        return in_mode("ro")
    # A reader needs the WAL files for locking, and SQLite deletes them on close only in mode "rw".
    if os.access(path, os.W_OK):
        database = in_mode("rw")
        try:
            database.executescript("PRAGMA query_only = ON; PRAGMA user_version")
            return database
        except sqlite3.Error:  # The folder is read-only or full. Other errors will recur.
            database.close()
    return _ImmutableConnection(path)


def connect(path: Path, access: Access, *, checks_integrity: bool) -> sqlite3.Connection:
    """Open the database at the current schema. `checks_integrity` runs an integrity check first."""
    database = _open(path, access)
    try:
        if checks_integrity and database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("state.db is damaged")
        return _prepare(database, path, access)
    except BaseException:
        database.close()
        raise


def _prepare(database: sqlite3.Connection, path: Path, access: Access) -> sqlite3.Connection:
    """Check the schema version, set a writer's pragmas, and return a migrated connection."""
    (found,) = database.execute("PRAGMA user_version").fetchone()
    if found > SCHEMA_VERSION:
        raise InputError(
            f"{path.parent} was written by a newer dnsguard (schema {found}; this one reads up "
            f"to {SCHEMA_VERSION}). Upgrade dnsguard, or give --state an empty directory."
        )
    if not found and access != "write":
        raise sqlite3.DatabaseError("state.db is empty")
    if access != "read":
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(f"PRAGMA synchronous = {'NORMAL' if access == 'write' else 'FULL'}")
        database.execute("PRAGMA secure_delete = ON")  # Retention and `forget` must leave no trace.
        database.execute(f"PRAGMA journal_size_limit = {_MAX_WAL_BYTES}")
        if found < SCHEMA_VERSION and access == "edit" and is_held(path.parent):
            raise InputError(f"An older dnsguard is running on {path.parent}. Restart it first.")
        database.execute("BEGIN IMMEDIATE")  # Fail now if the file is read-only.
        database.execute("ROLLBACK")
    elif found < SCHEMA_VERSION:  # A reader changes nothing, so it upgrades a temporary copy.
        with closing(database) as original:
            original.backup(database := sqlite3.connect("", isolation_level=None))
    return _migrate(database, found)


def connect_in_memory() -> sqlite3.Connection:
    return _migrate(sqlite3.connect(":memory:", isolation_level=None), 0)


def _migrate(database: sqlite3.Connection, found: int) -> sqlite3.Connection:
    """Migrate the database from schema version `found` to the current one, and return it."""
    if found < SCHEMA_VERSION:
        with transaction(database):
            for statement in ";".join(_MIGRATIONS[found:]).split(";"):
                database.execute(statement)
            database.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
    return database


@contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    """Run the block in a transaction that takes the write lock at once.

    A nested call joins the outer transaction.
    """
    if database.in_transaction:
        yield
        return
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield
