"""The codec of the OpenAI Chat Completions API."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from evalkit.cases.attachment import Attachment
from evalkit.providers.base import MissingCredentialsError, Provider, register
from evalkit.providers.media import AttachmentPlaceholder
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
    encode_message,
    join_text,
)
from evalkit.providers.openai_schemas import get_output_format

_STOP_REASONS = {
    "stop": "end_turn",
    "eos": "end_turn",
    "eos_token": "end_turn",
    "length": "max_tokens",
    "model_length": "model_context_window_exceeded",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_ERROR_STATUSES = {"error": 500, "insufficient_system_resource": 503}  # by finish_reason
_AUDIO_UNITS = {
    "prompt_tokens_details": "input_audio_tokens",
    "completion_tokens_details": "output_audio_tokens",
}
_REASONING_FIELDS = {"reasoning", "reasoning_content", "reasoning_details", "extra_content"}
_STREAMED_FIELDS = {
    *("content", "refusal", "arguments", "text", "summary"),
    *("reasoning", "reasoning_content"),
}


@register
class OpenAIChat(Provider):
    """Chat Completions, on OpenAI or a compatible server such as OpenRouter, Ollama or vLLM."""

    prefix = "openai"
    sdk = "openai"
    path = "/chat/completions"
    key_variable = "OPENAI_API_KEY"
    url_variable = "OPENAI_BASE_URL"
    default_url = "https://api.openai.com/v1"
    price_list = "openai"
    max_tokens_keys: tuple[str, ...] = ("max_tokens", "max_completion_tokens")
    response_marker = ("object", "chat.completion")

    def create_client(self, sdk: Any, key: str | None, url: str | None, **options: Any) -> Any:
        """Create an AsyncOpenAI client. `key` is optional if `url` is given."""
        if not (key or url):
            raise MissingCredentialsError
        # Local servers take no key, but the SDK requires one.
        return sdk.AsyncOpenAI(api_key=key or "none", base_url=url, **options)

    def resolve_prefix(self, model: str, client: Any, request: Request | None) -> str:
        """Return the Responses API's prefix if Chat Completions would reject the request's tools.

        From GPT-5.4 on, tools require reasoning to be off, which is the default only on 5.4.
        """
        if not (request and request.tools and (version := _parse_gpt_version(model)) >= (5, 4)):
            return self.prefix
        effort = request.params.get("reasoning_effort", "none" if version == (5, 4) else None)
        return self.prefix if effort == "none" else "openai-responses"

    def encode_request(self, model: str, request: Request) -> Json:
        """Return the JSON body of a chat completion request."""
        system = [{"role": "system", "content": request.system}] if request.system else []
        messages = [message for turn in request.messages for message in encode_chat_turn(turn)]
        body: Json = {"model": model, "messages": [*system, *messages]}
        if not request.params.keys() & self.max_tokens_keys:
            # OpenAI's models reject max_tokens, and some other servers ignore the newer name.
            name = "max_completion_tokens" if _is_openai_hosted(model) else "max_tokens"
            body[name] = request.max_tokens
        if request.schema:
            output = get_output_format(request.schema).json
            body["response_format"] = {"type": "json_schema", "json_schema": output}
        if request.tools:
            functions = map(encode_function, request.tools)
            body["tools"] = [{"type": "function", "function": item} for item in functions]
        return body | request.params

    def enable_streaming(self, body: Json) -> Json:
        """Return `body` with streaming on, and with usage requested in the last chunk."""
        options = (body.get("stream_options") or {}) | {"include_usage": True}
        return body | {"stream": True, "stream_options": options}

    def restore_output(self, text: str, schema: Json) -> str:
        """Undo the effects of the schema's conversion to strict mode on `text`."""
        return get_output_format(schema).restore(text)

    def counts_max_tokens(self, model: str) -> bool:
        """Return whether OpenAI hosts the model, since its rate limits count `max_tokens`."""
        return _is_openai_hosted(model)

    def get_cached_prefix(self, body: Json) -> str | None:
        """Return a key for a long system prompt and the tools, or None.

        These servers cache prefixes automatically, OpenAI from 1,024 tokens.
        """
        first = (body.get("messages") or body["input"])[0]
        prefix = str((first, body.get("tools"))) if first.get("role") == "system" else ""
        return prefix if len(prefix) >= 1024 * 3 else None

    def decode_reply(self, body: Json) -> Reply:
        """Decode the first choice of a chat completion."""
        if error := body.get("error") or _get_choice_error(body["choices"][0]):
            return self.add_metadata(Reply.failed(error), body)
        choice = body["choices"][0]
        message = choice["message"]
        finish = (choice.get("finish_reason") or "").lower()
        stop_reason = "refusal" if message.get("refusal") else _STOP_REASONS.get(finish, finish)
        calls = [_ensure_call_id(call, n) for n, call in enumerate(message.get("tool_calls") or [])]
        reply = Reply(
            text=join_text(message.get("content")) or message.get("refusal") or "",
            stop_reason=stop_reason or None,
            tool_calls=[decode_tool_call(c["id"], c.get("function") or c["custom"]) for c in calls],
            turn=_build_turn(message, calls),
            cost_usd=_get_reported_cost(body.get("usage") or {}),
        )
        return self.add_metadata(reply, body)

    def decode_stream(self, events: Iterable[Json]) -> Reply:
        """Merge the chunks into a chat completion, and decode it."""
        body: Json = {}
        for chunk in events:
            _merge_delta(body, chunk)
        if not body.get("error"):
            choice = (body.get("choices") or [{}])[0]
            if not choice.get("finish_reason"):
                return Reply.failed("The stream ended early.")
            choice["message"] = choice.get("delta", {})
        return self.decode_reply(body)

    def decode_usage(self, usage: Json) -> Usage | None:
        """Return the token counts, or None if `usage` has no `prompt_tokens`."""
        if "prompt_tokens" not in usage:
            return None
        prompt, details = usage["prompt_tokens"] or 0, usage.get("prompt_tokens_details") or {}
        read_count = details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0
        write_count = details.get("cache_write_tokens") or 0
        # Gemini and Grok count thinking only in total_tokens, and bill it as output.
        output = max(usage.get("completion_tokens") or 0, (usage.get("total_tokens") or 0) - prompt)
        return Usage(prompt - read_count - write_count, output, read_count, write_count)

    def decode_billing(self, body: Json) -> Billing | None:
        """Return the service tier of a response, and its audio tokens, which have other rates."""
        usage, tier = body.get("usage") or {}, body.get("service_tier")
        units = {
            unit: count
            for key, unit in _AUDIO_UNITS.items()
            if (count := (usage.get(key) or {}).get("audio_tokens"))
        }
        return Billing(tier, units, []) if tier or units else None

    def parse_rate_limits(self, headers: Mapping[str, str]) -> Iterator[RateLimit]:
        """Yield the limits in the `x-ratelimit-*` headers."""
        for kind in ("requests", "tokens"):
            limit = headers.get(f"x-ratelimit-limit-{kind}")
            if limit and (remaining := headers.get(f"x-ratelimit-remaining-{kind}")):
                yield RateLimit(kind, float(limit), float(remaining))

    def get_trace_name(self, client: Any) -> str:
        """Return the value of OpenTelemetry's `gen_ai.provider.name`."""
        return "azure.ai.openai" if "Azure" in type(client).__name__ else "openai"


