from dataclasses import replace

import pytest
from pydantic import TypeAdapter

from evalkit.errors import ConfigError, EvalkitError
from evalkit.labels.agreement import Agreement
from evalkit.labels.agreement_rule import evaluate_agreement_rule
from evalkit.labels.judge_agreement import compute_run_agreement
from evalkit.labels.rejudging import rejudge_stale_labels
from evalkit.labels.session import LabelSession
from evalkit.records.run import ScoreRow

JUDGE_VERDICTS = [index % 10 > 0 for index in range(400)]  # 90% pass rate
HUMAN_VERDICTS = [index % 10 > 2 for index in range(400)]  # 70% pass rate


def is_in_interval(corrected, true_rate):
    return corrected.low <= true_rate <= corrected.high


@pytest.mark.parametrize("max_labels", [10, 23, 40])
def test_weights_correct_for_oversampling_at_any_label_count(make_run, label_sample, max_labels):
    run = make_run(JUDGE_VERDICTS)
    label_sample(run, [True] * 400, max_labels=max_labels)
    record = compute_run_agreement(run)
    assert record.counts["pass"]["fail"] / max_labels > 0.15
    assert (record.n, record.agreement, record.tpr) == pytest.approx((max_labels, 0.9, 0.9))
    assert (record.judge_rate, record.corrected.rate) == pytest.approx((0.9, 1))
    assert record.corrected.rough


def test_fully_labelled_run_reports_human_pass_rate_including_task_errors(make_run, label_sample):
    run = make_run([True, True, False, False, None], repetitions=2)
    for trial in run.trials[-2:]:
        trial.output, trial.scores = None, []
    label_sample(run, [True, False, True, True, True])
    record = compute_run_agreement(run)
    corrected = record.corrected
    assert (corrected.low, corrected.rate, corrected.high) == pytest.approx((0.6, 0.6, 0.6))
    assert not corrected.rough
    assert "The task gave an error on 2 of 10 trials" in record._repr_html_()


def test_judge_errors_are_reported_and_widen_the_interval(make_run, label_sample):
    human_verdicts = [index % 8 < 6 for index in range(40)]
    run = make_run([passed if index % 2 else None for index, passed in enumerate(human_verdicts)])
    label_sample(run, human_verdicts)
    record = compute_run_agreement(run)
    corrected = record.corrected
    assert (corrected.low, corrected.rate, corrected.high) == pytest.approx((0.375, 0.75, 0.875))
    assert "The judge gave an error on 20 of 40 trials" in record._repr_html_()
    assert "every output is labelled" not in record._repr_html_()
    assert "20 errored trials" in repr(record)
    assert record.labels_needed(0.6) == 0
    with pytest.raises(ConfigError, match="errors alone make the interval 50% wide"):
        record.labels_needed(0.4)


def test_carried_over_interval_accounts_for_judge_errors(make_run, label_sample):
    label_sample(make_run(HUMAN_VERDICTS), HUMAN_VERDICTS, size=60)
    later_run = make_run(HUMAN_VERDICTS[:200] + [None] * 200, output="other {}".format)
    corrected = compute_run_agreement(later_run).corrected
    assert (corrected.carried_over, corrected.rate) == (True, pytest.approx(0.7))
    assert corrected.low < 0.35 < 0.85 < corrected.high


def test_judge_error_in_only_one_repetition_does_not_widen_the_interval(make_run, label_sample):
    run = make_run([True, False], repetitions=2)
    run.trials[0].scores = [ScoreRow("judge", None, None, "timeout")]
    label_sample(run, [True, False])
    corrected = compute_run_agreement(run).corrected
    assert (corrected.low, corrected.high) == pytest.approx((0.5, 0.5))


def test_incomplete_run_reports_the_missing_trial_count(make_run, label_sample):
    run = make_run(HUMAN_VERDICTS[:30])
    del run.trials[20:]
    label_sample(run, HUMAN_VERDICTS)
    assert compute_run_agreement(run).caveats == [
        "The run is incomplete: the pass rates leave out 10 trials."
    ]


