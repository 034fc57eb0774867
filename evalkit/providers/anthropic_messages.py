"""The codec of the Anthropic Messages API."""

import functools
import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import takewhile
from typing import Any, ClassVar

from evalkit.cases.attachment import Attachment
from evalkit.errors import ConfigError
from evalkit.providers.base import MissingCredentialsError, Provider, register
from evalkit.providers.media import AttachmentPlaceholder, MediaLimits
from evalkit.providers.messages import (
    AssistantTurn,
    Billing,
    Json,
    RateLimit,
    Reply,
    Request,
    ToolCall,
    Turn,
    Usage,
    build_tool_call_entry,
    encode_message,
    join_text,
)
from evalkit.providers.schema_subset import SchemaSubset, UnsupportedSchemaError, iter_subschemas

_MIN_CACHEABLE_TOKENS = {"haiku-4-5": 4096, "opus-4-5": 4096, "opus-4-6": 4096, "opus-4-7": 2048}
_RATE_LIMIT_HEADERS = {
    kind: [f"anthropic-ratelimit-{kind}-{part}" for part in ("limit", "remaining", "reset")]
    for kind in ("requests", "tokens", "input-tokens", "output-tokens")
}
_STREAMED_FIELDS = {"text", "thinking", "signature", "partial_json", "content", "encrypted_content"}
_CLOUD_PREFIXES = ("bedrock", "vertex", "foundry")
_SCHEMA_SUBSET = SchemaSubset(extra_formats={"uri"})
_MAX_PROPERTY_COUNTS = {"optional properties": 24, "properties with a union": 16}  # per schema


