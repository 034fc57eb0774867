"""The codec of the OpenAI Responses API."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from evalkit.providers.base import register
from evalkit.providers.messages import (
    AssistantTurn,
    Billing,
    Json,
    Message,
    Reply,
    Request,
    Turn,
    Usage,
    build_tool_call_entry,
)
from evalkit.providers.openai_chat import (
    OpenAIChat,
    decode_tool_call,
    encode_chat_turn,
    encode_function,
)
from evalkit.providers.openai_schemas import get_output_format

_STOP_REASONS = {"max_output_tokens": "max_tokens", "content_filter": "refusal"}
_SERVER_CALL_PATTERN = re.compile(r"(?!function_)\w+_call")  # such as mcp_call
_TERMINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")


@register
class OpenAIResponses(OpenAIChat):
    """The Responses API, which OpenAI's newer models require to use reasoning with tools."""

    prefix = "openai-responses"
    path = "/responses"
    max_tokens_keys = ("max_output_tokens",)
    response_marker = ("object", "response")

    def encode_request(self, model: str, request: Request) -> Json:
        """Return the JSON body of a stateless request."""
        system = [{"role": "system", "content": request.system}] if request.system else []
        body: Json = {
            "model": model,
            "input": [*system, *(item for turn in request.messages for item in _encode_turn(turn))],
            "max_output_tokens": request.max_tokens,
            # OpenAI stores nothing, so each request includes the earlier reasoning items.
            "store": False,
            "include": ["reasoning.encrypted_content"],
        }
        if request.tools:
            defaults = {"type": "function", "strict": False}  # strict would require every argument
            body["tools"] = [defaults | encode_function(tool) for tool in request.tools]
        body |= _convert_chat_params(request.params)
        if request.schema:
            output = {"type": "json_schema"} | get_output_format(request.schema).json
            body["text"] = body.get("text", {}) | {"format": output}
        return body

    def enable_streaming(self, body: Json) -> Json:
        """Return `body` with streaming on."""
        return body | {"stream": True}

    def decode_reply(self, body: Json) -> Reply:
        """Decode a response. The text of a final reply excludes commentary messages."""
        if body.get("error"):
            return self.add_metadata(Reply.failed(body["error"]), body)
        items = body["output"]
        calls = [decode_tool_call(i["call_id"], i) for i in items if i["type"] == "function_call"]
        messages = [item for item in items if item["type"] == "message"]
        answers = [item for item in messages if item.get("phase") != "commentary"]
        parts = [part for item in (messages if calls else answers) for part in item["content"]]
        if body["status"] != "completed":
            reason = (body.get("incomplete_details") or {}).get("reason") or body["status"]
            stop_reason = _STOP_REASONS.get(reason, reason)
        elif any(part["type"] == "refusal" for part in parts):
            stop_reason = "refusal"
        else:
            stop_reason = "tool_use" if calls else "end_turn"
        reply = Reply(
            text="".join(part.get("text") or part.get("refusal") or "" for part in parts),
            stop_reason=stop_reason,
            tool_calls=calls,
            turn=items if calls or (answers and len(items) > 1) else None,
            server_calls=list(_iter_server_calls(items)),
        )
        return self.add_metadata(reply, body)

    def decode_stream(self, events: Iterable[Json]) -> Reply:
        """Decode the response in the stream's terminal event."""
        for event in events:
            if event.get("type") in _TERMINAL_EVENTS:
                return self.decode_reply(event["response"])
            if event.get("type") == "error":
                return Reply.failed(event.get("error") or event)
        return Reply.failed("The stream ended early.")

    def decode_billing(self, body: Json) -> Billing | None:
        """Return the service tier of a response, and its calls to tools that have a fee."""
        tier = body.get("service_tier")
        units = Counter(filter(None, map(_get_billed_unit, body.get("output") or [])))
        return Billing(tier, dict(units), []) if tier or units else None

    def decode_usage(self, usage: Json) -> Usage | None:
        """Return the token counts, or None if `usage` has no `input_tokens`."""
        if "input_tokens" not in usage:
            return None
        chat_usage = {
            "prompt_tokens": usage["input_tokens"],
            "prompt_tokens_details": usage.get("input_tokens_details"),
            "completion_tokens": usage.get("output_tokens"),
        }
        return super().decode_usage(chat_usage)


def _iter_server_calls(items: list[Json]) -> Iterator[Json]:
    """Yield the transcript entry of each call to a built-in tool."""
    for item in items:
        if _SERVER_CALL_PATTERN.fullmatch(item["type"]):
            defaults = {"name": item["type"].removesuffix("_call"), "arguments": item.get("action")}
            _, name, arguments = decode_tool_call("", defaults | item)
            yield build_tool_call_entry(name, arguments)


def _get_billed_unit(item: Json) -> str | None:
    """Return the unit that an output item is billed in, or None if it costs only its tokens."""
    match item:
        case {"type": "web_search_call", "action": {"type": "open_page" | "find_in_page"}}:
            return None
        case {"type": "web_search_call"}:
            return "web_searches"
        case {"type": "file_search_call"}:
            return "storage_searches"
        case {"type": "image_generation_call"}:
            return "generated_images"
        case {"type": "code_interpreter_call"} | {"environment": {"type": "container_reference"}}:
            return "containers"
    return None


def _convert_chat_params(params: Json) -> Json:
    """Return `params` with those of Chat Completions converted to this API's format."""
    params = dict(params)
    for name in params.keys() & OpenAIChat.max_tokens_keys:
        params["max_output_tokens"] = params.pop(name)
    if effort := params.pop("reasoning_effort", None):
        params["reasoning"] = params.get("reasoning", {}) | {"effort": effort}
    if verbosity := params.pop("verbosity", None):
        params["text"] = params.get("text", {}) | {"verbosity": verbosity}
    if output := params.pop("response_format", None):
        text_format = {"type": output["type"]} | output.get("json_schema", {})
        params["text"] = params.get("text", {}) | {"format": text_format}
    if isinstance(choice := params.get("tool_choice"), dict) and "function" in choice:
        params["tool_choice"] = {"type": "function"} | choice["function"]
    return params


def _encode_turn(turn: Turn) -> list[Json]:
    """Return the input items of a turn, converted from the chat format that cases use."""
    if isinstance(turn, AssistantTurn):
        return [*turn.content, *(_encode_result(call.id, text) for call, text, _ in turn.results)]
    [message] = encode_chat_turn(turn)
    role, content = message["role"], message.get("content")
    if isinstance(content, list):
        content = [_convert_part(part, role) for part in content]
    if role == "tool":
        return [_encode_result(message["tool_call_id"], content)]
    messages = [{"role": role, "content": content}] if content or isinstance(turn, Message) else []
    return [*messages, *map(_convert_tool_call, message.get("tool_calls") or [])]


def _convert_part(part: Json, role: str) -> Json:
    match part["type"]:
        case "text":
            part_type = "output_text" if role == "assistant" else "input_text"
            return {"type": part_type, "text": part["text"]}
        case "image_url":
            url, detail = part["image_url"]["url"], part["image_url"].get("detail", "auto")
            return {"type": "input_image", "image_url": url, "detail": detail}
        case "file":
            return {"type": "input_file", **part["file"]}
    return part


def _convert_tool_call(call: Json) -> Json:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"type": "function_call", "call_id": call["id"], "name": name, "arguments": text}


def _encode_result(call_id: str, output: Any) -> Json:
    return {"type": "function_call_output", "call_id": call_id, "output": output}
