"""Sampled checks with `check(sample=...)`."""

import pytest

import evalkit as ek


@pytest.fixture
def build_large_suite():
    """A factory of suites with 600 cases in 3 categories, and a baseline in which all pass."""

    def build_suite(failing_indices=(), **options):
        cases = [
            {"id": f"c{index}", "input": index, "expected": "yes", "category": f"k{index % 3}"}
            | {"must_pass": index == 0}
            for index in range(600)
        ]
        return ek.Suite(
            cases, lambda input: "no" if input in failing_indices else "yes", ek.exact(), **options
        )

    build_suite().accept(repetitions=3)
    return build_suite


def test_sample_without_failures_passes_and_reports_its_coverage(build_large_suite):
    check = build_large_suite().check(sample=60)
    cases = check.run.cases
    assert check and "c0" in set(cases.id) and len(cases) in (60, 61)
    assert cases.category.value_counts().min() == 20
    assert f"it skipped {600 - len(cases)} of 600 cases" in check.headline
    assert any("would catch a drop of 9." in note for note in check.notes)


def test_sample_with_a_drop_expands_to_the_full_suite_in_one_run(build_large_suite):
    check = build_large_suite(range(1, 600, 4)).check(sample=90, id="mine")
    assert (check.verdict, len(check.run.trials)) == ("regressed", 600)
    assert ek.list_runs().run_id.tolist()[1:] == ["mine"]
    assert len(ek.load_run("mine").trials) == 600


def test_broken_case_expands_its_category_and_sampled_rates_do_not_block(build_large_suite):
    check = build_large_suite([0], gate={"max_drop": 0}).check(sample=30)
    assert check.run.cases.category.value_counts().to_dict() == {"k0": 200, "k1": 10, "k2": 10}
    assert check.reasons == ["1 must_pass case kept failing: c0."]


def test_sample_below_min_pass_rate_expands_to_the_full_suite(build_large_suite):
    check = build_large_suite([0], gate={"min_pass_rate": 0.99}).check(sample=30)
    assert (len(check.run.trials), len(check.reasons)) == (600, 1)


@pytest.mark.parametrize(
    "gate",
    [
        {"min_pass_rate": 1},
        {"min_category_pass_rate": {"k1": 1}},
        {"min_mean_score": {"exact": 1}},
        {"min_metric": {"macro_f1": 1}},
    ],
)
def test_sampled_check_fails_a_minimum_that_the_baseline_fails(build_large_suite, gate):
    build_large_suite([1]).accept(reason="So.", repetitions=1)
    assert build_large_suite([1], gate=gate).check(sample=3).verdict == "regressed"


@pytest.mark.parametrize("options", [{"sample": 0}, {"sample": 5, "gate": {"baseline": False}}])
def test_sample_requires_a_positive_size_and_a_baseline(build_large_suite, options):
    with pytest.raises(ek.ConfigError, match="sample"):
        build_large_suite().check(**options)
