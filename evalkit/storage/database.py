"""The store's SQLite file: its schema, its transactions and its table of long strings."""

import json
import re
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from evalkit._utils.redaction import redact_text
from evalkit.errors import StoreError
from evalkit.storage.long_texts import JSON_TEXT_REFERENCE_PATTERN, decode_json
from evalkit.storage.migrations import STORE_FORMAT

ROWS_PER_STATEMENT = 256  # SQLite before 3.32 binds at most 999 values

_SCHEMA = """
CREATE TABLE IF NOT EXISTS datasets (hash TEXT PRIMARY KEY, cases TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS runs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, suite TEXT NOT NULL,
    started TEXT NOT NULL, dataset TEXT NOT NULL, header TEXT NOT NULL, totals TEXT,
    verdict TEXT, evidence TEXT);
CREATE TABLE IF NOT EXISTS trials (
    run INTEGER NOT NULL, position INTEGER NOT NULL, result TEXT NOT NULL, UNIQUE (run, position));
CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, made REAL NOT NULL, reply TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS batches (
    run_id TEXT NOT NULL, submitted REAL PRIMARY KEY, batch_id TEXT, keys TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS texts (name TEXT PRIMARY KEY, text BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS snapshots (run_id TEXT PRIMARY KEY, snapshot BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS output_files (path BLOB PRIMARY KEY);
"""
_TABLE_NAMES = re.findall(r"EXISTS (\w+)", _SCHEMA)
_TEXT_REFERENCE_COLUMNS = {"trials": "result", "replies": "reply", "runs": "evidence"}
_LOCK_TIMEOUT_S = 60


class Database:
    """A thread-safe connection that is opened on first use.

    A commit survives a killed process, and several processes can share the file. Call the methods
    that read or write rows inside `open_transaction`.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._is_schema_current = False

    def close(self) -> None:
        """Close the connection, if it is open. A later transaction reopens it."""
        if self._connection:
            self._connection.close()
            self._connection = None

    @contextmanager
    def open_transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Lock the connection, and commit when the block ends or roll back if it raises.

        Args:
            write: Whether the block writes. The first write upgrades a store of an older version,
                which the release that created it then rejects. Reading changes nothing.

        Raises:
            StoreError: If the file is corrupt, inaccessible or too new, or the disk is full.
        """
        try:
            with self._lock, self._get_connection() as connection:
                if write and not self._is_schema_current:
                    self._update_schema(connection)
                yield connection
        except (sqlite3.Error, OSError, json.JSONDecodeError) as error:
            # Subclasses of DatabaseError report operational failures, not corruption.
            if type(error) in (sqlite3.DatabaseError, json.JSONDecodeError):
                problem = f"is damaged: {error}. Move it aside to start a new store"
            else:
                problem = f"cannot be used: {error}. Check disk space and access"
            raise StoreError(
                f"The run store {self._path} {problem}. Baselines and labels are kept elsewhere."
            ) from error

    def insert_rows(self, statement: str, rows: Sequence[Sequence[Any]], *parameters: Any) -> None:
        """Execute `statement` with `rows` as the VALUES list at its `{}`, then `parameters`.

        `executemany` would release the GIL for every row, and wait for the tasks' threads.
        """
        for start in range(0, len(rows), ROWS_PER_STATEMENT):
            chunk = rows[start : start + ROWS_PER_STATEMENT]
            row_placeholder = f"({','.join('?' * len(chunk[0]))})"
            sql = statement.format(",".join([row_placeholder] * len(chunk)))
            self._get_connection().execute(sql, [*chain(*chunk), *parameters])

    def save_texts(self, keys_by_text: Mapping[str, str], *, redact: bool = False) -> None:
        """Store the long strings that are not stored yet, with credentials removed if `redact`.

        Use the transaction that stores their references, so that a prune cannot intervene.
        """
        connection = self._get_connection()
        for text, key in keys_by_text.items():
            if not connection.execute("SELECT 1 FROM texts WHERE name = ?", [key]).fetchone():
                content = (redact_text(text) if redact else text).encode(errors="surrogatepass")
                connection.execute("INSERT INTO texts VALUES (?, ?)", (key, content))

    def decode_values(self, encoded_values: Sequence[str]) -> list[Any]:
        """Parse stored JSON values, and resolve their references to long strings."""
        # One array parses much faster than each value on its own.
        values: list[Any] = decode_json(f"[{','.join(encoded_values)}]", self._load_text)
        return values

    def delete_unreferenced_texts(self) -> None:
        """Delete the long strings that no trial, cached reply or check refers to."""
        connection = self._get_connection()
        unreferenced_keys = {key for (key,) in connection.execute("SELECT name FROM texts")}
        if not unreferenced_keys:
            return
        for table, column in _TEXT_REFERENCE_COLUMNS.items():
            query = f"SELECT {column} FROM {table} WHERE {column} NOT NULL"
            for (encoded,) in connection.execute(query):
                unreferenced_keys.difference_update(JSON_TEXT_REFERENCE_PATTERN.findall(encoded))
        rows = [(key,) for key in unreferenced_keys]
        connection.executemany("DELETE FROM texts WHERE name = ?", rows)

    def _load_text(self, key: str) -> str:
        query = "SELECT text FROM texts WHERE name = ?"
        row = self._get_connection().execute(query, [key]).fetchone()
        if row is None:
            raise sqlite3.DatabaseError(f"a long text is missing: {key}")
        return str(row[0], errors="surrogatepass")

    def _get_connection(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = self._connect()
        return self._connection

    def _connect(self) -> sqlite3.Connection:
        """Open the database, creating it and its directory if necessary."""
        directory = self._path.parent
        if not directory.exists() or not any(directory.iterdir()):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            (directory / ".gitignore").write_text("*\n")
        connection = sqlite3.connect(
            self._path,
            timeout=_LOCK_TIMEOUT_S,
            isolation_level="IMMEDIATE",
            check_same_thread=False,
        )
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if version == 0:  # a new, empty file
            self._update_schema(connection)
        else:
            STORE_FORMAT.validate_version(version, str(self._path))
            tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            has_all_tables = {name for (name,) in tables}.issuperset(_TABLE_NAMES)
            self._is_schema_current = version == STORE_FORMAT.version and has_all_tables
        # In WAL mode only checkpoints wait for the disk, so make them infrequent.
        connection.executescript("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 10000;")
        return connection

    def _update_schema(self, connection: sqlite3.Connection) -> None:
        """Create any missing tables, and record the current version."""
        # Switching to WAL ignores the busy timeout, so processes serialize on a second database.
        lock_path = self._path.with_name("setup.lock")
        with closing(sqlite3.connect(lock_path, timeout=_LOCK_TIMEOUT_S)) as lock:
            lock.execute("BEGIN EXCLUSIVE")
            connection.execute("PRAGMA journal_mode = WAL")
            connection.executescript(
                f"BEGIN IMMEDIATE; {_SCHEMA} PRAGMA user_version = {STORE_FORMAT.version}; COMMIT;"
            )
        self._is_schema_current = True
