"""The store's cache of model replies."""

import math
import time
from collections import deque
from typing import Any

from evalkit._utils.redaction import is_free_of_secrets
from evalkit.providers.messages import Reply
from evalkit.storage.database import Database
from evalkit.storage.long_texts import LongTextExtractor, encode_compact_json

_MIN_MISSES_TO_LOAD_KEYS = 32
_MAX_LOADED_KEYS = 100_000
_LOADED_KEYS_TTL_S = 5.0
_PREFETCH_BLOCK_ROWS = 64
_MAX_PREFETCHED_ROWS = 4096  # so many unused rows mean that the lookups are not sequential
# Selects the aligned block of rows around a key, except neighbors that refer to long strings.
_SELECT_BLOCK = r"""
SELECT key, reply
FROM (SELECT rowid / :size * :size AS first FROM replies WHERE key = :key) CROSS JOIN replies
WHERE replies.rowid BETWEEN first AND first + :size - 1
AND (key = :key OR NOT instr(reply, '\u0000'))
"""


class SqliteReplyCache:
    """A thread-safe reply cache. New replies are buffered until `Store.add_trials` commits them.

    A query blocks every other thread of an app, so two things keep queries rare. A hit prefetches
    the adjacent rows, because a run repeats requests in about their original order. After many
    misses, the set of all keys is loaded and answers further misses.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unsaved_rows: deque[tuple[str, float, str]] = deque()
        self._prefetched_rows: dict[str, Any] = {}
        self._miss_count = 0
        self._keys: set[str] | None = None
        self._keys_expire_at = 0.0

    def get(self, key: str) -> Reply | None:
        """Return the reply that is cached under `key`, or None."""
        row = self._prefetched_rows.pop(key, None)
        if row is None and self._can_contain(key):
            row = self._fetch_row(key)
        return Reply.from_row(row) if row else None

    def put(self, key: str, reply: Reply) -> None:
        """Buffer a reply. It is encoded now, so later changes to the object are not cached."""
        self._unsaved_rows.append((key, time.time(), encode_compact_json(reply.to_row())))

    def pop_unsaved_rows(self, extractor: LongTextExtractor) -> list[tuple[str, float, str]]:
        """Empty the buffer into (key, timestamp, JSON) rows, dropping replies with a credential."""
        rows = [self._unsaved_rows.popleft() for _ in range(len(self._unsaved_rows))]
        if not is_free_of_secrets("\n".join([encoded for _, _, encoded in rows])):
            rows = [row for row in rows if is_free_of_secrets(row[2])]
        return [
            (key, saved_at, extractor.extract_from_json(encoded)) for key, saved_at, encoded in rows
        ]

    def _can_contain(self, key: str) -> bool:
        """Return False if the loaded set of keys shows that `key` is not cached."""
        if self._miss_count >= _MIN_MISSES_TO_LOAD_KEYS and time.monotonic() > self._keys_expire_at:
            self._load_keys()
        return self._keys is None or key in self._keys

    def _fetch_row(self, key: str) -> Any:
        """Query the row of `key`, and prefetch its neighbors. Returns None on a miss."""
        is_prefetching = len(self._prefetched_rows) < _MAX_PREFETCHED_ROWS
        parameters = {"key": key, "size": _PREFETCH_BLOCK_ROWS if is_prefetching else 1}
        with self._database.open_transaction() as db:
            encoded_rows = dict(db.execute(_SELECT_BLOCK, parameters))
            decoded_rows = self._database.decode_values(list(encoded_rows.values()))
            if not encoded_rows:
                self._miss_count += 1
        rows = dict(zip(encoded_rows, decoded_rows, strict=True))
        row = rows.pop(key, None)
        self._prefetched_rows |= rows
        return row

    def _load_keys(self) -> None:
        """Load the set of all keys, or stop trying if the cache has too many."""
        self._keys_expire_at = time.monotonic() + _LOADED_KEYS_TTL_S
        query = "SELECT count(*), group_concat(key) FROM (SELECT key FROM replies LIMIT ?)"
        with self._database.open_transaction() as db:
            key_count, joined_keys = db.execute(query, [_MAX_LOADED_KEYS]).fetchone()
        if key_count < _MAX_LOADED_KEYS:
            self._keys = set((joined_keys or "").split(","))
        else:
            self._keys = None
            self._keys_expire_at = math.inf