@register
class Claude(Provider):
    """Claude on Anthropic's own API."""

    prefix = "anthropic"
    sdk = "anthropic"
    path = "/v1/messages"
    key_variable: str | None = "ANTHROPIC_API_KEY"
    url_variable = "ANTHROPIC_BASE_URL"
    default_url: str | None = "https://api.anthropic.com"
    price_list = "anthropic"
    header_params: ClassVar[dict[str, str]] = {
        "betas": "anthropic-beta",
        "workspace_id": "anthropic-workspace-id",
        "user_profile_id": "anthropic-user-profile-id",
    }
    required_headers: ClassVar[dict[str, str]] = {"anthropic-version": "2026-10-21"}
    has_batches = True
    media_limits = MediaLimits(
        image_mb=10,
        request_mb=32,
        max_side_px=8000,
        many_images=(20, 2000),
        max_pages=600,
        short_context_pages=100,
        accepts_encrypted=False,
    )
    response_marker = ("type", "message")

    def create_client(self, sdk: Any, key: str | None, url: str | None, **options: Any) -> Any:
        """Create an AsyncAnthropic client, from any source of credentials that the SDK supports."""
        client = sdk.AsyncAnthropic(api_key=key, base_url=url, **options)
        # A gateway's credentials may come from ANTHROPIC_CUSTOM_HEADERS.
        auth_headers = {"authorization", "x-api-key"} & set(map(str.lower, client.default_headers))
        if not (client.api_key or client.auth_token or client.credentials or auth_headers):
            raise MissingCredentialsError
        return client

    def resolve_prefix(self, model: str, client: Any, request: Request | None) -> str:
        """Return the prefix of the cloud that `client` connects to, or else this provider's."""
        names = " ".join(base.__name__.lower() for base in type(client).__mro__)
        return next((name for name in _CLOUD_PREFIXES if f"anthropic{name}" in names), self.prefix)

    def validate_request(self, request: Request) -> None:
        """Raise a ConfigError for sampling params or an unsupported schema."""
        if unsupported := sorted(request.params.keys() & {"temperature", "top_p", "top_k", "seed"}):
            raise ConfigError(
                f"Claude takes no {unsupported[0]}. Remove it from params, and use repetitions to "
                "measure the noise."
            )
        self.finalize_body(self.encode_request("", request))  # raises for an unsupported schema

    def enable_streaming(self, body: Json) -> Json:
        """Return `body` with streaming on."""
        return body | {"stream": True}

    def encode_request(self, model: str, request: Request) -> Json:
        """Return the JSON body, with a cache breakpoint after a long shared prefix."""
        messages = [message for turn in request.messages for message in _encode_turn(turn)]
        system, messages = _extract_system(request.system, messages)
        body: Json = {"model": model, "max_tokens": request.max_tokens, "messages": messages}
        if system:
            body["system"] = system
        if request.tools:
            body["tools"] = request.tools
        if request.shared_system and system == request.system:
            _add_cache_breakpoint(body)
        body |= request.params
        if request.schema:
            output = {"format": {"type": "json_schema", "schema": request.schema}}
            body["output_config"] = body.get("output_config", {}) | output
        return body

    def finalize_body(self, body: Json) -> Json:
        """Return `body` with its schema reduced to the keywords that the API supports."""
        if not (output := body.get("output_config", {}).get("format")):
            return body
        converted = output | {"schema": _convert_schema(json.dumps(output["schema"]))}
        return body | {"output_config": body["output_config"] | {"format": converted}}

    def get_cached_prefix(self, body: Json) -> str | None:
        """Return a key for the system prompt and tools, if they may have a cache breakpoint."""
        system, tools = body.get("system"), body.get("tools")
        if isinstance(system, list) or (tools and "cache_control" in tools[-1]):
            return str((system, tools))
        return None

    def decode_reply(self, body: Json) -> Reply:
        """Decode a message. Its text is what follows the last server tool call."""
        if body.get("error"):
            return self.add_metadata(Reply.failed(body["error"]), body)
        blocks = [block for block in body["content"] if block.get("text") != ""]  # a 400 if resent
        calls, server_calls, answer_start = [], [], 0
        for index, block in enumerate(blocks):
            if block["type"] == "tool_use":
                calls.append(ToolCall(block["id"], block["name"], block["input"]))
            elif block["type"].endswith("_tool_use"):
                server_calls.append(build_tool_call_entry(block["name"], block["input"]))
                answer_start = index  # skips a preamble such as "Let me search for that."
        text = join_text(blocks[answer_start:])
        reply = Reply(text, body.get("stop_reason"), tool_calls=calls, server_calls=server_calls)
        if any(block["type"] != "text" for block in blocks):
            reply.turn = {"role": "assistant", "content": blocks}
        return self.add_metadata(reply, body)

    def decode_stream(self, events: Iterable[Json]) -> Reply:
        """Assemble the events into a message, and decode it."""
        message: Json = {}
        blocks: dict[int, Json] = {}
        for event in events:
            match event.get("type"):
                case "message_start":
                    message = dict(event["message"])
                case "content_block_start":
                    blocks[event["index"]] = block = dict(event["content_block"])
                    if block["type"] == "fallback":  # message_start named the model that declined
                        message["model"] = block["to"]["model"]
                case "content_block_delta":
                    _apply_delta(blocks[event["index"]], event["delta"])
                case "message_delta":
                    counts = {name: n for name, n in event["usage"].items() if n is not None}
                    message |= event["delta"] | {"usage": message["usage"] | counts}
                case "error":  # the usage so far omits the output tokens, so it is dropped
                    return Reply.failed(event["error"])
        if not message.get("stop_reason"):
            return Reply.failed("The stream ended early.")
        content = list(map(_parse_tool_input, blocks.values()))
        return self.decode_reply(message | {"content": content})

    def decode_usage(self, usage: Json) -> Usage | None:
        """Return the token counts of all iterations, or None for another API's format."""
        if "input_tokens" not in usage or "input_tokens_details" in usage:  # the Responses format
            return None
        if iterations := usage.get("iterations"):  # the top-level counts omit some of them
            return Usage(*map(sum, zip(*map(_decode_token_counts, iterations), strict=True)))
        return _decode_token_counts(usage)

    def decode_billing(self, body: Json) -> Billing | None:
        """Return the speed, the server tool counts and the iterations of a response.

        `service_tier` is ignored, because Priority Tier is prepaid capacity. US-only inference
        has a surcharge, so it is reported as a tier.
        """
        usage = body.get("usage") or {}
        tier = "us-only" if usage.get("inference_geo") == "us" else usage.get("speed")
        units = {
            "web_searches" if name == "web_search_requests" else name: count
            for name, count in (usage.get("server_tool_use") or {}).items()
            if count and name != "web_fetch_requests"  # a fetch costs only its tokens
        }
        iterations = _decode_iterations(usage["iterations"]) if usage.get("iterations") else []
        return Billing(tier, units, iterations) if tier or units or iterations else None

    def parse_rate_limits(self, headers: Mapping[str, str]) -> Iterator[RateLimit]:
        """Yield the limits in the `anthropic-ratelimit-*` headers."""
        for kind, (limit_name, remaining_name, reset_name) in _RATE_LIMIT_HEADERS.items():
            if (limit := headers.get(limit_name)) and (remaining := headers.get(remaining_name)):
                reset = headers.get(reset_name)
                full_in_s = (
                    datetime.fromisoformat(reset).timestamp() - time.time() if reset else None
                )
                yield RateLimit(kind, float(limit), float(remaining), full_in_s)


