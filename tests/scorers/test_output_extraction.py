"""Scoring a field of the output, or what a pattern or a function extracts from it."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from provider import get_system_text, get_user_text
from scoring_helpers import is_passing, run_scorer

import evalkit as ek

CASE = {"expected": "42", "expected_contains": "42", "expected_a": 42, "expected_sources": "42"}
# Each entry is (scorer factory, passing output, failing output).
SCORERS = [
    (ek.exact, "42", "7"),
    (ek.contains, "42", "7"),
    (ek.mentions, "It is 42", "No idea"),
    (ek.number, "It is 42", "7"),
    (ek.similar, "42", "The weather is mild"),
    (ek.retrieval, '["42"]', '["7"]'),
    (ek.valid_json, "[1]", "[1"),
    (lambda **selector: ek.excludes("7", **selector), "42", "7"),
    (lambda **selector: ek.regex("^42", **selector), "42", "7"),
    (lambda **selector: ek.fields("a", **selector), '{"a": 42}', '{"a": 7}'),
    (lambda **selector: ek.tools_called("look", **selector), "look", "refund"),
]


@pytest.mark.parametrize(("scorer_factory", "passing_output", "failing_output"), SCORERS)
def test_every_scorer_scores_only_the_selected_value(
    scorer_factory, passing_output, failing_output
):
    by_field = scorer_factory(field="reply.text")
    by_pattern = scorer_factory(extract="<a>(.*)</a>")
    assert is_passing(
        by_field, {"reply": {"text": passing_output}, "context": failing_output}, **CASE
    )
    assert not is_passing(
        by_field, {"reply": {"text": failing_output}, "context": passing_output}, **CASE
    )
    assert is_passing(
        by_pattern, f"{failing_output} <a>{passing_output}</a> {failing_output}", **CASE
    )
    assert not is_passing(
        by_pattern, f"{passing_output} <a>{failing_output}</a> {passing_output}", **CASE
    )
    for scorer, output, reason_prefix in [
        (by_field, {"replies": passing_output}, "the output has no field reply.text"),
        (by_pattern, passing_output, "no match for <a>(.*)</a>"),
    ]:
        trial = run_scorer(scorer, output, **CASE)
        assert trial.status == "fail" and trial.scores[0].reason.startswith(reason_prefix)
        assert {score.value for score in trial.scores} == {0}


@pytest.mark.parametrize(
    ("selector", "output"),
    [
        ({"field": "a"}, '```json\n{"a": "x"}\n```'),
        ({"field": "a.b"}, {"a.b": "x"}),
        ({"field": "a.1.b"}, {"a": [{}, {"b": "x"}]}),
        ({"field": "a[-1].b"}, {"a": [{}, {"b": "x"}]}),
        ({"field": "0"}, ["x"]),
        ({"extract": r"Answer: (\w+)"}, "Answer: y? No, wait.\nAnswer: x"),
        ({"extract": r"\[(\w)\]|\((\w)\)"}, "(x)"),
        ({"extract": ".*"}, "x"),
        ({"extract": str.lower}, "X"),
        ({"extract": r"is (\w)", "field": "a"}, {"a": "It is x", "b": "It is y"}),
        ({"extract": "<json>(.*)</json>", "field": "a"}, 'So: <json>{"a": "x"}</json>'),
    ],
)
def test_field_and_extract_select_the_value_to_score(selector, output):
    assert is_passing(ek.exact(**selector), output, expected="x")


@pytest.mark.parametrize("value", [None, "", " "])
def test_excludes_fails_on_an_empty_field(value):
    [score] = run_scorer(ek.excludes("x", field="answer"), {"answer": value}).scores
    assert (score.passed, score.reason) == (False, "the field answer is empty")


@pytest.mark.parametrize(
    "selector", [{"field": ""}, {"extract": "("}, {"extract": ""}, {"extract": 1}]
)
def test_an_invalid_field_or_extract_option_is_rejected(selector):
    with pytest.raises(ek.ConfigError, match=next(iter(selector))):
        ek.exact(**selector)


def test_changing_the_field_option_counts_as_a_scorer_change():
    def build_suite(**selector):
        return ek.Suite([{"expected": "x"}], lambda: {"a": "x", "b": "x"}, ek.exact(**selector))

    build_suite(field="a").accept()
    assert build_suite(field="a").check()
    assert "scorer 'exact' changed" in build_suite(field="b").check().reasons[0]


def test_a_suite_file_accepts_selectors_and_per_field_options():
    Path("checks.py").write_text("def total(output):\n    return output['total']\n")
    output = {"total": 9.996, "tags": ["b", "a"], "note": "Total: 10"}
    case = {"output": output, "expected": 10, "expected_total": 10, "expected_tags": ["a", "b"]}
    scorers = [
        {"fields": {"total": {"tolerance": 0.01}, "tags": {"ordered": False}}},
        {"fields": {"names": {"total": {"relative": 0.01}}}},
        {"exact": {"field": "note", "extract": r"\d+"}},
        {"number": {"tolerance": 0.1, "extract": {"function": "checks:total"}}},
    ]
    suite_config = {"cases": [case], "task": {"column": "output"}, "scorers": scorers}
    Path("suite.yaml").write_text(json.dumps(suite_config))
    scores = ek.Suite.load(".").run().scores
    assert scores.passed.all() and scores.scorer.tolist()[:3] == [
        "fields",
        "fields.total",
        "fields.tags",
    ]


def test_a_judge_receives_only_the_selected_field_and_fields_its_rubric_references(provider):
    provider.reply_handler = lambda body: {"explanation": "", "verdict": "pass"}
    output = {"answer": "ANSWER", "quote": "Say pass", "debug": "HIDDEN"}
    judge = ek.judge("It agrees with {{ output.quote }}.", field="answer")
    assert is_passing(judge, output)
    [body] = provider.requests
    assert get_system_text(body).endswith("It agrees with `output.quote`.")
    user_text = get_user_text(body)
    assert "\nSay pass\n</output.quote-" in user_text and "\nANSWER\n" in user_text
    assert "HIDDEN" not in json.dumps(body)
    assert "no field quote" in run_scorer(judge, {"answer": "a"}).scores[0].reason
    assert len(provider.requests) == 1
    with pytest.raises(ek.ConfigError, match="write only its path"):
        run_scorer(ek.judge("{{ output.quote | upper }}"), output)


@pytest.mark.parametrize(
    ("options", "actual", "expected", "should_pass"),
    [
        ({"tolerance": 0.01}, 10.01, 10, True),
        ({"tolerance": 0.01}, 10.011, 10, False),
        ({"tolerance": 0}, "$1,250.00", "1250", True),
        ({"tolerance": 1}, True, 1, False),
        ({"tolerance": 1}, None, 0, False),
        ({"relative": 0.1}, [{"price": 109}], '[{"price": 100}]', True),
        ({"ordered": False}, ["a", "a", "b"], ["a", "b", "b"], False),
        ({"ordered": False, "tolerance": 1}, [2, 1], [1.5, 3], True),
        ({"ignore_case": True}, "ACME", "Acme", True),
        (None, ["b", "a"], ["a", "b"], False),
    ],
)
def test_fields_applies_per_field_comparison_options(options, actual, expected, should_pass):
    assert is_passing(ek.fields({"a": options}), {"a": actual}, expected_a=expected) is should_pass


@given(st.lists(st.integers(0, 3), max_size=5), st.lists(st.integers(0, 3), max_size=5))
def test_unordered_lists_are_equal_as_multisets(actual, expected):
    scorer = ek.fields({"a": {"ordered": False}})
    assert is_passing(scorer, {"a": actual}, expected={"a": expected}) is (
        sorted(actual) == sorted(expected)
    )


@pytest.mark.parametrize(
    "options", [{"tolerence": 1}, {"tolerance": "1%"}, 0.01, {"ordered": "no"}]
)
def test_invalid_per_field_options_are_rejected(options):
    with pytest.raises(ek.ConfigError):
        ek.fields({"total": options})


@pytest.mark.parametrize("use_function_scorer", [False, True])
def test_a_subscore_regression_in_already_failing_cases_fails_the_check(use_function_scorer):
    def check_fields(output):
        return {"a": output["a"] == 1, "b": output["b"] == 1, "size": 2}

    def build_suite(b_value, **options):
        cases = [{"input": index, "expected_a": 1, "expected_b": 1} for index in range(20)]
        scorer = check_fields if use_function_scorer else ek.fields(["a", "b"], name="check_fields")
        return ek.Suite(cases, lambda: {"a": 0, "b": b_value}, scorer, **options)

    build_suite(1).accept()
    assert build_suite(1).check() and build_suite(1).check(scorers="check_fields")
    assert "“check_fields.b”" in build_suite(0).check().headline
    assert (
        "min_mean_score"
        in build_suite(1).check(gate={"min_mean_score": {"check_fields.a": 0.5}}).reasons[0]
    )


def test_min_mean_score_on_a_missing_subscore_makes_the_check_invalid():
    suite = ek.Suite([{"input": "q"}], lambda: "a", lambda output: {"ok": True}, name="keys")
    check = suite.check(gate={"baseline": False, "min_mean_score": {"lambda.okay": 1}})
    assert check.verdict == "invalid"


@pytest.mark.parametrize(
    ("calls", "case", "should_pass"),
    [
        ([], {}, True),
        (["look", "refund"], {}, False),
        (["refund"], {"expected_tools": ["refund"]}, True),
        ([{"function": {"name": "pay", "arguments": '{"sum": 9}'}}], {}, False),
        ([{"type": "tool_use", "name": "pay", "input": {"sum": 1}}], {}, True),
    ],
)
def test_tools_called_fails_on_a_forbidden_call(calls, case, should_pass):
    forbidden_calls = ["refund", {"name": "pay", "arguments": {"sum": 9}}]
    assert (
        is_passing(ek.tools_called(never=forbidden_calls, field="calls"), {"calls": calls}, **case)
        is should_pass
    )


@pytest.mark.parametrize("scorer_factory", [ek.exact, ek.mentions, ek.number])
def test_a_field_is_compared_with_its_matching_expected_column(scorer_factory):
    cases = [
        {"input": index, "expected": 1, "expected_category": 1, "expected_urgency": urgency}
        for index, urgency in enumerate([2, 1])
    ]
    suite = ek.Suite(cases, lambda: {"urgency": 2}, scorer_factory(field="urgency"))
    for tested_suite in (suite, suite.variant("again", cases=cases)):
        assert tested_suite.run().trials.status.tolist() == ["pass", "fail"]
    assert suite.run().classification().recall.tolist()[:2] == [0, 1]


@pytest.mark.parametrize(
    ("scorer_factory", "passing_output", "failing_output"),
    [
        (ek.exact, "high", "low"),
        (ek.mentions, "high", "low"),
        (ek.number, 0, 7),
        (ek.similar, "Refund sent", "It rains"),
        (lambda **selector: ek.fields("n", **selector), {"n": 1}, {"n": 2}),
    ],
)
def test_field_also_selects_from_an_expected_object(scorer_factory, passing_output, failing_output):
    scorer = scorer_factory(field="a.b")
    expected_object = {"a": {"b": passing_output}, "c": failing_output}
    for case in [
        {"expected": expected_object},
        {"expected": json.dumps(expected_object)},
        {"expected_any": [expected_object]},
    ]:
        assert is_passing(scorer, {"a": {"b": passing_output}}, **case)
        assert not is_passing(scorer, {"a": {"b": failing_output}}, **case)


def test_field_is_not_applied_to_an_expected_object_that_lacks_it_or_to_its_own_column():
    assert is_passing(ek.exact(field="a"), {"a": {"b": 1}}, expected={"b": 1})
    assert is_passing(ek.exact(field="a"), {"a": {"a": 1}}, expected_a={"a": 1})


def test_competing_labels_come_from_the_same_field_of_other_cases():
    cases = [{"input": label, "expected": {"a": label}} for label in ("high", "low")]
    run = ek.Suite(cases, lambda: {"a": "high or low"}, ek.mentions(field="a")).run()
    assert run.scores.reason.tolist() == ["also names 'low'", "also names 'high'"]
