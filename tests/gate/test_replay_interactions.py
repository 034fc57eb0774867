"""The recording together with scorer edits, model drift, added rounds and `must_pass` cases."""

from collections import Counter
from functools import partial

import pytest
from gate.replay_project import ReplayProject
from provider import MockError, get_user_text

from evalkit.gate.baseline_file import read_baseline

PLAIN_SCORER = "def is_yes(output):\n    return output == 'yes'\n"
# It opens its file only for an output other than "yes" or "no".
SYNONYM_SCORER = """
def is_yes(output):
    if output in ("yes", "no"):
        return output == "yes"
    return output in open("evals/synonyms.txt").read().split()
"""


@pytest.fixture
def create_project(evalkit, provider):
    return partial(ReplayProject, evalkit, provider)


@pytest.fixture
def project(create_project):
    """A project of 8 cases with a function scorer."""
    project = create_project(scorers=[{"function": "rules:is_yes"}])
    (project.suite_directory / "rules.py").write_text(PLAIN_SCORER)
    (project.suite_directory / "synonyms.txt").write_text("yeah")
    return project


def edit_scorer(project, source="UNUSED = 1\n" + PLAIN_SCORER):
    (project.suite_directory / "rules.py").write_text(source)


def count_passes(project):
    cases = read_baseline(project.baseline_path).cases.values()
    return sum(case.passed for case in cases), sum(case.trials for case in cases)


def script_replies(provider, get_reply):
    """Reply with `get_reply(input, call_number)`, counting each input's calls from 1."""
    call_counts = Counter()

    def handle_request(body):
        text = str(get_user_text(body))
        call_counts[text] += 1
        return get_reply(text, call_counts[text])

    provider.reply_handler = handle_request


def test_scorer_edit_does_not_excuse_drift_that_accept_measures(project, provider):
    project.accept()
    provider.set_replies("no")
    edit_scorer(project)
    assert "This is a regression" in project.assert_accept_rejected("--all")


def test_accept_does_not_mix_recorded_and_recent_responses(project, provider):
    project.accept()
    provider.set_replies("no")
    assert project.check()["verdict"] == "regressed"
    edit_scorer(project)
    project.accept()
    assert count_passes(project) == (40, 40)
    assert project.check()["verdict"] == "regressed"


def test_reason_records_drift_although_a_case_was_added(project, provider):
    project.accept()
    script_replies(provider, lambda text, _: "yes" if text == "q8" else "no")
    project.cases.append(project.build_case(8, 2))
    project.accept("--reason", "The model drifted.")
    assert count_passes(project) == (5, 45)


@pytest.mark.parametrize("flags", [[], ["--affected"]])
def test_file_that_a_scorer_first_reads_in_a_check_is_a_warning(project, provider, flags):
    edit_scorer(project, SYNONYM_SCORER)
    project.accept()
    (project.suite_directory / "synonyms.txt").write_text("yeah wrong")
    project.edit_file("route0.md", "Be brief.", "Be wrong.")
    provider.set_replies("wrong")
    check = project.check(*flags)
    assert "scorer is_yes read a file that the baseline lacks" in check["headline"]
    assert "synonyms.txt" in check["caveats"][0]


def test_file_that_a_scorer_reads_only_in_added_rounds_is_recorded(project, provider):
    edit_scorer(project, SYNONYM_SCORER)
    script_replies(
        provider, lambda _, number: "yeah" if number > 5 else "no" if number == 2 else "yes"
    )
    project.suite_config["gate"] = {"max_trials": 48}
    project.accept()
    (project.suite_directory / "synonyms.txt").write_text("yeah wrong")
    assert "changed in synonyms.txt" in project.check()["reasons"][0]


def test_errors_in_an_added_round_refuse_the_baseline(project, provider):
    script_replies(
        provider, lambda _, number: MockError(400) if number > 5 else "no" if number == 2 else "yes"
    )
    assert "In an added round, 8 trials errored" in project.assert_accept_rejected()


def test_accept_reports_a_stop_in_an_added_round(create_project, provider):
    project = create_project("prompt")
    script_replies(
        provider, lambda _, number: MockError(401) if number > 5 else "no" if number == 2 else "yes"
    )
    assert "It stopped adding rounds early" in project.accept()
    assert count_passes(project) == (32, 40)


def test_flaky_must_pass_case_runs_live(create_project, provider):
    project = create_project(gate={"detectable_drop": None})
    project.update_cases([0], must_pass=True)
    script_replies(
        provider, lambda text, number: "no" if text == "q0" and number % 2 == 0 else "yes"
    )
    project.accept()
    check = project.check_affected()
    assert (check["verdict"], check["affected_case_ids"]) == ("regressed", ["c0"])


def test_case_without_a_request_does_not_make_a_check_need_a_key(create_project, monkeypatch):
    project = create_project()
    project.append_code("""
ask_model = answer

def answer(input):
    anthropic.Anthropic().api_key.strip()
    return "yes" if input == "q0" else ask_model(input)
""")
    project.accept()
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    check = project.check_affected()
    assert (check["exit"], check["affected_case_ids"], check["request_count"]) == (0, ["c0"], 0)


def test_new_failure_of_a_must_pass_case_is_never_treated_as_noise(create_project, provider):
    project = create_project(gate={"detectable_drop": None})
    project.update_cases([0], must_pass=True)
    project.accept()
    script_replies(provider, lambda text, number: "no" if (text, number) == ("q0", 2) else "yes")
    project.accept("--all")
    assert count_passes(project) == (39, 40)


def test_accept_all_measures_an_app_that_caches_its_results(create_project, provider):
    project = create_project(case_count=2)
    project.accept()
    project.append_code("\nimport functools\n\nanswer = functools.cache(answer)\n")
    provider.set_replies("no")
    assert "This is a regression" in project.assert_accept_rejected("--all")


def test_request_that_differs_in_every_run_gets_no_advice_to_accept(create_project):
    project = create_project(case_count=2)
    project.append_code("""
import time

def answer(input):
    messages = [{"role": "user", "content": input}]
    system = f"It is {time.time_ns()}."
    client.messages.create(model="claude-haiku-5-5", max_tokens=9, system=system, messages=messages)
    return "yes"
""")
    project.accept()
    stdout = project.run_command("check", "--affected").stdout
    assert "the system prompt of request 1. A request differs in every run." in stdout
    assert "would make later checks free" not in stdout


@pytest.mark.parametrize(("minimum", "verdict"), [(0.925, "pass"), (0.93, "regressed")])
def test_minimum_pass_rate_counts_a_replayed_case_as_its_baseline_does(
    create_project, provider, minimum, verdict
):
    project = create_project(gate={"detectable_drop": None})
    script_replies(provider, lambda text, number: "no" if text == "q0" and number < 4 else "yes")
    project.accept()
    assert project.check_affected("--min-pass-rate", minimum)["verdict"] == verdict


def test_change_that_the_replay_finds_is_not_reported_as_drift(create_project):
    project = create_project()
    project.append_code("""
ask_model = answer

def answer(input):
    return ask_model(input) + open("evals/suffix.txt").read()
""")
    (project.suite_directory / "suffix.txt").write_text("")
    project.accept()
    (project.suite_directory / "suffix.txt").write_text("!")
    check = project.check_affected()
    assert check["verdict"] == "regressed" and "drift" not in " ".join(check["notes"])
