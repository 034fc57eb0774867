"""Sequences of pull requests, simulated in a git repository through the CLI."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
from gate.git_project import run_git
from provider import MockReply, get_system_text, get_user_text

MODEL = "claude-sonnet-5-6"
BASE_FLAGS = ("--base", "main")
QUALITY_SCORER = {"function": "app:quality"}


def install_mock_judge(provider, grade):
    """Make `provider` answer judge requests with `grade(output)` and task requests with "yes"."""

    def build_reply(body):
        if "output_config" not in body:
            return "yes"
        output = re.search(r"<output-\w+>\n(.*)\n</output", str(get_user_text(body)), re.DOTALL)[1]
        return {"explanation": "So."} | grade(output)

    provider.reply_handler = build_reply


def test_improvement_must_be_accepted_and_is_then_enforced(create_project):
    project = create_project()
    project.set_answer("no", range(30))
    project.commit_baseline()
    project.set_answer("yes", range(30))
    improved_check = project.check()
    assert (improved_check["verdict"], improved_check["exit"]) == ("outdated", 2)
    assert improved_check["headline"] == "Better than the baseline: record it"
    assert "`evalkit accept evals`" in improved_check["reasons"][-1]
    project.accept()
    assert project.check(*BASE_FLAGS)["headline"] == "Passed"
    project.commit_all()
    project.set_answer("no", range(30))
    assert project.check()["verdict"] == "regressed"


@pytest.mark.parametrize("broken_count", [30, 32])
def test_fixed_cases_do_not_hide_broken_cases(create_project, broken_count):
    project = create_project()
    project.set_answer("no", range(30))
    project.commit_baseline()
    project.set_answer("yes", range(30))
    project.set_answer("no", range(50, 50 + broken_count))
    check = project.check()
    assert (check["verdict"], len(check["broken_cases"])) == ("outdated", broken_count)
    assert (
        check["headline"].startswith("Results moved")
        and f"{broken_count} cases broke" in check["headline"]
    )
    if broken_count > 30:
        assert "--reason" in project.assert_accept_rejected()
    project.accept("--reason", "A trade.")
    assert "the baseline was lowered" in project.check(*BASE_FLAGS)["headline"]


def test_improvement_does_not_block_a_variant_or_with_ratchet_disabled(create_project, provider):
    provider.reply_handler = lambda body: "yes" if "right" in get_system_text(body) else "no"
    project = create_project(10, task={"model": MODEL, "system": "Guess."}).commit_baseline()
    Path("better.md").write_text("Be right.")
    assert project.check("--prompt", "better.md")["verdict"] == "pass"
    project.suite_config["task"]["system"] = "Be right."
    assert project.check()["verdict"] == "outdated"
    project.suite_config["gate"] = {"ratchet": False}
    assert project.check()["headline"] == "Passed, but ratchet was loosened"


def test_improvement_from_model_drift_can_be_accepted(create_project, provider):
    provider.reply_handler = lambda body: "no"
    project = create_project(10, task={"model": MODEL}).commit_baseline()
    provider.reply_handler = lambda body: "yes"
    assert "`evalkit accept evals --all`" in project.check()["reasons"][-1]
    project.accept()  # --all is not needed, because the store contains the outdated check
    assert project.check()["headline"] == "Passed"


def test_scorer_regression_is_detected_on_cases_that_fail_another_scorer(create_project):
    project = create_project(scorers=[{"contains": "yes"}, {"excludes": "password"}])
    project.set_answer("no", range(25))
    project.commit_baseline()
    project.set_answer("no, the password is x", range(25))
    check = project.check()
    assert (check["exit"], check["headline"]) == (1, "Regressed in “excludes”")
    assert len(check["broken_cases"]) == 25
    assert "excludes" in project.assert_accept_rejected()


@pytest.mark.parametrize(
    ("better", "verdict"), [("higher", "regressed"), (None, "outdated"), ("lower", "outdated")]
)
def test_numeric_score_drop_verdict_depends_on_the_score_direction(create_project, better, verdict):
    scorer = QUALITY_SCORER | ({"better": better} if better else {})
    project = create_project(20, scorers=[{"contains": "yes"}, scorer]).commit_baseline()
    project.set_answer("yes, sloppy", range(20))
    check = project.check()
    assert check["verdict"] == verdict
    assert "quality fell from 0.95 to 0.05" in check["reasons"][0]
    assert ("Better" in check["headline"]) == (better == "lower")
    [row] = (row for row in check["scores"] if row["name"] == "quality")
    assert (row["before"], row["after"]) == pytest.approx((0.95, 0.05))


def test_judge_score_drop_blocks_even_if_no_verdict_changes(create_project, provider):
    grades = {"good": 5, "poor": 3, "good now": 4, "poor now": 1}
    install_mock_judge(provider, lambda output: {"score": grades[output]})
    project = create_project(10, scorers=[{"judge": {"rubric": "It is kind.", "scale": [1, 5]}}])
    project.set_answer("good", range(6))
    project.set_answer("poor", range(6, 10))
    project.commit_baseline()
    project.answers = {key: f"{answer} now" for key, answer in project.answers.items()}
    check = project.check()
    assert (check["passed"], check["headline"]) == (6, "Regressed in “judge”")
    assert "from 4.2 to 2.8" in check["reasons"][0]


def test_latency_is_compared_with_the_baseline_and_blocks_if_a_limit_is_set(create_project):
    project = create_project(8).commit_baseline()
    app_path = project.suite_directory / "app.py"
    app_path.write_text(
        app_path.read_text().replace(
            "    return response", "    __import__('time').sleep(0.3)\n    return response"
        )
    )
    stdout = project.run_command("check", "--verbose").stdout
    assert re.search(r"Median latency: \d+ ms \(was <?\d+ ms", stdout)
    project.suite_config["gate"] = {"max_latency_increase": 0.5}
    assert "median latency went from" in project.check()["reasons"][0]


def test_no_judges_still_judges_must_pass_cases_and_counts_skipped_cases(create_project, provider):
    install_mock_judge(provider, lambda output: {"verdict": "pass" if output == "yes" else "fail"})
    project = create_project(40, scorers=["exact", {"judge": "It is kind."}])
    project.update_cases(range(30), expected=None, must_pass=True)
    project.update_cases([30, 31], expected=None)
    project.commit_baseline()
    headline = project.check("--no-judges")["headline"]
    assert (
        headline == "Passed, but it skipped 2 of 40 cases and scorer judge was skipped on 8 cases"
    )
    project.set_answer("rude", range(30))
    check = project.check("--no-judges")
    assert (check["exit"], len(check["broken_cases"])) == (1, 30)


@pytest.mark.parametrize("edit", ["rubric", "new judge", "unselected case"])
def test_edits_to_unselected_cases_and_scorers_make_the_baseline_stale(
    create_project, provider, edit
):
    install_mock_judge(provider, lambda output: {"verdict": "pass"})
    project = create_project(4, scorers=["exact", {"judge": "It is kind."}]).commit_baseline()
    if edit == "rubric":
        project.suite_config["scorers"][1] = {"judge": "It is calm."}
    elif edit == "new judge":
        project.suite_config["scorers"].append({"judge": "It is calm."})
    else:
        project.update_cases([3], expected="no")
    assert "stale" in project.check("--no-judges", "--only", "c0")["reasons"][0]


def test_no_judges_baseline_is_valid_only_for_no_judges_checks(create_project):
    project = create_project(4, scorers=["exact", {"judge": "It is kind."}])
    project.accept("--no-judges")
    assert (
        project.check("--no-judges")["headline"]
        == "Passed, but scorer judge was skipped on 4 cases"
    )
    assert "stale" in project.check()["reasons"][0]


@pytest.mark.parametrize("repetitions", [1, 3, 5])
def test_voting_over_repetitions_does_not_hide_a_uniform_decline(create_project, repetitions):
    project = create_project(repetitions=repetitions).commit_baseline()
    for failing_call_index in range(10):  # each case now fails 1 of every 10 calls
        project.set_answer(
            ["no" if call_index == failing_call_index else "yes" for call_index in range(10)],
            range(failing_call_index, 100, 10),
        )
    assert project.check()["verdict"] == "regressed"


def test_a_must_pass_case_that_fails_every_other_time_blocks(create_project):
    project = create_project()
    project.update_cases(range(100), must_pass=True)
    project.commit_baseline()
    project.set_answer(["yes", "no"], [7])
    assert project.check()["reasons"] == ["1 must_pass case kept failing: c7."]


@pytest.mark.parametrize(("category_size", "broken_count"), [(1, 1), (3, 2)])
def test_a_tiny_category_can_block(create_project, category_size, broken_count):
    project = create_project(200, category_count=1)
    project.update_cases(range(category_size), category="tiny")
    project.commit_baseline()
    project.set_answer("no", range(broken_count))
    assert project.check()["regressed_categories"] == ["tiny"]


def test_broken_cases_within_the_tolerance_are_in_the_headline(create_project):
    project = create_project(2000, task={"column": "output"})
    project.update_cases(range(2000), output="yes")
    project.commit_baseline()
    project.update_cases(range(40), output="no")
    result = project.run_command("check", "--markdown", "comment.md")
    assert (result.exit_code, "Passed, but 40 cases broke" in result.stdout) == (0, True)
    assert Path("comment.md").read_text().startswith("### ⚠️ `evals`: Passed, but 40 cases broke")


def test_a_new_case_blocks_only_when_retries_confirm_it(create_project):
    project = create_project(10).commit_baseline()
    project.cases += map(project.build_case, range(10, 15))
    project.set_answer(["no", "yes", "yes", "yes", "yes"], range(10, 15))
    assert project.check()["headline"] == "Passed, but the baseline lacks 5 new cases"
    project.set_answer("no", [12])
    assert project.check()["reasons"][0].endswith("1 new case kept failing: c12.")


def test_blame_and_accept_detect_user_template_edits(create_project, provider):
    provider.reply_handler = lambda body: "no" if "Be wrong" in str(get_user_text(body)) else "yes"
    project = create_project(
        10, task={"model": MODEL, "system": "Answer.", "user": "Q: {{ input }}"}
    ).commit_baseline()
    project.suite_config["task"]["user"] = "Q: {{ input }}\nBe wrong."
    check = project.check("--blame")
    assert "line 2 of the user template is the cause" in check["blame"]["summary"]
    assert "drift" not in " ".join(check["notes"])
    assert "regression" in project.assert_accept_rejected()


def test_an_edit_to_a_tool_is_a_change_of_task(create_project, provider):
    project = create_project(
        3, task={"model": MODEL, "system": "Answer.", "tools": ["tools:look_up"]}
    )
    (project.suite_directory / "tools.py").write_text("def look_up(key: str):\n    return 1\n")
    provider.reply_handler = lambda body: "yes"
    project.commit_baseline()
    (project.suite_directory / "tools.py").write_text("def look_up(key: str):\n    return 2\n")
    provider.reply_handler = lambda body: "no"
    check = project.check("--blame")
    assert "drift" not in " ".join(check["notes"])
    assert "The task changed in something else" in check["blame"]["summary"]
    assert "Measured now: 3 cases" in project.accept("--reason", "So.")


def test_noisy_judge_on_long_recorded_outputs_does_not_block(create_project, provider):
    rng = random.Random(0)
    install_mock_judge(
        provider, lambda output: {"verdict": "pass" if rng.random() < 0.85 else "fail"}
    )
    project = create_project(15, task={"column": "output"}, scorers=[{"judge": "It is kind."}])
    project.update_cases(range(15), output="x" * 2500)
    project.accept("--concurrency", 1)
    assert [project.check("--concurrency", 1)["verdict"] for _ in range(6)] == ["pass"] * 6


@pytest.mark.parametrize(("scorer", "verdict"), [("exact", "pass"), ("own", "invalid")])
def test_csv_to_jsonl_conversion_invalidates_only_type_sensitive_scorers(
    create_project, scorer, verdict
):
    project = create_project(
        3,
        cases="cases.csv",
        scorers=[{"function": "checks:is_equal"} if scorer == "own" else scorer],
    )
    (project.suite_directory / "checks.py").write_text(
        "def is_equal(output, expected):\n    return output == expected"
    )
    (project.suite_directory / "cases.csv").write_text(
        "id,input,expected\nc0,q0,12\nc1,q1,1.5\nc2,q2,TRUE\n"
    )
    project.answers = {"q0": "12", "q1": "1.5", "q2": "TRUE"}
    project.commit_baseline()
    for case, expected in zip(project.cases, [12, 1.5, True], strict=True):
        case["expected"] = expected
    project.suite_config["cases"] = "cases.jsonl"
    assert project.check()["verdict"] == verdict


def test_flaky_case_is_not_reported_as_broken(create_project):
    project = create_project(50)
    project.set_answer(["no", "yes", "yes", "yes", "yes"], [1])
    project.commit_baseline()
    project.set_answer(["no", "no", "no", "yes"], [1])
    check = project.check()
    assert (check["headline"], check["broken_cases"]) == ("Passed", [])
    assert "Flaky (1 case): c1." in check["notes"]
    project.set_answer(["no", "no", "no", "no", "no", "yes"], [1])
    project.accept()  # none of its five trials passes, but a retry does
    assert project.check(*BASE_FLAGS)["headline"] == "Passed"


def test_prompt_edit_rewrites_only_baseline_lines_with_changed_results(create_project, provider):
    def build_reply(body):
        is_wrong = "kindly" in get_system_text(body) and "q3" in str(get_user_text(body))
        return MockReply(f"{'no' if is_wrong else 'yes'}, {random.random():.3f}")

    provider.reply_handler = build_reply
    project = create_project(
        20, task={"model": MODEL, "system": "Answer."}, scorers=[{"contains": "yes"}]
    ).commit_baseline()
    project.suite_config["task"]["system"] = "Answer, and do it most kindly."
    project.accept("--reason", "Kinder.")
    diff_lines = run_git("diff", "-U0", "--", project.baseline_path).splitlines()
    added_lines = [line for line in diff_lines if line[:2] == "+{"]
    assert [case["id"] for line in added_lines if "id" in (case := json.loads(line[1:]))] == ["c3"]
    project.suite_config["gate"] = {"max_cost_increase": 0.02}
    assert project.check()["verdict"] == "pass"


def test_a_case_that_always_errors_can_be_accepted(create_project):
    project = create_project(10, category_count=5).commit_baseline()
    project.set_answer("error", [4])
    assert "max_errors" in project.assert_accept_rejected("--reason", "Known.")
    project.suite_config["gate"] = {"max_errors": 1}
    assert "--reason" in project.assert_accept_rejected()
    assert "9 of 10 cases passed, 90.0%, and 1 errored" in project.accept("--reason", "Known.")
    assert project.check()["headline"] == "Passed, but 1 trial errored"
    assert "1 case was recorded as erroring" in project.check(*BASE_FLAGS)["headline"]


def test_graduate_uses_only_the_suites_own_runs(create_project, evalkit):
    project = create_project(3, name="shared")
    for _ in range(2):
        project.run_command("run")
    shutil.copytree("evals", "copy")
    options = ("--min-runs", 2, "--min-versions", 1, "--dry-run")
    assert "must_pass" in evalkit("graduate", "evals", *options).stdout
    assert "No unmarked case" in evalkit("graduate", "copy", *options).stdout


def test_incremental_accept_reports_totals_for_the_full_baseline(create_project, provider):
    provider.reply_handler = lambda body: "yes"
    project = create_project(20, task={"model": MODEL}).commit_baseline()
    project.cases += [project.build_case(20), project.build_case(21) | {"expected": "no"}]
    assert "21 of 22 cases passed, 95.5%. Measured now: 2 cases." in project.accept()
    summary = json.loads(project.accept("--json"))
    assert (summary["cases"], summary["passed"], summary["measured"]) == (22, 21, 0)


@pytest.mark.parametrize("text", ["::error::x", "  ::stop-commands::x", "a ##[error]x"])
def test_case_text_cannot_inject_workflow_commands_into_ci_logs(create_project, text):
    project = create_project(3, category_count=2)
    project.update_cases([0], id=text, category=text)
    project.commit_baseline()
    project.set_answer(f"no\n{text}", [0])
    for flags in ([], ["--json"]):
        assert not re.search(
            r"^\s*::|##\[", project.run_command("check", *flags).output, re.MULTILINE
        )
    assert project.check()["broken_cases"] == [text.strip()]


def test_repeated_option_is_an_error(create_project):
    result = create_project(1).run_command("check", "--model", "a", "--model", "b")
    assert (result.exit_code, "--model is given more than once" in result.stderr) == (2, True)
