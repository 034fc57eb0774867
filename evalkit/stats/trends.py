"""A suite's pass rate over time, from its stored runs."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from evalkit.stats.rates import compute_wilson_interval

RunRow = Mapping[str, Any]  # a row of `ek.list_runs()`

# The whitespace-separated columns of `ek.list_runs()` that a trend needs.
TREND_COLUMNS = """run_id suite variant started purpose verdict subset gap passed failed errors
    prompt_hash model scorers_hash dataset_hash"""
_COMPONENT_BY_COLUMN = {
    "prompt_hash": "prompt",
    "model": "model",
    "scorers_hash": "scorers",
    "dataset_hash": "cases",
}


class TrendPoint(NamedTuple):
    """One run in a suite's trend.

    Attributes:
        run: The run's row.
        kind: "measured" for a run of the tracked variant, "gap" for such a run that has no usable
            result, and "experiment" for a run of another variant or a rescoring.
        rate: `pass_rate`, `low` and `high`, over the cases that have a result. Empty for a gap.
        changed_components: The components, such as "prompt", that differ from the previous
            measured point.
    """

    run: RunRow
    kind: Literal["measured", "gap", "experiment"]
    rate: dict[str, float]
    changed_components: list[str]


def build_trend_points(runs: Iterable[RunRow]) -> list[TrendPoint]:
    """Convert one suite's runs, oldest first, to trend points.

    The trend tracks the default variant or, if no run has it, the latest run's variant. Runs of a
    subset of the cases are omitted, as are experiments that have no usable result.
    """
    full_runs = [run for run in runs if not run["subset"]]
    if not full_runs:
        return []
    has_default = any(run["variant"] == "default" for run in full_runs)
    tracked_variant = "default" if has_default else full_runs[-1]["variant"]
    points = []
    previous_run = None
    for run in full_runs:
        is_tracked = run["variant"] == tracked_variant and run["purpose"] != "rescore"
        if _get_text(run, "gap"):
            if is_tracked:
                points.append(TrendPoint(run, "gap", {}, []))
        elif is_tracked:
            changed = _list_changed_components(previous_run or run, run)
            points.append(TrendPoint(run, "measured", _compute_pass_rate(run), changed))
            previous_run = run
        else:
            points.append(TrendPoint(run, "experiment", _compute_pass_rate(run), []))
    return points


def _compute_pass_rate(run: RunRow) -> dict[str, float]:
    """Return `pass_rate` and its Wilson bounds `low` and `high`, excluding errored cases."""
    scored_count = run["passed"] + run["failed"]
    low, high = compute_wilson_interval(run["passed"], scored_count)
    return {"pass_rate": run["passed"] / scored_count, "low": low, "high": high}


def _list_changed_components(before: RunRow, after: RunRow) -> list[str]:
    """List which of "prompt", "model", "scorers" and "cases" differ between two runs."""
    return [
        component
        for column, component in _COMPONENT_BY_COLUMN.items()
        if _get_text(before, column) != _get_text(after, column)
    ]


def _get_text(run: RunRow, column: str) -> str:
    """Return a text column's value, or "" if it is missing (None, or NaN in a DataFrame)."""
    value = run[column]
    return value if isinstance(value, str) else ""
