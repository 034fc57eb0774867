"""Each live test runs against the loopback server, and with `make test-live` on the real APIs."""

import os
from dataclasses import dataclass

import pytest
from provider import FAKE_API_KEY, build_tool_use_reply, get_user_text

# Read at import time, because the `isolated` fixture removes credentials before each test.
IS_LIVE = os.environ.get("EVALKIT_LIVE") == "1"
PROVIDER_ENVIRONMENT = {
    name: os.environ[name] for name in os.environ if name.startswith(("ANTHROPIC_", "OPENAI_"))
}


@dataclass
class ApiConfig:
    model: str
    key_variable: str
    price: dict


# The list price of both models, in USD per million tokens, used to verify the reported cost.
PRICE = {"input": 0.10, "output": 0.50, "cache_read": 0.01, "cache_write": 0.125}
APIS = {
    "claude": ApiConfig("claude-haiku-5-5", "ANTHROPIC_API_KEY", PRICE),
    "openai": ApiConfig("openai:gpt-6-luna", "OPENAI_API_KEY", PRICE),
}


def generate_mock_reply(body):
    """Return the reply that a real model is expected to give to the request `body`."""
    request_text = str(body)
    user_text = str(get_user_text(body))
    if "verdict" in request_text:
        return {"explanation": "", "verdict": "pass" if "Paris" in user_text else "fail"}
    if "tools" in body:
        return (
            "It is with Zorblax."
            if "Zorblax" in user_text
            else build_tool_use_reply("find_courier", order=7)
        )
    if "population" in request_text:
        return {"name": "Paris", "population": 2_000_000}
    return "Paris"


@pytest.fixture(params=APIS)
def api(request, isolated, monkeypatch):
    api_config = APIS[request.param]
    if not IS_LIVE:
        server = request.getfixturevalue("provider")
        server.reply_handler = generate_mock_reply
        server.openai_key = FAKE_API_KEY
        monkeypatch.setenv("OPENAI_API_KEY", FAKE_API_KEY)
    elif not PROVIDER_ENVIRONMENT.get(api_config.key_variable):
        pytest.skip(f"{api_config.key_variable} is not set")
    else:
        for name, value in PROVIDER_ENVIRONMENT.items():
            monkeypatch.setenv(name, value)
    return api_config
