"""SDK calls made by an app are priced, cached, budgeted, rate-limited and transcribed."""

import asyncio
import gzip
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import httpx2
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
from provider import FAKE_API_KEY, MockError, MockReply, build_tool_use_reply, get_user_text
from provider_streams import encode_server_sent_events, iter_message_events

import evalkit as ek


def test_cost_equals_provider_bill_and_second_run_is_cached(helpdesk, provider):
    suite = ek.Suite.load(helpdesk)
    first_run = suite.run()
    assert (first_run.pass_rate, len(provider.requests)) == (1, 48)
    assert (
        first_run.totals["cost_usd"]
        == first_run.totals["spent_usd"]
        == pytest.approx(provider.billed_usd)
    )
    second_run = suite.run()
    assert (len(provider.requests), second_run.totals["spent_usd"]) == (48, 0)
    assert second_run.totals["cost_usd"] == first_run.totals["cost_usd"]
    assert [trial.transcript for trial in second_run] == [trial.transcript for trial in first_run]
    look_up_call = {"name": "look_up", "arguments": {"order": "7000"}, "result": "shipped"}
    assert next(iter(first_run)).transcript == [
        {"type": "text", "text": "orders"},
        {"type": "tool_call", **look_up_call, "failed": False},
        *[{"type": "text", "text": "Order 7000 is shipped."}] * 2,
    ]


@pytest.mark.parametrize("budget_usd", [0, 0.001, 0.004, 0.006])
def test_budget_is_never_exceeded(helpdesk, provider, budget_usd):
    with pytest.raises(ek.RunStopped, match="within the budget") as exc_info:
        ek.Suite.load(helpdesk).run(budget_usd=budget_usd)
    assert provider.billed_usd <= budget_usd
    assert bool(provider.requests) == bool(budget_usd)
    assert set(ek.load_run(exc_info.value.run_id).trials.status) <= {"pass"}


def test_switching_first_call_to_more_expensive_model_fails_gate(helpdesk):
    ek.Suite.load(helpdesk).accept(repetitions=1)
    assert ek.Suite.load(helpdesk).check()
    app_path = helpdesk / "helpdesk.py"
    app_path.write_text(
        app_path.read_text().replace(
            f'CLASSIFIER_MODEL = "{CLAUDE_MODEL}"', 'CLASSIFIER_MODEL = "claude-opus-5-6"'
        )
    )
    check = ek.Suite.load(helpdesk).check()
    assert check.verdict == "regressed"
    assert "cost per trial" in check.reasons[0]


@pytest.mark.parametrize(
    "style",
    [
        *(
            "call_async_httpx",
            "stream_async_aiohttp",
            "call_blocking_in_coroutine",
            "call_in_thread_pool",
            "call_on_new_event_loop",
        ),
        *("call_in_pool_blocking_loop", "run_second_loop_blocking_first"),
        *("stream_chat", "close_chat_stream_at_finish_reason", "call_responses_api"),
        *("return_message", "return_completion", "call_and_report_usage"),
        *("return_response", "yield_chunks", "yield_chunks_async"),
    ],
)
def test_every_call_style_is_recorded_once(provider, style):
    suite = build_echo_suite(2, build_tasks_by_call_style()[style])
    with pytest.raises(ek.RunStopped, match="within the budget"):
        suite.run(budget_usd=0)
    for run in (suite.run(budget_usd=1), suite.run()):
        assert (run.pass_rate, len(provider.requests)) == (1, 2), run.trials.error[0]
        assert run.totals["cost_usd"] == pytest.approx(provider.billed_usd)
        assert not run.totals["partial_trials"]
        assert all(trial.transcript == [{"type": "text", "text": trial.input}] for trial in run)


