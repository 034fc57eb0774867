"""The regressions in a suite's run history, with what changed at each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

from evalkit._utils.text import format_count, format_list, sanitize_text
from evalkit.diagnosis.regressions import RegressionSpan, find_regressions
from evalkit.display.markup import render_macro
from evalkit.display.text_diff import render_prompt_diff
from evalkit.errors import ConfigError
from evalkit.gate.changes import Difference
from evalkit.gate.stored_checks import load_decision
from evalkit.reporting.metrics import build_category_diff_breakdown
from evalkit.results.comparison import Comparison, compare_run_records
from evalkit.results.run import Run, load_run
from evalkit.stats.trends import TREND_COLUMNS, TrendPoint, build_trend_points

if TYPE_CHECKING:
    import pandas as pd

    from evalkit.display.theme import Figure

_MAX_LISTED_GAPS = 3
_MAX_LISTED_FAILURES = 3


@dataclass(repr=False)
class Regression:
    """A regression in a suite's history, as returned by `ek.explain_fall`.

    Attributes:
        before: The run before the regression. None if the gate blocked `after` and no earlier run
            is comparable, in which case `comparison` is with the baseline.
        after: The run that shows the regression.
        comparison: The comparison of the two runs on the cases that they share.
        headline: A sentence with the two pass rates and their dates or, if the pass rate did not
            drop, the date on which the gate blocked the suite.
        notes: Sentences on the rules that failed, the categories that dropped, what changed between
            the runs, any runs between them that have no result, and the latest run.
        is_current: Whether the regression persists in the latest run.
        others: The history's other regressions: those that persist first, and the latest first.
    """

    before: Run | None
    after: Run
    comparison: Comparison
    headline: str
    notes: list[str]
    is_current: bool = True
    others: list[Regression] = field(default_factory=list)

    def plot(self) -> Figure:
        """Create a chart of each category's pass rate before and after the drop.

        Returns:
            A Plotly figure.
        """
        return self.comparison.plot()

    def __repr__(self) -> str:
        text = sanitize_text("\n".join([self.headline, *self.notes]))
        return "\n\n".join([text, *map(repr, self.others)])

    def _repr_html_(self) -> str:
        before_texts = self.before.record.setup.texts if self.before else {}
        text_diffs = {
            name: render_prompt_diff(before_texts[name], after_text)
            for name, after_text in self.after.record.setup.texts.items()
            if name in before_texts
        }
        category_breakdown = build_category_diff_breakdown(self.comparison.diffs[0])
        return render_macro("cards.html", "fall", self, text_diffs, category_breakdown)


def explain_fall(runs: pd.DataFrame) -> Regression | None:
    """Find the regressions in a suite's history, and report what changed at each.

    A regression is a check that the gate blocked for a new reason, or a drop in pass rate that is
    significant at the 5% level after a Bonferroni correction, whether sudden or gradual. Runs are
    compared on the cases that they share, so outages, stopped runs, other variants and newly added
    cases never count as a drop. This only reads the store.

    Args:
        runs: The history of one suite, from `ek.list_runs(suite)`.

    Returns:
        The latest regression that persists or, if none does, the latest one. Its `others` are
        the rest, and displaying it shows them all. None if there is no regression.

    Raises:
        ConfigError: If `runs` lacks columns of `ek.list_runs`, or has runs of several suites.
        StoreError: If a run to compare is no longer in the store.
    """
    _validate_history(runs)
    sorted_runs = runs.sort_values("started", kind="stable")
    points = build_trend_points(dict(run) for _, run in sorted_runs.iterrows())
    spans = find_regressions(points, cache(_compute_difference))
    regressions = list(filter(None, (_explain_span(span, points) for span in spans)))
    if not regressions:
        return None
    regressions[0].others = regressions[1:]
    return regressions[0]


def _compare_runs(before: Run, after: Run, labels: list[str]) -> Comparison | None:
    """Compare two runs, or return None if they share no case."""
    try:
        return compare_run_records([before.record, after.record], labels)
    except ConfigError:
        return None


def _compute_difference(before_id: str, after_id: str) -> Difference | None:
    """Return the paired difference in pass rate, or None if the runs share no case."""
    comparison = _compare_runs(load_run(before_id), load_run(after_id), ["before", "after"])
    return comparison.diffs[0].overall if comparison else None


def _explain_span(span: RegressionSpan, points: list[TrendPoint]) -> Regression | None:
    """Describe one regression. Return None if neither a run nor a baseline precedes it."""
    start, end = span.start, span.end
    after = load_run(end.run["run_id"])
    notes = [failure.sentence for failure in span.failures[:_MAX_LISTED_FAILURES]]
    headline = f"The gate blocked the check on {_format_start_time(end)} UTC."
    before = comparison = None
    if start:
        before = load_run(start.run["run_id"])
        labels = [f"before ({_format_start_time(start)})", f"after ({_format_start_time(end)})"]
        comparison = _compare_runs(before, after, labels)
    if start and before and comparison:
        if (overall := comparison.diffs[0].overall) and overall.difference < 0:
            headline = _format_headline(start, end, overall)
            rules = sorted({failure.score or failure.rule for failure in span.failures})
            notes = [f"Blocked by the gate, for {format_list(rules)}."] if rules else []
        notes += _iter_category_notes(comparison)
        notes += [_describe_changes(before, after), *_iter_gap_notes(points, start, end)]
    elif (decision := load_decision(after.id)) and decision.diff:
        before, comparison = None, Comparison([decision.diff])
    else:
        return None
    notes += _iter_status_notes(span, points)
    return Regression(before, after, comparison, headline, notes, span.recovery is None)


def _validate_history(runs: pd.DataFrame) -> None:
    """Raise `ConfigError` unless `runs` is the `ek.list_runs` frame of at most one suite."""
    columns = getattr(runs, "columns", ())
    if missing_columns := [name for name in TREND_COLUMNS.split() if name not in columns]:
        raise ConfigError(
            "runs must be the DataFrame from `ek.list_runs(suite)`. "
            f"It has no column {format_list(missing_columns)}."
        )
    suites = list(runs["suite"].unique())
    if len(suites) > 1:
        raise ConfigError(f"runs must be of one suite, but has runs of {format_list(suites)}.")


def _format_start_time(point: TrendPoint) -> str:
    return f"{point.run['started']:%Y-%m-%d %H:%M}"


def _format_headline(start: TrendPoint, end: TrendPoint, overall: Difference) -> str:
    return (
        f"The pass rate fell to {overall.after:.1%} on {_format_start_time(end)} UTC, "
        f"from {overall.before:.1%} on {_format_start_time(start)}, "
        f"on {format_count(overall.n, 'shared case')}."
    )


def _iter_category_notes(comparison: Comparison) -> Iterator[str]:
    """Yield a sentence that names the categories whose 95% interval of change is below zero.

    Nothing is yielded if there are none, or if the suite has only one category.
    """
    categories = sorted(comparison.diffs[0].categories, key=lambda row: row.difference)
    descriptions = [
        f"“{row.category}” ({row.before:.0%} to {row.after:.0%})"
        for row in categories
        if row.high < 0
    ]
    if descriptions and len(categories) > 1:
        yield f"It clearly fell in {format_list(descriptions)}."


def _describe_changes(before: Run, after: Run) -> str:
    """Describe how the texts, model, task code, scorers and git commit differ between two runs."""
    before_setup, after_setup = before.record.setup, after.record.setup
    changes = [
        f"the {name} changed"
        for name, text in after_setup.texts.items()
        if before_setup.texts.get(name) != text
    ]
    before_model, after_model = before.totals["model"], after.totals["model"]
    if before_model != after_model:
        changes.append(f"the model went from {before_model or 'none'} to {after_model or 'none'}")
    if not changes and before_setup.fingerprint != after_setup.fingerprint:
        changes.append("the task's code or options changed")
    for name, change in before_setup.diff_scorers(after_setup).items():
        changes.append(f"the scorer {name!r} {change}")

    if changes:
        description = f"In between, {format_list(changes)}."
    else:
        description = "The task and the scorers are unchanged, so something that they use drifted."
        if after_setup.is_app and not after_setup.texts:
            description += " That may be the task's prompt, which is not visible to evalkit."
    before_commit, after_commit = before.record.commit, after.record.commit
    if before_commit and after_commit and before_commit != after_commit:
        description += f" The commits between are {before_commit[:7]}..{after_commit[:7]}."
    return description


def _iter_gap_notes(points: list[TrendPoint], start: TrendPoint, end: TrendPoint) -> Iterator[str]:
    """Yield a sentence on the runs between `start` and `end` that have no result, if any."""
    run_ids = [point.run["run_id"] for point in points]
    start_index = run_ids.index(start.run["run_id"])
    end_index = run_ids.index(end.run["run_id"])
    gaps = [
        f"{_format_start_time(point)} ({point.run['gap']})"
        for point in points[start_index:end_index]
        if point.kind == "gap"
    ]
    if gaps:
        gap_list = format_list(gaps, _MAX_LISTED_GAPS)
        yield f"It may have begun earlier, as there is no result for {gap_list}."


def _iter_status_notes(span: RegressionSpan, points: list[TrendPoint]) -> Iterator[str]:
    """Yield a sentence on whether the regression persists, if a later run has a result."""
    line_points = [point for point in points if point.kind == "measured" or point is span.end]
    if (latest := line_points[-1]) is not span.end:
        status = "The regression persists."
        if span.recovery:
            status = f"The suite had recovered by {_format_start_time(span.recovery)}."
        yield (
            f"{status} At the latest run, on {_format_start_time(latest)}, "
            f"the pass rate was {latest.rate['pass_rate']:.1%}."
        )
