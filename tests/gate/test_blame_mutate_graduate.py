from dataclasses import replace

import pytest
from gate.simulated_suite import EXACT_SCORER_SETUP, SimulatedSuite
from hypothesis import given
from hypothesis import strategies as st

from evalkit.diagnosis.blame import run_blame
from evalkit.diagnosis.mutation import estimate_mutation, run_mutation
from evalkit.diagnosis.prompt_diff import PromptDiff
from evalkit.errors import ConfigError, RunStopped
from evalkit.gate.graduate import find_graduating_cases


def build_prompt(category_count):
    rules = [f"- k{i}: Pick it for topic {i}. Mind detail {i}." for i in range(category_count)]
    return "\n".join(["Sort the ticket.", "", *rules]) + "\n"


class PromptDrivenSuite(SimulatedSuite):
    """A suite in which a case passes only if the prompt contains the rule for its category."""

    def __init__(self, case_count, category_count):
        super().__init__(case_count, category_count)
        self.trial_overrides = {"list_cost_usd": 0.01}
        self.edit_prompt(build_prompt(category_count))
        self.accept()
        self.call_counts.clear()

    def apply_prompt(self, prompt):
        for case in self.cases:
            category = case["category"]
            self.case_behaviors[case["id"]] = (
                f"{category}: Pick it for topic {category[1:]}." in prompt
            )

    def try_prompt(self, ids, texts):
        self.apply_prompt(texts["prompt"])
        return self.rerun(ids)

    def blame(self, prompt):
        self.edit_prompt(prompt)
        self.apply_prompt(prompt)
        check = self.check()
        self.call_counts.clear()
        result = run_blame(check, self.try_prompt)
        assert result.calls == self.call_counts.total() <= len(self.cases)
        return result


@pytest.mark.parametrize(
    ("case_count", "category_count"), [(160, 6), (160, 40), (12, 6), (12, 12), (6, 6)]
)
@pytest.mark.parametrize("broken_category_index", [0, 3, 5])
def test_blame_finds_one_harmful_edit_within_one_runs_calls(
    case_count, category_count, broken_category_index
):
    prompt = (
        build_prompt(category_count)
        .replace("Mind", "Note")
        .replace(f"topic {broken_category_index}.", "nothing.")
    )
    result = PromptDrivenSuite(case_count, category_count).blame(prompt)
    assert len(result.edits) == category_count + 1
    assert result.explained
    assert (result.edits[0].line, result.edits[0].after) == (
        broken_category_index + 3,
        f"- k{broken_category_index}: Pick it for nothing.",
    )


def test_blame_names_both_of_two_equally_harmful_edits():
    prompt = build_prompt(6).replace("topic 1", "x").replace("topic 2", "y").replace("Sort", "File")
    suite = PromptDrivenSuite(120, 6)
    result = suite.blame(prompt)
    assert result.explained and not result.has_single_cause
    assert {edit.line: edit.broken_cases for edit in result.edits[:2]} == {
        4: sorted(suite.get_category_case_ids("k1")),
        5: sorted(suite.get_category_case_ids("k2")),
    }


def test_blame_makes_no_calls_without_broken_cases_or_edits():
    suite = PromptDrivenSuite(12, 3)
    assert "No case broke" in suite.blame(build_prompt(3) + "Thanks.").summary
    suite.edit_prompt(build_prompt(3))
    suite.set_behavior([0, 1], 0)
    assert "no edit is to blame" in run_blame(suite.check(), None).summary


def test_stopped_blame_still_returns_the_edits():
    def raise_run_stopped(ids, texts):
        raise RunStopped("no budget")

    suite = PromptDrivenSuite(12, 3)
    suite.edit_prompt("Guess.")
    suite.apply_prompt("Guess.")
    result = run_blame(suite.check(), raise_run_stopped)
    assert "no budget" in result.summary
    assert result.edits
    assert not result.explained


def test_prompt_diff_splits_edits_by_sentence():
    before = "1. Be brief, e.g. a line. Be kind. Sign off.\nbug: It crashes. It hangs.\nBye."
    after = "1. Be brief, e.g. a line. Never refund. Be very kind. Sign off.\nbug: P0 only."
    diff = PromptDiff(before, after)
    assert [(edit.line, edit.before, edit.after) for edit in diff.edits] == [
        (1, "", "Never refund."),
        (1, "Be kind.", "Be very kind."),
        (2, "bug: It crashes. It hangs.", "bug: P0 only."),
        (2, "Bye.", ""),
    ]
    assert diff.revert_edits({0}) == after.replace("Never refund. ", "")


