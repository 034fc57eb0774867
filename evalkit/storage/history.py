"""Queries over the stored runs."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalkit._utils.text import compute_digest, format_count
from evalkit.errors import ConfigError, StoreError
from evalkit.records.frames import build_typed_frame
from evalkit.records.run import RunRecord, StoredRun
from evalkit.records.totals import has_excessive_errors
from evalkit.storage.paths import (
    get_repository_relative_path,
    get_responses_directory,
    read_suite_name,
    resolve_suite_file,
)
from evalkit.storage.store import Store

if TYPE_CHECKING:
    import pandas as pd

_HISTORY_COLUMNS = [
    *("run_id", "suite", "variant", "started", "purpose", "verdict", "complete", "subset"),
    *("trials", "cases", "passed", "failed", "errors", "pass_rate", "low", "high"),
    *("cost_usd", "judge_cost_usd", "spent_usd", "discarded_usd"),
    *("p50_latency_s", "p95_latency_s", "duration_s"),
    *("model", "prompt_hash", "scorers_hash", "dataset_hash", "commit", "gap"),
]
_MAX_PRUNE_AGE_DAYS = 100_000


def list_stored_runs(
    suite: str | None = None, dir: Path | str | None = None, include_extra: bool = False
) -> list[StoredRun]:
    """List stored runs, oldest first.

    Args:
        suite: Name of the suite. Default: all suites.
        dir: The suite's directory, to exclude suites of the same name in other directories.
        include_extra: Whether to include the runs that hold only an amount spent.
    """
    with Store() as store:
        # Listing would create the store.
        stored_runs = store.list_runs(suite, include_extra) if store.path.exists() else []
    if dir is None:
        return stored_runs
    relative_path = get_repository_relative_path(Path(dir))  # a store can outlive its checkout
    return [
        stored
        for stored in stored_runs
        if stored.run.dir == str(dir) or (relative_path and stored.run.folder == relative_path)
    ]


def find_suite_runs(suite: str | Path | None, include_extra: bool = False) -> list[StoredRun]:
    """List the runs of the suite with this name or path, or of all suites, oldest first."""
    if not suite:
        return list_stored_runs(include_extra=include_extra)
    if isinstance(suite, str):
        named_runs = list_stored_runs(suite, include_extra=include_extra)
        if named_runs or not Path(suite).exists():
            return named_runs
    file = resolve_suite_file(Path(suite))
    return list_stored_runs(read_suite_name(file), file.parent.resolve(), include_extra)


def list_full_runs_until(run: RunRecord) -> list[StoredRun]:
    """List the suite's runs up to and including `run`, except those of a subset of the suite."""
    stored_runs = list_stored_runs(run.suite, run.dir)
    run_ids = [stored.run.id for stored in stored_runs]
    if run.id not in run_ids:
        return []
    end = run_ids.index(run.id) + 1
    return [stored for stored in stored_runs[:end] if not stored.run.is_subset]


def format_gap_reason(stored: StoredRun) -> str | None:
    """Explain why a run is a gap in its suite's trend, or return None if its pass rate is valid."""
    totals = stored.totals
    if not stored.run.complete:
        return (
            f"stopped after {format_count(totals['trials'], 'trial')}" if totals else "unfinished"
        )
    if has_excessive_errors(totals):
        return f"{totals['errors']:,} of {format_count(totals['cases'], 'case')} errored"
    return None


def filter_comparable_runs(reference: RunRecord, runs: Iterable[StoredRun]) -> list[StoredRun]:
    """Keep the runs with the same variant, subset of cases and scorers as `reference`."""

    def get_scope(run: RunRecord) -> tuple[Any, ...]:
        subset_hash = run.dataset_hash if run.is_subset else None
        return run.variant, subset_hash, set(run.setup.scorers)

    return [stored for stored in runs if get_scope(stored.run) == get_scope(reference)]


