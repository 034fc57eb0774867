"""The gate refuses a suite whose prompt file was edited after the suite read it."""

from pathlib import Path

import pytest

import evalkit as ek

PROMPT_FILE = Path("prompt.md")


def build_suite():
    cases = [{"input": f"case {index}", "expected": "yes"} for index in range(10)]
    return ek.Suite(cases, ek.Function(lambda prompt: prompt, prompt=PROMPT_FILE), ek.exact())


@pytest.fixture
def outdated_suite():
    PROMPT_FILE.write_text("yes")
    suite = build_suite()
    suite.accept()
    PROMPT_FILE.write_text("no")
    return suite


def test_check_is_invalid_until_the_suite_is_created_again(outdated_suite):
    check = outdated_suite.check()
    assert check.verdict == "invalid"
    assert "prompt.md was edited after this suite read it" in check.reasons[0]
    assert build_suite().check().verdict == "regressed"


def test_accept_raises(outdated_suite):
    with pytest.raises(ek.BaselineError, match=r"prompt\.md was edited"):
        outdated_suite.accept(all=True)


def test_a_variant_with_its_own_prompt_is_unaffected(outdated_suite):
    assert outdated_suite.variant("inline", prompt="yes").check().verdict == "pass"
