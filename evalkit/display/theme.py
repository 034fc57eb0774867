"""The plotly theme, Figure subclass and layout helpers that all charts share.

The background is transparent, so that a chart suits both light and dark pages.
"""

import html
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import plotly.graph_objects as go

from evalkit._utils.text import truncate_line
from evalkit.display.palette import NEUTRAL_COLOR, SERIES_COLORS, to_rgba
from evalkit.errors import ConfigError

if TYPE_CHECKING:
    import pandas as pd

# By default, plotly's toolbar has a button that uploads the chart and its data to Plotly Cloud.
# `responsive` is not set: JupyterLab resizes charts itself, and a responsive chart collapses when
# the window's height changes.
PLOTLY_CONFIG = {
    "showSendToCloud": False,
    "displaylogo": False,
    "modeBarButtonsToRemove": ["select2d", "lasso2d", "zoomIn2d", "zoomOut2d", "autoScale2d"],
}
PLOTLY_MIME_TYPE = "application/vnd.plotly.v1+json"
TRANSPARENT_COLOR = "rgba(0,0,0,0)"
PERCENT_AXIS = {"tickformat": ".0%", "range": [-0.02, 1.02]}
# plotly draws an axis only if a trace uses it, so this empty trace enables the right axis.
RIGHT_AXIS_TRACE = {"type": "scatter", "yaxis": "y2", "showlegend": False}
_DEFAULT_AXIS = {
    "automargin": True,
    "gridcolor": to_rgba(NEUTRAL_COLOR, 0.18),
    "zeroline": False,
    "ticks": "",
    "ticklabelstandoff": 6,
    "title": {"standoff": 10, "font": {"size": 12}},
}
_DEFAULT_LAYOUT = {
    "font": {
        "family": "system-ui, Segoe UI, Roboto, sans-serif",
        "size": 13,
        "color": NEUTRAL_COLOR,
    },
    "title": {
        "x": 0,
        "xref": "container",
        "y": 1,
        "yanchor": "top",
        "pad": {"t": 12, "l": 2},
        "font": {"size": 15, "weight": 600},
    },
    "paper_bgcolor": TRANSPARENT_COLOR,
    "plot_bgcolor": TRANSPARENT_COLOR,
    "colorway": SERIES_COLORS,
    "margin": {"l": 8, "r": 12, "t": 44, "b": 8},
    "legend": {"orientation": "h", "x": 0, "y": 0, "yref": "container", "yanchor": "bottom"},
    "hoverlabel": {
        "bgcolor": "#23272e",
        "bordercolor": TRANSPARENT_COLOR,
        "font": {"color": "#fff"},
    },
    "modebar": {
        "bgcolor": TRANSPARENT_COLOR,
        "color": to_rgba(NEUTRAL_COLOR, 0.6),
        "activecolor": NEUTRAL_COLOR,
    },
    "dragmode": False,  # so that a touch drag scrolls the page
    "xaxis": _DEFAULT_AXIS,
    "yaxis": _DEFAULT_AXIS,
}


class Figure(go.Figure):  # type: ignore[misc]
    """A plotly Figure that applies evalkit's toolbar settings when it is shown or exported."""

    def show(self, *args: Any, **kwargs: Any) -> Any:
        """Display the figure.

        Args:
            *args: Passed to `plotly.io.show`.
            **kwargs: Passed to `plotly.io.show`. Keys of `config` override evalkit's defaults.
        """
        return super().show(*args, **_add_default_config(kwargs))

    def to_html(self, *args: Any, **kwargs: Any) -> Any:
        """Convert the figure to HTML.

        Args:
            *args: Passed to `plotly.io.to_html`.
            **kwargs: Passed to `plotly.io.to_html`. Keys of `config` override evalkit's defaults.

        Returns:
            The HTML, as a string.
        """
        return super().to_html(*args, **_add_default_config(kwargs))

    def write_html(self, *args: Any, **kwargs: Any) -> Any:
        """Write the figure to an HTML file.

        Args:
            *args: Passed to `plotly.io.write_html`. The first is the file's path.
            **kwargs: Passed to `plotly.io.write_html`. Keys of `config` override evalkit's
                defaults.
        """
        return super().write_html(*args, **_add_default_config(kwargs))

    def _ipython_display_(self) -> None:
        self.show()


