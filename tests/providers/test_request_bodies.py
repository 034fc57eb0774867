"""Token bounds, price tiers and tool results, read from request bodies."""

import base64
import io
import json
import random

import anthropic
import pytest
from PIL import Image
from provider import build_tool_use_reply

import evalkit as ek
from evalkit.providers.request_bodies import (
    estimate_max_input_tokens,
    get_price_tier,
    iter_tool_results,
)

MAX_IMAGE_TOKENS = 4784
MAX_ENVELOPE_BYTES = 300


def encode_png(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def build_claude_image(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def build_body(block):
    return {"messages": [{"role": "user", "content": [block]}]}


NOISE_BASE64 = encode_png(Image.frombytes("L", (300, 300), random.Random(0).randbytes(90_000)))
NOISE_URL = f"data:image/png;base64,{NOISE_BASE64}"
IMAGE_BLOCKS = {
    "messages": build_claude_image(NOISE_BASE64),
    "tool_result": {"type": "tool_result", "content": [build_claude_image(NOISE_BASE64)]},
    "chat": {"type": "image_url", "image_url": {"url": NOISE_URL}},
    "responses": {"type": "input_image", "image_url": NOISE_URL},
    "screenshot": {"output": {"type": "computer_screenshot", "image_url": NOISE_URL}},
    "generated": {"type": "image_generation_call", "result": NOISE_BASE64},
    "url": {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
    "claude_file_id": {"type": "image", "source": {"type": "file", "file_id": "f"}},
    "openai_file_id": {"type": "input_image", "file_id": "f"},
    "empty": build_claude_image(""),
}


@pytest.mark.parametrize("name", IMAGE_BLOCKS)
@pytest.mark.parametrize(("model", "multiplier"), [("gpt-5", 1), ("gpt-4o-mini", 20)])
def test_image_block_counts_as_one_image(name, model, multiplier):
    token_count = estimate_max_input_tokens(build_body(IMAGE_BLOCKS[name]), model)
    assert 0 < token_count - MAX_IMAGE_TOKENS * multiplier < MAX_ENVELOPE_BYTES


def test_large_image_counts_by_its_pixels():
    block = build_claude_image(encode_png(Image.new("1", (3000, 3000))))
    token_count = estimate_max_input_tokens(build_body(block), "local-model")
    assert 0 < token_count - 3000 * 3000 // 750 < MAX_ENVELOPE_BYTES


@pytest.mark.parametrize(
    "block",
    [
        {"type": "text", "text": NOISE_URL},
        {"type": "tool_use", "input": build_claude_image(NOISE_BASE64)},
        {"type": "input_file", "file_data": base64.b64encode(b"a,b\n" * 9000).decode()},
        {"type": "input_file", "file_data": "not base64: é" * 9000},
    ],
    ids=["text", "tool_arguments", "csv", "invalid"],
)
def test_other_base64_counts_as_at_least_one_token_per_byte(block):
    byte_count = len(json.dumps(block, ensure_ascii=False).encode())
    assert estimate_max_input_tokens(build_body(block), "gpt-5") > byte_count


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({}, None),
        ({"speed": "fast", "service_tier": "auto"}, "fast"),
        ({"service_tier": "priority"}, "priority"),
        ({"service_tier": "flex"}, "flex"),
        ({"service_tier": "standard_only"}, None),
    ],
)
def test_price_tier_is_read_from_speed_or_service_tier(body, expected):
    assert get_price_tier(body) == expected


TEXT_BLOCKS = [{"type": "text", "text": "Rows found: 1"}, {"type": "text", "text": "2 crates"}]


@pytest.mark.parametrize(
    "blocks",
    [
        TEXT_BLOCKS,
        [TEXT_BLOCKS[0], build_claude_image(NOISE_BASE64), TEXT_BLOCKS[1]],
        [{"type": "search_result", "source": "db", "title": "Stock", "content": TEXT_BLOCKS}],
        [{"type": "document", "source": {"type": "content", "content": TEXT_BLOCKS}}],
        [TEXT_BLOCKS[0], {"type": "document", "source": {"type": "text", "data": "2 crates"}}],
    ],
    ids=["texts", "image", "search_result", "content_document", "text_document"],
)
def test_transcript_has_every_text_of_a_tool_result_on_its_own_line(provider, blocks):
    provider.set_replies(build_tool_use_reply("search"), "done")

    def run_tool_loop(input):
        client = anthropic.Anthropic()
        options = {"model": "claude-haiku-4-5", "max_tokens": 99}
        messages = [{"role": "user", "content": input}]
        content = client.messages.create(messages=messages, **options).content
        result = {"type": "tool_result", "tool_use_id": content[-1].id, "content": blocks}
        messages.append({"role": "assistant", "content": content})
        messages.append({"role": "user", "content": [result]})
        return client.messages.create(messages=messages, **options)

    [trial] = ek.Suite([{"input": "Stock?"}], run_tool_loop, ek.tools_called("search")).run()
    assert trial.status == "pass", trial.error
    assert trial.transcript[0]["result"] == "Rows found: 1\n2 crates"


@pytest.mark.parametrize(
    ("item_type", "output", "expected"),
    [
        ("computer_call_output", {"type": "computer_screenshot", "image_url": NOISE_URL}, ""),
        ("function_call_output", [IMAGE_BLOCKS["responses"], TEXT_BLOCKS[1]], "2 crates"),
        ("function_call_output", {"type": "crate"}, '{"type": "crate"}'),
    ],
    ids=["screenshot", "blocks", "object"],
)
def test_tool_result_omits_images_and_keeps_other_data(item_type, output, expected):
    body = {"input": [{"type": item_type, "call_id": "c", "output": output}]}
    assert list(iter_tool_results(body)) == [("c", {"result": expected, "failed": False})]
