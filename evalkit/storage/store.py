"""The run store: runs, trials, checks, project snapshots and submitted batches."""

import json
import os
import re
import sqlite3
import time
import zlib
from datetime import datetime
from pathlib import Path
from typing import Self

from evalkit._utils.redaction import redact_text, register_secrets, to_redacted_json
from evalkit._utils.text import compute_digest
from evalkit.errors import ConfigError, StoreError, format_suggestion
from evalkit.providers.messages import BatchSubmission
from evalkit.records.run import RunRecord, StoredRun, Trial
from evalkit.records.totals import add_extra_spend, compute_run_totals
from evalkit.storage.database import ROWS_PER_STATEMENT, Database
from evalkit.storage.long_texts import (
    MIN_LONG_TEXT_CHARS,
    LongTextExtractor,
    encode_compact_json,
)
from evalkit.storage.migrations import STORE_FORMAT, migrate_stored_trial
from evalkit.storage.paths import get_store_directory
from evalkit.storage.reply_cache import SqliteReplyCache
from evalkit.storage.run_locks import find_locked_runs
from evalkit.storage.serialization import (
    DERIVED_TRIAL_FIELDS,
    derive_trial_fields,
    deserialize_run_header,
    deserialize_trial,
    serialize_run_header,
    serialize_trial,
)
from evalkit.storage.snapshots import ProjectSnapshot
from evalkit.storage.versioned_format import JsonObject, encode_json_lines

_INSERT_RUN = (
    "INSERT OR IGNORE INTO runs (id, suite, started, dataset, header) VALUES (?, ?, ?, ?, ?)"
)
_INSERT_TRIALS = (
    "REPLACE INTO trials SELECT number, column1, column2 FROM (VALUES {}) CROSS JOIN runs "
    "WHERE id = ?"
)
# A trial's position is `case index * repetitions + repetition - 1`, which implies both fields.
_OMITTED_TRIAL_FIELDS = DERIVED_TRIAL_FIELDS | {"case_id", "repetition"}
_UUID_PATTERN = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MIN_ID_PREFIX_CHARS = 4
_MAX_SUGGESTED_IDS = 12
_BATCH_EXPIRY_S = 24 * 3600


