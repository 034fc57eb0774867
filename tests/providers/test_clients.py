"""SDK request options, and Claude on Bedrock, Vertex and Foundry with explicit keys and URLs."""

import subprocess
import sys
from pathlib import Path

import anthropic
import pytest
from provider import FAKE_API_KEY, MockError

import evalkit as ek

CLAUDE = "claude-sonnet-5-6"


def build_suite(task, case_count=1):
    return ek.Suite([{"input": f"q{n}"} for n in range(case_count)], task, [ek.regex(".")])


@pytest.mark.parametrize("model", [CLAUDE, "openai:local"])
def test_sdk_request_options_are_not_sent_in_body(provider, model):
    params = {
        "extra_headers": {"X-Team": "evals"},
        "extra_query": {"trace": "1"},
        "extra_body": {"metadata": {"user_id": "u"}},
        "timeout": 30,
    }
    assert build_suite(ek.Prompt(model, params=params)).run().pass_rate == 1
    assert provider.requests[0]["metadata"] == {"user_id": "u"}
    assert (provider.request_headers[0]["x-team"], provider.request_paths[0][-8:]) == (
        "evals",
        "?trace=1",
    )
    build_suite(ek.Prompt(model, params=params | {"extra_headers": {"X-Team": "other"}})).run()
    assert len(provider.requests) == 2


def test_betas_are_sent_as_the_sdk_sends_them(provider):
    messages = [{"role": "user", "content": "a"}]
    betas = ["one-2026", "two-2026"]
    anthropic.Anthropic().beta.messages.create(
        model=CLAUDE, max_tokens=9, messages=messages, betas=betas
    )
    assert build_suite(ek.Prompt(CLAUDE, params={"betas": betas}), 2).run(batch=True).pass_rate == 1
    sdk_header, *evalkit_headers = (
        headers["anthropic-beta"] for headers in provider.request_headers + provider.batch_headers
    )
    assert (evalkit_headers, provider.request_paths[1]) == (
        [sdk_header] * 2,
        provider.request_paths[0],
    )


def test_credential_in_extra_headers_is_redacted_from_errors(provider):
    provider.set_replies(MockError(400, "bad token gate-way-1234"))
    task = ek.Prompt(CLAUDE, params={"extra_headers": {"Gateway-Auth": "Bearer gate-way-1234"}})
    assert build_suite(task).run().trials.error.item().endswith("bad token [redacted]")


@pytest.fixture
def cloud_options(provider, monkeypatch):
    for name in ("AWS_REGION", "CLOUD_ML_REGION", "ANTHROPIC_VERTEX_PROJECT_ID"):
        monkeypatch.setenv(name, "here")
    monkeypatch.setenv("CLOUD_TOKEN", FAKE_API_KEY)
    return {"base_url": provider.url, "api_key_env": "CLOUD_TOKEN"}


VERTEX_MODEL_PATH = "/projects/here/locations/here/publishers/anthropic/models/claude-sonnet-4-6"


@pytest.mark.parametrize(
    ("model", "max_tokens", "expected_path"),
    [
        (
            "bedrock:us.anthropic.claude-sonnet-4-6",
            99,
            "/model/us.anthropic.claude-sonnet-4-6/invoke",
        ),
        ("bedrock:us.anthropic.claude-sonnet-4-6", 64_000, "/invoke-with-response-stream"),
        ("vertex:claude-sonnet-4-6", 99, f"{VERTEX_MODEL_PATH}:rawPredict"),
        ("vertex:claude-sonnet-4-6", 64_000, f"{VERTEX_MODEL_PATH}:streamRawPredict"),
        ("foundry:claude-sonnet-4-6", 99, "/v1/messages"),
    ],
)
def test_suite_file_accepts_cloud_provider_model(
    provider, cloud_options, model, max_tokens, expected_path
):
    task = {"model": model, "max_tokens": max_tokens, "params": {"betas": ["one"]}, **cloud_options}
    Path("suite.yaml").write_text(
        f"cases: [{{input: a, expected: a}}]\ntask: {task}\nscorers: [exact]"
    )
    suite = ek.Suite.load(".")
    [trial] = suite.run()
    assert (trial.status, trial.cost_usd > 0) == ("pass", True)
    assert provider.request_paths[0].endswith(expected_path)
    with pytest.raises(ek.ConfigError, match="Batches need"):
        suite.run(batch=True)


@pytest.mark.parametrize("missing_variable", ["CLOUD_ML_REGION", "ANTHROPIC_VERTEX_PROJECT_ID"])
def test_missing_cloud_environment_variable_stops_run(cloud_options, monkeypatch, missing_variable):
    monkeypatch.delenv(missing_variable)
    with pytest.raises(ek.RunStopped, match=missing_variable):
        build_suite(ek.Prompt("vertex:claude-sonnet-4-6", **cloud_options), 3).run()


@pytest.mark.parametrize(
    ("model", "prefix"),
    [(CLAUDE, "ANTHROPIC"), ("openai:local", "OPENAI"), ("openai-responses:local", "OPENAI")],
)
def test_request_without_the_sdk_equals_the_sdks_request(provider, monkeypatch, model, prefix):
    monkeypatch.setenv("OPENAI_API_KEY", FAKE_API_KEY)
    suite = ek.Suite([{"input": "é1", "expected": "é1"}], ek.Prompt(model), [ek.exact()])
    assert suite.run(cache=False).pass_rate == 1
    monkeypatch.setenv(f"{prefix}_CUSTOM_HEADERS", "X-Team: search")  # only the SDK reads this
    assert suite.run(cache=False).pass_rate == 1
    assert provider.requests[0] == provider.requests[1]
    assert provider.request_paths[0] == provider.request_paths[1]
    incidental_headers = ("x-stainless", "x-evalkit", "accept", "user-agent", "content-length")
    direct_headers, sdk_headers = (
        {
            name.lower(): value
            for name, value in headers.items()
            if not name.lower().startswith((*incidental_headers, "connection"))
        }
        for headers in provider.request_headers
    )
    assert sdk_headers == direct_headers | {"x-team": "search"}


def test_a_plain_api_key_needs_no_sdk_import(provider):
    script = f"""
import sys, evalkit as ek
suite = ek.Suite([{{"input": "a", "expected": "a"}}], ek.Prompt("{CLAUDE}"), [ek.exact()])
print(suite.run().pass_rate, "anthropic" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1.0 False\n"


@pytest.mark.parametrize("failure", [MockError(429), MockError(529), MockError(0)])
def test_failures_are_retried_through_the_sdk_too(provider, failure):
    provider.set_replies(failure, "a", MockError(400, "too long"))
    run = build_suite(ek.Prompt(CLAUDE, params={"timeout": 30}), 2).run(concurrency=1)
    assert (run.trials.status.tolist(), run.totals["retries"]) == (["pass", "error"], 1)
    assert run.trials.error[1] == f"{CLAUDE} answered 400: too long"
