"""Retries, rate limits, budgets and batches."""

import socket
import threading
import time
from types import SimpleNamespace

import pytest
from provider import (
    MockError,
    MockReply,
    build_tool_use_reply,
    get_user_text,
    make_concurrency_limited_echo,
)

import evalkit as ek
from evalkit.pipeline import rate_limiter, token_buckets

MODEL = "claude-sonnet-5-6"


def make_suite(case_count, task=None, scorers=None):
    cases = [{"id": f"c{n}", "input": f"q{n}", "expected": f"q{n}"} for n in range(case_count)]
    return ek.Suite(cases, task or ek.Prompt(MODEL), scorers or [ek.exact()])


def test_transient_failures_are_retried_and_counted(provider):
    provider.set_replies(MockError(429), MockError(500), MockError(529), MockError(0), "q0")
    [trial] = make_suite(1).run()
    assert (trial.status, trial.retries, len(provider.requests)) == ("pass", 4, 5)


def test_retry_after_delay_is_honoured_and_excluded_from_latency(provider):
    provider.set_replies(MockError(429, headers={"retry-after-ms": "300"}), "q0")
    prompt = ek.Prompt(MODEL)
    start_time = time.monotonic()
    [trial] = make_suite(1, lambda input: prompt(input)).run()
    assert time.monotonic() - start_time - trial.latency_s >= 0.3


@pytest.mark.parametrize(
    ("failure", "attempt_count"), [(MockError(529), 8), (MockError(400, "bad"), 1)]
)
def test_attempts_are_bounded_and_end_in_an_error_row(provider, failure, attempt_count):
    provider.set_replies(failure)
    [trial] = make_suite(1).run()
    assert (trial.status, len(provider.requests)) == ("error", attempt_count)
    assert str(failure.status) in trial.error


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (MockError(401), "Check ANTHROPIC_API_KEY"),
        (MockError(404), "model's name"),
        (MockError(429, code="enforced_spend_limit_reached", headers={}), "spend limit"),
        (MockError(400, "You have reached your specified API usage limits."), "spend limit"),
        (MockError(429, headers={"retry-after": "86400"}), "a wait of 86400 s"),
    ],
)
def test_fatal_provider_error_stops_the_run(provider, failure, message):
    provider.set_replies(failure)
    with pytest.raises(ek.RunStopped, match=message) as exc_info:
        make_suite(500).run()
    assert len(provider.requests) <= 32
    assert not ek.load_run(exc_info.value.run_id).complete


def test_task_cannot_suppress_a_fatal_provider_error(provider):
    provider.set_replies(MockError(401))
    prompt = ek.Prompt(MODEL)

    def call_prompt_ignoring_errors(input):
        try:
            return prompt(input)
        except Exception:
            return input

    with pytest.raises(ek.RunStopped) as exc_info:
        make_suite(5, call_prompt_ignoring_errors).run()
    assert ek.load_run(exc_info.value.run_id).trials.empty


def test_unreachable_server_stops_the_run(provider):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        task = ek.Prompt(
            MODEL, base_url=f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}"
        )
        with pytest.raises(ek.RunStopped, match="No answer from"):
            make_suite(100, task).run()


def test_concurrency_adapts_to_the_providers_limit(provider):
    provider.reply_handler = make_concurrency_limited_echo(6)
    run = make_suite(300).run()
    assert run.pass_rate == 1
    assert run.totals["retries"] < 100


@pytest.fixture
def simulated_clock(monkeypatch):
    """The rate limiter's clock, which advances only while it waits with no request in flight.

    A request therefore takes no simulated time, however long a loaded machine delays it.
    """
    clock = SimpleNamespace(now=0.0)
    compute_delay_s = rate_limiter.RateLimiter._compute_delay_s
    poll_interval_s = 0.001

    def advance_clock_if_idle(limiter, now):
        if (delay_s := compute_delay_s(limiter, now)) <= 0:
            return delay_s
        if not limiter._in_flight_count:
            clock.now += max(delay_s, poll_interval_s)
        return poll_interval_s

    monkeypatch.setattr(rate_limiter.RateLimiter, "_compute_delay_s", advance_clock_if_idle)
    for module in (rate_limiter, token_buckets):
        monkeypatch.setattr(module, "monotonic", lambda: clock.now)
    return clock


@pytest.mark.parametrize(
    ("limit_name", "units_per_request"), [("requests", 1), ("input-tokens", 500)]
)
def test_rate_limit_headers_throttle_requests_to_avoid_429s(
    provider, simulated_clock, limit_name, units_per_request
):
    capacity = 40 * units_per_request
    refill_per_second = 100 * units_per_request
    lock = threading.Lock()
    bucket = {"level": capacity, "at": simulated_clock.now}

    def handle_request(body):
        with lock:
            now = simulated_clock.now
            level = min(capacity, bucket["level"] + (now - bucket["at"]) * refill_per_second)
            bucket.update(level=level - units_per_request * (level >= units_per_request), at=now)
            limits = {"limit": refill_per_second * 60, "remaining": int(bucket["level"])}
        headers = {
            f"anthropic-ratelimit-{limit_name}-{key}": str(value) for key, value in limits.items()
        }
        if level < units_per_request:
            return MockError(429, headers=headers | {"retry-after-ms": "1"})
        return MockReply(
            get_user_text(body), usage={"input_tokens": 500, "output_tokens": 1}, headers=headers
        )

    provider.reply_handler = handle_request
    run = make_suite(150).run()
    assert run.pass_rate == 1
    assert run.totals["retries"] <= 10
    assert simulated_clock.now < 1.5  # the refill for 110 requests takes 1.1 s


