"""Tests for the Markdown report, rendered with GitHub's parser, and the JUnit XML report."""

import copy
import re
from xml.etree import ElementTree

import cmarkgfm
import pytest
from bs4 import BeautifulSoup
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import evalkit as ek
from evalkit.gate.changes import CostChange
from evalkit.gate.decision import Caveat, RuleOutcome
from evalkit.records.blame import Blame, Edit
from evalkit.reporting.junit import render as render_junit
from evalkit.reporting.markdown import render as render_markdown

PASSING_OUTPUTS = ["yes"] * 20
MARKUP_STRINGS = [
    *("<script>alert(1)</script>", "=1+1", "a|b", r"a\|b", "@team", "<!channel>", "$x$", "#12"),
    *("![x](http://x.test/a.png)", "www.x.test", "a@x.test", "</details>", "<!--", "```", "`a"),
    *("**b**", "_i_", "~~s~~", ":tada:", "&amp;", "[^1]", "]]>", "---", "1.", "> q", "\\"),
]


def render_and_parse(*checks):
    unsafe = cmarkgfm.cmark.Options.CMARK_OPT_UNSAFE
    html = cmarkgfm.github_flavored_markdown_to_html(render_markdown(list(checks)), unsafe)
    return BeautifulSoup(html, "html.parser")


def get_table_rows(soup):
    return [[cell.text for cell in row(["td", "th"])] for row in soup("tr")]


def test_markdown_shows_verdict_then_metrics_categories_and_cases(run_check):
    check = run_check(PASSING_OUTPUTS, ["no", "yes"] * 8 + PASSING_OUTPUTS[:4])
    check.diff.cost = CostChange("usd", 0.01, 0.012, 0.2)
    for index, trial in enumerate(check.run.trials):
        trial.cost_usd, trial.latency_s = 0.012, 1.0 if index else 3.0
    soup = render_and_parse(check)
    assert soup.h3.text == "❌ demo: Regressed in “a”"
    assert [item.text for item in soup.ul("li")] == check.decision.reasons
    rate, change, *usage = get_table_rows(soup)[1]
    assert (rate, change[:25]) == ("60.0% (12 of 20 cases)", "-40.0 points (from 100.0%")
    assert usage == ["$0.2400 (+20% per trial)", "1.00 s (p95 1.10 s)"]
    assert ["a ❌", "10", "100.0%", "20.0%", "-80.0"] in [row[:5] for row in get_table_rows(soup)]
    assert ["c14", "broken", "q14", "yes", "no"] in [row[:5] for row in get_table_rows(soup)]


def test_passing_check_lists_newly_broken_cases_but_not_known_failures(run_check):
    soup = render_and_parse(
        run_check(["no", *PASSING_OUTPUTS], ["no", "no", *PASSING_OUTPUTS[1:]], max_drop=0.5)
    )
    assert soup.h3.text == "⚠️ demo: Passed, but 1 case broke"
    assert [row[0] for row in get_table_rows(soup) if row[0].startswith("c")] == ["c1"]


def test_without_a_baseline_the_failing_cases_are_listed(run_check):
    soup = render_and_parse(run_check(None, ["no", *PASSING_OUTPUTS[1:]], min_pass_rate=1))
    assert "no baseline was used" in soup.h3.text
    assert ["a", "9 of 10", "0", "90.0%"] in [row[:4] for row in get_table_rows(soup)]
    assert get_table_rows(soup)[-1][:5] == ["c0", "failing", "q0", "", "no"]


def test_lowered_baseline_appears_in_the_title_and_its_reason_is_not_truncated(run_check):
    check = run_check(PASSING_OUTPUTS, PASSING_OUTPUTS)
    check.decision.caveats = [
        Caveat("the baseline was lowered", "Much. " * 900),
        Caveat("", "The reason given: cheaper model"),
    ]
    soup = render_and_parse(check)
    assert soup.h3.text == "⚠️ demo: Passed, but the baseline was lowered"
    assert "The reason given: cheaper model" in soup.blockquote.text


def test_long_outputs_are_truncated_around_the_difference(run_check):
    check = run_check(PASSING_OUTPUTS, ["no", *PASSING_OUTPUTS[1:]])
    case = check.diff.cases[0]
    case.before_output, case.after_output = "same " * 99 + "refund", "same " * 99 + "no refund"
    before, after = get_table_rows(render_and_parse(check))[-1][3:5]
    assert before.endswith("same refund") and after.endswith("same no refund")


def test_markup_in_user_text_is_rendered_literally(run_check):
    template = run_check(PASSING_OUTPUTS, ["no", *PASSING_OUTPUTS[1:]])

    def render_with_text(text):
        check = copy.deepcopy(template)
        check.run.suite = text
        for row in (*check.diff.categories, *check.diff.cases):
            row.category = text
        check.decision.outcomes = [RuleOutcome("max_drop", "failed", text, score=text)]
        check.decision.notes = [f"See {text}"]
        check.decision.caveats = [Caveat(text, text)]
        check.decision.blame = Blame(text, True, [Edit(1, text, text, 1, 1)])
        case = check.diff.cases[0]
        case.case_id = case.input = case.before_output = case.after_output = case.reason = text
        return render_and_parse(check)

    def get_tag_names(soup):
        return [tag.name for tag in soup() if tag.name != "code"]

    expected_tags = get_tag_names(render_with_text("plain"))
    fragments = st.sampled_from([*MARKUP_STRINGS, " ", "\n\n", "a", "`evalkit accept`x"])

    def assert_rendered_literally(text):
        soup = render_with_text(text)
        line = " ".join(text.split())
        assert get_tag_names(soup) == expected_tags
        assert get_table_rows(soup)[-1] == [line, "broken", *[line] * 4]
        assert soup.li.text == line
        assert soup.pre.text == f"- {line}\n+ {line}\n"
        for code in soup("code"):
            code.decompose()
        # Outside code spans, GitHub renders these as mentions, issue links, math and emoji.
        assert not re.search(r"[@#$]|:tada:", soup.text)

    for text in MARKUP_STRINGS:
        assert_rendered_literally(text)
    texts = st.lists(fragments | st.text("*_`|\\<>[]()!-+=:.1a "), min_size=1, max_size=4).map(
        "".join
    )
    hypothesis_settings = settings(max_examples=40, suppress_health_check=list(HealthCheck))
    short_texts = texts.filter(lambda text: text.strip() and len(text) < 100)
    property_test = given(short_texts)(assert_rendered_literally)
    hypothesis_settings(property_test)()


