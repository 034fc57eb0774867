import subprocess
import sys

import pytest
from gate.simulated_suite import (
    EXACT_SCORER_SETUP,
    TONE_SCORER_SETUP,
    SimulatedSuite,
    build_accepted_suite,
    join_reasons_and_notes,
)

from evalkit.errors import ConfigError
from evalkit.gate.rules import Rules, parse_rules, validate_rules
from evalkit.gate.verdict import decide


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ({"min_pas_rate": 0.9}, "Did you mean 'min_pass_rate'"),
        ({"cost_required": True}, "unknown key"),
        ({"min_pass_rate": 92}, "write 0.92"),
        ({"min_category_pass_rate": {"k0": 95}}, "write 0.95"),
        ({"max_cost_increase": 50}, "write 0.5"),
        ({"max_drop": "2%"}, "must be a number"),
        ({"max_drop": False}, "null to turn it off"),
        ({"max_drop": float("nan")}, "must be a number"),
        ({"max_drop": -0.02}, "negative"),
        ({"max_errors": 0.05}, "an integer"),
        ({"strict": "no"}, "true or false"),
        ({"min_mean_score": 4}, "name its scores"),
        ({"min_mean_score": {"exat": 1}}, "Did you mean 'exact'"),
        ({"min_category_pass_rate": {"K0": 1}}, "Did you mean 'k0'"),
        (["max_drop"], "must hold rules"),
    ],
)
def test_invalid_rules_are_rejected(gate, message):
    suite = SimulatedSuite(5)
    with pytest.raises(ConfigError, match=message):
        validate_rules(parse_rules(gate), suite.cases, lambda: suite.setup)


def test_empty_rules_use_defaults_and_null_disables_a_rule():
    assert parse_rules(None) == parse_rules({}) == Rules()
    assert parse_rules({"max_drop": None}).max_drop is None


