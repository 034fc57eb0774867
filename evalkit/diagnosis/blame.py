"""Blame: finds the edits to a prompt that broke cases or increased their cost."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from evalkit._utils.text import format_count
from evalkit.diagnosis import blame_summary
from evalkit.diagnosis.blame_targets import select_broken_cases, select_expensive_cases
from evalkit.diagnosis.edit_search import SAMPLE_SIZE, EditSearch, compute_rank
from evalkit.diagnosis.prompt_diff import PromptDiff, compute_similarity
from evalkit.diagnosis.rerun import RerunWithTexts, add_sent_texts
from evalkit.diagnosis.source_locator import SourceLocator
from evalkit.errors import ConfigError, RunStopped
from evalkit.gate.decision import Decision
from evalkit.records.blame import Blame, Edit
from evalkit.records.run import RunRecord, Trial
from evalkit.tasks.instructions import INSTRUCTIONS_KEY, MODELS_KEY


def run_blame(decision: Decision, rerun: RerunWithTexts) -> Blame:
    """Revert each edit since the baseline, and attribute the cases that recover to it.

    If `rerun` raises RunStopped, the result has the counts so far and names no cause.
    """
    run, diff = decision.run, decision.diff
    if diff is None:
        return Blame("Blame needs a baseline, and a check that was compared with it.")
    prompt_diffs = _diff_texts(decision)
    failed_rules = {outcome.rule for outcome in decision.outcomes if outcome.status == "failed"}
    cost = diff.cost if failed_rules == {"max_cost_increase"} else None
    if not (prompt_diffs or cost):
        return Blame(blame_summary.explain_missing_prompt(decision))
    edits = [edit for prompt_diff in prompt_diffs.values() for edit in prompt_diff.edits]
    _locate_in_files(edits, run)

    # A case that was replayed from the recording sends nothing that was edited.
    live_ids = set(decision.affected_case_ids or (case.case_id for case in diff.cases))
    if cost:
        live_trials = [trial for trial in run.trials if trial.case_id in live_ids]
        case_ids, has_recovered = select_expensive_cases(live_trials, cost)
    else:
        live_cases = [case for case in diff.cases if case.case_id in live_ids]
        case_ids, has_recovered = select_broken_cases(live_cases)
    if not case_ids:
        return Blame("No case broke, so there is nothing to blame.", edits=edits)

    blame = Blame("", edits=edits, broken=sorted(case_ids))
    has_model_changed = diff.before.model != diff.after.model
    if edits:
        reverter = _Reverter(prompt_diffs, run, rerun, has_recovered)
        _search_edits(blame, reverter, case_ids, "costlier case" if cost else "broken case")
    else:
        blame.summary = blame_summary.explain_unchanged_prompt(decision, has_model_changed)
    if has_model_changed and not blame.explained:
        blame.summary += f" The model changed from {diff.before.model} to {diff.after.model}."
    return blame


@dataclass
class _Reverter:
    """Runs cases with some edits reverted, and counts the trials and their errors."""

    prompt_diffs: dict[str, PromptDiff]
    run: RunRecord
    rerun: RerunWithTexts
    has_recovered: Callable[[Trial], bool]
    trial_count: int = 0
    error_count: int = 0

    def try_revert(self, indexes: Collection[int], case_ids: Sequence[str]) -> list[str]:
        """Implement `TryRevert`. The edits of all texts are numbered consecutively."""
        texts, offset = {}, 0
        for name, prompt_diff in self.prompt_diffs.items():
            if prompt_diff.edits:
                texts[name] = prompt_diff.revert_edits({index - offset for index in indexes})
            offset += len(prompt_diff.edits)
        try:
            trials = self.rerun(case_ids, add_sent_texts(texts, self.run.setup.texts))
        except ConfigError:  # for example, an {% if %} was reverted without its {% endif %}
            return []
        scored_trials = [trial for trial in trials if trial.status != "error"]
        self.trial_count += len(trials)
        self.error_count += len(trials) - len(scored_trials)
        return [trial.case_id for trial in scored_trials if self.has_recovered(trial)]


def _search_edits(blame: Blame, reverter: _Reverter, case_ids: list[str], case_noun: str) -> None:
    """Search for the causes among `blame.edits`, and complete `blame` with the result."""
    max_trials = reverter.run.planned_trial_count
    try:
        blame.explained = EditSearch(blame.edits, case_ids, reverter.try_revert, max_trials).run()
        blame.edits.sort(key=compute_rank)
        if blame.causes:
            blame.summary = blame_summary.describe_causes(blame, case_noun)
        else:
            blame.summary = _explain_missing_cause(blame.edits, reverter, case_ids, case_noun)
    except RunStopped as error:
        blame.edits.sort(key=compute_rank)
        blame.summary = f"Blame had to stop before it had an answer: {error}"
    if reverter.error_count and not blame.explained:
        trials = format_count(reverter.error_count, "trial")
        blame.summary += f" {trials} errored, which counts as no recovery."
    blame.calls = reverter.trial_count


def _explain_missing_cause(
    edits: list[Edit], reverter: _Reverter, case_ids: list[str], case_noun: str
) -> str:
    """Describe the best of the ranked `edits`, and the effect of reverting all of them at once."""
    summary = "No single edit explains it."
    if has_effect := bool(edits[0].recovered):
        recovery = blame_summary.describe_recovery(edits[0], case_noun)
        summary += f" Reverting the one on {edits[0].location} helps most, and {recovery}."
    if len(edits) > 1:
        sample = case_ids[:SAMPLE_SIZE]
        count = len(reverter.try_revert(range(len(edits)), sample))
        summary += f" Reverting all {len(edits):,} edits recovers {count} of {len(sample)}."
        has_effect |= count > 0
    if reverter.run.setup.is_app and not (has_effect or reverter.error_count):
        return blame_summary.explain_ineffective_revert(edits)
    return summary


def _diff_texts(decision: Decision) -> dict[str, PromptDiff]:
    """Compare each text that both the baseline and the check have, by name."""
    prompt_diffs = {}
    for name, text in decision.run.setup.texts.items():
        if (baseline_text := decision.baseline_texts.get(name)) is not None:
            if name == INSTRUCTIONS_KEY:
                baseline_text = _reorder_blocks(baseline_text, text)
            prompt_diffs[name] = PromptDiff(baseline_text, text, name)
    return prompt_diffs


def _reorder_blocks(old_text: str, new_text: str) -> str:
    """Sort the blocks of old instructions into the order of the most similar new blocks.

    An app's call sites are sorted by their text, so an edit to one route can move its block.
    """
    new_blocks = new_text.split("\n\n")

    def find_new_index(block: str) -> int:
        return new_blocks.index(max(new_blocks, key=lambda new: compute_similarity(block, new)))

    return "\n\n".join(sorted(old_text.split("\n\n"), key=find_new_index))


def _locate_in_files(edits: list[Edit], run: RunRecord) -> None:
    """Set `text` and `line` of each edit to an app's requests to its source file, if one has it."""
    app_edits = [edit for edit in edits if edit.text in (INSTRUCTIONS_KEY, MODELS_KEY)]
    if not (run.setup.is_app and app_edits):
        return
    locator = SourceLocator(Path(run.dir), run.setup.texts.get(INSTRUCTIONS_KEY, ""))
    for edit in app_edits:
        if edit.text == MODELS_KEY:  # a line such as "Call 1: MODEL"
            location = locator.find_sentence(edit.after.partition(": ")[2])
        elif edit.after:
            location = locator.find_sentence(edit.after)
        else:
            location = locator.find_deletion(edit.line)
        edit.text, edit.line = location or (edit.text, edit.line)
