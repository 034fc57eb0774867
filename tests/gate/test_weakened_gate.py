"""Pull requests that weaken the gate with a lower baseline, a renamed suite or a looser rule."""

from pathlib import Path

import pytest
from gate.git_project import run_git

MODEL = "claude-sonnet-5-6"
BASE_FLAGS = ("--base", "main")
QUALITY_SCORER = {"function": "app:quality"}


@pytest.mark.parametrize("other_change", ["a scorer's code", "a scorer's option", "ids", "labels"])
@pytest.mark.parametrize("task_kind", ["function", "recorded"])
def test_regression_needs_a_reason_regardless_of_other_changes(
    create_project, other_change, task_kind
):
    scorer = {"function": "checks:is_equal"} if other_change == "a scorer's code" else "exact"
    project = create_project(
        25, scorers=[scorer], **({"task": {"column": "output"}} if task_kind == "recorded" else {})
    )
    scorer_path = project.suite_directory / "checks.py"
    scorer_path.write_text("def is_equal(output, expected):\n    return output == expected\n")
    project.update_cases(range(25), output="yes")
    project.commit_baseline()
    project.set_answer("no", range(24))
    project.update_cases(range(24), output="no")
    if other_change == "a scorer's code":
        scorer_path.write_text(
            scorer_path.read_text().replace("return", "same = output == expected\n    return")
        )
    elif other_change == "a scorer's option":
        project.suite_config["scorers"] = [{"exact": {"ignore_case": True}}]
    elif other_change == "ids":
        project.cases = [case | {"id": f"new-{case['id']}"} for case in project.cases]
    else:
        project.update_cases(range(25), expected="yes ")
    assert "--reason" in project.assert_accept_rejected()


@pytest.mark.parametrize("gate", [{}, {"max_drop": None, "max_category_drop": None}])
@pytest.mark.parametrize("broken_count", [1, 2])
def test_confirmed_drop_within_tolerance_needs_a_reason(create_project, broken_count, gate):
    project = create_project(gate=gate).commit_baseline()
    project.set_answer("no", range(broken_count))
    assert project.check()["verdict"] == "pass"
    expected_text = "1 of 100 cases broke" if broken_count == 1 else "from 100.0% to 98.0%"
    assert expected_text in project.assert_accept_rejected()


def test_score_drop_within_tolerance_needs_a_reason(create_project):
    project = create_project(
        50, scorers=[{"contains": "yes"}, QUALITY_SCORER | {"better": "higher"}]
    ).commit_baseline()
    project.set_answer("yes, sloppy", range(2))
    assert project.check()["verdict"] == "pass"
    assert "The mean of quality fell" in project.assert_accept_rejected()


@pytest.mark.parametrize("change", ["name", "folder", "named folder", "deleted baseline"])
def test_renamed_suite_is_compared_with_its_previous_baseline(create_project, change):
    project = create_project(
        20, **({"name": "triage"} if change == "named folder" else {})
    ).commit_baseline()
    if change == "name":
        project.suite_config["name"] = "other"
    elif change == "deleted baseline":
        project.baseline_path.unlink()
    else:
        run_git("mv", "evals", "moved")
        project.suite_directory = Path("moved")
    project.set_answer("no", range(10))
    assert "regression" in project.assert_accept_rejected()
    project.accept("--reason", "Cheaper.")
    headline = project.check(*BASE_FLAGS)["headline"]
    assert "the baseline was lowered" in headline
    assert ("renamed" in headline) == (change != "deleted baseline")


def test_second_suite_on_the_same_cases_is_not_treated_as_a_rename(create_project, evalkit):
    project = create_project(10).commit_baseline()
    Path("evals/weak.yaml").write_text(
        "cases: cases.jsonl\ntask: {column: input}\nscorers: [exact]"
    )
    assert evalkit("accept", "evals/weak.yaml").exit_code == 0
    stdout = evalkit("check", "evals/weak.yaml", *BASE_FLAGS).stdout
    assert "Passed, but the baseline is new" in stdout
    assert project.check(*BASE_FLAGS)["headline"] == "Passed"


@pytest.mark.parametrize(
    ("original_rules", "loosened_rules"),
    [
        ({}, {"max_drop": 0.5}),
        ({}, {"max_drop": None}),
        ({}, {"max_errors": 3}),
        ({}, {"baseline": False}),
        ({}, {"max_score_drop": {"exact": None}}),
        ({"strict": True}, {"strict": False}),
        ({"min_pass_rate": 0.9}, {"min_pass_rate": 0.5}),
        ({"min_category_pass_rate": 0.9}, {"min_category_pass_rate": {"k0": 0.9}}),
    ],
)
def test_a_loosened_rule_is_in_the_headline(create_project, original_rules, loosened_rules):
    project = create_project(10, category_count=2, gate=original_rules).commit_baseline()
    project.suite_config["gate"] = loosened_rules
    rule_name = next(iter(loosened_rules))
    change = "turned off" if "baseline" in loosened_rules else "loosened"
    expected_warning = f"{rule_name} was {change}"
    assert expected_warning in project.check()["headline"]
    project.accept()
    assert expected_warning in project.check(*BASE_FLAGS)["headline"]
    project.commit_all()
    assert expected_warning not in project.check(*BASE_FLAGS)["headline"]
    project.suite_config["gate"] = original_rules
    assert project.check(*BASE_FLAGS)["headline"] == "Passed"


def test_broken_cases_under_a_loosened_rule_are_in_the_headline(create_project):
    project = create_project().commit_baseline()
    project.suite_config["gate"] = {"max_drop": None}
    project.set_answer("no", range(31))
    assert (
        project.check(*BASE_FLAGS)["headline"]
        == "Passed, but max_drop was loosened and 31 cases broke"
    )


@pytest.mark.parametrize("is_in_baseline", [True, False])
def test_removed_must_pass_marks_are_in_the_headline(create_project, is_in_baseline):
    project = create_project(10).commit_baseline()
    project.update_cases(range(3), must_pass=True)
    if is_in_baseline:
        project.commit_baseline()
    else:
        project.commit_all()
    project.update_cases(range(3), must_pass=None)
    project.accept()
    assert (
        project.check(*BASE_FLAGS)["headline"] == "Passed, but must_pass was removed from 3 cases"
    )


def test_renaming_a_case_does_not_hide_its_removed_must_pass_mark(create_project):
    project = create_project(10)
    project.update_cases([0], must_pass=True)
    project.commit_baseline()
    project.update_cases([0], id="renamed", must_pass=None)
    project.accept()
    assert project.check(*BASE_FLAGS)["caveats"] == [
        "Since main, must_pass was removed from 1 case: renamed."
    ]


def test_loosened_rule_warning_states_each_old_and_new_value(create_project):
    project = create_project(10, gate={"strict": True}).commit_baseline()
    project.suite_config["gate"] = {"max_drop": None, "max_score_drop": {"exact": 0.2}}
    assert project.check()["caveats"] == [
        "Since the baseline was accepted, strict was loosened: from true to false.",
        "Since the baseline was accepted, max_drop was loosened: from 0.02 to null.",
        "Since the baseline was accepted, max_score_drop was loosened: from 0.05 to 0.2 for exact.",
    ]
