"""Blame names every harmful edit with its cases, or says why it cannot see the prompt."""

import json
import random
from pathlib import Path

import anthropic
import pytest
from bs4 import BeautifulSoup
from provider import MockReply, get_system_text, get_user_text
from reporting.sample_suites import build_classifier_suite, capture_report_outputs

import evalkit as ek
from evalkit.diagnosis.edit_search import EditSearch
from evalkit.records.blame import Edit
from evalkit.reporting import markdown

PROMPT = "Be brief.\nHandle billing.\nBe kind.\nHandle fraud.\nHandle login."
TWO_HARMFUL_EDITS = "Be short.\nIgnore billing.\nBe kind.\nIgnore fraud.\nHandle login."
ROUTER_SOURCE = """
from pathlib import Path

def use_passed_prompt(input, prompt):
    return input if f"Handle {input}." in prompt else "other"

def read_prompt_file(input):
    return use_passed_prompt(input, Path("prompt.md").read_text())

def ignore_passed_prompt(input, prompt):
    return read_prompt_file(input)
"""


def write_router_suite(case_counts, function="use_passed_prompt", has_categories=True):
    """Write a suite with `case_counts[team]` cases for each team, and return their ids by team."""
    ids_by_team = {
        team: [f"{team}{index:02}" for index in range(count)] for team, count in case_counts.items()
    }
    cases = [
        {
            "id": case_id,
            "input": team,
            "expected": team,
            "category": team if has_categories else "a",
        }
        for team, case_ids in ids_by_team.items()
        for case_id in case_ids
    ]
    task = {"function": f"router:{function}"}
    if function != "read_prompt_file":
        task["system_file"] = "prompt.md"
    Path("router.py").write_text(ROUTER_SOURCE)
    Path("prompt.md").write_text(PROMPT)
    Path("suite.yaml").write_text(json.dumps({"cases": cases, "task": task, "scorers": ["exact"]}))
    ek.Suite.load(".").accept()
    return ids_by_team


@pytest.mark.parametrize(
    ("case_counts", "has_categories"),
    [
        ({"billing": 60, "fraud": 8, "login": 32}, True),
        ({"billing": 60, "fraud": 8, "login": 32}, False),
        ({"billing": 60, "fraud": 8}, True),
        ({"billing": 20, "fraud": 20, "login": 20}, True),
        ({"billing": 4, "fraud": 4, "login": 4}, True),
    ],
)
def test_json_lists_the_cases_of_each_harmful_edit(evalkit, case_counts, has_categories):
    ids_by_team = write_router_suite(case_counts, has_categories=has_categories)
    Path("prompt.md").write_text(TWO_HARMFUL_EDITS)
    blame = json.loads(evalkit("check", ".", "--blame", "--json").stdout)["blame"]
    assert blame["explained"]
    assert {edit["after"]: edit["broken_cases"] for edit in blame["edits"]} == {
        "Ignore billing.": ids_by_team["billing"],
        "Ignore fraud.": ids_by_team["fraud"],
        "Be short.": [],
    }


def test_every_output_names_both_harmful_edits_with_their_cases(evalkit):
    write_router_suite({"billing": 60, "fraud": 8, "login": 32})
    Path("prompt.md").write_text(TWO_HARMFUL_EDITS)
    terminal_text = evalkit("check", ".", "--blame").stdout
    stored_check = ek.load_report().check
    [header] = capture_report_outputs(stored_check, "verdict")
    card = BeautifulSoup(stored_check._repr_html_(), "html.parser")
    for text in (
        terminal_text,
        markdown.render([stored_check.summary]),
        BeautifulSoup(header["text/html"], "html.parser").select_one(".ek-cause").text,
        card.text,
    ):
        billing_text, fraud_text = text.split("edit on ")[1:]
        assert all(part in billing_text for part in ("line 2 of", " 60 ", "billing00"))
        assert all(part in fraud_text for part in ("line 4 of", " 8 ", "fraud00"))


def test_cases_that_no_edit_explains_are_listed():
    suite = build_classifier_suite(["a", "b", "c"], cases_per_label=6)
    suite.accept()

    def classify_without_b(input, prompt):
        return "?" if input.endswith("b") else suite.task.function(input, prompt)

    task = ek.Function(classify_without_b, prompt="Classify.\nForget: \na")
    blame = suite.variant("edited", task=task).check().blame()
    assert not blame.explained
    assert {case_id[0] for case_id in blame.causes[0].broken_cases} == {"a"}
    assert "No cause was found for" in blame.summary
    assert {f"b {index}" for index in range(6)} <= set(blame.unattributed_cases)


