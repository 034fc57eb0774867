"""Dataset lint findings: duplicates, label typos, prompt leakage and undersized datasets."""

from collections import Counter

import pytest

from evalkit.cases import read_cases
from evalkit.cases.lint import lint_cases

LONG_INPUT = "I was charged twice for my order last week and would like one of the payments back"


def lint_rows(rows, **options):
    """Return `(kind, case_ids)` for each finding. A case's id is its index in `rows`."""
    cases = read_cases([{"id": str(index), **row} for index, row in enumerate(rows)])
    return [(finding.kind, finding.case_ids) for finding in lint_cases(cases, **options)]


@pytest.mark.parametrize(
    ("second_input", "second_label", "expected_kind"),
    [
        (f" {LONG_INPUT}\n", "x", "duplicate"),
        (LONG_INPUT, "y", "conflict"),
        (LONG_INPUT.upper() + "!", "x", "near_duplicate"),
        (LONG_INPUT.replace("like", "really like"), "x", "near_duplicate"),
        (LONG_INPUT.replace("like", "not like"), "y", None),
        (LONG_INPUT.replace("one", "2"), "x", None),
    ],
)
def test_repeated_inputs_are_reported_as_duplicates_conflicts_or_near_duplicates(
    second_input, second_label, expected_kind
):
    rows = [
        {"input": LONG_INPUT, "expected": "x"},
        {"input": second_input, "expected": second_label},
    ]
    assert lint_rows(rows) == ([(expected_kind, ("0", "1"))] if expected_kind else [])


def test_inputs_differing_in_symbols_template_values_or_input_columns_are_not_duplicates():
    assert lint_rows([{"input": text} for text in ("2+2", "2*2", "2-2", "2.2")]) == []
    assert (
        lint_rows(
            [
                {"input": f"{LONG_INPUT} {LONG_INPUT[::-1]} {chr(0x430 + index)}"}
                for index in range(24)
            ]
        )
        == []
    )
    assert (
        lint_rows(
            [{"input": "a", "doc": "one"}, {"input": "a", "doc": "two"}], input_columns=["doc"]
        )
        == []
    )


@pytest.mark.parametrize(
    ("label", "is_typo"),
    [("biling", True), ("Billing", True), ("billnig", True), ("filing", False)],
)
def test_label_typos_are_reported(label, is_typo):
    labels = [label, *["billing"] * 6, *["tier1"] * 6, "tier2"]
    rows = [{"input": str(index), "expected": name} for index, name in enumerate(labels)]
    assert lint_rows(rows) == [("typo", ("0",))] * is_typo


def test_cases_quoted_in_the_prompt_are_reported():
    rows = [
        {"input": "Where is my parcel?"},
        {"input": "billing"},
        {"input": "Where is my parcel now"},
    ]
    prompt = 'Say billing or shipping. For example, "where is my\nparcel" is shipping.'
    assert lint_rows(rows, prompt=prompt) == [("in_prompt", ("0",))]


def test_minimum_sizes_depend_on_gate_thresholds():
    rows = [{"input": str(index), "category": "big" if index else "small"} for index in range(50)]
    assert lint_rows(rows, max_drop=0.02) == [("thin_category", ("0",))]
    assert lint_rows(rows[1:], max_drop=0.02) == [("too_small", ())]
    assert lint_rows(rows[1:6], max_category_drop=0.2) == []


@pytest.mark.parametrize(("correct_label_count", "is_typo"), [(9, False), (10, True)])
def test_a_typo_requires_a_similar_label_five_times_as_frequent(correct_label_count, is_typo):
    labels = ["biling"] * 2 + ["billing"] * correct_label_count
    rows = [{"input": str(index), "expected": name} for index, name in enumerate(labels)]
    assert lint_rows(rows) == [("typo", ("0", "1"))] * is_typo


@pytest.mark.parametrize(("label", "is_typo"), [("shiping", True), ("shipin", False)])
def test_a_typo_requires_an_edit_distance_of_one(label, is_typo):
    labels = [label] + ["shipping"] * 5
    rows = [{"input": str(index), "expected": name} for index, name in enumerate(labels)]
    assert lint_rows(rows) == [("typo", ("0",))] * is_typo


@pytest.mark.parametrize(
    ("text", "is_reported"), [("where is it", False), ("where is it now", True)]
)
def test_in_prompt_requires_at_least_four_words(text, is_reported):
    assert (
        lint_rows([{"input": text}], prompt=f"Say where {text} is.")
        == [("in_prompt", ("0",))] * is_reported
    )


@pytest.mark.parametrize(("changed_word_count", "is_near_duplicate"), [(2, True), (3, False)])
def test_near_duplicates_differ_by_at_most_two_words(changed_word_count, is_near_duplicate):
    words = [a + b for a in "abcdefghij" for b in "abcdefghij"]
    edited_words = [
        "new" if index in (10, 30, 50)[:changed_word_count] else word
        for index, word in enumerate(words)
    ]
    rows = [{"input": " ".join(words)}, {"input": " ".join(edited_words)}]
    assert lint_rows(rows) == [("near_duplicate", ("0", "1"))] * is_near_duplicate


@pytest.mark.parametrize(("max_category_drop", "min_case_count"), [(None, 10), (0.25, 4)])
def test_thin_category_minimum_size_depends_on_max_category_drop(max_category_drop, min_case_count):
    rows = [{"input": str(index), "category": "a"} for index in range(min_case_count)]
    assert lint_rows(rows, max_category_drop=max_category_drop) == []
    assert [kind for kind, _ in lint_rows(rows[1:], max_category_drop=max_category_drop)] == [
        "thin_category"
    ]


def test_banking77_produces_few_findings(public_data):
    columns = {"input": "text", "expected": "category"}
    cases = read_cases(public_data / "banking77" / "test.csv", columns)
    kind_counts = Counter(finding.kind for finding in lint_cases(cases, max_drop=0.02))
    assert kind_counts.keys() == {"duplicate", "near_duplicate"}
    assert kind_counts.total() < 15
