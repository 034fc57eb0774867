"""Tests of the Plotly charts of runs, checks, comparisons and run history."""

import html
import json

import pandas as pd
import plotly.graph_objects as go
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reporting.sample_suites import (
    build_classifier_suite,
    build_regressed_variant,
    run_regressed_check,
)
from sklearn.metrics import precision_score, recall_score

import evalkit as ek

CHART_KINDS = ["categories", "confusion", "scores", "cost", "latency", "flakiness"]


def get_point_traces(figure):
    return [trace for trace in figure.data if trace.type == "scatter" and trace.hovertext]


def get_annotation_texts(figure):
    return [annotation.text for annotation in figure.layout.annotations]


@pytest.mark.parametrize("category_count", [3, 77])
def test_every_category_has_a_row_with_the_lowest_pass_rate_first(category_count):
    labels = [f"label {n}" for n in range(category_count)]
    figure = build_regressed_variant(build_classifier_suite(labels), "label 2").run().plot()
    assert isinstance(figure, go.Figure)
    assert sorted(figure.layout.yaxis.ticktext) == sorted(labels)
    assert (figure.layout.yaxis.ticktext[0], get_point_traces(figure)[0].x[0]) == ("label 2", 0)
    assert figure.layout.height >= 20 * category_count


def test_check_plot_shows_the_drop_from_the_baseline():
    figure = run_regressed_check(cases_per_label=10).plot()
    assert figure.layout.yaxis2.ticktext == ("100% → 0%", "100% → 100%", "100% → 100%")
    assert {trace.name: trace.x for trace in get_point_traces(figure)} == {
        "forgetful": (1, 1),
        "clear drop": (0,),
    }


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcd")), min_size=1))
def test_precision_and_recall_match_scikit_learn(pairs):
    true_labels, predicted_labels = map(list, zip(*pairs, strict=True))
    layout = ek.charts.confusion(
        pd.crosstab(pd.Series(true_labels), pd.Series(predicted_labels))
    ).layout
    for label_axis, score_axis, compute_score in [
        (layout.yaxis, layout.yaxis2, recall_score),
        (layout.xaxis, layout.xaxis2, precision_score),
    ]:
        values = compute_score(
            true_labels,
            predicted_labels,
            labels=label_axis.ticktext,
            average=None,
            zero_division=float("nan"),
        )
        assert list(score_axis.ticktext) == ["–" if pd.isna(v) else f"{v:.0%}" for v in values]


def test_confusion_reads_a_json_field_and_separates_errors_from_unknown_labels():
    def predict_team(input):
        return {"raise": lambda: 1 / 0}.get(input, lambda: {"team": input})()

    cases = [{"input": text, "expected_team": "ops"} for text in ("ops", "OPS", "who?", "raise")]
    run = ek.Suite(cases, predict_team, ek.fields(["team"], ignore_case=True)).run()
    figure = run.plot("confusion", field="team")
    counts = dict(zip(figure.layout.xaxis.ticktext, figure.data[0].text[0], strict=True))
    assert counts == {"ops": "2", "(error)": "1", "(other)": "1"}


def test_flakiness_chart_shows_only_flaky_cases():
    answers = iter("xyx")
    cases = [{"id": name, "input": name, "expected": "x"} for name in ("steady", "wavers")]
    suite = ek.Suite(cases, lambda input: next(answers) if input == "wavers" else "x", ek.exact())
    layout = suite.run(repetitions=3, concurrency=1).plot("flakiness").layout
    assert (layout.yaxis.ticktext, layout.yaxis2.ticktext) == (("wavers",), ("2 of 3",))


@pytest.mark.parametrize("replies", ["x!x", "x!y"])
def test_an_error_does_not_make_a_case_flaky(replies):
    answers = iter(replies)

    def replay_answer(input):
        if (answer := next(answers)) == "!":
            raise ValueError("down")
        return answer

    suite = ek.Suite([{"input": "q", "expected": "x"}], replay_answer, ek.exact())
    figure = suite.run(repetitions=3, concurrency=1).plot("flakiness")
    if "y" in replies:
        assert figure.layout.title.text == "1 of 1 case flaky (1 errored trial not counted)"
        assert figure.layout.yaxis2.ticktext == ("1 of 2",)
    else:
        expected_note = "None: no case both passed and failed (1 errored trial not counted)."
        assert get_annotation_texts(figure) == [expected_note]