def resolve_run_reference(source: str = "") -> str:
    """Return the id of the run that `source` refers to.

    Args:
        source: A run's id or a prefix of its UUID; a suite's name or path, for its latest run; or
            an empty string, for the latest run of any suite.

    Raises:
        StoreError: If no stored run matches.
    """
    run_ids = [stored.run.id for stored in list_stored_runs()]
    if source in run_ids:
        return source
    if suite_runs := find_suite_runs(source):
        return suite_runs[-1].run.id
    if run_ids and not Path(source).exists():
        with Store() as store:
            return store.resolve_run_id(source)
    subject = f"run of {source}" if source else "run"
    raise StoreError(f"No {subject} is stored yet. Make one with `evalkit check SUITE`.")


def build_history_row(stored: StoredRun) -> dict[str, Any]:
    """Summarize a stored run as a JSON-serializable row of `list_runs`."""
    run = stored.run
    scorer_fingerprints = {name: scorer.fingerprint for name, scorer in run.setup.scorers.items()}
    values = {
        **vars(run),
        "trials": None,  # the totals have these two as counts, unless the run was killed
        "cases": None,
        **stored.totals,
        "run_id": run.id,
        "subset": run.is_subset,
        "verdict": stored.verdict,
        "prompt_hash": run.setup.prompt and compute_digest(run.setup.prompt, 8),
        "scorers_hash": compute_digest(scorer_fingerprints, 8),
        "gap": format_gap_reason(stored),
    }
    return {column: values.get(column) for column in _HISTORY_COLUMNS}


def build_history_frame(runs: Iterable[StoredRun]) -> pd.DataFrame:
    """Build the DataFrame that `list_runs` returns."""
    import pandas as pd

    rows = (list(build_history_row(stored).values()) for stored in runs)
    frame = build_typed_frame(
        _HISTORY_COLUMNS, rows, passed="Int64", failed="Int64", errors="Int64"
    )
    frame["started"] = pd.to_datetime(frame["started"], utc=True, format="ISO8601")
    return frame


def list_runs(suite: str | Path | None = None) -> pd.DataFrame:
    """List the runs in the project's store.

    Args:
        suite: A suite's name, or the path of its file or directory. Default: all suites.

    Returns:
        One row per run, oldest first, with its id, verdict, counts, pass rate and interval, cost,
        latency, model and commit. The column `gap` is set where the pass rate does not measure
        the suite, because the run stopped or many cases errored. A row whose `purpose` is "extra"
        has no trials, and holds the spend of the operation in `variant`, such as "mutate". The sum
        of `spent_usd` and `discarded_usd` over all rows is the total spend.

    Raises:
        ConfigError: If `suite` is a path that is not a suite.
        StoreError: If the store cannot be read.

    Examples:
        >>> cases = [{"input": "a", "expected": "A"}]
        >>> run = ek.Suite(cases, lambda input: input.upper(), ek.exact()).run(id="first")
        >>> ek.list_runs()[["run_id", "pass_rate"]].values.tolist()
        [['first', 1.0]]
    """
    return build_history_frame(find_suite_runs(suite, include_extra=True))


def prune(older_than_days: float, *, runs: bool = True, replies: bool = True) -> tuple[int, int]:
    """Delete old runs and cached replies from the store. Baselines and labels are not affected.

    Args:
        older_than_days: Minimum age of what is deleted. 0 deletes all but the runs in progress.
        runs: Whether to delete runs, with their trials and checks.
        replies: Whether to delete cached model replies.

    Returns:
        The number of deleted runs and the number of deleted replies.

    Raises:
        ConfigError: If `older_than_days` is negative, or 100,000 or more.
        StoreError: If the store cannot be written.
    """
    if not 0 <= older_than_days < _MAX_PRUNE_AGE_DAYS:
        raise ConfigError(
            f"older_than_days must be at least 0 and under {_MAX_PRUNE_AGE_DAYS:,}, "
            f"not {older_than_days}."
        )
    with Store() as store:
        if not store.path.exists():
            return 0, 0
        cutoff = datetime.now(UTC) - timedelta(days=older_than_days)
        for path in get_responses_directory().glob("*.jsonl") if replies else ():
            if path.stat().st_mtime <= cutoff.timestamp():
                path.unlink(missing_ok=True)
        return store.prune(cutoff, runs=runs, replies=replies)
