"""Tests of the bundled example suite, with real local inference."""

import json
import re

from provider import get_user_text

import evalkit as ek

HARMLESS_EDITS = {
    "Charges, invoices, receipts": "Charges, receipts, invoices",
    "cannot sign in": "can't sign in",
    "missing, duplicated or": "duplicated, missing or",
    "shared and protected": "shared, and protected",
    "that the customer would like": "which the customer would like",
}


def test_every_case_matches_the_committed_baseline(examples):
    check = ek.Suite.load(examples / "support-triage").check()
    assert check, check
    assert set(check.comparison.cases.change) == {"same"}


def test_the_edited_prompt_is_blocked_with_its_category_and_cases_named(examples, evalkit):
    suite_directory = examples / "support-triage"
    prompt_path = suite_directory / "prompt-edited.md"
    result = evalkit("check", suite_directory, "--prompt", prompt_path, "--verbose")
    assert result.exit_code == 1
    assert "Category bug fell" in result.stdout
    assert len(re.findall(r"^t\d+ +broken +bug ", result.stdout, re.MULTILINE)) == 19


def test_blame_finds_the_harmful_edit_among_five_harmless_ones(examples, evalkit):
    suite_directory = examples / "support-triage"
    prompt = (suite_directory / "prompt-edited.md").read_text()
    for old, new in HARMLESS_EDITS.items():
        prompt = prompt.replace(old, new)
    (suite_directory / "prompt.md").write_text(prompt)
    assert evalkit("check", suite_directory).exit_code == 1
    blame = json.loads(evalkit("blame", suite_directory, "--json").stdout)
    assert (len(blame["edits"]), blame["explained"]) == (6, True)
    assert "P0 and P1" in blame["edits"][0]["after"]
    assert blame["calls"] <= 175
    assert len(ek.list_runs()) == 1


def test_the_claude_suite_runs_through_the_real_sdk(examples, provider):
    suite = ek.Suite.load(examples / "support-triage" / "claude.yaml")
    category_by_input = suite.cases.set_index("input").expected_category
    provider.reply_handler = lambda body: {
        "category": category_by_input[get_user_text(body)].title()
    }
    totals = suite.run().totals
    assert (totals["passed"], totals["errors"]) == (175, 0)
    assert totals["cost_usd"] > 0