def test_labels_needed_achieves_the_requested_interval_width(make_run, label_sample):
    run = make_run(JUDGE_VERDICTS)
    label_sample(run, HUMAN_VERDICTS, size=60)
    extra_label_count = compute_run_agreement(run).labels_needed(0.15)
    label_sample(run, HUMAN_VERDICTS, size=60 + extra_label_count)
    record = compute_run_agreement(run)
    assert record.corrected.high - record.corrected.low == pytest.approx(0.15, abs=0.025)
    assert is_in_interval(record.corrected, 0.7)
    assert not record.corrected.rough
    assert record.labels_needed(0.5) == 0


def test_agreement_breakdowns_by_category_criterion_and_labeller(make_run, label_sample):
    run = make_run([True, True, False, False], criteria=True, output=lambda i: f"\ud83d {i}")
    session = LabelSession(run, labeller="a")
    while card := session.current:
        score = 2 * (card.case_id == "0")
        session.answer(criteria={"facts": score, "tone": 2}, note=f"note {card.case_id}")
    label_sample(run, [True, False, False, True], "b")
    record = compute_run_agreement(run)
    assert record.summary("category").agreement.tolist() == [1, 0]
    assert record.summary("criterion").agreement.tolist() == [0.75, 0.5]
    assert record.summary("people").iloc[0, :3].tolist() == ["a vs b", 4, 0.75]
    disagreements = record.disagreements[["case_id", "human", "reason", "note"]]
    assert disagreements.values.tolist() == [["1", False, "because 1", "note 1"]]
    adapter = TypeAdapter(Agreement)
    assert adapter.validate_json(adapter.dump_json(record)) == record

    for singular, plural in [("category", "categories"), ("criterion", "criteria")]:
        assert record.summary(by=plural).equals(record.summary(by=singular))
        assert record.plot(singular) == record.plot(plural)
    assert "by people" in record.plot("people").layout.title.text
    with pytest.raises(ConfigError, match="Did you mean 'category'"):
        record.summary(by="catgory")


@pytest.mark.parametrize("last_labeller", ["a", "b"])
def test_tie_does_not_depend_on_which_labeller_saved_last(make_run, label_sample, last_labeller):
    judge_verdicts = [True, True, False, False]
    run = make_run(judge_verdicts)
    label_sample(run, judge_verdicts, "a")
    label_sample(run, [False, True, False, False], "b")
    session = LabelSession(run, labeller=last_labeller)
    for _ in judge_verdicts:
        session.back()
    while card := session.current:
        session.answer(card.label.passed, note="I am sure.")
    record = compute_run_agreement(run)
    assert (record.n, record.ties, record.agreement) == (3, 1, 1)
    assert record.corrected.rate == pytest.approx(1.5 / 4)
    assert "1 tie" in repr(record)
    assert "evenly split on 1 more output" in record._repr_html_()
    columns = ["case_id", "tie", "passed_by", "failed_by", "note"]
    assert record.splits[columns].values.tolist() == [["0", True, "a", "b", "I am sure."]]

    label_sample(run, [False, True, False, False], "c")
    record = compute_run_agreement(run)
    assert (record.n, record.ties, record.agreement) == (4, 0, 0.75)
    assert record.splits[["tie", "failed_by"]].values.tolist() == [[False, "b, c"]]


def test_agreement_is_undefined_when_every_output_is_tied(make_run):
    run = make_run([True, False], criteria=True)
    for labeller, score in [("a", 0), ("b", 2)]:
        session = LabelSession(run, labeller=labeller)
        while session.current:
            session.answer(criteria={"facts": score, "tone": 2})
    record = compute_run_agreement(run)
    assert (record.n, record.ties, record.agreement) == (0, 2, None)
    assert list(record.criteria) == ["tone"]
    assert "2 ties" in record._repr_html_()
    assert record.plot().layout.title.text
    outcome, [reason] = evaluate_agreement_rule(run, 0.5)
    assert (outcome, "evenly split" in reason) == ("invalid", True)


def test_a_single_scale_is_compared_with_the_judges_total(make_run):
    run = make_run([True, False, True])
    scale = {"score": dict.fromkeys(range(5), "")}
    run.setup.scorers["judge"] = replace(run.setup.scorers["judge"], criteria=scale, pass_at=3)
    session = LabelSession(run, labeller="a")
    while card := session.current:
        session.answer(criteria={"score": 1 if card.case_id == "1" else 4})
    score = compute_run_agreement(run).criteria["score"]
    assert (score.agreement, score.tau) == pytest.approx((2 / 3, 1))


