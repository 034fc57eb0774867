"""Tests for adding labelled log rows to a suite as cases."""

import json
from pathlib import Path

import pandas as pd
import pytest

import evalkit as ek
from evalkit.cases import read_cases, write_table

LABELS_PATH = "log.labels.jsonl"


def accept_any_output(output):
    return True


def label_log(rows, failing_replies=(), labeller="a", note=""):
    """Label every row of a log, failing those whose reply is in `failing_replies`."""
    run = ek.Suite(rows, ek.Recorded("reply"), accept_any_output, name="log").run()
    session = ek.label(run, labeller=labeller).session
    while card := session.current:
        failed = card.output in failing_replies
        session.answer(not failed, note=note if failed else "")
    return run


def make_log_rows(column="input", row_count=4, **extra_columns):
    return [{column: f"q{i}", "reply": f"a{i}", **extra_columns} for i in range(row_count)]


def make_target_suite(
    task=lambda input: "a",
    scorers=accept_any_output,
    file="cases.jsonl",
    first_case=None,
    **options,
):
    if not Path(file).exists():
        first_case = first_case or {"input": "first", "expected": "a"}
        if file.endswith(".yaml"):
            Path(file).write_text(json.dumps([first_case]))
        else:
            write_table(pd.DataFrame([first_case]), file)
    return ek.Suite(file, task, scorers, **options)


def read_expected_by_input(file="cases.jsonl"):
    """Return the expected value of each added case by input, skipping the initial case."""
    return {case["input"]: case.get("expected") for case in read_cases(file)[1:]}


def test_output_becomes_expected_only_if_no_labeller_failed_it():
    rows = [*make_log_rows(), {"input": "q4", "reply": {"n": 4}}]
    label_log(rows, ["a1"], note="Rude.")
    label_log(rows, ["a1", "a2"], "b", note="Wrong.")
    added = make_target_suite().add(LABELS_PATH).added
    assert read_expected_by_input() == {
        "q0": "a0",
        "q1": None,
        "q2": None,
        "q3": "a3",
        "q4": {"n": 4},
    }
    notes = {case["input"]: case["notes"] for case in added if "notes" in case}
    assert notes == {"q1": "Rude.; Wrong.", "q2": "Wrong."}


@pytest.mark.parametrize("file", ["cases.jsonl", "cases.csv", "cases.yaml"])
def test_expected_value_is_cleared_when_the_output_is_later_failed(file):
    suite = make_target_suite(file=file)
    label_log(make_log_rows())
    suite.add(LABELS_PATH)
    label_log(
        [*make_log_rows(), {"input": "q2", "reply": "better"}], ["a1", "a2"], "b", note="Wrong."
    )
    with pytest.warns(
        UserWarning, match="expected an output that is labelled as a failure"
    ) as caught:
        assert suite.add(LABELS_PATH).added == []
    assert len(caught) == 2
    assert read_expected_by_input(file) == {"q0": "a0", "q1": None, "q2": "better", "q3": "a3"}
    assert [case.get("notes") for case in read_cases(file)].count("Wrong.") == 2


def test_case_with_cleared_expected_value_is_removed_and_not_added_again():
    label_log(make_log_rows())
    make_target_suite(scorers=ek.exact()).add(LABELS_PATH)
    label_log(make_log_rows(), ["a1", "a2"], "b")
    with pytest.warns(UserWarning) as caught:
        make_target_suite(scorers=ek.exact()).add(LABELS_PATH)
    assert ["is removed" in str(warning.message) for warning in caught] == [True, True, False]
    with pytest.warns(UserWarning, match="Skipped 2 labelled inputs"):
        make_target_suite(scorers=ek.exact()).add(LABELS_PATH)
    assert read_expected_by_input() == {"q0": "a0", "q3": "a3"}


def test_expected_value_with_no_failing_label_is_unchanged():
    label_log([{"input": "first", "reply": "A"}, {"input": "first", "reply": "b"}], ["A"])
    suite = make_target_suite()
    original_text = Path("cases.jsonl").read_text()
    suite.add(LABELS_PATH)
    assert Path("cases.jsonl").read_text() == original_text


@pytest.mark.parametrize(
    "variant_fields", [{"input": "q "}, {"reply": "a "}, {"input": " q", "reply": "a\n"}]
)
@pytest.mark.parametrize("failed_case_id", ["plain", "spaced"])
def test_failing_label_applies_to_rows_that_differ_only_in_whitespace(
    variant_fields, failed_case_id
):
    row = {"id": "plain", "input": "q", "reply": "a"}
    run = ek.Suite(
        [row, row | variant_fields | {"id": "spaced"}],
        ek.Recorded("reply"),
        accept_any_output,
        name="log",
    )
    session = ek.label(run.run(), labeller="a").session
    while card := session.current:
        session.answer(card.case_id != failed_case_id)
    make_target_suite().add(LABELS_PATH)
    assert list(read_expected_by_input().values()) == [None]


