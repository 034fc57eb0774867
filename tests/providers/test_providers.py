"""The provider registry, and each provider's request building and response parsing."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from provider import FAKE_API_KEY, MockReply, build_tool_use_reply
from provider_streams import (
    encode_aws_event_stream,
    encode_server_sent_events,
    iter_chat_events,
    iter_message_events,
    iter_response_events,
)

import evalkit as ek
from evalkit.providers import registry
from evalkit.providers.base import REGISTERED, Provider, register
from evalkit.providers.messages import Reply, Usage

ARN = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc"
BEDROCK_ID = "us.anthropic.claude-haiku-4-5-20251001-v1:0"


def run_single_trial(task):
    [trial] = ek.Suite([{"input": "hi"}], task, [ek.regex(".")]).run()
    return trial


class ToyProvider(Provider):
    """The minimal implementation of a new provider."""

    prefix = "toy"
    sdk = "openai"
    path = "/generate"
    key_variable = "TOY_API_KEY"
    url_variable = "TOY_BASE_URL"

    def create_client(self, sdk, key, url, **options):
        return sdk.AsyncOpenAI(api_key=key, base_url=url, **options)

    def encode_request(self, model, request):
        words = request.messages[-1].plain_text
        return {"engine": model, "words": words, "max_tokens": request.max_tokens}

    def decode_reply(self, body):
        return Reply(body["said"], "end_turn", body["engine"], Usage(*body["tokens"]))


def test_registering_provider_class_enables_runs_caching_and_path_lookup(
    provider, monkeypatch, request
):
    register(ToyProvider)
    request.addfinalizer(lambda: REGISTERED.pop("toy"))
    monkeypatch.setenv("TOY_API_KEY", FAKE_API_KEY)
    monkeypatch.setenv("TOY_BASE_URL", provider.url)
    provider.routes["/generate"] = lambda body: (
        body | {"said": body["words"].upper(), "tokens": [1000, 100]}
    )
    task = ek.Prompt("toy:small:v2", price={"input": 1, "output": 10})
    first_trial = run_single_trial(task)
    second_trial = run_single_trial(task)
    assert (first_trial.output, first_trial.model, first_trial.cost_usd) == (
        "HI",
        "small:v2",
        pytest.approx(0.002),
    )
    assert (second_trial.cached, provider.request_paths) == (True, ["/generate"])
    assert isinstance(registry.find_provider_by_path("/api/generate"), ToyProvider)


@pytest.mark.parametrize(
    ("label", "prefix", "name"),
    [
        ("claude-haiku-5-5", "anthropic", "claude-haiku-5-5"),
        ("anthropic:llama3:8b", "anthropic", "llama3:8b"),
        (BEDROCK_ID, "anthropic", BEDROCK_ID),
        (ARN, "anthropic", ARN),
        (f"bedrock:{ARN}", "bedrock", ARN),
        ("vertex:claude-haiku-4-5@20251001", "vertex", "claude-haiku-4-5@20251001"),
        ("openai:llama3:8b", "openai", "llama3:8b"),
        ("openai:anthropic:x", "openai", "anthropic:x"),
    ],
)
def test_parse_label_returns_provider_and_model_name(label, prefix, name):
    parsed_provider, model_name = registry.parse_label(label)
    assert (parsed_provider.prefix, model_name) == (prefix, name)


@pytest.mark.parametrize("label", ["gemini:pro", "llama3.1:8b", "OpenAI:gpt-5", "aws:claude-x"])
def test_unknown_provider_prefix_is_rejected(label):
    for construct in (
        lambda: ek.Prompt(label),
        lambda: ek.judge("Kind.", model=label),
        lambda: ek.Prompt("claude-haiku-5-5").with_overrides(None, label),
    ):
        with pytest.raises(ek.ConfigError, match=r"names no provider.*openai:NAME"):
            construct()


@pytest.mark.parametrize(
    ("path", "prefix"),
    [
        ("/v1/messages", "anthropic"),
        ("/v1/messages/count_tokens", None),
        ("/v1/messages/batches", None),
        (f"/model/{BEDROCK_ID}/invoke-with-response-stream", "bedrock"),
        ("/v1/projects/p/locations/us/publishers/anthropic/models/claude:rawPredict", "vertex"),
        ("/v1/projects/p/locations/us/publishers/anthropic/models/count-tokens:rawPredict", None),
        ("/openai/deployments/mine/chat/completions", "openai"),
        ("/v1/responses", "openai-responses"),
        ("/v1/embeddings", None),
    ],
)
def test_provider_is_resolved_from_request_path(path, prefix):
    assert getattr(registry.find_provider_by_path(path), "prefix", None) == prefix


def test_streamed_and_non_streamed_responses_parse_identically(provider):
    messages = [{"role": "user", "content": "hi"}]
    request_body = {"model": "m", "max_tokens": 9, "messages": messages}
    api_formats = [
        (
            "anthropic",
            provider.create_message,
            request_body,
            iter_message_events,
            encode_server_sent_events,
        ),
        (
            "bedrock",
            provider.create_message,
            request_body,
            iter_message_events,
            encode_aws_event_stream,
        ),
        (
            "openai",
            provider.create_chat_completion,
            request_body,
            iter_chat_events,
            encode_server_sent_events,
        ),
        (
            "openai-responses",
            provider.create_response,
            {"model": "m", "input": messages},
            iter_response_events,
            encode_server_sent_events,
        ),
    ]
    tool_arguments = st.dictionaries(st.sampled_from("abc"), st.text())

    @given(
        st.text().map(MockReply)
        | tool_arguments.map(lambda values: build_tool_use_reply("look", **values))
    )
    def check_stream_matches_body(reply):
        provider.set_replies(reply)
        for prefix, create_body, request, iter_events, encode in api_formats:
            reader = registry.get_provider(prefix)
            _, body = create_body(request)
            events = list(iter_events(body))
            non_streamed = reader.decode_response(json.dumps(body).encode(), "application/json")
            streamed = reader.decode_response(encode(events), "text/event-stream")
            assert streamed.to_row()[:5] == non_streamed.to_row()[:5]
            assert reader.decode_stream(events[:1]).stop_reason == "error"

    check_stream_matches_body()


@given(
    st.lists(st.dictionaries(st.text(), st.text() | st.just("\ndata: [DONE]"))),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["data:", "data: ", "data:\t"]),
    st.sampled_from([None, 1]),
    st.sampled_from(["", ": ping\n\n", "data:\n\n", "data: [DONE]\n\n", "id: 7\n"]),
)
def test_sse_parser_accepts_any_newline_spacing_and_filler(events, newline, field, indent, filler):
    texts = (json.dumps(event, indent=indent, ensure_ascii=False) for event in events)
    stream = "".join(filler + field + text.replace("\n", f"\n{field}") + "\n\n" for text in texts)
    parsed_events = registry.get_provider("openai").parse_events(
        stream.replace("\n", newline).encode()
    )
    assert list(parsed_events) == events


@pytest.mark.parametrize(
    ("exception_type", "status"),
    [
        ("throttlingException", 429),
        ("validationException", 400),
        ("serviceUnavailableException", 503),
        ("modelStreamErrorException", 500),
    ],
)
def test_bedrock_stream_exception_has_the_status_of_its_type(exception_type, status):
    stream = encode_aws_event_stream([{"type": "ping"}], exception_type)
    reply = registry.get_provider("bedrock").decode_response(stream, "amazon.eventstream")
    assert reply.error == {"code": status, "message": "The request failed."}


@pytest.mark.parametrize(
    ("exception_type", "status", "request_count"),
    [("throttlingException", "pass", 2), ("validationException", "error", 1)],
)
def test_bedrock_stream_exception_is_retried_only_if_transient(
    provider, monkeypatch, exception_type, status, request_count
):
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", FAKE_API_KEY)
    failure = MockReply(stream_exception=exception_type, headers={"retry-after-ms": "1"})
    provider.set_replies(failure, "ok")
    task = ek.Prompt(f"bedrock:{BEDROCK_ID}", base_url=provider.url, max_tokens=64_000)
    assert (run_single_trial(task).status, len(provider.requests)) == (status, request_count)


@pytest.mark.parametrize("models", [["first"], ["first", "second"], ["first", "second", "third"]])
def test_streamed_reply_names_the_last_fallback_model(models):
    blocks = [
        {"type": "fallback", "from": {"model": previous}, "to": {"model": following}}
        for previous, following in pairwise(models)
    ]
    events = [
        {"type": "message_start", "message": {"model": models[0], "usage": {"input_tokens": 1}}},
        *(
            {"type": "content_block_start", "index": index, "content_block": block}
            for index, block in enumerate([*blocks, {"type": "text", "text": "Done."}])
        ),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {}},
    ]
    stream = encode_server_sent_events(events)
    reply = registry.get_provider("anthropic").decode_response(stream, "text/event-stream")
    assert (reply.model, reply.text) == (models[-1], "Done.")