def _add_default_config(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `kwargs` whose `config` has `PLOTLY_CONFIG` as its defaults."""
    return kwargs | {"config": PLOTLY_CONFIG | (kwargs.get("config") or {})}


def to_mime_bundle(output: str | Figure) -> dict[str, Any]:
    """Convert an HTML string or a figure to the MIME bundle of a notebook output.

    This avoids `Figure.show`, which takes about a second to import nbformat.
    """
    if isinstance(output, str):
        return {"text/html": output}
    return {PLOTLY_MIME_TYPE: json.loads(output.to_json()) | {"config": PLOTLY_CONFIG}}


def build_figure(
    title: str, traces: Iterable[dict[str, Any]], height_px: int = 340, **layout: Any
) -> Figure:
    """Build a themed figure. The legend is hidden unless `layout` sets `showlegend`.

    A trace has a hover label only if it has `hovertext`. Unlike `hovertemplate`, plotly does not
    expand placeholders in it, so it can contain user text.
    """
    data = [{"hoverinfo": "text" if "hovertext" in trace else "skip"} | trace for trace in traces]
    base_layout = {
        "template": {"layout": _DEFAULT_LAYOUT},
        "title": {"text": title},
        "height": height_px,
        "showlegend": False,
    }
    return Figure(data, base_layout | layout)


def build_empty_figure(title: str, message: str) -> Figure:
    """Build a placeholder figure that shows `message`, for a chart that has no data."""
    annotation = {"text": message, "showarrow": False, "x": 0, "xref": "paper", "yref": "paper"}
    hidden = {"visible": False}
    return build_figure(title, [], 100, annotations=[annotation], xaxis=hidden, yaxis=hidden)


def escape_label(value: object, max_chars: int = 120) -> str:
    """Truncate a value to one line, and escape what plotly would parse as HTML or as `$math$`."""
    return html.escape(truncate_line(str(value), max_chars), quote=False).replace("$", "&#36;")


def require_columns(frame: "pd.DataFrame", column_names: str) -> None:
    """Raise ConfigError unless `frame` has all of the space-separated `column_names`."""
    if missing := [name for name in column_names.split() if name not in frame]:
        raise ConfigError(f"This chart needs the columns {', '.join(missing)}.")


def extract_records(
    frame: "pd.DataFrame", column_names: str, non_null_column: str | None = None
) -> list[Any]:
    """Return the rows of `frame` as dicts, omitting those that are null in `non_null_column`.

    Raises:
        ConfigError: `frame` lacks one of the space-separated `column_names`.
    """
    require_columns(frame, column_names)
    if non_null_column and frame[non_null_column].hasnans:
        frame = frame.dropna(subset=non_null_column)
    return frame.to_dict("records")


def format_confidence_interval(row: dict[str, Any]) -> str:
    """Format a row's `low` and `high` as, for example, "95% interval 61.0% to 84.2%"."""
    return f"95% interval {row['low']:.1%} to {row['high']:.1%}"


def build_category_axis(labels: Iterable[object], max_chars: int = 26) -> dict[str, Any]:
    """Build an axis with one tick per label, at the positions 0, 1, 2 and so on.

    A label over `max_chars` is truncated in the middle, because labels often differ at the end.
    """
    half_length = max_chars // 2
    tick_texts = []
    for label in labels:
        text = truncate_line(str(label), 1000)
        if len(text) > max_chars:
            text = f"{text[:half_length]}…{text[1 - half_length :]}"
        tick_texts.append(escape_label(text))
    return {
        "tickvals": list(range(len(tick_texts))),
        "range": [-0.5, len(tick_texts) - 0.5],
        "ticktext": tick_texts,
        "showgrid": False,
        "fixedrange": True,
    }


def build_row_layout(left_labels: Iterable[object], right_labels: Iterable[str]) -> dict[str, Any]:
    """Build the left and right y axes of a chart that has one row per label, from the top down."""
    left_axis = build_category_axis(left_labels)
    left_axis["range"].reverse()
    right_axis = build_category_axis(right_labels, max_chars=40)
    right_axis |= {"range": left_axis["range"], "overlaying": "y", "side": "right"}
    return {"yaxis": left_axis, "yaxis2": right_axis}
