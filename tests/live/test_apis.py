"""Behaviour that can only be verified against the real provider APIs.

Every run has a budget, which is reserved before each request. For each of the two APIs:
8 runs at $0.005 plus the streamed run at $0.02 total $0.06. The maximum for both is $0.12.
"""

import json
import uuid
from pathlib import Path

import pydantic
import pytest

import evalkit as ek
from evalkit.providers import registry

BUDGET_USD = 0.005
STREAMED_BUDGET_USD = 0.02  # max_tokens=22,000 at $0.50 per million can cost $0.011
FRANCE_CASE = {"input": "What is the capital of France?", "expected_contains": "Paris"}


def run_passing_trials(task, scorer, cases=(FRANCE_CASE,), budget_usd=BUDGET_USD):
    run = ek.Suite(list(cases), task, [scorer]).run(budget_usd=budget_usd)
    assert [(trial.error, trial.output) for trial in run if trial.status != "pass"] == []
    return list(run)


def test_prompt_reports_stop_reason_and_model(api):
    [trial] = run_passing_trials(ek.Prompt(api.model, "Answer in one word."), ek.contains())
    assert trial.stop_reason == "end_turn"
    assert trial.model.startswith(api.model.removeprefix("openai:"))


class City(pydantic.BaseModel):
    name: str = pydantic.Field(pattern="^[A-Z][a-z]+$")
    population: int = pydantic.Field(ge=0)
    nickname: str | None = None


def test_structured_output(api):
    [trial] = run_passing_trials(ek.Prompt(api.model, schema=City), ek.valid_json(City))
    assert json.loads(trial.output)["name"] == "Paris"


def find_courier(order: int) -> str:
    """Find the courier that has an order."""
    return "Zorblax"


def test_tool_loop_records_call_arguments(api):
    case = {"input": "Which courier has order 7? Look it up.", "expected_contains": "Zorblax"}
    [trial] = run_passing_trials(ek.Prompt(api.model, tools=[find_courier]), ek.contains(), [case])
    assert {"order": 7} in [step.get("arguments") for step in trial.transcript]


def test_streamed_reply_reports_token_usage(api, monkeypatch):
    provider, _ = registry.parse_label(api.model)
    original_decode_stream = type(provider).decode_stream
    decode_stream_calls = []

    def record_decode_stream(*arguments):
        decode_stream_calls.append(arguments)
        return original_decode_stream(*arguments)

    monkeypatch.setattr(type(provider), "decode_stream", record_decode_stream)
    task = ek.Prompt(api.model, max_tokens=22_000)
    [trial] = run_passing_trials(task, ek.contains(), budget_usd=STREAMED_BUDGET_USD)
    assert decode_stream_calls
    assert min(trial.input_tokens, trial.output_tokens) > 0


def test_prompt_caching(api):
    rules = "".join(f"Rule {n}: answer briefly, and in plain English.\n" for n in range(220))
    task = ek.Prompt(api.model, f"Edition {uuid.uuid4()}\n{rules}", max_tokens=2000)
    cases = [FRANCE_CASE | {"input": f"{n}. {FRANCE_CASE['input']}"} for n in range(4)]
    first_trial, *later_trials = run_passing_trials(task, ek.contains(), cases)
    assert first_trial.cache_read_tokens == 0
    assert max(trial.cache_read_tokens for trial in later_trials) > 1000
    assert sum(trial.saved_usd for trial in later_trials) > 0


def test_rejudge_with_reworded_rubric_agrees_with_labels(api):
    def build_judged_suite(rubric):
        cases = [
            {"id": output, "input": FRANCE_CASE["input"], "output": f"It is {output}."}
            for output in ("Paris", "Lisbon")
        ]
        return ek.Suite(cases, ek.Recorded(), [ek.judge(rubric, model=api.model)])

    run = build_judged_suite("The answer is correct.").run(budget_usd=BUDGET_USD)
    assert run.trials.status.tolist() == ["pass", "fail"]
    Path("sheet.csv").write_text("case_id,passed\nParis,pass\nLisbon,fail\n")
    run.import_labels("sheet.csv", labeller="model-labelled")
    reworded_suite = build_judged_suite("It names the right city.")
    reworded_suite.rejudge(budget_usd=BUDGET_USD)
    agreement = reworded_suite.run(budget_usd=BUDGET_USD).agreement()
    assert (agreement.n, agreement.agreement, agreement.stale) == (2, 1, False)


def test_invalid_api_key_stops_run(api, monkeypatch):
    """A rejected request is not billed, so the module's cost total excludes this run."""
    monkeypatch.setenv(api.key_variable, "not-a-real-key-0000")
    with pytest.raises(ek.RunStopped, match=f"401.*Check {api.key_variable}"):
        run_passing_trials(ek.Prompt(api.model), ek.contains())


def test_reported_cost_equals_token_usage_times_price(api):
    [trial] = run_passing_trials(ek.Prompt(api.model), ek.contains())
    tokens = {token_type: getattr(trial, f"{token_type}_tokens") for token_type in api.price}
    assert min(tokens["input"], tokens["output"]) > 0
    expected = sum(tokens[token_type] * api.price[token_type] for token_type in tokens) / 1e6
    assert trial.cost_usd == trial.spent_usd == pytest.approx(expected)
