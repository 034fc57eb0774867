"""The GEPA search for a better prompt, followed by the reversal of its unnecessary edits."""

from collections.abc import Sequence
from contextlib import suppress
from math import sqrt
from types import SimpleNamespace
from typing import Any

from evalkit.cases import Case
from evalkit.diagnosis.prompt_diff import PromptDiff
from evalkit.errors import ConfigError, RunStopped
from evalkit.optimization.holdout import shuffle_stratified
from evalkit.optimization.launcher import TrackingLauncher
from evalkit.optimization.proposals import Proposer, build_failure_example
from evalkit.records.case_results import CaseResult
from evalkit.records.run import group_by_case

MAX_SEARCH_ITERATIONS = 40  # each makes at most one call to the writer
_MAX_ITERATIONS_WITHOUT_GAIN = 10
_MAX_MINIBATCH_SIZE = 40  # GEPA's default of 3 cannot distinguish a gain from noise
_VALIDATION_ROUNDS = 20  # the validation set is sized so that `max_calls` covers this many rounds
_SEARCH_CALL_FRACTION = 0.75  # of `max_calls`; the remainder is for reverting edits
_REVERT_BATCH_SIZE = 8  # small, because one failed case can be enough to keep an edit


class _StopSearch(BaseException):
    """Ends the search. Not an Exception, which GEPA would catch before calling the writer again."""


