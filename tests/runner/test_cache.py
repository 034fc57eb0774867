import random
import time

import pytest
from provider import MockError, MockReply

import evalkit as ek

MODEL = "claude-haiku-5-5"


def run_suite(task=None, **options):
    suite = ek.Suite([{"input": "hi"}], task or ek.Prompt(MODEL), [ek.regex(".")])
    return suite.run(concurrency=1, **options)


def lookup(order: int) -> str:
    return "found"


@pytest.mark.parametrize(
    "change",
    [
        {"model": "claude-sonnet-5-6"},
        {"system": "Be kind."},
        {"max_tokens": 9},
        {"tools": [lookup]},
        {"base_url": "localhost"},
    ],
)
def test_any_change_to_the_request_is_a_cache_miss(provider, change):
    if "base_url" in change:
        change = {"base_url": provider.url.replace("127.0.0.1", "localhost")}
    run_suite()
    run_suite(ek.Prompt(**{"model": MODEL} | change))
    assert len(provider.requests) == 2


def test_key_order_in_params_does_not_affect_the_cache_key(provider):
    params = {"stop_sequences": ["x"], "service_tier": "auto"}
    for ordered_params in (params, dict(reversed(params.items()))):
        run_suite(ek.Prompt(MODEL, params=ordered_params))
    assert len(provider.requests) == 1


def test_each_repetition_has_its_own_reply(provider):
    provider.set_replies(*"ABCD")
    for repetitions, expected_outputs, request_count in [
        (3, "ABC", 3),
        (3, "ABC", 3),
        (4, "ABCD", 4),
    ]:
        assert "".join(run_suite(repetitions=repetitions).trials.output) == expected_outputs
        assert len(provider.requests) == request_count


@pytest.mark.parametrize("failure", [MockError(400), MockReply("cut", "max_tokens")])
def test_failed_request_is_not_cached(provider, failure):
    provider.set_replies(failure, "fine")
    assert [run_suite().trials.status.item() for _ in "12"] == ["error", "pass"]


def test_a_cached_trial_keeps_its_latency_and_cost_and_spends_nothing(provider):
    provider.reply_handler = lambda body: time.sleep(0.02) or "slow"
    [first_trial], [cached_trial] = run_suite(), run_suite()
    assert (cached_trial.latency_s, cached_trial.cost_usd) == (
        first_trial.latency_s,
        first_trial.cost_usd,
    )
    assert (first_trial.cached, cached_trial.cached, cached_trial.spent_usd) == (False, True, 0)


def test_accept_and_check_bypass_the_cache(provider):
    suite = ek.Suite([{"input": "hi"}], ek.Prompt(MODEL), [ek.regex(".")])
    for run_command in (suite.run, suite.accept, suite.check):
        run_command()
    assert len(provider.requests) == 1 + 5 + 1


def test_each_case_gets_its_own_cached_reply_in_any_order(provider):
    texts = [f"{n} " + "long " * 1000 * (n % 10 == 0) + "end" for n in range(200)]
    cases = [{"input": text, "expected": text} for text in texts]
    for seed in range(3):
        random.Random(seed).shuffle(cases)
        run = ek.Suite(cases, ek.Prompt("claude-haiku-5-5"), [ek.exact()]).run()
        assert (run.pass_rate, len(provider.requests)) == (1, 200)


def test_functions_are_never_cached():
    assert run_suite(lambda: "first").trials.output.item() == "first"
    assert run_suite(lambda: "edited").trials.output.item() == "edited"


def test_prune_deletes_old_runs_and_optionally_cached_replies(provider):
    run_suite()
    assert ek.prune(1) == (0, 0)
    assert ek.prune(0, replies=False) == (1, 0)
    assert ek.list_runs().empty
    assert run_suite().trials.cached.item()
    assert ek.prune(0) == (1, 1)
    assert not run_suite().trials.cached.item()


def test_estimate_sends_no_request_and_counts_cached_calls(provider):
    suite = ek.Suite([{"input": "hi"}], ek.Prompt("claude-sonnet-5-6"), [ek.judge("Kind.")])
    cold_estimate = suite.estimate(repetitions=2)
    assert (cold_estimate.model_calls, provider.requests) == (4, [])
    assert 0 < cold_estimate.cost_usd < cold_estimate.most_usd
    assert suite.estimate(repetitions=2, batch=True).cost_usd == pytest.approx(
        cold_estimate.cost_usd / 2
    )
    provider.set_replies({"explanation": "", "verdict": "pass"})
    assert suite.run().totals["spent_usd"] < cold_estimate.most_usd / 2
    warm_estimate = suite.estimate(repetitions=2)
    assert (warm_estimate.model_calls, warm_estimate.cached_calls) == (2, 2)
