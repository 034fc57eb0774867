"""Tests of labelling through the public API: `Suite` and spreadsheet export and import."""

import json
from pathlib import Path

import pandas as pd
import pytest

import evalkit as ek

SECRET = "sk-ant-CANARY-42"
GATE = {"baseline": False, "min_judge_agreement": 0.9}


def make_reply_rows(**columns):
    """Return 40 recorded rows, 90% with the output "kind", each with the extra `columns`."""
    outputs = ["kind" if i % 10 else "rude" for i in range(40)]
    return [{"input": str(i), "output": text, **columns} for i, text in enumerate(outputs)]


def is_polite(output):
    return output == "kind"


def label_via_spreadsheet(run, **answers):
    run.export_labels("sheet.csv", size=40)
    sheet = pd.read_csv("sheet.csv")
    sheet.assign(passed=sheet.output == "kind", **answers).to_csv("filled.csv", index=False)
    run.import_labels("filled.csv", labeller="model")
    return sheet


def test_agreement_rule_applies_to_a_function_scorer():
    def make_gated_suite(scorer):
        return ek.Suite(make_reply_rows(), ek.Recorded(), ek.scorer(scorer, name="tone"), gate=GATE)

    assert make_gated_suite(is_polite).check().verdict == "invalid"
    label_via_spreadsheet(make_gated_suite(is_polite).run())
    assert make_gated_suite(is_polite).check()
    assert "does not beat chance" in make_gated_suite(lambda output: True).check().reasons[0]


def test_a_new_rubric_is_measured_on_the_recorded_outputs(provider):
    def build_judge_reply(body):
        passed = "Anything" in json.dumps(body) or "rude" not in json.dumps(body)
        return {"explanation": "So.", "verdict": "pass" if passed else "fail"}

    def make_gated_suite(rubric):
        return ek.Suite(
            make_reply_rows(), ek.Recorded(), [ek.judge(rubric), ek.regex(".")], gate=GATE
        )

    provider.reply_handler = build_judge_reply
    label_via_spreadsheet(make_gated_suite("It is kind.").run())
    assert make_gated_suite("It is warm.").check()
    assert make_gated_suite("Anything goes.").check().verdict == "regressed"
    assert "was skipped" in make_gated_suite("Anything goes.").check(scorers="regex").notes[0]


def test_per_case_scorers_column_does_not_invalidate_labels():
    sheet = label_via_spreadsheet(
        ek.Suite(make_reply_rows(scorers="is_polite"), ek.Recorded(), is_polite).run()
    )
    assert "scorers" not in sheet
    run = ek.Suite(make_reply_rows(), ek.Recorded(), is_polite).run()
    assert run.agreement().n == 40


@pytest.mark.parametrize("reopened", [False, True])
def test_no_credential_reaches_the_labels_or_the_sheet(reopened):
    def grade_output(output, policy):
        return output == "kind"

    rows = [row | {"input": f"{row['input']} {SECRET}"} for row in make_reply_rows(policy=SECRET)]
    run = ek.Suite(rows, ek.Recorded(), grade_output).run()
    label_via_spreadsheet(ek.load_run(run.id) if reopened else run, note=f"It leaks {SECRET}.")
    assert "CANARY" not in Path("sheet.csv").read_text() + Path("suite.labels.jsonl").read_text()
    assert run.agreement().n == ek.load_run(run.id).agreement().n == 40


def test_the_agreement_rule_is_skipped_with_the_labelled_scorer():
    label_via_spreadsheet(ek.Suite(make_reply_rows(), ek.Recorded(), is_polite).run())
    suite = ek.Suite(make_reply_rows(), ek.Recorded(), [is_polite, ek.regex(".")], gate=GATE)
    assert "was skipped" in suite.check(scorers="regex").notes[0]


def test_five_agreeing_labels_do_not_pass_the_gate():
    suite = ek.Suite(
        make_reply_rows(), ek.Recorded(), is_polite, gate=GATE | {"min_judge_agreement": 0.95}
    )
    session = ek.label(suite.run(), labeller="model").session
    for _ in range(5):
        session.answer(is_polite(session.current.output))
    check = suite.check()
    assert (check.verdict, "more labels" in check.reasons[0]) == ("invalid", True)


@pytest.mark.parametrize("column", ["input", "question"])
@pytest.mark.parametrize("with_ids", [False, True])
def test_unnamed_suites_in_one_directory_count_only_their_own_labels(column, with_ids):
    def make_suite(topic, scorer=is_polite):
        rows = [
            {"id": row["input"] if with_ids else None, "output": row["output"]}
            | {column: f"{topic} {row['input']}"}
            for row in make_reply_rows()[:20]
        ]
        return ek.Suite(rows, ek.Recorded(), ek.scorer(scorer, name="tone"))

    def label_all_as_passing(run):
        session = ek.label(run, labeller="model").session
        while session.current:
            session.answer(True)

    first_run, second_run = make_suite("refund").run(), make_suite("login").run()
    label_all_as_passing(first_run)
    with pytest.raises(ek.ConfigError, match="no labels yet"):
        second_run.agreement()
    label_all_as_passing(second_run)
    assert first_run.agreement().n == second_run.agreement().n == 20
    assert make_suite("login").run(only=list(second_run.cases.id[:3])).agreement().n == 20
    assert make_suite("login", lambda output: True).rejudge() == 20
    assert not first_run.agreement().stale


def test_named_suite_keeps_the_labels_of_removed_cases():
    label_via_spreadsheet(ek.Suite(make_reply_rows(), ek.Recorded(), is_polite, name="logs").run())
    current_rows = [{"input": "new", "output": "kind"}]
    assert ek.Suite(current_rows, ek.Recorded(), is_polite, name="logs").run().agreement().n == 40
