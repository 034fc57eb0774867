"""Changes that could pass the gate without a warning, or block it with no way to accept them."""

from pathlib import Path

import pytest
from gate.git_project import run_git
from provider import MockReply

import evalkit as ek

MODEL = "claude-sonnet-5-6"
BASE_FLAGS = ("--base", "main")
SCORERS_WITH_QUALITY = [{"contains": "yes"}, {"function": "app:quality"}]


def test_accepted_drop_in_a_score_without_direction_is_in_the_headline(create_project):
    project = create_project(10, scorers=SCORERS_WITH_QUALITY).commit_baseline()
    project.set_answer("yes, sloppy", range(5))
    project.accept()
    assert project.check(*BASE_FLAGS)["headline"] == "Passed, but the mean of quality changed"


def test_scorer_returning_zero_instead_of_false_makes_the_check_invalid(create_project):
    project = create_project(10, scorers=[{"function": "checks:contains_y"}])
    (project.suite_directory / "checks.py").write_text(
        "def contains_y(output):\n    return output.count('y') and True"
    )
    project.commit_baseline()
    project.set_answer("no", [3])
    check = project.check()
    assert check["verdict"] == "invalid"
    assert check["reasons"][0].endswith("gave a bare number, which fails nothing: c3.")
    assert "bare number" in project.assert_accept_rejected()


def test_cases_that_errored_during_accept_are_treated_as_new(create_project):
    project = create_project(20, gate={"max_errors": 3})
    project.set_answer("error", range(3))
    project.accept("--reason", "An outage.")
    project.set_answer("yes", range(3))
    assert project.check()["headline"] == "Passed, but the baseline lacks 3 new cases"
    project.set_answer("no", range(3))
    assert project.check()["verdict"] == "regressed"


@pytest.mark.parametrize(
    ("pass_count", "headline"), [(6, "Passed, but 1 case failed most trials"), (7, "Passed")]
)
def test_stable_case_that_now_mostly_fails_is_in_the_headline(create_project, pass_count, headline):
    project = create_project().commit_baseline()
    project.set_answer(["no", "yes"] * pass_count + ["no"] * (20 - 2 * pass_count), [0])
    assert project.check()["headline"] == headline


def test_loosened_vote_is_in_the_headline(create_project):
    project = create_project(5).commit_baseline()
    project.suite_config |= {"repetitions": 5, "vote": "any"}
    project.accept()
    assert project.check(*BASE_FLAGS)["headline"] == "Passed, but vote was loosened"


def test_lost_side_effect_with_unchanged_output_needs_a_reason():
    processed_inputs = []

    def process_input(input):
        processed_inputs.append(input)
        return "Done."

    def build_suite(task, **options):
        side_effect_scorer = ek.scorer(lambda output, input: input in processed_inputs, **options)
        return ek.Suite(
            [{"input": str(index)} for index in range(5)], task, side_effect_scorer, name="agent"
        )

    build_suite(process_input, name="acted").accept()
    processed_inputs.clear()
    with pytest.raises(ek.BaselineError, match="--reason"):
        build_suite(lambda input: "Done.", name="acted", better="higher").accept()


def test_renaming_a_scorer_does_not_hide_a_score_drop(create_project):
    project = create_project(
        10, scorers=[SCORERS_WITH_QUALITY[0], SCORERS_WITH_QUALITY[1] | {"better": "higher"}]
    ).commit_baseline()
    project.set_answer("yes, sloppy", range(5))
    project.suite_config["scorers"][1]["name"] = "polish"
    assert "The mean of polish fell" in project.assert_accept_rejected()


def test_recategorized_failing_cases_are_in_the_headline(create_project):
    project = create_project(20, category_count=2)
    project.set_answer("no", [0, 2])
    project.commit_baseline()
    project.update_cases([0, 2], category="k1")
    project.accept()
    assert project.check(*BASE_FLAGS)["headline"] == "Passed, but 2 failing cases changed category"


def test_unrecorded_fix_is_in_the_headline(create_project):
    project = create_project()
    project.set_answer("no", [0])
    project.commit_baseline()
    project.set_answer("yes", [0])
    assert project.check()["headline"] == "Passed, but the baseline lacks the fix to 1 case"


