"""Request validation for the mock provider: the conditions under which the real APIs return 400.

Each `find_*_error` function returns the first error message, or a falsy value for valid input.
"""

import base64
import hashlib
import json
import re
from itertools import pairwise

CLAUDE_PARAMETERS = {
    *("model", "max_tokens", "messages", "system", "tools", "tool_choice", "output_config"),
    *("thinking", "stop_sequences", "metadata", "service_tier", "speed", "cache_control", "stream"),
    "thread",
}
RESPONSES_PARAMETERS = {
    *("model", "input", "max_output_tokens", "tools", "tool_choice", "text", "reasoning"),
    *("store", "include", "stream", "metadata", "parallel_tool_calls", "service_tier"),
}
SDK_ARGUMENTS = {"betas", "extra_headers", "extra_body", "extra_query", "timeout"}
SHARED_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties", "items", "enum", "const", "anyOf"),
    *("$ref", "$defs", "title", "description", "pattern", "format", "minItems"),
}
OPENAI_KEYWORDS = SHARED_KEYWORDS | {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "maxItems"),
}
MAX_NON_STREAMING_TOKENS = 21_333
FILE_SIGNATURES = {
    "image/png": b"\x89PNG",
    "image/jpeg": b"\xff\xd8",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
    "application/pdf": b"%PDF",
}


def find_first_violation(checks):
    """Return the first key of `checks` (error message -> is violated) with a truthy value."""
    return next(
        (error_message for error_message, is_violated in checks.items() if is_violated), None
    )


def matches_media_type(media_type, base64_data):
    signature = FILE_SIGNATURES.get(media_type)
    return signature and base64.b64decode(base64_data, validate=True).startswith(signature)


def get_blocks(turn, *block_types):
    content = turn.get("content")
    return (
        [block for block in content if block.get("type") in block_types]
        if isinstance(content, list)
        else []
    )


def has_media_type_mismatch(turns):
    sources = [block["source"] for turn in turns for block in get_blocks(turn, "image", "document")]
    files = [
        (source["media_type"], source["data"]) for source in sources if source["type"] == "base64"
    ]
    files += re.findall(r'"data:([\w/]+);base64,([^"]*)"', json.dumps(turns))
    return not all(matches_media_type(*file) for file in files)


def find_messages_request_error(body, batched=False):
    turns = body.get("messages") or [{"role": None, "content": ""}]
    schema = body.get("output_config", {}).get("format", {}).get("schema")
    unknown_parameters = body.keys() - CLAUDE_PARAMETERS
    requires_streaming = body.get("max_tokens", 0) > MAX_NON_STREAMING_TOKENS
    first_and_last_roles = {turns[0]["role"], turns[-1]["role"]}
    return find_first_violation(
        {
            f"unknown parameters {unknown_parameters}": unknown_parameters,
            "model and max_tokens are required": not (body.get("model") and body.get("max_tokens")),
            "the turns must start and end with the user": first_and_last_roles != {"user"},
            "content must not be empty": not all(turn["content"] for turn in turns),
            "a text block must not be empty": any(
                not block["text"].strip() for turn in turns for block in get_blocks(turn, "text")
            ),
            "each tool_use needs its tool_result in the next turn": any(
                [block["id"] for block in get_blocks(turn, "tool_use")]
                != [block["tool_use_id"] for block in get_blocks(next_turn, "tool_result")]
                for turn, next_turn in pairwise(turns)
            ),
            "a file is not of its media type": has_media_type_mismatch(turns),
            "forced tool choice": body.get("tool_choice", {}).get("type") in ("any", "tool"),
            "budgeted thinking": body.get("thinking", {}).get("type") == "enabled",
            "too many breakpoints": json.dumps(body).count('"cache_control"') > 4,
            "a long reply must be streamed": requires_streaming
            and not (batched or body.get("stream")),
            "a batch cannot stream": batched and body.get("stream"),
        }
    ) or (schema and find_claude_schema_error(schema))


def compute_thinking_signature(body, preceding_turns):
    """Return a signature that binds a thinking block to everything before it."""
    context = [body.get("system"), body.get("tools"), preceding_turns]
    return hashlib.sha256(json.dumps(context, sort_keys=True).encode()).hexdigest()


def find_thinking_error(body, issued_signatures):
    """Check that each thinking block follows its original context, and that none is omitted."""
    turns = body["messages"]
    has_thinking = any(get_blocks(turn, "thinking") for turn in turns)
    for index, turn in enumerate(turns):
        expected = compute_thinking_signature(body, turns[:index])
        signatures = [block["signature"] for block in get_blocks(turn, "thinking")]
        if signatures and signatures != [expected]:
            return f"messages.{index}: the content before a thinking block was modified"
        if has_thinking and not signatures and expected in issued_signatures:
            return f"messages.{index}: a thinking block was removed"
    return None