def search_simulated_edits(seed, harmful_edit_by_case, chance_rate, recovery_rate):
    """Return the indexes of the causes that the search finds among six edits."""
    rng = random.Random(seed)
    edits = [Edit(index, "", "") for index in range(6)]

    def try_revert(indexes, case_ids):
        return [
            case_id
            for case_id in case_ids
            if rng.random()
            < (recovery_rate if harmful_edit_by_case[case_id] in indexes else chance_rate)
        ]

    case_ids = rng.sample(list(harmful_edit_by_case), len(harmful_edit_by_case))
    EditSearch(edits, case_ids, try_revert, max_trials=200).run()
    return {edit.line for edit in edits if edit.broken_cases}


def test_noisy_scorer_rarely_hides_or_invents_a_cause():
    harmful_edit_by_case = {f"c{index}": 1 if index < 60 else 4 for index in range(68)}
    results = [search_simulated_edits(seed, harmful_edit_by_case, 0.1, 0.9) for seed in range(300)]
    assert sum(causes >= {1, 4} for causes in results) >= 0.8 * len(results)
    assert sum(bool(causes - {1, 4}) for causes in results) <= 0.02 * len(results)


def test_flaky_cases_rarely_make_a_harmless_edit_a_cause():
    no_harmful_edits = dict.fromkeys(f"c{index}" for index in range(30))
    results = [search_simulated_edits(seed, no_harmful_edits, 0.2, 1) for seed in range(300)]
    assert sum(map(bool, results)) <= 0.05 * len(results)


@pytest.mark.parametrize(
    ("function", "expected_reason"),
    [
        ("read_prompt_file", "not visible to evalkit"),
        ("ignore_passed_prompt", "cannot change a prompt that the app reads by itself"),
    ],
)
def test_blame_says_how_to_expose_a_prompt_that_it_cannot_see_or_change(
    evalkit, function, expected_reason
):
    write_router_suite({"billing": 6, "fraud": 6}, function)
    Path("prompt.md").write_text(TWO_HARMFUL_EDITS)
    output = evalkit("blame", ".").stdout
    assert expected_reason in output
    assert "To expose" in output and "system_file" in output
    assert "No single edit" not in output and "drifted" not in output


def test_blame_says_that_recorded_outputs_have_no_prompt():
    def build_suite(output):
        cases = [{"id": f"c{n}", "input": "q", "expected": "a", "output": output} for n in range(6)]
        return ek.Suite(cases, ek.Recorded(), ek.exact(), name="recorded")

    build_suite("a").accept()
    assert "outputs are recorded" in build_suite("b").check().blame().summary


def build_routed_app_suite(provider):
    """Build a suite of an app that has a separate system prompt for each of three routes."""
    client = anthropic.Anthropic()
    Path("billing.txt").write_text("Handle invoices.\nQuote the amount.\nSign as Bea.")
    Path("fraud.txt").write_text("Inspect alerts.\nLock the card.\nSign as Fay.")
    Path("login.txt").write_text("Reset passwords.\nSend a link.\nSign as Lee.")

    def handle_request(body):
        system = get_system_text(body)
        is_broken = "Inspect" in system and "Lock the card." not in system
        output_tokens = 900 if "invoices" in system else 800 if "at length" in system else 10
        usage = {"input_tokens": 10, "output_tokens": output_tokens}
        return MockReply("?" if is_broken else get_user_text(body), usage=usage)

    def run_app(input, route):
        return client.messages.create(
            model="claude-haiku-4-5",
            max_tokens=1000,
            system=Path(f"{route}.txt").read_text(),
            messages=[{"role": "user", "content": input}],
        )

    provider.reply_handler = handle_request
    routes = ["billing"] * 10 + ["fraud"] * 6 + ["login"] * 4
    cases = [
        {"id": f"{route}{n}", "input": f"ticket {n}", "expected": f"ticket {n}", "route": route}
        for n, route in enumerate(routes)
    ]
    suite = ek.Suite(cases, run_app, ek.exact(), name="routes")
    suite.accept()
    return suite


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Lock the card.", "Unlock the card."),
        ("Lock the card.", "Always unlock the card."),
        ("Sign as Fay.", "Sign at length."),
    ],
    ids=["broken cases", "call sites change order", "higher cost"],
)
def test_blame_after_affected_check_finds_the_edit_to_one_route(provider, old, new):
    suite = build_routed_app_suite(provider)
    Path("fraud.txt").write_text(Path("fraud.txt").read_text().replace(old, new))
    check = suite.check(affected=True)
    fraud_ids = [f"fraud{n}" for n in range(10, 16)]
    assert (check.verdict, check.affected_case_ids) == ("regressed", fraud_ids)
    request_count = len(provider.requests)
    blame = check.blame()
    assert [(edit.text, edit.before, edit.after) for edit in blame.edits] == [
        ("fraud.txt", old, new)
    ]
    assert blame.explained and blame.causes[0].broken_cases == fraud_ids
    assert len(provider.requests) - request_count == blame.calls == 6
    assert [edit.broken_cases for edit in suite.blame().causes] == [fraud_ids]
