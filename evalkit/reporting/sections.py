"""The sections of the report.

Each function yields HTML strings and figures, or nothing if the section has no content.
"""

from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import pandas as pd

from evalkit.display import charts
from evalkit.display.markup import render_macro
from evalkit.display.text_diff import render_prompt_diff
from evalkit.display.theme import Figure
from evalkit.reporting.case_table import CaseTable
from evalkit.reporting.report_data import ReportData
from evalkit.stats.trends import build_trend_points
from evalkit.storage.history import build_history_frame, build_history_row

_Outputs = Iterator[str | Figure]

_MIN_LABELS_PER_CATEGORY = 3  # on average; with fewer, agreement by category is only noise
_DEFAULT_TOP_MARGIN_PX = 44
_TITLE_HEIGHT_PX = 36


def _render_verdict(data: ReportData, max_reasons: int | None = None) -> _Outputs:
    """Yield the headline with its reasons and caveats, the metrics and the table of scores."""
    yield _render_report_macro("render_verdict", data.summary, data.warnings, max_reasons)


def _render_categories(data: ReportData, max_charted: int = 12) -> _Outputs:
    """Yield a chart of the `max_charted` worst categories, and the table of categories."""
    breakdown = data.summary.category_breakdown
    if not breakdown.rows:
        return
    yield _render_report_macro("render_categories_heading", data.summary, max_charted)
    frame = pd.DataFrame([row.raw_values for row in breakdown.rows[:max_charted]])
    if data.summary.diff:
        yield _remove_title(charts.changes(frame.assign(variant="now")))
    else:
        yield _remove_title(charts.pass_rates(frame))
    yield _render_report_macro("render_category_table", breakdown)


def _render_prompt_changes(data: ReportData, max_edits: int = 10) -> _Outputs:
    """Yield the diff of each of the task's texts against the baseline, and the blame result."""
    if not data.check:
        return
    baseline_texts = data.check.baseline_texts
    diffs = {
        name: render_prompt_diff(baseline_texts[name], text)
        for name, text in data.run.setup.texts.items()
        if name in baseline_texts
    }
    diffs = {name: diff for name, diff in diffs.items() if diff}
    if diffs or data.check.blame:
        yield _render_report_macro("render_prompt_changes", diffs, data.check.blame, max_edits)


def _render_cases(data: ReportData, max_rows: int | None = None) -> _Outputs:
    """Yield the case table."""
    if html := CaseTable(data, max_rows).render_html("Cases"):
        yield html


def _render_changed_cases(data: ReportData, max_rows: int | None = None) -> _Outputs:
    """Yield the case table, with only the cases that block or differ from the baseline."""
    if not data.summary.diff:
        return
    if html := CaseTable(data, max_rows, only_changed=True).render_html("Changed cases"):
        yield html


def _render_judge_agreement(data: ReportData, max_disagreements: int = 20) -> _Outputs:
    """Yield each labelled scorer's agreement statistics, charts and disagreements."""
    for agreement in data.agreements:
        yield _render_report_macro("render_judge_agreement", agreement)
        yield agreement.plot()
        if 1 < len(agreement.categories) <= agreement.n / _MIN_LABELS_PER_CATEGORY:
            yield agreement.plot("categories")
        if agreement.criteria:
            yield agreement.plot("criteria")
        if disagreements := agreement.disputed:
            yield _render_report_macro("render_disagreements", disagreements, max_disagreements)


def _render_trend(data: ReportData, max_runs: int = 60) -> _Outputs:
    """Yield the chart of the pass rate over the last `max_runs` runs, if there are at least two."""
    history = data.history[-max_runs:]
    points = build_trend_points(map(build_history_row, history))
    if len(points) > 1:
        runs_without_result = [point.run for point in points if point.kind == "gap"]
        yield _render_report_macro("render_trend_heading", len(points), runs_without_result)
        yield _remove_title(charts.trend(build_history_frame(history)))


def _render_provenance(data: ReportData, max_outcomes: int = 100) -> _Outputs:
    """Yield the outcome of each gate rule, and the run's metadata."""
    if not data.run.id:  # the check ended before it started a run
        return
    if data.check:
        yield _render_report_macro("render_rule_outcomes", data.summary, max_outcomes)
    yield _render_report_macro("render_provenance", data.summary, version("evalkit-prompts"))


def _render_report_macro(macro_name: str, *args: Any) -> str:
    return render_macro("report.html", macro_name, *args)


def _remove_title(figure: Figure) -> Figure:
    """Remove the title and its space from `figure`, whose section has a heading, and return it."""
    top_margin_px = figure.layout.margin.t or _DEFAULT_TOP_MARGIN_PX
    figure.update_layout(
        title=None,
        margin_t=top_margin_px - _TITLE_HEIGHT_PX,
        height=figure.layout.height - _TITLE_HEIGHT_PX,
    )
    return figure


# The keys are the public names that `Report.show` accepts. Its `rows` is the second argument.
SECTION_RENDERERS: dict[str, Callable[..., _Outputs]] = {
    "verdict": _render_verdict,
    "categories": _render_categories,
    "prompt": _render_prompt_changes,
    "flipped": _render_changed_cases,
    "judge": _render_judge_agreement,
    "trend": _render_trend,
    "cases": _render_cases,
    "provenance": _render_provenance,
}
