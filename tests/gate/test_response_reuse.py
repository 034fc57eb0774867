"""`accept` executes the task and the scorers, and reuses only model responses."""

import json
import os
import random
import sqlite3
from contextlib import closing
from datetime import timedelta
from functools import cache
from itertools import count
from pathlib import Path

import anthropic
import pytest
from provider import MockReply, get_system_text, get_user_text

import evalkit as ek
from evalkit._utils.units import format_usd

MODEL = "claude-sonnet-5-6"


@pytest.fixture
def model_project(create_project, provider):
    """A project with 20 cases and a mock model that fails the inputs in its system prompt.

    The baseline's prompt lists q0, q1 and q2. The current prompt lists no input.
    """
    provider.reply_handler = lambda body: (
        "no" if get_user_text(body) in get_system_text(body).split() else "yes"
    )
    project = create_project(20, task={"model": MODEL, "system": "Fail q0 q1 q2"}).commit_baseline()
    project.suite_config["task"]["system"] = "Fail none"
    provider.requests.clear()
    return project


def test_accept_after_a_check_runs_two_more_trials_per_stable_case(model_project, provider):
    model_project.check()
    check_request_count = len(provider.requests)
    provider.requests.clear()
    stdout = model_project.accept()
    assert (
        len(provider.requests) == 17 * 2 + 3
    )  # the check ran each of the 3 fixed cases four times
    assert f"reusing {check_request_count} model responses" in stdout
    lines = map(json.loads, model_project.baseline_path.read_text().splitlines()[4:])
    assert {(line["passed"], line["trials"]) for line in lines} == {(5, 5)}


def test_reported_spend_includes_gate_retries(model_project, provider):
    for command in ("check", "accept"):
        provider.usage_records.clear()
        model_project.suite_config["task"]["system"] = f"Fail none, to {command}"
        output = model_project.run_command(command).output
        assert ek.list_runs().spent_usd.iloc[-1] == pytest.approx(provider.billed_usd)
        assert f"spent {format_usd(provider.billed_usd)}" in output


def test_accept_after_a_check_of_200_flaky_cases_sends_at_most_2_5_requests_per_case(provider):
    rngs = {f"q{index}": random.Random(index) for index in range(200)}

    def reply(body):
        question = get_user_text(body)
        is_flaky = int(question[1:]) % 10 == 0
        return "no" if is_flaky and rngs[question].random() < 0.5 else "yes"

    provider.reply_handler = reply
    cases = [{"input": question, "expected": "yes"} for question in rngs]
    ek.Suite(cases, ek.Prompt(MODEL, "Answer."), ek.exact()).accept()
    suite = ek.Suite(cases, ek.Prompt(MODEL, "Answer briefly."), ek.exact())
    assert suite.check()
    provider.requests.clear()
    assert suite.accept().measured_case_count == 200
    assert 2 * 200 <= len(provider.requests) <= 2.5 * 200


@pytest.mark.parametrize("change", ["prompt", "server", "age", "cache", "prune", "no cache"])
def test_responses_are_not_reused_after(model_project, change, provider, monkeypatch):
    model_project.check(*["--cache"] * (change == "cache"))
    if change == "prompt":
        model_project.suite_config["task"]["system"] = "Fail nothing"
    elif change == "server":
        monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url.replace("127.0.0.1", "localhost"))
    elif change == "age":
        monkeypatch.setattr("evalkit.gate.recent_responses.MAX_AGE", timedelta(0))
    elif change == "prune":
        ek.prune(0)
    flags = ["--no-cache"] * (change == "no cache")
    assert json.loads(model_project.accept("--json", *flags))["reused_responses"] == 0


def test_accept_all_sees_drift_that_followed_the_check(model_project, provider):
    model_project.check()
    provider.set_replies("no")
    assert "This is a regression" in model_project.assert_accept_rejected("--all")
    summary = json.loads(model_project.accept("--all", "--reason", "Drift.", "--json"))
    assert (summary["passed"], summary["reused_responses"]) == (0, 0)


def test_accept_reuses_all_responses_of_a_rejected_accept(model_project, provider):
    model_project.suite_config["task"]["system"] = "Fail q0 q1 q2 q3 q4"
    model_project.assert_accept_rejected()
    assert "accept with --all" in model_project.assert_accept_rejected()
    provider.requests.clear()
    summary = json.loads(model_project.accept("--reason", "Cheaper.", "--json"))
    assert (provider.requests, summary["spent_usd"], summary["passed"]) == ([], 0, 15)


def test_repeated_accept_reruns_only_the_truncated_trial(model_project, provider):
    model_project.accept()
    model_project.suite_config["task"]["system"] = "Fail nothing"
    provider.set_replies(MockReply("ye", "max_tokens"), "yes")
    assert "1 trial errored" in model_project.assert_accept_rejected("--repetitions", 5)
    provider.requests.clear()
    model_project.accept("--repetitions", 5)
    assert len(provider.requests) == 1


