"""Conversion of runs to tidy DataFrames, with scalar cells and dtypes independent of the data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import product
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from evalkit._utils.redaction import redact_text
from evalkit._utils.text import to_text
from evalkit.cases import get_text_dtype, normalize_column_name
from evalkit.errors import ConfigError, format_suggestion
from evalkit.records.run import NO_CATEGORY, RunRecord, Trial, Vote, group_by_case
from evalkit.records.totals import compute_pass_rate_stats, compute_usage_stats
from evalkit.stats.classification import ConfusionCounts

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS_BY_DTYPE = {
    "int64": "repetition n passed failed errors support",
    "Int64": "input_tokens output_tokens cache_read_tokens cache_write_tokens trials cases",
    "float64": """precision recall f1 value pass_rate low high latency_s duration_s
        cost_usd judge_cost_usd spent_usd discarded_usd
        p50_cost_usd p95_cost_usd p50_tokens p95_tokens p50_latency_s p95_latency_s""",
    "bool": "cached complete subset",
}
_DEFAULT_DTYPES = {
    column: dtype for dtype, columns in _COLUMNS_BY_DTYPE.items() for column in columns.split()
}
_TRIAL_COLUMNS = """run_id suite variant case_id category repetition status input output error
    stop_reason model latency_s input_tokens output_tokens cache_read_tokens cache_write_tokens
    cost_usd judge_cost_usd spent_usd cached"""
_TRIAL_KEY_COLUMNS = ("run_id", "variant", "case_id", "category", "repetition")
_SCORE_COLUMNS = ("value", "passed", "reason")
_MAX_CONFUSION_LABELS = 200


def build_typed_frame(
    columns: Sequence[str], rows: Iterable[Sequence[Any]], /, **dtypes: str
) -> pd.DataFrame:
    """Build a DataFrame in which each column's dtype is determined by its name.

    Args:
        columns: Names of the columns.
        rows: One sequence of cells per row, in the order of `columns`.
        **dtypes: Overrides of `_DEFAULT_DTYPES`, by column name. A column in neither is text.
    """
    import pandas as pd

    cells_per_column = list(zip(*rows, strict=True)) or [()] * len(columns)
    dtypes = _DEFAULT_DTYPES | dtypes
    series = {}
    for column, cells in zip(columns, cells_per_column, strict=True):
        dtype = dtypes.get(column, "str")
        series[column] = pd.Series(cells, dtype=get_text_dtype() if dtype == "str" else dtype)
    return pd.DataFrame(series)


def build_trials_frame(trials: Iterable[Trial]) -> pd.DataFrame:
    """Build a DataFrame with one row per trial."""
    columns = _TRIAL_COLUMNS.split()
    return build_typed_frame(columns, map(attrgetter(*columns), trials))


def build_scores_frame(trials: Iterable[Trial]) -> pd.DataFrame:
    """Build a DataFrame with one row per trial and score."""
    get_trial_key = attrgetter(*_TRIAL_KEY_COLUMNS)
    rows = ((*get_trial_key(trial), *score) for trial in trials for score in trial.scores)
    columns = [*_TRIAL_KEY_COLUMNS, "scorer", *_SCORE_COLUMNS]
    return build_typed_frame(columns, rows, passed="boolean")


def build_wide_frame(run: RunRecord) -> pd.DataFrame:
    """Build the trials frame plus the expected values and each score's value, passed and reason."""
    frame = build_trials_frame(run.trials)

    cases_by_id = {case["id"]: case for case in run.cases}
    expected_columns = [
        name for name in set[str]().union(*run.cases) if name.startswith("expected")
    ]
    for column in sorted(expected_columns):
        texts = (to_text(cases_by_id[trial.case_id].get(column)) for trial in run.trials)
        cells = ([redact_text(text) or None] for text in texts)
        frame = frame.join(build_typed_frame([column], cells))

    scores_per_trial = [{row.scorer: row[1:] for row in trial.scores} for trial in run.trials]
    missing_score = (None,) * len(_SCORE_COLUMNS)
    for score_name in dict.fromkeys(name for scores in scores_per_trial for name in scores):
        rows = (scores.get(score_name, missing_score) for scores in scores_per_trial)
        score_frame = build_typed_frame(_SCORE_COLUMNS, rows, passed="boolean")
        frame = frame.join(score_frame.add_prefix(_choose_score_prefix(score_name, frame.columns)))
    return frame


