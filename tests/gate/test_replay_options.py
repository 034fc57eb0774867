"""`check --affected` together with the other options of `check`, and with the gate's rules."""

import itertools
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest
from gate.replay_project import (
    JUDGE,
    MODEL,
    ReplayProject,
    assert_blocked,
    assert_replayed,
    generate_reply,
)
from provider import MockError, get_user_text

import evalkit as ek


@pytest.fixture
def create_project(evalkit, provider):
    return partial(ReplayProject, evalkit, provider)


def script_answers(provider, answers_by_input):
    """Make the model cycle through the given answers for some inputs."""
    cycles = {text: itertools.cycle(answers) for text, answers in answers_by_input.items()}

    def build_reply(body):
        answers = cycles.get(str(get_user_text(body)))
        return next(answers) if answers else generate_reply(body)

    provider.reply_handler = build_reply


@pytest.mark.parametrize(
    "create_executor",
    [
        partial(ThreadPoolExecutor, 2),
        partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn")),
    ],
    ids=["threads", "processes"],
)
def test_executor_records_and_replays(create_project, provider, monkeypatch, create_executor):
    project = create_project(case_count=6)
    project.write_files()
    monkeypatch.syspath_prepend(project.suite_directory.resolve())
    suite = ek.Suite.load("evals")
    with create_executor() as executor:
        suite.accept(executor=executor)
        provider.requests.clear()
        check = suite.check(affected=True, executor=executor)
        assert (check.verdict, check.affected_case_ids, provider.requests) == ("pass", [], [])
        project.break_route(0)
        check = suite.check(affected=True, executor=executor)
    assert (check.verdict, check.affected_case_ids) == ("regressed", project.list_route_ids(0))
    assert project.list_live_ids() == project.list_route_ids(0)
    assert "the system prompt" in " ".join(check.notes)


def test_only_limits_the_cases_and_warns_of_the_rest(create_project):
    project = create_project().commit_baseline()
    project.break_route(0)
    assert_blocked(project.check_affected("--only", "category=k0"), project.list_route_ids(0))
    check = project.check_affected("--only", "category=k1")
    assert (check["affected_case_ids"], check["request_count"]) == ([], 0)
    assert "it skipped 4 of 8 cases" in check["headline"]


def test_accepting_some_cases_does_not_hide_a_change_to_the_rest(create_project):
    project = create_project().commit_baseline()
    project.break_route(0)
    project.accept("--only", "category=k1")
    assert_blocked(project.check_affected(), project.list_route_ids(0))


@pytest.mark.parametrize("flags", [["--no-judges"], ["--scorers", "exact"], ["--scorers", "judge"]])
def test_skipped_scorer_affects_no_case(create_project, flags):
    project = create_project(scorers=["exact", JUDGE])
    project.update_cases([1], must_pass=True)
    check = project.commit_baseline().check_affected(*flags)
    assert (check["exit"], check["affected_case_ids"], check["request_count"]) == (0, [], 0)
    project.break_route(0)
    assert_blocked(project.check_affected(*flags), project.list_route_ids(0))


def test_failures_of_a_skipped_judge_do_not_hide_broken_cases(create_project, provider):
    project = create_project(scorers=["exact", JUDGE], gate={"min_pass_rate": 0.9})
    failed_verdict = {"explanation": "So.", "verdict": "fail"}
    provider.reply_handler = lambda body: (
        failed_verdict if "output_config" in body else generate_reply(body)
    )
    project.commit_baseline()
    assert project.check_affected()["exit"] == 1
    assert project.check_affected("--no-judges")["exit"] == 0
    project.break_route(0)
    assert_blocked(project.check_affected("--no-judges"), project.list_route_ids(0))


def test_sample_is_drawn_from_the_affected_cases(create_project):
    project = create_project(case_count=40).commit_baseline()
    assert_replayed(project.check_affected("--sample", 4))
    project.edit_file("route0.md", "billing", "payments")
    check = project.check_affected("--sample", 4)
    assert (check["verdict"], check["request_count"]) == ("pass", 4)
    assert set(project.list_live_ids()) < set(project.list_route_ids(0))
    project.break_route(0)
    assert_blocked(project.check_affected("--sample", 4), project.list_route_ids(0))
    assert project.list_live_ids() == project.list_route_ids(0)


@pytest.mark.parametrize(("new_text", "verdict"), [("Refuse.", "regressed"), ("Be kind.", "pass")])
def test_resumed_check_runs_only_affected_cases(create_project, provider, new_text, verdict):
    project = create_project().commit_baseline()
    project.edit_file("route0.md", "Be brief.", new_text)
    provider.reply_handler = lambda body: (
        MockError(400) if get_user_text(body) == "q4" else generate_reply(body)
    )
    assert project.check_affected("--id", "first")["exit"] != 0
    provider.reply_handler = generate_reply
    check = project.check_affected("--resume", "first")
    assert (check["verdict"], check["affected_case_ids"]) == (verdict, project.list_route_ids(0))
    assert "c4" in project.list_live_ids()
    assert set(project.list_live_ids()) <= set(project.list_route_ids(0))


def test_plain_check_does_not_resume_replayed_trials(create_project, provider):
    project = create_project().commit_baseline()
    provider.set_replies("no")
    assert_replayed(project.check_affected("--id", "first"))
    assert project.check("--resume", "first")["verdict"] == "regressed"


def test_blame_finds_the_edit_to_one_route(create_project):
    project = create_project(case_count=12).commit_baseline()
    project.edit_file("route1.md", "shipping", "deliveries")
    project.break_route(1)
    result = project.run_command("check", "--affected", "--blame")
    assert result.exit_code == 1
    cause = " ".join(result.stdout.split()).partition("The edit on ")[2]
    assert cause.startswith("line 3 of evals/route1.md is the cause"), result.stdout