def find_chat_request_error(body):
    model = body.get("model", "")
    turns = body.get("messages", [])
    output_format = body.get("response_format", {}).get("json_schema")
    default_effort = "medium" if re.match(r"gpt-(5\.[5-9]|6)", model) else "none"
    uses_reasoning = body.get("reasoning_effort", default_effort) != "none"
    call_ids = [call.get("id") for turn in turns for call in turn.get("tool_calls") or []]
    result_ids = [turn.get("tool_call_id") for turn in turns if turn["role"] == "tool"]
    return find_first_violation(
        {
            "unknown parameters": body.keys() & SDK_ARGUMENTS,
            "use max_completion_tokens": model.startswith("gpt-5") and "max_tokens" in body,
            "tools with reasoning need /v1/responses": (
                re.match(r"gpt-(5\.[4-9]|6)", model) and uses_reasoning and "tools" in body
            ),
            "each tool call needs an id and a result": call_ids != result_ids or not all(call_ids),
            "a file is not of its media type": has_media_type_mismatch(turns),
            "stream_options need a stream": "stream_options" in body and not body.get("stream"),
        }
    ) or (output_format and find_openai_schema_error(output_format))


def find_responses_request_error(body):
    items = body["input"]
    output_format = body.get("text", {}).get("format")
    unknown_parameters = body.keys() - RESPONSES_PARAMETERS
    item_types = [item.get("type", "message") for item in items]
    content_lists = [item["content"] for item in items if isinstance(item.get("content"), list)]
    part_types = {part["type"] for content in content_lists for part in content}

    def get_call_ids(item_type):
        return [item["call_id"] for item in items if item.get("type") == item_type]

    return find_first_violation(
        {
            f"unknown parameters {unknown_parameters}": unknown_parameters,
            "a tool needs a name and `strict`": any(
                not tool.keys() >= {"name", "strict"} for tool in body.get("tools", [])
            ),
            "unknown content": part_types
            - {"input_text", "input_image", "input_file", "output_text"},
            "a file is not of its media type": has_media_type_mismatch(items),
            "a chat message": any(
                "tool_calls" in item or item.get("role") == "tool" for item in items
            ),
            "each call needs its output": get_call_ids("function_call")
            != get_call_ids("function_call_output"),
            "a call needs its reasoning": any(
                item_type == "function_call"
                and "id" in items[index]
                and "reasoning" not in item_types[:index]
                for index, item_type in enumerate(item_types)
            ),
        }
    ) or (output_format and find_openai_schema_error(output_format))


def iter_schema_nodes(schema):
    yield schema
    named_subschemas = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for subschema in [
        *named_subschemas,
        *schema.get("anyOf", []),
        *filter(None, [schema.get("items")]),
    ]:
        yield from iter_schema_nodes(subschema)


def build_shared_schema_checks(node, root, keywords):
    valid_refs = [f"#/$defs/{name}" for name in root.get("$defs", {})]
    is_object = "object" in node.get("type", "")
    return {
        f"unsupported keywords {node.keys() - keywords}": node.keys() - keywords,
        "an open object": is_object and node.get("additionalProperties") is not False,
        "a dangling $ref": "$ref" in node and node["$ref"] not in valid_refs,
        "anyOf beside a type": "anyOf" in node and "type" in node,
        "an unsupported pattern": re.search(r"\(\?<?[=!]|\\[bB1-9]", node.get("pattern", "")),
    }


def find_claude_schema_error(schema):
    for node in iter_schema_nodes(schema):
        checks = build_shared_schema_checks(node, schema, SHARED_KEYWORDS) | {
            "no type": not node.keys() & {"type", "anyOf", "$ref", "enum", "const"},
            "minItems above 1": node.get("minItems", 0) > 1,
        }
        if error_message := find_first_violation(checks):
            return f"unsupported schema: {error_message}"
    return None


def find_openai_schema_error(output_format):
    schema = output_format["schema"]
    if schema.get("type") != "object":
        return "the schema's root must be an object"
    for node in iter_schema_nodes(schema) if output_format.get("strict") else ():
        checks = build_shared_schema_checks(node, schema, OPENAI_KEYWORDS) | {
            "no type": not node.keys() & {"type", "anyOf", "$ref"},
            "an optional property": {*node.get("properties", ())} != {*node.get("required", ())},
            "keywords beside $ref": "$ref" in node and len(node) > 1,
        }
        if error_message := find_first_violation(checks):
            return f"unsupported schema: {error_message}"
    return None
