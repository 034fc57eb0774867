"""Builders of the plotly traces and shapes that charts are composed of."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from evalkit._utils.text import format_count
from evalkit.display.palette import NEUTRAL_COLOR, PASS_COLOR
from evalkit.display.theme import Figure, escape_label

Trace = dict[str, Any]

STATUS_SYMBOLS = {"pass": "circle", "fail": "x", "error": "diamond"}
_HISTOGRAM_BIN_COUNT = 31


def build_scatter_trace(
    x_values: Iterable[Any], y_values: Iterable[Any], hover_texts: list[str] | None, **marker: Any
) -> Trace:
    """Build a trace of markers that is not in the legend. `marker` takes plotly's properties."""
    trace = {
        "x": list(x_values),
        "y": list(y_values),
        "mode": "markers",
        "marker": {"size": 9} | marker,
        "cliponaxis": False,
        "showlegend": False,
    }
    if hover_texts:
        trace["hovertext"] = hover_texts
    return trace


def build_segment_trace(
    segments: Sequence[tuple[float, float, float]], color: str, width_px: int
) -> Trace:
    """Build a trace of horizontal line segments, each specified as `(x_start, x_end, y)`."""
    return {
        # None breaks the line between two segments.
        "x": [x for x_start, x_end, _ in segments for x in (x_start, x_end, None)],
        "y": [y for _, _, y in segments for _ in range(3)],
        "mode": "lines",
        "line": {"color": color, "width": width_px},
        "showlegend": False,
    }


def build_bar_trace(
    x_values: Iterable[float], trial_counts: Sequence[int], labels: list[str]
) -> Trace:
    """Build a trace with one bar per trial count. `labels` name the bars on hover."""
    return {
        "type": "bar",
        "x": list(x_values),
        "y": trial_counts,
        "hovertext": [
            f"{escape_label(label)}: {format_count(trial_count, 'trial')}"
            for label, trial_count in zip(labels, trial_counts, strict=True)
        ],
        "marker": {"color": PASS_COLOR, "line": {"width": 0}},
    }


def build_histogram_trace(values: "pd.Series[Any]", format_value: Callable[[float], str]) -> Trace:
    """Build a histogram of one value per trial.

    The values are binned here and not by plotly, so the figure's size is independent of their
    number.
    """
    minimum, maximum = values.min(), values.max()
    padding = 0.0
    if maximum - minimum <= 1e-9 * abs(maximum):  # equal values would leave the bins no width
        padding = abs(maximum) / 2 or 0.5
    counts, edges = np.histogram(
        values, _HISTOGRAM_BIN_COUNT, (minimum - padding, maximum + padding)
    )
    labels = [f"{format_value(start)} to {format_value(end)}" for start, end in pairwise(edges)]
    centers = ((edges[:-1] + edges[1:]) / 2).tolist()
    bar_width = 0.9 * (edges[1] - edges[0])
    return build_bar_trace(centers, counts.tolist(), labels) | {"width": bar_width}


def add_vertical_line(
    figure: Figure, x_value: float, label: str, label_y: float, is_label_left: bool
) -> None:
    """Add a dotted vertical line to `figure`, with a label at its top.

    Args:
        figure: Figure to modify.
        x_value: Position of the line on the x axis.
        label: Escaped text. If it is empty, the line ends at the top of the plot area.
        label_y: Top of the label and the line, as a fraction of the plot area's height.
        is_label_left: Whether the label is to the left of the line, instead of the right.
    """
    figure.add_shape(
        type="line",
        x0=x_value,
        x1=x_value,
        y0=0,
        y1=label_y if label else 1,
        yref="paper",
        line={"color": NEUTRAL_COLOR, "width": 1, "dash": "dot"},
    )
    if label:
        figure.add_annotation(
            text=label,
            x=x_value,
            y=label_y,
            yref="paper",
            showarrow=False,
            xanchor="right" if is_label_left else "left",
            yanchor="top",
            font={"size": 11},
        )