def test_base_reveals_an_accepted_regression_with_no_request(create_project):
    project = create_project().commit_baseline()
    project.break_route(0)
    project.accept("--reason", "A trade.")
    check = project.check_affected("--base", "main")
    assert (check["affected_case_ids"], check["request_count"]) == ([], 0)
    assert "the baseline was lowered" in check["headline"]


def test_must_pass_blocks_an_affected_and_a_replayed_failure(create_project, provider):
    project = create_project(case_count=4, gate={"max_drop": None, "max_category_drop": None})
    script_answers(provider, {"q1": ["no"]})
    project.update_cases([0], must_pass=True)
    assert_replayed(project.commit_baseline().check_affected())
    project.update_cases([1], must_pass=True)
    check = project.check_affected()
    assert (check["verdict"], check["request_count"]) == ("regressed", 0)
    assert "c1" in check["reasons"][0]
    project.update_cases([1], must_pass=False)
    project.break_route(0)
    check = project.check_affected()
    assert check["verdict"] == "regressed"
    assert "must" in check["reasons"][0] and "c0" in check["reasons"][0]


def test_must_pass_blocks_a_replayed_case_that_mostly_fails(create_project, provider):
    project = create_project(case_count=4)
    script_answers(provider, {"q1": ["no", "no", "no", "no", "yes"]})
    project.commit_baseline()
    project.update_cases([1], must_pass=True)
    assert project.check()["verdict"] == "regressed"
    assert project.check_affected()["verdict"] == "regressed"


@pytest.mark.parametrize("repetitions", [1, 3])
def test_min_pass_rate_counts_replayed_cases(create_project, provider, repetitions):
    project = create_project(repetitions=repetitions)
    script_answers(provider, {"q1": ["no"], "q3": ["no"]})
    project.commit_baseline()
    assert project.check_affected("--min-pass-rate", 0.75)["verdict"] == "pass"
    check = project.check_affected("--min-pass-rate", 0.76)
    assert (check["verdict"], check["request_count"]) == ("regressed", 0)
    project.break_route(0)
    assert "25.0%, 2 of 8" in " ".join(project.check_affected("--min-pass-rate", 0.75)["reasons"])


@pytest.mark.parametrize("repetitions", [1, 3])
def test_flaky_cases_cause_no_noise(create_project, provider, repetitions):
    project = create_project(case_count=10, repetitions=repetitions)
    script_answers(provider, {f"q{index}": ["no", "yes", "yes"] for index in range(0, 10, 2)})
    check = project.commit_baseline().check_affected("--base", "main")
    assert_replayed(check)
    assert check["broken_cases"] == []
    project.break_route(1)
    assert_blocked(project.check_affected(), project.list_route_ids(1))


def test_affected_case_runs_every_repetition_live(create_project, provider):
    project = create_project(repetitions=3).commit_baseline()
    project.edit_file("route0.md", "Be brief.", "Be kind.")
    assert project.check_affected()["verdict"] == "pass"
    request_counts = Counter(map(get_user_text, provider.requests))
    assert request_counts == {"q0": 3, "q2": 3, "q4": 3, "q6": 3}


@pytest.mark.parametrize(("max_drop", "verdict"), [(0.1, "pass"), (0.02, "regressed")])
def test_tolerance_is_a_share_of_all_cases(create_project, max_drop, verdict):
    project = create_project(case_count=40, gate={"max_drop": max_drop, "max_category_drop": None})
    project.commit_baseline()
    project.append_code("""
send_request = answer

def answer(input):
    return send_request(input) + "!?no" * (input in ("q0", "q1", "q2"))
""")
    check = project.check_affected()
    assert (check["verdict"], check["affected_case_ids"]) == (verdict, ["c0", "c1", "c2"])


@pytest.mark.parametrize("gate", [{"max_p95_latency_s": 1.4}, {"max_latency_increase": 0.5}])
def test_latency_limit_blocks_slower_code(create_project, gate):
    project = create_project(case_count=2, gate=gate)
    project.accept("--concurrency", 1)
    project.append_code("""
import time

send_request = answer

def answer(input):
    time.sleep(1.5)
    return send_request(input)
""")
    assert project.check_affected()["verdict"] == "regressed"


@pytest.mark.parametrize("task", [{"model": MODEL}, {"function": "app:answer"}])
def test_cost_rule_blocks_a_higher_declared_price(create_project, task):
    project = create_project(case_count=2, task=task | {"price": {"input": 1, "output": 1}})
    assert_replayed(project.commit_baseline().check_affected())
    project.suite_config["task"]["price"] = {"input": 10, "output": 10}
    check = project.check_affected()
    assert check["verdict"] == "regressed"
    assert "max_cost_increase" in check["reasons"][0]


def test_edited_case_or_scorer_is_still_stale(create_project):
    project = create_project(case_count=2).commit_baseline()
    project.update_cases([0], expected="no")
    assert project.check_affected()["verdict"] == "invalid"
    project.update_cases([0], expected="yes")
    project.suite_config["scorers"] = [{"contains": "no"}]
    assert project.check_affected()["verdict"] == "invalid"


def test_no_baseline_runs_every_case_live(create_project, provider):
    project = create_project(case_count=2).commit_baseline()
    provider.set_replies("no")
    check = project.check_affected("--no-baseline", "--min-pass-rate", 0.5)
    assert (check["verdict"], check["affected_case_ids"]) == ("regressed", ["c0", "c1"])
