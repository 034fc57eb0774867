"""Prices of service tiers, server tools and iterations, and detection of unpriced charges."""

import json

import pytest
from provider import MockReply

import evalkit as ek
from evalkit.providers.messages import Reply, Usage
from evalkit.providers.model import Model
from evalkit.providers.reported_usage import decode_reported_usage

SONNET, OPUS = "claude-sonnet-5-6", "claude-opus-5-6"
TOKENS = {"input_tokens": 1000, "output_tokens": 100}  # $0.003 on Sonnet, $0.006 on Opus
CHAT_TOKENS = {"prompt_tokens": 1000, "completion_tokens": 100}  # $0.00225 on GPT-5
COMPACTION = {"type": "compaction", "input_tokens": 180_000, "output_tokens": 3500}
WEB_SEARCHES = {"server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 2}}
USER_PRICE = {"input": 1, "output": 10}  # $0.002 for TOKENS

with_and_without_streaming = pytest.mark.parametrize("max_tokens", [100, 64_000])


def run_single_trial(task):
    [trial] = ek.Suite([{"input": "hi"}], task, [ek.regex(".")]).run()
    return trial


def build_iterations(*types_and_models):
    items = [TOKENS | {"type": type_name, "model": model} for type_name, model in types_and_models]
    return {"iterations": items}


def price_response(label, body, tier=None, **options):
    """Return the cost of a response body, and whether it is partial."""
    model = Model(label, **options)
    reply = model.add_cost(model.provider.decode_reply(body), tier)
    return pytest.approx(reply.cost_usd), reply.is_cost_partial


@with_and_without_streaming
@pytest.mark.parametrize(
    ("prefix", "usage"), [("openai", CHAT_TOKENS), ("openai-responses", TOKENS)]
)
@pytest.mark.parametrize(
    ("params", "body_overrides", "expected_usd"),
    [
        ({"service_tier": "flex"}, {}, 0.001125),
        ({}, {"service_tier": "priority"}, 0.0045),
        ({"service_tier": "priority"}, {"service_tier": "default"}, 0.00225),
    ],
)
def test_cost_uses_the_service_tier_of_the_response(
    provider, max_tokens, prefix, usage, params, body_overrides, expected_usd
):
    provider.set_replies(MockReply(usage=usage, body_overrides=body_overrides))
    task = ek.Prompt(f"{prefix}:gpt-5", params=params, max_tokens=max_tokens)
    assert run_single_trial(task).cost_usd == pytest.approx(expected_usd)


@pytest.mark.parametrize(
    ("label", "tier", "expected_usd"),
    [
        ("openai:gpt-5", "priority", 0.0045),
        ("openai:gpt-5", "fast", 0.0045),
        ("openai:gpt-5", "flex", 0.001125),
        ("claude-opus-5-5", "fast", 0.012),
    ],
)
def test_requested_tier_applies_if_the_response_states_none(label, tier, expected_usd):
    reply = Model(label).add_cost(Reply("", None, None, Usage(1000, 100)), tier)
    assert (reply.cost_usd, reply.is_cost_partial) == (pytest.approx(expected_usd), False)


def test_stated_standard_speed_overrides_requested_fast_mode():
    body = {"content": [], "usage": TOKENS | {"speed": "standard"}}
    assert price_response("claude-opus-5-5", body, "fast") == (0.006, False)


@with_and_without_streaming
@pytest.mark.parametrize(
    ("usage", "expected_usd"),
    [
        (WEB_SEARCHES, 0.033),
        ({"iterations": [COMPACTION, TOKENS | {"type": "message"}]}, 0.398),
        (build_iterations(("fallback_message", OPUS)), 0.006),
        (build_iterations(("message", SONNET), ("fallback_message", OPUS)), 0.009),
        (build_iterations(("message", SONNET), ("advisor_message", OPUS)), 0.009),
    ],
)
def test_cost_includes_searches_and_every_iteration(provider, max_tokens, usage, expected_usd):
    provider.set_replies(MockReply(usage=TOKENS | usage))
    trial = run_single_trial(ek.Prompt(SONNET, max_tokens=max_tokens))
    assert trial.cost_usd == pytest.approx(expected_usd)
    assert decode_reported_usage(TOKENS | usage, SONNET, None).cost_usd == trial.cost_usd


@pytest.mark.parametrize(
    ("usage", "expected_usd"),
    [
        ({"speed": "fast"}, 0.003),
        ({"inference_geo": "us"}, 0.003),
        ({"server_tool_use": {"web_search_requests": 1, "new_tool_requests": 1}}, 0.013),
        (build_iterations(("message", SONNET), ("fallback_message", "claude-new")), 0.003),
    ],
)
def test_charge_without_a_published_price_makes_the_cost_partial(usage, expected_usd):
    assert price_response(SONNET, {"content": [], "usage": TOKENS | usage}) == (expected_usd, True)


@pytest.mark.parametrize(
    ("item", "fee_usd", "is_partial"),
    [
        ({"type": "web_search_call", "action": {"type": "search"}}, 0.01, False),
        ({"type": "web_search_call", "action": {"type": "open_page"}}, 0, False),
        ({"type": "file_search_call"}, 0.0025, False),
        ({"type": "mcp_call"}, 0, False),
        ({"type": "code_interpreter_call"}, 0, True),
        ({"type": "image_generation_call"}, 0, True),
    ],
)
def test_responses_api_tool_fee_is_priced_or_marked_partial(item, fee_usd, is_partial):
    body = {"status": "completed", "output": [item], "usage": TOKENS}
    assert price_response("openai-responses:gpt-5", body) == (0.00225 + fee_usd, is_partial)


def test_audio_tokens_are_priced_at_the_audio_rate():
    usage = CHAT_TOKENS | {"prompt_tokens_details": {"audio_tokens": 1000}}
    body = {"choices": [{"message": {"content": "a"}}], "usage": usage}
    assert price_response("openai:gpt-audio", body) == (0.033, False)


def test_cached_reply_is_repriced_with_the_users_price_and_keeps_its_fees():
    model = Model(SONNET)
    usage = TOKENS | WEB_SEARCHES | {"speed": "fast"}
    usage |= build_iterations(("message", SONNET), ("advisor_message", OPUS))
    reply = model.add_cost(model.provider.decode_reply({"content": [], "usage": usage}))
    cached_reply = Reply.from_row(json.loads(json.dumps(reply.to_row())))
    assert cached_reply.billing == reply.billing
    cached_reply.billing = cached_reply.billing._replace(tier=None)
    Model(SONNET, price=USER_PRICE).add_cost(cached_reply)
    assert cached_reply.cost_usd == pytest.approx(0.002 + 0.006 + 0.03)
    assert (reply.is_cost_partial, cached_reply.is_cost_partial) == (True, False)


@pytest.mark.parametrize(
    ("name", "served_name", "expected_usd"),
    [
        ("unknown", "gpt-5-2025-08-07", 0.00225),
        ("MyDeployment", "gpt-5", 0.00225),
        ("gpt-5", "gpt-4o-mini", 0.00225),
        ("unknown", "deepseek-r1:8b", None),
        ("deepseek-r1:8b", "deepseek-chat", None),
        ("Qwen/Qwen3-8B", "gpt-5", None),
    ],
)
def test_unpriced_name_is_priced_as_the_served_model_unless_local(name, served_name, expected_usd):
    reply = Model(f"openai:{name}").add_cost(Reply("", None, served_name, Usage(1000, 100)))
    assert reply.cost_usd == pytest.approx(expected_usd)