def test_gate_does_not_import_numpy_pandas_or_scipy():
    code = (
        "import sys, evalkit.gate.accept, evalkit.diagnosis.blame, evalkit.diagnosis.mutation;"
        "assert not {'numpy', 'pandas', 'scipy'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_minimum_pass_rates_are_compared_without_rounding_error():
    suite = SimulatedSuite(100)
    suite.set_behavior(range(7), 0)
    assert suite.check(baseline=False, min_pass_rate=0.93).verdict == "pass"
    assert "93 of 100" in suite.check(baseline=False, min_pass_rate=0.9301).reasons[0]
    check = suite.check(baseline=False, min_category_pass_rate=0.95)
    assert check.regressed_categories == ["k0", "k1"]
    assert suite.check(baseline=False, min_category_pass_rate={"k2": 0.95}).verdict == "pass"


def test_rules_on_unselected_categories_and_scorers_are_skipped():
    suite = SimulatedSuite(10)
    suite.set_scorers(exact=EXACT_SCORER_SETUP, tone=TONE_SCORER_SETUP)
    rules = {
        "min_category_pass_rate": {"k1": 1},
        "min_mean_score": {"tone.warmth": 4},
        "min_judge_agreement": 0.9,
    }
    validate_rules(parse_rules(rules), suite.cases, lambda: suite.setup)
    check = suite.check(baseline=False, ids=["c0"], scorers=["exact"], judge=pytest.fail, **rules)
    assert check.verdict == "pass"
    assert join_reasons_and_notes(check).count("was skipped: ") == 3


@pytest.mark.parametrize("verdict", ["pass", "regressed", "invalid"])
def test_min_judge_agreement_verdict_comes_from_the_judge_callback(verdict):
    suite = SimulatedSuite(5)
    suite.set_scorers(tone=TONE_SCORER_SETUP)
    check = suite.check(baseline=False, min_judge_agreement=0.9, judge=lambda _: (verdict, ["So."]))
    assert (check.verdict, check.reasons) == (verdict, [] if verdict == "pass" else ["So."])


@pytest.mark.parametrize(
    ("tone_failure_count", "error_count", "verdict"),
    [(2, 0, "pass"), (3, 0, "regressed"), (2, 3, "invalid"), (6, 1, "regressed")],
)
def test_min_mean_score_verdict_accounts_for_errored_trials(
    tone_failure_count, error_count, verdict
):
    suite = SimulatedSuite(10)
    suite.set_scorers(tone=TONE_SCORER_SETUP)
    suite.tone_failure_ids = {f"c{i}" for i in range(tone_failure_count)}
    suite.set_behavior(range(10 - error_count, 10), "error")
    assert suite.check(baseline=False, max_errors=5, min_mean_score={"tone": 4}).verdict == verdict


@pytest.mark.parametrize(
    ("latency_s", "verdict"), [(3, "pass"), (3.1, "regressed"), (None, "invalid")]
)
def test_max_p95_latency_blocks_above_the_limit_and_requires_a_measurement(latency_s, verdict):
    suite = SimulatedSuite(20)
    suite.trial_overrides = {"latency_s": latency_s}
    assert suite.check(baseline=False, max_p95_latency_s=3).verdict == verdict


@pytest.mark.parametrize(
    ("baseline_fields", "current_fields", "verdict"),
    [
        ({"list_cost_usd": 0.002 / 3}, {"list_cost_usd": 0.001}, "pass"),
        ({"list_cost_usd": 0.002}, {"list_cost_usd": 0.0031, "cost_usd": 0.001}, "regressed"),
        ({"list_cost_usd": 0.0}, {"list_cost_usd": 0.001}, "regressed"),
        ({"input_tokens": 100, "list_cost_usd": 1.0}, {"input_tokens": 151}, "regressed"),
        ({"input_tokens": 100}, {"input_tokens": 150}, "pass"),
    ],
)
def test_cost_rule_compares_list_prices_and_falls_back_to_tokens(
    baseline_fields, current_fields, verdict
):
    suite = SimulatedSuite(10)
    suite.trial_overrides = baseline_fields
    suite.accept()
    suite.trial_overrides = current_fields
    assert suite.check().verdict == verdict


def test_unmeasured_cost_is_invalid_only_if_the_user_set_the_rule():
    suite = build_accepted_suite(10)
    assert suite.check().verdict == "pass"
    assert "Cost was not measured" in join_reasons_and_notes(suite.check())
    assert suite.check(max_cost_increase=0.5).verdict == "invalid"


def test_errors_make_a_check_invalid_without_retries():
    suite = build_accepted_suite(10)
    suite.set_behavior(range(5), "error")
    check = suite.check(min_pass_rate=0.9)
    assert (check.verdict, check.retries, check.regressed_categories) == ("invalid", [], [])
    assert "5 trials errored" in check.reasons[0]
    assert "boom" in check.reasons[0]
    assert (check.diff.overall.n, check.diff.overall.difference) == (5, 0)
    assert check.diff.drift is None


def test_rule_that_fails_regardless_of_errored_trials_is_a_regression():
    suite = build_accepted_suite()
    suite.set_behavior([0], "error")
    suite.set_behavior([1, 2, 3], 0)
    check = suite.check()
    assert check.verdict == "regressed"
    assert "1 trial errored" in " ".join(check.notes)


def test_tolerated_errors_do_not_count_as_passes():
    suite = build_accepted_suite()
    suite.set_behavior([0, 1], "error")
    assert suite.check(max_errors=2).verdict == "pass"
    assert suite.check(max_errors=2, min_pass_rate=0.99).verdict == "invalid"
    suite.set_behavior(range(10), "error")
    assert suite.check(max_errors=None).verdict == "invalid"


@pytest.mark.parametrize("max_errors", [0, None])
def test_errored_retries_make_the_check_invalid(max_errors):
    suite = build_accepted_suite(30, 0)
    suite.set_behavior([0], [0] + ["error"] * 20)
    assert suite.check(max_errors=max_errors).verdict == "invalid"


def test_an_incomplete_run_is_invalid():
    suite = build_accepted_suite(10)
    run = suite.run(complete=False)
    del run.trials[3:]
    assert decide(suite.build_gate(), run, suite.rerun).reasons == [
        "The run is incomplete: 3 of 10 trials."
    ]
