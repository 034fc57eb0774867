"""App SDK calls that fail, are stopped or are not intercepted never count as valid results."""

import asyncio
import json
import logging
import multiprocessing
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import replace

import anthropic
import openai
import pytest
from apps.sdk_helpers import (
    CLAUDE_MODEL,
    OPENAI_MODEL,
    build_echo_suite,
    build_request_body,
    build_tasks_by_call_style,
    send_message,
)
from provider import (
    MockError,
    MockReply,
    build_tool_use_reply,
    get_user_text,
    make_concurrency_limited_echo,
)

import evalkit as ek


def test_run_stops_despite_app_retries_and_exception_handlers(provider):
    client = anthropic.Anthropic(max_retries=50)

    def retry_forever(input):
        while True:
            try:
                return send_message(client, input)
            except Exception:
                continue

    def catch_base_exception(input):
        try:
            return send_message(client, input)
        except BaseException:
            return input

    for task in (retry_forever, catch_base_exception):
        with pytest.raises(ek.RunStopped, match="within the budget") as exc_info:
            build_echo_suite(5, task).run(budget_usd=0)
        assert ek.load_run(exc_info.value.run_id).trials.empty
    assert not provider.requests
    provider.set_replies(MockError(401))
    with pytest.raises(ek.RunStopped, match="401"):
        build_echo_suite(5, catch_base_exception).run()


def test_budget_adds_token_limit_to_request_without_one(provider):
    suite = build_echo_suite(1, build_tasks_by_call_style()["return_completion"])
    suite.run(cache=False)
    provider.set_replies(MockReply("cut", "max_tokens"))
    with pytest.raises(ek.RunStopped, match="Give it one in the app"):
        suite.run(budget_usd=1)
    assert [body.get("max_completion_tokens") for body in provider.requests] == [None, 8192]


def test_rate_limit_is_retried_and_other_errors_propagate_to_app(provider):
    client = anthropic.Anthropic(max_retries=0)
    echo_handler = make_concurrency_limited_echo(3)
    provider.reply_handler = lambda body: (
        MockError(500) if get_user_text(body) == "question 0" else echo_handler(body)
    )
    run = build_echo_suite(60, lambda input: send_message(client, input)).run()
    assert (run.totals["passed"], run.totals["retries"] > 0) == (59, True)
    assert run.trials.error[0].startswith("InternalServerError")


@pytest.mark.parametrize("case_count", [2, 30])
def test_calls_are_retried_during_outage(provider, monkeypatch, case_count):
    monkeypatch.setenv("EVALKIT_OUTAGE_WAIT_S", "20")
    client = anthropic.Anthropic(max_retries=0)
    failures = [MockError(529)] * min(3 * case_count, 19)
    provider.reply_handler = lambda body: failures.pop() if failures else get_user_text(body)
    run = build_echo_suite(case_count, lambda input: send_message(client, input)).run()
    assert (run.pass_rate, run.totals["retries"]) == (1, min(3 * case_count, 19))


class ServerRestarter(logging.Handler):
    """Makes `provider` refuse connections until evalkit has logged `retry_count` retries."""

    def __init__(self, provider, retry_count):
        super().__init__()
        self.provider = provider
        self.remaining_retry_count = retry_count

    def stop_server(self):
        self.provider.shutdown()
        self.provider.socket.close()
        # A bound socket that does not listen refuses connections, and keeps the port reserved.
        self.provider.socket = socket.socket()
        self.provider.server_bind()

    def emit(self, record):
        self.remaining_retry_count -= 1
        if self.remaining_retry_count == 0:
            self.provider.server_activate()
            threading.Thread(target=self.provider.serve_forever, args=[0.01], daemon=True).start()


@pytest.mark.parametrize("is_async", [False, True])
def test_calls_are_retried_during_server_restart(provider, monkeypatch, caplog, is_async):
    monkeypatch.setenv("EVALKIT_OUTAGE_WAIT_S", "20")
    options = {"max_retries": 0, "default_headers": {"Connection": "close"}}
    restarter = ServerRestarter(provider, retry_count=12)
    caplog.set_level(logging.INFO, "evalkit")
    monkeypatch.setattr(logging.getLogger("evalkit"), "handlers", [restarter])
    restart_barrier = threading.Barrier(12, restarter.stop_server)

    async def send(text):
        if not is_async:
            return await asyncio.to_thread(send_message, anthropic.Anthropic(**options), text)
        async with anthropic.AsyncAnthropic(**options) as client:
            message = await client.messages.create(**build_request_body(text, max_tokens=100))
            return message.content[0].text

    def run_app(input):
        asyncio.run(send("First"))
        restart_barrier.wait()
        return asyncio.run(send(input))

    run = build_echo_suite(12, run_app).run()
    assert run.pass_rate == 1
    assert run.totals["retries"] >= 12
    assert run.totals["cost_usd"] == pytest.approx(provider.billed_usd)
    assert (run.totals["partial_trials"], run.totals["maybe_billed_requests"]) == (0, 0)


def test_connection_error_from_never_reached_server_propagates_to_app_fallback(provider, client):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}"
        unreachable_client = anthropic.Anthropic(base_url=url, max_retries=0)

        def run_app(input):
            with suppress(anthropic.APIConnectionError):
                return send_message(unreachable_client, input)
            return send_message(client, input)

        run = build_echo_suite(12, run_app).run()
    assert (run.pass_rate, run.totals["retries"]) == (1, 0)


