"""Per-case scorer selection and the return values allowed for a scorer function."""

import numpy as np
import pytest
from scoring_helpers import run_scorer

import evalkit as ek


@pytest.mark.parametrize("result", [None, float("nan"), "pass", [True], ek.Score(1, passed="no")])
def test_a_function_that_returns_no_score_is_an_error(result):
    assert run_scorer(lambda output: result, "a").status == "error"


def test_a_bare_number_is_recorded_without_a_verdict():
    assert run_scorer(lambda output: 0, "a").scores[0][1:3] == (0, None)
    assert run_scorer(lambda output: np.False_, "a").status == "fail"
    assert run_scorer(lambda output: ek.Score(0.2, True, "ok"), "a").scores[0][1:] == (
        0.2,
        True,
        "ok",
    )


def test_scorers_are_selected_per_case_and_skip_cases_without_their_columns():
    cases = [
        {"id": "both", "output": "a", "expected": "a"},
        {"id": "chosen", "output": "a", "expected": "b", "scorers": ["short"]},
        {"id": "no-expected", "output": "a"},
    ]
    length_scorer = ek.scorer(lambda text: len(text) < 5, name="short")
    run = ek.Suite(cases, ek.Recorded(), [ek.exact(), length_scorer]).run()
    assert [[score.scorer for score in trial.scores] for trial in run] == [
        ["exact", "short"],
        ["short"],
        ["short"],
    ]


@pytest.mark.parametrize(
    ("scorers", "case", "message"),
    [
        ([ek.exact()], {}, "No scorer checks 1 case: b"),
        ([ek.regex("a"), ek.contains()], {}, "contains checks no case"),
        ([ek.exact()], {"scorers": "exakt"}, "Did you mean 'exact'"),
        ([lambda output, expectd: True], {}, "Did you mean 'expected'"),
        ([lambda expcted: True], {}, "Did you mean 'expected'"),
        ([ek.exact], {}, r"ek.exact\(\)"),
        ([], {}, "at least one scorer"),
    ],
)
def test_a_scorer_configuration_that_would_pass_vacuously_is_rejected(scorers, case, message):
    cases = [{"id": "a", "input": "q", "expected": "a"}, {"id": "b", "input": "r", **case}]
    with pytest.raises(ek.ConfigError, match=message):
        ek.Suite(cases, str.upper, scorers)
