"""Inspection of a request's JSON body, in the format of any supported API."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evalkit._utils.text import to_text
from evalkit.cases.attachment import Attachment
from evalkit.providers.media import decode_attachment, estimate_media_tokens
from evalkit.providers.messages import Json

_SYSTEM_ROLES = ("system", "developer")
_UNKNOWN_IMAGE = Attachment(Path(), media_type="image/*", size=0, digest="")


def get_price_tier(body: Json) -> str | None:
    """Return the requested price tier: "fast", "priority", "flex", or None for the standard one."""
    if body.get("speed") == "fast":
        return "fast"
    service_tier = body.get("service_tier")
    return service_tier if service_tier in ("priority", "flex") else None


def estimate_max_input_tokens(body: Json, model_name: str) -> int:
    """Return an upper bound on a request's input tokens, including those of its attachments.

    Text counts as one token per byte. An image or a PDF, whether inline or a placeholder, counts as
    its upper bound from `estimate_media_tokens`. An image that is given by URL or file id counts as
    one of the maximum size. A PDF that is given by URL or file id has an unknown number of pages,
    which the bound does not cover.
    """
    text_bytes = len(json.dumps(body, ensure_ascii=False).encode(errors="replace"))
    attachments = []
    for payload in _iter_media_payloads(body):
        if attachment := decode_attachment(payload):
            text_bytes -= len(payload)
        attachments.append(attachment or _UNKNOWN_IMAGE)
    return text_bytes + estimate_media_tokens(attachments, model_name, at_most=True)


def iter_system_slots(body: Json) -> Iterator[tuple[Json, str]]:
    """Yield the object and the key of each text of the system prompt."""
    yield from _iter_text_slots(body, "system")
    yield from _iter_text_slots(body, "instructions")
    for message in _get_messages(body):
        if message.get("role") in _SYSTEM_ROLES:
            yield from _iter_text_slots(message, "content")


def iter_instruction_slots(body: Json) -> Iterator[tuple[Json, str]]:
    """Yield the object and the key of each system text, user text and tool description."""
    for key in ("system", "instructions", "input"):
        yield from _iter_text_slots(body, key)
    for message in _get_messages(body):
        if message.get("role") not in ("assistant", "tool"):
            yield from _iter_text_slots(message, "content")
    for tool in list_tools(body):
        yield from _iter_text_slots(tool, "description")


def list_tools(body: Json) -> list[Json]:
    """Return a request's tool definitions, without the wrapper of Chat Completions."""
    return [tool.get("function", tool) for tool in _filter_objects(body.get("tools"))]


def iter_tool_results(body: Json) -> Iterator[tuple[str, Json]]:
    """Yield the call id of each tool result, and the fields that it adds to a transcript entry.

    For a list of blocks, `result` joins their texts with newlines, including nested blocks. It
    omits images and files, also if one is the entire result, as a computer call's screenshot is.
    """
    for message in _get_messages(body):
        for part in (message, *_filter_objects(message.get("content"))):
            call_id = part.get("call_id") if "output" in part else part.get("tool_call_id")
            if call_id := call_id or part.get("tool_use_id"):
                result = part.get("content", part.get("output"))
                is_blocks = isinstance(result, list) or any(_iter_media_payloads(result))
                text = "\n".join(_iter_block_texts(result)) if is_blocks else to_text(result)
                yield call_id, {"result": text, "failed": bool(part.get("is_error"))}


def iter_property_orders(data: Json | list[Any]) -> Iterator[list[str]]:
    """Yield the property names of each schema in `data` that has more than one."""
    if isinstance(data, dict):
        if isinstance(properties := data.get("properties"), dict) and len(properties) > 1:
            yield list(properties)
        data = list(data.values())
    for item in data:
        if isinstance(item, dict | list):
            yield from iter_property_orders(item)


def _iter_block_texts(content: Any) -> Iterator[str]:
    """Yield each non-empty text in content blocks, descending into search results and documents."""
    match content:
        case str() if content:
            yield content
        case list():
            for block in content:
                yield from _iter_block_texts(block)
        case (
            {"source": {"type": "text", "data": nested} | {"content": nested}}
            | {"text": nested}
            | {"content": nested}
        ):
            yield from _iter_block_texts(nested)


def _iter_media_payloads(value: Any) -> Iterator[str]:
    """Yield the Base64 text or URL of each image and inline file, or "" for an image reference.

    Blocks are matched by structure, because Base64 anywhere else is billed as text.
    """
    match value:
        case (
            {"type": "image" | "document", "source": {"type": "base64", "data": str(payload)}}
            | {"type": "image_url", "image_url": {"url": str(payload)} | str(payload)}
            | {"type": "file", "file": {"file_data": str(payload)}}
            | {"type": "input_image" | "computer_screenshot", "image_url": str(payload)}
            | {"type": "input_file", "file_data": str(payload)}
            | {"type": "image_generation_call", "result": str(payload)}
        ):
            yield payload
        case {"type": "image" | "input_image" | "computer_screenshot"}:
            yield ""
        case {"type": "tool_use"}:
            return  # its arguments are billed as text, even if they have the form of a block
        case dict() | list():
            for child in value.values() if isinstance(value, dict) else value:
                yield from _iter_media_payloads(child)


def _iter_text_slots(container: Json, key: str) -> Iterator[tuple[Json, str]]:
    """Yield the slot of `container[key]` if it is text, or else the slots of its text blocks."""
    if isinstance(container.get(key), str):
        yield container, key
    for block in _filter_objects(container.get(key)):
        if block.get("text"):
            yield block, "text"


def _get_messages(body: Json) -> list[Json]:
    return _filter_objects(body.get("messages") or body.get("input"))


def _filter_objects(value: Any) -> list[Json]:
    """Return the JSON objects in `value` if it is a list, or else an empty list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
