"""A result's numbers as text: headline metrics, and tables by category, score and variant."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from math import isnan, nan
from typing import Any, Literal, NamedTuple

from evalkit._utils.text import format_count
from evalkit._utils.units import format_duration, format_percent, format_points, format_usd
from evalkit.gate.changes import Diff, Difference, ScoreChange, Side
from evalkit.gate.decision import RateChange
from evalkit.records.run import NO_CATEGORY, RunRecord
from evalkit.records.totals import compute_category_rates, has_excessive_errors
from evalkit.stats.rates import compute_wilson_interval

Trend = Literal["worse", "better", "unclear"]


class Metric(NamedTuple):
    """A headline number as text, such as "Pass rate", "92.0%" and "23 of 25 cases"."""

    name: str
    value: str
    detail: str
    trend: Trend = "unclear"


class BreakdownRow(NamedTuple):
    """One row of a `Breakdown`.

    Attributes:
        name: Name of the category, score or variant. It is the only user text in the row.
        cells: Formatted values, one for each header of the table.
        raw_values: The unformatted values, for charts.
        trend: Direction of the change, if it is significant.
        is_blocking: Whether a failed gate rule names this row.
    """

    name: str
    cells: list[str]
    raw_values: dict[str, Any]
    trend: Trend = "unclear"
    is_blocking: bool = False


@dataclass
class Breakdown:
    """A table of results by category, score or variant.

    Attributes:
        row_label: Header of the column of names, such as "Category".
        plural_row_label: Its lowercase plural, such as "categories".
        headers: Headers of the other columns.
        rows: The rows. Empty if the table would only repeat the headline metrics.
    """

    row_label: str
    plural_row_label: str
    headers: list[str]
    rows: list[BreakdownRow]


def apply_rate_changes(diff: Diff, rate_changes: Sequence[RateChange]) -> Diff:
    """Return a copy of `diff` for display, with the gate's estimates and intervals.

    The interval is NaN where `rate_changes` has none, because the case-level interval of `diff`
    can contradict the gate's p-value.
    """
    changes_by_category = {change.category: change for change in rate_changes}

    def apply_change(row: Difference) -> Difference:
        if (change := changes_by_category.get(row.category)) is None:
            return replace(row, low=nan, high=nan)
        row = replace(row, before=change.before, after=change.after)
        difference = round(change.after - change.before, 12)
        return replace(row, difference=difference, low=change.low, high=change.high)

    overall = diff.overall and apply_change(diff.overall)
    return replace(diff, overall=overall, categories=list(map(apply_change, diff.categories)))


def build_headline_metrics(
    run: RunRecord, totals: dict[str, Any], diff: Diff | None
) -> list[Metric]:
    """Build the pass rate, its change or interval, the cost and, if it is known, the latency.

    The result is empty if no case was run.
    """
    if not totals["cases"]:
        return []
    metrics = [
        _build_pass_rate_metric(run, totals),
        _build_change_metric(totals, diff) if diff else _build_interval_metric(totals),
        _build_cost_metric(totals, diff),
    ]
    if totals["p50_latency_s"] is not None:
        metrics.append(_build_latency_metric(totals, diff))
    return metrics


def format_pass_rate(totals: dict[str, Any]) -> str:
    """Format the headline pass rate as a percentage, or as "no result" if every case errored."""
    case_count = _count_rated_cases(totals)
    return format_percent(totals["passed"] / case_count) if case_count else "no result"


def _count_rated_cases(totals: dict[str, Any]) -> int:
    """Return the denominator of the headline pass rate.

    It excludes errored cases if there are many, so that an outage does not look like a regression.
    """
    excluded_count = totals["errors"] if has_excessive_errors(totals) else 0
    return int(totals["cases"] - excluded_count)


def build_replay_metric(run: RunRecord, affected_case_ids: Collection[str]) -> Metric:
    """Build the number of cases that ran live, and of those that the recording served."""
    live_count = len({case["id"] for case in run.cases}.intersection(affected_case_ids))
    replayed_count = len(run.cases) - live_count
    return Metric("Ran live", format_count(live_count, "case"), f"{replayed_count:,} replayed")


def _build_pass_rate_metric(run: RunRecord, totals: dict[str, Any]) -> Metric:
    detail = f"{totals['passed']:,} of {format_count(_count_rated_cases(totals), 'case')}"
    if has_excessive_errors(totals):
        detail += " with a result"
    if totals["errors"]:
        detail += f", {totals['errors']:,} errored"
    if not run.complete:
        detail += f", of {len(run.cases):,} planned"
    name = "Pass rate" if run.complete else "Pass rate so far"
    return Metric(name, format_pass_rate(totals), detail)


def _build_interval_metric(totals: dict[str, Any]) -> Metric:
    """Build the metric of the pass rate's 95% confidence interval."""
    interval = "unknown"
    if case_count := _count_rated_cases(totals):
        low, high = compute_wilson_interval(totals["passed"], case_count)
        interval = f"{low:.0%} to {high:.0%}"
    return Metric("95% interval", interval, "of the pass rate")