class OpenAIEmbeddings(OpenAIChat):
    """The OpenAI Embeddings API. It is not registered, because only apps call it."""

    path = "/embeddings"
    max_tokens_keys = ()

    def decode_reply(self, body: Json) -> Reply:
        """Decode only the usage, so that an embedding model never becomes a trial's model."""
        return Reply("", None, None, self.decode_usage(body["usage"]))


def _parse_gpt_version(model: str) -> tuple[int, int]:
    """Return the major and minor version of a GPT model, or (0, 0) for any other model."""
    match = re.match(r"(?:ft:)?gpt-(\d)(?:\.(\d+))?\b", model)
    return (int(match[1]), int(match[2] or 0)) if match else (0, 0)


def _get_reported_cost(usage: Json) -> float | None:
    """Return OpenRouter's reported cost, plus the upstream cost of a user's own provider key."""
    if not isinstance(cost := usage.get("cost"), int | float):
        return None
    upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost") or 0
    return float(cost + upstream if usage.get("is_byok") else cost)


def _is_openai_hosted(model: str) -> bool:
    return model.removeprefix("ft:").startswith(("gpt-", "o1", "o3", "o4")) and "oss" not in model


def encode_chat_turn(turn: Turn) -> list[Json]:
    """Return the chat messages of a turn."""
    if not isinstance(turn, AssistantTurn):
        return [encode_message(turn, _encode_attachment)]
    results = [
        {"role": "tool", "tool_call_id": result.call.id, "content": result.text}
        for result in turn.results
    ]
    return [turn.content, *results]


