"""Chart functions. Each takes a DataFrame, such as `run.summary()`, and returns a plotly Figure."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from evalkit._utils.text import format_count
from evalkit._utils.units import format_duration, format_points, format_usd
from evalkit.display.chart_traces import (
    STATUS_SYMBOLS,
    Trace,
    add_vertical_line,
    build_bar_trace,
    build_histogram_trace,
    build_scatter_trace,
    build_segment_trace,
)
from evalkit.display.confusion_chart import confusion, judge_confusion
from evalkit.display.palette import (
    FAIL_COLOR,
    NEUTRAL_COLOR,
    PASS_COLOR,
    SERIES_COLORS,
    STATUS_COLORS,
    to_rgba,
)
from evalkit.display.theme import (
    PERCENT_AXIS,
    RIGHT_AXIS_TRACE,
    TRANSPARENT_COLOR,
    Figure,
    build_category_axis,
    build_empty_figure,
    build_figure,
    build_row_layout,
    escape_label,
    extract_records,
    format_confidence_interval,
    require_columns,
)
from evalkit.display.trend_chart import trend
from evalkit.errors import ConfigError, format_suggestion
from evalkit.stats.rates import compute_percentile

__all__ = [
    "agreement",
    "changes",
    "confusion",
    "cost",
    "flakiness",
    "judge_confusion",
    "latency",
    "pass_rates",
    "quality_vs_cost",
    "scores",
    "trend",
]

_VARIANT_SYMBOLS = ["circle", "diamond", "square", "triangle-up", "cross"]
_MAX_DISCRETE_SCORE_VALUES = 12  # a score with more distinct values is plotted as a histogram
# The name and the axis title of each column that can measure cost, in order of preference.
_COST_MEASURES = {
    "cost_per_trial_usd": ("cost", "US dollars per trial"),
    "tokens_per_trial": ("tokens", "tokens per trial"),
    "p50_latency_s": ("latency", "median seconds per trial"),
}


def plot_by_kind(kind: str, **builders: Callable[[], Figure]) -> Figure:
    """Build the chart named `kind`. This implements the `plot(kind)` methods of results.

    Args:
        kind: Name of the chart to build.
        **builders: A function that builds each available chart, by name.

    Returns:
        The figure that the selected function built.

    Raises:
        ConfigError: `kind` is not a key of `builders`.
    """
    if kind not in builders:
        raise ConfigError(f"There is no chart {kind!r}. {format_suggestion(str(kind), builders)}")
    return builders[kind]()


def pass_rates(summary: pd.DataFrame) -> Figure:
    """Plot each group's pass rate with its 95% interval, lowest first.

    Args:
        summary: One row per group, as returned by `run.summary(by=...)`. It needs the columns
            `n`, `pass_rate`, `low` and `high`. The columns before `n` name the group.

    Returns:
        A plotly Figure.

    Raises:
        ConfigError: `summary` lacks a required column.

    Examples:
        >>> cases = [{"input": "a", "expected": "A", "category": "letters"}]
        >>> run = ek.Suite(cases, lambda input: input.upper(), ek.exact()).run(progress=False)
        >>> ek.charts.pass_rates(run.summary(by="category")).layout.title.text
        'Pass rate by category'
    """
    return _plot_rates(summary, "pass_rate", "Pass rate")


def agreement(summary: pd.DataFrame) -> Figure:
    """Plot a judge's agreement with the labels in each group, with its 95% interval, lowest first.

    Args:
        summary: One row per group, as returned by `agreement.summary(by=...)`. It needs the
            columns `n`, `agreement`, `low` and `high`. The columns before `n` name the group.

    Returns:
        A plotly Figure.

    Raises:
        ConfigError: `summary` lacks a required column.
    """
    return _plot_rates(summary, "agreement", "Agreement")


def _plot_rates(summary: pd.DataFrame, rate_column: str, title: str) -> Figure:
    """Plot `rate_column` and its confidence interval, in one row per group that has a rate."""
    rows = extract_records(summary, f"{rate_column} n low high", non_null_column=rate_column)
    rows.sort(key=lambda row: row[rate_column])
    columns = list(summary.columns)
    group_columns = columns[: columns.index("n")]
    if group_columns:
        title += f" by {escape_label(' and '.join(group_columns))}"
    if not rows:
        return build_empty_figure(title, "There are no results.")
    group_names, hover_texts, rate_labels = [], [], []
    for row in rows:
        group_name = " · ".join(str(row[column]) for column in group_columns) or "all"
        group_names.append(group_name)
        hover_texts.append(
            f"{escape_label(group_name)}<br>{row[rate_column]:.1%} of {row['n']:,}<br>"
            f"{format_confidence_interval(row)}"
        )
        error_note = f", {row['errors']:,} errored" if row.get("errors") else ""
        rate_labels.append(f"{row[rate_column]:.0%} of {row['n']:,}{error_note}")
    intervals = [(row["low"], row["high"], index) for index, row in enumerate(rows)]
    rates = [row[rate_column] for row in rows]
    traces = [
        build_segment_trace(intervals, to_rgba(PASS_COLOR, 0.3), width_px=6),
        build_scatter_trace(rates, range(len(rows)), hover_texts, color=PASS_COLOR),
        RIGHT_AXIS_TRACE,
    ]
    layout = build_row_layout(group_names, rate_labels)
    layout["xaxis"] = PERCENT_AXIS | {"title": "bands are 95% intervals"}
    return build_figure(title, traces, _compute_height_px(len(rows)) + 24, **layout)


def changes(
    categories: pd.DataFrame, before: str = "baseline", errors: Mapping[str, int] | None = None
) -> Figure:
    """Plot each category's pass rate before and after, largest drop first.

    A ring marks the rate before, and a filled marker the rate after. The band is the 95% interval
    of the paired difference, so the change is significant if the band excludes the ring.

    Args:
        categories: One row per variant and category, as in `comparison.categories`. It needs the
            columns `variant`, `category`, `n`, `before`, `after`, `difference`, `low` and `high`.
        before: Name of the variant that the others are compared with, for the title and legend.
        errors: Number of errored trials by variant name, shown in the legend. Default: none.

    Returns:
        A plotly Figure.

    Raises:
        ConfigError: `categories` lacks a required column.
    """
    errors = errors or {}
    title = f"Pass rate by category, against {escape_label(before, 30)}"
    rows = extract_records(categories, "variant category n before after difference low high")
    if not rows:
        return build_empty_figure(title, "The two sides share no cases.")
    rows.sort(key=lambda row: (row["difference"], row["after"]))
    category_names = list(dict.fromkeys(row["category"] for row in rows))
    y_by_category = {name: index for index, name in enumerate(category_names)}
    variants = list(dict.fromkeys(categories["variant"]))
    before_label = _format_variant_label(before, errors.get(before))
    traces = []
    for index, variant in enumerate(variants):
        y_offset = 0.7 * ((index + 0.5) / len(variants) - 0.5)  # variants share a category's row
        variant_rows = [
            row | {"y": y_by_category[row["category"]] + y_offset}
            for row in rows
            if row["variant"] == variant
        ]
        label = _format_variant_label(variant, errors.get(variant))
        marker = _get_variant_marker(index)
        if len(variants) > 1:
            traces += _build_change_traces(variant_rows, label, marker)
        else:  # color is not needed to identify the variant, so it highlights significant drops
            drop_rows = [row for row in variant_rows if row["high"] < 0]
            other_rows = [row for row in variant_rows if not row["high"] < 0]  # or NaN
            traces += _build_change_traces(other_rows, label, marker)
            traces += _build_change_traces(drop_rows, "clear drop", {"color": FAIL_COLOR})
        rings = build_scatter_trace(
            [row["before"] for row in variant_rows],
            [row["y"] for row in variant_rows],
            hover_texts=None,
            color=TRANSPARENT_COLOR,
            size=14,
            line={"color": NEUTRAL_COLOR, "width": 1.5},
        )
        traces.append(rings | {"name": before_label, "legendrank": 0, "showlegend": index == 0})
    rate_labels = []
    if len(variants) == 1:
        rate_labels = [f"{row['before']:.0%} → {row['after']:.0%}" for row in rows]
    layout = build_row_layout(category_names, rate_labels)
    layout |= {"xaxis": PERCENT_AXIS, "showlegend": True}
    height_px = _compute_height_px(len(category_names), 1 + 0.4 * (len(variants) - 1)) + 30
    return build_figure(title, [*traces, RIGHT_AXIS_TRACE], height_px, **layout)


def _build_change_traces(
    rows: list[dict[str, Any]], legend_name: str, marker: dict[str, str]
) -> list[Trace]:
    """Build each row's confidence band, its line from `before` to `after`, and its end marker."""
    hover_texts = [
        f"{escape_label(row['category'])}, {format_count(row['n'], 'case')}<br>"
        f"{row['before']:.1%} → {row['after']:.1%}<br>{format_points(row['difference'])} points"
        + (
            f", 95% interval {format_points(row['low'])} to {format_points(row['high'])}"
            if row["low"] <= row["high"]  # false if the interval is NaN
            else ""
        )
        for row in rows
    ]
    bands = [
        (max(row["before"] + row["low"], 0), min(row["before"] + row["high"], 1), row["y"])
        for row in rows
    ]
    lines = [(row["before"], row["after"], row["y"]) for row in rows]
    end_markers = build_scatter_trace(
        [row["after"] for row in rows], [row["y"] for row in rows], hover_texts, **marker
    )
    return [
        build_segment_trace(bands, to_rgba(marker["color"], 0.22), width_px=8),
        build_segment_trace(lines, marker["color"], width_px=2),
        end_markers | {"name": legend_name, "showlegend": True},
    ]


