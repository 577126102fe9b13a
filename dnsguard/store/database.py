"""The state's SQLite database: its schema, and opening one of any release."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dnsguard.errors import InputError

# A new database takes every step, so the steps of released versions never change.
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
    )
    """,
)
SCHEMA_VERSION = len(_MIGRATIONS)


def connect(path: Path, *, may_write: bool, may_upgrade: bool) -> sqlite3.Connection:
    # With no log file the database is at rest, and a plain reader would create one.
    is_at_rest = not path.with_name(f"{path.name}-wal").exists()
    mode = "mode=rw" if may_write else "immutable=1" if is_at_rest else "mode=ro"
    database = sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", 30, uri=True)
    database.isolation_level = None
    (found,) = database.execute("PRAGMA user_version").fetchone()
    if found > SCHEMA_VERSION:
        raise InputError(
            f"{path.parent} was written by a newer dnsguard (schema {found}; this one reads up "
            f"to {SCHEMA_VERSION}). Upgrade dnsguard, or give --state an empty directory."
        )
    if may_write:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = NORMAL")
    if found == SCHEMA_VERSION:
        return database
    if not may_write:  # A reader changes nothing, so it upgrades a temporary copy.
        with closing(database) as original:
            original.backup(database := sqlite3.connect("", isolation_level=None))
    elif not may_upgrade:
        raise InputError(f"An older dnsguard is running on {path.parent}. Restart it first.")
    with transaction(database):
        for statement in ";".join(_MIGRATIONS[found:]).split(";"):
            database.execute(statement)
        database.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
    return database


@contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    """All or nothing, with other writers kept out from the start. One may hold another."""
    if database.in_transaction:
        yield
        return
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield
