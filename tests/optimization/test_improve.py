"""Tests of `Suite.improve` with a Python function as the writer."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from optimization.routing_suite import (
    ROUTING_PROMPT,
    add_routing_rules,
    build_routing_suite,
    build_ticket_cases,
    route_ticket,
)
from scipy.stats import binomtest

import evalkit as ek
from evalkit.optimization.confirmation import compute_min_fixed_cases, compute_significance_level
from evalkit.optimization.holdout import shuffle_stratified

MISSING_RULES = "Send invoice to billing.\nSend password to login.\n"


def test_real_improvement_is_confirmed_on_the_holdout():
    result = build_routing_suite().improve(writer=add_routing_rules)
    assert (result.improved, result.prompt) == (True, ROUTING_PROMPT + MISSING_RULES)
    assert list(result.comparison.variants.pass_rate) == [0.5, 1.0]
    holdout_ids = {case["id"] for case in build_ticket_cases() if case["split"] == "holdout"}
    assert set(result.comparison.cases.case_id) == holdout_ids
    assert f"p = {binomtest(12, 12).pvalue:.2g}" in result.reason
    assert repr(result).startswith("Improved. On 24 holdout cases")
    assert "   5 + Send password to login." in repr(result)


def test_failure_record_contains_the_case_columns_output_and_reason():
    received_failures = []
    build_routing_suite().improve(
        writer=lambda prompt, failures: received_failures.extend(failures)
    )
    case = next(case for case in build_ticket_cases() if case["id"] == received_failures[0]["id"])
    assert received_failures[0] == case | {"output": "other", "why": received_failures[0]["why"]}
    assert received_failures[0]["why"].startswith("exact: ")


def test_no_holdout_text_reaches_the_writer():
    holdout_text = (
        "The parcel that your driver left behind our bins was soaked, so reset my password"
    )
    copies = [
        holdout_text,
        holdout_text.upper(),
        f"Hi. {holdout_text}",
        f"Fwd from a customer of ours: {holdout_text}",
    ]
    extra_cases = [{"input": holdout_text, "expected": "login", "split": "holdout"}]
    extra_cases += [{"input": text, "expected": "lost"} for text in copies]
    extra_cases += [
        {"input": "Another password", "expected": "login", "notes": f"As in '{holdout_text}'"}
    ]
    cases = build_ticket_cases() + [case | {"category": "password"} for case in extra_cases]
    writer_inputs = []

    def record_and_revise(prompt, failures):
        writer_inputs.append(json.dumps([prompt, failures]).lower())
        return f"{prompt}Try {len(writer_inputs)}.\n"

    result = build_routing_suite(cases).improve(writer=record_and_revise)
    assert len(writer_inputs) == 10
    assert "ticket 2003 " in writer_inputs[0] + writer_inputs[1]
    for case in (case for case in cases if case.get("split") == "holdout"):
        assert case["input"].lower() not in "".join(writer_inputs)
    assert "5 cases took no part" in result.notes[0]


@pytest.mark.parametrize("split_name", ["test", "Validation", "eval-2"])
@pytest.mark.parametrize("has_holdout", [True, False])
def test_no_case_of_another_split_reaches_the_writer_or_the_search(split_name, has_holdout):
    splits = ["holdout" if has_holdout else split_name, split_name, "train", None]
    cases = [case | {"split": splits[n % 4]} for n, case in enumerate(build_ticket_cases())]
    cases.append(cases[21] | {"id": "copy", "split": "dev"})
    writer_case_ids = set()
    task_case_ids = []

    def record_and_revise(prompt, failures):
        writer_case_ids.update(failure["id"] for failure in failures)
        return add_routing_rules(prompt, failures)

    def record_and_route(id, input, prompt):
        task_case_ids.append(id)
        return route_ticket(input, prompt)

    result = build_routing_suite(cases, record_and_route).improve(writer=record_and_revise)
    assert result.improved
    dev_ids = {case["id"] for case in cases if case["split"] in ("train", None)}
    assert writer_case_ids and writer_case_ids <= set(task_case_ids[: result.calls]) == dev_ids
    assert set(result.comparison.cases.case_id) == {
        case["id"] for case in cases if case["split"] == splits[0]
    }
    assert f"`{split_name.lower()}`" in result.notes[0]
    assert result.notes[1].startswith("1 case took no part")


def test_holdout_is_not_used_to_select_the_best_prompt():
    """The holdout runs after the search, on two prompts. The gate then retries flipped cases."""
    calls = []

    def record_and_route(input, prompt, split):
        calls.append((split, prompt))
        return route_ticket(input, prompt)

    result = build_routing_suite(task=record_and_route).improve(writer=add_routing_rules)
    assert {split for split, _ in calls[: result.calls]} == {"dev"}
    holdout_call_counts = Counter(prompt for split, prompt in calls if split == "holdout")
    assert (set(holdout_call_counts), holdout_call_counts[ROUTING_PROMPT]) == (
        {ROUTING_PROMPT, result.prompt},
        24,
    )


def test_sampled_holdout_is_stratified_and_independent_of_the_seed():
    cases = [case | {"split": None} for case in build_ticket_cases()]
    first_result, second_result = (
        build_routing_suite(cases).improve(writer=add_routing_rules, seed=seed) for seed in (0, 1)
    )
    assert "24 cases were drawn" in first_result.notes[0]
    assert set(first_result.comparison.cases.category.value_counts()) == {6}
    assert set(first_result.comparison.cases.case_id) == set(second_result.comparison.cases.case_id)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.floats(0, 1), st.integers())
def test_every_prefix_of_a_stratified_shuffle_is_proportional(sizes, prefix_fraction, seed):
    cases = [{"id": f"{c}-{n}", "category": c} for c, size in enumerate(sizes) for n in range(size)]
    prefix_counts = Counter(
        c["category"] for c in shuffle_stratified(cases, seed)[: int(prefix_fraction * len(cases))]
    )
    # Some common sampling rate matches every category's count to within half a case.
    assert max((prefix_counts[c] - 0.5) / size for c, size in enumerate(sizes)) <= min(
        (prefix_counts[c] + 0.5) / size for c, size in enumerate(sizes)
    )


def test_memorizing_dev_cases_in_the_prompt_is_not_an_improvement():
    def route_with_memorization(input, prompt, expected):
        return expected if f"{input}." in prompt else route_ticket(input, prompt)

    result = build_routing_suite(task=route_with_memorization).improve(
        writer=lambda prompt, failures: (
            prompt + "".join(f"{failure['input']}.\n" for failure in failures)
        )
    )
    assert (result.verdict, result.comparison.variants.difference[1]) == ("no clear gain", 0)
    assert "It quotes 28 dev cases" in repr(result)


def test_improvement_that_regresses_a_category_is_rejected():
    cases = [
        case
        for case in build_ticket_cases(40)
        if case["category"] != "crash" or case["id"] < "crash-14"
    ]
    prompt_without_crash_rule = ROUTING_PROMPT.replace("Send crash to bug.\n", "") + MISSING_RULES

    def route_with_tradeoff(input, prompt):
        return route_ticket(input, prompt_without_crash_rule if "password" in prompt else prompt)

    result = build_routing_suite(cases, route_with_tradeoff).improve(writer=add_routing_rules)
    assert result.comparison.variants.p[1] < 0.001
    assert (result.improved, result.verdict) == (False, "regressed")
    assert "Category crash" in result.reason
    with pytest.raises(ek.ConfigError, match="Only an improved prompt"):
        result.save()


@pytest.mark.parametrize(
    ("case_overrides", "expected_text"),
    [({"must_pass": True}, "must_pass"), ({"category": "rare"}, "rare")],
)
def test_regression_outside_the_holdout_is_rejected(case_overrides, expected_text):
    cases = [
        *build_ticket_cases(),
        {"input": "An odd password", "expected": "other", "category": "refund"},
    ]
    cases[-1] |= case_overrides
    result = build_routing_suite(cases).improve(
        writer=lambda prompt, _: ROUTING_PROMPT + MISSING_RULES
    )
    assert result.verdict == "regressed"
    assert expected_text in result.reason


def test_improvement_that_regresses_one_scorer_is_rejected():
    def route_with_uppercase_output(input, prompt):
        is_uppercase = "password" in prompt and "invoice" in input
        return "OTHER" if is_uppercase else route_ticket(input, prompt)

    def is_lowercase(output):
        return output.islower()

    result = build_routing_suite(
        task=route_with_uppercase_output, scorers=[ek.exact(), is_lowercase]
    ).improve(writer=lambda prompt, _: ROUTING_PROMPT + "Send password to login.\n")
    assert result.verdict == "regressed"
    assert "under is_lowercase" in result.reason


def test_min_pass_rate_that_the_original_prompt_also_misses_does_not_block():
    suite = build_routing_suite(gate={"min_pass_rate": 0.9})
    assert suite.improve(
        writer=lambda prompt, _: ROUTING_PROMPT + "Send password to login.\n"
    ).improved


def test_ineffective_edits_are_pruned_but_a_compensating_edit_is_kept():
    def add_rules_and_filler(prompt, failures):
        added_rules = (
            "Send password to login. Send crash to login.\nBe kind.\nSend invoice to billing.\n"
        )
        return f"Think hard. {prompt}{added_rules}Take a breath. Be brief.\n"

    def misroute_unless_brief(input, prompt):
        is_misrouted = "invoice to" in prompt and "brief" not in prompt and "refund" in input
        return "other" if is_misrouted else route_ticket(input, prompt)

    result = build_routing_suite(task=misroute_unless_brief).improve(
        writer=lambda prompt, failures: add_rules_and_filler(ROUTING_PROMPT, failures)
    )
    expected_edits = ["Send password to login.", "Send invoice to billing.", "Be brief."]
    assert [edit.after for edit in result.edits] == expected_edits
    assert result.improved


def test_holdout_errors_make_the_verdict_unconfirmed():
    def raise_on_one_holdout_case(input, prompt, id):
        if "password" in prompt and id == "crash-1":
            raise ValueError("no")
        return route_ticket(input, prompt)

    result = build_routing_suite(task=raise_on_one_holdout_case).improve(writer=add_routing_rules)
    assert result.verdict == "unconfirmed"
    assert "errored" in result.reason


def test_tolerated_errors_count_against_the_new_prompt():
    def raise_on_holdout_categories(input, prompt, split, category):
        if "password" in prompt and split == "holdout" and category in ("crash", "refund"):
            raise ValueError("no")
        return route_ticket(input, prompt)

    result = build_routing_suite(
        task=raise_on_holdout_categories, gate={"max_errors": None}
    ).improve(writer=add_routing_rules)
    assert result.verdict == "no clear gain"


def test_writer_is_not_called_when_every_trial_errors():
    result = build_routing_suite(task=lambda input, prompt: 1 / 0).improve(writer=add_routing_rules)
    assert (result.verdict, result.proposals) == ("unconfirmed", 0)
    assert "ZeroDivisionError" in result.reason


def test_too_small_suite_is_reported_before_any_call():
    result = build_routing_suite(
        build_ticket_cases(1) + build_ticket_cases(5)[3:5], lambda input, prompt: 1 / 0
    ).improve(add_routing_rules)
    assert (result.verdict, result.calls) == ("too small", 0)
    assert repr(result).startswith("The suite is too small to tell.")


def test_holdout_with_too_few_failures_is_reported_as_too_small():
    result = build_routing_suite(
        build_ticket_cases(10), prompt=ROUTING_PROMPT + "Send invoice to billing.\n"
    ).improve(add_routing_rules)
    assert result.verdict == "too small"
    assert "It takes 6 fixed cases to show a gain, and the current prompt fails 3" in result.reason


def test_copies_of_one_holdout_case_count_once():
    copies = [{"input": "Lost my password", "expected": "login", "split": "holdout"}] * 9
    cases = [case for case in build_ticket_cases() if case["category"] != "invoice"]
    cases = [case for case in cases if case["category"] != "password" or case["split"] == "dev"]
    assert (
        build_routing_suite(cases + copies).improve(writer=add_routing_rules).verdict == "too small"
    )


def test_each_reuse_of_a_holdout_requires_more_evidence():
    def run_improve(rule_prefix):
        return build_routing_suite().improve(
            lambda prompt, _: f"{ROUTING_PROMPT}{rule_prefix} Send password to login.\n"
        )

    assert run_improve("Now:").improved
    assert run_improve("Now:").improved  # the same prompt does not count as a new test
    second_result = run_improve("Then:")
    assert not second_result.improved
    assert "has had 2 tests" in second_result.notes[0]


def test_significance_levels_sum_to_a_five_percent_false_positive_rate():
    assert sum(
        compute_significance_level(test_number) / 2 for test_number in range(1, 10_000)
    ) == pytest.approx(0.05, abs=1e-4)
    for test_number in (1, 2, 5, 40):
        min_fixed_count = compute_min_fixed_cases(test_number)
        assert binomtest(min_fixed_count, min_fixed_count).pvalue <= compute_significance_level(
            test_number
        )
        assert binomtest(
            min_fixed_count - 1, min_fixed_count - 1
        ).pvalue > compute_significance_level(test_number)


def test_random_gain_on_dev_cases_is_not_an_improvement():
    def answer_randomly(input, prompt, expected):
        return expected if random.Random(input + prompt).random() < 0.6 else "other"

    results = [
        build_routing_suite(task=answer_randomly, name=f"s{n}").improve(
            lambda prompt, failures, n=n: f"{prompt}Mind {failures[0]['id']} {n}.\n", max_calls=800
        )
        for n in range(3)
    ]
    assert sum(result.prompt != ROUTING_PROMPT for result in results) >= 2
    assert not any(result.improved for result in results)


@pytest.mark.parametrize("repetitions", [1, 3])
def test_search_respects_max_calls(repetitions):
    calls = []

    def answer_randomly(input, prompt, expected, split):
        calls.append(split)
        return expected if random.Random(input + prompt).random() < 0.5 else "other"

    result = build_routing_suite(task=answer_randomly, repetitions=repetitions).improve(
        lambda prompt, failures: f"{prompt}Mind {len(calls)}.\n", max_calls=300
    )
    assert 50 < result.calls == calls.count("dev") <= 300


@pytest.mark.parametrize(
    ("proposal", "expected_reason"),
    [
        (None, "It has no text"),
        (" \n", "It has no text"),
        (f"{ROUTING_PROMPT} For  {{shop}}.", "It changes nothing"),
        (ROUTING_PROMPT + MISSING_RULES, "It adds or drops {shop}"),
        (f"{ROUTING_PROMPT}For {{shop}}. Say {{expected}}.", "It adds or drops {expected}"),
    ],
)
def test_an_unusable_proposal_is_skipped_and_counted(proposal, expected_reason):
    result = build_routing_suite(prompt=f"{ROUTING_PROMPT}For {{shop}}.\n").improve(
        writer=lambda *_: proposal
    )
    assert (result.verdict, result.prompt, result.comparison) == (
        "no clear gain",
        result.original,
        None,
    )
    assert result.skipped == [f"{expected_reason}."] * result.proposals
    assert "10 proposals, 10 unusable" in repr(result)


@pytest.mark.parametrize("interrupted_stage", ["writer", "search", "holdout"])
def test_keyboard_interrupt_returns_the_best_prompt_as_unconfirmed(interrupted_stage):
    def add_one_rule(prompt, failures):
        if interrupted_stage == "writer" and prompt != ROUTING_PROMPT:
            raise KeyboardInterrupt
        return add_routing_rules(prompt, failures[:1])

    def route_or_interrupt(input, prompt, split):
        if split == interrupted_stage or (
            interrupted_stage == "search" and prompt.count("Send") == 4
        ):
            raise KeyboardInterrupt
        return route_ticket(input, prompt)

    result = build_routing_suite(task=route_or_interrupt).improve(writer=add_one_rule)
    assert (result.verdict, result.reason) == ("unconfirmed", "It was stopped manually.")
    assert result.prompt.count("Send") == (4 if interrupted_stage == "holdout" else 3)


def test_prompt_file_is_written_only_by_save_and_keeps_its_line_endings():
    prompt_file = Path("prompt.md")
    original_bytes = ROUTING_PROMPT.replace("\n", "\r\n").encode()
    prompt_file.write_bytes(original_bytes)
    result = build_routing_suite(prompt=prompt_file).improve(writer=add_routing_rules)
    assert prompt_file.read_bytes() == original_bytes
    result.save()
    assert (
        prompt_file.read_bytes() == (ROUTING_PROMPT + MISSING_RULES).replace("\n", "\r\n").encode()
    )
    prompt_file.write_text("Someone's edit")
    with pytest.raises(ek.DataError, match="was edited"):
        result.save()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"writer": None}, "Name a model"),
        ({"max_calls": 5}, "at least 100"),
        ({"only": "crash-1"}, "does not apply"),
    ],
)
def test_invalid_options_or_a_task_without_a_prompt_raise_config_error(options, message):
    with pytest.raises(ek.ConfigError, match=message):
        build_routing_suite().improve(**{"writer": add_routing_rules} | options)
    with pytest.raises(ek.ConfigError, match="no prompt"):
        ek.Suite(build_ticket_cases(), lambda input: input, [ek.exact()]).improve(add_routing_rules)
