import pandas as pd
import pytest
from pydantic import TypeAdapter

from evalkit import Agreement, agreement
from evalkit.errors import ConfigError


@pytest.mark.parametrize(
    "human",
    [
        [True, True, False, None],
        [1, 1.0, 0, float("nan")],
        ["Pass", " yes", "FAIL", ""],
        ["Y", "y", "N", None],
        pd.Series([True, True, False, pd.NA], dtype="boolean", index=[9, 8, 7, 6]),
    ],
)
def test_pass_fail_ratings_are_parsed_from_any_supported_notation(human):
    record = agreement(human, [True, False, False, True])
    assert (record.kind, record.n, record.tpr, record.tnr) == ("pass/fail", 3, 0.5, 1)
    assert record.confusion.values.tolist() == [[1, 1], [0, 1]]


def test_series_are_paired_by_index():
    human = pd.Series({"a": "bug", "b": "billing", "c": "other"})
    record = agreement(human, pd.Series({"b": "billing", "a": "bug", "z": "bug"}))
    assert (record.kind, record.n, record.agreement, record.tpr) == ("nominal", 2, 1, None)


def test_single_letters_are_nominal_ratings():
    record = agreement(["x", "y", "F"], ["y", "x", "F"])
    assert (record.levels, record.agreement) == (["F", "x", "y"], pytest.approx(1 / 3))


def test_numeric_strings_are_ordinal_ratings():
    record = agreement(["1", "2", "10"], [1, 2.5, 10])
    assert (record.tau, record.levels) == (pytest.approx(1), ["1", "2", "2.5", "10"])
    assert {"weighted_kappa", "tau", "alpha"} < set(record.summary().statistic)


@pytest.mark.parametrize("rating", [True, 3, "bug"])
def test_undefined_statistics_are_none_and_round_trip_through_json(rating):
    record = agreement([rating] * 3, [rating] * 3)
    adapter = TypeAdapter(Agreement)
    assert (record.agreement, record.kappa, record.tnr, record.tau) == (1, None, None, None)
    assert adapter.validate_json(adapter.dump_json(record)) == record


@pytest.mark.parametrize(
    ("human", "judge", "message"),
    [
        ([1, 0], [1], "2 human ratings and 1"),
        ([None, 1], [1, None], "No item"),
        ([True, False], [4, 2], "mix pass/fail with a scale"),
        (pd.Series([1, 0], index=[0, 0]), pd.Series([1, 0]), "duplicates"),
        ("human", "judge", "Series or a list"),
    ],
)
def test_incomparable_ratings_raise_config_error(human, judge, message):
    with pytest.raises(ConfigError, match=message):
        agreement(human, judge)


def test_nq301_reference_figures(public_data):
    data = pd.read_json(public_data / "nq301" / "judgments.jsonl", lines=True)
    record = agreement(data.human, data.gpt4)
    assert (record.n, round(record.agreement, 6)) == (1487, 0.848016)
    assert round(record.kappa, 6) == 0.695052
    assert record.confusion.values.tolist() == [[679, 137], [89, 582]]
    assert round(agreement(data.annotator1, data.annotator2).kappa, 6) == 0.734719


def test_hanna_reference_figures(public_data, monkeypatch):
    monkeypatch.setattr("evalkit.stats.interrater.DRAW_COUNT", 20)  # no interval is published
    ratings = pd.read_csv(public_data / "hanna" / "ratings.csv").query("system != 'Human'")
    reference = pd.read_csv(public_data / "hanna" / "reference.csv")
    assert len(reference) == 48
    for row in reference.itertuples():
        criterion_ratings = ratings[ratings.criterion == row.criterion]
        record = agreement(criterion_ratings.human_mean, criterion_ratings[row.judge])
        assert (record.n, round(abs(record.tau) * 100)) == (row.n, row.published_abs_tau_x100)
        assert round(record.tau, 8) == row.kendall_tau_b


@pytest.mark.parametrize(("order", "expected_agreement"), [("original", 0.95), ("swapped", 0.96)])
def test_llmbar_reference_figures(public_data, order, expected_agreement):
    data = pd.read_csv(public_data / "llmbar" / "verdicts.csv").query("subset == 'Natural'")
    record = agreement(data.human, data[f"GPT-4/Vanilla:{order}"])
    assert (record.n, record.agreement) == (100, pytest.approx(expected_agreement))
