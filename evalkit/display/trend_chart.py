"""The chart of the pass rate over stored runs."""

from itertools import cycle, groupby
from math import ceil
from typing import Any

import pandas as pd

from evalkit._utils.text import format_count
from evalkit.display.chart_traces import (
    STATUS_SYMBOLS,
    Trace,
    add_vertical_line,
    build_scatter_trace,
)
from evalkit.display.palette import (
    ERROR_COLOR,
    NEUTRAL_COLOR,
    SERIES_COLORS,
    STATUS_COLORS,
    to_rgba,
)
from evalkit.display.theme import (
    Figure,
    build_empty_figure,
    build_figure,
    escape_label,
    extract_records,
    format_confidence_interval,
)
from evalkit.stats.trends import TREND_COLUMNS, TrendPoint, build_trend_points

_PointsByX = dict[int, TrendPoint]  # x is the point's index in chronological order

_TITLE = "Pass rate over runs"
_MAX_CHANGE_LINES = 30
_MAX_LABELLED_CHANGES = 6  # more labels would overlap; the hover text still names every change
_MAX_DATE_TICKS = 5
_MIN_Y_SPAN = 0.1  # a narrower y axis would exaggerate noise


def trend(runs: pd.DataFrame) -> Figure:
    """Plot the pass rate over stored runs, and mark what changed between them.

    Each suite has one line, with a band for the 95% interval. A run that stopped, or in which many
    cases errored, is a gap in the line. Other variants and rescorings are rings off the line. Runs
    of only some cases or scorers are omitted, because their rates are not comparable.

    Args:
        runs: One row per run, as returned by `ek.list_runs()`.

    Returns:
        A plotly Figure.

    Raises:
        ConfigError: `runs` lacks a required column.
    """
    rows = sorted(extract_records(runs, TREND_COLUMNS), key=lambda row: row["started"])
    suite_names = list(dict.fromkeys(row["suite"] for row in rows))
    all_points = [
        point
        for suite_name in suite_names
        for point in build_trend_points(row for row in rows if row["suite"] == suite_name)
    ]
    if not all_points:
        return build_empty_figure(_TITLE, "No full run is stored yet.")
    points = dict(enumerate(sorted(all_points, key=lambda point: point.run["started"])))
    traces = []
    for suite_name, color in zip(suite_names, cycle(SERIES_COLORS)):
        traces += _build_suite_traces(points, suite_name, color)
    traces.append(_build_experiment_trace(points))
    traces.append(_build_verdict_trace(points, "regressed", status="fail"))
    traces.append(_build_verdict_trace(points, "invalid", status="error"))
    traces.append(_build_no_result_trace(points))
    figure = build_figure(_TITLE, traces, showlegend=True, margin={"t": 72}, **_build_axes(points))
    _add_change_lines(figure, points)
    return figure


def _build_suite_traces(points: _PointsByX, suite_name: str, color: str) -> list[Trace]:
    """Build one suite's confidence band and line. Both break at a run that has no result."""
    suite_points = {
        x: point
        for x, point in points.items()
        if point.run["suite"] == suite_name and point.kind != "experiment"
    }
    outline: list[tuple[float | None, float | None]] = []
    for kind, segment in groupby(suite_points, key=lambda x: points[x].kind):
        if kind == "measured":
            rates: list[tuple[float, dict[str, float]]] = [(x, points[x].rate) for x in segment]
            # Extend both ends, so that a single run also has a visible band.
            first_x, first_rate = rates[0]
            last_x, last_rate = rates[-1]
            rates = [(first_x - 0.2, first_rate), *rates, (last_x + 0.2, last_rate)]
            outline += [(x, rate["high"]) for x, rate in rates]
            outline += [(x, rate["low"]) for x, rate in reversed(rates)]
            outline.append((None, None))
    band = {
        "x": [x for x, _ in outline],
        "y": [y for _, y in outline],
        "mode": "none",
        "fill": "toself",
        "fillcolor": to_rgba(color, 0.13),
        "showlegend": False,
    }
    markers = _build_marker_trace(suite_points, escape_label(suite_name, 40), color=color, size=7)
    return [band, markers | {"mode": "lines+markers"}]


def _build_experiment_trace(points: _PointsByX) -> Trace:
    """Build the rings for other variants and rescorings, named after the variant if it is one."""
    experiments = {x: point for x, point in points.items() if point.kind == "experiment"}
    variants = {point.run["variant"] for point in experiments.values()} - {"default"}
    name = escape_label(variants.pop(), 40) if len(variants) == 1 else "experiments"
    return _build_marker_trace(
        experiments, name, color=NEUTRAL_COLOR, symbol="circle-open", size=12
    )


