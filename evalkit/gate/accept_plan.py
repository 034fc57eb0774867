"""What `accept` must measure: which cases, and how many trials of each."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf

from evalkit._utils.text import format_list
from evalkit.errors import BaselineError, RunStopped
from evalkit.gate.absolute_rules import evaluate_max_errors
from evalkit.gate.baseline import Baseline, build_baseline_from_run
from evalkit.gate.baseline_file import read_baseline
from evalkit.gate.baseline_history import Predecessor, find_predecessor, require_own_baseline
from evalkit.gate.evidence import MAX_TRIALS_PER_CASE, Rerun
from evalkit.gate.gate_input import GateInput
from evalkit.records.case_results import CaseResult
from evalkit.records.run import RunRecord
from evalkit.stats.sequential import BASELINE_ERROR_SHARE, compute_rate_variance

DEFAULT_TRIALS = 5
STABLE_CASE_TRIALS = 3  # enough if they agree with each other and with the baseline


@dataclass(frozen=True)
class AcceptPlan:
    """The cases that `accept` measures, and the results that it compares them with.

    Attributes:
        suite: The suite.
        ids: Ids of the cases to measure. There may be none.
        previous: The suite's baseline, if it has one.
        predecessor: Otherwise the baseline that it had before it was renamed or deleted.
        replayed_ids: Ids of the cases that only repeat their recorded trials.
        same_output_ids: Ids of the cases whose task reproduces its recorded outputs.
        trial_limits: The most trials that a case may get, by id, if it has such a limit.
    """

    suite: GateInput
    ids: list[str]
    previous: Baseline | None
    predecessor: Predecessor | None = None
    replayed_ids: frozenset[str] = frozenset()
    same_output_ids: frozenset[str] = frozenset()
    trial_limits: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def stable_cases(self) -> dict[str, CaseResult]:
        """The previous results of the unedited cases whose trials all had the same verdicts."""
        if (previous := self.previous) is None:
            return {}
        edited_ids = previous.find_edited_cases(self.suite.cases, self.suite.setup)
        cases = (previous.cases[key] for key in self.ids if key in previous.cases)
        return {
            case.id: case
            for case in cases
            if case.is_consistent_with(case) and case.id not in edited_ids
        }

    @property
    def repetitions(self) -> int:
        """The number of trials per case to start with."""
        return STABLE_CASE_TRIALS if 2 * len(self.stable_cases) > len(self.ids) else DEFAULT_TRIALS


def plan_accept(suite: GateInput, measure_all: bool = False) -> AcceptPlan:
    """Select the cases to measure.

    An unchanged `Prompt` keeps the results of its unchanged cases, unless `measure_all` is set. Any
    other task can change in ways that no fingerprint shows, so all of its cases are selected.

    Raises:
        BaselineError: If the selected cases and scorers would leave the baseline inconsistent.
    """
    previous = read_baseline(suite.path)
    require_own_baseline(suite)
    if previous is None:
        return AcceptPlan(suite, list(suite.selected_scorer_names), None, find_predecessor(suite))
    setup, case_ids = suite.selected_setup, set(suite.selected_scorer_names)
    recorded_scorers = previous.setup.scorers.keys() & suite.setup.scorers.keys()
    if omitted_scorers := sorted(recorded_scorers - setup.scorers.keys()):
        raise BaselineError(
            "Accepting only some scorers would erase the baseline of "
            f"{format_list(omitted_scorers)}. Accept without --scorers; `check --scorers` can "
            "then use any part of it."
        )
    changed_scorers = previous.setup.diff_scorers(setup)
    if changed_scorers and (suite.scorer_names_by_case.keys() - case_ids) & previous.cases.keys():
        raise BaselineError(
            f"The scorers changed ({format_list(list(changed_scorers))}), so the cases that --only "
            "leaves out would keep results that no longer apply. Accept without --only."
        )
    if (
        is_same_prompt(previous, suite)
        and previous.has_scores
        and not (changed_scorers or measure_all)
    ):
        current_ids = {key for key, case in previous.cases.items() if case.trials and not case.task}
        case_ids -= current_ids - previous.find_edited_cases(suite.cases, setup).keys()
    return AcceptPlan(
        suite, [key for key in suite.selected_scorer_names if key in case_ids], previous
    )


def is_same_prompt(baseline: Baseline, suite: GateInput) -> bool:
    """Return whether the task is the same `Prompt` that `baseline` was measured with."""
    return suite.setup.kind == "prompt" and baseline.setup.fingerprint == suite.setup.fingerprint


def add_repetitions(plan: AcceptPlan, run: RunRecord, results: Baseline, rerun: Rerun) -> Baseline:
    """Add trials until the results are precise enough to be a baseline, and return them.

    Each case that is not stable gets `DEFAULT_TRIALS`. Then rounds are added until the pass rate's
    standard error suits `detectable_drop`, or `max_trials` or the budget is reached.

    Raises:
        BaselineError: If the added trials have more errors per round than `max_errors` allows.
    """
    trials = list(run.trials)
    counts = {key: (case.passed, case.trials) for key, case in results.cases.items() if case.trials}

    def add_trials(target_counts: dict[str, int]) -> None:
        """Run each case until it has its target number of trials, or its limit."""
        case_ids = [
            key
            for key, target in target_counts.items()
            for _ in range(counts[key][1], min(target, plan.trial_limits.get(key, target)))
        ]
        new_trials = rerun(case_ids) if case_ids else []
        trials.extend(new_trials)
        if (max_errors := plan.suite.rules.max_errors) is not None:
            round_count = max(Counter(case_ids).values(), default=1)
            outcome = evaluate_max_errors(new_trials, max_errors * round_count)
            if outcome.status != "passed":
                raise BaselineError(f"Nothing was written. In an added round, {outcome.message}")
        for trial in new_trials:
            passed_count, trial_count = counts[trial.case_id]
            if trial.status != "error":
                counts[trial.case_id] = passed_count + (trial.status == "pass"), trial_count + 1

    stable_ids = {
        key
        for key, case in plan.stable_cases.items()
        if case.is_consistent_with(results.cases[key])
    }
    add_trials(dict.fromkeys((key for key in counts if key not in stable_ids), DEFAULT_TRIALS))
    max_trials = plan.suite.rules.max_trials or inf
    with suppress(RunStopped):  # a baseline with fewer rounds is valid
        for _ in range(DEFAULT_TRIALS, MAX_TRIALS_PER_CASE):
            if (
                _is_precise_enough(counts.values(), plan.suite)
                or len(trials) + len(counts) > max_trials
            ):
                break
            add_trials({key: trial_count + 1 for key, (_, trial_count) in counts.items()})
    if len(trials) == len(run.trials):
        return results
    return build_baseline_from_run(replace(run, trials=trials))


def _is_precise_enough(counts: Collection[tuple[int, int]], suite: GateInput) -> bool:
    """Return whether cases with these passes and trials add at most their share of the variance."""
    if (margin := suite.rules.drop_margin) is None or not counts:
        return True
    measured_share = len(counts) / len(suite.cases)
    return measured_share * compute_rate_variance(counts) <= (BASELINE_ERROR_SHARE * margin) ** 2
