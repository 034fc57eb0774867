"""The split of a suite into dev cases, which the writer may see, and a holdout for testing."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from evalkit._utils.text import compute_digest, format_count, format_list, to_text
from evalkit.cases import Case
from evalkit.cases.identity import METADATA_COLUMN_PATTERN, format_input_line
from evalkit.cases.lint import lint_cases
from evalkit.records.run import get_case_category
from evalkit.runner.plan import Plan

_DEFAULT_HOLDOUT_FRACTION = 0.3
_DEV_SPLIT_NAMES = {"", "dev", "development", "train", "training"}


class CaseSplit(NamedTuple):
    """The dev cases, the holdout cases, and notes for the user on how they were selected."""

    dev: list[Case]
    holdout: list[Case]
    notes: list[str]


def is_holdout(case: Case) -> bool:
    """Return whether the case's `split` is "holdout"."""
    return _get_split_name(case) == "holdout"


def is_reserved(case: Case) -> bool:
    """Return whether the case is hidden from the writer. Any unknown split may be a test set."""
    return _get_split_name(case) not in _DEV_SPLIT_NAMES


def _get_split_name(case: Case) -> str:
    return to_text(case.get("split")).strip().lower()


def split_cases(plan: Plan) -> CaseSplit:
    """Split the cases by their `split` column, and exclude those that would leak the holdout.

    The holdout is the cases marked "holdout", or else the other reserved cases, or else a sample.
    The sample is always the same, so that it cannot be redrawn until a prompt passes.
    """
    notes = []
    marked_cases = list(filter(is_holdout, plan.cases))
    other_split_cases = [case for case in plan.cases if is_reserved(case) and not is_holdout(case)]
    if other_split_cases:
        names = format_list(sorted({f"`{_get_split_name(case)}`" for case in other_split_cases}))
        role = "are kept from the writer" if marked_cases else "are the holdout"
        notes.append(f"Cases of split {names} {role}. The writer sees those of `dev` or `train`.")
    reserved_cases = marked_cases + other_split_cases
    if not reserved_cases:
        sample_size = round(_DEFAULT_HOLDOUT_FRACTION * len(plan.cases))
        reserved_cases = shuffle_stratified(plan.cases)[:sample_size]
        count = format_count(sample_size, "case")
        notes.append(f"No case has split `holdout`, so {count} were drawn, across the categories.")

    reserved_ids = {case["id"] for case in reserved_cases}
    dev_candidates = [case for case in plan.cases if case["id"] not in reserved_ids]
    holdout_candidates = marked_cases or reserved_cases
    leaking_ids = _find_leaking_case_ids(plan, reserved_cases, dev_candidates)
    dev = [case for case in dev_candidates if case["id"] not in leaking_ids]
    holdout = [case for case in holdout_candidates if case["id"] not in leaking_ids]
    excluded_count = len(dev_candidates) - len(dev) + len(holdout_candidates) - len(holdout)
    if excluded_count:
        notes.append(
            f"{format_count(excluded_count, 'case')} took no part in the search or the test, for "
            "repeating a holdout case, or being one that the prompt quotes."
        )
    return CaseSplit(dev, holdout, notes)


def _find_leaking_case_ids(
    plan: Plan, reserved_cases: list[Case], dev_cases: list[Case]
) -> set[str]:
    """Return the ids of the cases that would bias the holdout test.

    These are the cases that duplicate a reserved case, the reserved cases that the prompt quotes,
    and the dev cases that quote a reserved case in any column, such as `notes`.
    """
    # Only inputs are compared: a near-duplicate leaks a case, whatever its expected output.
    columns = [name for name in plan.task.columns if not METADATA_COLUMN_PATTERN.fullmatch(name)]
    inputs = [
        {"id": case["id"], "input": format_input_line(case, columns)}
        for case in reserved_cases + dev_cases
    ]
    reserved_inputs = inputs[: len(reserved_cases)]
    reserved_ids = {case["id"] for case in reserved_cases}
    leaking_ids = {
        case_id
        for case_id, original_id in find_duplicate_cases(inputs).items()
        if case_id in reserved_ids or original_id in reserved_ids
    }
    leaking_ids |= find_quoted_case_ids(reserved_inputs, "\n".join(plan.setup.texts.values()))

    dev_texts = {case["id"]: " ".join(map(to_text, case.values())) for case in dev_cases}
    quoted_ids = find_quoted_case_ids(reserved_inputs, "\n".join(dev_texts.values()))
    quotes = [_normalize(case["input"]) for case in reserved_inputs if case["id"] in quoted_ids]
    if quotes:
        for case_id, text in dev_texts.items():
            normalized_text = _normalize(text)
            if any(quote in normalized_text for quote in quotes):
                leaking_ids.add(case_id)
    return leaking_ids


def _normalize(text: str) -> str:
    """Casefold text, and remove its whitespace and punctuation."""
    return re.sub(r"\W", "", text.casefold())


def shuffle_stratified(cases: Sequence[Case], seed: int = 0) -> list[Case]:
    """Shuffle deterministically, so that every prefix has each category in proportion."""
    shuffled = sorted(cases, key=lambda case: compute_digest([seed, case["id"]]))
    category_sizes = Counter(map(get_case_category, cases))
    next_index_by_category = Counter[str]()
    quantile_by_id = {}
    for case in shuffled:
        category = get_case_category(case)
        index = next_index_by_category[category]
        quantile_by_id[case["id"]] = (index + 0.5) / category_sizes[category]
        next_index_by_category[category] += 1
    return sorted(shuffled, key=lambda case: quantile_by_id[case["id"]])


def find_duplicate_cases(
    cases: Sequence[Case], input_columns: Sequence[str] = ()
) -> dict[str, str]:
    """Map the id of each case whose input repeats or nearly repeats another's to the first's id."""
    original_ids: dict[str, str] = {}
    # Reversed, so that near-duplicates are resolved before their exact copies.
    for finding in reversed(lint_cases(cases, input_columns=input_columns)):
        if finding.kind in ("near_duplicate", "duplicate", "conflict"):
            first_id, *duplicate_ids = finding.case_ids
            original_ids |= dict.fromkeys(duplicate_ids, original_ids.get(first_id, first_id))
    return original_ids


def find_quoted_case_ids(cases: Sequence[Case], text: str) -> set[str]:
    """Return the ids of the cases whose whole input occurs in `text`."""
    findings = lint_cases(cases, prompt=text)
    return {finding.case_ids[0] for finding in findings if finding.kind == "in_prompt"}
