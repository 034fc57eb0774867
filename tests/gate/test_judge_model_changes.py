"""A check warns when another model id answers a judge or a simulated user."""

import json
from pathlib import Path

import pytest
from provider import MockReply

import evalkit as ek

JUDGE_MODEL, USER_MODEL = "claude-opus-5-6", "claude-haiku-5-5"
CASES = [{"id": f"c{index}", "input": f"q{index}"} for index in range(3)]


@pytest.fixture
def model_overrides(provider):
    """The model id that replies have, by requested model. It is empty at first."""
    overrides = {}
    replies = {
        JUDGE_MODEL: json.dumps({"explanation": "Kind.", "verdict": "pass"}),
        USER_MODEL: "More.",
    }
    provider.reply_handler = lambda body: MockReply(
        replies[body["model"]], model=overrides.get(body["model"])
    )
    return overrides


@pytest.fixture
def suite(model_overrides):
    user = ek.Prompt(USER_MODEL, "Ask about {{ input }}.")
    task = ek.Conversation(lambda messages: "Hello.", user=user, max_turns=2)
    judge = ek.judge("It is kind.", model=JUDGE_MODEL, name="tone")
    suite = ek.Suite(CASES, task, judge, gate={"ratchet": False, "max_cost_increase": None})
    suite.accept()
    return suite


@pytest.mark.parametrize(
    ("requested_model", "new_model", "role"),
    [
        (JUDGE_MODEL, f"{JUDGE_MODEL}-20270101", "scorer tone"),
        (JUDGE_MODEL, USER_MODEL, "scorer tone"),
        (USER_MODEL, f"{USER_MODEL}-20270101", "the simulated user"),
    ],
)
def test_new_model_id_is_in_the_headline_until_it_is_accepted(
    suite, model_overrides, requested_model, new_model, role
):
    assert suite.check().headline == "Passed"
    model_overrides[requested_model] = new_model
    assert suite.check().headline == f"Passed, but the model of {role} changed"
    suite.accept(all=True)
    assert suite.check().headline == "Passed"


def test_partial_accept_keeps_the_earlier_model_ids(suite, model_overrides):
    model_overrides[JUDGE_MODEL] = f"{JUDGE_MODEL}-20270101"
    suite.accept(only="c0")
    model_overrides.clear()
    assert suite.check().headline == "Passed"


def test_baseline_without_model_ids_gives_no_warning(suite, model_overrides):
    path = Path("suite.baseline.jsonl")
    lines = list(map(json.loads, path.read_text().splitlines()))
    assert lines[3].pop("judge_models") == {"simulated user": [USER_MODEL], "tone": [JUDGE_MODEL]}
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    model_overrides[JUDGE_MODEL] = f"{JUDGE_MODEL}-20270101"
    assert suite.check().headline == "Passed"
