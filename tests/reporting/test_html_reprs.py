"""Tests of the HTML representations (`_repr_html_`) displayed in notebooks."""

from dataclasses import replace

import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st
from reporting.sample_suites import (
    CANARY_SECRET,
    INJECTION_STRINGS,
    build_classifier_suite,
    build_replay_suite,
    check_changed_replies,
    run_regressed_check,
)

import evalkit as ek
from evalkit.display.text_diff import render_prompt_diff
from evalkit.labels.agreement import CorrectedRate


def get_card_text(displayed_object):
    card = BeautifulSoup(displayed_object._repr_html_(), "html.parser").select_one(
        ".ek.mathjax_ignore"
    )
    assert not card.select("script, img")
    return " ".join(card.get_text(" ").split())


def test_each_html_repr_shows_its_key_statistics():
    check = run_regressed_check()
    assert "a (4), b (4) and c (4)" in get_card_text(build_classifier_suite(["a", "b", "c"]))
    assert "66.7% 8 of 12 cases" in get_card_text(check.run)
    assert get_card_text(check).startswith("regressed labels")
    assert "-33.3" in get_card_text(check.comparison)
    assert "Agreement 75%" in get_card_text(ek.agreement([1, 1, 0, 0], [1, 1, 0, 1]))
    assert get_card_text(ek.Check.from_error("s", "No baseline.")) == (
        "invalid s No baseline. Next: Fix the problem above, and check again."
    )


def test_unknown_cost_is_not_shown_as_zero():
    assert "$" not in get_card_text(build_classifier_suite(["a"]).run())


def test_comparison_excludes_errored_cases():
    before = build_replay_suite(["ok"] * 70 + ["wrong"] * 30)
    after = build_replay_suite([OSError("529")] * 40 + ["ok"] * 36 + ["wrong"] * 24).variant("new")
    comparison = ek.compare(before.run(), after.run())
    text = get_card_text(comparison)
    assert "leaves out 40 cases that errored" in text and "+10.0" in text
    assert "40 errored c0" in text and "6 fixed c70" in text
    points = {trace.name: trace.y for trace in comparison.plot("cost").data}
    assert points == {"default": (0.5,), "new (40 errors left out)": (0.6,)}
    assert "new (40 errors left out)" in [trace.name for trace in comparison.plot().data]
    three_way_comparison = ek.compare(before.run(), after.run(), before.variant("same").run())
    assert "of the 60 cases that every side has" in get_card_text(three_way_comparison)


def test_runs_of_different_sizes_are_compared_per_case_on_shared_cases():
    cheap_run = build_replay_suite(["ok"] * 5 + ["wrong"] * 30).run()
    expensive_run = build_replay_suite(["ok"] * 5).variant("dear").run()
    for run, price in ((cheap_run, 0.001), (expensive_run, 0.02)):
        for trial in run:
            trial.cost_usd = trial.list_cost_usd = price
    comparison = ek.compare(cheap_run, expensive_run)
    assert "default 5 100.0% 0 $0.0010" in get_card_text(comparison)
    assert "dear 5 100.0% 0 $0.0200" in get_card_text(comparison)
    chart = comparison.plot("cost")
    assert chart.layout.title.text == "Quality against cost, on 5 shared cases"
    assert [trace.x[0] for trace in chart.data] == pytest.approx([0.001, 0.02])


def test_new_cases_are_reported_separately_from_the_pass_rate_change():
    text = get_card_text(check_changed_replies(["ok"] * 30, ["ok"] * 30 + ["wrong"] * 10))
    assert "0.0 points from 100.0% to 100.0% on 30 shared cases" in text
    assert "Cases: 10 new, failing" in text


def test_html_is_escaped_and_secrets_are_redacted():
    check = run_regressed_check(INJECTION_STRINGS, name=INJECTION_STRINGS[0])
    assert all(text in get_card_text(check.run) for text in INJECTION_STRINGS)
    assert all(
        INJECTION_STRINGS[0] in get_card_text(displayed_object)
        for displayed_object in (check, check.comparison)
    )
    assert CANARY_SECRET not in get_card_text(
        build_classifier_suite(["a"]).variant("v", prompt=f"Use {CANARY_SECRET}.")
    )


@pytest.mark.parametrize("has_warnings", [False, True])
def test_agreement_card_shows_stale_rough_and_carried_over_warnings(has_warnings):
    corrected_rate = CorrectedRate(
        0.6, 0.4, 0.8, labels=12, rough=has_warnings, carried_over=has_warnings
    )
    agreement = ek.agreement([1, 0] * 9, [1, 0] * 9)
    text = get_card_text(
        replace(agreement, stale=has_warnings, judge_rate=0.7, corrected=corrected_rate)
    )
    assert "60.0%" in text
    assert [word in text for word in ("Stale", "rough", "carried over")] == [has_warnings] * 3


def test_the_diff_marks_only_the_words_that_changed():
    diff = render_prompt_diff("Be brief and kind.", "Be <b> and kind.")
    assert "Be <del>brief</del> and kind." in diff and "Be <ins>&lt;b&gt;</ins> and kind." in diff
    assert render_prompt_diff("Same.", "Same.") == ""


@given(*[st.text(st.sampled_from([*"ab<&. \n"]), max_size=30)] * 2)
def test_prompt_diff_preserves_both_texts(before, after):
    diff = render_prompt_diff(before, after, context_lines=99)
    page = BeautifulSoup(f"<pre>{diff}</pre>", "html.parser")
    for text, selector in ((before, ".ek-removed"), (after, ".ek-added")):
        lines = [row.contents[-1].get_text() for row in page.select(f".ek-same, {selector}")]
        assert lines == text.splitlines() if diff else before.splitlines() == after.splitlines()
