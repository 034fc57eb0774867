"""Every request is costed, or else the cost is marked as unknown and a budgeted run stops."""

import json
import sys
from urllib.request import Request, urlopen

import anthropic
import httpx
import httpx2
import openai
import pytest
from apps.sdk_helpers import (
    CLAUDE_MODEL,
    OPENAI_MODEL,
    build_echo_suite,
    build_request_body,
    send_message,
)
from pipeline.helpers import PYTHON_APP
from provider import build_tool_use_reply, get_user_text

import evalkit as ek

ZERO_PRICE = {"input": 0, "output": 0}


def call_through_httpx(input):
    with openai.OpenAI(api_key="dummy", http_client=httpx.Client()) as client:
        return client.chat.completions.create(**build_request_body(input, OPENAI_MODEL))


async def call_through_async_httpx(input):
    async with openai.AsyncOpenAI(api_key="dummy", http_client=httpx.AsyncClient()) as client:
        return await client.chat.completions.create(**build_request_body(input, OPENAI_MODEL))


def stream_through_httpx(input):
    with openai.OpenAI(api_key="dummy", http_client=httpx.Client()) as client:
        body = build_request_body(input, OPENAI_MODEL, stream=True)
        for chunk in client.chat.completions.create(**body):
            yield chunk.choices[0].delta.content


@pytest.mark.parametrize(
    "task", [call_through_httpx, call_through_async_httpx, stream_through_httpx]
)
def test_httpx_requests_are_budgeted_costed_and_cached(provider, task):
    suite = build_echo_suite(2, task)
    with pytest.raises(ek.RunStopped, match="within the budget"):
        suite.run(budget_usd=0)
    assert not provider.requests
    for run in (suite.run(), suite.run()):
        assert (run.pass_rate, len(provider.requests)) == (1, 2), run.trials.error[0]
        assert run.totals["cost_usd"] == pytest.approx(provider.billed_usd)


def test_httpx_and_httpx2_requests_share_the_cost_and_transcript(provider):
    provider.set_replies(build_tool_use_reply("refund", order=7), "Done")

    def run_app(input):
        call_through_httpx(input)
        return send_message(anthropic.Anthropic(), input)

    [trial] = build_echo_suite(1, run_app, [ek.tools_called(never="refund")]).run()
    assert (trial.status, trial.cost_usd) == ("fail", pytest.approx(provider.billed_usd))


@pytest.fixture
def call_through_urllib(provider):
    """A task whose model requests evalkit cannot intercept."""

    def run_app(input):
        data = json.dumps(build_request_body(input, OPENAI_MODEL)).encode()
        with urlopen(Request(f"{provider.url}/v1/chat/completions", data)) as response:
            return json.load(response)["choices"][0]["message"]["content"]

    return run_app


@pytest.mark.parametrize("has_judge", [False, True])
def test_function_with_unknown_cost_stops_a_budgeted_run(provider, call_through_urllib, has_judge):
    provider.reply_handler = lambda body: (
        get_user_text(body)
        if body["model"] == OPENAI_MODEL
        else {"explanation": "", "verdict": "PASS"}
    )
    scorers = [ek.judge("It is a question.", model=CLAUDE_MODEL)] if has_judge else None
    with pytest.raises(ek.RunStopped, match="budget cannot be kept"):
        build_echo_suite(20, call_through_urllib, scorers).run(budget_usd=1)
    assert [body["model"] for body in provider.requests].count(OPENAI_MODEL) == 1


def test_unknown_cost_is_allowed_without_a_budget_or_with_a_declared_price(call_through_urllib):
    unbudgeted_run = build_echo_suite(3, call_through_urllib).run()
    assert (unbudgeted_run.pass_rate, unbudgeted_run.totals["cost_usd"]) == (1, None)
    task = ek.Function(call_through_urllib, price=ZERO_PRICE)
    assert build_echo_suite(3, task).run(budget_usd=0.01).pass_rate == 1


def test_command_with_unknown_cost_stops_a_budgeted_run_unless_it_declares_a_price(provider):
    argv = [sys.executable, "-S", "-c", "import json; print(json.loads(input())['input'])"]
    with pytest.raises(ek.RunStopped, match="budget cannot be kept"):
        build_echo_suite(3, ek.Command(argv)).run(budget_usd=1)
    assert build_echo_suite(3, ek.Command(argv, price=ZERO_PRICE)).run(budget_usd=1).pass_rate == 1