@cache
def get_client(base_url):
    return anthropic.Anthropic(base_url=base_url)


def ask_model(question, system="Answer."):
    messages = [{"role": "user", "content": question}]
    client = get_client(os.environ["ANTHROPIC_BASE_URL"])
    return (
        client.messages.create(model=MODEL, max_tokens=9, system=system, messages=messages)
        .content[0]
        .text
    )


@pytest.fixture
def database():
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        yield connection


def build_database_suite(database, calls_model, must_pass=False, **options):
    """Build a suite of 10 cases, which pass while the database's `user_version` is 0."""

    def answer(input):
        reply = ask_model(input) if calls_model else input
        return "wrong" if database.execute("PRAGMA user_version").fetchone()[0] else reply

    cases = [{"input": f"q{i}", "expected": f"q{i}", "must_pass": must_pass} for i in range(10)]
    return ek.Suite(cases, answer, ek.exact(), **options)


@pytest.mark.parametrize("calls_model", [False, True])
@pytest.mark.parametrize("options", [{"must_pass": True}, {"repetitions": 3}])
def test_accept_refuses_when_a_database_breaks_after_the_check(
    provider, database, calls_model, options
):
    suite = build_database_suite(database, calls_model, **options)
    suite.accept(concurrency=1)
    assert suite.check(concurrency=1)
    database.execute("PRAGMA user_version = 1")
    with pytest.raises(ek.BaselineError, match="This is a regression"):
        suite.accept(concurrency=1)


def test_accept_refuses_when_a_file_behind_a_symlink_breaks_after_the_check(
    provider, tmp_path_factory
):
    suffix_path = tmp_path_factory.mktemp("outside") / "suffix.txt"
    suffix_path.write_text("")
    Path("data").symlink_to(suffix_path.parent)
    cases = [{"input": f"q{index}", "expected": f"q{index}"} for index in range(10)]

    def answer(input):
        return ask_model(input) + Path("data/suffix.txt").read_text()

    suite = ek.Suite(cases, answer, ek.exact(), repetitions=3)
    suite.accept()
    assert suite.check()
    suffix_path.write_text("wrong")
    with pytest.raises(ek.BaselineError, match="This is a regression"):
        suite.accept()


@pytest.mark.parametrize("calls_model", [False, True])
def test_accept_with_a_reason_sees_a_database_that_was_repaired(provider, database, calls_model):
    suite = build_database_suite(database, calls_model)
    suite.accept(concurrency=1)
    database.execute("PRAGMA user_version = 1")
    with pytest.raises(ek.BaselineError):
        suite.accept(concurrency=1)
    database.execute("PRAGMA user_version = 0")
    assert suite.accept(reason="Expected.", concurrency=1).passed_count == 10
    database.execute("PRAGMA user_version = 1")
    assert suite.check(concurrency=1).verdict == "regressed"


def test_changing_only_a_scorer_sends_no_task_request(provider):
    reply_numbers = count()
    provider.reply_handler = lambda body: "yes" + "!" * (next(reply_numbers) % 3)
    cases = [{"input": f"q{index}", "expected": "yes"} for index in range(10)]
    task = ek.Prompt(MODEL, "Answer.")
    assert ek.Suite(cases, task, ek.contains("yes", name="answer")).accept().passed_count == 10
    provider.requests.clear()
    stricter_suite = ek.Suite(cases, task, ek.exact(name="answer"))
    assert stricter_suite.check().verdict == "invalid"
    result = stricter_suite.accept()
    assert result.passed_count < 10 and result.reused_response_count == 50
    assert stricter_suite.check(affected=True).affected_case_ids == []
    assert provider.requests == []


def test_accept_sends_requests_only_for_affected_and_new_cases(provider):
    def build_suite(case_count, first_system):
        cases = [{"input": f"q{index}", "expected": f"q{index}"} for index in range(case_count)]

        def answer(input):
            return ask_model(input, first_system if input == "q0" else "Answer.")

        return ek.Suite(cases, answer, ek.exact())

    build_suite(10, "Answer.").accept()
    provider.requests.clear()
    build_suite(11, "Answer briefly.").accept()
    assert sorted(map(get_user_text, provider.requests)) == ["q0"] * 3 + ["q10"] * 5
    provider.requests.clear()
    build_suite(11, "Answer briefly.").accept()  # with nothing affected, the model is measured
    assert len(provider.requests) == 3 * 11


def test_resumed_accept_records_every_case(provider):
    cases = [{"input": f"q{index}", "expected": f"q{index}"} for index in range(10)]
    suite = ek.Suite(cases, ek.Prompt(MODEL, "Answer."), ek.exact())

    def interrupt(trial):
        if trial.input == "q5":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        suite.accept(id="first", all=True, concurrency=1, on_trial=interrupt)
    suite.accept(resume="first", all=True)
    assert len(provider.requests) == 50
    assert suite.check(affected=True).affected_case_ids == []