def scores(scores: pd.DataFrame) -> Figure:
    """Plot the distribution of each scorer's and each criterion's values, one subplot for each.

    Args:
        scores: One row per trial and score, as in `run.scores`. It needs the columns `scorer` and
            `value`. Rows without a value are omitted.

    Returns:
        A plotly Figure.

    Raises:
        ConfigError: `scores` lacks a required column.
    """
    require_columns(scores, "scorer value")
    groups = scores.dropna(subset="value").groupby("scorer", sort=False)["value"]
    if not groups.ngroups:
        return build_empty_figure("Scores", "No trial has a score.")
    traces = []
    layout: dict[str, Any] = {}
    # A subplot takes half of its step, and its labels the rest. The last labels are in the margin.
    y_step = 1 / (groups.ngroups - 0.5)
    for axis_number, (scorer_name, values) in enumerate(groups, start=1):
        x_axis = {
            "title": f"{escape_label(scorer_name, 40)}, mean {values.mean():.2f}",
            "anchor": f"y{axis_number}",
            "showgrid": False,
        }
        counts = values.value_counts().sort_index()
        if len(counts) <= _MAX_DISCRETE_SCORE_VALUES:
            labels = [f"{value:.3g}" for value in counts.index]
            x_axis |= build_category_axis(labels)
            bars = build_bar_trace(range(len(counts)), counts.tolist(), labels) | {
                "width": 0.08 * len(counts),
                "text": [f"{count:,}" for count in counts],
                "textposition": "outside",
                "cliponaxis": False,
            }
        else:
            bars = build_histogram_trace(values, "{:.3g}".format)
        traces.append(bars | {"xaxis": f"x{axis_number}", "yaxis": f"y{axis_number}"})
        y_start = (groups.ngroups - axis_number) * y_step
        layout[f"xaxis{axis_number}"] = x_axis
        layout[f"yaxis{axis_number}"] = {
            "domain": [y_start, min(y_start + 0.5 * y_step, 1)],
            "anchor": f"x{axis_number}",
            "nticks": 3,
        }
    return build_figure("Trials by score", traces, 40 + 170 * groups.ngroups, **layout)


