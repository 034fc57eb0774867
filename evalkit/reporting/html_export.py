"""Conversion of an executed notebook to a self-contained HTML page."""

import copy
import functools
import json
import re
from pathlib import Path
from typing import Any

from markupsafe import Markup
from nbconvert import HTMLExporter
from nbformat import NotebookNode
from plotly.offline import get_plotlyjs

from evalkit.display.markup import BASE_STYLE_TAG, get_jinja_environment
from evalkit.display.palette import NEUTRAL_COLOR
from evalkit.display.theme import PLOTLY_CONFIG, PLOTLY_MIME_TYPE, TRANSPARENT_COLOR

_DEFAULT_CHART_HEIGHT_PX = 450  # plotly's default


def render_report_page(notebook: NotebookNode, title: str, image_directory: Path) -> str:
    """Render a notebook's Markdown cells and outputs as a page that needs no network access.

    Code, standard error, widgets and the cells tagged `remove-cell` are omitted.

    Args:
        notebook: The executed notebook. It is not modified.
        title: Title of the page.
        image_directory: Directory that image links in Markdown cells are relative to.
    """
    body = _render_body(notebook, image_directory)
    template = get_jinja_environment().get_template("page.html")
    page = template.render(
        title=title,
        base_style_tag=Markup(BASE_STYLE_TAG),
        body=Markup(body),
        neutral_color=NEUTRAL_COLOR,
        transparent_color=TRANSPARENT_COLOR,
    )
    has_charts = '<div class="chart"' in body
    plotly_script = f"<script>{get_plotlyjs()}</script>" if has_charts else ""
    head, _, tail = page.rpartition("<!--plotly-->")  # the body may contain the same comment
    return f"{head}{plotly_script}{tail}"


def _render_body(notebook: NotebookNode, image_directory: Path) -> str:
    """Convert the notebook's cells to HTML with nbconvert.

    nbconvert is slow to parse and rewrite HTML outputs, so it receives placeholders for them.
    """
    notebook = copy.deepcopy(notebook)
    notebook.metadata.pop("widgets", None)
    notebook.cells = [
        cell for cell in notebook.cells if "remove-cell" not in cell.metadata.get("tags", ())
    ]
    fragments: list[str] = []
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        for output in cell.outputs:
            if html := _render_mime_bundle(output.get("data", {})):
                output.data = {"text/html": f"<!--fragment {len(fragments)}-->"}
                fragments.append(html)
    resources = {"metadata": {"path": str(image_directory)}}
    body, _ = _get_exporter().from_notebook_node(notebook, resources)
    return re.sub(r"<!--fragment (\d+)-->", lambda match: fragments[int(match[1])], body)


@functools.cache
def _get_exporter() -> HTMLExporter:
    return HTMLExporter(  # type: ignore[no-untyped-call]
        template_name="basic", exclude_input=True, exclude_output_prompt=True, embed_images=True
    )


def _render_mime_bundle(bundle: dict[str, Any]) -> str:
    """Return the HTML of an output that is a plotly figure or HTML, and "" for any other.

    A figure becomes an empty container followed by its JSON, which templates/page.js plots.
    """
    if PLOTLY_MIME_TYPE not in bundle:
        # The page includes the base styles once.
        return str(bundle.get("text/html", "")).removeprefix(BASE_STYLE_TAG)
    figure = bundle[PLOTLY_MIME_TYPE]
    figure = figure | {"config": figure.get("config", {}) | PLOTLY_CONFIG}
    # "<" is escaped so that no text in the figure can close the <script> element.
    figure_json = json.dumps(figure, separators=(",", ":")).replace("<", "\\u003c")
    height_px = int(figure.get("layout", {}).get("height", _DEFAULT_CHART_HEIGHT_PX))
    container = f'<div class="chart" style="height: {height_px}px"></div>'
    return f'{container}<script type="application/json">{figure_json}</script>'
