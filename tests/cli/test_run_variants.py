"""Tests for `evalkit run` with several models or prompts."""

import json
from pathlib import Path

import pytest
from provider import MockError, get_system_text

import evalkit as ek

HAIKU, SONNET = "claude-haiku-5-5", "claude-sonnet-5-6"
BOTH_MODEL_FLAGS = ["--model", HAIKU, "--model", SONNET]


@pytest.fixture(autouse=True)
def suite_file(provider):
    cases = [{"input": f"q{n}", "expected": "yes"} for n in range(4)]
    task = {"model": HAIKU, "system": "no", "max_tokens": 20}
    Path("suite.yaml").write_text(json.dumps({"cases": cases, "task": task, "scorers": ["exact"]}))
    provider.reply_handler = lambda body: (
        "yes" if body["model"] == SONNET else get_system_text(body)
    )


def test_models_are_compared_on_quality_cost_and_latency(evalkit):
    lines = evalkit("run", ".", *BOTH_MODEL_FLAGS).stdout.splitlines()
    [header_index] = [n for n, line in enumerate(lines) if line.startswith("variant")]
    assert all(word in lines[header_index] for word in ("pass rate", "cost", "latency"))
    assert [line.split()[0] for line in lines[header_index + 2 : header_index + 4]] == [
        HAIKU,
        SONNET,
    ]


def test_every_prompt_and_model_combination_is_run(evalkit):
    for word in ("no", "yes"):
        Path(f"{word}.md").write_text(word)
    stdout = evalkit(
        "run", ".", *BOTH_MODEL_FLAGS, "--prompt", "no.md", "--prompt", "yes.md", "--json"
    ).stdout
    variants = [
        json.loads(stdout)["before"],
        *(diff["variant"] for diff in json.loads(stdout)["after"]),
    ]
    assert {variant["variant"]: variant["pass_rate"] for variant in variants} == {
        f"no on {HAIKU}": 0,
        f"no on {SONNET}": 1,
        f"yes on {HAIKU}": 1,
        f"yes on {SONNET}": 1,
    }


@pytest.mark.parametrize("flags", [["--model", "gemini:pro"], ["--id", "mine"], ["--dry-run"]])
def test_invalid_options_and_dry_run_make_no_model_calls(evalkit, provider, flags):
    result = evalkit("run", ".", *BOTH_MODEL_FLAGS, *flags)
    assert (provider.requests, result.exit_code) == ([], 0 if "--dry-run" in flags else 2)
    assert result.stdout.count("Likely cost") == (2 if "--dry-run" in flags else 0)


def test_budget_is_shared_by_all_variants(evalkit):
    flags = ["--no-cache", "--concurrency", 1, "--json"]
    single_run_usd = json.loads(evalkit("run", ".", *flags).stdout)["spent_usd"]
    budget = next(
        usd
        for usd in (single_run_usd * 1.3**step for step in range(30))
        if evalkit("run", ".", *flags, "--budget-usd", usd).exit_code == 0
    )
    model_flags = ["--model", HAIKU] * (2 + int(budget / single_run_usd))
    assert "budget" in evalkit("run", ".", *flags, "--budget-usd", budget, *model_flags).stderr


def test_possibly_billed_cost_is_deducted_from_the_next_variants_budget(
    evalkit, provider, monkeypatch
):
    budgets = []
    original_run = ek.Suite.run
    connection_errors = [MockError(0)]

    def record_budget_and_run(suite, **options):
        budgets.append(options["budget_usd"])
        return original_run(suite, **options)

    monkeypatch.setattr(ek.Suite, "run", record_budget_and_run)
    provider.reply_handler = lambda body: connection_errors.pop() if connection_errors else "yes"
    first_run = json.loads(
        evalkit("run", ".", *BOTH_MODEL_FLAGS, "--budget-usd", 1, "--json").stdout
    )["runs"][0]
    assert first_run["maybe_billed_usd"] > 0
    assert budgets == [1, pytest.approx(1 - first_run["spent_usd"] - first_run["maybe_billed_usd"])]


