"""The launcher of trials with alternative prompts and of writer calls, under one budget."""

import copy
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import product
from typing import Any

from evalkit.cases import Case
from evalkit.pipeline.unattributed_cost import UnattributedCost
from evalkit.records.run import RunRecord, Trial
from evalkit.records.totals import sum_spend_usd
from evalkit.runner.launch import Launcher
from evalkit.runner.options import RunOptions, validate_run_options
from evalkit.runner.plan import Plan
from evalkit.runner.runner import Runner
from evalkit.runner.trial import TrialJob
from evalkit.tasks.function import Function

UNSUPPORTED_WRITER_OPTIONS = ("only", "scorers", "judges", "id", "resume", "batch", "on_trial")


class TrackingLauncher(Launcher):
    """A Launcher that keeps its runners, in order to cancel them and to total their cost.

    Attributes:
        is_cancelled: Whether `cancel` has been called.
    """

    def __init__(self, plan: Plan, options: RunOptions) -> None:
        validate_run_options(options, UNSUPPORTED_WRITER_OPTIONS)
        super().__init__(plan, options)
        self._runners: list[Runner] = []
        self.is_cancelled = False

    def _build_runner(self, *args: Any, **kwargs: Any) -> Runner:
        runner = super()._build_runner(*args, **kwargs)
        self._runners.append(runner)
        if self.is_cancelled:
            runner.cancel()
        return runner

    def cancel(self) -> None:
        """Cancel the current runners and all future ones. Thread-safe."""
        self.is_cancelled = True
        for runner in self._runners:
            runner.cancel()

    @property
    def unattributed_cost(self) -> UnattributedCost:
        """The total over all runners of the requests whose cost belongs to no finished trial."""
        total = UnattributedCost()
        for runner in self._runners:
            total.add(runner.record.losses)
        return total

    @property
    def spent_usd(self) -> float | None:
        """The total cost of all runners, or None if a model that was called has no price."""
        trials = [trial for runner in self._runners for trial in runner.trials]
        if any(trial.model and trial.spent_usd is None for trial in trials):
            return None
        return sum_spend_usd(trials) + self.unattributed_cost.discarded_usd

    def build_prompt_plan(self, prompt: str) -> Plan:
        """Return a copy of the plan whose task uses `prompt`."""
        return self.plan.with_task(self.plan.task.with_texts({"prompt": prompt}))

    def run_trials(
        self, prompt: str, cases: Iterable[Case], sample_index: int, title: str
    ) -> list[Trial]:
        """Run `cases` with `prompt`, without storing a run.

        Args:
            prompt: The prompt to use.
            cases: The cases to run, each as many times as the plan's `repetitions`.
            sample_index: Offsets the repetition numbers, so each value has its own cached replies.
            title: Label of the progress bar.
        """
        first_repetition = sample_index * self.plan.repetitions + 1
        repetitions = range(first_repetition, first_repetition + self.plan.repetitions)
        jobs = [
            TrialJob(position, case, repetition)
            for position, (case, repetition) in enumerate(product(cases, repetitions))
        ]
        record = replace(self._unstored_record, suite=title)
        runner = self._build_runner(self.build_prompt_plan(prompt), record, jobs, self.options)
        return runner.run().trials

    def run_uncached(self, prompt: str, cases: list[Case], variant: str) -> RunRecord:
        """Run `cases` with `prompt`, bypassing the cache, and store the run as `variant`."""
        launcher = copy.copy(self)  # shares the budget and the list of runners
        plan = self.build_prompt_plan(prompt)
        launcher.plan = replace(plan, cases=cases, variant=variant, is_subset=True)
        launcher.run_id = str(uuid.uuid4())
        launcher.options = self.options | {"cache": False}
        return launcher.create_runner().run()

    def call_writer(self, write: Callable[[int], None], call_indexes: range) -> list[str]:
        """Call `write` concurrently with each index, and return the messages of any errors.

        Each call runs as a trial, so its model requests are rate-limited, cached and budgeted.
        """

        def run_write(call_index: int) -> str:
            write(call_index)
            return ""

        cases = [{"id": f"writer {index}", "call_index": index} for index in call_indexes]
        task = Function(run_write)
        task.may_make_no_calls = True  # a writer function has no `price` to declare
        plan = Plan(self.plan.name, self.plan.directory, cases, task)
        plan = plan.with_task(plan.task)  # binds the task
        plan = replace(plan, scorers_by_case={case["id"]: [] for case in plan.cases})
        jobs = [TrialJob(position, case, 1) for position, case in enumerate(cases)]
        record = replace(self._unstored_record, suite="writer")
        runner = self._build_runner(plan, record, jobs, self.options | {"executor": None})
        return [trial.error for trial in runner.run().trials if trial.error]
