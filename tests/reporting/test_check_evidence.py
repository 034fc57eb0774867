"""Tests of the intervals, commands and flakiness causes that are shown beside a verdict."""

import shlex
from dataclasses import replace
from itertools import chain, cycle, repeat
from pathlib import Path

import cmarkgfm
import pytest
from bs4 import BeautifulSoup
from hypothesis import example, given
from hypothesis import strategies as st
from reporting.sample_suites import (
    build_replay_suite,
    capture_report_outputs,
    check_changed_replies,
    run_regressed_check,
)

import evalkit as ek
from evalkit._utils.units import format_points
from evalkit.gate.commands import format_command
from evalkit.gate.decision import Caveat
from evalkit.reporting import markdown


def render_formats(check):
    """Return the comment, the notebook card and the report's first sections."""
    bundles = capture_report_outputs(check, "verdict", "categories")
    report = "".join(bundle.get("text/html", "") for bundle in bundles)
    return [markdown.render([check.summary]), check._repr_html_(), report]


@pytest.fixture
def noisy_regression():
    """A check in which 4 of 20 cases fail two trials in three, too few for a case-level test."""
    after = [cycle(["wrong", "wrong", "ok"]).__next__ for _ in range(4)] + ["ok"] * 16
    return check_changed_replies(["ok"] * 20, after, category=lambda n: "ab"[n // 10])


def format_interval(change):
    return f"{format_points(change.low)} to {format_points(change.high)}"


def test_interval_beside_a_verdict_is_the_one_that_the_gate_tested(noisy_regression):
    decision = noisy_regression.decision
    overall, category, _ = decision.rate_changes
    assert noisy_regression.verdict == "regressed"
    assert overall.high < 0 < decision.diff.overall.high
    for text in render_formats(noisy_regression):
        assert f"{format_points(overall.after - overall.before)} points" in text
        assert format_interval(overall) in text and format_interval(category) in text
        assert format_interval(decision.diff.overall) not in text
    assert format_interval(decision.diff.overall) in noisy_regression.comparison._repr_html_()


def test_check_stored_without_rate_changes_shows_no_interval(noisy_regression):
    decision = replace(noisy_regression.decision, rate_changes=[])
    check = ek.Check(decision)
    for text in render_formats(check):
        assert "-20.0 points" in text and "nan" not in text.split()
        assert format_interval(decision.diff.overall) not in text
        assert format_interval(decision.diff.categories[0]) not in text
    [chart] = (
        bundle["application/vnd.plotly.v1+json"]
        for bundle in capture_report_outputs(check, "categories")
        if "application/vnd.plotly.v1+json" in bundle
    )
    assert "100.0% → 60.0%" in str(chart) and "interval" not in str(chart)


def test_next_step_follows_the_cause_and_precedes_the_metrics_in_every_format():
    for text in render_formats(run_regressed_check()):
        markers = ["Regressed in", "cases broke", "Next:", "suite.blame()", "Pass rate"]
        indexes = [text.index(marker) for marker in markers]
        assert indexes == sorted(indexes)


def test_command_in_the_comment_is_one_code_span_for_any_path():
    decision = run_regressed_check().decision

    @given(st.text("ab. /`'\"*_@#<|é", min_size=1).map(lambda path: " ".join(path.split())))
    @example(".")
    def assert_one_code_span(path):
        command = format_command("accept", shlex.quote(path))
        caveat = Caveat("", f"The baseline needs {command}: c1.")
        check = ek.Check(replace(decision, caveats=[caveat], suite_argument=shlex.quote(path)))
        html = cmarkgfm.github_flavored_markdown_to_html(markdown.render([check.summary]))
        quote = BeautifulSoup(html, "html.parser").blockquote
        [span] = quote.select("code")
        assert shlex.split(span.text) == ["evalkit", "accept", path]

    assert_one_code_span()


def test_comment_on_a_new_case_in_the_working_directory_has_one_code_span(evalkit):
    Path("app.py").write_text("def echo(input):\n    return input\n")
    Path("suite.yaml").write_text("cases: c.csv\ntask: {function: 'app:echo'}\nscorers: [exact]\n")
    Path("c.csv").write_text("id,input,expected\nc0,a,a\n")
    evalkit("accept", ".")
    Path("c.csv").write_text("id,input,expected\nc0,a,a\nc1,b,b\n")
    evalkit("check", ".", "--markdown", "comment.md")
    html = cmarkgfm.github_flavored_markdown_to_html(Path("comment.md").read_text("utf-8"))
    assert "<code>evalkit accept .</code>" in html and "`" not in html


@pytest.mark.parametrize(
    ("first_output", "first_grade", "expected_cause"),
    [
        ("wrong", True, "the outputs differed"),
        ("ok", False, "tone graded one output differently"),
        ("fine", False, "the outputs differed"),
    ],
)
def test_flaky_case_is_attributed_to_its_outputs_or_a_scorer(
    first_output, first_grade, expected_cause
):
    def build_suite(outputs, grades):
        def tone(output, number):
            return next(grades) if number == 0 else True

        return build_replay_suite([outputs.__next__, *["ok"] * 29], scorers=[tone])

    build_suite(repeat("ok"), chain(repeat(True))).accept(progress=False)
    outputs, grades = chain([first_output], repeat("ok")), chain([first_grade], repeat(True))
    check = build_suite(outputs, grades).check(progress=False)
    assert "Flaky (1 case): c0." in check.notes
    assert f"c0 is flaky: {expected_cause}." in check.notes
    [table] = capture_report_outputs(check, "cases")
    assert expected_cause in table["text/html"]
