"""Response validation and cost calculation across providers and OpenAI-compatible servers."""

import json

import genai_prices
import pytest
from hypothesis import given
from hypothesis import strategies as st
from provider import MockRawResponse, MockReply, build_tool_use_reply

import evalkit as ek
from evalkit.providers.messages import Usage
from evalkit.providers.model import Model

CLAUDE_MODEL = "claude-sonnet-5-6"
LOCAL_MODEL = "openai:local"
REASONING_MODEL = "openai:gpt-6-luna"
PASS_VERDICT_JSON = json.dumps({"explanation": "Fine.", "verdict": "pass"})


def run_single_case(task, scorer=None, input="hi", **options):
    return ek.Suite([{"input": input}], task, [scorer or ek.regex(".")]).run(**options)


def run_single_trial(*arguments, **options):
    [trial] = run_single_case(*arguments, **options)
    return trial


def refund(order: int) -> str:
    """Refund an order."""
    return f"refunded {order}"


def build_chat_response(message, finish_reason="stop", **choice):
    return MockRawResponse(
        {"choices": [{"message": message, "finish_reason": finish_reason, **choice}]}
    )


@pytest.mark.parametrize("model", [CLAUDE_MODEL, LOCAL_MODEL])
@pytest.mark.parametrize("stop_reason", ["abort", None, "tool_use"])
def test_unexpected_stop_reason_is_an_error_and_not_cached(provider, model, stop_reason):
    provider.set_replies(MockReply("half", stop_reason), "whole")
    first_trial = run_single_trial(ek.Prompt(model))
    second_trial = run_single_trial(ek.Prompt(model))
    assert (first_trial.status, first_trial.scores, second_trial.output) == ("error", [], "whole")


@pytest.mark.parametrize(
    ("model", "error_response"),
    [
        (LOCAL_MODEL, MockReply("half", "error")),
        (LOCAL_MODEL, MockReply("half", "insufficient_system_resource")),
        (
            LOCAL_MODEL,
            build_chat_response({"content": "half"}, error={"code": 502, "message": "upstream"}),
        ),
        (
            LOCAL_MODEL,
            MockRawResponse({"error": {"code": "rate_limit_exceeded", "message": "slow down"}}),
        ),
        (LOCAL_MODEL, MockRawResponse({"error": "the runner crashed"})),
        (CLAUDE_MODEL, MockRawResponse({"type": "error", "error": {"type": "overloaded_error"}})),
        (
            "openai-responses:m",
            MockRawResponse({"status": "failed", "error": {"code": "server_error"}}),
        ),
    ],
)
def test_error_body_with_status_200_is_retried(provider, model, error_response):
    error_response.headers = {"retry-after-ms": "1"}
    provider.set_replies(error_response, "whole")
    trial = run_single_trial(ek.Prompt(model))
    assert (trial.output, trial.retries) == ("whole", 1)


def test_error_body_with_status_200_is_classified_by_error_code(provider):
    provider.set_replies(MockRawResponse({"error": {"code": 400, "message": "too long"}}))
    assert "too long" in run_single_trial(ek.Prompt(LOCAL_MODEL)).error
    assert len(provider.requests) == 1
    provider.set_replies(MockRawResponse({"error": {"code": 402, "message": "no credit"}}))
    with pytest.raises(ek.RunStopped, match="spend limit"):
        run_single_case(ek.Prompt(LOCAL_MODEL))


def test_failed_partial_reply_counts_toward_spend(provider):
    provider.set_replies(MockReply("half", "error", headers={"retry-after-ms": "1"}), "whole")
    assert (
        run_single_trial(ek.Prompt(LOCAL_MODEL, price={"input": 0, "output": 1e5})).spent_usd == 2
    )


@pytest.mark.parametrize(
    ("content", "output"),
    [
        ("<think>It is no.</think>\n\nYes", "Yes"),
        ("\n<think>\n</think>Yes </think>", "Yes </think>"),
        ("It is no.\n</think>\n\nYes", "Yes"),
        ("Put it in <think> and </think>.", "Put it in <think> and </think>."),
        ("It ends at </think>.", "It ends at </think>."),
        ([{"type": "thinking", "thinking": []}, {"type": "text", "text": "Yes"}], "Yes"),
    ],
)
def test_output_excludes_thinking_content(provider, content, output):
    provider.set_replies(
        MockReply(message_overrides={"content": content, "reasoning_content": "It is no."})
    )
    assert [run_single_trial(ek.Prompt(LOCAL_MODEL)).output for _ in ("fresh", "cached")] == [
        output
    ] * 2


@pytest.mark.parametrize("text", ["<think>It is", "<think>No.</think> "])
def test_thinking_with_no_answer_is_an_error(provider, text):
    provider.set_replies(text)
    assert "no answer" in run_single_trial(ek.Prompt(LOCAL_MODEL), ek.excludes("secret")).error


@pytest.mark.parametrize(
    "reply_template", ["<think>{{}}</think>{}", "```json\n{}\n```\n", "<think></think>\n```{}```"]
)
def test_verdict_is_parsed_after_thinking_or_inside_code_fence(provider, reply_template):
    provider.set_replies(reply_template.format(PASS_VERDICT_JSON))
    assert run_single_trial(str.upper, ek.judge("Kind.", model=LOCAL_MODEL)).status == "pass"


