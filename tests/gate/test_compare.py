from dataclasses import replace

import pandas as pd
import pytest
from gate.simulated_suite import SimulatedSuite, build_accepted_suite

import evalkit as ek


def compare_records(*runs):
    return ek.compare(*map(ek.Run, runs))


def test_several_variants_are_paired_with_the_first():
    suite = SimulatedSuite(40, 2)
    suite.set_behavior([0, 2], 0)
    before = suite.run(id="a")
    suite.edit_prompt()
    suite.case_behaviors = {}
    suite.trial_overrides = {"list_cost_usd": 0.01, "latency_s": 2.0}
    improved_run = suite.run(id="b", variant="long")
    suite.set_behavior(suite.get_category_case_ids("k1"), 0)
    result = compare_records(before, improved_run, suite.run(id="c", variant="short"))
    variants = result.variants.set_index("variant")
    assert variants.pass_rate.to_dict() == {"default": 0.95, "long": 1, "short": 0.5}
    short_variant = variants.loc["short"]
    assert (
        short_variant.difference,
        short_variant.broken,
        short_variant.fixed,
        short_variant.p95_latency_s,
    ) == (-0.45, 20, 2, 2)
    assert short_variant.difference_low < -0.45 < short_variant.difference_high < 0
    assert short_variant.cost_usd == pytest.approx(0.4)
    assert pd.isna(variants.cost_usd["default"])
    categories = result.categories.set_index(["variant", "category"])
    assert categories.difference["short"].to_dict() == {"k0": 0.1, "k1": -1}
    case = result.cases.query("change == 'broken'").iloc[0]
    assert (case.before_output, case.after_output, case.reason) == (
        "yes",
        "no",
        "exact: expected yes",
    )


@pytest.mark.parametrize("frame_name", ["cases", "categories", "variants", "scores"])
def test_comparison_frames_contain_only_scalars(frame_name):
    suite = SimulatedSuite(3)
    cells = getattr(compare_records(suite.run(), suite.run()), frame_name).to_numpy().ravel()
    assert len(cells) and all(map(pd.api.types.is_scalar, cells))


def test_errored_cases_are_excluded_from_comparisons():
    suite = SimulatedSuite(40, 0)
    suite.set_behavior(range(4), 0)
    before = suite.run(id="a")
    suite.case_behaviors = dict.fromkeys([f"c{i}" for i in range(30, 40)], "error")
    outage_run = suite.run(id="b", variant="better")
    result = compare_records(before, outage_run)
    assert result.variants.pass_rate.tolist() == pytest.approx([26 / 30, 1])
    assert (result.variants.n.tolist(), result.variants.errors.tolist()) == ([30, 30], [0, 10])
    assert "leaves out 10 cases that errored" in result.notes[0]
    suite.case_behaviors = {}
    recovery_diff = compare_records(outage_run, suite.run(id="c")).diffs[0]
    assert (recovery_diff.overall.difference, recovery_diff.ids("fixed")) == (0, [])


def test_runs_of_different_sizes_compare_shared_cases_and_cost_per_trial():
    suite = SimulatedSuite(70, 0)
    suite.set_behavior(range(10, 45), 0)
    suite.trial_overrides = {"list_cost_usd": 0.001}
    cheap_run = suite.run(id="a")
    suite.trial_overrides = {"list_cost_usd": 0.02}
    expensive_run = suite.run(id="b", variant="dear", ids=[f"c{i}" for i in range(10)])
    variants = compare_records(cheap_run, expensive_run).variants
    assert (variants.n.tolist(), variants.pass_rate.tolist()) == ([10, 10], [1, 1])
    assert variants.cost_usd[1] / variants.cost_usd[0] == pytest.approx(20)


def test_variant_labels_are_unique():
    suite = SimulatedSuite(2)
    first_run = suite.run(id="a")
    second_run = suite.run(id="b", setup=replace(suite.setup, model="model-2"))
    labels = compare_records(first_run, second_run).variants.variant.tolist()
    assert labels == ["default (model-1)", "default (model-2)"]
    assert compare_records(
        first_run, first_run, second_run, suite.run(id="c")
    ).variants.variant.is_unique


def test_only_unchanged_shared_cases_are_paired():
    suite = SimulatedSuite(5)
    before = suite.run()
    suite.cases[0] = {"id": "fresh", "input": "x"}
    suite.cases[1]["expected"] = "no"
    suite.set_behavior([1], 0)
    result = compare_records(before, suite.run()).diffs[0]
    assert (result.overall.n, result.overall.difference) == (3, 0)
    assert (result.ids("new"), result.ids("changed")) == (["fresh"], ["c1"])
    assert "c0" in result.notes[-1]
    with pytest.raises(ek.ConfigError, match="shares no"):
        compare_records(before, suite.run(ids=["fresh"]))


def test_repetitions_do_not_narrow_the_interval():
    def compute_overall_diff(repetitions):
        suite = SimulatedSuite(30)
        before = suite.run(repetitions)
        suite.set_behavior([0, 1], 0)
        return compare_records(before, suite.run(repetitions)).diffs[0].overall

    assert compute_overall_diff(1) == compute_overall_diff(5)


def test_drift_message_names_the_previous_and_current_model():
    suite = SimulatedSuite(30)
    suite.trial_overrides = {"model": "m-0601"}
    suite.accept()
    before = suite.run()
    suite.trial_overrides = {"model": "m-0915"}
    assert "drifted" not in suite.check().diff.drift
    suite.set_behavior(range(4), 0)
    for drift in (suite.check().diff.drift, compare_records(before, suite.run()).diffs[0].drift):
        assert "The model drifted: m-0601 answered then, and m-0915 now" in drift
    suite.edit_prompt()
    assert suite.check().diff.drift is None


def test_noise_and_recorded_outputs_are_not_drift():
    for kind, behavior in [("prompt", [0]), ("recorded", 0)]:
        suite = build_accepted_suite(30, kind=kind)
        suite.set_behavior([0], behavior)
        assert suite.check().diff.drift is None