@pytest.mark.parametrize("suite_count", [1, 8, 300])
def test_markdown_fits_the_comment_size_limit_and_reports_omissions(run_check, suite_count):
    large_check = run_check(["yes"] * 150, ["😀" * 300] * 150, category=lambda n: f"{'é' * 200}{n}")
    small_check = run_check(PASSING_OUTPUTS, PASSING_OUTPUTS, name="fine")
    checks = [small_check] * (suite_count - 1) + [large_check]
    assert len(render_markdown(checks).encode()) <= 60_000
    soup = render_and_parse(*checks)
    assert soup.h3.text == "❌ demo: Regressed"
    listed_case_count = sum(
        len(row) == 6 and row[0].startswith("c") for row in get_table_rows(soup)
    )
    assert (
        listed_case_count >= 10
        and f"Left out for space: {150 - listed_case_count} cases" in soup.text
    )
    omitted_suite_count = suite_count - len(soup("h3"))
    if omitted_suite_count or suite_count == 300:
        assert f"in the log: {omitted_suite_count} suites passed" in soup.text


def test_errored_suite_is_reported_alongside_the_other_suites(run_check):
    checks = [
        run_check(PASSING_OUTPUTS, PASSING_OUTPUTS),
        ek.Check.from_error("a:b/c", "No key.").summary,
    ]
    soup = render_and_parse(*checks)
    assert soup.h2.text == "evalkit: 1 suite could not be decided, 1 suite passed"
    assert soup.li.text == "No key."
    root = ElementTree.fromstring(render_junit(checks))
    assert [root.get(key) for key in ("tests", "failures", "errors")] == ["22", "0", "1"]


@pytest.mark.parametrize(
    ("baseline_outputs", "current_outputs", "gate", "expected_failures", "expected_skips"),
    [
        (["no", *PASSING_OUTPUTS], ["no", *PASSING_OUTPUTS], {}, [], ["c0"]),
        (PASSING_OUTPUTS, ["no", *PASSING_OUTPUTS[1:]], {"max_drop": 0.5}, [], ["c0"]),
        (["no", *PASSING_OUTPUTS], ["no", "no", *PASSING_OUTPUTS[1:]], {}, ["gate", "c1"], ["c0"]),
        (
            ["no", *PASSING_OUTPUTS],
            ["no", *PASSING_OUTPUTS],
            {"min_pass_rate": 1},
            ["gate"],
            ["c0"],
        ),
        (PASSING_OUTPUTS, [*PASSING_OUTPUTS, "no"], {}, ["gate", "c20"], []),
    ],
)
def test_junit_has_failures_exactly_when_the_gate_fails(
    run_check, baseline_outputs, current_outputs, gate, expected_failures, expected_skips
):
    check = run_check(baseline_outputs, current_outputs, **gate)
    root = ElementTree.fromstring(render_junit([check]))
    assert (check.verdict == "pass") == (not expected_failures)
    assert [test.get("name") for test in root.findall(".//failure/..")] == expected_failures
    assert [test.get("name") for test in root.findall(".//skipped/..")] == expected_skips
    assert root.get("failures") == root[0].get("failures") == str(len(expected_failures))


def test_errors_within_max_errors_are_not_junit_errors():
    cases = [{"input": str(n), "expected": "1"} for n in (0, 1)]
    suite = ek.Suite(cases, lambda input: str(1 // int(input)), ek.exact())
    for max_errors, expected_errors in ((1, "0"), (0, "2")):
        gate = {"baseline": False, "max_errors": max_errors, "min_pass_rate": 0.5}
        assert (
            ElementTree.fromstring(render_junit([suite.check(gate=gate).summary])).get("errors")
            == expected_errors
        )


def test_control_characters_and_secrets_are_removed_from_reports(run_check, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "hunter2-CANARY")
    unsafe_text = "\ud83d \x00 \x1b[31m sk-ant-CANARY hunter2-CANARY"
    check = run_check(
        ["yes"] * 30, [*MARKUP_STRINGS, *[unsafe_text] * (30 - len(MARKUP_STRINGS))], name="a:b/c"
    )
    check.decision.outcomes.append(RuleOutcome("must_pass", "failed", unsafe_text))
    for rendered in (render_markdown([check]).encode(), render_junit([check]).encode()):
        assert not re.search(b"CANARY|\x00|\x1b", rendered)
    failures = [
        failure.text for failure in ElementTree.fromstring(render_junit([check])).iter("failure")
    ]
    for text, failure in zip(MARKUP_STRINGS, failures[1:], strict=False):
        assert f"Output: {text}\n" in failure