def _decode_token_counts(usage: Json) -> Usage:
    return Usage(
        usage["input_tokens"] or 0,
        usage.get("output_tokens") or 0,
        usage.get("cache_read_input_tokens") or 0,
        usage.get("cache_creation_input_tokens") or 0,
        (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0,
    )


def _decode_iterations(iterations: list[Json]) -> list[tuple[str | None, Usage]]:
    """Return the model and usage of each iteration. None stands for the requested model.

    Only advisors and fallbacks keep their model name, because the name in the request may select
    a different price than the canonical one, as Bedrock's regional ids do.
    """
    has_fallback = any(item["type"] == "fallback_message" for item in iterations)
    return [
        (item.get("model") if has_fallback or item["type"] != "message" else None, usage)
        for item, usage in zip(iterations, map(_decode_token_counts, iterations), strict=True)
    ]


def _encode_turn(turn: Turn) -> list[Json]:
    if not isinstance(turn, AssistantTurn):
        return [encode_message(turn, _encode_attachment)]
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": text, "is_error": failed}
        for call, text, failed in turn.results
    ]
    return [turn.content, {"role": "user", "content": results}] if results else [turn.content]


def _encode_attachment(file: Attachment) -> Json:
    data = AttachmentPlaceholder.from_attachment(file)
    source = {"type": "base64", "media_type": file.media_type, "data": data}
    return {"type": "image" if file.is_image else "document", "source": source}


def _extract_system(system: str | None, messages: list[Json]) -> tuple[str | None, list[Json]]:
    """Return `system` joined with any leading system messages, and the other messages."""
    if not messages or messages[0].get("role") != "system":
        return system, messages
    leading = list(takewhile(lambda message: message.get("role") == "system", messages))
    if len(leading) == len(messages):  # the API needs a user turn, so convert these
        return system, [message | {"role": "user"} for message in messages]
    texts = [system, *(join_text(message["content"]) for message in leading)]
    return "\n\n".join(filter(None, texts)), messages[len(leading) :]


@functools.lru_cache(maxsize=64)
def _get_min_cacheable_tokens(model: str) -> int:
    return next((tokens for name, tokens in _MIN_CACHEABLE_TOKENS.items() if name in model), 512)


def _add_cache_breakpoint(body: Json) -> None:
    """Add `cache_control` to the end of the shared prefix, if that is long enough to be cached.

    Top-level `cache_control` would put the breakpoint after each case's own input.
    """
    tools = body.get("tools", [])
    min_length = _get_min_cacheable_tokens(body["model"]) * 3  # dense text: 3 characters a token
    if len(body.get("system", "")) + len(str(tools)) < min_length:
        return
    marker = {"cache_control": {"type": "ephemeral"}}
    if "system" in body:
        body["system"] = [{"type": "text", "text": body["system"], **marker}]
    else:
        body["tools"] = [*tools[:-1], tools[-1] | marker]


@functools.lru_cache(maxsize=64)
def _convert_schema(schema: str) -> Json:
    """Convert a schema's JSON text to the supported subset, or raise a ConfigError."""
    try:
        converted = _SCHEMA_SUBSET.convert(json.loads(schema))
        for node in iter_subschemas(converted):
            if node.keys() & {"enum", "const"}:
                del node["type"]  # as the SDK does
        _validate_property_counts(converted)
    except UnsupportedSchemaError as error:
        raise ConfigError(
            f"Claude cannot be held to this schema: {error}. Reshape it (a mapping can be a list "
            "of key and value objects), or leave it out and check the output with ek.valid_json."
        ) from None
    return converted


def _validate_property_counts(schema: Json) -> None:
    counts = dict.fromkeys(_MAX_PROPERTY_COUNTS, 0)
    for node in iter_subschemas(schema):
        for name, subschema in node.get("properties", {}).items():
            is_union = "anyOf" in subschema or isinstance(subschema.get("type"), list)
            counts["optional properties"] += name not in node.get("required", ())
            counts["properties with a union"] += is_union
    for kind, limit in _MAX_PROPERTY_COUNTS.items():
        if counts[kind] > limit:
            raise UnsupportedSchemaError(f"it has {counts[kind]} {kind} (limit: {limit})")


def _apply_delta(block: Json, delta: Json) -> None:
    for key in delta.keys() & _STREAMED_FIELDS:
        if delta[key] is not None:
            block[key] = (block.get(key) or "") + delta[key]
    if "citation" in delta:
        block["citations"] = [*(block.get("citations") or []), delta["citation"]]


def _parse_tool_input(block: Json) -> Json:
    with suppress(ValueError):  # the arguments are absent, or truncated at max_tokens
        block["input"] = json.loads(block.pop("partial_json", ""))
    return block