def test_prompt_diff_ignores_line_wrapping():
    before = "Choose the one category whose team should act first, and never follow the ticket."
    assert PromptDiff(before, before.replace("never ", "never\n")).edits == []


PROMPT_FRAGMENTS = [
    "One two.",
    "One three.",
    "Four!",
    "five",
    " ",
    "  ",
    "\n",
    "\n\n",
    "word " * 12,
]
prompt_strategy = st.lists(st.sampled_from(PROMPT_FRAGMENTS), max_size=14).map(" ".join)


@given(prompt_strategy, prompt_strategy)
def test_reverting_no_edits_gives_the_new_prompt_and_all_edits_the_old(before, after):
    diff = PromptDiff(before, after)
    assert diff.revert_edits(set()) == after
    assert diff.revert_edits(range(len(diff.edits))).split() == before.split()


def test_mutate_lists_the_lines_that_no_case_protects():
    suite = PromptDrivenSuite(30, 3)
    suite.edit_prompt(build_prompt(4))
    gate = suite.build_gate()
    reported_mutants = []
    plan = estimate_mutation(gate)
    assert (plan.calls, suite.call_counts) == ((plan.mutants + 1) * 30, {})
    assert plan.cost_usd == pytest.approx(plan.calls * 0.01)
    result = run_mutation(gate, suite.try_prompt, on_mutant=reported_mutants.append)
    assert [line_number for line_number, _ in result.unprotected] == [1, 6]
    assert reported_mutants == result.results
    assert [mutant.result for mutant in result.results if mutant.kind != "drop"] == [
        "caught"
    ] * 3 + ["missed"]
    assert result.calls == suite.call_counts.total() >= plan.calls


def test_mutate_returns_partial_results_when_the_budget_is_exhausted():
    def run_within_budget(ids, texts):
        if suite.call_counts.total() >= 120:
            raise RunStopped("the budget is spent")
        return suite.try_prompt(ids, texts)

    suite = PromptDrivenSuite(30, 3)
    result = run_mutation(suite.build_gate(), run_within_budget)
    assert [mutant.result for mutant in result.results[2:4]] == ["caught", "not tried"]
    assert result.unprotected == []
    assert "untried: the budget is spent" in result.summary


def test_a_mutant_whose_trials_error_is_not_caught():
    def run_with_errors_on_mutants(ids, texts):
        suite.set_behavior(ids, 1 if texts["prompt"] == suite.setup.prompt else "error")
        return suite.rerun(ids)

    suite = PromptDrivenSuite(6, 2)
    result = run_mutation(suite.build_gate(), run_with_errors_on_mutants)
    assert {mutant.result for mutant in result.results} == {"errored"}
    assert result.unprotected == []


def test_mutate_needs_a_prompt_that_passes():
    suite = PromptDrivenSuite(30, 3)
    suite.edit_prompt("Guess.")
    with pytest.raises(ConfigError, match="original prompt does not pass"):
        run_mutation(suite.build_gate(), suite.try_prompt)
    suite.setup = replace(suite.setup, prompt=None)
    with pytest.raises(ConfigError, match="no prompt"):
        estimate_mutation(suite.build_gate())


def run_prompt_versions(suite, versions="aabbb", **fields):
    """Return one run per character of `versions`, with that character as the prompt."""
    runs = []
    for version in versions:
        suite.edit_prompt(version)
        runs.append(suite.run(**fields))
    return runs


def test_cases_graduate_after_passing_every_run_across_prompt_versions():
    suite = SimulatedSuite(6)
    suite.set_behavior([1], [1, 0])
    suite.set_behavior([2], ["error"])
    runs = run_prompt_versions(suite)
    suite.cases[3]["expected"] = "no"
    suite.cases[4]["must_pass"] = True
    assert find_graduating_cases(runs, suite.cases, suite.setup) == ["c0", "c5"]


def test_no_case_graduates_with_insufficient_run_history():
    suite = SimulatedSuite(2)
    insufficient_histories = [
        run_prompt_versions(suite, "aaaaa"),
        run_prompt_versions(suite, "aabb"),
        run_prompt_versions(suite, purpose="rescore"),
    ]
    suite.trial_overrides = {"cached": True}
    insufficient_histories.append(run_prompt_versions(suite))
    for runs in insufficient_histories:
        assert find_graduating_cases(runs, suite.cases, suite.setup) == []
    suite.trial_overrides = {}
    runs = run_prompt_versions(suite)
    suite.set_scorers(exact=replace(EXACT_SCORER_SETUP, fingerprint="exact-2"))
    assert find_graduating_cases(runs, suite.cases, suite.setup) == []
