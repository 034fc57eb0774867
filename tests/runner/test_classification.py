"""Classification metrics compared with scikit-learn, and the gate's `min_metric` rule."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support

import evalkit as ek


def make_classifier_suite(pairs, scorer=None, **options):
    """Return a suite for (expected, predicted) `pairs`. The task raises if predicted is None."""
    cases = [
        {"id": f"c{n}", "input": n, "expected": expected} for n, (expected, _) in enumerate(pairs)
    ]

    def classify(input):
        _, predicted = pairs[input]
        if predicted is None:
            raise ValueError("down")
        return predicted

    return ek.Suite(cases, classify, scorer or ek.exact(), **options)


def assert_equals_sklearn(frame, pairs):
    expected_labels = [expected for expected, _ in pairs]
    predicted_labels = [str(predicted) for _, predicted in pairs]
    labels = sorted(set(expected_labels))
    assert frame.label.tolist() == [*labels, "macro", "weighted"]
    per_label, macro, weighted = (
        precision_recall_fscore_support(
            expected_labels, predicted_labels, labels=labels, average=average, zero_division=0
        )
        for average in (None, "macro", "weighted")
    )
    for index, name in enumerate(["precision", "recall", "f1"]):
        assert frame[name].tolist() == pytest.approx(
            [*per_label[index], macro[index], weighted[index]]
        )
    assert frame.support.tolist() == [*per_label[3], len(pairs), len(pairs)]


LABEL_PAIR_STRATEGY = st.tuples(
    st.sampled_from("abc"), st.sampled_from([*"abcd", "no idea", "", None])
)


@given(st.lists(LABEL_PAIR_STRATEGY, min_size=1, max_size=12))
def test_classification_equals_sklearn(pairs):
    assert_equals_sklearn(make_classifier_suite(pairs).run().classification(), pairs)


def test_classification_equals_sklearn_on_banking77(public_data):
    """The classifier picks the intent whose name shares the most words with the message."""
    frame = pd.read_csv(public_data / "banking77" / "test.csv")
    words_by_intent = {name: set(name.lower().split("_")) for name in sorted(set(frame.category))}
    predictions = [
        max(words_by_intent, key=lambda name: len(words_by_intent[name] & set(text.split())))
        for text in frame.text
    ]
    pairs = list(zip(frame.category, predictions, strict=True))
    assert_equals_sklearn(make_classifier_suite(pairs).run().classification(), pairs)


@pytest.mark.parametrize(
    ("scorer", "format_output"),
    [
        (ek.exact(extract=r"Answer: (\w+)"), "Not card_lost. Answer: {}".format),
        (ek.exact(extract=lambda text: text[::-1]), lambda label: label[::-1]),
        (ek.exact(field="a.b"), lambda label: {"a": {"b": label}}),
        (ek.exact(ignore_case=True), str.upper),
        (ek.mentions(), lambda label: f"It is about {label.replace('_', ' ')}."),
    ],
)
def test_wrong_label_lowers_precision_for_every_output_format(scorer, format_output):
    pairs = [("card_lost", "card_lost"), ("card_lost", "fraud"), ("fraud", "fraud")]
    run = make_classifier_suite(
        [(expected, format_output(predicted)) for expected, predicted in pairs], scorer
    ).run()
    assert_equals_sklearn(ek.load_run(run.id).classification(), pairs)


@pytest.mark.parametrize(("scorer", "predicted"), [(ek.exact(), "A"), (ek.regex("."), "no idea")])
def test_passing_an_unrelated_scorer_does_not_make_a_prediction_correct(scorer, predicted):
    assert make_classifier_suite([("a", predicted)], scorer).run().classification().recall[0] == 0


def test_classification_of_one_field_matches_the_confusion_plot():
    cases = [
        {"expected_kind": kind, "expected_size": "s", "input": n} for n, kind in enumerate("aab")
    ]
    run = ek.Suite(cases, lambda: {"kind": "a", "size": "l"}, ek.fields(["kind", "size"])).run()
    assert_equals_sklearn(run.classification("kind"), [("a", "a"), ("a", "a"), ("b", "a")])
    layout = run.plot("confusion", field="kind").layout
    assert (layout.xaxis2.ticktext, layout.yaxis2.ticktext) == (("67%", "–"), ("100%", "0%"))


@pytest.mark.parametrize(
    ("last_prediction", "min_metric", "verdict"),
    [
        ("fraud", {"precision.fraud": 0.95}, "regressed"),
        ("fraud", {"recall.fraud": 1, "accuracy": 0.75, "macro_f1": 0.7}, "pass"),
        ("hm", {"precision.fraud": 0.95}, "pass"),
        ("hm", {"macro_recall": 0.9}, "regressed"),
        (None, {"macro_recall": 0.9}, "invalid"),
    ],
)
def test_min_metric_determines_the_verdict(last_prediction, min_metric, verdict):
    pairs = [("fraud", "fraud"), ("ok", "ok"), ("ok", "ok"), ("ok", last_prediction)]
    check = make_classifier_suite(pairs).check(
        gate={"baseline": False, "max_errors": 1, "min_metric": min_metric}
    )
    assert check.verdict == verdict
    assert verdict != "regressed" or f"Regressed in “{min(min_metric)}”" in check.headline


@pytest.mark.parametrize(
    "min_metric", [{"precision.frod": 0.9}, {"f1": 0.9}, {"macro_f1": 90}, 0.9]
)
def test_invalid_min_metric_is_rejected(min_metric):
    with pytest.raises(ek.ConfigError, match="min_metric"):
        make_classifier_suite([("fraud", "fraud")], gate={"min_metric": min_metric})


def test_classification_of_an_unknown_field_is_an_error():
    run = make_classifier_suite([("a", '{"label": "a"}')]).run()
    assert run.classification("label").recall[0] == 1
    with pytest.raises(ek.ConfigError, match="lable"):
        run.classification("lable")
