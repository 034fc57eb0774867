"""Mutation testing: applies the gate to each mutant of a prompt, to find unprotected lines."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from evalkit._utils.files import write_text_atomically
from evalkit._utils.text import compute_digest, format_count
from evalkit.diagnosis.mutants import Mutant, generate_mutants
from evalkit.diagnosis.rerun import RerunWithTexts, add_sent_texts
from evalkit.diagnosis.source_locator import SourceLocator
from evalkit.errors import ConfigError, RunStopped
from evalkit.gate.decision import RuleOutcome
from evalkit.gate.preflight import Gate
from evalkit.gate.verdict import evaluate_run
from evalkit.records.case_results import compute_mean
from evalkit.records.run import RunRecord, Trial, Vote, get_case_category
from evalkit.storage.paths import get_store_directory
from evalkit.tasks.instructions import INSTRUCTIONS_KEY

if TYPE_CHECKING:
    import pandas as pd

# These rules are disabled: a mutant must be caught by its outputs, not by its cost or latency.
_USAGE_RULES = ("max_cost_increase", "max_latency_increase", "max_p95_latency_s")


@dataclass
class MutationEstimate:
    """The size and cost of mutation testing, without the gate's extra trials for harmful mutants.

    Attributes:
        mutants: Number of mutants.
        calls: Number of trials: one run per mutant, and one of the original prompt.
        cost_usd: The cost of those trials at the baseline's cost per trial. None if it is unknown.
    """

    mutants: int
    calls: int
    cost_usd: float | None


@dataclass
class Mutation:
    """The result of mutation testing.

    Attributes:
        results: Every mutant, with its result.
        summary: The conclusion, in a few sentences.
        unprotected: The number and text of each line that can be deleted without failing the gate.
        calls: Number of trials that were run.
        stopped: Why some mutants were not tried, or None if all were.
        spent_usd: The cost of all trials, or None if it is unknown.
    """

    results: list[Mutant]
    summary: str = ""
    unprotected: list[tuple[int, str]] = field(default_factory=list)
    calls: int = 0
    stopped: str | None = None
    spent_usd: float | None = None

    @property
    def mutants(self) -> "pd.DataFrame":
        """A DataFrame with one row per mutant."""
        import pandas as pd

        rows = [
            (mutant.kind, mutant.lines[0], mutant.description, mutant.result, mutant.reason)
            for mutant in self.results
        ]
        return pd.DataFrame(rows, columns=["kind", "line", "description", "result", "reason"])

    def __repr__(self) -> str:
        lines = (f"{number:>4}  {text}" for number, text in self.unprotected)
        return "\n".join([self.summary, *lines])


def estimate_mutation(
    gate: Gate, repetitions: int = 1, judge_cost_usd: float | None = 0.0
) -> MutationEstimate:
    """Estimate the cost of `run_mutation`. `judge_cost_usd` is per trial, or None if unknown."""
    mutant_count = len(_list_mutants(gate))
    calls = (mutant_count + 1) * len(gate.suite.selected_cases) * repetitions
    baseline_cases = gate.baseline.cases.values() if gate.baseline else ()
    task_cost_usd = compute_mean(case.cost_usd for case in baseline_cases)
    if task_cost_usd is None or judge_cost_usd is None:
        return MutationEstimate(mutant_count, calls, None)
    return MutationEstimate(mutant_count, calls, (task_cost_usd + judge_cost_usd) * calls)


def run_mutation(
    gate: Gate,
    rerun: RerunWithTexts,
    *,
    repetitions: int = 1,
    vote: Vote = "majority",
    on_mutant: Callable[[Mutant], None] | None = None,
) -> Mutation:
    """Apply the gate to every mutant. If `rerun` raises RunStopped, return the results so far.

    Raises:
        ConfigError: If the task has no prompt, or the original prompt does not pass the gate.
    """
    text_name, original = _get_target_text(gate)
    mutation = Mutation(_list_mutants(gate))

    def find_problem(prompt: str) -> RuleOutcome | None:
        def run_cases(case_ids: Sequence[str]) -> list[Trial]:
            trials = rerun(case_ids, add_sent_texts({text_name: prompt}, {text_name: original}))
            mutation.calls += len(trials)
            return trials

        return _apply_gate(gate, run_cases, repetitions, vote)

    try:
        if problem := find_problem(original):
            raise ConfigError(
                "The original prompt does not pass the gate, so every mutant would appear to be "
                f"caught. {problem.sentence}"
            )
        for mutant in mutation.results:
            try:
                problem = find_problem(mutant.prompt)
            except ConfigError as error:  # for example, an {% if %} without its {% endif %}
                problem = RuleOutcome("complete", "undecided", str(error))
            mutant.result = "missed"
            if problem:
                mutant.result = "caught" if problem.status == "failed" else "errored"
                mutant.reason = problem.sentence
            if on_mutant:
                on_mutant(mutant)
    except RunStopped as error:
        mutation.stopped = str(error)
    mutation.unprotected = _find_unprotected_lines(mutation.results, original)
    mutation.summary = _format_summary(mutation)
    digests = " ".join(compute_digest(text) for _, text in mutation.unprotected)
    write_text_atomically(_get_digests_path(gate.suite.path), digests)
    if text_name == INSTRUCTIONS_KEY:
        locator = SourceLocator(gate.suite.path.parent, original)
        for index, (number, text) in enumerate(mutation.unprotected):
            path, line_number = locator.find_sentence(text) or (text_name, number)
            mutation.unprotected[index] = line_number, f"{path}: {text}"
    return mutation


def load_unprotected_lines(baseline_path: Path, prompt: str) -> list[str]:
    """Return the lines of `prompt` that the suite's last mutation testing found unprotected."""
    path = _get_digests_path(baseline_path)
    digests = path.read_text().split() if path.exists() else []
    return [line for line in prompt.split("\n") if compute_digest(line) in digests]