def cost(trials: pd.DataFrame) -> Figure:
    """Plot a histogram of the task's cost per trial, with its median and 95th percentile.

    Args:
        trials: One row per trial, as in `run.trials`. It needs the column `cost_usd`. The axis
            title counts the trials whose cost is unknown.

    Returns:
        A plotly Figure.

    Raises:
        ConfigError: `trials` lacks the required column.
    """
    return _plot_histogram(trials, "cost_usd", "Cost per trial", "US dollars", format_usd)


def latency(trials: pd.DataFrame) -> Figure:
    """Plot a histogram of the latency per trial, with its median and 95th percentile.

    Args:
        trials: One row per trial, as in `run.trials`. It needs the column `latency_s`. The axis
            title counts the trials whose latency is unknown.

    Returns:
        A plotly Figure.

    Raises:
        ConfigError: `trials` lacks the required column.
    """
    return _plot_histogram(trials, "latency_s", "Latency per trial", "seconds", format_duration)


def _plot_histogram(
    trials: pd.DataFrame,
    column: str,
    title: str,
    axis_title: str,
    format_value: Callable[[float], str],
) -> Figure:
    """Plot a histogram of `column`, with vertical lines at its median and 95th percentile."""
    require_columns(trials, column)
    values = trials[column].dropna().sort_values()
    if values.empty:
        return build_empty_figure(title, f"No trial has a known {column}.")
    if unknown_count := len(trials) - len(values):
        axis_title += f"; unknown for {format_count(unknown_count, 'trial')}"
    figure = build_figure(
        title,
        [build_histogram_trace(values, format_value)],
        margin={"t": 80},
        xaxis={"title": axis_title, "showgrid": False, "exponentformat": "none"},
        yaxis={"title": "trials"},
    )
    midpoint = (values.min() + values.max()) / 2
    for name, quantile, label_y in (("median", 0.5, 1.18), ("p95", 0.95, 1.09)):
        value = compute_percentile(values.tolist(), quantile) or 0.0
        label = escape_label(f"{name} {format_value(value)}")
        add_vertical_line(figure, value, label, label_y, is_label_left=value > midpoint)
    return figure