def test_finished_variants_are_reported_when_another_aborts(evalkit, provider):
    provider.reply_handler = lambda body: (
        MockError(404) if body["model"] == "claude-typo" else "yes"
    )
    result = evalkit("run", ".", *BOTH_MODEL_FLAGS, "--model", "claude-typo")
    assert result.exit_code == 2 and f"{SONNET} against {HAIKU}" in result.stdout


@pytest.mark.parametrize("status", [404, 401, 400])
@pytest.mark.parametrize("index", [0, 1, 2])
def test_failed_model_is_reported_and_the_others_are_compared(evalkit, provider, status, index):
    provider.reply_handler = lambda body: (
        MockError(status, "not this model") if body["model"] == "claude-typo" else "yes"
    )
    flags = list(BOTH_MODEL_FLAGS)
    flags[2 * index : 2 * index] = ["--model", "claude-typo"]
    result = evalkit("run", ".", *flags)
    assert result.exit_code == 2 and f"{SONNET} against {HAIKU}" in result.stdout
    assert "FAILED: claude-typo" in result.stdout and "not this model" in result.stdout

    result = evalkit("run", ".", *flags, "--json")
    data = json.loads(result.stdout)
    [failure] = data["failed"]
    assert (result.exit_code, failure["variant"]) == (2, "claude-typo")
    assert "not this model" in failure["error"]
    assert [run["variant"] for run in data["runs"]] == [HAIKU, SONNET]
    assert data["before"]["variant"] == HAIKU


def test_every_cause_is_reported_when_all_models_fail(evalkit, provider):
    provider.reply_handler = lambda body: MockError(404, f"no {body['model']}")
    result = evalkit("run", ".", *BOTH_MODEL_FLAGS)
    assert result.exit_code == 2
    assert f"no {HAIKU}" in result.stderr and f"no {SONNET}" in result.stderr


def test_exhausted_budget_stops_the_remaining_variants(evalkit):
    result = evalkit("run", ".", *BOTH_MODEL_FLAGS, "--budget-usd", 0)
    assert (result.exit_code, "budget" in result.stderr) == (2, True)
    assert "FAILED" not in result.stdout
    assert ek.list_runs().variant.tolist() == [HAIKU]


def test_interrupt_stops_the_remaining_variants(evalkit, provider):
    Path("app.py").write_text("def interrupt(input, model):\n    raise KeyboardInterrupt\n")
    suite = json.loads(Path("suite.yaml").read_text()) | {"task": {"function": "app:interrupt"}}
    suite["task"]["model"] = HAIKU
    Path("suite.yaml").write_text(json.dumps(suite))
    assert evalkit("run", ".", *BOTH_MODEL_FLAGS).exit_code == 130
    assert ek.list_runs().variant.tolist() == [HAIKU]


def test_suggested_resume_flags_work_with_the_same_models(evalkit, provider):
    provider.reply_handler = lambda body: MockError(401) if body["model"] == SONNET else "yes"
    resume_flags = evalkit("run", ".", *BOTH_MODEL_FLAGS).stderr.split()[-2:]
    provider.reply_handler = lambda body: "yes"
    provider.requests = []
    runs = json.loads(evalkit("run", ".", *BOTH_MODEL_FLAGS, *resume_flags, "--json").stdout)[
        "runs"
    ]
    assert ["--resume", runs[1]["run_id"]] == resume_flags
    assert [body["model"] for body in provider.requests] == [SONNET] * 4
    assert (
        "none of" in evalkit("run", ".", "--model", HAIKU, "--model", "other", *resume_flags).stderr
    )


def test_a_budget_needs_every_price_before_any_call(evalkit, provider):
    result = evalkit("run", ".", *BOTH_MODEL_FLAGS, "--model", "openai:unknown", "--budget-usd", 1)
    assert (result.exit_code, provider.requests) == (2, [])


def test_prompts_with_the_same_filename_are_named_by_path(evalkit):
    for directory in map(Path, "ab"):
        directory.mkdir()
        (directory / "p.md").write_text("yes")
    result = evalkit("run", ".", "--prompt", "a/p.md", "--prompt", "b/p.md")
    assert "b/p.md against a/p.md" in result.stdout