def test_parallel_calls_share_a_budget_on_the_callers_loop(provider):
    provider.set_replies(MockReply(usage={"input_tokens": 20, "output_tokens": 99}))

    async def main():
        async with anthropic.AsyncAnthropic() as client:

            async def run_task(input):
                calls = (
                    client.messages.create(**build_request_body(input, max_tokens=99))
                    for _ in range(4)
                )
                return len(await asyncio.gather(*calls))

            await build_echo_suite(30, run_task).arun(budget_usd=0.02)

    with pytest.raises(ek.RunStopped, match="within the budget") as exc_info:
        asyncio.run(main())
    totals = ek.load_run(exc_info.value.run_id).totals
    assert 0.015 < provider.billed_usd <= 0.02
    recorded_usd = (totals["spent_usd"] or 0) + totals["discarded_usd"]
    assert (
        recorded_usd
        <= provider.billed_usd + 1e-9
        <= recorded_usd + totals["maybe_billed_usd"] + 2e-9
    )


def test_bedrock_call_is_priced_and_cached(provider):
    client = anthropic.AnthropicBedrock(
        api_key=FAKE_API_KEY, aws_region="us-east-1", base_url=provider.url
    )

    def run_task(input):
        model = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
        return client.messages.create(**build_request_body(input, model, max_tokens=99))

    runs = [build_echo_suite(1, run_task).run() for _ in range(2)]
    assert [(run.pass_rate, run.totals["cost_usd"] > 0) for run in runs] == [(1, True)] * 2
    assert len(provider.requests) == 1


def test_tool_results_are_read_from_both_of_openais_apis(provider):
    openai_client = openai.OpenAI(api_key="dummy")
    provider.reply_handler = lambda body: (
        "done" if get_user_text(body) == "42" else build_tool_use_reply("add", a=1)
    )

    def call_chat_api(input):
        turn = (
            openai_client.chat.completions.create(**build_request_body(input, OPENAI_MODEL))
            .choices[0]
            .message
        )
        result = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "42"}
        return openai_client.chat.completions.create(model=OPENAI_MODEL, messages=[turn, result])

    def call_responses_api(input):
        items = openai_client.responses.create(
            model=OPENAI_MODEL, input=build_request_body(input)["messages"]
        ).output
        result = {"type": "function_call_output", "call_id": items[-1].call_id, "output": "42"}
        return openai_client.responses.create(
            model=OPENAI_MODEL, input=[*items, result]
        ).output_text

    for task in (call_chat_api, call_responses_api):
        [trial] = build_echo_suite(1, task, [ek.tools_called("add")]).run()
        assert (trial.status, trial.transcript[0]["result"]) == ("pass", "42"), trial.error


def test_embeddings_add_cost_but_do_not_set_trial_model(provider, client):
    usage = {"prompt_tokens": 1_000_000, "total_tokens": 1_000_000}
    provider.routes["/v1/embeddings"] = lambda _: {"data": [{"embedding": [1.0]}], "usage": usage}
    openai_client = openai.OpenAI(api_key="dummy")

    def run_task(input):
        answer = send_message(client, input)
        openai_client.embeddings.create(model="text-embedding-3-small", input=answer)
        return answer

    [trial] = build_echo_suite(1, run_task).run(budget_usd=1)
    assert (trial.model, trial.cost_usd) == (
        CLAUDE_MODEL,
        pytest.approx(provider.billed_usd + 0.02),
    )


def test_identical_requests_are_cached_separately_and_retry_shares_cache_entry(provider, client):
    provider.set_replies(MockError(500), "a", "b", "c")
    suite = build_echo_suite(
        1, lambda input: send_message(client, input) + send_message(client, input)
    )
    assert [suite.run().trials.output.item() for _ in range(2)] == ["ab", "ab"]
    assert len(provider.requests) == 3


def test_retry_after_a_cancelled_request_shares_its_cache_entry(provider):
    request_received, may_reply = threading.Event(), threading.Event()

    def delay_first_reply(body):
        if not request_received.is_set():
            request_received.set()
            may_reply.wait(10)
        return get_user_text(body)

    async def run_app(input):
        async with anthropic.AsyncAnthropic() as client:
            body = build_request_body(input, max_tokens=9)
            if not request_received.is_set():
                first_call = asyncio.ensure_future(client.messages.create(**body))
                await asyncio.to_thread(request_received.wait, 10)
                first_call.cancel()
                await asyncio.wait([first_call])
            return await client.messages.create(**body)

    provider.reply_handler = delay_first_reply
    suite = build_echo_suite(1, run_app)
    assert [suite.run().pass_rate for _ in range(2)] == [1, 1]
    may_reply.set()
    assert len(provider.requests) == 2


