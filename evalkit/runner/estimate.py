"""Estimation of a run's model calls and cost, without sending a request."""

from contextlib import suppress
from dataclasses import dataclass

from evalkit._utils.text import to_text
from evalkit.cases import Case
from evalkit.cases.attachment import resolve_case_attachments
from evalkit.pipeline.prompt_adapter import encode_prompt
from evalkit.pipeline.request import TrialState, get_max_tokens
from evalkit.pipeline.stages.cache import compute_cache_key
from evalkit.providers.answers import InvalidResponseError, extract_answer
from evalkit.providers.media import estimate_media_tokens
from evalkit.providers.messages import Usage
from evalkit.records.run import format_case_input
from evalkit.runner.launch import Launcher
from evalkit.scorers.judge import Judge
from evalkit.storage.history import list_stored_runs
from evalkit.storage.store import Store
from evalkit.tasks.recorded import Recorded
from evalkit.tasks.task import ExpectedCalls

_CHARS_PER_TOKEN = 3.5
_DEFAULT_OUTPUT_TOKENS = 300


@dataclass
class Estimate:
    """The expected size and cost of a run.

    Attributes:
        trials: Number of trials.
        model_calls: Number of model calls that are not cached. A tool loop counts as one call.
        cached_calls: Number of model calls that the reply cache would answer.
        cost_usd: Likely cost in US dollars. None if a price is unknown, or if the task is a
            function, URL or command that has no earlier run with costs.
        most_usd: Upper bound on the cost, if every reply reaches `max_tokens` and every loop
            reaches `max_turns`. None if a price is unknown, or for a function, URL or command.
    """

    trials: int
    model_calls: int = 0
    cached_calls: int = 0
    cost_usd: float | None = 0.0
    most_usd: float | None = 0.0


def estimate_run_cost(launcher: Launcher) -> Estimate:
    """Estimate the model calls and cost of the launcher's plan.

    Input tokens are estimated from character counts, and output tokens from the suite's latest run
    with the same model.
    """
    plan = launcher.plan
    plan.validate_attachment_limits()
    previous_run_ids = [
        stored.run.id
        for stored in list_stored_runs(plan.name, plan.directory)
        if stored.totals.get("p50_cost_usd") is not None
        and stored.run.setup.model == plan.task.model
    ]
    with Store() as store:
        previous_trials = store.load_run(previous_run_ids[-1]).trials if previous_run_ids else []
        lengths = [trial.output_tokens for trial in previous_trials if trial.output_tokens]
        output_tokens = sum(lengths) // len(lengths) if lengths else _DEFAULT_OUTPUT_TOKENS
        estimator = _CostEstimator(launcher, store, output_tokens)
        if plan.models:
            for case in plan.cases:
                for repetition in range(1, plan.repetitions + 1):
                    estimator.add_trial(case, repetition)

    estimate = estimator.estimate
    if plan.task.kind not in ("prompt", "recorded"):
        # The calls that user code makes are known only from a previous run.
        task_cost_usd = None
        if previous_trials:
            previous_cost_usd = sum(trial.cost_usd or 0 for trial in previous_trials)
            task_cost_usd = previous_cost_usd / len(previous_trials) * estimate.trials
        estimate.cost_usd = _add_costs(estimate.cost_usd, task_cost_usd)
        estimate.most_usd = None
    return estimate


class _CostEstimator:
    """Accumulates an `Estimate` one trial at a time."""

    def __init__(self, launcher: Launcher, store: Store, task_output_tokens: int) -> None:
        self._plan = launcher.plan
        self._options = launcher.options
        self._store = store
        self._task_output_tokens = task_output_tokens
        self.estimate = Estimate(trials=len(self._plan.cases) * self._plan.repetitions)

    def add_trial(self, case: Case, repetition: int) -> None:
        """Add the calls that the task and the judges would make in one trial."""
        task = self._plan.task
        resolved_case = resolve_case_attachments(case, self._plan.directory)
        output = to_text(resolved_case.get(task.column)) if isinstance(task, Recorded) else None
        for calls in task.estimate_calls(resolved_case):
            output = self._add_calls(calls, case["id"], repetition, self._task_output_tokens)
        if output is None:  # a placeholder, so that the judges' requests have a realistic length
            output = "x" * round(self._task_output_tokens * _CHARS_PER_TOKEN)
        for scorer in self._plan.scorers_by_case[case["id"]]:
            if isinstance(scorer, Judge) and output:
                input_text = format_case_input(case, task.columns)
                request = scorer.build_grading_request(resolved_case, input_text, output)
                calls = ExpectedCalls(scorer.model, request)
                self._add_calls(calls, case["id"], repetition, _DEFAULT_OUTPUT_TOKENS)

    def _add_calls(
        self, calls: ExpectedCalls, case_id: str, repetition: int, output_tokens: int
    ) -> str | None:
        """Add a series of calls whose replies each have about `output_tokens` tokens.

        Returns:
            The text of the first reply if it is cached, in which case the series costs nothing.
        """
        estimate = self.estimate
        model, request = calls.model, calls.first_request
        body, options = encode_prompt(model, request)
        key = compute_cache_key(model.server, body, options, TrialState(case_id, repetition))
        if self._options["cache"] and (reply := self._store.reply_cache.get(key)):
            with suppress(InvalidResponseError):
                text = extract_answer(reply, model.provider, request.schema).text
                estimate.cached_calls += calls.likely_count
                return text

        max_tokens = get_max_tokens(model.provider, body)
        text_tokens = round(len(to_text(body)) / _CHARS_PER_TOKEN)
        is_batched = bool(self._options.get("batch")) and not request.tools and calls.max_count == 1

        def compute_cost(call_count: int, reply_tokens: int, is_upper_bound: bool) -> float | None:
            attachment_tokens = estimate_media_tokens(
                request.attachments, model.name, at_most=is_upper_bound
            )
            # Each call sends the first request again, followed by all of the earlier replies.
            history_tokens = reply_tokens * call_count * (call_count - 1) // 2
            input_tokens = (text_tokens + attachment_tokens) * call_count + history_tokens
            return model.compute_cost(Usage(input_tokens, reply_tokens * call_count), is_batched)

        likely_tokens = min(output_tokens, max_tokens)
        likely_usd = compute_cost(calls.likely_count, likely_tokens, is_upper_bound=False)
        max_usd = compute_cost(calls.max_count, max_tokens, is_upper_bound=True)
        estimate.model_calls += calls.likely_count
        estimate.cost_usd = _add_costs(estimate.cost_usd, likely_usd)
        estimate.most_usd = _add_costs(estimate.most_usd, max_usd)
        return None


def _add_costs(first: float | None, second: float | None) -> float | None:
    """Return the sum, or None if either cost is unknown."""
    return None if first is None or second is None else first + second
