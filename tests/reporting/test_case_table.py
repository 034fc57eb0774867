"""Tests of the report's case table: its encoded rows and its rendering in a browser."""

import base64
import json
import random
import re
import zlib
from itertools import cycle

import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st
from reporting.sample_suites import (
    INJECTION_STRINGS,
    build_replay_suite,
    capture_report_outputs,
    check_changed_replies,
    write_report_page,
)

import evalkit as ek
from evalkit.cli import terminal
from evalkit.display.markup import TEMPLATE_DIRECTORY
from evalkit.display.text_diff import extract_excerpt, render_word_diff
from evalkit.reporting import case_table

LONG_REPLY = "We have looked into your account, and all is as it should be. " * 13


def read_case_table(result, section="cases", rows=None):
    """Return the decoded rows of the case table and the notice displayed above them."""
    [bundle] = capture_report_outputs(result, section, rows=rows)
    encoded_rows = re.search(r"evalkit-rows:([^\"]+)", bundle["text/html"])[1]
    lines = zlib.decompress(base64.b64decode(encoded_rows)).splitlines()
    paragraphs = BeautifulSoup(bundle["text/html"], "html.parser").select(".ek > p")
    return list(map(json.loads, lines)), " ".join(
        " ".join(p.get_text() for p in paragraphs).split()
    )


def run_category_regression_check(case_count=600):
    """Run a check in which 75 cases break and 5 are fixed.

    The last 30 broken cases are in "refunds", the category that blocks the gate.
    """
    before = ["wrong" if 100 <= i < 110 else f"old {i}" for i in range(case_count)]
    after = [
        f"wrong {i}" if i < 45 or 105 <= i < 110 or i >= case_count - 30 else "ok"
        for i in range(case_count)
    ]
    return check_changed_replies(
        before, after, category=lambda i: "refunds" if i >= case_count - 40 else "other"
    )


@pytest.fixture
def open_report(browser):
    """A function that opens one section of a result's report and returns the browser page."""
    page = browser.new_page(offline=True)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))

    def open_report(result, section="cases", rows=None):
        page.goto(write_report_page(capture_report_outputs(result, section, rows=rows)))
        page.wait_for_selector(".ek-views")
        return page

    yield open_report
    page.close()
    assert errors == []


def get_case_ids(page):
    return page.locator(".ek-case .ek-id b").all_inner_texts()


@pytest.mark.browser
def test_table_opens_on_blocking_cases_and_supports_search_and_filters(open_report, capsys):
    check = run_category_regression_check()
    terminal.print_summary(check.summary)
    assert re.findall(r"^(c\d+) +broken", capsys.readouterr().out, re.M)[0] == "c570"
    page = open_report(check)
    assert page.inner_text("[aria-pressed=true]") == "Blocking 75"
    assert get_case_ids(page) == [f"c{n}" for n in range(570, 580)]
    page.click("text=Show 65 more")
    assert len(get_case_ids(page)) == 75

    page.get_by_label("Search cases").fill("OLD 44 wrong")  # terms match across both outputs
    assert get_case_ids(page) == ["c44"]
    assert page.locator(".ek-case .ek-mono").all_inner_texts() == ["old 44", "wrong 44"]
    page.get_by_label("Search cases").fill("c103")  # a fixed case, outside the blocking view
    assert get_case_ids(page) == ["c103"]
    page.get_by_label("Search cases").fill("")
    page.get_by_label("Category").select_option("refunds")
    assert page.inner_text("[role=status]") == "Showing 10 of 40"
    page.get_by_label("Category").select_option("other")
    page.get_by_role("button", name="fixed").click()
    assert get_case_ids(page) == [f"c{n}" for n in range(100, 105)]


@pytest.mark.browser
def test_scorer_filter_lists_cases_where_the_scorer_failed_or_changed(open_report):
    def is_short(output):
        return len(output) < 9

    check = check_changed_replies(
        ["ok", "ok", "far too long"], ["wrong", "far too long", "ok"], scorers=[is_short]
    )
    page = open_report(check)
    for scorer, expected in {"is_correct": ["c0"], "is_short": ["c1", "c2"]}.items():
        page.get_by_label("Scorer").select_option(scorer)
        assert get_case_ids(page) == expected