def test_gateway_and_beta_headers_are_part_of_cache_key(provider, client):
    def run_and_count_requests(headers):
        client_with_headers = client.with_options(default_headers=headers)
        build_echo_suite(1, lambda input: send_message(client_with_headers, input)).run()
        return len(provider.requests)

    header_variants = [
        {},
        {"x-request-id": "7"},
        {"x-gateway-config": "b"},
        {"anthropic-beta": "c"},
    ]
    assert list(map(run_and_count_requests, header_variants)) == [1, 1, 2, 3]


def test_scorer_calls_count_as_judge_cost_and_setup_calls_as_spend(provider, client):
    def score_with_model(output):
        return bool(send_message(client, "a much longer request, from the scorer"))

    def run_task(input, fixture):
        return send_message(client, input)

    [trial] = build_echo_suite(
        1, run_task, [score_with_model], setup=lambda: send_message(client, "set-up")
    ).run()
    assert 0 < trial.cost_usd < trial.judge_cost_usd
    assert trial.spent_usd == pytest.approx(provider.billed_usd)
    assert len(trial.transcript) == 1


def test_a_prompt_in_the_function_is_counted_once(provider, client):
    prompts = [ek.Prompt(CLAUDE_MODEL), ek.Prompt(CLAUDE_MODEL, client=client)]
    [trial] = build_echo_suite(
        1, lambda input: prompts[0](prompts[1](send_message(client, input)))
    ).run()
    assert (trial.cost_usd, len(provider.requests)) == (pytest.approx(provider.billed_usd), 3)


def test_a_stream_reaches_the_app_as_it_arrives(provider, client):
    first_chunk_received = threading.Event()
    wait_results = []
    provider.set_replies(
        MockReply(
            "word " * 30,
            on_stream_midpoint=lambda: wait_results.append(first_chunk_received.wait(10)),
        )
    )

    def run_task(input):
        with client.messages.stream(**build_request_body(input, max_tokens=99)) as stream:
            return [first_chunk_received.set() or text for text in stream.text_stream]

    assert build_echo_suite(1, run_task).run().totals["cost_usd"] == pytest.approx(
        provider.billed_usd
    )
    assert wait_results == [True]


def test_call_made_while_reading_stream_does_not_deadlock(provider, client):
    def run_task(input):
        with client.messages.stream(**build_request_body("abc", max_tokens=99)) as stream:
            return [send_message(client, input) for _ in stream.text_stream][-1]

    run = build_echo_suite(2, run_task).run(budget_usd=1, concurrency=1)
    assert (run.pass_rate, run.totals["cost_usd"]) == (1, pytest.approx(provider.billed_usd))


def test_compressed_mock_transport_stream_is_parsed_and_not_replayed_to_real_client(
    provider, client
):
    message = provider.create_message(build_request_body("mocked", max_tokens=9))[1]
    headers = {"content-type": "text/event-stream", "content-encoding": "gzip"}
    compressed_body = gzip.compress(encode_server_sent_events(iter_message_events(message)))
    mock_transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers=headers, content=compressed_body)
    )
    clients = [anthropic.Anthropic(http_client=httpx2.Client(transport=mock_transport)), client]

    def run_task(input):
        with clients.pop(0).messages.stream(**build_request_body(input, max_tokens=9)) as stream:
            return stream.get_final_text()

    runs = [build_echo_suite(1, run_task).run() for _ in range(2)]
    assert [run.trials.output.item() for run in runs] == ["mocked", "question 0"]
    assert runs[0].totals["cost_usd"] > 0


