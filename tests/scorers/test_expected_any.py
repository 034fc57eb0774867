"""Cases that list several acceptable answers in `expected_any`."""

import pytest
from scoring_helpers import is_passing, run_scorer

import evalkit as ek


@pytest.mark.parametrize(
    ("scorer", "answers", "passing_output", "failing_output"),
    [
        (ek.exact(), ["B", "b)"], "b)", "C"),
        (ek.exact(), [[1, 2], [2, 1]], "[2, 1]", "1"),
        (ek.exact(), "['B', 'b)']", "B", "b"),
        (ek.exact(), "B", "B", "C"),
        (ek.number(), [0, "1/2"], "It is 0.5", "It is 2"),
        (ek.mentions(["bug"]), ["refund", "billing"], "Billing: a refund", "A billing bug"),
        (
            ek.fields(["a", "b"]),
            [{"a": 1, "b": 1}, {"a": 2, "b": 2}],
            '{"a": 2, "b": 2}',
            '{"a": 1, "b": 2}',
        ),
        (ek.similar(), ["Reset your password", "Refund sent"], "A refund was sent", "It rains"),
    ],
)
def test_an_output_matching_any_expected_any_value_passes(
    scorer, answers, passing_output, failing_output
):
    assert [
        is_passing(scorer, output, expected_any=answers)
        for output in (passing_output, failing_output)
    ] == [
        True,
        False,
    ]


def test_expected_any_extends_only_the_expected_column():
    case = {"expected": "a", "expected_any": ["b"], "expected_code": "c"}
    assert [is_passing(ek.exact(), output, **case) for output in "abc"] == [True, True, False]
    assert not is_passing(ek.exact(column="expected_code"), "b", **case)


@pytest.mark.parametrize("scorer", [ek.exact(), ek.mentions()])
def test_a_list_in_expected_suggests_expected_any(scorer):
    assert "expected_any" in run_scorer(scorer, "B", expected=["B", "b)"]).scores[0].reason
    with pytest.raises(ek.ConfigError, match="expected_any"):
        run_scorer(ek.number(), "1", expected=[1, 2])


def test_an_edit_to_expected_any_makes_the_baseline_stale():
    def build_suite(**extra_columns):
        cases = [{"id": "a", "input": "q", "expected": "Q", **extra_columns}]
        return ek.Suite(cases, lambda input: "Q", [ek.exact()], name="any")

    build_suite().accept()
    assert build_suite().check().verdict == "pass"
    assert "'expected_any' changed" in build_suite(expected_any=["R"]).check().reasons[0]


def test_classification_uses_the_matched_expected_any_value_as_the_true_label():
    cases = [{"id": output, "output": output, "expected_any": ["a", "b"]} for output in "bc"]
    cases += [{"id": "other", "output": "c", "expected": "c"}]
    rows = ek.Suite(cases, ek.Recorded(), [ek.exact()]).run().classification().head(3)
    assert (rows.recall.tolist(), rows.precision.tolist()) == ([0, 1, 1], [0, 1, 0.5])
