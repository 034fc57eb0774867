"""What the `check` and `accept` workflows share: a suite as the gate sees it."""

from collections.abc import Collection

from evalkit.gate.baseline_file import get_baseline_path, read_setup
from evalkit.gate.gate_input import GateInput
from evalkit.gate.rules import Rules
from evalkit.records.run import DEFAULT_VARIANT
from evalkit.runner.plan import Plan


def build_gate_input(full_plan: Plan, selected_plan: Plan, rules: Rules) -> GateInput:
    """Describe a suite to the gate. `selected_plan` is the part of `full_plan` that will run."""
    scorer_names = full_plan.scorer_names_by_case
    path = get_baseline_path(full_plan.directory, full_plan.name)
    return GateInput(
        path=path,
        cases=full_plan.cases,
        setup=full_plan.setup.rehash_files(read_setup(path), full_plan.directory),
        rules=rules,
        scorer_names_by_case=scorer_names,
        selected_scorer_names=selected_plan.scorer_names_by_case
        if selected_plan.is_subset
        else scorer_names,
        file=full_plan.file,
        is_variant=full_plan.variant != DEFAULT_VARIANT,
        vote=full_plan.vote,
        name=full_plan.name,
    )


def select_cases(plan: Plan, case_ids: Collection[str]) -> Plan:
    """Restrict `plan` to `case_ids`, which must be a subset of its cases."""
    if len(case_ids) >= len(plan.cases):
        return plan
    return plan.apply_selection({"only": {"id": list(case_ids)}})


def can_results_vary(plan: Plan) -> bool:
    """Return whether trials of a case can differ, which recorded outputs do only under a judge."""
    return plan.task.kind != "recorded" or bool(plan.judges)