def test_distributions_count_known_values_and_report_the_unknown_count():
    figure = ek.charts.cost(pd.DataFrame({"cost_usd": [0.01] * 20 + [None]}))
    assert sum(figure.data[0].y) == 20
    assert "unknown for 1 trial" in figure.layout.xaxis.title.text
    scores = pd.DataFrame({"scorer": "tone", "value": [1, 5, 5, None]})
    assert ek.charts.scores(scores).data[0].y == (1, 2)


def test_quality_against_cost_never_draws_an_unknown_price_as_zero():
    suite = build_classifier_suite(["a", "b"])
    comparison = ek.compare(suite.run(), build_regressed_variant(suite, "a").run())
    assert comparison.plot("cost").layout.title.text.startswith("Quality against latency")
    priced_figure = ek.charts.quality_vs_cost(
        comparison.variants.assign(cost_per_trial_usd=[0.2, 0.1])
    )
    assert [(trace.x, trace.y) for trace in priced_figure.data] == [
        ((0.2,), (1,)),
        ((0.1,), (0.5,)),
    ]


def test_variant_has_the_same_marker_in_every_chart():
    suite = build_classifier_suite(["a", "b"])
    comparison = ek.compare(*(suite.variant(f"v{n}").run() for n in range(4)))
    by_category, by_cost = (
        {
            trace.name: (trace.marker.color, trace.marker.symbol)
            for trace in get_point_traces(comparison.plot(kind))
        }
        for kind in ("categories", "cost")
    )
    assert by_category.items() < by_cost.items() and len(set(by_cost.values())) == 4


def test_trend_annotates_changes_and_excludes_partial_runs():
    suite = build_classifier_suite(["a", "b"])
    edited_suite = ek.Suite(
        suite.cases, build_regressed_variant(suite, "a").task, ek.exact(), name=suite.name
    )
    suite.run()
    suite.run(only="category=a")
    edited_suite.run()
    suite.run()
    runs = ek.list_runs()
    figure = ek.charts.trend(runs.assign(model=["old", "old", "old", "new"]))
    assert get_point_traces(figure)[0].y == (1, 0.5, 1)
    assert get_annotation_texts(figure) == ["new prompt", "new prompt + model"]


def test_the_trend_marks_a_change_of_scorers():
    suite = build_classifier_suite(["a", "b"])
    suite.run()
    ek.Suite(suite.cases, suite.task, ek.exact(ignore_case=True), name=suite.name).run()
    assert get_annotation_texts(ek.charts.trend(ek.list_runs())) == ["new scorers"]


def test_empty_chart_has_an_explanatory_annotation():
    invalid_check = ek.Check.from_error("s", "No baseline.")
    figures = [invalid_check.run.plot(kind) for kind in CHART_KINDS if kind != "confusion"]
    for figure in [*figures, invalid_check.plot(), ek.charts.trend(ek.list_runs())]:
        assert not figure.data and len(get_annotation_texts(figure)) == 1


def test_unknown_chart_kind_or_missing_column_raises_config_error():
    with pytest.raises(ek.ConfigError, match="Did you mean 'latency'"):
        build_classifier_suite(["a"]).run().plot("latancy")
    with pytest.raises(ek.ConfigError, match="needs the columns latency_s"):
        ek.charts.latency(pd.DataFrame())


def test_charts_disable_the_cloud_upload_button():
    run = build_classifier_suite(["a", "b"]).run()
    for figure in [*map(run.plot, CHART_KINDS), ek.agreement([1, 0], [1, 1]).plot()]:
        assert '"showSendToCloud": false' in figure.to_html(include_plotlyjs=False)


@given(st.text("<>&$b/x;#", min_size=1, max_size=20))
def test_category_names_are_escaped_for_plotly(name):
    row = {"category": name, "n": 1, "pass_rate": 1, "low": 0.2, "high": 1}
    figure = json.loads(ek.charts.pass_rates(pd.DataFrame([row])).to_json())
    (tick,) = figure["layout"]["yaxis"]["ticktext"]
    assert html.unescape(tick) == name and not set(tick) & set("<>$")
