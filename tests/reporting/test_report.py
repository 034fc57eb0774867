"""End-to-end report tests. Each papermill run takes seconds, so most tests share one report."""

import gzip
import html
import json
import shutil
import sys
from pathlib import Path

import nbformat
import plotly.graph_objects as go
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from reporting.sample_suites import (
    CANARY_SECRET,
    INJECTION_STRINGS,
    build_classifier_suite,
    build_regressed_variant,
    run_regressed_check,
    write_report_page,
)

import evalkit as ek
from evalkit.display.theme import to_mime_bundle

UNPRINTABLE_TEXT = "lone \ud83d, NUL \0 and ESC \x1b \u202e"


def write_template(*sources, parameters_source="data = None\ntitle = ''"):
    cells = [new_code_cell(parameters_source, metadata={"tags": ["parameters"]})]
    cells += [new_markdown_cell("# Our *own*"), *map(new_code_cell, sources)]
    kernelspec = {"name": "my-laptop", "display_name": "Mine", "language": "python"}
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernelspec}), "own.ipynb")
    return "own.ipynb"


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    """The HTML report of a blamed regression whose names and outputs are injection strings."""
    directory = tmp_path_factory.mktemp("machine")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("EVALKIT_HOME", str(directory / ".evalkit"))
        suite = build_classifier_suite(INJECTION_STRINGS, name="a:b/c")
        suite.accept()
        check = build_regressed_variant(suite, INJECTION_STRINGS[0], INJECTION_STRINGS[6]).check()
        check.blame()
        check.decision.diff.cases[0].after_output = f"{UNPRINTABLE_TEXT} {CANARY_SECRET}"
        return check.report(directory / "out {x} y")


@pytest.fixture
def report_page(browser, report_path):
    """The report in a browser. Fails on any network request, page error or dialog."""
    report_page = browser.new_page(offline=True)
    unexpected_events = []
    report_page.on(
        "request",
        lambda request: (
            request.url.startswith(("file:", "data:")) or unexpected_events.append(request)
        ),
    )
    report_page.on("pageerror", lambda error: unexpected_events.append(error))
    report_page.on(
        "dialog", lambda dialog: (unexpected_events.append(dialog.message), dialog.dismiss())
    )
    report_page.goto(report_path.as_uri())
    report_page.wait_for_selector(".ek-views")
    yield report_page
    report_page.close()
    assert unexpected_events == []


def test_report_files_contain_no_secret_or_local_path_and_embed_plotly_once(report_path):
    files = {
        path.name.partition(".")[2]: path.read_bytes() for path in report_path.parent.iterdir()
    }
    assert files.keys() == {"html", "report.ipynb", "report.json.gz"}
    assert files["html"].count(b"* plotly.js v") == 1
    files["report.json.gz"] = gzip.decompress(files["report.json.gz"])
    for content in files.values():
        for private_text in (
            CANARY_SECRET,
            report_path.parents[1].name + "/",
            str(report_path.parents[1]),
            sys.prefix,
        ):
            assert private_text.encode() not in content


@pytest.mark.browser
def test_report_opens_with_the_verdict_and_renders_charts_offline(report_page):
    assert report_page.title() == "a:b/c: regressed"
    assert report_page.locator("h1").all_inner_texts() == [
        "✕ Regressed in “$x$” and “<script>alert(1)</script>”"
    ]
    assert "Cause: the edit on line 2" in report_page.inner_text("header")
    assert report_page.locator("h2").all_inner_texts()[:3] == [
        "Categories",
        "What changed in the prompt",
        "Cases 32",
    ]
    assert (
        report_page.locator(".chart").count()
        == report_page.locator(".chart:has(.point)").count()
        == 2
    )
    assert "report.show" not in report_page.inner_text("main")
    assert report_page.locator("[data-title*=Cloud], [data-title*=Share]").count() == 0


@pytest.mark.browser
def test_markup_is_escaped_in_tables_labels_and_hover_text(report_page):
    report_page.get_by_role("button", name="All").click()
    report_page.click("text=Show 22 more")
    report_page.locator(".ek-case summary").first.click()
    table_text = report_page.inner_text(".ek-cases")
    assert all(text in table_text for text in INJECTION_STRINGS)
    assert r"lone �, NUL \x00 and ESC \x1b \u202e [redacted]" in table_text
    chart = report_page.locator(".chart").first
    assert sorted(chart.locator(".ytick text").all_text_contents()) == sorted(INJECTION_STRINGS)
    hover_texts = chart.evaluate("""chart => chart.data.flatMap((trace, curveNumber) =>
        (trace.hovertext ?? []).map((_, pointNumber) => {
            Plotly.Fx.unhover(chart);
            Plotly.Fx.hover(chart, [{curveNumber, pointNumber}]);
            return chart.querySelector(".hovertext .line").textContent;
        }))""")
    assert sorted(hover_texts) == sorted(f"{text}, 4 cases" for text in INJECTION_STRINGS)


@pytest.mark.browser
def test_chart_heights_are_unchanged_when_the_window_is_resized(report_page):
    def get_chart_heights():
        return report_page.locator(".chart").evaluate_all(
            "all => all.map(c => c._fullLayout.height)"
        )

    original_heights = get_chart_heights()
    report_page.set_viewport_size({"width": 700, "height": 400})
    report_page.wait_for_function("document.querySelector('.chart')._fullLayout.width < 700")
    assert get_chart_heights() == original_heights