@pytest.mark.browser
def test_late_difference_is_highlighted_and_row_expands_to_full_text(open_report):
    before, after = f"{LONG_REPLY}You get a refund.", f"{LONG_REPLY}You get a wrong answer."
    page = open_report(check_changed_replies([before], [after]))
    assert page.locator("summary :is(del, ins)").all_inner_texts() == ["refund", "wrong answer"]
    page.click("summary")
    before_pane, after_pane = page.locator(".ek-output").all()
    assert (before_pane.inner_text(), after_pane.inner_text()) == (before, after)
    assert page.locator(".ek-output :is(del, ins)").all_inner_texts() == ["refund", "wrong answer"]
    assert before_pane.bounding_box()["y"] == after_pane.bounding_box()["y"]


@pytest.mark.browser
def test_baseline_truncation_is_reported_and_not_highlighted_as_a_change(open_report):
    page = open_report(
        check_changed_replies(
            [LONG_REPLY * 4] * 2, [f"A wrong start. {LONG_REPLY * 4}", LONG_REPLY * 4]
        )
    )
    page.click("summary")
    assert "only the first 2,000 characters" in page.inner_text(".ek-opened")
    assert page.locator(".ek-output").last.inner_text() == f"A wrong start. {LONG_REPLY * 4}"
    assert len("".join(page.locator(".ek-output :is(del, ins)").all_inner_texts())) < 50
    page.get_by_role("button", name="passing").click()
    assert "2,000" not in page.inner_text(".ek-rows")  # the hash shows the output is unchanged


@pytest.mark.browser
def test_browser_word_diff_preserves_both_texts(browser):
    rng = random.Random(0)
    words = [*INJECTION_STRINGS, "alpha", "beta", "gamma", " ", " ", "\n", "é", "😀", "退款", "."]
    pairs = [["".join(rng.choices(words, k=rng.randrange(12))) for _ in "ab"] for _ in range(300)]
    page = browser.new_page()
    page.add_script_tag(path=TEMPLATE_DIRECTORY / "text_diff.js")
    diffs = page.evaluate(
        """pairs => pairs.map((pair) => renderWordDiff(...pair).map((nodes) => [
            nodes.map((node) => node.textContent ?? node).join(""),
            nodes.filter((node) => !node.tagName).join("").replaceAll(" ", "")]))""",
        pairs,
    )
    page.close()
    assert [[full_text for full_text, _ in sides] for sides in diffs] == pairs
    assert all(before[1] == after[1] for before, after in diffs)  # unmarked text is identical


@given(*[st.text(st.sampled_from([*"ab<&. \n退"]), max_size=40)] * 2)
def test_word_diff_preserves_both_texts_and_leaves_only_common_text_unmarked(before, after):
    sides = [
        BeautifulSoup(f"<pre>^{side}</pre>", "html.parser")
        for side in render_word_diff(before, after)
    ]
    assert [side.get_text() for side in sides] == [f"^{before}", f"^{after}"]
    unmarked = ["".join(side.pre.find_all(string=True, recursive=False)).split() for side in sides]
    assert "".join(unmarked[0]) == "".join(unmarked[1])


@given(st.text("ab ", max_size=300), st.integers(0, 300))
def test_excerpt_contains_the_index_and_marks_truncation_with_an_ellipsis(text, index):
    full_text = f"{text[:index]}!{text[index:]}"
    excerpt = extract_excerpt(full_text, full_text.index("!"), 60)
    assert "!" in excerpt and excerpt.strip("…") in full_text and len(excerpt) <= 62
    assert ("…" in excerpt) == (excerpt != full_text)


