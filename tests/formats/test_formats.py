"""Files in every released format must load without data loss.

Never modify the samples in `v*/`. Add a directory for each new format version.
"""

import json
from pathlib import Path

import pytest

import evalkit as ek


@pytest.fixture
def v1_suite(open_sample):
    return open_sample("v1")


@pytest.fixture
def v1_custom_suite(open_sample):
    """A format 1 suite with custom functions, whose store contains workbench attempts."""
    return open_sample("v1/own")


def test_format_1_runs_and_checks_load(v1_suite):
    run = ek.load_run("accepted")
    assert run.trials.status.tolist() == ["pass", "pass", "fail", "fail"]
    assert (run.trials.input[0], run.trials.output[0]) == ("Où?", "here")
    assert run.scores.scorer.tolist()[:3] == ["exact", "manner", "manner.tone"]
    assert run.totals["spent_usd"] == pytest.approx(ek.list_runs().spent_usd[0])
    assert ek.load_report("checked").check.comparison.cases.change.tolist() == ["same", "same"]


def test_format_1_baseline_is_not_stale(v1_suite, provider):
    provider.reply_handler = lambda body: (
        {"explanation": "", "tone": 1} if "output_config" in body else "here"
    )
    check = ek.Suite.load(".").check()
    assert check, check
    assert check.comparison.cases.before.tolist() == [1, 0]


def test_format_1_labels_load(v1_suite):
    agreement = ek.load_run("checked").agreement()
    assert (agreement.n, agreement.agreement, agreement.stale) == (2, 0.5, False)


@pytest.mark.parametrize("source", ["own.report.json.gz", "blocked"])
def test_format_1_report_loads_from_a_file_or_the_store(v1_custom_suite, source):
    report = ek.load_report(source)
    check = report.check
    assert (check.verdict, check.regressed_categories) == ("regressed", ["billing"])
    assert check.comparison.cases.change.tolist() == ["broken"] * 3 + ["same"] * 3
    assert check.comparison.variants.pass_rate.tolist() == pytest.approx([5 / 6, 2 / 6])
    assert (len(check.retries), check.blame().edits[0].after) == (24, "billing: payment")
    assert "Typos go to the writers." in check._repr_html_()
    assert report.history.run_id.tolist()[:3] == ["first", "second", "labelled"]
    agreement = report.agreements["right_team"]
    assert (agreement.n, agreement.confusion.to_numpy().sum(), agreement.stale) == (6, 6, False)
    assert len(agreement.summary(by="category")) == 2


def test_format_1_attempts_load(v1_custom_suite):
    attempts = ek.Iteration(v1_custom_suite).attempts
    assert [(number, attempt.cases) for number, attempt in attempts.items()] == [
        (1, "all"),
        (2, "category=bug"),
    ]


def test_format_1_baseline_and_labels_are_valid_until_a_custom_scorer_changes(v1_custom_suite):
    v1_custom_suite.accept()
    assert v1_custom_suite.rejudge() == 6
    assert v1_custom_suite.check().verdict == "pass"
    assert v1_custom_suite.variant("bad", prompt="billing: payment").check().verdict == "regressed"
    assert v1_custom_suite.run().agreement("right_team").disagreements.case_id.tolist() == ["a"]
    assert not v1_custom_suite.run().agreement("right_team").stale
    Path("checks.py").write_text(Path("checks.py").read_text().replace("== expected", "!= ''"))
    assert "stale" in ek.Suite.load(".").check().reasons[0]


def test_format_1_store_accepts_long_texts_and_preserves_existing_runs(v1_suite):
    before = ek.load_run("accepted").trials
    ek.prune(10_000)
    run = ek.Suite([{"input": "a", "expected": "b"}], lambda input: input * 9000, ek.exact()).run()
    assert ek.load_run(run.id).trials.output[0] == "a" * 9000
    assert ek.load_run("accepted").trials.equals(before)


@pytest.mark.parametrize("source", ["own.report.json.gz", "blocked"])
def test_format_2_check_and_baseline_load(open_sample, source):
    suite = open_sample("v2/own")
    check = ek.load_report(source).check
    assert (check.verdict, check.regressed_categories) == ("regressed", ["billing"])
    assert check.comparison.cases.change.tolist() == ["broken"] * 3 + ["same"] * 3
    assert check.comparison.cases.input.tolist()[:3] == ["refund", "invoice", "charge"]
    assert set(check.retries.case_id[check.retries.status == "fail"]) >= {"a", "b", "c"}
    assert check.blame().edits[0].after == "billing: payment"
    suite.accept()
    assert suite.check().verdict == "pass"


@pytest.mark.parametrize("sample", ["v1/own", "v2/own"])
def test_a_released_baseline_of_a_function_scorer_needs_one_accept(open_sample, sample):
    suite = open_sample(sample)
    assert "'right_team' changed, or dates from evalkit 0.2" in suite.check().reasons[0]
    released_baseline = Path("own.baseline.jsonl").read_bytes()
    prompt = Path("prompt.md").read_text()
    Path("prompt.md").write_text("billing: payment")
    with pytest.raises(ek.BaselineError, match="This is a regression"):
        ek.Suite.load(".").accept()
    assert Path("own.baseline.jsonl").read_bytes() == released_baseline
    Path("prompt.md").write_text(prompt)
    ek.Suite.load(".").accept()
    assert ek.Suite.load(".").check().verdict == "pass"


@pytest.mark.parametrize("sample", ["v1/own", "v2/labelled"])
def test_released_labels_of_a_function_scorer_still_count(open_sample, sample):
    suite = open_sample("v1/own" if sample == "v1/own" else "v2/own")
    labels = (Path(__file__).parent / sample / "own.labels.jsonl").read_bytes()
    Path("own.labels.jsonl").write_bytes(labels)
    agreement = suite.run().agreement("right_team")
    assert (agreement.n, agreement.stale) == (6, False)  # this run scored the same outputs
    other_run = suite.variant("other", prompt="other: refund invoice charge crash").run()
    agreement = other_run.agreement("right_team")
    assert (agreement.n, agreement.stale) == (6, True)
    assert suite.rejudge() == 6
    assert not suite.variant("other", prompt="other: refund").run().agreement("right_team").stale


@pytest.mark.parametrize("source", ["long.report.json.gz", "blocked"])
def test_format_2_frames_match_those_saved_at_release(open_sample, source):
    """The sample has a long output, an error, and a check whose tables are stored by column."""
    open_sample("v2/long")
    check = ek.load_report(source).check
    frames = {
        "trials": check.run.trials,
        "scores": check.run.scores,
        "retries": check.retries,
        "cases": check.comparison.cases,
    }
    actual = {
        name: json.loads(frame.to_json(orient="split", index=False))
        for name, frame in frames.items()
    }
    assert actual == json.loads(Path("expected.json").read_text("utf-8"))


def test_a_format_2_run_resumes_with_its_stored_trials(open_sample):
    suite = open_sample("v2/long")
    before = ek.load_run("accepted").trials
    suite.run(resume="accepted", repetitions=2)
    after = ek.load_run("accepted").trials
    assert before.status.tolist().count("error") == 2
    assert after.status.equals(before.status)
    assert after[after.status != "error"].equals(before[before.status != "error"])
