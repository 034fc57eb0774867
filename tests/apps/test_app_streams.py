"""Recording of an app's streamed responses, for different SSE formats and delta fields."""

import json
from pathlib import Path

import httpx2
import openai
import pytest
from apps.sdk_helpers import OPENAI_MODEL, build_echo_suite, build_request_body

LEAKED_API_KEY = "sk-ant-" + "a1b2" * 8


def build_chunk(delta, index=0, finish_reason=None):
    return {
        "model": OPENAI_MODEL,
        "choices": [{"index": index, "delta": delta, "finish_reason": finish_reason}],
    }


def build_streaming_suite(chunks, newline="\n", **json_options):
    """Return a suite whose app receives `chunks` 7 bytes at a time, and its request log."""
    usage = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 7}}
    events = [
        build_chunk({"content": "question 0"}),
        *chunks,
        build_chunk({}, finish_reason="stop"),
        usage,
    ]
    texts = [*(json.dumps(event, **json_options) for event in events), "[DONE]"]
    text = "".join("data: " + event_text.replace("\n", "\ndata: ") + "\n\n" for event_text in texts)
    content = text.replace("\n", newline).encode()
    requests = []

    def handle_request(request):
        requests.append(request)
        fragments = (content[start : start + 7] for start in range(0, len(content), 7))
        return httpx2.Response(
            200, headers={"content-type": "text/event-stream"}, content=fragments
        )

    transport = httpx2.MockTransport(handle_request)
    openai_client = openai.OpenAI(api_key="dummy", http_client=httpx2.Client(transport=transport))

    def run_app(input):
        stream = openai_client.chat.completions.create(
            **build_request_body(input, OPENAI_MODEL, stream=True)
        )
        choices = [event.choices[0] for event in stream]
        return "".join(choice.delta.content or "" for choice in choices if choice.index == 0)

    return build_echo_suite(1, run_app), requests


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("json_options", [{}, {"separators": (" , ", " : ")}, {"indent": 2}])
def test_usage_chunk_is_counted_and_hidden_from_app_that_did_not_request_it(newline, json_options):
    suite, requests = build_streaming_suite([], newline, **json_options)
    for run in (suite.run(), suite.run()):
        [trial] = run
        assert (trial.status, trial.error, trial.output_tokens) == ("pass", None, 7)
    assert len(requests) == 1


@pytest.mark.parametrize(
    "build_chunks",
    [
        lambda fragment: [build_chunk({"refusal": fragment})],
        lambda fragment: [build_chunk({"reasoning_details": [{"index": 0, "text": fragment}]})],
        lambda fragment: [build_chunk({"a_servers_own": {"field": fragment}})],
        lambda fragment: [
            build_chunk({"content": fragment}, index=1),
            build_chunk({"content": " "}, index=2),
        ],
    ],
)
def test_credential_split_across_chunks_is_not_cached(build_chunks):
    fragments = [LEAKED_API_KEY[start : start + 5] for start in range(0, len(LEAKED_API_KEY), 5)]
    suite, requests = build_streaming_suite(
        [chunk for fragment in fragments for chunk in build_chunks(fragment)]
    )
    assert [suite.run().pass_rate for _ in range(2)] == [1, 1]
    assert len(requests) == 2
    store_bytes = b"".join(path.read_bytes() for path in Path().rglob("store.sqlite*"))
    assert fragments[0].encode() not in store_bytes