@pytest.mark.browser
def test_custom_charts_have_sufficient_contrast_in_dark_mode(browser):
    transparent_layout = {"paper_bgcolor": "rgba(0,0,0,0)", "width": 2000}
    layouts = [
        {},
        transparent_layout,
        {"template": "plotly_dark"},
        transparent_layout | {"template": "plotly_dark"},
    ]
    figures = [go.Figure(go.Bar(y=[1, 2]), layout) for layout in layouts]
    figures.append(build_classifier_suite(["a"]).run().plot().update_layout(paper_bgcolor="white"))
    page = browser.new_page(color_scheme="dark")
    page.goto(write_report_page(map(to_mime_bundle, figures)))
    contrasts = page.locator(".chart").evaluate_all(r"""all => all.map((chart) => {
        const parseChannels = (colour) => colour.match(/[\d.]+/g).map(Number);
        const foreground = parseChannels(getComputedStyle(chart.querySelector(".xtick text")).fill);
        const background = [chart.querySelector(".main-svg"), chart, document.body]
            .map((node) => parseChannels(getComputedStyle(node).backgroundColor))
            .find((colour) => colour[3] !== 0);
        return Math.abs(foreground[1] - background[1]);
    })""")
    assert len(contrasts) == 5 and min(contrasts) > 120
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.close()


@pytest.mark.browser
def test_report_fits_a_mobile_viewport_and_expands_details_for_print(report_page):
    report_page.set_viewport_size({"width": 360, "height": 700})
    report_page.reload()
    assert report_page.evaluate("document.documentElement.scrollWidth") <= 360
    report_page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert (
        report_page.locator("details[open]").count()
        == report_page.locator("details:not(.ek-case)").count()
        > 0
    )


def test_downloaded_report_can_be_rerun_without_a_store(report_path, evalkit, tmp_path):
    for path in report_path.parent.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    data_filename, notebook_filename = (
        report_path.stem + suffix for suffix in (".report.json.gz", ".report.ipynb")
    )
    result = evalkit(
        "report",
        data_filename,
        "--template",
        notebook_filename,
        "--out",
        "again",
        "-p",
        "max_cases=5",
    )
    assert result.exit_code == 0, result.output
    rerun_html = Path("again", report_path.name).read_text("utf-8")
    assert "Regressed" in rerun_html and "it shows 8 of" in rerun_html
    assert not (tmp_path / ".evalkit").exists()


def test_custom_template_runs_on_the_current_interpreter(tmp_path, monkeypatch):
    decoy_kernel_directory = tmp_path / "jupyter/kernels/python3"
    decoy_kernel_directory.mkdir(parents=True)
    (decoy_kernel_directory / "kernel.json").write_text(
        json.dumps({"argv": ["false"], "display_name": "Decoy"})
    )
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    template_path = write_template(
        "import sys, evalkit as ek\nprint(title, sys.prefix, ek.load_report(data).run.id)",
        "print('transport', get_ipython().kernel.parent.transport)",
    )
    run = build_classifier_suite(["a"]).run()
    page_html = run.report(
        template=template_path, name="v2", parameters={"title": ("<i>", Path("007"))}
    ).read_text("utf-8")
    assert (
        f"['<i>', '007'] {sys.prefix} {run.id}" in html.unescape(page_html)
        and "<i>" not in page_html
    )
    assert Path("reports/v2.html").exists()
    assert "Our <em>own</em>" in page_html and "plotly.js v" not in page_html
    assert "transport ipc" in page_html or sys.platform == "win32"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise KeyError(os.environ['ANTHROPIC_API_KEY'])", "KeyError: '[redacted]'"),
        ("raise SystemExit(0)", "exited before the end"),
    ],
)
def test_failed_cell_fails_the_command_and_deletes_the_stale_page(
    evalkit, monkeypatch, source, message
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", CANARY_SECRET)
    build_classifier_suite(["a"]).run()
    stale_page = Path("labels.html")
    stale_page.write_text("Passed")
    result = evalkit("report", "--out", ".", "--template", write_template("import os", source))
    assert (result.exit_code, stale_page.exists()) == (2, False)
    assert message in result.output
    assert CANARY_SECRET not in Path("labels.report.ipynb").read_text("utf-8") + result.output


def test_invalid_template_or_parameter_raises_and_keeps_the_existing_page():
    check = run_regressed_check()
    Path("list.ipynb").write_text("[]")
    existing_page = Path("labels.html")
    existing_page.write_text("Regressed")
    for options, message in [
        ({"parameters": {"max_case": 5}}, "Did you mean 'max_cases'"),
        ({"parameters": {"data": "other"}}, "no parameter 'data'"),
        ({"parameters": {"max_cases": {1}}}, "must be JSON values"),
        ({"template": "absent.ipynb"}, "absent.ipynb cannot be read"),
        ({"template": "list.ipynb"}, "list.ipynb cannot be read"),
        ({"template": write_template(parameters_source="x = 1")}, "sets `data = None`"),
    ]:
        with pytest.raises(ek.ReportError, match=message):
            check.report(".", **options)
        assert existing_page.exists()


def test_failed_cell_keeps_an_existing_page_for_the_same_result(report_path, evalkit):
    data_path = report_path.with_suffix(".report.json.gz")
    for path in (report_path, data_path):
        shutil.copy(path, ".")
    result = evalkit("report", data_path.name, "--out", ".", "-p", "max_cases=many")
    assert result.exit_code == 2 and "positive integer" in result.output
    assert Path(report_path.name).read_bytes() == report_path.read_bytes()
