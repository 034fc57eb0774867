"""Compatibility with the reply cache that evalkit 0.1.0 wrote.

released_replies.json holds that cache for SUITE_FACTORIES and must never be regenerated.
No API key is set, so a cache miss stops the run.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import evalkit as ek

CLAUDE_MODEL, OPENAI_MODEL = "claude-sonnet-5-6", "openai:gpt-5"
CHAT_MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Où?"},
]


def lookup(order: int) -> str:
    """Find an order."""
    return "found"


def build_schema(*names):
    properties = {name: {"type": "string"} for name in names}
    constraints = {"required": sorted(names), "additionalProperties": False}
    return {"type": "object", "properties": properties, **constraints}


def make_suite(task, input="hi", scorer=None):
    return ek.Suite([{"id": "a", "input": input}], task, [scorer or ek.regex(".")])


SUITE_FACTORIES = {
    "text": lambda model: make_suite(ek.Prompt(model, "Rules. " * 600, "Q: {{ input }}")),
    "chat": lambda model: make_suite(
        ek.Prompt(model, params={"metadata": {"user_id": "u"}}), CHAT_MESSAGES
    ),
    "schema": lambda model: make_suite(
        ek.Prompt(model, schema=build_schema("why", "answer", "note"))
    ),
    "tools": lambda model: make_suite(ek.Prompt(model, tools=[lookup])),
    "judge": lambda model: make_suite(str.upper, scorer=ek.judge("Kind.", model=model)),
    "thinking": lambda model: make_suite(ek.Prompt(model), "think"),
    "broken": lambda model: make_suite(ek.Prompt(model), "break"),
}


@pytest.fixture(autouse=True)
def released_cache(isolated):
    make_suite(str.upper).run()
    rows = json.loads(Path(__file__).with_name("released_replies.json").read_text())
    with closing(sqlite3.connect(".evalkit/store.sqlite")) as connection, connection:
        connection.executemany("INSERT INTO replies VALUES (?, 0, ?)", rows.items())


@pytest.mark.parametrize("model", [CLAUDE_MODEL, OPENAI_MODEL])
@pytest.mark.parametrize("name", ["text", "chat", "tools"])
def test_unchanged_request_hits_the_released_cache(name, model):
    [trial] = SUITE_FACTORIES[name](model).run()
    assert (trial.status, trial.spent_usd) == ("pass", 0)


@pytest.mark.parametrize("name", ["schema", "judge"])
def test_released_reply_is_a_cache_miss_if_its_key_omits_the_order_of_properties(name):
    assert SUITE_FACTORIES[name](CLAUDE_MODEL).estimate().cached_calls == 0


def test_thinking_is_stripped_from_a_released_reply():
    assert SUITE_FACTORIES["thinking"](OPENAI_MODEL).run().trials.output.item() == "yes"


def test_interrupted_released_reply_is_a_cache_miss():
    assert SUITE_FACTORIES["broken"](OPENAI_MODEL).estimate().cached_calls == 0