def _build_verdict_trace(points: _PointsByX, verdict: str, status: str) -> Trace:
    """Build markers for the runs that have `verdict`, in the style of the trial `status`."""
    matching_points = {
        x: point
        for x, point in points.items()
        if point.kind == "measured" and point.run["verdict"] == verdict
    }
    marker = {"color": STATUS_COLORS[status], "symbol": STATUS_SYMBOLS[status], "size": 13}
    return _build_marker_trace(matching_points, verdict, **marker)


def _build_marker_trace(points: _PointsByX, legend_name: str, **marker: Any) -> Trace:
    """Build a trace with a marker at the pass rate of each point that has one."""
    pass_rates = [point.rate.get("pass_rate") for point in points.values()]
    hover_texts = [_format_hover_text(point) for point in points.values()]
    trace = build_scatter_trace(points.keys(), pass_rates, hover_texts, **marker)
    return trace | {"name": legend_name, "showlegend": True}


def _build_no_result_trace(points: _PointsByX) -> Trace:
    """Build a bar for each run without a result: hatched and full height, unlike any rate."""
    x_values = [x for x, point in points.items() if point.kind == "gap"]
    hatching = {"shape": "/", "fgcolor": to_rgba(ERROR_COLOR, 0.45), "solidity": 0.15}
    return {
        "type": "bar",
        "name": "no result",
        "showlegend": True,
        "x": x_values,
        "y": [1] * len(x_values),
        "yaxis": "y2",
        "width": 0.6,
        "marker": {"color": to_rgba(ERROR_COLOR, 0.1), "pattern": hatching, "line": {"width": 0}},
        "hovertext": [_format_hover_text(points[x]) for x in x_values],
    }


def _add_change_lines(figure: Figure, points: _PointsByX) -> None:
    """Add a vertical line before each recent run whose prompt, model, scorers or cases changed."""
    changes = [(x, point) for x, point in points.items() if point.changed_components]
    for index, (x_value, point) in enumerate(changes[-_MAX_CHANGE_LINES:]):
        label = _format_changes(point) if len(changes) <= _MAX_LABELLED_CHANGES else ""
        label_y = 1.08 + 0.08 * (index % 2)  # alternate, so that adjacent labels do not overlap
        is_in_right_half = x_value > len(points) / 2
        add_vertical_line(figure, x_value - 0.5, label, label_y, is_label_left=is_in_right_half)


def _build_axes(points: _PointsByX) -> dict[str, Any]:
    """Build the date axis, the pass rate axis, and the hidden axis of the full-height bars."""
    tick_values = list(range(0, len(points), ceil(len(points) / _MAX_DATE_TICKS)))
    rates = [point.rate for point in points.values() if point.rate]
    y_max = max((rate["high"] for rate in rates), default=1)
    y_max = max(y_max, _MIN_Y_SPAN)
    y_min = min((rate["low"] for rate in rates), default=0)
    y_min = min(y_min, y_max - _MIN_Y_SPAN)
    return {
        "xaxis": {
            "tickvals": tick_values,
            "ticktext": [f"{points[x].run['started']:%d %b<br>%H:%M}" for x in tick_values],
            "range": [-0.6, len(points) - 0.4],
            "showgrid": False,
        },
        "yaxis": {"tickformat": ".0%", "range": [y_min - 0.01, y_max + 0.01]},
        "yaxis2": {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
    }


def _format_hover_text(point: TrendPoint) -> str:
    """Format a run's pass rate, configuration, start time, id and changed components."""
    run = point.run
    if point.rate:
        lines = [f"{point.rate['pass_rate']:.1%}, {format_confidence_interval(point.rate)}"]
        if run["errors"]:
            lines.append(f"leaving out {format_count(run['errors'], 'case')} that errored")
    else:
        lines = [f"No result: {run['gap']}"]
    details = [run[key] for key in ("variant", "model", "verdict") if pd.notna(run[key])]
    lines.append(" · ".join(details))
    lines.append(f"{run['started']:%Y-%m-%d %H:%M} UTC, run {run['run_id'][:8]}")
    if point.changed_components:
        lines.append(_format_changes(point))
    return "<br>".join(escape_label(line) for line in lines if line)


def _format_changes(point: TrendPoint) -> str:
    """Format the components that changed since the previous run, as in "new prompt + model"."""
    return f"new {' + '.join(point.changed_components)}"