def test_unrecorded_cost_drop_and_unmeasured_cost_are_in_the_headline(create_project, provider):
    provider.reply_handler = lambda body: "yes"
    project = create_project(3, task={"model": MODEL}).commit_baseline()
    project.suite_config["task"]["model"] = "claude-haiku-5-5"
    assert "the baseline lacks a cost decrease of 95%" in project.check()["headline"]
    project.suite_config["task"] = {"function": "app:answer"}
    project.accept()
    assert project.check(*BASE_FLAGS)["headline"] == "Passed, but cost is no longer measured"


def test_cached_and_variant_checks_are_flagged_in_the_headline(create_project, provider):
    provider.reply_handler = lambda body: "yes"
    project = create_project(3, task={"model": MODEL}).commit_baseline()
    project.check("--cache", "--id", "first")
    assert project.check("--cache")["headline"] == "Passed, but 3 trials came from the cache"
    assert project.check("--resume", "first")["headline"] == "Passed"
    Path("other.md").write_text("A.")
    assert project.check("--prompt", "other.md")["headline"] == "Passed, but it ran a variant"


def test_unrecorded_rules_of_a_python_suite_are_in_the_headline(create_project):
    def build_suite(**gate):
        return ek.Suite(
            [{"input": "a", "expected": "a"}], lambda input: input, ek.exact(), gate=gate
        )

    build_suite().accept()
    create_project(1).commit_all()
    assert "lacks its new rules" in build_suite(min_pass_rate=1).check(base="main").headline


def test_committed_baseline_deletion_does_not_hide_a_regression(create_project):
    project = create_project(10).commit_baseline()
    project.baseline_path.unlink()
    project.commit_all()
    project.set_answer("no", [0, 1])
    assert "earlier baseline" in project.assert_accept_rejected()


def test_cost_increase_of_an_unchanged_model_can_be_accepted(create_project, provider):
    provider.reply_handler = lambda body: MockReply(
        "yes", usage={"input_tokens": 10, "output_tokens": 1}
    )
    project = create_project(3, task={"model": MODEL}).commit_baseline()
    provider.reply_handler = lambda body: MockReply(
        "yes", usage={"input_tokens": 10, "output_tokens": 99}
    )
    assert project.check()["verdict"] == "regressed"
    project.accept("--reason", "It thinks more now.")
    assert project.check()["verdict"] == "pass"


def test_suite_files_with_the_same_suite_name_are_rejected(create_project):
    project = create_project(3, name="triage").commit_baseline()
    Path("evals/copy.yaml").write_text(Path("evals/suite.yaml").read_text())
    assert "copy.yaml and suite.yaml have the same name" in project.assert_accept_rejected()
    assert project.check()["verdict"] == "invalid"


def test_deleted_sibling_suite_is_in_the_headline(create_project, evalkit):
    project = create_project(3)
    project.write_files()
    Path("evals/second.yaml").write_text(Path("evals/suite.yaml").read_text())
    evalkit("accept", "evals/second.yaml")
    project.commit_baseline()
    run_git("rm", "evals/second.yaml", "evals/second.baseline.jsonl")
    assert (
        project.check(*BASE_FLAGS)["headline"] == "Passed, but another suite's baseline was deleted"
    )


def test_branch_behind_main_is_not_reported_as_lowering_the_baseline(create_project):
    project = create_project(5).commit_baseline()
    run_git("branch", "behind")
    project.cases.append(project.build_case(5))
    project.commit_baseline()
    run_git("switch", "behind")
    project.cases.pop()
    assert project.check(*BASE_FLAGS)["headline"] == "Passed"


def test_missing_score_key_is_reported():
    def checks(output):
        return {"brief": True} | ({"cited": output.endswith("]")} if "[" in output else {})

    def build_suite(answer, **options):
        return ek.Suite([{"input": "q"}], lambda: answer, checks, **options)

    build_suite("So. [1]").accept()
    assert build_suite("So. [2]").check().headline == "Passed"
    assert (
        build_suite("So.").check().headline == "Passed, but no trial has a score for checks.cited"
    )
    misspelt_rule_check = build_suite(
        "So. [1]", gate={"max_score_drop": {"checks.citde": 0.01}}
    ).check()
    assert (
        misspelt_rule_check.verdict == "invalid"
        and "checks.citde" in misspelt_rule_check.reasons[0]
    )