def _choose_score_prefix(score_name: str, existing_columns: Iterable[str]) -> str:
    """Return a prefix for a score's columns that makes them distinct from `existing_columns`.

    For example, a scorer named "stop" gets "score_stop_", because `stop_reason` exists.
    """
    used_names = set(map(normalize_column_name, existing_columns))
    prefix = f"{score_name}_"
    while any(normalize_column_name(prefix + column) in used_names for column in _SCORE_COLUMNS):
        prefix = f"score_{prefix}"
    return prefix


def build_confusion_frame(counts: ConfusionCounts) -> pd.DataFrame:
    """Build a confusion matrix, with expected labels as rows and predicted labels as columns."""
    label_count = len({expected for expected, _ in counts})
    if label_count > _MAX_CONFUSION_LABELS:
        raise ConfigError(f"{label_count:,} expected values are too many for a confusion matrix.")
    rows = ((expected, predicted, count) for (expected, predicted), count in counts.items())
    frame = build_typed_frame(["expected", "predicted", "n"], rows)
    return frame.pivot_table("n", "expected", "predicted", aggfunc="sum", fill_value=0)


def build_summary_frame(run: RunRecord, by: str | Sequence[str] | None = None) -> pd.DataFrame:
    """Build the DataFrame of `Run.summary`: one row per combination of values of `by`."""
    requested_columns = [by] if isinstance(by, str) else by or []
    group_columns = list(dict.fromkeys(map(normalize_column_name, requested_columns)))
    valid_columns = {"category", "variant", "suite"}.union(*run.cases)
    for column in group_columns:
        if column not in valid_columns:
            suggestion = format_suggestion(column, valid_columns)
            raise ConfigError(f"The cases have no column {column!r}. {suggestion}")

    rows = [
        (*group_key, *_compute_group_stats(trials_per_case, run.vote).values())
        for group_key, trials_per_case in sorted(_group_cases(run, group_columns).items())
    ]
    stat_columns = list(_compute_group_stats([], run.vote))
    key_columns = [f"by_{column}" if column in stat_columns else column for column in group_columns]
    key_dtypes = dict.fromkeys(key_columns, "str")
    return build_typed_frame([*key_columns, *stat_columns], rows, **key_dtypes)


def _group_cases(run: RunRecord, columns: list[str]) -> dict[tuple[str, ...], list[list[Trial]]]:
    """Group the cases that have trials by their values of `columns`.

    Each case is represented by its list of trials. A list-valued cell, such as tags, puts the
    case in one group per item.
    """
    trials_by_case = group_by_case(run.trials)
    run_values = {"variant": run.variant, "suite": run.suite}
    groups: dict[tuple[str, ...], list[list[Trial]]] = {}
    for case in run.cases:
        if trials := trials_by_case.get(case["id"]):
            cells = (case.get(column, run_values.get(column)) for column in columns)
            for group_key in product(*map(_get_group_names, cells)):
                groups.setdefault(group_key, []).append(trials)
    return groups


def _get_group_names(cell: Any) -> set[str]:
    """Return the cell's value as text, or each of its items if it is a non-empty list."""
    items = cell if isinstance(cell, list) and cell else [cell]
    return {to_text(item) or NO_CATEGORY for item in items}


def _compute_group_stats(trials_per_case: list[list[Trial]], vote: Vote) -> dict[str, Any]:
    """Compute the pass rate and usage columns of one summary row."""
    all_trials = [trial for trials in trials_per_case for trial in trials]
    return compute_pass_rate_stats(trials_per_case, vote) | compute_usage_stats(all_trials)
