"""Tests of rendering behaviour that require a running JupyterLab."""

import pytest
from reporting.sample_suites import run_regressed_check
from widgets.jupyterlab_driver import NotebookDriver, start_jupyterlab

pytestmark = pytest.mark.browser

DISPLAY_RUN_CELL = r"""
import evalkit as ek
from IPython.display import HTML
cases = [{"input": name, "expected": name, "category": name} for name in ("$x$", r"\(y\)")]
run = ek.Suite(cases, lambda input: input, ek.exact()).run(progress=False)
display(run, run.plot(), HTML("$z$"))
"""
CASE_TABLE_CELL = """
cases = [{"id": f"refund-request-{n:04}", "input": "a", "expected": "b"} for n in range(30)]
ek.Suite(cases, lambda input: "b", ek.exact()).accept(progress=False)
ek.Suite(cases, lambda input: "c", ek.exact()).check(progress=False)
ek.load_report().show("flipped")
"""


@pytest.fixture(scope="module")
def jupyterlab_server(tmp_path_factory):
    with start_jupyterlab(tmp_path_factory.mktemp("lab")) as jupyterlab_server:
        yield jupyterlab_server


@pytest.fixture(scope="module")
def notebook(browser, jupyterlab_server):
    with jupyterlab_server.open_notebook(browser) as notebook:
        notebook.run_cell(DISPLAY_RUN_CELL).locator(".ytick").first.wait_for()
        yield notebook
        assert notebook.page_errors == []


def test_dollar_signs_are_not_typeset_and_charts_have_no_upload_button(notebook):
    output = notebook.page.locator(".jp-OutputArea").first
    output.locator("mjx-container").wait_for()  # wait until MathJax has processed the outputs
    assert output.locator("mjx-container").count() == 1
    assert output.locator(".ek-name").all_inner_texts() == ["$x$", r"\(y\)"]
    assert output.locator(".ytick text").all_text_contents() == ["$x$", r"\(y\)"]
    button_titles = output.locator(".modebar-btn").evaluate_all(
        "all => all.map(b => b.dataset.title)"
    )
    assert button_titles and not [
        title for title in button_titles if "Cloud" in title or "Share" in title
    ]


def test_chart_height_is_unchanged_when_the_window_height_changes(notebook):
    chart = notebook.page.locator(".jp-RenderedPlotly")
    height = chart.bounding_box()["height"]
    notebook.page.set_viewport_size({"width": 1280, "height": 700})
    notebook.page.wait_for_timeout(1000)  # Plotly debounces resize events
    assert chart.bounding_box()["height"] == height > 100


def test_case_table_works_in_a_cell_and_does_not_wrap_ids(notebook):
    output = notebook.run_cell(CASE_TABLE_CELL, cell_index=1)
    cell_types = notebook.cell_types
    # If the keystrokes reached JupyterLab, its "b" shortcut would insert a cell.
    output.get_by_label("Search cases").press_sequentially("broken 0027")
    [id_element] = output.locator(".ek-id b").all()
    assert (
        id_element.inner_text() == "refund-request-0027"
        and id_element.bounding_box()["height"] < 25
    )
    id_element.click()
    assert output.locator(".ek-output").all_inner_texts() == ["b", "c"]
    assert notebook.cell_types == cell_types
    list_item = notebook.run_cell("ek.load_report().check", cell_index=1).locator("li").first
    for width in (620, 660, 700):
        list_item.evaluate(f"line => line.style.width = '{width}px'")
        heights = [
            id_element.bounding_box()["height"]
            for id_element in list_item.locator(".ek-whole").all()
        ]
        assert len(heights) == 8 and max(heights) < 25


def test_executed_report_is_readable_in_an_untrusted_notebook(browser, jupyterlab_server):
    run_regressed_check().report(jupyterlab_server.root_directory)
    page = browser.new_page()
    NotebookDriver(
        page,
        f"{jupyterlab_server.url}/doc/tree/labels.report.ipynb?token={jupyterlab_server.token}",
        jupyterlab_server.url,
    )
    page.locator(".ek-case summary").first.click()
    assert page.locator(".jp-OutputArea :is(.ek-views, .ek style)").count() == 0
    for selector in (".ek-tile", ".ek-case[open] .ek-output"):  # side by side
        first_box, second_box, *_ = (
            element.bounding_box() for element in page.locator(selector).all()
        )
        assert first_box["y"] == second_box["y"] and first_box["x"] < second_box["x"]
    insertion = page.locator(".ek-case[open] .ek-output ins")
    assert (
        insertion.evaluate("mark => getComputedStyle(mark).backgroundColor") != "rgba(0, 0, 0, 0)"
    )
    assert "trust this notebook" in page.inner_text(".ek-foot")
    page.close()
