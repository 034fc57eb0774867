"""Pass and fail conditions of each built-in scorer."""

import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scoring_helpers import is_passing, run_scorer

import evalkit as ek


@pytest.mark.parametrize(
    ("output", "expected", "should_pass"),
    [
        (" billing\n", "billing", True),
        ("Billing", "billing", False),
        (0, 0, True),
        ("0", 0, True),
        (False, False, True),
        (True, "TRUE", True),
        (True, 1, False),
        ("true", 1, False),
        ({"a": True}, {"a": 1}, False),
        ({}, {"a": None}, False),
        ('```json\n{"b": 2, "a": 1}\n```', {"a": 1, "b": 2}, True),
        ('{"b": 2, "a": 1}', '{"a":1,"b":2}', True),
        (12, "12", True),
        (420, "00420", False),
        ("1.1", "1.10", False),
        ("cafe\u0301", "caf\u00e9", True),
        ("a", ["a", "b"], False),
    ],
)
def test_exact_compares_normalized_values(output, expected, should_pass):
    assert is_passing(ek.exact(), output, expected=expected) is should_pass


def test_exact_falls_back_to_expected_category_and_can_ignore_case():
    assert is_passing(ek.exact(ignore_case=True), "BUG", expected_category="bug")


def test_fields_reports_each_mismatch():
    scorer = ek.fields(["category", "urgency", "order.id"])
    output = '```json\n{"category": "bug", "order": {"id": 12}}\n```'
    case = {"expected_category": "billing", "expected_urgency": "high", "expected_order.id": "12"}
    score, *field_scores = run_scorer(scorer, output, **case).scores
    assert [field.passed for field in field_scores] == [False, False, True]
    assert (score.passed, score.value) == (False, pytest.approx(1 / 3))
    assert 'category: expected "billing", got "bug"' in score.reason
    assert 'urgency: expected "high", but it is missing' in score.reason


@pytest.mark.parametrize("case", [{"expected": {"a": None}}, {"expected_a": "null"}])
def test_a_missing_field_is_not_null(case):
    assert is_passing(ek.fields("a"), {"a": None}, **case)
    assert not is_passing(ek.fields("a"), {"b": 1}, **case)


def test_fields_rejects_a_misspelled_name_among_valid_names():
    with pytest.raises(ek.ConfigError, match="Did you mean 'expected_urgency'"):
        run_scorer(ek.fields(["a", "urgancy"]), {}, expected_a=1, expected_urgency=1)


@pytest.mark.parametrize(
    ("output", "should_pass"),
    [
        *[(text, False) for text in ("312", "-12", "−12", "12.5", "1/12", "A12", "0.12", "1,12")],
        *[(text, False) for text in ("not 12 but 13", "twelve", "12e3", "-$12", "$-12")],
        *[(text, True) for text in ("It is (12).", "12.0", "$12", "5 + 7 = 12", "12kg", 12)],
    ],
)
def test_number_compares_the_last_number_in_the_output(output, should_pass):
    assert is_passing(ek.number(), output, expected=12) is should_pass


def test_number_tolerance_boundary_is_inclusive():
    assert is_passing(ek.number(tolerance=0.1), "1.1", expected="1.0")
    assert not is_passing(ek.number(tolerance=0.1), "1.11", expected=1)
    assert is_passing(ek.number(relative=0.01), "1,212", expected="1,200")


@pytest.mark.parametrize("expected", ["about 3", "12,5", True])
def test_number_rejects_a_non_numeric_expected_value(expected):
    with pytest.raises(ek.ConfigError, match="not a number"):
        run_scorer(ek.number(), "3", expected=expected)


@pytest.mark.parametrize(
    ("output", "should_pass"),
    [
        ("This is a Bug.", True),
        ("debugging", False),
        ("a bug-free day", False),
        ("bug, billing or card arrival", False),
        ("billing", False),
    ],
)
def test_mentions_requires_the_expected_label_and_no_other(output, should_pass):
    assert (
        is_passing(ek.mentions(["billing", "card_arrival"]), output, expected="bug") is should_pass
    )


def test_mentions_collects_competing_labels_from_the_full_dataset():
    cases = [
        {"id": "a", "expected": "card_arrival", "output": "About card arrival."},
        {"id": "b", "expected": "card", "output": "card, or card_arrival"},
    ]
    suite = ek.Suite(cases, ek.Recorded(), [ek.mentions()])
    assert suite.run().trials.status.tolist() == ["pass", "fail"]
    assert suite.run(only="b").pass_rate == 0


def test_contains_and_excludes_match_terms_case_insensitively():
    assert is_passing(ek.contains(), "a refund", expected_contains="Refund")
    assert not is_passing(ek.contains("refund"), "d n u f e r")
    assert not is_passing(ek.contains("a"), "a", expected_contains=["b"])
    assert not is_passing(ek.excludes(['say "no"']), {"reply": 'I say "NO"'})
    assert is_passing(ek.excludes("sorry"), "Done.")


def test_an_empty_term_is_rejected():
    with pytest.raises(ek.ConfigError, match="empty term"):
        ek.contains([" "])
    with pytest.raises(ek.ConfigError, match="empty term"):
        run_scorer(ek.contains(), "a", expected_contains=["a", ""])


@pytest.mark.parametrize("scorer", [ek.excludes("x"), ek.regex(".*"), ek.similar(-1), ek.exact()])
def test_an_empty_output_never_passes(scorer):
    assert not is_passing(scorer, " ", expected="a")


