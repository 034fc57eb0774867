"""The confusion matrix charts."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evalkit.display.chart_traces import Trace
from evalkit.display.palette import FAIL_COLOR, NEUTRAL_COLOR, PASS_COLOR, to_rgba
from evalkit.display.theme import (
    RIGHT_AXIS_TRACE,
    Figure,
    build_category_axis,
    build_empty_figure,
    build_figure,
    build_row_layout,
    escape_label,
)

_MAX_ANNOTATED_LABELS = 14  # with more labels, cells are too small to show their counts
# A color scale runs from incorrect (orange) through empty (gray) to correct (blue).
_COLOR_STOPS = [0, 0.499, 0.5, 0.501, 1]
# Counts need an opaque background to be legible on a dark page.
_ANNOTATED_COLORS = ["#eb9556", "#fdf0e6", to_rgba(NEUTRAL_COLOR, 0.09), "#e8f2fa", "#73b1de"]
_COMPACT_COLORS = [
    to_rgba(FAIL_COLOR, 1),
    to_rgba(FAIL_COLOR, 0.2),
    to_rgba(NEUTRAL_COLOR, 0.07),
    to_rgba(PASS_COLOR, 0.2),
    to_rgba(PASS_COLOR, 1),
]


def confusion(counts: pd.DataFrame, title: str = "Confusion matrix") -> Figure:
    """Plot a confusion matrix, with recall beside each row and precision above each column.

    Args:
        counts: One row per expected label and one column per predicted label, as returned by
            `pd.crosstab(expected, predicted)`. The names of its axes are the axis titles.
        title: Title of the chart.

    Returns:
        A plotly Figure.
    """
    if counts.empty:
        return build_empty_figure(title, "There are no results.")
    row_title = escape_label(counts.index.name or "expected")
    column_title = escape_label(counts.columns.name or "predicted")
    # The row labels come first, so that correct predictions are on the diagonal.
    labels = list(dict.fromkeys([*counts.index, *counts.columns]))
    matrix = counts.reindex(columns=labels, fill_value=0).to_numpy()
    row_count = len(matrix)
    is_compact = len(labels) > _MAX_ANNOTATED_LABELS

    heatmap = _build_heatmap_trace(matrix, is_compact)
    heatmap["hovertext"] = [
        [
            f"{row_title}: {escape_label(row_label)}<br>"
            f"{column_title}: {escape_label(column_label)}<br>{count:,}"
            if count
            else ""
            for column_label, count in zip(labels, row, strict=True)
        ]
        for row_label, row in zip(labels, matrix, strict=False)
    ]

    correct_counts = np.pad(matrix.diagonal(), (0, len(labels) - row_count))
    recalls = _format_ratios(correct_counts[:row_count], matrix.sum(axis=1))
    precisions = _format_ratios(correct_counts, matrix.sum(axis=0))
    axes = build_row_layout(labels[:row_count], recalls)
    axes["xaxis"] = build_category_axis(labels)
    axes["xaxis2"] = build_category_axis(precisions) | {"overlaying": "x", "side": "top"}
    titles = {"yaxis": row_title, "xaxis": column_title, "yaxis2": "recall", "xaxis2": "precision"}
    for axis_name, axis_title in titles.items():
        axes[axis_name] |= {"title": axis_title, "tickfont": {"size": 9 if is_compact else 13}}
        if is_compact and axis_name.startswith("x"):
            axes[axis_name]["tickangle"] = -90
    height_px = 300 + 13 * row_count if is_compact else 160 + 44 * row_count
    traces = [heatmap, RIGHT_AXIS_TRACE | {"xaxis": "x2"}]
    return build_figure(title, traces, height_px, margin={"t": 88}, **axes)


def judge_confusion(counts: pd.DataFrame) -> Figure:
    """Plot the confusion matrix of a judge's verdicts against the labels.

    Precision and recall are not shown. The counts are unweighted and the sample favors the rarer
    verdict, so those ratios would be biased.

    Args:
        counts: One row per label and one column per verdict, as in `agreement.confusion`.

    Returns:
        A plotly Figure.
    """
    # The rows are titled "label" and not "human", because a model may have assigned the labels.
    figure = confusion(counts.rename_axis(index="label"), "Judge against labels")
    figure.update_layout(xaxis2_visible=False, yaxis2_visible=False, margin_t=44)
    return figure


def _build_heatmap_trace(matrix: NDArray[Any], is_compact: bool) -> Trace:
    """Build the cells, whose color intensity increases with their fraction of the row's total.

    Each cell shows its count, unless `is_compact`.
    """
    row_fractions = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    signs = np.where(np.eye(*matrix.shape), 1, -1)  # positive on the diagonal
    colors = _COMPACT_COLORS if is_compact else _ANNOTATED_COLORS
    trace = {
        "type": "heatmap",
        "z": (signs * np.sqrt(row_fractions)).round(2).tolist(),
        "zmin": -1,
        "zmax": 1,
        "colorscale": list(zip(_COLOR_STOPS, colors, strict=True)),
        "showscale": False,
        "xgap": 2,
        "ygap": 2,
    }
    if not is_compact:
        trace["text"] = [[f"{count:,}" if count else "" for count in row] for row in matrix]
        trace |= {"texttemplate": "%{text}", "textfont": {"size": 14, "color": "#111"}}
    return trace


def _format_ratios(counts: NDArray[Any], totals: NDArray[Any]) -> list[str]:
    """Format each count as a percentage of its total, or as a dash if the total is 0."""
    return [
        f"{count / total:.0%}" if total else "–"
        for count, total in zip(counts, totals, strict=True)
    ]