def test_nonstandard_tool_calls_run_and_assistant_turn_is_resent_with_ids(provider):
    calls = [
        {"type": "function", "function": {"name": "refund", "arguments": {"order": n}}}
        for n in (1, 2)
    ]
    thinking = {"reasoning_content": "Both.", "reasoning_details": [{"data": "sealed"}]}
    turn = {"role": "assistant", "content": "", "tool_calls": calls, **thinking}
    provider.set_replies(build_chat_response(turn), "Done.")
    trial = run_single_trial(ek.Prompt(LOCAL_MODEL, tools=[refund]))
    assert [step["result"] for step in trial.transcript] == ["refunded 1", "refunded 2"]
    resent_turn = provider.requests[1]["messages"][1]
    assert len({call.pop("id") for call in resent_turn["tool_calls"]}) == 2
    assert (trial.output, resent_turn) == ("Done.", turn)


@pytest.mark.parametrize(
    ("model", "params", "path"),
    [
        (REASONING_MODEL, {}, "/v1/responses"),
        (
            "openai:gpt-5.4",
            {"reasoning_effort": "low", "max_completion_tokens": 99},
            "/v1/responses",
        ),
        ("openai:gpt-5.4", {}, "/v1/chat/completions"),
        (REASONING_MODEL, {"reasoning_effort": "none"}, "/v1/chat/completions"),
    ],
)
def test_tool_loops_work_on_openais_reasoning_models(provider, model, params, path):
    provider.set_replies(build_tool_use_reply("refund", order=7), '["done"]')
    task = ek.Prompt(
        model, "Help.", tools=[refund], params=params, schema={"items": {"type": "string"}}
    )
    first_trial = run_single_trial(task, ek.tools_called("refund"))
    second_trial = run_single_trial(task)
    assert (first_trial.status, first_trial.output, first_trial.cost_usd > 0) == (
        "pass",
        '["done"]',
        True,
    )
    assert (second_trial.cached, provider.request_paths) == (True, [path] * 2)


def test_responses_api_request_includes_reasoning_and_case_history(provider):
    call = {"id": "c", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
    history = [
        {"role": "user", "content": [{"type": "text", "text": "Refund it"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Which?"},
        {"role": "user", "content": "7"},
    ]
    provider.set_replies(build_tool_use_reply("refund", order=7), MockReply("cut", "max_tokens"))
    task = ek.Prompt(REASONING_MODEL, tools=[refund], params={"reasoning_effort": "high"})
    assert "truncated" in run_single_trial(task, input=history).error
    request_body = provider.requests[1]
    assert (request_body["reasoning"], request_body["store"]) == ({"effort": "high"}, False)
    assert request_body["input"][-3]["encrypted_content"] == "sealed"


def compute_list_price(model, provider_id, **tokens):
    return float(
        genai_prices.calc_price(
            genai_prices.Usage(**tokens), model, provider_id=provider_id
        ).total_price
    )


@pytest.mark.parametrize(
    ("name", "provider_id"),
    [
        ("gemini-2.5-pro", "google"),
        ("deepseek-chat", "deepseek"),
        ("anthropic/claude-sonnet-4.6", "openrouter"),
    ],
)
def test_thinking_tokens_reported_only_in_total_are_priced_as_output(provider, name, provider_id):
    provider.set_replies(
        MockReply(usage={"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 1100})
    )
    trial = run_single_trial(ek.Prompt(f"openai:{name}"))
    expected = compute_list_price(name, provider_id, input_tokens=100, output_tokens=1000)
    assert (trial.output_tokens, trial.cost_usd) == (1000, pytest.approx(expected))


def test_known_base_url_selects_that_providers_prices():
    task = ek.Prompt("openai:openai/gpt-oss-120b", base_url="https://api.groq.com/openai/v1")
    estimate = ek.Suite([{"input": "hi"}], task, [ek.regex(".")]).estimate()  # sends nothing
    remaining_output_usd = compute_list_price(
        "openai/gpt-oss-120b", "groq", output_tokens=8192 - 300
    )
    assert estimate.most_usd - estimate.cost_usd == pytest.approx(remaining_output_usd)


@pytest.mark.parametrize("name", ["deepseek-r1:8b", "Qwen/Qwen3-8B"])
def test_a_local_model_gets_no_hosted_price(provider, name):
    assert run_single_trial(ek.Prompt(f"openai:{name}")).cost_usd is None


def test_provider_reported_cost_is_used(provider):
    provider.set_replies(
        MockReply(usage={"prompt_tokens": 9, "completion_tokens": 1, "cost": 0.25})
    )
    assert run_single_trial(ek.Prompt("openai:someone/new")).cost_usd == 0.25


@pytest.mark.parametrize("model", [CLAUDE_MODEL, LOCAL_MODEL, REASONING_MODEL])
def test_long_reply_is_streamed_and_retried_if_truncated(provider, model):
    truncated_reply = MockReply(
        "A long answer", truncate_stream=True, headers={"retry-after-ms": "1"}
    )
    provider.set_replies(build_tool_use_reply("refund", order=7), truncated_reply, "Voilà, done.")
    run = run_single_case(
        ek.Prompt(model, max_tokens=64_000, tools=[refund]), ek.tools_called("refund")
    )
    [trial] = run
    assert (trial.status, trial.output, trial.output_tokens) == ("pass", "Voilà, done.", 20)
    assert [request["stream"] for request in provider.requests] == [True] * 3
    assert run.totals["maybe_billed_requests"] == 1


@given(
    st.sampled_from(["claude-haiku-4-5", "claude-sonnet-4-5", "gemini-2.5-pro", "gpt-4o"]),
    st.lists(st.integers(0, 5_000) | st.integers(0, 300_000), min_size=4, max_size=4),
)
def test_cost_equals_published_price_in_every_tier(model, tokens):
    usage = Usage(*tokens)
    usage_fields = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
    counts = dict(zip(usage_fields, [usage.prompt, *tokens[1:]], strict=True))
    published_cost = genai_prices.calc_price(genai_prices.Usage(**counts), model).total_price
    assert Model(model if "claude" in model else f"openai:{model}").compute_cost(usage) == float(
        published_cost
    )
