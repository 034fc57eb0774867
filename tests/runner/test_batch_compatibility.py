"""A resumed run finds its batch by the request ids, so those must stay what evalkit 0.2.0 sent.

The expected ids were recorded from that release, and must never be regenerated.
"""

import anthropic
import httpx2
import pytest
from provider import FAKE_API_KEY

import evalkit as ek

MODEL = "claude-sonnet-5-6"
SCHEMA = {
    "type": "object",
    "properties": {"verdict": {"type": "string"}, "explanation": {"type": "string"}},
}


@pytest.fixture
def client(provider):
    """A client with a fixed base URL, which is a part of each id, that reaches the mock server."""

    class LoopbackTransport(httpx2.HTTPTransport):
        def handle_request(self, request):
            request.url = request.url.copy_with(host="127.0.0.1", port=provider.server_port)
            return super().handle_request(request)

    provider.set_replies({"explanation": "", "verdict": "pass"})
    http_client = httpx2.Client(transport=LoopbackTransport())
    return anthropic.Anthropic(
        api_key=FAKE_API_KEY, base_url="http://provider.test", http_client=http_client
    )


def run_batch(provider, task, scorer):
    """Run two cases, of which the second is batched, and return the batch's request ids."""
    cases = [{"id": name, "input": name, "output": "x"} for name in "ab"]
    assert ek.Suite(cases, task, [scorer]).run(batch=True).pass_rate == 1
    return [request["custom_id"] for batch, _ in provider.batches.values() for request in batch]


@pytest.mark.parametrize(
    ("options", "expected_id"),
    [
        ({}, "82932beae8234fb67e82309aff510c349bc20496-0-1"),
        (
            {"schema": SCHEMA, "params": {"betas": ["one"]}},
            "74e51bf8b90244ec0e6b0902851383c3e89162a8-184cd597-0-1",
        ),
    ],
)
def test_prompt_has_the_released_batch_id(provider, client, options, expected_id):
    task = ek.Prompt(MODEL, "Be brief.", client=client, **options)
    assert run_batch(provider, task, ek.regex(".")) == [expected_id]


def test_judge_has_the_released_batch_id(provider, client):
    judge = ek.judge("Kind.", model=MODEL, client=client)
    expected_id = "f859410988ca62f49445d63ccb72648fe459775c-1096e8d1-1-1"
    assert run_batch(provider, ek.Recorded(), judge) == [expected_id]
