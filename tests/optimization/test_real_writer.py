"""Tests with a small llama.cpp model as the writer. They check integration, not output quality."""

import os

import pytest
from optimization.routing_suite import build_routing_suite, build_ticket_cases

import evalkit as ek

REAL_MODEL_URL = os.environ.get("EVALKIT_REAL_MODEL_URL")
pytestmark = [
    pytest.mark.real_model,
    pytest.mark.skipif(
        not REAL_MODEL_URL, reason="EVALKIT_REAL_MODEL_URL names no llama.cpp server"
    ),
]


def build_writer(max_tokens):
    params = {"temperature": 0, "repeat_penalty": 1.2}
    return ek.Prompt(
        "openai:smollm2", base_url=f"{REAL_MODEL_URL}/v1", max_tokens=max_tokens, params=params
    )


def test_improve_gets_a_usable_proposal_from_a_real_model():
    result = build_routing_suite(build_ticket_cases(6)).improve(build_writer(40), max_calls=100)
    assert result.proposals > len(result.skipped), result.skipped
    assert result.verdict != "unconfirmed", result.reason


@pytest.mark.filterwarnings("ignore:Of .* candidates")
def test_generate_gets_a_candidate_from_a_real_model():
    candidates = build_routing_suite(build_ticket_cases(2)).generate(1, build_writer(300))
    assert list(candidates) == ["keep", "input", "expected", "category", "tags", "notes"]
    assert len(candidates) == 1