def quality_vs_cost(variants: pd.DataFrame) -> Figure:
    """Plot each variant's pass rate, with its 95% interval, against its cost per trial.

    Args:
        variants: One row per variant, as in `comparison.variants`. It needs the columns `variant`,
            `pass_rate`, `low` and `high`. The x axis is the first of `cost_per_trial_usd`,
            `tokens_per_trial` and `p50_latency_s` that has a value for every variant.

    Returns:
        A plotly Figure.

    Raises:
        ConfigError: `variants` lacks a required column.
    """
    rows = extract_records(variants, "variant pass_rate low high")
    cost_columns = [
        column for column in _COST_MEASURES if column in variants and variants[column].notna().all()
    ]
    if not (cost_columns and rows):
        return build_empty_figure("Quality against cost", "The variants share no measure of cost.")
    cost_column = cost_columns[0]
    traces = []
    for index, row in enumerate(rows):
        if index == 0:  # the variant that the others are compared with
            marker = {"color": NEUTRAL_COLOR, "symbol": "circle-open"}
        else:
            marker = _get_variant_marker(index - 1)
        label = _format_variant_label(row["variant"], row.get("errors"))
        hover_text = f"{label}<br>{row['pass_rate']:.1%}, {format_confidence_interval(row)}"
        trace = build_scatter_trace(
            [row[cost_column]], [row["pass_rate"]], [hover_text], size=12, **marker
        )
        trace["error_y"] = {
            "array": [row["high"] - row["pass_rate"]],
            "arrayminus": [row["pass_rate"] - row["low"]],
            "width": 0,
            "color": to_rgba(marker["color"], 0.5),
        }
        traces.append(trace | {"name": label, "showlegend": True})
    measure_name, axis_title = _COST_MEASURES[cost_column]
    title = f"Quality against {measure_name}"
    if "n" in variants and variants["n"].nunique() == 1:
        title += f", on {format_count(rows[0]['n'], 'shared case')}"
    x_max = 1.15 * variants[cost_column].max() or 1
    x_axis = {"title": axis_title, "range": [0, x_max], "exponentformat": "none"}
    y_axis = {"tickformat": ".0%", "title": "pass rate, with 95% interval"}
    return build_figure(title, traces, 380, xaxis=x_axis, yaxis=y_axis, showlegend=True)


