"""The advice on what to do after a check that did not pass."""

from evalkit.gate.commands import COMMAND_PATTERN, format_command
from evalkit.gate.decision import Decision, RuleOutcome
from evalkit.records.run import DEFAULT_VARIANT

_BASELINE_RULES = (
    *("max_drop", "max_category_drop", "max_score_drop"),
    *("max_cost_increase", "max_latency_increase"),
)


def list_next_steps(decision: Decision) -> list[str]:
    """List the actions that resolve the verdict. A baseline error states its own, and has none."""
    if decision.verdict == "invalid":
        return _advise_on_invalid_check(decision)
    if decision.verdict != "regressed":
        return [
            outcome.message for outcome in decision.deciding_outcomes if outcome.rule == "ratchet"
        ]
    steps = []
    has_prompt_edit = decision.diff and decision.baseline_texts != decision.run.setup.texts
    if has_prompt_edit and decision.blame is None:
        command = format_command("blame", decision.suite_argument)
        is_variant = decision.suite_argument and decision.run.variant != DEFAULT_VARIANT
        action = "check again with `--blame`" if is_variant else f"run {command}"
        steps.append(f"To find the prompt edit that caused it, {action}.")
    steps += [
        _advise_on_failed_rule(decision, outcome.rule) for outcome in decision.deciding_outcomes
    ]
    return list(dict.fromkeys(steps))


def _advise_on_failed_rule(decision: Decision, rule: str) -> str:
    """Return the two ways to satisfy `rule`: a fix, or an explicit change to what is required."""
    if rule == "must_pass":
        return "Fix the must_pass cases. A new baseline does not exempt them."
    if rule != "new_cases" and rule not in _BASELINE_RULES:
        return f"Fix the task, or change {rule}. A new baseline does not affect that rule."
    if decision.run.variant != DEFAULT_VARIANT:
        return "Fix this variant before you adopt it."
    if rule == "new_cases":
        command = format_command("accept", decision.suite_argument)
        return f"Fix the new cases, or record them as known failures with {command}."
    # `accept` measures an unchanged prompt again only under `--all`.
    needs_all = decision.run.setup.kind == "prompt" and not decision.task_changed
    command = format_command("accept", decision.suite_argument, all=needs_all, reason="why")
    return f"Fix the regression or, if it is intended, run {command}."


def _advise_on_invalid_check(decision: Decision) -> list[str]:
    """Return the action for the first reason, which is the cause of any others."""
    run, cause = decision.run, decision.deciding_outcomes[0]
    if not run.id and COMMAND_PATTERN.search(cause.message):
        return []
    steps = [f"{_describe_remedy(decision, cause)}, and check again."]
    if run.trials and (not run.complete or cause.rule == "max_errors"):
        option = f"`--resume {run.id}`" if decision.suite_argument else f"resume={run.id!r}"
        steps.append(f"If the suite is unchanged, add {option} to keep the finished trials.")
    return steps


def _describe_remedy(decision: Decision, cause: RuleOutcome) -> str:
    if cause.rule == "max_errors":
        return "Fix the errors or raise max_errors"
    # A stored outcome has only the message of the exception that stopped the run.
    if cause.rule == "complete" and "within the budget" in cause.message:
        return "Raise `--budget-usd`" if decision.suite_argument else "Raise budget_usd"
    return "Fix the problem above"
