"""The gate refuses a suite whose cases or included files were edited after it read them."""

from pathlib import Path

import pytest

import evalkit as ek


@pytest.fixture
def suite(provider):
    Path("cases.jsonl").write_text('{"input": "a", "expected": "a"}\n')
    Path("prompt.md").write_text('{% include "policy.md" %}')
    Path("policy.md").write_text("Echo.")
    suite = ek.Suite("cases.jsonl", ek.Prompt("claude-haiku-5-5", Path("prompt.md")), ek.exact())
    suite.accept()
    return suite


@pytest.mark.parametrize("name", ["cases.jsonl", "policy.md"])
def test_check_and_accept_name_the_edited_file(suite, name):
    Path(name).write_text('{"input": "b", "expected": "b"}\n')
    assert f"{name} was edited after this suite read it" in suite.check().reasons[0]
    with pytest.raises(ek.BaselineError, match=f"{name} was edited"):
        suite.accept()


def test_suite_is_usable_after_its_own_add(suite):
    suite.add({"input": "b", "expected": "b"})
    assert suite.check().verdict == "pass"


def test_variant_with_its_own_cases_is_unaffected(suite):
    Path("cases.jsonl").write_text('{"input": "b", "expected": "b"}\n')
    variant = suite.variant("inline", cases=[{"input": "a", "expected": "a"}])
    assert variant.check().verdict == "pass"