def flakiness(trials: pd.DataFrame, max_cases: int = 40) -> Figure:
    """Plot the status of each repetition of the cases that both passed and failed.

    Args:
        trials: One row per trial, as in `run.trials` of a run with repetitions. It needs the
            columns `case_id`, `repetition` and `status`.
        max_cases: Maximum number of cases to plot. Those whose pass rate is nearest to 50% come
            first.

    Returns:
        A plotly Figure.

    Raises:
        ConfigError: `trials` lacks a required column.
    """
    require_columns(trials, "case_id repetition status")
    if not (trials["repetition"] > 1).any():
        return build_empty_figure("Flaky cases", "Run with repetitions=3 or more to see them.")
    indicators = pd.DataFrame({status: trials["status"] == status for status in STATUS_COLORS})
    status_counts = indicators.groupby(trials["case_id"].to_numpy(), sort=False).sum()
    error_note = ""
    if error_count := status_counts["error"].sum():
        error_note = f" ({format_count(error_count, 'errored trial')} not counted)"
    flaky = status_counts[(status_counts["pass"] > 0) & (status_counts["fail"] > 0)]
    if flaky.empty:
        message = f"None: no case both passed and failed{error_note}."
        return build_empty_figure("Flaky cases", message)
    scored = flaky["pass"] + flaky["fail"]
    flaky = flaky.assign(scored=scored, imbalance=abs(flaky["pass"] - flaky["fail"]) / scored)
    plotted = flaky.sort_values(["imbalance", "pass"]).head(max_cases)

    y_by_case_id = {case_id: index for index, case_id in enumerate(plotted.index)}
    traces = []
    for status, symbol in STATUS_SYMBOLS.items():
        status_trials = trials[trials["case_id"].isin(y_by_case_id) & (trials["status"] == status)]
        trace = build_scatter_trace(
            status_trials["repetition"],
            status_trials["case_id"].map(y_by_case_id),
            [f"{escape_label(case_id)}: {status}" for case_id in status_trials["case_id"]],
            color=STATUS_COLORS[status],
            symbol=symbol,
        )
        traces.append(trace | {"name": status, "showlegend": True})

    title = f"{len(flaky):,} of {format_count(len(status_counts), 'case')} flaky{error_note}"
    if len(flaky) > max_cases:
        title += f"; the worst {max_cases}"
    x_axis = build_category_axis(range(trials["repetition"].max() + 1))
    x_axis["title"] = "repetition"
    x_axis["range"][0] = 0.5  # repetitions start at 1
    count_labels = map("{} of {}".format, plotted["pass"], plotted["scored"])
    layout = build_row_layout(plotted.index, count_labels) | {"xaxis": x_axis, "showlegend": True}
    height_px = _compute_height_px(len(plotted)) + 56
    return build_figure(title, [*traces, RIGHT_AXIS_TRACE], height_px, **layout)


def _get_variant_marker(index: int) -> dict[str, str]:
    """Return the color and symbol that a variant has in every chart of a comparison.

    `index` is 0 for the first variant after the one that the others are compared with.
    """
    return {
        "color": SERIES_COLORS[index % len(SERIES_COLORS)],
        "symbol": _VARIANT_SYMBOLS[index % len(_VARIANT_SYMBOLS)],
    }


def _format_variant_label(variant: str, error_count: int | None) -> str:
    """Format a variant's legend entry, with its number of errored trials if it has any."""
    label = escape_label(variant, 40)
    return f"{label} ({format_count(error_count, 'error')} left out)" if error_count else label


def _compute_height_px(row_count: int, row_scale: float = 1) -> int:
    """Compute the height of a chart of `row_count` rows, each `row_scale` times the usual size."""
    row_height_px = 28 if row_count <= 20 else 20
    return 76 + round(row_count * row_scale * row_height_px)