def test_new_rubric_on_the_same_outputs_keeps_the_sampling_weights(make_run, label_sample):
    label_sample(make_run(JUDGE_VERDICTS), JUDGE_VERDICTS)
    record = compute_run_agreement(make_run([True] * 400, rubric="v2"))
    assert not record.stale
    assert (record.agreement, record.corrected.rate) == pytest.approx((0.9, 0.9), abs=0.01)


def test_labels_added_under_each_new_rubric_count_as_one_sample(make_run, label_sample):
    label_sample(make_run(JUDGE_VERDICTS), HUMAN_VERDICTS, size=20)
    added_indices = label_sample(make_run(HUMAN_VERDICTS, rubric="v2"), HUMAN_VERDICTS, size=120)
    record = compute_run_agreement(make_run([True] * 400, rubric="v3"))
    assert record.n == record.corrected.labels == 20 + len(added_indices) < 130
    assert record.agreement == pytest.approx(0.7, abs=0.02)
    assert record.strata[0].labelled > 100


def test_a_later_run_reuses_the_labels_of_unchanged_outputs(make_run, label_sample):
    label_sample(make_run(JUDGE_VERDICTS), JUDGE_VERDICTS, size=80)
    human_verdicts = [passed and index % 4 > 0 for index, passed in enumerate(JUDGE_VERDICTS)]
    later_run = make_run(JUDGE_VERDICTS, output=lambda i: f"reply {i}" if i % 4 else "worse")
    labelled_indices = label_sample(later_run, human_verdicts, size=80)
    corrected = compute_run_agreement(later_run).corrected
    assert len(labelled_indices) < 40
    assert corrected.labels >= 80
    assert is_in_interval(corrected, 0.7)
    assert corrected.high < 0.85
    assert not corrected.carried_over


def test_error_rates_are_carried_over_from_labels_on_other_outputs(make_run, label_sample):
    # The judge has TPR 1.0 and TNR 0.5. The true failure rate rises from 20% to 60%.
    label_sample(make_run(JUDGE_VERDICTS), [index % 10 > 1 for index in range(400)], size=200)
    later_run = make_run([index % 10 > 2 for index in range(400)], output="other {}".format)
    initial_record = compute_run_agreement(later_run)
    assert initial_record.corrected.carried_over
    assert initial_record.corrected.rough
    assert is_in_interval(initial_record.corrected, 0.4)
    label_sample(later_run, [False] * 400, max_labels=1)
    assert compute_run_agreement(later_run).agreement == pytest.approx(
        initial_record.agreement, abs=0.01
    )


def test_rubric_change_makes_labels_stale_until_rejudged(make_run, label_sample):
    human_verdicts = HUMAN_VERDICTS[:30]
    label_sample(make_run(human_verdicts), human_verdicts, size=30)
    label_sample(make_run(human_verdicts), human_verdicts, "b", max_labels=3)
    later_run = make_run(human_verdicts, output="other {}".format, rubric="v2")
    record = compute_run_agreement(later_run)
    assert (record.stale, record.corrected) == (True, None)
    outcome, [reason] = evaluate_agreement_rule(later_run, 0.5)
    assert outcome == "invalid"
    assert "evalkit rejudge SUITE" in reason

    calls = []

    def judge_outputs(scorer, outputs):
        calls.append(outputs)
        failing_case_id = "7" if len(calls) == 1 else None
        passing_row = ScoreRow("judge", 1, True, "new")
        error_row = ScoreRow("judge", None, None, "timeout")
        rows = [error_row if case["id"] == failing_case_id else passing_row for case, *_ in outputs]
        trials = [replace(later_run.trials[0], scores=[row]) for row in rows]
        return replace(later_run, trials=trials)

    with pytest.raises(EvalkitError, match=r"1 of 30 labelled outputs.*case 7: timeout"):
        rejudge_stale_labels(later_run, judge_outputs)
    assert compute_run_agreement(later_run).stale
    assert [rejudge_stale_labels(later_run, judge_outputs) for _ in range(2)] == [1, 0]
    case = {"id": "7", "input": "question 7", "category": "odd", "expected": "fact 7"}
    assert calls[1:] == [[(case, "reply 7", False, [])]]
    record = compute_run_agreement(later_run)
    assert (record.stale, record.agreement) == (False, pytest.approx(0.7))