def _apply_gate(
    gate: Gate, run_cases: Callable[[Sequence[str]], list[Trial]], repetitions: int, vote: Vote
) -> RuleOutcome | None:
    """Run the selected cases, and return the first failed rule, or else the first undecided one.

    Raises:
        RunStopped: If the gate could not run the extra trials that it needed, and no rule failed.
    """
    cases = gate.suite.selected_cases
    rules = gate.suite.rules.model_copy(update=dict.fromkeys(_USAGE_RULES))
    trials = run_cases([case["id"] for case in cases] * repetitions)
    run = RunRecord("", "", "", gate.suite.selected_setup, cases, trials, repetitions, vote)
    outcomes, evidence = evaluate_run(gate.baseline, run, rules, run_cases)
    failure = next((outcome for outcome in outcomes if outcome.status == "failed"), None)
    if evidence.stop_reason and not failure:
        raise RunStopped(evidence.stop_reason)
    return failure or next((outcome for outcome in outcomes if outcome.status == "undecided"), None)


def _get_target_text(gate: Gate) -> tuple[str, str]:
    """Return the name and content of the task's prompt, or else of the baseline's instructions."""
    setup = gate.suite.setup
    if setup.prompt and setup.prompt.strip():
        return "prompt", setup.prompt
    if (
        setup.is_app
        and gate.full_baseline
        and gate.full_baseline.setup.templates.get(INSTRUCTIONS_KEY)
    ):
        return INSTRUCTIONS_KEY, gate.full_baseline.setup.templates[INSTRUCTIONS_KEY]
    raise ConfigError(
        "This task has no prompt to mutate. Set its `system` or `system_file`. If it is an app "
        "that calls an SDK, `evalkit accept` records its instructions."
    )


def _list_mutants(gate: Gate) -> list[Mutant]:
    """Generate the mutants of the suite's prompt."""
    categories = {get_case_category(case).casefold() for case in gate.suite.selected_cases}
    return generate_mutants(_get_target_text(gate)[1], categories)


def _get_digests_path(baseline_path: Path) -> Path:
    """Return the path of the file that has the digests of a suite's unprotected lines."""
    return get_store_directory() / f"unprotected-{compute_digest(str(baseline_path))}.txt"


def _find_unprotected_lines(mutants: list[Mutant], prompt: str) -> list[tuple[int, str]]:
    """Return the number and text of each line for which every "drop" mutant was missed."""
    drops = [mutant for mutant in mutants if mutant.kind == "drop"]
    numbers = {number for mutant in drops for number in mutant.lines}
    numbers -= {number for mutant in drops if mutant.result != "missed" for number in mutant.lines}
    return [pair for pair in enumerate(prompt.split("\n"), 1) if pair[0] in numbers]


def _format_summary(mutation: Mutation) -> str:
    """Format the numbers of caught, undecided and untried mutants, and of unprotected lines."""
    counts = Counter(mutant.result for mutant in mutation.results)
    untried_count = counts["not tried"]
    tried_mutants = format_count(counts.total() - untried_count, "mutant")
    summary = f"The gate caught {counts['caught']:,} of {tried_mutants}."
    if mutation.unprotected or not untried_count:  # "0 lines" is unproven until all are tried
        lines = format_count(len(mutation.unprotected), "line")
        summary += f" No case protects {lines} of the prompt."
    if counts["errored"]:
        summary += f" Errors left {format_count(counts['errored'], 'mutant')} undecided."
    if untried_count:
        summary += f" {format_count(untried_count, 'mutant')} went untried: {mutation.stopped}"
    return summary
