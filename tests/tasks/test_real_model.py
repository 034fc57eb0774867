"""Integration tests against a llama.cpp server. They do not check the quality of the answers."""

import json
import os

import openai
import pytest

import evalkit as ek

SERVER_URL = os.environ.get("EVALKIT_REAL_MODEL_URL")
pytestmark = [
    pytest.mark.real_model,
    pytest.mark.skipif(not SERVER_URL, reason="EVALKIT_REAL_MODEL_URL names no llama.cpp server"),
]
CASES = [{"input": "Say hello."}]


def test_prompt_runs_through_the_messages_api(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "local")
    task = ek.Prompt("smollm2", base_url=SERVER_URL, params={"stop_sequences": [".", "!"]})
    [trial] = ek.Suite(CASES, task, [ek.regex(r"\w")]).run()
    assert trial.status != "error", trial.error
    assert trial.output_tokens > 0
    assert trial.cost_usd is None


def test_claude_example_suite_runs_with_a_local_model(examples, evalkit, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{SERVER_URL}/v1")
    suite = examples / "support-triage" / "claude.yaml"
    result = evalkit("run", suite, "--model", "openai:smollm2", "--only", "t001", "--json")
    [trial] = ek.load_run(json.loads(result.stdout)["run_id"])
    assert trial.status != "error", trial.error
    assert json.loads(trial.output).keys() == {"category"}


def test_judge_returns_a_binary_verdict():
    options = {"base_url": f"{SERVER_URL}/v1", "params": {"temperature": 0, "repeat_penalty": 1.5}}
    judge = ek.judge("It greets the user.", model="openai:smollm2", max_tokens=400, **options)
    [trial] = ek.Suite(CASES, lambda: "Hello!", [judge]).run()
    assert trial.status != "error", trial.error
    assert trial.scores[0].value in (0, 1)


def test_a_judge_whose_server_ignores_the_schema_never_passes(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "local")
    judge = ek.judge("It greets the user.", model="smollm2", base_url=SERVER_URL, max_tokens=20)
    assert ek.Suite(CASES, lambda: "Hello!", [judge]).run().trials.status.item() == "error"


@pytest.mark.parametrize(
    ("model", "api_path"),
    [("smollm2", ""), ("openai:smollm2", "/v1"), ("openai-responses:smollm2", "/v1")],
)
def test_streamed_reply_equals_the_unstreamed_reply(monkeypatch, model, api_path):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "local")
    greedy_params = {"extra_body": {"temperature": 0, "cache_prompt": False}}
    tasks = [
        ek.Prompt(
            model,
            base_url=SERVER_URL + api_path,
            max_tokens=200,
            params=greedy_params | {"stream": stream},
        )
        for stream in (False, True)
    ]
    [unstreamed], [streamed] = (ek.Suite(CASES, task, [ek.regex(r"\w")]).run() for task in tasks)
    assert (unstreamed.status, streamed.status) == ("pass", "pass"), (
        unstreamed.error,
        streamed.error,
    )
    assert (streamed.output, streamed.output_tokens) == (
        unstreamed.output,
        unstreamed.output_tokens,
    )


def test_schema_with_a_non_object_root_is_enforced():
    task = ek.Prompt(
        "openai:smollm2", base_url=f"{SERVER_URL}/v1", schema={"enum": ["hello", "bye"]}
    )
    assert ek.Suite(CASES, task, [ek.regex(".")]).run().trials.output.item() in ("hello", "bye")


def test_an_apps_own_openai_client_is_costed_and_transcribed():
    client = openai.OpenAI(base_url=f"{SERVER_URL}/v1", api_key="local")
    token_counts = []

    def call_model_twice(input):
        request = {"model": "smollm2", "messages": [{"role": "user", "content": input}]}
        request |= {"max_tokens": 12, "temperature": 0, "extra_body": {"cache_prompt": False}}
        completion = client.chat.completions.create(**request)
        token_counts.append(completion.usage.total_tokens)
        stream = client.chat.completions.create(**request, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in stream)

    task = ek.Function(call_model_twice, price={"input": 1e6, "output": 1e6})  # $1 per token
    suite = ek.Suite(CASES, task, [ek.regex(r"\w")])
    [trial] = suite.run()
    [cached_trial] = suite.run()
    assert trial.status == "pass", trial.error
    assert trial.cost_usd == cached_trial.cost_usd == 2 * token_counts[0]
    assert (
        trial.transcript == cached_trial.transcript == [{"type": "text", "text": trial.output}] * 2
    )
    assert (cached_trial.cached, cached_trial.output) == (True, trial.output)


@pytest.mark.parametrize(("model", "api_path"), [("smollm2", ""), ("openai:smollm2", "/v1")])
def test_scripted_conversation_records_every_turn(monkeypatch, model, api_path):
    def track(order: int) -> str:
        """Where an order is."""
        return "In Leeds."

    monkeypatch.setenv("ANTHROPIC_API_KEY", "local")
    params = {"extra_body": {"temperature": 0, "repeat_penalty": 1.3}}
    agent = ek.Prompt(
        model, base_url=SERVER_URL + api_path, max_tokens=400, params=params, tools=[track]
    )
    turns = ["Say hello.", "Where is order 7?", "Say goodbye."]
    [trial] = ek.Suite([{"turns": turns}], ek.Conversation(agent), ek.regex(r"\w")).run()
    assert trial.status != "error", trial.error
    assert [entry["text"] for entry in trial.transcript if entry["type"] == "user"] == turns
    assert trial.transcript[-1] == {"type": "assistant", "text": trial.output}
