"""Tests for existing labels after the judge's rubric changes."""

import json
from pathlib import Path

import pytest
from provider import get_system_text, get_user_text

import evalkit as ek

ROWS = [{"input": f"q{i}", "output": "kind" if i % 4 else "rude"} for i in range(20)]
LABELS_PATH = Path("s.labels.jsonl")


@pytest.fixture(autouse=True)
def mock_judge(provider):
    """Score "kind" outputs highest and others lowest, unless the rubric contains "Anything"."""

    def build_judge_reply(body):
        scale = body["output_config"]["format"]["schema"]["properties"]["tone"]["enum"]
        is_acceptable = "kind" in get_user_text(body) or "Anything" in get_system_text(body)
        score = max(scale) if is_acceptable else min(scale)
        return {"explanation": "So.", "tone": score, "facts": score}

    provider.reply_handler = build_judge_reply


def make_suite(scale=(0, 2), pass_at=4, rubric="Be kind."):
    scorer = ek.judge(rubric, criteria={"tone": scale, "facts": scale}, pass_at=pass_at)
    return ek.Suite(ROWS, ek.Recorded(), scorer, name="s")


def label_run(run):
    session = ek.label(run, labeller="model").session
    while card := session.current:
        session.answer(criteria=dict.fromkeys(["tone", "facts"], 2 if card.output == "kind" else 0))
    return run


@pytest.mark.parametrize(
    ("scale", "pass_at", "criteria_compared"),
    [((1, 3), 6, True), ((0, 2), 1, True), ((0, 10), 15, False)],
)
def test_labels_keep_their_verdicts_on_any_scale(scale, pass_at, criteria_compared):
    label_run(make_suite().run())
    original_text = LABELS_PATH.read_text()
    record = make_suite(scale, pass_at).run().agreement()
    assert (record.agreement, record.corrected.rate) == (1, pytest.approx(0.75))
    assert record.summary("criterion").agreement.tolist() == ([1, 1] if criteria_compared else [])
    assert ("given on another scale" in record._repr_html_()) != criteria_compared
    assert LABELS_PATH.read_text() == original_text


def test_lowering_pass_at_does_not_change_human_verdicts():
    label_run(make_suite().run())
    assert make_suite(pass_at=0).run().agreement().agreement == 0.75


def test_labels_without_scales_are_compared_only_if_scores_are_in_range():
    label_run(make_suite().run())
    labels = [json.loads(line) for line in LABELS_PATH.read_text().splitlines()]
    for label in labels:
        del label["scales"]
    LABELS_PATH.write_text("\n".join(map(json.dumps, labels)))
    assert list(make_suite(rubric="Be warm.").run().agreement().criteria) == ["tone", "facts"]
    record = make_suite((1, 3), 6).run().agreement()
    assert (record.agreement, record.criteria, record.off_scale) == (1, {}, 20)


@pytest.mark.parametrize(("scale", "expected_scores"), [((1, 3), {3, 1}), ((0, 10), set())])
def test_adding_a_note_under_a_new_scale_preserves_the_stored_scores(scale, expected_scores):
    first_run = label_run(make_suite().run())
    session = ek.label(make_suite(scale, 6).run(), labeller="model").session
    displayed_scores = set()
    for _ in ROWS:
        session.back()
    while card := session.current:
        displayed_scores.update(card.label.criteria.values())
        session.answer(card.label.passed, card.label.criteria, "Read again.")
    assert displayed_scores == expected_scores
    assert first_run.agreement().summary("criterion").agreement.tolist() == [1, 1]


def test_rejudge_reports_agreement_before_and_after_and_marks_the_old_run_stale():
    old_run = label_run(make_suite().run())
    edited_suite = make_suite(rubric="Anything goes.")
    rejudged = edited_suite.rejudge()
    assert (rejudged, str(rejudged), f"{rejudged}", json.dumps(rejudged)) == (20, "20", "20", "20")
    assert (rejudged.before["judge"].agreement, rejudged.after["judge"].agreement) == (1, 0.75)
    assert all(figure in rejudged._repr_html_() for figure in ("100%", "75%"))

    record = old_run.agreement()
    assert (record.agreement, record.stale) == (1, True)
    assert "Run the suite again" in record._repr_html_()
    assert not edited_suite.run().agreement().stale
    second_result = edited_suite.rejudge()
    assert (second_result, second_result.changes, second_result.after["judge"].agreement) == (
        0,
        [],
        0.75,
    )
    make_suite().rejudge()
    assert not old_run.agreement().stale


def test_cli_reports_agreement_before_and_after_staleness_and_ties(evalkit):
    def write_suite(rubric):
        judge = {"rubric": rubric, "criteria": {"tone": [0, 2], "facts": [0, 2]}, "pass_at": 4}
        content = {"name": "s", "cases": ROWS, "task": {"column": "output"}}
        Path("suite.yaml").write_text(json.dumps(content | {"scorers": [{"judge": judge}]}))

    write_suite("Be kind.")
    run = label_run(ek.Suite.load(".").run(id="old"))
    write_suite("Anything goes.")
    stdout = " ".join(evalkit("rejudge", ".").stdout.split())
    assert "Judged 20 labelled outputs again." in stdout
    assert "agreement 1.00 (0.84 to 1.00) 0.75 (0.53 to 0.89)" in stdout

    second_session = ek.label(run, labeller="other").session
    case_id = second_session.answer(second_session.current.output == "rude").case_id
    stdout = " ".join(evalkit("agreement", "old").stdout.split())
    assert all(part in stdout for part in ("Stale", "evenly split on 1", case_id, "tie"))