class Store:
    """The project's run store. It is thread-safe, connects on first use, and closes with `with`.

    Attributes:
        path: The SQLite file. The first query creates it.
        reply_cache: The cached model replies.
    """

    def __init__(self) -> None:
        self.path = get_store_directory() / "store.sqlite"
        self._database = Database(self.path)
        self.reply_cache = SqliteReplyCache(self._database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def connect(self) -> None:
        """Connect now instead of on first use, which creates the store and its directory."""
        with self._database.open_transaction():
            pass

    def add_run(self, run: RunRecord) -> None:
        """Store a new run's header and cases. Raises ConfigError if its id is in use.

        The run takes over any extra spend that was stored under its id before it started.
        """
        row = (run.id, run.suite, run.started, run.dataset_hash, _encode_header(run))
        with self._database.open_transaction(write=True) as db:
            extra_usd = _load_totals(db, run.id).get("extra_usd", 0.0)
            db.execute(
                "DELETE FROM runs WHERE id = ? AND dataset = ?", (run.id, compute_digest([]))
            )
            if not db.execute(_INSERT_RUN, row).rowcount:
                raise ConfigError(
                    f"The id {run.id!r} is taken. Resume that run, or use another id."
                )
            if extra_usd != 0:
                _save_totals(db, run.id, {"extra_usd": extra_usd})
            if not db.execute(
                "SELECT 1 FROM datasets WHERE hash = ?", [run.dataset_hash]
            ).fetchone():
                cases = to_redacted_json(run.cases)
                db.execute("INSERT INTO datasets VALUES (?, ?)", (run.dataset_hash, cases))

    def add_trials(self, run_id: str, trials: list[tuple[int, Trial]]) -> None:
        """Commit (position, trial) pairs, and the replies cached since the last call."""
        extractor = LongTextExtractor()
        reply_rows = self.reply_cache.pop_unsaved_rows(extractor)
        trial_rows = [(position, _encode_trial(trial, extractor)) for position, trial in trials]
        if not trial_rows and not reply_rows:
            return
        with self._database.open_transaction(write=True):
            self._database.insert_rows(_INSERT_TRIALS, trial_rows, run_id)
            self._database.insert_rows("REPLACE INTO replies VALUES {}", reply_rows)
            self._database.save_texts(extractor.keys_by_text)

    def finish_run(self, run: RunRecord) -> None:
        """Store the final header and totals of a run that completed or stopped."""
        header, totals = _encode_header(run), compute_run_totals(run)
        with self._database.open_transaction(write=True) as db:
            db.execute("UPDATE runs SET header = ? WHERE id = ?", (header, run.id))
            _save_totals(db, run.id, _load_totals(db, run.id) | totals)  # keeps `extra_usd`
            if run.complete:
                db.execute("DELETE FROM batches WHERE run_id = ?", [run.id])

    def add_extra_spend(self, run: RunRecord, extra_usd: float | None) -> None:
        """Add the cost of unstored trials, or None if it is unknown, to a run's stored spend.

        If no run has the id of `run`, this stores `run`, which must then have no cases.
        """
        row = (run.id, run.suite, run.started, run.dataset_hash, _encode_header(run))
        with self._database.open_transaction(write=True) as db:
            if db.execute(_INSERT_RUN, row).rowcount:
                db.execute("INSERT OR IGNORE INTO datasets VALUES (?, '[]')", [run.dataset_hash])
                _save_totals(db, run.id, compute_run_totals(run))
            totals = _load_totals(db, run.id)
            previous_usd = totals.get("extra_usd", 0.0)
            is_unknown = previous_usd is None or extra_usd is None
            totals["extra_usd"] = None if is_unknown else previous_usd + extra_usd
            _save_totals(db, run.id, totals)

    def delete_run(self, run_id: str) -> None:
        """Delete a run and its trials."""
        with self._database.open_transaction(write=True) as db:
            db.execute(
                "DELETE FROM trials WHERE run IN (SELECT number FROM runs WHERE id = ?)", [run_id]
            )
            db.execute("DELETE FROM runs WHERE id = ?", [run_id])

    def resolve_run_id(self, prefix: str) -> str:
        """Return the run id that equals `prefix`, or the only UUID that starts with it.

        Other ids must match exactly, because "job-4" is not short for "job-42".

        Raises:
            StoreError: If no run matches, or several do.
        """
        if not self.path.exists():  # connecting would create it
            raise StoreError(f"There is no run {prefix!r}, as there is no store at {self.path}.")
        with self._database.open_transaction() as db:
            run_ids = [str(run_id) for (run_id,) in db.execute("SELECT id FROM runs")]
        if prefix in run_ids:
            return prefix
        matches = [
            run_id
            for run_id in run_ids
            if len(prefix) >= _MIN_ID_PREFIX_CHARS
            and run_id.startswith(prefix)
            and _UUID_PATTERN.fullmatch(run_id)
        ]
        if len(matches) != 1:
            problem = "several runs that start with" if matches else "no run"
            suggestion = format_suggestion(prefix, matches or run_ids[-_MAX_SUGGESTED_IDS:])
            raise StoreError(f"{self.path} has {problem} {prefix!r}. {suggestion}")
        return matches[0]

    def load_run(self, run_id: str) -> RunRecord:
        """Load a run with its cases and trials, by its id or a unique prefix of its UUID."""
        run_query = (
            "SELECT number, header, cases FROM runs JOIN datasets ON hash = dataset WHERE id = ?"
        )
        trials_query = "SELECT position, result FROM trials WHERE run = ? ORDER BY position"
        run_id = self.resolve_run_id(run_id)
        with self._database.open_transaction() as db:
            run_number, header, cases = db.execute(run_query, [run_id]).fetchone()
            run = self._decode_header(header)
            run.cases = json.loads(cases)
            cursor = db.execute(trials_query, [run_number])
            while rows := cursor.fetchmany(ROWS_PER_STATEMENT):
                positions, encoded_trials = zip(*rows, strict=True)
                decoded_trials = self._database.decode_values(encoded_trials)
                for position, data in zip(positions, decoded_trials, strict=True):
                    run.trials.append(_build_trial(run, position, migrate_stored_trial(data)))
        run.complete = len(run.trials) == run.planned_trial_count
        return run

    def list_runs(self, suite: str | None = None, include_extra: bool = False) -> list[StoredRun]:
        """List the runs of the named suite, or of all suites, oldest first and without trials.

        `include_extra` adds the runs with the purpose "extra", which hold only an amount spent.
        """
        query = (
            "SELECT header, totals, verdict FROM runs WHERE coalesce(?, suite) = suite "
            "ORDER BY number"
        )
        with self._database.open_transaction() as db:
            runs = [
                StoredRun(self._decode_header(header), _decode_totals(totals), verdict)
                for header, totals, verdict in db.execute(query, [suite]).fetchall()
            ]
        return [stored for stored in runs if include_extra or stored.run.purpose != "extra"]

    def save_check(self, run_id: str, verdict: str | None, evidence: JsonObject) -> None:
        """Store the gate's verdict and evidence with a run, with credentials redacted."""
        extractor = LongTextExtractor()
        row = (verdict, encode_json_lines(extractor.extract_texts(evidence)), run_id)
        with self._database.open_transaction(write=True) as db:
            db.execute("UPDATE runs SET verdict = ?, evidence = ? WHERE id = ?", row)
            self._database.save_texts(extractor.keys_by_text, redact=True)

    def load_check(self, run_id: str) -> JsonObject | None:
        """Load the evidence that `save_check` stored with a run, or None if there is none."""
        with self._database.open_transaction() as db:
            row = db.execute("SELECT evidence FROM runs WHERE id = ?", [run_id]).fetchone()
            return self._database.decode_values(row)[0] if row and row[0] else None

    def save_snapshot(self, run_id: str, snapshot: ProjectSnapshot) -> None:
        """Store the hashes of the project's files at the start of a run."""
        row = (run_id, zlib.compress(json.dumps(snapshot).encode()))
        with self._database.open_transaction(write=True) as db:
            db.execute("REPLACE INTO snapshots VALUES (?, ?)", row)

    def load_snapshot(self, run_id: str) -> ProjectSnapshot | None:
        """Load what `save_snapshot` stored for a run, or None if there is nothing."""
        with self._database.open_transaction(write=True) as db:  # an older store lacks the table
            row = db.execute("SELECT snapshot FROM snapshots WHERE run_id = ?", [run_id]).fetchone()
        return ProjectSnapshot(*json.loads(zlib.decompress(row[0]))) if row else None

    def delete_snapshot(self, run_id: str) -> None:
        """Delete a run's snapshot, after which the gate cannot resume the run."""
        with self._database.open_transaction(write=True) as db:
            db.execute("DELETE FROM snapshots WHERE run_id = ?", [run_id])

    def add_output_file(self, path: Path) -> None:
        """Record that evalkit writes results to `path`, so that it does not prevent a resume."""
        with self._database.open_transaction(write=True) as db:
            db.execute("REPLACE INTO output_files VALUES (?)", [bytes(path.resolve())])

    def list_output_files(self) -> list[Path]:
        """List the resolved paths that `add_output_file` recorded."""
        with self._database.open_transaction(write=True) as db:  # an older store lacks the table
            return [Path(os.fsdecode(path)) for (path,) in db.execute("SELECT * FROM output_files")]

    def prune(self, cutoff: datetime, *, runs: bool, replies: bool) -> tuple[int, int]:
        """Delete runs and cached replies up to `cutoff`, and return the count of each.

        Runs in progress are kept.
        """
        query = "SELECT id FROM runs WHERE ? AND started <= ?"
        with self._database.open_transaction(write=True) as db:
            rows = db.execute(query, [runs, cutoff.isoformat(timespec="seconds")])
            run_ids = [run_id for (run_id,) in rows]
            deleted_ids = set(run_ids) - find_locked_runs(run_ids)
            db.executemany("DELETE FROM runs WHERE id = ?", zip(deleted_ids))
            reply_count = db.execute(
                "DELETE FROM replies WHERE ? AND made <= ?", [replies, cutoff.timestamp()]
            ).rowcount
            db.execute("DELETE FROM trials WHERE run NOT IN (SELECT number FROM runs)")
            db.execute("DELETE FROM datasets WHERE hash NOT IN (SELECT dataset FROM runs)")
            db.execute("DELETE FROM batches WHERE run_id NOT IN (SELECT id FROM runs)")
            db.execute("DELETE FROM snapshots WHERE run_id NOT IN (SELECT id FROM runs)")
            self._database.delete_unreferenced_texts()
        with self._database.open_transaction() as db:
            db.execute("VACUUM")
        return len(deleted_ids), reply_count

    def has_batches(self, run_id: str) -> bool:
        """Return whether the run has submitted a message batch and is not complete."""
        with self._database.open_transaction() as db:
            return bool(db.execute("SELECT 1 FROM batches WHERE run_id = ?", [run_id]).fetchone())

    def get_batch_ledger(self, run_id: str) -> "BatchLedger":
        """Return the ledger in which the run records its message batches."""
        return BatchLedger(self._database, run_id)

    def _decode_header(self, encoded: str) -> RunRecord:
        location = str(self.path)
        return deserialize_run_header(STORE_FORMAT.decode_json(encoded, location), location)


def _load_totals(db: sqlite3.Connection, run_id: str) -> JsonObject:
    row = db.execute("SELECT totals FROM runs WHERE id = ?", [run_id]).fetchone()
    return json.loads(row[0]) if row and row[0] else {}


def _save_totals(db: sqlite3.Connection, run_id: str, totals: JsonObject) -> None:
    db.execute("UPDATE runs SET totals = ? WHERE id = ?", (encode_compact_json(totals), run_id))


def _decode_totals(encoded: str | None) -> JsonObject:
    """Parse a run's stored totals, and include their `extra_usd` in `spent_usd`."""
    totals = json.loads(encoded or "{}")
    return add_extra_spend(totals.pop("extra_usd", 0.0), totals)


def _encode_header(run: RunRecord) -> str:
    register_secrets()
    return redact_text(encode_compact_json(serialize_run_header(run)))


def _encode_trial(trial: Trial, extractor: LongTextExtractor) -> str:
    data = serialize_trial(trial, _OMITTED_TRIAL_FIELDS)
    if len(trial.output or "") >= MIN_LONG_TEXT_CHARS:  # do not encode it only to parse it again
        return encode_compact_json(extractor.extract_texts(data))
    return extractor.extract_from_json(encode_compact_json(data))


def _build_trial(run: RunRecord, position: int, stored_fields: JsonObject) -> Trial:
    """Rebuild the trial at `position`, deriving the fields that the store omits."""
    case_index, repetition_index = divmod(position, run.repetitions)
    data = derive_trial_fields(run, run.cases[case_index])
    data["repetition"] = repetition_index + 1
    data.update(stored_fields)
    return deserialize_trial(data)


class BatchLedger:
    """The record of submitted message batches, which prevents paying for a request twice."""

    def __init__(self, database: Database, run_id: str) -> None:
        self._database = database
        self._run_id = run_id

    def submissions(self) -> list[BatchSubmission]:
        """List this run's batches, and the unexpired batches of other unfinished runs."""
        query = (
            "SELECT keys, submitted, batch_id FROM batches WHERE run_id = ? OR submitted > ? "
            "ORDER BY submitted"
        )
        with self._database.open_transaction() as db:
            rows = db.execute(query, [self._run_id, time.time() - _BATCH_EXPIRY_S])
            return [BatchSubmission(keys.split(), *other_columns) for keys, *other_columns in rows]

    def save_submission(self, submission: BatchSubmission) -> None:
        """Insert or update the record of one batch."""
        keys = " ".join(submission.keys)
        row = (self._run_id, submission.submitted_at, submission.batch_id, keys)
        with self._database.open_transaction(write=True) as db:
            db.execute("REPLACE INTO batches VALUES (?, ?, ?, ?)", row)
