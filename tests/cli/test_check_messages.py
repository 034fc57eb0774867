"""Tests of what `check` and `accept` print: the verdict, the cause and the next action."""

import json
import re
import shlex
from collections import Counter
from pathlib import Path

import pytest
from gate.git_project import GitProject
from provider import get_system_text, get_user_text

MODEL = "claude-sonnet-5-6"
ACCEPT_WITH_REASON = '`evalkit accept evals --reason "why"`'


@pytest.fixture
def project(evalkit, provider):
    """A suite of 20 cases in 4 categories, in which the prompt "Refuse." breaks category k0."""

    def build_reply(body):
        is_in_k0 = int(get_user_text(body)[1:]) % 4 == 0
        return "no" if is_in_k0 and "Refuse." in get_system_text(body) else "yes"

    provider.reply_handler = build_reply
    return GitProject(evalkit, 20, 4, task={"model": MODEL, "system": "Answer."})


def install_flaky_model(provider, flaky_count, period):
    """Make each of the first `flaky_count` cases fail once in every `period` requests."""
    call_counts = Counter()

    def build_reply(body):
        index = int(get_user_text(body)[1:])
        call_counts[index] += 1
        return "no" if index < flaky_count and (call_counts[index] + index) % period == 0 else "yes"

    provider.reply_handler = build_reply


@pytest.mark.parametrize(
    ("flags", "system", "expected_texts"),
    [
        ([], "Answer.", []),
        (["--affected"], "Answer.", ["Ran live: 0 cases (40 replayed)"]),
        (
            ["--affected"],
            "Reply.",
            [
                "Ran live: 40 cases (0 replayed)",
                "First difference: the system prompt",
                "`evalkit accept evals` would make later checks free.",
            ],
        ),
    ],
)
def test_plain_pass_prints_under_50_words(evalkit, provider, flags, system, expected_texts):
    install_flaky_model(provider, flaky_count=6, period=3)
    project = GitProject(evalkit, 40, 4, task={"model": MODEL, "system": "Answer."})
    project.accept()
    project.suite_config["task"]["system"] = system
    result = project.run_command("check", *flags)
    assert result.exit_code == 0 and result.stdout.startswith("PASS: evals\n")
    assert len((result.stdout + result.stderr).split()) < 50
    assert "k0" not in result.stdout and "Next:" not in result.stdout
    assert re.search(r"Detectable drop: \d+\.\d points\.", result.stdout)
    for text in expected_texts:
        assert text in result.stdout


def test_only_changed_categories_are_printed_without_verbose(project):
    project.accept()
    project.suite_config["task"]["system"] = "Answer. Refuse."
    row_pattern = re.compile(r"^(k\d) ", re.MULTILINE)
    assert row_pattern.findall(project.run_command("check").stdout) == ["k0"]
    verbose_output = project.run_command("check", "--verbose").stdout
    assert row_pattern.findall(verbose_output) == ["k0", "k1", "k2", "k3"]
    assert verbose_output.startswith("REGRESSED: evals\n") and "Median latency" in verbose_output


def edit_prompt(project, provider, monkeypatch):
    project.suite_config["task"]["system"] = "Answer. Refuse."


def edit_case(project, provider, monkeypatch):
    project.update_cases([0], expected="no")


def delete_baseline(project, provider, monkeypatch):
    project.baseline_path.unlink()


def raise_errors(project, provider, monkeypatch):
    project.suite_config["task"] = {"function": "app:answer"}
    project.set_answer("error", range(5))


def limit_budget(project, provider, monkeypatch):
    return ["--budget-usd", "0.002", "--concurrency", "1"]


def fix_failing_cases(project, provider, monkeypatch):
    edit_prompt(project, provider, monkeypatch)
    project.accept("--reason", "Known.")
    project.suite_config["task"]["system"] = "Answer."


def break_must_pass_case(project, provider, monkeypatch):
    project.update_cases([0], must_pass=True)
    project.suite_config["gate"] = {"max_drop": 0.5, "max_category_drop": None}
    project.accept()
    edit_prompt(project, provider, monkeypatch)


