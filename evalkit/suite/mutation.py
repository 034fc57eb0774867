"""Mutation testing of a suite's prompt: connects `diagnosis.mutation` to the runner."""

from collections.abc import Callable

from evalkit.diagnosis.mutants import Mutant
from evalkit.diagnosis.mutation import Mutation, MutationEstimate, estimate_mutation, run_mutation
from evalkit.gate.preflight import load_gate
from evalkit.gate.rules import Rules
from evalkit.records.spend import track_spend
from evalkit.runner.launch import Launcher
from evalkit.runner.options import RunOptions, validate_run_options
from evalkit.runner.plan import Plan
from evalkit.storage.history import list_stored_runs
from evalkit.suite.gating import build_gate_input

UNSUPPORTED_MUTATION_OPTIONS = ("id", "resume", "cache", "batch", "on_trial")


class MutationRunner:
    """Estimates and runs mutation testing for one suite.

    The constructor raises BaselineError if the suite's baseline is missing or stale.
    """

    def __init__(self, full_plan: Plan, rules: Rules, options: RunOptions) -> None:
        self._options = options
        self._launcher = Launcher(full_plan, options)
        self._gate = load_gate(build_gate_input(full_plan, self._launcher.plan, rules))

    def estimate_cost(self) -> MutationEstimate:
        """Estimate the number of mutants and trials, and their cost."""
        plan = self._launcher.plan
        return estimate_mutation(self._gate, plan.repetitions, _estimate_judge_cost_usd(plan))

    def run(self, on_mutant: Callable[[Mutant], None] | None) -> Mutation:
        """Apply the gate to every mutant, and call `on_mutant` with each result."""
        validate_run_options(self._options, unsupported=UNSUPPORTED_MUTATION_OPTIONS)
        plan = self._launcher.plan
        with track_spend("mutate") as spend:
            mutation = run_mutation(
                self._gate,
                self._launcher.rerun_cases,
                repetitions=plan.repetitions,
                vote=plan.vote,
                on_mutant=on_mutant,
            )
        mutation.spent_usd = spend.usd
        return mutation


def _estimate_judge_cost_usd(plan: Plan) -> float | None:
    """Return the cost per trial of the judges and the simulated user, or None if it is unknown.

    The baseline records only the task's cost, so this uses the latest run that has a judge cost.
    """
    if not (plan.judges or plan.task.simulator_fingerprint):
        return 0.0
    for stored_run in reversed(list_stored_runs(plan.name, plan.directory)):
        if judge_cost_usd := stored_run.totals.get("judge_cost_usd"):
            return float(judge_cost_usd / stored_run.totals["trials"])
    return None