def test_only_replies_containing_credentials_are_excluded_from_cache(provider, client):
    leaked_key = "sk-ant-" + "a1b2" * 8
    provider.reply_handler = lambda body: (
        leaked_key if get_user_text(body) == "leak" else get_user_text(body)
    )
    suite = build_echo_suite(
        3, lambda input: [send_message(client, text) for text in ("leak", input)][-1]
    )
    first_run = suite.run()
    suite.run()
    assert [get_user_text(body) for body in provider.requests[6:]] == ["leak"] * 3
    assert [trial.transcript[0]["text"] for trial in first_run] == ["[redacted]"] * 3
    assert leaked_key.encode() not in b"".join(
        path.read_bytes() for path in Path().rglob("store.sqlite*")
    )


def test_tools_that_the_provider_runs_are_in_the_transcript(provider, client):
    call = {"id": "mcp_1", "name": "refund"}
    tool_use_block = {"type": "mcp_tool_use", **call, "input": {"order": 7}}
    blocks = [
        {"type": "text", "text": "Let me see."},
        tool_use_block,
        {"type": "text", "text": "Done"},
    ]
    provider.set_replies(MockReply(blocks))
    message = {"type": "message", "content": [{"type": "output_text", "text": "Done"}]}
    items = [{"type": "mcp_call", **call, "arguments": '{"order": 7}'}, message]
    provider.routes["/v1/responses"] = lambda _: {"status": "completed", "output": items}
    tasks = [
        ek.Prompt(CLAUDE_MODEL),
        ek.Prompt(f"openai-responses:{OPENAI_MODEL}"),
        build_tasks_by_call_style()["return_message"],
    ]
    for task in tasks * 2:
        [trial] = build_echo_suite(1, task, [ek.tools_called(never="refund")]).run()
        assert (trial.output, trial.status) == ("Done", "fail")
        assert trial.transcript[0]["arguments"] == {"order": 7}


def test_a_key_that_only_the_apps_client_has_is_redacted(provider):
    openai_client = openai.OpenAI(api_key="from-a-vault-0123456789")

    def run_task(input):
        openai_client.chat.completions.create(**build_request_body(input, OPENAI_MODEL))
        return f"My key is {openai_client.api_key}"

    assert build_echo_suite(1, run_task).run().trials.output.item() == "My key is [redacted]"


def test_timed_out_task_sends_no_further_requests(provider, client):
    task_may_continue = threading.Event()
    raised_errors = queue.Queue()

    def send_after_timeout(input):
        task_may_continue.wait()
        try:
            send_message(client, input)
        except BaseException as error:
            raised_errors.put(error)

    build_echo_suite(1, send_after_timeout, timeout_s=0.02).run()
    task_may_continue.set()
    assert raised_errors.get(timeout=10)
    assert not provider.requests


def test_non_model_requests_pass_through_and_headers_are_not_stored(provider, client):
    provider.routes["/v1/messages/count_tokens"] = lambda _: {"input_tokens": 3}
    provider.routes["/sms/v1/messages"] = lambda _: {"sent": True}
    provider.set_replies(MockReply(headers={"x-from-server": "server-canary"}))
    client_with_headers = client.with_options(default_headers={"x-tenant": "client-canary"})

    def run_task(input):
        client.messages.count_tokens(**build_request_body(input))
        httpx2.post(f"{provider.url}/sms/v1/messages", json={"to": "a", "text": input})
        return send_message(client_with_headers, input)

    for _ in range(2):
        assert build_echo_suite(1, run_task).run().totals["cost_usd"] == pytest.approx(
            provider.billed_usd
        )
    assert len(provider.requests) == 5
    store_bytes = b"".join(path.read_bytes() for path in Path(".evalkit").iterdir())
    assert b"-canary" not in store_bytes and FAKE_API_KEY.encode() not in store_bytes


