"""`Suite.improve`: a prompt search on the dev cases, and a test of its result on the holdout."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from evalkit._utils.text import format_count, sanitize_text, truncate_line
from evalkit._utils.units import format_usd
from evalkit.cases import Case, read_text
from evalkit.diagnosis.prompt_diff import PromptDiff
from evalkit.errors import ConfigError, DataError, RunStopped
from evalkit.gate.decision import compute_verdict
from evalkit.gate.rules import Rules
from evalkit.optimization.confirmation import (
    CURRENT_VARIANT,
    PROPOSED_VARIANT,
    ImprovementVerdict,
    compute_min_fixed_cases,
    count_holdout_tests,
    evaluate_gain,
    evaluate_gate_rules,
)
from evalkit.optimization.holdout import find_quoted_case_ids, split_cases
from evalkit.optimization.launcher import TrackingLauncher
from evalkit.optimization.prompt_persistence import write_prompt_file
from evalkit.optimization.proposals import Proposer, Writer
from evalkit.optimization.search import MAX_SEARCH_ITERATIONS, PromptSearch
from evalkit.pipeline.budget import require_price
from evalkit.providers.messages import Usage
from evalkit.records.blame import Edit
from evalkit.results.comparison import Comparison, compare
from evalkit.results.run import Run
from evalkit.runner.estimate import estimate_run_cost
from evalkit.runner.launch import Launcher
from evalkit.runner.options import RunOptions
from evalkit.runner.plan import Plan
from evalkit.runner.runner import USER_INTERRUPT_REASON

_MIN_CALLS_PER_REPETITION = 100
_HEADLINE_BY_VERDICT = {"too small": "the suite is too small to tell", "regressed": "refused"}

# Rough figures for the cost estimate of one call to the writer, in addition to the prompt itself.
_CHARACTERS_PER_TOKEN = 3
_WRITER_INPUT_OVERHEAD_TOKENS = 3000
_WRITER_OUTPUT_OVERHEAD_TOKENS = 1000


@dataclass(repr=False)
class Improvement:
    """The result of `Suite.improve`: the best prompt, and whether the holdout confirmed its gain.

    Attributes:
        original: The prompt before the search.
        prompt: The best prompt of the search, without the edits that proved unnecessary. It is
            set even if `improved` is False.
        file: The prompt's file, or None if the prompt was given as text.
        notes: Remarks on the split of the cases, the search and the holdout test.
        verdict: "improved", "no clear gain", "regressed" (a clear gain that fails a gate rule),
            "too small" (too few holdout cases, or too few failing) or "unconfirmed" (no result).
        reason: The explanation of the verdict.
        comparison: The two prompts' runs on the holdout, or None if it was not used.
        calls: Number of trials of the task in the search.
        proposals: Number of calls to the writer.
        skipped: The reason that each unusable proposal was skipped.
        spent_usd: Total cost of the recorded model calls, or None if a model has no price.
        improved: Whether the verdict is "improved".
        edits: The changes from `original` to `prompt`.
    """

    original: str
    prompt: str
    file: Path | None
    notes: list[str]
    verdict: ImprovementVerdict = "unconfirmed"
    reason: str = "Nothing was run."
    comparison: Comparison | None = None
    calls: int = 0
    proposals: int = 0
    skipped: list[str] = field(default_factory=list)
    spent_usd: float | None = 0.0

    @property
    def improved(self) -> bool:
        """Whether the gain on the holdout is significant, and no gate rule fails."""
        return self.verdict == "improved"

    @property
    def edits(self) -> list[Edit]:
        """The changes from `original` to `prompt`, each with `line`, `before` and `after`."""
        return PromptDiff(self.original, self.prompt).edits

    def save(self) -> None:
        """Write the improved prompt to its file.

        Raises:
            ConfigError: If `improved` is False, or the prompt did not come from a file.
            DataError: If the file was edited since the search started, or cannot be written.
        """
        if not self.improved or self.file is None:
            raise ConfigError("Only an improved prompt that came from a file can be saved.")
        if read_text(self.file) not in (self.original, self.prompt):
            raise DataError(f"{self.file} was edited during the search, so nothing was saved.")
        write_prompt_file(self.file, self.prompt)

    def __repr__(self) -> str:
        headline = _HEADLINE_BY_VERDICT.get(self.verdict, self.verdict).capitalize()
        lines = [
            f"{headline}. {self.reason}",
            *self.notes,
            f"The search made {format_count(self.calls, 'trial')} and "
            f"{format_count(self.proposals, 'proposal')}, {len(self.skipped)} unusable. "
            f"Cost of the recorded calls: {format_usd(self.spent_usd)}.",
        ]
        if self.skipped:
            lines.append(f"The first unusable one: {truncate_line(self.skipped[0], 200)}")
        for edit in self.edits:
            if edit.before:
                lines.append(f"{edit.line:>4} - {edit.before}")
            if edit.after:
                lines.append(f"{edit.line:>4} + {edit.after}")
        return sanitize_text("\n".join(lines))


def improve_prompt(
    plan: Plan,
    rules: Rules,
    writer: Writer,
    max_calls: int,
    seed: int,
    dry_run: bool,
    options: RunOptions,
) -> Improvement:
    """Search for a better prompt and test it. `Suite.improve` documents the parameters.

    If the run is stopped or interrupted, the result is "unconfirmed", with the best prompt so far.
    """
    if not find_spec("gepa"):
        raise ConfigError("improve needs the package gepa, which is not installed.")
    launcher = TrackingLauncher(plan, options)
    proposer = Proposer(launcher, writer)
    split = split_cases(plan)
    min_calls = _MIN_CALLS_PER_REPETITION * launcher.plan.repetitions
    if max_calls < min_calls:
        raise ConfigError(f"A search needs max_calls of at least {min_calls}, not {max_calls}.")
    if options.get("budget_usd") is not None:
        for model in plan.models + (proposer.model.models if proposer.model else []):
            require_price(model)

    search = PromptSearch(launcher, proposer, split.dev, max_calls, seed)
    original = search.initial_prompt
    result = Improvement(original, original, plan.task.prompt_file, split.notes)
    min_case_count = compute_min_fixed_cases(test_number=1)
    if min(len(split.dev), len(split.holdout)) < min_case_count:
        result.verdict = "too small"
        result.reason = (
            f"The suite has {format_count(len(split.holdout), 'case')} in the holdout and "
            f"{len(split.dev)} outside it, and needs {min_case_count} of each."
        )
        return result
    if dry_run or options.get("progress") is not False:
        print(_format_estimate(launcher.plan, proposer, max_calls), flush=True)
    if dry_run:
        return result

    try:
        search.run()
        _confirm_on_holdout(result, launcher, rules, split.holdout, search.best_prompt)
    except (RunStopped, KeyboardInterrupt) as error:
        result.verdict = "unconfirmed"
        result.reason = str(error) or USER_INTERRUPT_REASON
    result.prompt = search.best_prompt
    result.calls = search.trial_count
    result.proposals = proposer.proposal_count
    result.skipped = proposer.skip_reasons
    result.spent_usd = launcher.spent_usd
    _add_search_notes(result, search, split.dev)
    return result


def _format_estimate(plan: Plan, proposer: Proposer, max_calls: int) -> str:
    """Describe the maximum number of trials and writer calls, and their approximate cost."""
    run_estimate = estimate_run_cost(Launcher(plan, {"cache": False}))
    trial_count = max_calls + 2 * run_estimate.trials  # confirmation runs both prompts
    trials_usd = run_estimate.cost_usd and run_estimate.cost_usd * trial_count / run_estimate.trials
    text = (
        f"Up to {trial_count:,} trials and the gate's retries ({_format_cost(trials_usd)}), "
        f"and up to {MAX_SEARCH_ITERATIONS} calls to the writer"
    )
    if proposer.model:
        prompt_tokens = len(plan.task.prompt or "") // _CHARACTERS_PER_TOKEN
        usage = Usage(
            prompt_tokens + _WRITER_INPUT_OVERHEAD_TOKENS,
            prompt_tokens + _WRITER_OUTPUT_OVERHEAD_TOKENS,
        )
        call_usd = proposer.model.paced_model.compute_cost(usage)
        writer_usd = None if call_usd is None else call_usd * MAX_SEARCH_ITERATIONS
        text += f", {proposer.model.model} ({_format_cost(writer_usd)})"
    return f"Estimate: {text}."


def _format_cost(usd: float | None) -> str:
    return "cost unknown" if usd is None else f"about {format_usd(usd)}"


def _confirm_on_holdout(
    result: Improvement, launcher: TrackingLauncher, rules: Rules, holdout: list[Case], prompt: str
) -> None:
    """Test `prompt` against the original, and set the verdict, reason and comparison of `result`.

    `result` is updated step by step, so that it keeps what is known if the run is stopped.
    """
    if prompt == result.original:
        result.verdict = "no clear gain"
        result.reason = "Nothing did better on the dev cases, so the holdout was not used."
        return
    before = launcher.run_uncached(result.original, holdout, CURRENT_VARIANT)
    after = launcher.run_uncached(prompt, holdout, PROPOSED_VARIANT)
    try:
        result.comparison = compare(Run(before), Run(after))
    except ConfigError:
        raise RunStopped("No holdout case has a result under both prompts.") from None
    result.notes += result.comparison.notes
    test_number = count_holdout_tests(after)
    if test_number > 1:
        result.notes.append(
            f"This holdout has had {test_number} tests, and each needs more evidence."
        )
    result.verdict, result.reason = evaluate_gain(result.comparison.diffs[0], test_number)
    if not result.improved:
        return
    outcomes = evaluate_gate_rules(launcher, rules, before, after)
    result.notes += [outcome.sentence for outcome in outcomes if outcome.status == "unconfirmed"]
    failure_reasons = [
        outcome.sentence for outcome in outcomes if outcome.status in ("failed", "undecided")
    ]
    if failure_reasons:
        result.verdict = "regressed" if compute_verdict(outcomes) == "regressed" else "unconfirmed"
        result.reason = " ".join([*failure_reasons, result.reason])


def _add_search_notes(result: Improvement, search: PromptSearch, dev_cases: list[Case]) -> None:
    """Add notes on the gain on the dev cases, on quoted dev cases and on untested edits."""
    if result.prompt != result.original:
        result.notes.append(search.dev_gain_note)
    quoted_ids = find_quoted_case_ids(dev_cases, result.prompt)
    quoted_ids -= find_quoted_case_ids(dev_cases, result.original)
    if quoted_ids:
        count = format_count(len(quoted_ids), "dev case")
        result.notes.append(f"It quotes {count}, where a pass is weak evidence.")
    if result.edits and not search.is_minimized:
        result.notes.append("The search ended before it had tried reverting every edit.")
