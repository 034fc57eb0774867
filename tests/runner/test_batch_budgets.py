"""Batch runs with `budget_usd`, and resuming a batch run."""

import re
import time

import pytest
from provider import MockReply, get_user_text

import evalkit as ek

MODEL = "claude-sonnet-5-6"  # Batch prices per million tokens: $1 input, $5 output.


@pytest.fixture(autouse=True)
def short_batch_delay(monkeypatch):
    monkeypatch.setattr("evalkit.pipeline.batch_transport._IDLE_TIMEOUT_S", 0.1)


def make_suite(case_count, scorers=(), **options):
    cases = [{"id": f"c{n}", "input": f"q{n}", "expected": f"q{n}"} for n in range(case_count)]
    return ek.Suite(cases, ek.Prompt(MODEL, **options), [ek.exact(), *scorers])


def make_reply_handler(get_token_count):
    """Return a handler that outputs `get_token_count(text)` tokens, truncated at `max_tokens`."""

    def handle_request(body):
        text = get_user_text(body)
        is_judge = "output_config" in body
        token_count = 50 if is_judge else get_token_count(text)
        usage = {"input_tokens": 20, "output_tokens": min(token_count, body["max_tokens"])}
        if token_count > body["max_tokens"]:
            return MockReply("cut", stop_reason="max_tokens", usage=usage)
        return MockReply(
            '{"explanation": "", "verdict": "pass"}' if is_judge else text, usage=usage
        )

    return handle_request


def get_batch_sizes(provider):
    return [len(requests) for requests, _ in provider.batches.values()]


def compute_max_cost_usd(requests):
    return sum(20 + 5 * request["params"]["max_tokens"] for request in requests) / 1e6


def test_run_well_under_budget_is_submitted_as_one_batch(provider, caplog):
    provider.reply_handler = make_reply_handler(lambda text: 300)
    run = make_suite(200).run(batch=True, budget_usd=1)
    assert (run.pass_rate, get_batch_sizes(provider), caplog.text) == (1, [199], "")
    assert run.totals["spent_usd"] == pytest.approx(0.30, abs=0.01)
    [(requests, _)] = provider.batches.values()
    assert 0.9 < compute_max_cost_usd(requests) < 1


def test_judge_calls_add_one_batch(provider):
    provider.reply_handler = make_reply_handler(lambda text: 300)
    run = make_suite(40, [ek.judge("Fine.")]).run(batch=True, budget_usd=0.25)
    assert (run.pass_rate, get_batch_sizes(provider)) == (1, [39, 39])


def test_reply_truncated_by_the_budget_is_requested_again(provider, caplog):
    provider.reply_handler = make_reply_handler(lambda text: 2000 if text == "q7" else 300)
    run = make_suite(40).run(batch=True, budget_usd=0.2)
    assert (run.pass_rate, get_batch_sizes(provider)) == (1, [39, 1])
    assert run.trials.output_tokens[7] == 2000 and run.totals["discarded_usd"] > 0
    suggested_budget_usd = float(
        re.search(r"more than one batch.* budget of \$([\d.]+)\.", caplog.text)[1]
    )
    make_suite(40).run(batch=True, budget_usd=suggested_budget_usd, cache=False)
    assert get_batch_sizes(provider)[2:] == [39]


def test_reply_truncated_by_the_prompts_max_tokens_is_an_error(provider):
    provider.reply_handler = make_reply_handler(lambda text: 10**6 if text == "q7" else 10)
    run = make_suite(10, max_tokens=500).run(batch=True, budget_usd=0.01)
    assert (run.totals["errors"], get_batch_sizes(provider)) == (1, [9, 1])


def test_budget_is_not_exceeded_when_replies_reach_max_tokens(provider):
    provider.reply_handler = make_reply_handler(lambda text: 10 if text == "q0" else 10**6)
    with pytest.raises(ek.RunStopped, match="budget"):
        make_suite(20).run(batch=True, budget_usd=0.05)
    assert (
        0.04
        < sum(compute_max_cost_usd(requests) for requests, _ in provider.batches.values())
        <= 0.05
    )


def test_reduced_max_tokens_stays_above_the_thinking_budget(provider, monkeypatch):
    # Older models accept `budget_tokens`, so disable the mock's request validation.
    monkeypatch.setattr("provider_validation.find_messages_request_error", lambda *_: None)
    thinking_params = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    cases = make_suite(10).plan.cases
    suite = ek.Suite(cases, ek.Prompt("claude-haiku-4-5", params=thinking_params), [ek.exact()])
    assert suite.run(batch=True, budget_usd=0.02).pass_rate == 1
    max_tokens_values = [
        request["params"]["max_tokens"]
        for batch, _ in provider.batches.values()
        for request in batch
    ]
    assert min(max_tokens_values) > 1024


@pytest.mark.parametrize("budget_usd", [None, 0.05])
def test_resuming_without_batch_collects_the_batch(provider, budget_usd):
    provider.reply_handler = make_reply_handler(lambda text: 2000 if text == "q7" else 100)
    provider.should_end_batches = False
    handle = make_suite(10).start(batch=True, cache=False, budget_usd=budget_usd)
    while not provider.batches and not handle.done:
        time.sleep(0.005)
    handle.cancel()
    assert not handle.result().complete
    provider.should_end_batches = True
    assert make_suite(10).run(cache=False, resume=handle.id).pass_rate == 1
    assert (get_batch_sizes(provider), len(provider.requests)) == ([9, 1] if budget_usd else [9], 1)