@pytest.mark.parametrize("pruned", [False, True])
def test_log_with_a_question_column_yields_complete_cases(pruned):
    run = label_log(make_log_rows("question", 20, email="me@example.com"))
    assert ek.label(run, labeller="b").session.current.input.startswith("q")
    if pruned:
        ek.prune(0)
    make_target_suite().add(LABELS_PATH)
    assert read_expected_by_input() == {f"q{i}": f"a{i}" for i in range(20)}
    assert "example.com" not in Path(LABELS_PATH).read_text() + Path("cases.jsonl").read_text()


def test_column_required_only_by_the_target_is_copied_from_the_log_run():
    label_log(make_log_rows(row_count=20, policy="Be kind.", email="me@example.com"))
    first_case = {"input": "first", "policy": "Be brief."}
    added = (
        make_target_suite(lambda input, policy: policy.upper(), first_case=first_case)
        .add(LABELS_PATH)
        .added
    )
    assert [sorted(case) for case in added] == [["expected", "id", "input", "policy"]] * 20
    assert make_target_suite(lambda input, policy: policy.upper()).run().totals["errors"] == 0


def test_added_cases_use_the_column_names_of_the_target_suite():
    label_log(make_log_rows("customer_says"))
    first_case = {"customer_says": "first", "said": "a"}
    suite = make_target_suite(
        ek.Recorded("said"), first_case=first_case, columns={"input": "customer_says"}
    )
    added = suite.add(LABELS_PATH).added
    assert sorted((case["input"], case["said"]) for case in added)[0] == ("q0", "a0")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (make_log_rows(), "reads the column policy, but case .* has only id, input and reply"),
        (
            make_log_rows("customer_says", policy="p"),
            "reads the column input, but .* customer_says",
        ),
    ],
)
def test_column_missing_from_the_log_is_reported_and_nothing_is_added(rows, message):
    label_log(rows)
    suite = make_target_suite(
        lambda input, policy: "", first_case={"input": "first", "policy": "p"}
    )
    with pytest.raises(ek.DataError, match=message):
        suite.add(LABELS_PATH)
    assert read_expected_by_input() == {}


def test_cases_from_dicts_and_feedback_files_must_have_required_columns():
    suite = make_target_suite(
        lambda input, policy: "", first_case={"input": "first", "policy": "p"}
    )
    Path("feedback.csv").write_text("input,vote\nq,down\n")
    for source in ({"input": "q"}, "feedback.csv"):
        with pytest.raises(ek.DataError, match="New case 1 has no column policy"):
            suite.add(source)
    Path("feedback.csv").write_text("input,policy,vote\nq,,down\n")
    assert len(suite.add("feedback.csv").added + suite.add({"input": "r", "Policy": ""}).added) == 2


def test_a_labels_file_that_is_missing_or_empty_is_an_error():
    with pytest.raises(ek.DataError, match=f"{LABELS_PATH}: there is no such file"):
        make_target_suite().add(LABELS_PATH)
    Path(LABELS_PATH).touch()
    with pytest.raises(ek.DataError, match="holds no labels"):
        make_target_suite().add(LABELS_PATH)


@pytest.mark.parametrize(
    ("file", "text"), [("c.jsonl", ""), ("c.csv", "input,expected\n"), ("c.yaml", "cases: []\n")]
)
@pytest.mark.parametrize(
    "source",
    [["--input", "q0", "--expected", "a0", "--set", "policy=p"], ["feedback.csv"], [LABELS_PATH]],
)
def test_the_first_cases_can_be_added_to_an_empty_file(evalkit, file, text, source):
    Path(file).write_text(text)
    Path("suite.yaml").write_text(
        f"cases: {file}\nscorers: [exact]\n"
        "task: {model: claude-haiku-5-5, system: 'Follow {{ policy }}'}\n"
    )
    Path("feedback.csv").write_text("question,correction,policy,email,vote\nq0,a0,p,e,down\n")
    label_log(make_log_rows("question", 1, policy="p", email="e"))
    assert "Added 1 case" in evalkit("add", ".", *source).stdout
    [case] = ek.Suite.load(".").cases.drop(columns="id").to_dict("records")
    assert case == {"input": "q0", "expected": "a0", "policy": "p"}
