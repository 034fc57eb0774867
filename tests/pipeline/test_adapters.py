"""The same scenarios run through a Prompt, the SDK hook and the proxy.

Each scenario takes the provider and a task builder, and returns the spend that evalkit recorded.
"""

import time
from functools import partial

import anthropic
import pytest
from apps.sdk_helpers import CLAUDE_MODEL, build_echo_suite, build_request_body, send_message
from pipeline.helpers import build_app_argv, sum_spend_usd
from provider import MockError, MockReply, get_user_text
from provider_validation import MAX_NON_STREAMING_TOKENS

import evalkit as ek

CASE_COUNT = 3
OUTAGE_S = 0.5


def build_prompt_task(stream=False):
    return ek.Prompt(CLAUDE_MODEL, max_tokens=MAX_NON_STREAMING_TOKENS + 1 if stream else 100)


def build_function_task(stream=False):
    client = anthropic.Anthropic(max_retries=0)

    def stream_message(text):
        with client.messages.stream(**build_request_body(text, max_tokens=100)) as events:
            return "".join(events.text_stream)

    send = stream_message if stream else partial(send_message, client)
    return lambda input: send(input)


def build_command_task(stream=False):
    return ek.Command(build_app_argv("answer", *["--stream"] * stream))


def assert_all_echoed(run):
    assert [(trial.status, trial.error) for trial in run] == [("pass", None)] * CASE_COUNT
    assert (run.totals["partial_trials"], run.totals["maybe_billed_requests"]) == (0, 0)


def run_cache_scenario(provider, build_task, stream=False):
    task = build_task(stream)
    suite = build_echo_suite(CASE_COUNT, task)
    live_run, cached_run = suite.run(), suite.run()
    assert_all_echoed(live_run)
    assert_all_echoed(cached_run)
    assert [bool(body.get("stream")) for body in provider.requests] == [stream] * CASE_COUNT
    if not isinstance(task, ek.Prompt):  # a Prompt without tools has no transcript
        for trial in (*live_run, *cached_run):
            assert trial.transcript == [{"type": "text", "text": trial.input}]
    assert cached_run.totals["spent_usd"] == 0
    assert cached_run.totals["cost_usd"] == pytest.approx(live_run.totals["cost_usd"])
    return live_run.totals["cost_usd"]


def run_stream_scenario(provider, build_task):
    return run_cache_scenario(provider, build_task, stream=True)


def run_budget_scenario(provider, build_task):
    def generate_100_tokens(body):
        output_tokens = min(100, body["max_tokens"])
        stop_reason = "end_turn" if output_tokens == 100 else "max_tokens"
        usage = {"input_tokens": 10, "output_tokens": output_tokens}
        return MockReply(get_user_text(body), stop_reason, usage)

    provider.reply_handler = generate_100_tokens
    with pytest.raises(ek.RunStopped, match="within the budget") as exc_info:
        build_echo_suite(8, build_task()).run(budget_usd=0.002)
    run = ek.load_run(exc_info.value.run_id)
    assert 0.001 < provider.billed_usd <= 0.002
    assert set(run.trials.status) == {"pass"}
    return sum_spend_usd(run.totals)


def run_rate_limit_scenario(provider, build_task):
    rejections = iter([MockError(429)] * 4)
    provider.reply_handler = lambda body: next(rejections, None) or get_user_text(body)
    run = build_echo_suite(CASE_COUNT, build_task()).run()
    assert_all_echoed(run)
    assert run.totals["retries"] == 4
    return run.totals["cost_usd"]


def run_outage_scenario(provider, build_task):
    arrival_times = []

    def reject_during_outage(body):
        arrival_times.append(time.monotonic())
        is_down = arrival_times[-1] - arrival_times[0] < OUTAGE_S
        return MockError(529, "Overloaded") if is_down else get_user_text(body)

    provider.reply_handler = reject_during_outage
    run = build_echo_suite(CASE_COUNT, build_task()).run()
    assert_all_echoed(run)
    assert run.totals["retries"] == len(provider.requests) - CASE_COUNT > 0
    return run.totals["cost_usd"]


def run_truncated_reply_scenario(provider, build_task):
    provider.set_replies(MockReply("quest", "max_tokens"))
    task = build_task()
    [trial] = run = build_echo_suite(1, task).run()
    if isinstance(task, ek.Prompt):
        assert trial.status == "error" and "max_tokens" in trial.error
    else:
        assert (trial.status, trial.output) == ("fail", "quest")
    assert len(provider.requests) == 1
    return run.totals["cost_usd"]


ADAPTERS = {"prompt": build_prompt_task, "hook": build_function_task, "proxy": build_command_task}
SCENARIOS = {
    "cache": run_cache_scenario,
    "budget": run_budget_scenario,
    "429": run_rate_limit_scenario,
    "outage": run_outage_scenario,
    "truncated reply": run_truncated_reply_scenario,
    "stream": run_stream_scenario,
}


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_recorded_cost_equals_provider_bill(provider, monkeypatch, scenario, adapter):
    monkeypatch.setenv("EVALKIT_OUTAGE_WAIT_S", "20")
    recorded_usd = SCENARIOS[scenario](provider, ADAPTERS[adapter])
    assert provider.billed_usd > 0
    assert recorded_usd == pytest.approx(provider.billed_usd)