@pytest.mark.parametrize(
    ("replies", "expected_status"),
    [
        *(([MockError(status_code)], "error") for status_code in (0, 404, 500, 529)),
        ([MockReply("half of an answer", truncate_stream=True)], "error"),
        ([MockError(400, "The prompt is too long")], "pass"),
        ([MockError(500), "At the second try"], "pass"),
    ],
)
def test_app_fallback_output_after_provider_failure_is_an_error(provider, replies, expected_status):
    openai_client = openai.OpenAI(api_key="dummy", max_retries=0)
    provider.set_replies(*replies)

    def call_with_fallback_text(input):
        for _ in range(2):
            with suppress(openai.APIError):
                stream = openai_client.chat.completions.create(
                    **build_request_body(input, OPENAI_MODEL, stream=True)
                )
                return "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        return "Sorry, try again later."

    [trial] = build_echo_suite(1, call_with_fallback_text, [ek.excludes("refund")]).run()
    assert trial.status == expected_status, trial.error


def test_budget_includes_server_side_conversation_history(provider, client):
    @anthropic.beta_tool
    def add_note() -> str:
        """Takes a note."""
        return "Noted."

    def handle_request(body):
        history_tokens = 20_000 * ("previous_message_id" in body["thread"])
        usage = {
            "input_tokens": 20 + history_tokens,
            "output_tokens": 10 if history_tokens else 20_000,
        }
        return (
            MockReply("Done", usage=usage)
            if history_tokens
            else replace(build_tool_use_reply("add_note"), usage=usage)
        )

    def run_agent(input):
        options = build_request_body(input, max_tokens=20_000, tools=[add_note])
        return client.beta.messages.tool_runner(**options).until_done()

    provider.reply_handler = handle_request
    suite = build_echo_suite(1, run_agent, [ek.tools_called("add_note")])
    with pytest.raises(ek.RunStopped, match="within the budget"):
        suite.run(budget_usd=0.11, cache=False)
    assert provider.billed_usd <= 0.11
    [trial] = suite.run()
    assert (trial.output, trial.transcript[0]["result"]) == ("Done", "Noted.")


def make_task_with_untracked_thread(client):
    def run_task(input):
        thread = threading.Thread(target=send_message, args=[client, input])
        thread.start()
        thread.join()
        return send_message(client, input)

    return run_task


def test_call_outside_trial_context_marks_cost_partial_and_discards_transcript(client, evalkit):
    run = build_echo_suite(2, make_task_with_untracked_thread(client), [ek.tools_called([])]).run()
    assert run.totals["partial_trials"] == 2
    assert run.trials.error.str.contains("no transcript").all()
    for html in (run._repr_html_(), ek.load_run(run.id)._repr_html_()):
        assert "at least $" in html and "may be partial" in html


def test_call_outside_trial_context_stops_budgeted_run(provider, client):
    with pytest.raises(ek.RunStopped, match="budget cannot be kept"):
        build_echo_suite(20, make_task_with_untracked_thread(client)).run(budget_usd=5)
    assert len(provider.requests) == 2


def test_partially_read_stream_marks_cost_partial(provider, client):
    stream_may_finish = threading.Event()
    provider.set_replies(
        MockReply("word " * 30, on_stream_midpoint=lambda: stream_may_finish.wait(10))
    )

    def run_task(input):
        with client.messages.stream(**build_request_body(input, max_tokens=99)) as stream:
            return next(iter(stream.text_stream))

    totals = build_echo_suite(1, run_task).run().totals
    stream_may_finish.set()
    assert (totals["partial_trials"], totals["maybe_billed_requests"]) == (1, 1)
    assert totals["maybe_billed_usd"] >= provider.billed_usd


def test_unpriced_endpoint_marks_cost_partial_and_stops_budgeted_run(provider):
    provider.routes["/v1/images/generations"] = lambda _: {"data": [{"url": "a.png"}]}
    openai_client = openai.OpenAI(api_key="dummy")
    suite = build_echo_suite(
        1, lambda input: openai_client.images.generate(prompt=input).data[0].url
    )
    with pytest.raises(ek.RunStopped, match="calls /v1/images/generations"):
        suite.run(budget_usd=5)
    assert not provider.requests
    assert suite.run().totals["partial_trials"] == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_process_can_send_requests(provider, client):
    def run_task(input):
        child = multiprocessing.get_context("fork").Process(
            target=send_message, args=[client, input]
        )
        child.start()
        child.join(10)
        child.kill()
        return input

    build_echo_suite(1, run_task).run()
    assert len(provider.requests) == 1


def test_watch_calls_false_disables_interception(helpdesk, provider):
    suite_path = helpdesk / "suite.yaml"
    suite_path.write_text(json.dumps(json.loads(suite_path.read_text()) | {"watch_calls": False}))
    suite = ek.Suite.load(helpdesk)
    runs = [suite.run(only="c0") for _ in range(2)]
    assert (len(provider.requests), runs[1].totals["cost_usd"]) == (8, None)
    assert "no transcript" in runs[0].trials.error[0]
    with pytest.raises(ek.RunStopped, match="reports no usage"):
        suite.run(budget_usd=1)
    assert len(provider.requests) == 12


@pytest.mark.parametrize("scorer", [ek.tools_called([]), lambda transcript: transcript == []])
def test_a_scorer_that_needs_a_transcript_errors_without_one(provider, scorer):
    usage = {"input_tokens": 1000, "output_tokens": 100}
    run_without_transcript = build_echo_suite(
        1, lambda: {"output": "hi", "model": CLAUDE_MODEL, "usage": usage}, [scorer]
    ).run()
    assert (run_without_transcript.trials.output[0], run_without_transcript.totals["cost_usd"]) == (
        "hi",
        pytest.approx(0.0015),
    )
    run_with_transcript = build_echo_suite(1, ek.Prompt(CLAUDE_MODEL), [scorer]).run()
    for run, expected_status in ((run_without_transcript, "error"), (run_with_transcript, "pass")):
        assert run.trials.status[0] == run.rescore([scorer]).trials.status[0] == expected_status
