"""The sentences in which blame states its conclusion."""

from evalkit._utils.text import format_count, format_list, truncate_line
from evalkit.gate.decision import Decision
from evalkit.records.blame import Blame, Edit
from evalkit.tasks.instructions import INSTRUCTIONS_KEY

_MAX_QUOTE_CHARS = 160
_PASS_PROMPT_ADVICE = (
    "set the task's system_file, and make the app use the prompt that evalkit passes to it"
)


def explain_missing_prompt(decision: Decision) -> str:
    """Explain why blame cannot compare the prompt that the task sends, and how to expose it."""
    run = decision.run
    if run.setup.kind == "recorded":
        return (
            "The prompt is not visible to evalkit, because the task's outputs are recorded. "
            "To use blame, make the task a prompt, a function, a command or a URL."
        )
    if run.is_missing_instructions:
        return (
            "The app's prompt is not visible in this check. It is extracted only from one "
            "uninterrupted run of every case, as in `evalkit blame`, and only if 3 cases send it."
        )
    if run.setup.texts.keys() - decision.baseline_texts.keys():
        return "The baseline has no prompt. Run `evalkit accept` on the version that passes."
    return (
        "The prompt that the task sends is not visible to evalkit, which saw no model request. "
        f"To expose it, {_PASS_PROMPT_ADVICE}. Or call the model through the Anthropic or OpenAI "
        "SDK, with watch_calls on and, for an HTTP task, a start_command. Then run "
        "`evalkit accept` on the version that passes."
    )


def explain_unchanged_prompt(decision: Decision, has_model_changed: bool) -> str:
    """Explain a regression in which none of the texts that evalkit can see was edited."""
    setup = decision.run.setup
    summary = "The prompt's wording is the same as the baseline's, so no edit is to blame."
    if INSTRUCTIONS_KEY in setup.texts:
        summary = (
            "No instruction that every case sends has changed. Blame cannot see text that only "
            f"some cases send from one call site. To expose it, {_PASS_PROMPT_ADVICE}."
        )
    elif setup.is_app and not has_model_changed:
        summary = f"No text that evalkit passes has changed. {explain_missing_prompt(decision)}"
    if decision.task_changed and not has_model_changed:
        summary += " The task changed in something else: its model, options, tools or code."
    return summary


def explain_ineffective_revert(edits: list[Edit]) -> str:
    """Explain why reverting `edits` in an app, alone or together, recovered no case."""
    limit = "Blame cannot see text that only some cases send from one call site."
    if any(edit.text == "prompt" for edit in edits):
        limit = "evalkit cannot change a prompt that the app reads by itself."
    return (
        "Reverting the edits had no effect: either the cause is elsewhere, or the prompt that the "
        f"app sends is not visible to evalkit. {limit} To expose it, {_PASS_PROMPT_ADVICE}."
    )


def describe_causes(blame: Blame, case_noun: str) -> str:
    """Name each cause, with the cases that it broke unless it alone explains the regression."""
    if blame.has_single_cause:
        edit = blame.causes[0]
        return (
            f"The edit on {edit.location} is the cause: {_describe_change(edit)}. "
            f"Reverting it {describe_recovery(edit, case_noun)}."
        )
    lines = [
        f"The edit on {edit.location} is the cause of "
        f"{format_count(len(edit.broken_cases), case_noun)} ({format_list(edit.broken_cases)}): "
        f"{_describe_change(edit)}."
        for edit in blame.causes
    ]
    if case_ids := blame.unattributed_cases:
        cases = format_count(len(case_ids), case_noun)
        lines.append(f"No cause was found for {cases}: {format_list(case_ids)}.")
    return "\n".join(lines)


def describe_recovery(edit: Edit, case_noun: str) -> str:
    """Return a phrase such as "recovers 19 of 20 broken cases tried"."""
    return f"recovers {edit.recovered:,} of {format_count(edit.tried, case_noun)} tried"


def _describe_change(edit: Edit) -> str:
    """Quote the sentence that was changed, added or deleted."""
    before = f'"{truncate_line(edit.before, _MAX_QUOTE_CHARS)}"'
    after = f'"{truncate_line(edit.after, _MAX_QUOTE_CHARS)}"'
    if edit.before and edit.after:
        return f"{before} became {after}"
    return f"{after} was added" if edit.after else f"{before} was deleted"