class PromptSearch:
    """A search for a prompt that passes more dev cases. Implements GEPA's adapter protocol.

    Attributes:
        initial_prompt: The task's prompt.
        best_prompt: The best prompt so far, and after minimization that prompt without its
            unnecessary edits. It stays valid if the search is interrupted.
        trial_count: Number of trials so far, which never exceeds `max_calls`.
        is_minimized: Whether the reversal of unnecessary edits ran to completion.
        dev_gain_note: A sentence on the gain on the validation cases before minimization, or "".
    """

    def __init__(
        self,
        launcher: TrackingLauncher,
        proposer: Proposer,
        dev_cases: list[Case],
        max_calls: int,
        seed: int,
    ) -> None:
        self.initial_prompt = launcher.plan.task.prompt or ""
        self.best_prompt = self.initial_prompt
        self.trial_count = 0
        self.is_minimized = False
        self.dev_gain_note = ""
        self._launcher = launcher
        self._proposer = proposer
        self._seed = seed
        self._max_calls = max_calls
        self._trial_limit = _SEARCH_CALL_FRACTION * max_calls
        self._result_cache: dict[tuple[str, int], dict[str, CaseResult]] = {}

        cases = shuffle_stratified(dev_cases, seed)
        validation_size = max_calls // (_VALIDATION_ROUNDS * launcher.plan.repetitions)
        self._validation_cases = cases[:validation_size]
        # If there are enough cases, the writer never sees those that rank its proposals.
        has_enough_cases = len(cases) > 2 * validation_size
        self._training_cases = cases[validation_size:] if has_enough_cases else cases
        self._minibatch_size = min(_MAX_MINIBATCH_SIZE, validation_size, len(self._training_cases))

    def run(self) -> None:
        """Search, and then revert unnecessary edits. The result is in `best_prompt`.

        Raises:
            RunStopped: If every case errors with the initial prompt, or the run is stopped.
        """
        import gepa

        initial_results = self._run_cases(self.initial_prompt, self._validation_cases)
        if not any(result.trials for result in initial_results):
            first_error = initial_results[0].failure_reason
            raise RunStopped(f"Every case errored with the current prompt: {first_error}")
        stop_callbacks: list[Any] = [
            gepa.NoImprovementStopper(_MAX_ITERATIONS_WITHOUT_GAIN),  # type: ignore[attr-defined]
            lambda state: state.i + 1 >= MAX_SEARCH_ITERATIONS,
        ]
        try:
            gepa.optimize(  # type: ignore[attr-defined]
                {"prompt": self.initial_prompt},
                self._training_cases,
                self._validation_cases,
                adapter=self,  # type: ignore[arg-type]
                candidate_selection_strategy="current_best",
                reflection_minibatch_size=self._minibatch_size,
                stop_callbacks=stop_callbacks,
                logger=SimpleNamespace(log=lambda message: None),
                seed=self._seed,
            )
        except _StopSearch as stop:
            if stop.__cause__:
                raise stop.__cause__ from None
        self._trial_limit = self._max_calls
        with suppress(_StopSearch):
            self._revert_unnecessary_edits()
            self.is_minimized = True

    def evaluate(self, batch: list[Case], candidate: Any, capture_traces: bool = False) -> Any:
        """Score a candidate prompt on `batch` for GEPA, and keep track of the best prompt."""
        from gepa.core.adapter import EvaluationBatch

        prompt = candidate["prompt"]
        results = self._run_cases(prompt, batch)
        if batch == self._validation_cases:
            self._update_best_prompt(prompt)
        trajectories = list(zip(batch, results, strict=True))
        return EvaluationBatch(results, list(map(_compute_pass_rate, results)), trajectories)

    def make_reflective_dataset(self, candidate: Any, eval_batch: Any, components: Any) -> Any:
        """Return to GEPA one failure example for each distinct case that did not pass."""
        failure_by_id = {
            case["id"]: build_failure_example(case, result)
            for case, result in eval_batch.trajectories
            if result.failure_reason
        }
        return {"prompt": list(failure_by_id.values())}

    def propose_new_texts(self, candidate: Any, dataset: Any, components: Any) -> Any:
        """Return to GEPA the writer's revision, or the same prompt if there is no usable one."""
        prompt = candidate["prompt"]
        failures = dataset["prompt"]
        try:
            proposal = self._proposer.propose_prompt(prompt, failures) if failures else None
        except Exception as error:
            raise _StopSearch from error
        return {"prompt": proposal or prompt}

    def _update_best_prompt(self, prompt: str) -> None:
        """Make `prompt` the best prompt if it passes more validation cases than the current one."""
        cases = self._validation_cases
        pass_count = self._count_passes(prompt, cases)
        if pass_count > self._count_passes(self.best_prompt, cases):
            initial_rate = self._count_passes(self.initial_prompt, cases) / len(cases)
            self.best_prompt = prompt
            self.dev_gain_note = (
                "The dev cases, which overestimate the gain, went from "
                f"{initial_rate:.0%} to {pass_count / len(cases):.0%}."
            )

    def _run_cases(
        self, prompt: str, cases: Sequence[Case], sample_index: int = 0
    ) -> list[CaseResult]:
        """Return each case's result. A case runs only once per `prompt` and `sample_index`.

        Raises:
            _StopSearch: If the new trials would exceed the trial limit.
        """
        plan = self._launcher.plan
        result_by_id = self._result_cache.setdefault((prompt, sample_index), {})
        pending_by_id = {case["id"]: case for case in cases if case["id"] not in result_by_id}
        if pending_by_id:
            if self.trial_count + len(pending_by_id) * plan.repetitions > self._trial_limit:
                raise _StopSearch
            title = f"search at {self.trial_count:,} of {self._max_calls:,}"
            trials = self._launcher.run_trials(prompt, pending_by_id.values(), sample_index, title)
            self.trial_count += len(trials)
            for case_id, case_trials in group_by_case(trials).items():
                result_by_id[case_id] = CaseResult.from_trials(case_trials, plan.vote)
        return [result_by_id[case["id"]] for case in cases]

    def _count_passes(self, prompt: str, cases: Sequence[Case], sample_index: int = 0) -> float:
        """Return the sum of the cases' pass rates, running the cases if necessary."""
        return sum(map(_compute_pass_rate, self._run_cases(prompt, cases, sample_index)))

    def _revert_unnecessary_edits(self) -> None:
        """Revert, by bisection, the edits of `best_prompt` that no passing case depends on."""
        full_prompt = self.best_prompt
        diff = PromptDiff(self.initial_prompt, full_prompt)
        if len(diff.edits) < 2:
            return
        cases = [case for case in self._validation_cases if self._count_passes(full_prompt, [case])]
        # The cases that the edits fixed come first, since they are the most likely to fail.
        cases.sort(key=lambda case: self._count_passes(self.initial_prompt, [case]))
        # Some passed by chance. A second sample of the same prompt measures how many.
        chance_failures = len(cases) - self._count_passes(full_prompt, cases, sample_index=1)
        max_failures = chance_failures + sqrt(chance_failures)
        reverted_indexes: list[int] = []
        pending_groups = _split_in_half(list(range(len(diff.edits))))
        while pending_groups:
            group = pending_groups.pop(0)
            prompt = diff.revert_edits(reverted_indexes + group)
            if self._is_acceptable(prompt, cases, max_failures):
                self.best_prompt = prompt
                reverted_indexes += group
            elif len(group) > 1:
                pending_groups += _split_in_half(group)

    def _is_acceptable(self, prompt: str, cases: list[Case], max_failures: float) -> bool:
        """Return whether `prompt` is valid, and fails at most `max_failures` of `cases`.

        The cases run in small batches, and no more are run once the limit is exceeded.
        """
        try:
            self._proposer.validate_proposal(prompt, self.initial_prompt)
        except ConfigError:  # such as an {% if %} whose {% endif %} was reverted
            return False
        for start in range(0, len(cases), _REVERT_BATCH_SIZE):
            prefix = cases[: start + _REVERT_BATCH_SIZE]  # the earlier batches are cached
            if len(prefix) - self._count_passes(prompt, prefix, sample_index=1) > max_failures:
                return False
        return True


def _compute_pass_rate(result: CaseResult) -> float:
    """Return a case's pass rate, with errors as failures: a prompt can cause a truncated reply."""
    return result.passed / (result.trials + result.errors)


def _split_in_half(indexes: list[int]) -> list[list[int]]:
    middle = len(indexes) // 2
    return [indexes[:middle], indexes[middle:]]