def poll() -> str:
    return "again"


@pytest.mark.parametrize("loops_forever", [False, True])
def test_a_budget_is_never_overspent(provider, loops_forever):
    mock_reply = build_tool_use_reply("poll") if loops_forever else MockReply()
    mock_reply.usage = {"input_tokens": 1000, "output_tokens": 100}  # $0.003
    provider.set_replies(mock_reply)
    suite = make_suite(100, ek.Prompt(MODEL, tools=[poll], max_turns=1000))
    with pytest.raises(ek.RunStopped, match=r"budget of \$0.05"):
        suite.run(budget_usd=0.05)
    assert 0.035 < len(provider.requests) * 0.003 <= 0.05


def test_reply_truncated_by_the_budget_is_not_recorded_as_a_trial(provider):
    provider.reply_handler = lambda body: MockReply(
        "q0", "max_tokens" if body["max_tokens"] < 8192 else "end_turn"
    )
    with pytest.raises(ek.RunStopped):
        make_suite(1).run(budget_usd=0.01, id="short")
    assert ek.load_run("short").trials.empty
    assert make_suite(1).run(resume="short").pass_rate == 1


def test_budget_covers_the_usage_that_a_pipeline_reports(provider):
    import anthropic

    client = anthropic.Anthropic()
    messages = [{"role": "user", "content": "a"}]
    provider.set_replies(MockReply(usage={"input_tokens": 1000, "output_tokens": 100}))
    suite = make_suite(
        50, lambda: client.messages.create(model=MODEL, max_tokens=9, messages=messages)
    )
    with pytest.raises(ek.RunStopped, match="budget"):
        suite.run(budget_usd=0.01)
    assert len(provider.requests) == 3


def test_a_budget_needs_a_price(provider):
    with pytest.raises(ek.RunStopped, match="needs a price for house-7"):
        make_suite(1, ek.Prompt("house-7")).run(budget_usd=1)
    assert not provider.requests


def test_prompt_and_judge_calls_are_batched_at_half_price(provider):
    def handle_request(body):
        text = (
            '{"explanation": "", "verdict": "pass"}'
            if "output_config" in body
            else get_user_text(body)
        )
        return MockReply(text, usage={"input_tokens": 1000, "output_tokens": 100})

    provider.reply_handler = handle_request
    run = make_suite(10, scorers=[ek.exact(), ek.judge("Fine.")]).run(batch=True)
    assert run.pass_rate == 1
    assert [len(requests) for requests, _ in provider.batches.values()] == [9, 9]
    assert run.trials.cost_usd.tolist() == pytest.approx([0.003] + [0.0015] * 9)


@pytest.mark.parametrize("drops_create_response", [False, True])
def test_a_restart_reattaches_to_its_batch(provider, drops_create_response):
    provider.should_end_batches = False
    provider.batch_responses_to_drop = int(drops_create_response)
    handle = make_suite(5).start(batch=True, cache=False)
    while not provider.batches and not handle.done:
        time.sleep(0.005)
    handle.cancel()
    assert not handle.result().complete
    provider.should_end_batches = True
    assert make_suite(5).run(batch=True, cache=False, resume=handle.id).pass_rate == 1
    assert (len(provider.batches), len(provider.requests)) == (1, 1)


def test_dropped_batch_creation_response_does_not_resubmit_the_batch(provider):
    provider.batch_responses_to_drop = 1
    assert make_suite(3).run(batch=True).pass_rate == 1
    assert len(provider.batches) == 1


def test_batch_is_rejected_for_tasks_without_batch_support():
    for task in (ek.Prompt("openai:local"), str.upper):
        with pytest.raises(ek.ConfigError, match=r"(?i)batch"):
            make_suite(1, task).run(batch=True)


@pytest.mark.parametrize(("model", "initial_concurrency"), [(MODEL, 60), ("openai:local", 32)])
def test_initial_concurrency_exceeds_32_only_for_claude(provider, model, initial_concurrency):
    request_counts = []
    barrier = threading.Barrier(
        initial_concurrency, lambda: request_counts.append(len(provider.requests)), 20
    )

    def handle_request(body):
        if not request_counts:
            barrier.wait()
        return get_user_text(body)

    provider.reply_handler = handle_request
    assert make_suite(60, ek.Prompt(model)).run().pass_rate == 1
    assert request_counts == [initial_concurrency]