def test_regex_searches_the_output_and_rejects_an_invalid_pattern():
    assert is_passing(ek.regex(r"#\d{4}\b"), "Order #1234.")
    assert not is_passing(ek.regex(), "abc", expected_regex=r"^\d")
    with pytest.raises(ek.ConfigError, match="not a regular expression"):
        ek.regex("(")


def test_similar_passes_a_paraphrase_and_fails_unrelated_text():
    expected = "Your refund will arrive within five days."
    assert is_passing(ek.similar(), "You will get the refund in 5 days.", expected=expected)
    assert not is_passing(ek.similar(), "Try resetting your password.", expected=expected)


JSON_SCALARS = st.booleans() | st.integers() | st.text(min_size=1) | st.none()
JSON_VALUES = st.recursive(
    JSON_SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)
)


@given(JSON_VALUES)
def test_exact_matches_json_as_data_or_text_but_not_wrapped_in_a_list(value):
    expected = {"v": value}
    cases = [
        {"id": str(index), "output": output, "expected": expected}
        for index, output in enumerate([expected, json.dumps(expected, indent=1), {"v": [value]}])
    ]
    run = ek.Suite(cases, ek.Recorded(), [ek.exact()]).run()
    assert [trial.status for trial in run] == ["pass", "pass", "fail"]


@given(st.integers(-(10**12), 10**12), st.integers(1, 1000))
def test_number_parses_integers_with_thousands_separators(value, offset):
    outputs = [f"So: {value:,}.", f"({value})", f"So: {value + offset:,}.", f"{value}.5"]
    cases = [
        {"id": str(index), "output": text, "expected": value} for index, text in enumerate(outputs)
    ]
    run = ek.Suite(cases, ek.Recorded(), [ek.number()]).run()
    assert [trial.status for trial in run] == ["pass", "pass", "fail", "fail"]


@given(st.text(min_size=1).filter(str.strip), st.text(min_size=1).filter(str.strip))
def test_contains_and_excludes_give_opposite_verdicts(term, output):
    assert is_passing(ek.contains(term), output) != is_passing(ek.excludes(term), output)


@pytest.mark.parametrize("term", [" 0", " 0 ", "0 ", " yes", " yes "])
def test_a_space_padded_term_matches_at_the_output_boundary(term):
    assert is_passing(ek.contains(term), term.strip())
    assert not is_passing(ek.contains(term), f"1{term.strip()}1" if "0" in term else "eyes")


def test_exact_reproduces_the_54_published_bbh_accuracies(public_data):
    published = pd.read_csv(public_data / "bbh" / "reference.csv").set_index(["prompt", "task"])
    columns = {"expected": "target", "category": "task"}
    for prompt, column in [("direct", "direct_output"), ("cot", "cot_answer")]:
        path = public_data / "bbh" / "outputs.jsonl"
        suite = ek.Suite(path, ek.Recorded(column), [ek.exact()], columns=columns, dir=".")
        accuracies = suite.run().summary(by="category").set_index("category").pass_rate * 100
        assert len(accuracies) == 27
        assert accuracies.to_dict() == pytest.approx(published.loc[prompt].published.to_dict())


def test_an_en_dash_is_a_minus_sign():
    assert not is_passing(ek.number(), "It is \N{EN DASH}12", expected=12)


def test_a_truncated_reason_contains_no_part_of_an_api_key(monkeypatch):
    api_key = "CANARY0123456789abcdefghij"
    monkeypatch.setenv("SEARCH_API_KEY", api_key)
    assert "CANARY" not in str(run_scorer(ek.exact(), "x" * 60 + api_key, expected="a").to_dict())


@pytest.mark.parametrize(
    "text", ["ขอคืนเงิน", "我要退款", "Верните деньги", "أريد استرداد المال", "환불해 주세요", "🦩🦩"]
)
def test_similar_errors_on_an_unsupported_writing_system(text):
    for output, expected in [(text, "Refund me"), ("Refund me", text)]:
        trial = run_scorer(ek.similar(-1), output, expected=expected)
        assert (trial.status, "multilingual" in trial.error) == ("error", True)


def test_similar_accepts_accents_and_a_non_latin_name():
    text = "The café’s refund to 王芳 is on its way 🎉"
    assert is_passing(ek.similar(0.6), text, expected="The cafe's refund is on its way")


@pytest.mark.parametrize(
    ("scorer", "released_fingerprint"),
    [
        (ek.exact(), "d32780c50583"),
        (ek.exact(column="label", ignore_case=True), "07399f9cacf9"),
        (ek.fields(["a", "b"]), "1e9af1f37ff8"),
        (ek.number(tolerance=1), "24c9a98d8700"),
        (ek.contains("a"), "22afb1e79432"),
        (ek.excludes(), "698e4e1318d9"),
        (ek.regex("a"), "5880668495ab"),
        (ek.mentions(["a"]), "7684bb4046c8"),
        (ek.similar(), "339e46a5c0fc"),
        (ek.valid_json(), "fa799542d6a0"),
        (ek.valid_json({"type": "object"}), "d0593511f9bd"),
        (ek.tools_called("a"), "956a7ad39dac"),
    ],
)
def test_builtin_scorer_fingerprints_match_released_values(scorer, released_fingerprint):
    assert scorer.compute_fingerprint() == released_fingerprint