def _build_change_metric(totals: dict[str, Any], diff: Diff) -> Metric:
    """Build the metric of the paired change in pass rate, on the cases that both runs share."""
    overall = diff.overall
    if overall is None:
        return Metric("Change", "unknown", "no case has a result on both sides")
    detail = f"from {format_percent(overall.before)}"
    if overall.n < totals["cases"]:
        detail += f" to {format_percent(overall.after)} on {format_count(overall.n, 'shared case')}"
    elif format_percent(overall.after) != format_pass_rate(totals):
        detail += f" to {format_percent(overall.after)} over all trials"
    if interval := describe_interval(overall):
        detail += f"; {interval}"
    value = f"{format_points(overall.difference)} points"
    return Metric("Change", value, detail, _classify_trend(overall))


def _build_cost_metric(totals: dict[str, Any], diff: Diff | None) -> Metric:
    """Build the metric of the task's cost or, if no price is known, of its median token count."""
    details = ["may be partial"] if totals["partial_trials"] else []
    if diff and diff.cost and diff.cost.change is not None:
        unit = "per trial" if diff.cost.unit == "usd" else "in tokens"
        details.append(f"{diff.cost.change:+.0%} {unit}")
    if totals["judge_cost_usd"] is not None:
        details.append(f"judge {format_usd(totals['judge_cost_usd'])}")

    if totals["cost_usd"] is not None:
        prefix = "at least " if totals["partial_trials"] else ""
        detail = ", ".join(details) or f"for {format_count(totals['trials'], 'trial')}"
        return Metric("Cost", prefix + format_usd(totals["cost_usd"]), detail)
    if totals["p50_tokens"] is not None:
        detail = ", ".join([*details, "no known price"])
        return Metric("Median tokens", f"{totals['p50_tokens']:,.0f}", detail)
    if totals["failed_requests"]:
        detail = f"{format_count(totals['failed_requests'], 'request')} had no answer"
        return Metric("Cost", "unknown", detail)
    return Metric("Cost", "not measured", ", ".join(details) or "no tokens reported")


def _build_latency_metric(totals: dict[str, Any], diff: Diff | None) -> Metric:
    detail = f"p95 {format_duration(totals['p95_latency_s'])}"
    if diff and diff.before.p50_latency_s is not None:
        before = format_duration(diff.before.p50_latency_s)
        after = format_duration(diff.after.p50_latency_s)
        if diff.after.n == totals["cases"]:
            detail = f"was {before}; {detail}"
        else:
            detail = f"{before} to {after} on shared cases; {detail}"
    return Metric("Median latency", format_duration(totals["p50_latency_s"]), detail)


def format_spend_notes(totals: dict[str, Any]) -> list[str]:
    """Format a phrase for each that applies: spend, savings, failures, cache hits and retries."""
    notes = []
    if totals["spent_usd"] is not None:
        prefix = "spent at least" if totals["partial_trials"] else "spent"
        notes.append(f"{prefix} {format_usd(totals['spent_usd'])}")
    if totals["saved_usd"] > 0:
        notes.append(f"prompt caching and batches saved {format_usd(totals['saved_usd'])}")
    if totals["discarded_usd"]:
        notes.append(f"{format_usd(totals['discarded_usd'])} more on trials that were not kept")
    if totals["failed_requests"]:
        notes.append(f"{format_count(totals['failed_requests'], 'request')} failed or cancelled")
    if totals["cached"]:
        notes.append(f"{format_count(totals['cached'], 'trial')} from the cache")
    if totals["retries"]:
        notes.append(f"{format_count(totals['retries'], 'request')} retried")
    return notes


def build_category_breakdown(
    run: RunRecord, diff: Diff | None, blocking_names: Collection[str]
) -> Breakdown:
    """Build the table by category: of the changes if there is a `diff`, else of the pass rates.

    The categories in `blocking_names` come first. The table is empty if no case has a category.
    """
    if diff:
        breakdown = build_category_diff_breakdown(diff, blocking_names)
    else:
        breakdown = _build_category_rate_breakdown(run, blocking_names)
    if {row.name for row in breakdown.rows} == {NO_CATEGORY}:
        breakdown.rows = []
    return breakdown


def _build_category_rate_breakdown(run: RunRecord, blocking_names: Collection[str]) -> Breakdown:
    rows = []
    for rate in compute_category_rates(run):
        cells = [
            f"{rate['passed']:,} of {rate['n']:,}",
            f"{rate['errors']:,}",
            format_percent(rate["pass_rate"]),
            f"{rate['low']:.0%} to {rate['high']:.0%}",
        ]
        name = rate["category"]
        rows.append(BreakdownRow(name, cells, rate, is_blocking=name in blocking_names))
    rows.sort(key=lambda row: not row.is_blocking)
    headers = ["Passed", "Errored", "Pass rate", "95% interval"]
    return Breakdown("Category", "categories", headers, rows)