def test_row_includes_trial_counts_and_all_task_inputs():
    answers = cycle(["ok", "wrong", "wrong"])
    [row], _ = read_case_table(
        check_changed_replies(["ok"], [lambda: next(answers)], repetitions=3)
    )
    assert (row["before_note"], row["after_note"]) == (
        "passed 2 of 2 trials",
        "passed 1 of 3 trials",
    )
    assert (row["input"], row["case_fields"]) == ("question 0", [["number", "0"]])


def test_row_limit_is_reported_and_keeps_every_blocking_case():
    check = run_category_regression_check()
    rows, notice = read_case_table(check, "flipped", rows=10)
    assert len(rows) == 75 and all(row["blocks"] for row in rows)
    assert "it shows 75 of 80 cases" in notice
    rows, notice = read_case_table(check, "flipped")
    assert (len(rows), notice) == (80, "")


def test_blocking_case_is_listed_first_without_a_baseline():
    cases = [{"id": f"c{n}", "input": "a", "expected": "b", "must_pass": n == 3} for n in range(4)]
    check = ek.Suite(cases, lambda input: input, ek.exact()).check(gate={"baseline": False})
    assert [row["id"] for row in read_case_table(check, rows=1)[0]] == ["c3"]


def test_only_unchanged_passing_cases_are_omitted_by_default(monkeypatch):
    monkeypatch.setattr(case_table, "_MAX_UNCHANGED_PASSING_ROWS", 3)
    rows, notice = read_case_table(
        build_replay_suite(["ok"] * 10 + ["wrong", OSError("down")]).run()
    )
    assert [row["change"] for row in rows] == ["errored", "failing", *["passing"] * 3]
    assert "5 of 12 cases, with every one that changed or failed" in notice


def test_size_limit_truncates_only_non_blocking_texts_around_their_difference(monkeypatch):
    monkeypatch.setattr(case_table, "_MAX_COMPRESSED_BYTES", 150_000)
    prefixes = [random.Random(n).randbytes(900).hex(" ", 3)[:1900] for n in range(200)]
    before = [f"{text} {'fine' if n < 50 else 'wrong'}" for n, text in enumerate(prefixes)]
    after = [f"{text} {'wrong' if n < 50 else 'fine'}" for n, text in enumerate(prefixes)]
    rows, notice = read_case_table(
        check_changed_replies(before, after, category=lambda n: "ab"[n >= 50])
    )
    assert [row["after"] for row in rows if row["blocks"]] == after[:50]
    truncated_rows = [row for row in rows if row["after"] not in after]
    assert len(rows) == 200 and f"cut in {len(truncated_rows)} cases." in notice
    assert all(
        row["before"].endswith("wrong") and row["result_fields"][-1][0] == "Cut"
        for row in truncated_rows
    )
    assert len(zlib.compress(json.dumps(rows).encode())) < 160_000


@pytest.mark.browser
def test_table_prints_every_blocking_case_and_fits_a_mobile_viewport(open_report):
    link = "https://example.com/" + "a" * 200
    page = open_report(
        check_changed_replies([link] * 12, [f"wrong {link}"] * 12, category=lambda n: link)
    )
    page.set_viewport_size({"width": 360, "height": 700})
    page.locator("summary").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert len(get_case_ids(page)) == 12


def test_blocking_cases_are_truncated_only_above_the_blocking_text_limit(monkeypatch):
    monkeypatch.setattr(case_table, "_MAX_COMPRESSED_BYTES", 100_000)
    texts = [random.Random(n).randbytes(10_000).hex(" ", 3) for n in range(40)]
    after = [f"{text} wrong" for text in texts]
    check = check_changed_replies([f"{text} fine" for text in texts], after)
    assert [row["after"] for row in read_case_table(check)[0]] == after
    monkeypatch.setattr(case_table, "_MAX_BLOCKING_TEXT_BYTES", 100_000)
    rows, notice = read_case_table(check)
    assert len(rows) == 40 and all(row["blocks"] for row in rows) and "long texts are cut" in notice
    assert rows[0]["after"] == after[0] and 1000 < len(rows[-1]["after"]) < 2010
