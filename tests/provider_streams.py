"""Convert complete response bodies to the event streams that the real APIs send."""

import base64
import json
import struct
import zlib


def split_into_fragments(text):
    return [text[start : start + 3] for start in range(0, len(text), 3)]


def iter_message_events(message):
    usage = message["usage"]
    final_usage = {key: usage[key] for key in usage.keys() & {"iterations", "server_tool_use"}}
    initial_usage = {key: usage[key] for key in usage.keys() - final_usage} | {"output_tokens": 1}
    initial_fields = {"content": [], "stop_reason": None, "usage": initial_usage}
    yield {"type": "message_start", "message": message | initial_fields}
    yield {"type": "ping"}
    for index, block in enumerate(message["content"]):
        empty_fields, deltas = _split_block_into_deltas(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty_fields}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": message["stop_reason"]},
        "usage": {"input_tokens": None, "output_tokens": usage["output_tokens"], **final_usage},
    }
    yield {"type": "message_stop"}


def _split_block_into_deltas(block):
    block_type = block["type"]
    if block_type == "tool_use":
        arguments = split_into_fragments(json.dumps(block["input"])) if block["input"] else [""]
        return {"input": {}}, [
            {"type": "input_json_delta", "partial_json": fragment} for fragment in arguments
        ]
    deltas = [
        {"type": f"{block_type}_delta", block_type: fragment}
        for fragment in split_into_fragments(block[block_type])
    ]
    if "signature" not in block:
        return {block_type: ""}, deltas
    signature = {"type": "signature_delta", "signature": block["signature"]}
    return {block_type: "", "signature": ""}, [*deltas, signature]


def iter_chat_events(completion, with_usage=True):
    [choice] = completion["choices"]
    message = choice["message"]
    common_fields = {key: completion[key] for key in ("id", "model", "created")}
    common_fields["service_tier"] = completion.get("service_tier")

    def build_chunk(delta, finish_reason=None):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        return common_fields | {
            "object": "chat.completion.chunk",
            "choices": choices,
            "usage": None,
        }

    yield build_chunk({"role": "assistant", "content": None})
    for key in ("reasoning_content", "content"):
        yield from (
            build_chunk({key: fragment})
            for fragment in split_into_fragments(message.get(key) or "")
        )
    for index, call in enumerate(message.get("tool_calls", [])):
        initial_fields = {"index": index, "function": call["function"] | {"arguments": ""}}
        yield build_chunk({"tool_calls": [call | initial_fields]})
        for fragment in split_into_fragments(call["function"]["arguments"]):
            yield build_chunk(
                {"tool_calls": [{"index": index, "function": {"arguments": fragment}}]}
            )
    yield build_chunk({}, choice["finish_reason"])
    if with_usage:
        yield build_chunk({}) | {"choices": [], "usage": completion["usage"]}


def iter_response_events(response):
    initial_fields = {"status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": response | initial_fields}
    for index, item in enumerate(response["output"]):
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response['status']}", "response": response}


def encode_server_sent_events(events):
    lines = []
    for event in events:
        name = f"event: {event['type']}\n" if "type" in event else ""
        lines.append(f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n")
    return "".join([": keep-alive\n\n", *lines]).encode()


def encode_aws_event_stream(events, exception_type=None):
    """Encode `events` in the binary framing of Bedrock's invoke-with-response-stream.

    With `exception_type`, the last frame is an exception, whose type is only in its headers.
    """
    frames = [
        _encode_aws_frame(
            {":event-type": "chunk", ":message-type": "event"},
            {"bytes": base64.b64encode(json.dumps(event).encode()).decode()},
        )
        for event in events
    ]
    if exception_type:
        header_values = {":exception-type": exception_type, ":message-type": "exception"}
        frames.append(_encode_aws_frame(header_values, {"message": "The request failed."}))
    return b"".join(frames)


def _encode_aws_frame(header_values, body):
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in ({":content-type": "application/json"} | header_values).items()
    )
    payload = json.dumps(body).encode()
    lengths = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    frame = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))