def build_category_diff_breakdown(diff: Diff, blocking_names: Collection[str] = ()) -> Breakdown:
    """Build the table of changes by category: `blocking_names` first, then by largest drop."""
    rows = []
    for change in sorted(diff.categories, key=lambda change: (change.difference, change.after)):
        cells = [
            f"{change.n:,}",
            format_percent(change.before),
            format_percent(change.after),
            *_format_difference_cells(change),
        ]
        is_blocking = change.category in blocking_names
        trend = _classify_trend(change)
        rows.append(BreakdownRow(change.category or "", cells, vars(change), trend, is_blocking))
    rows.sort(key=lambda row: not row.is_blocking)
    headers = ["Cases", "Before", "Now", "Points", "95% interval", "Broken", "Fixed"]
    return Breakdown("Category", "categories", headers, rows)


def build_score_breakdown(diff: Diff | None, blocking_names: Collection[str] = ()) -> Breakdown:
    """Build the table of changes by score, with the blocking scores first.

    It is empty without a `diff`, or if its only row would repeat the overall pass rate.
    """
    changes = diff.scores if diff else []
    if len(changes) == 1 and changes[0].measure == "pass rate":
        changes = []
    rows = [_build_score_row(change, blocking_names) for change in changes]
    rows.sort(key=lambda row: not row.is_blocking)
    return Breakdown("Score", "scores", ["Measure", "Cases", "Before", "Now", "Change"], rows)


def _build_score_row(change: ScoreChange, blocking_names: Collection[str]) -> BreakdownRow:
    is_rate = change.measure == "pass rate"
    format_value = format_percent if is_rate else "{:.4g}".format
    if change.before is None:
        before_text, difference_text = "not recorded", ""
    else:
        before_text = format_value(change.before)
        # Rounded like `Difference.difference`, so that both round a half in the same direction.
        difference = round(change.after - change.before, 12)
        if is_rate:
            difference_text = f"{format_points(difference)} points"
        else:
            difference_text = f"{difference:+.3g}" if difference else "0"
    after_text = format_value(change.after)
    cells = [change.measure, f"{change.n:,}", before_text, after_text, difference_text]
    is_blocking = change.name in blocking_names and change.before != change.after
    trend: Trend = "worse" if is_blocking else "unclear"
    return BreakdownRow(change.name, cells, vars(change), trend, is_blocking)


def build_variant_breakdown(sides: Sequence[Side], diffs: Sequence[Diff]) -> Breakdown:
    """Build the table of a comparison's variants.

    Args:
        sides: Each variant's results on the cases that all variants share.
        diffs: The paired difference from the first variant, for each of the others.
    """
    result_headers = ["Cases", "Pass rate", "Errors", "Cost a trial", "Latency"]
    paired_headers = ["Paired", "Points", "95% interval", "Broken", "Fixed"]
    rows = []
    for side, change in zip(sides, [None, *(diff.overall for diff in diffs)], strict=True):
        cells = [
            f"{side.n:,}",
            format_percent(side.pass_rate),
            f"{side.errors:,}",
            format_usd(side.cost_per_trial_usd),
            format_duration(side.p50_latency_s),
        ]
        if change is None:
            cells += [""] * len(paired_headers)
            rows.append(BreakdownRow(side.variant, cells, vars(side)))
        else:
            cells += [f"{change.n:,}", *_format_difference_cells(change)]
            rows.append(BreakdownRow(side.variant, cells, vars(side), _classify_trend(change)))
    return Breakdown("Variant", "variants", result_headers + paired_headers, rows)


def _format_difference_cells(change: Difference) -> list[str]:
    """Format the cells under the headers "Points", "95% interval", "Broken" and "Fixed"."""
    return [
        format_points(change.difference),
        _format_interval(change),
        f"{change.broken:,}",
        f"{change.fixed:,}",
    ]


def describe_interval(change: Difference) -> str:
    """Return the 95% interval of a difference as a phrase, or "" if it is unknown."""
    interval = _format_interval(change)
    return f"95% interval {interval}" if change.low < change.high else interval


def _format_interval(change: Difference) -> str:
    """Format the 95% interval of a difference in percentage points, or "" if it is unknown."""
    if isnan(change.low):
        return ""
    if change.low == change.high:
        return "no noise measured"
    return f"{format_points(change.low)} to {format_points(change.high)}"


def _classify_trend(change: Difference) -> Trend:
    """Return the direction of a difference, or "unclear" if its 95% interval includes zero."""
    if change.high < 0:
        return "worse"
    return "better" if change.low > 0 else "unclear"