def _encode_attachment(file: Attachment) -> Json:
    url = AttachmentPlaceholder.from_attachment(file, is_url=True)
    if file.is_image:
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": file.name, "file_data": url}}


def encode_function(tool: Json) -> Json:
    """Convert a tool definition to OpenAI's function format."""
    name, description = tool["name"], tool["description"]
    return {"name": name, "description": description, "parameters": tool["input_schema"]}


def _get_choice_error(choice: Json) -> Any:
    finish = choice.get("finish_reason")
    if choice.get("error") or finish not in _ERROR_STATUSES:
        return choice.get("error")
    return {"code": _ERROR_STATUSES[finish], "message": f"Its finish_reason is {finish!r}."}


def _ensure_call_id(call: Json, index: int) -> Json:
    """Return the call with an id, which its result needs but some servers omit.

    A generated id has 9 characters, as Mistral requires.
    """
    return call | {"id": call.get("id") or f"call{index:05}"}


def decode_tool_call(call_id: str, function: Json) -> ToolCall:
    """Decode a function call. Arguments that are not valid JSON remain a string."""
    arguments = function.get("arguments") or function.get("input") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):  # the tool then rejects the string, and the model can retry
            arguments = json.loads(arguments)
    return ToolCall(call_id, function["name"], arguments)


def _build_turn(message: Json, calls: list[Json]) -> Json | None:
    """Return the message to send back, without empty fields, or None if its text is sufficient.

    Servers require their reasoning fields to be returned.
    """
    fields = {key: value for key, value in message.items() if value not in (None, [])}
    turn = {"role": "assistant", "content": None} | fields
    if calls:
        return turn | {"tool_calls": calls}
    return turn if turn["content"] and fields.keys() & _REASONING_FIELDS else None


def _merge_delta(target: Json, delta: Json) -> None:
    """Merge one chunk of a stream into `target`, in place."""
    for key, value in delta.items():
        current = target.get(key)
        if isinstance(value, dict) and isinstance(current, dict | None):
            target[key] = current or {}
            _merge_delta(target[key], value)
        elif isinstance(value, list):
            target[key] = _merge_items(current or [], value)
        elif isinstance(value, str) and isinstance(current, list):  # text after thinking parts
            current.append({"type": "text", "text": value})
        elif isinstance(value, str) and key in _STREAMED_FIELDS:
            target[key] = (current or "") + value
        elif value not in (None, ""):
            target[key] = value


def _merge_items(items: list[Any], deltas: list[Any]) -> list[Any]:
    """Merge each delta into the item with the same index, or else append it. Return `items`."""
    for item in deltas:
        if not isinstance(item, dict) or "index" not in item:
            items.append(item)
            continue
        existing = next((other for other in items if _is_same_item(other, item)), None)
        if existing is None:
            items.append(existing := {})
        _merge_delta(existing, item)
    return items


def _is_same_item(existing: Json, delta: Json) -> bool:
    """Return whether `delta` continues `existing`. Reasoning details may differ only in type."""
    is_same_type = delta.get("type") in (None, existing.get("type"))
    return existing.get("index") == delta["index"] and is_same_type