def test_concurrent_runs_and_notebook_calls_are_attributed_separately(provider, client):
    server_may_reply = threading.Event()

    def handle_request(body):
        """Echo requests from a notebook cell at once, and others after `server_may_reply`."""
        text = get_user_text(body)
        is_released = "cell" in text or server_may_reply.wait(10)
        return is_released and text

    provider.reply_handler = handle_request
    one_call_suite = build_echo_suite(4, lambda input: send_message(client, input), name="once")
    two_call_suite = build_echo_suite(
        4, lambda input: send_message(client, send_message(client, input)), name="twice"
    )
    handles = [suite.start(budget_usd=1, cache=False) for suite in (one_call_suite, two_call_suite)]
    while len(provider.requests) < 2:
        time.sleep(0.005)
    send_message(client, "a cell")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(send_message, client, "a cell's pool").result()
    provider.usage_records.clear()
    server_may_reply.set()
    totals = [handle.result().totals for handle in handles]
    expected_costs = [provider.billed_usd / 3, provider.billed_usd * 2 / 3]
    assert [run_totals["cost_usd"] for run_totals in totals] == pytest.approx(expected_costs)
    assert [run_totals["partial_trials"] for run_totals in totals] == [0, 0]


def test_sdk_imported_during_trial_is_intercepted_and_not_imported_eagerly(provider):
    script = f"""
import sys, evalkit as ek

def import_and_call(input):
    import httpx2
    headers = {{"authorization": "Bearer dummy"}}
    url = "{provider.url}/v1/chat/completions"
    return httpx2.post(url, json={build_request_body("hi", OPENAI_MODEL)}, headers=headers).text

ek.Suite([{{"input": "a"}}], str.upper, [ek.regex(".")]).run()
assert "httpx2" not in sys.modules
print(ek.Suite([{{"input": "a"}}], import_and_call, [ek.regex(".")]).run().totals["cost_usd"])
"""
    stdout = subprocess.check_output([sys.executable, "-c", script])
    assert float(stdout) == pytest.approx(provider.billed_usd) and provider.usage_records


def test_cost_and_transcripts_are_returned_from_dask_workers(helpdesk, provider, monkeypatch):
    monkeypatch.setenv("DEFER_PYDANTIC_BUILD", "false")  # replaces build_sdk_models in workers
    distributed = pytest.importorskip("distributed")
    suite = ek.Suite.load(helpdesk)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": "dask"}
    with distributed.Client(n_workers=1, threads_per_worker=2, **options) as dask:
        executor = dask.get_executor(pure=False)
        with pytest.raises(ek.RunStopped, match="within the budget"):
            suite.run(executor=executor, budget_usd=0)
        assert not provider.requests
        run = suite.run(executor=executor)
    assert not [trial.error for trial in run if trial.error]
    assert (run.pass_rate, run.totals["cost_usd"]) == (1, pytest.approx(provider.billed_usd))


def test_langchain_anthropic_calls_are_priced_cached_and_transcribed(provider, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    langchain = pytest.importorskip("langchain_anthropic", reason="LangChain is not installed")
    provider.reply_handler = lambda body: (
        "done" if len(body["messages"]) > 1 else build_tool_use_reply("add", a=1)
    )

    def add(a: int) -> int:
        """Adds one."""
        return a + 1

    chat_model = langchain.ChatAnthropic(
        model=CLAUDE_MODEL, base_url=provider.url, api_key=FAKE_API_KEY, max_tokens=99
    )
    chat_model = chat_model.bind_tools([add])

    async def run_agent(input):
        turn = await chat_model.ainvoke(input)
        [call] = turn.tool_calls
        result = {"role": "tool", "tool_call_id": call["id"], "content": str(add(**call["args"]))}
        return "".join(chunk.text for chunk in chat_model.stream([("user", input), turn, result]))

    suite = build_echo_suite(3, run_agent, [ek.tools_called("add"), ek.contains("done")])
    for run in (suite.run(), suite.run()):
        assert (run.pass_rate, len(provider.requests)) == (1, 6), run.trials.error[0]
        assert run.totals["cost_usd"] == pytest.approx(provider.billed_usd)
        assert {trial.transcript[0]["result"] for trial in run} == {"2"}