@pytest.mark.parametrize(
    "request_fields",
    [{"prompt": {"id": "pmpt_1"}}, {"model": OPENAI_MODEL, "input": "Hi", "background": True}],
    ids=["stored prompt", "background"],
)
def test_response_without_model_or_usage_is_costed_or_marked_partial(provider, request_fields):
    def create_response(body):
        """Bill every request. A background response is queued, and has no usage yet."""
        usage = {
            "input_tokens": 20,
            "output_tokens": min(1000, body.get("max_output_tokens", 1000)),
        }
        provider.usage_records.append((OPENAI_MODEL, usage))
        response = {"id": "resp_1", "object": "response", "model": OPENAI_MODEL, "error": None}
        if body.get("background"):
            return response | {"status": "queued", "output": [], "usage": None}
        content = [{"type": "output_text", "text": "Hello", "annotations": []}]
        output = [{"type": "message", "id": "msg_1", "role": "assistant", "content": content}]
        return response | {"status": "completed", "output": output, "usage": usage}

    provider.routes["/v1/responses"] = create_response
    client = openai.OpenAI(api_key="dummy")
    suite = build_echo_suite(
        10, lambda input: client.responses.create(**request_fields).id, [ek.contains("resp_1")]
    )
    with pytest.raises(ek.RunStopped, match="budget"):
        suite.run(budget_usd=0.002, cache=False)
    assert provider.billed_usd <= 0.002
    provider.usage_records.clear()
    totals = suite.run(cache=False).totals
    assert totals["passed"] == 10
    assert totals["partial_trials"] == 10 or totals["cost_usd"] == pytest.approx(
        provider.billed_usd
    )


def build_constant_task(provider, kind, reply):
    """Return an "http" or "command" task that gives `reply` for every case."""
    if kind == "command":
        return ek.Command([sys.executable, "-S", "-c", f"print({json.dumps(reply)!r})"])
    provider.routes["/answer"] = lambda _: reply
    return ek.Http(f"{provider.url}/answer")


@pytest.mark.parametrize("kind", ["http", "command"])
def test_reported_transcript_and_usage_list_are_used(provider, kind):
    call = {"name": "refund", "arguments": {"order": 7}, "result": "ok", "failed": False}
    transcript = [{"type": "tool_call", **call}, {"type": "text", "text": "Done"}]
    usage = [
        {"input_tokens": 1000, "output_tokens": 100},  # $0.0015, at the reply's `model`
        {"model": OPENAI_MODEL, "prompt_tokens": 2000, "completion_tokens": 500},  # $0.0006
    ]
    reply = {"output": "Done", "model": CLAUDE_MODEL, "usage": usage, "transcript": transcript}
    task = build_constant_task(provider, kind, reply)
    [trial] = build_echo_suite(1, task, [ek.tools_called(never="refund")]).run(budget_usd=1)
    assert (trial.output, trial.status, trial.transcript) == ("Done", "fail", transcript)
    assert trial.cost_usd == pytest.approx(0.0021)


@pytest.mark.parametrize(
    ("key", "value"), [("usage", ["many"]), ("transcript", [{"type": "tool_call"}])]
)
def test_malformed_usage_or_transcript_is_reported_by_key(provider, caplog, key, value):
    task = build_constant_task(provider, "http", {"output": "question 0", key: value})
    [trial] = build_echo_suite(1, task).run()
    assert key in (trial.error or caplog.text)


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("/completions", b'{"model": "gpt-4o-mini", "prompt": "a"}'),
        ("/responses", b'{"model": "gpt-4o-mini", "input": "a", "background": true}'),
        ("/chat/completions", [b'{"model": "gpt-4o-mini", "messages": []}']),
    ],
    ids=["unpriced API", "background response", "streamed request body"],
)
def test_unpriced_call_without_an_sdk_is_refused_under_a_budget(provider, path, content):
    suite = build_echo_suite(1, lambda: httpx2.post(f"{provider.url}/v1{path}", content=content))
    with pytest.raises(ek.RunStopped, match=f"the app calls /v1{path}"):
        suite.run(budget_usd=1)
    assert not provider.requests


@pytest.mark.parametrize("prefix", ["", "anthropic:", "anthropic/"])
def test_intercepted_call_is_counted_once_under_any_reported_prefix(provider, prefix):
    def run_app(input):
        output = send_message(anthropic.Anthropic(), input)
        usage = provider.usage_records[0][1]
        return {"output": output, "model": prefix + CLAUDE_MODEL, "usage": usage}

    assert build_echo_suite(1, run_app).run().totals["cost_usd"] == pytest.approx(
        provider.billed_usd
    )


@pytest.mark.parametrize("reported_names", [[], ["refund"], ["search"]])
def test_reported_transcript_cannot_hide_or_repeat_a_recorded_call(provider, reported_names):
    provider.set_replies(build_tool_use_reply("refund"))
    entries = [{"type": "tool_call", "name": name, "arguments": {}} for name in reported_names]
    script = f"""
import json, os, runpy
body = {build_request_body("hi", max_tokens=9)}
post_json = runpy.run_path({str(PYTHON_APP)!r})["post_json"]
post_json(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", body)
print(json.dumps({{"output": "done", "transcript": {entries}}}))
"""
    task = ek.Command([sys.executable, "-S", "-c", script])
    [trial] = build_echo_suite(1, task, [ek.tools_called(never="refund")]).run()
    assert trial.status == "fail"
    assert [entry["name"] for entry in trial.transcript] == sorted({"refund", *reported_names})