def increase_cost(project, provider, monkeypatch):
    project.suite_config["task"]["system"] = "Answer. " + "Think first. " * 300


def remove_api_key(project, provider, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")


def add_noise_beyond_max_trials(project, provider, monkeypatch):
    install_flaky_model(provider, flaky_count=20, period=2)
    project.suite_config["gate"] = {"max_trials": 30}
    project.accept("--all", "--reason", "Noisy.")


def add_failing_case(project, provider, monkeypatch):
    project.cases.append(project.build_case(21) | {"expected": "no"})


def raise_minimum(project, provider, monkeypatch):
    edit_prompt(project, provider, monkeypatch)
    return ["--no-baseline", "--min-pass-rate", "0.9"]


def change_model_replies(project, provider, monkeypatch):
    provider.reply_handler = lambda body: "no"


@pytest.mark.parametrize(
    ("arrange", "verdict", "expected_texts"),
    [
        (edit_prompt, "REGRESSED", ["k0", "`evalkit blame evals`", ACCEPT_WITH_REASON]),
        (edit_case, "INVALID", ["stale", "`evalkit accept evals`"]),
        (delete_baseline, "INVALID", ["no baseline", "`evalkit accept evals`"]),
        (raise_errors, "INVALID", ["ValueError: down", "Fix the errors", "`--resume "]),
        (limit_budget, "INVALID", ["budget of $0.002", "Raise `--budget-usd`", "`--resume "]),
        (fix_failing_cases, "OUTDATED", ["Better", "Run `evalkit accept evals`"]),
        (break_must_pass_case, "REGRESSED", ["kept failing: c0", "Fix the must_pass cases"]),
        (increase_cost, "REGRESSED", ["max_cost_increase", ACCEPT_WITH_REASON]),
        (remove_api_key, "INVALID", ["ANTHROPIC_API_KEY", "check again"]),
        (add_noise_beyond_max_trials, "PASS", ["not excluded", "max_trials", "check again"]),
        (add_failing_case, "REGRESSED", ["c21", "known failures", "`evalkit accept evals`"]),
        (raise_minimum, "REGRESSED", ["75.0%", "change min_pass_rate"]),
        (change_model_replies, "REGRESSED", ['`evalkit accept evals --all --reason "why"`']),
    ],
)
def test_outcome_leads_with_verdict_cause_and_next_action(
    project, provider, monkeypatch, arrange, verdict, expected_texts
):
    project.accept()
    flags = arrange(project, provider, monkeypatch) or []
    output = project.run_command("check", "--markdown", "comment.md", *flags).stdout
    first_paragraph = output.partition("\n\n")[0]
    assert first_paragraph.startswith(f"{verdict}: evals\n")
    assert re.search(".*".join(map(re.escape, expected_texts)), first_paragraph, re.DOTALL)
    assert expected_texts[-1] in Path("comment.md").read_text("utf-8").partition("\n| ")[0]


@pytest.mark.parametrize(
    "arrange", [edit_prompt, increase_cost, add_failing_case, change_model_replies]
)
def test_recommended_accept_command_resolves_the_regression(
    project, evalkit, provider, monkeypatch, arrange
):
    project.accept()
    arrange(project, provider, monkeypatch)
    command = re.search("`evalkit (accept .*)`", project.check()["next_steps"][-1])[1]
    assert evalkit(*shlex.split(command)).exit_code == 0
    check = project.check()
    assert (check["headline"], check["next_steps"]) == ("Passed", [])


def test_accept_prints_one_total(evalkit):
    project = GitProject(evalkit, 25)
    project.set_answer(["no"] * 3 + ["yes"] * 30, range(8))
    output = project.accept()
    assert json.loads(evalkit("runs", "--json").stdout)["passed"] == 17
    assert re.findall(r"\d+ of 25", output) == ["25 of 25"]
