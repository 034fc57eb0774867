"""An app's threads update the run's cost, cache and transcripts without losing updates."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from apps.sdk_helpers import build_echo_suite, build_request_body, send_message
from provider import MockError, get_user_text, make_concurrency_limited_echo

import evalkit as ek


@pytest.fixture(autouse=True)
def short_switch_interval():
    original_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(original_interval)


@pytest.mark.parametrize(
    "reply_handler", [get_user_text, make_concurrency_limited_echo(5)], ids=["free", "limited"]
)
def test_every_call_is_counted_cached_and_transcribed_once(provider, reply_handler):
    provider.reply_handler = reply_handler
    client = anthropic.Anthropic(max_retries=0)

    def run_app(input):
        send_message(client, input * 500)  # long enough to be stored separately
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda text: send_message(client, text), [input, input]))
        return send_message(client, input)

    suite = build_echo_suite(50, run_app)
    first_run = suite.run()
    assert (first_run.pass_rate, len(provider.usage_records)) == (1, 200)
    assert first_run.totals["spent_usd"] == pytest.approx(provider.billed_usd)
    second_run = suite.run()
    assert len(provider.usage_records) == 200
    for run in (first_run, ek.load_run(second_run.id)):
        for trial in run:
            texts = [entry["text"] for entry in trial.transcript]
            assert texts == [trial.input * 500, *[trial.input] * 3]


def test_cache_hits_still_occur_after_many_misses(provider, client):
    suite = build_echo_suite(120, lambda input: send_message(client, input))
    suite.run(only=[f"c{n}" for n in range(100, 120)])
    assert (suite.run().totals["cached"], len(provider.requests)) == (20, 120)


def test_timeout_excludes_wait_behind_rate_limited_call_but_includes_slow_reply(provider, client):
    rate_limit_errors = [MockError(429, headers={"retry-after": "3"})]

    def handle_request(body):
        time.sleep(2.5 if get_user_text(body) == "question 3" else 0)
        return rate_limit_errors.pop() if rate_limit_errors else get_user_text(body)

    provider.reply_handler = handle_request
    with ThreadPoolExecutor(1) as shared_pool:

        def run_app(input):
            time.sleep(0.3 if input == "question 3" else 0)  # makes this case the last in the queue
            return shared_pool.submit(send_message, client, input).result()

        run = build_echo_suite(4, run_app, timeout_s=2).run()
    assert run.trials.status.tolist() == ["pass", "pass", "pass", "error"]


def test_transcript_is_in_request_order_with_and_without_cache(client):
    def run_app(input):
        with client.messages.stream(**build_request_body("first", max_tokens=99)) as stream:
            send_message(client, "second")
            stream.until_done()
        return input

    suite = build_echo_suite(1, run_app)
    for [trial] in (suite.run(), suite.run()):
        assert [entry["text"] for entry in trial.transcript] == ["first", "second"]
