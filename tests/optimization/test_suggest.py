"""Tests of `Iteration.suggest_revision`, which implements the workbench's Suggest action."""

import threading

import pytest
from optimization.routing_suite import (
    ROUTING_PROMPT,
    add_routing_rules,
    build_routing_suite,
    build_ticket_cases,
)

import evalkit as ek


def test_writer_receives_attempt_failures_but_no_duplicate_of_a_holdout_case():
    holdout_duplicate = build_ticket_cases()[20] | {"id": "copy", "split": "dev"}
    iteration = ek.Iteration(build_routing_suite([*build_ticket_cases(), holdout_duplicate]))
    received_ids = []
    edited_prompt = f"Be brief. {ROUTING_PROMPT}"
    iteration.run(edited_prompt, cases="category=invoice")

    def record_and_revise(prompt, failures):
        received_ids.extend(failure["id"] for failure in failures)
        return add_routing_rules(prompt, failures)

    assert (
        iteration.suggest_revision(1, record_and_revise)
        == f"{edited_prompt}Send invoice to billing.\n"
    )
    assert received_ids == [
        case["id"] for case in build_ticket_cases()[20:40] if case["split"] == "dev"
    ]


def test_suggest_raises_without_failures_or_a_usable_proposal():
    iteration = ek.Iteration(build_routing_suite())
    iteration.run(cases="category=refund")
    with pytest.raises(ek.ConfigError, match="no failure"):
        iteration.suggest_revision(1, add_routing_rules)
    iteration.run()
    with pytest.raises(ek.RunStopped, match="It changes nothing"):
        iteration.suggest_revision(2, lambda prompt, failures: prompt)


def test_writer_receives_no_failure_from_a_test_split():
    iteration = ek.Iteration(build_routing_suite(build_ticket_cases(split="test")))
    iteration.run()
    with pytest.raises(ek.ConfigError, match="only dev cases"):
        iteration.suggest_revision(1, add_routing_rules)


def test_suggestion_cancelled_before_start_does_not_call_the_writer():
    iteration = ek.Iteration(build_routing_suite())
    writer_calls = []
    iteration.run()
    launcher = iteration.create_suggestion_launcher(1)
    launcher.cancel()
    with pytest.raises(ek.RunStopped, match="manually"):
        iteration.suggest_revision(
            1, lambda prompt, failures: writer_calls.append(prompt), launcher
        )
    assert writer_calls == []


def test_spend_of_a_cancelled_writer_is_counted(provider):
    iteration = ek.Iteration(build_routing_suite())
    release_event = threading.Event()
    iteration.run()
    launcher = iteration.create_suggestion_launcher(1)

    def call_model_then_cancel(prompt, failures):
        ek.Prompt("claude-haiku-5-5")("A first draft, please.")
        launcher.cancel()
        release_event.wait(60)

    with pytest.raises(ek.RunStopped, match="manually"):
        iteration.suggest_revision(1, call_model_then_cancel, launcher)
    release_event.set()
    assert launcher.spent_usd > 0
