"""The encoding of a trial that the store, stored checks and report data share."""

import json

from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.records.run import ScoreRow
from evalkit.reporting.report_data import build_report_data, write_report_data
from evalkit.storage.serialization import deserialize_trial, serialize_trial

optional_float_strategy = st.none() | st.just(0.0) | st.floats(allow_nan=False)
trial_strategy = st.builds(
    ek.Trial,
    status=st.sampled_from(["pass", "fail", "error"]),
    output=st.none() | st.text(max_size=3),
    input_tokens=st.none() | st.integers(0, 2),
    cost_usd=optional_float_strategy,
    cached=st.booleans(),
    scores=st.lists(st.builds(ScoreRow, value=optional_float_strategy), max_size=2),
    transcript=st.lists(st.dictionaries(st.text(max_size=2), st.integers()), max_size=2),
)


@given(trial_strategy)
def test_a_trial_survives_a_json_round_trip(trial):
    assert deserialize_trial(json.loads(json.dumps(serialize_trial(trial)))) == trial


def test_the_store_and_report_data_return_the_trials_of_a_check(tmp_path):
    cases = [{"question": f"q{index}", "expected": f"q{index}"} for index in range(6)]
    suite = ek.Suite(
        cases, ek.Function(lambda question, prompt: prompt + question, prompt=""), ek.exact()
    )
    suite.accept()
    check = suite.variant("prefixed", prompt="x").check()
    path = tmp_path / "check.report.json.gz"
    write_report_data(build_report_data(check.run.record, check.decision), path)
    assert check.decision.retries
    for source in (check.run.id, path):
        loaded_check = ek.load_report(source).check
        assert loaded_check.run.record.trials == check.run.record.trials
        assert loaded_check.decision.retries == check.decision.retries
        assert loaded_check.decision.diff == check.decision.diff
