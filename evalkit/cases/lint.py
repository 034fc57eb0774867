"""Checks for dataset problems that make a pass rate misleading."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from evalkit._utils.text import format_count, format_list, to_text, truncate_line
from evalkit.cases.cells import Case
from evalkit.cases.conversion import LIST_COLUMNS
from evalkit.cases.identity import canonicalize_value, format_input_line

# One Chinese or Japanese character, a number, a word, or a symbol other than punctuation.
_WORD_PATTERN = r"[\u3040-\u9fff]|-?\d+(?:[.,]\d+)*|[^\W\u3040-\u9fff]+|[^\w\s.,;:!?'\"‘’“”-]"

_MAX_LABEL_CHARS = 60
_MIN_TYPO_FREQUENCY_RATIO = 5  # how much more common a label must be than its misspelling
_MIN_QUOTED_WORDS = 4  # shorter inputs occur in a prompt by chance
_MAX_DIFFERING_BIGRAMS = 8
_MAX_INDEXED_BIGRAMS = 6  # per input
_MAX_CANDIDATES_PER_BIGRAM = 5
_DEFAULT_MAX_CATEGORY_DROP = 0.1

_Key = TypeVar("_Key", bound=Hashable)
_TokenizedCase = tuple[Case, list[str]]  # a case, and the case-folded words of its input


@dataclass(frozen=True)
class LintFinding:
    """A problem in a dataset.

    Attributes:
        kind: "conflict", "duplicate", "typo", "in_prompt", "near_duplicate", "thin_category" or
            "too_small".
        message: A description of the problem.
        case_ids: Ids of the cases involved. Empty if the finding is about the whole dataset.
    """

    kind: str
    message: str
    case_ids: tuple[str, ...] = ()


def lint_cases(
    cases: Sequence[Case],
    *,
    prompt: str | None = None,
    max_drop: float | None = None,
    max_category_drop: float | None = None,
    input_columns: Collection[str] = (),
) -> list[LintFinding]:
    """Return the problems in a dataset, most severe first.

    Args:
        cases: The cases to check.
        prompt: The prompt text, which is searched for quoted inputs.
        max_drop: The gate's limit for the overall pass rate, as a fraction. None skips that check.
        max_category_drop: The gate's limit for one category, as a fraction. Defaults to 0.1.
        input_columns: The columns that the task reads in addition to `input`.
    """
    inputs = [format_input_line(case, input_columns) for case in cases]
    cases_by_input = _group_cases(inputs, cases)
    duplicate_findings = [
        _describe_duplicates(group) for group in cases_by_input.values() if len(group) > 1
    ]
    distinct_cases = [
        (group[0], re.findall(_WORD_PATTERN, text.casefold()))
        for text, group in cases_by_input.items()
    ]
    return [
        *sorted(duplicate_findings, key=lambda finding: finding.kind),  # conflicts first
        *_find_label_typos(cases),
        *_find_inputs_in_prompt(distinct_cases, prompt or ""),
        *_find_near_duplicates(distinct_cases),
        *_check_category_sizes(cases, max_category_drop),
        *_check_dataset_size(cases, max_drop),
    ]


def _build_finding(kind: str, message: str, cases: Iterable[Case]) -> LintFinding:
    return LintFinding(kind, message, tuple(case["id"] for case in cases))


def _group_cases(keys: Iterable[_Key], cases: Iterable[Case]) -> dict[_Key, list[Case]]:
    """Group cases by the key at the same index."""
    groups = defaultdict(list)
    for key, case in zip(keys, cases, strict=True):
        groups[key].append(case)
    return groups


def _get_labels(case: Case) -> dict[str, str]:
    """Return the canonical value of each `expected*` column, except the list columns."""
    return {
        column: canonicalize_value(value)
        for column, value in case.items()
        if column.startswith("expected") and column not in LIST_COLUMNS and value is not None
    }


def _quote_input(case: Case) -> str:
    """Return a quoted excerpt of the case's input, for a message."""
    return repr(truncate_line(format_input_line(case), 60))


def _describe_duplicates(cases: list[Case]) -> LintFinding:
    """Report cases with the same input: a "conflict" if their labels differ, else a "duplicate"."""
    subject = f"{len(cases)} cases have the input {_quote_input(cases[0])}"
    for column in dict.fromkeys(column for case in cases for column in _get_labels(case)):
        values = {
            canonicalize_value(case[column]): case[column] for case in cases if column in case
        }
        if len(values) > 1:
            excerpts = [repr(truncate_line(to_text(value), 30)) for value in values.values()]
            message = f"{subject}, but disagree on {column}: {format_list(excerpts)}."
            return _build_finding("conflict", message, cases)
    return _build_finding("duplicate", f"{subject}, so it counts {len(cases)} times.", cases)


def _find_label_typos(cases: Sequence[Case]) -> Iterator[LintFinding]:
    """Yield a finding for each misspelled label in `category` or an `expected*` column."""
    cases_by_column_and_label: dict[str, dict[str, list[Case]]] = defaultdict(dict)
    for case in cases:
        for column, value in case.items():
            # A category that was copied from `expected_category` would be reported twice.
            is_explicit_category = column == "category" and value != case.get("expected_category")
            is_label_column = column.startswith("expected") or is_explicit_category
            if is_label_column and isinstance(value, str) and len(value) <= _MAX_LABEL_CHARS:
                cases_by_column_and_label[column].setdefault(value, []).append(case)
    for column, cases_by_label in cases_by_column_and_label.items():
        counts = Counter({label: len(group) for label, group in cases_by_label.items()})
        if len(counts) > counts.total() / 2:
            continue  # mostly distinct values are free text, not labels
        for typo, correction in _match_typos(counts):
            message = (
                f"{column} {typo!r} ({format_count(counts[typo], 'case')}) looks like a typo of "
                f"{correction!r} ({format_count(counts[correction], 'case')})."
            )
            yield _build_finding("typo", message, cases_by_label[typo])


def _match_typos(label_counts: Counter[str]) -> Iterator[tuple[str, str]]:
    """Yield each misspelled label with the label that was probably intended.

    A label is misspelled if it differs from a more common one only in letter case or separators,
    or is one edit from a much more common one. Two labels are one edit apart if deleting at most
    one character from each makes them equal. Indexing those variants avoids comparing all pairs.
    """
    label_by_normalized: dict[str, str] = {}
    label_by_variant: dict[str, str] = {}
    for label, count in label_counts.most_common():
        normalized = re.sub(r"[\s_]+|(?<=[^\W\d])-|\.$", "", label.casefold())
        variants = [normalized]
        if len(normalized) > 3 and not re.search(r"\d", normalized):
            variants += [normalized[:i] + normalized[i + 1 :] for i in range(len(normalized))]
        similar = (label_by_variant[variant] for variant in variants if variant in label_by_variant)
        min_count = _MIN_TYPO_FREQUENCY_RATIO * count
        corrections = (other for other in similar if label_counts[other] >= min_count)
        correction = label_by_normalized.get(normalized) or next(corrections, None)
        if correction and normalized:
            yield label, correction
        else:
            label_by_normalized.setdefault(normalized, label)
            for variant in variants:
                label_by_variant.setdefault(variant, label)


def _find_inputs_in_prompt(cases: list[_TokenizedCase], prompt: str) -> Iterator[LintFinding]:
    """Yield a finding for each input of at least _MIN_QUOTED_WORDS words that the prompt quotes."""
    prompt_words = re.findall(_WORD_PATTERN, prompt.casefold())
    # Looking up an input's first words avoids a substring search for most cases.
    prompt_ngrams = {
        tuple(prompt_words[start : start + _MIN_QUOTED_WORDS])
        for start in range(len(prompt_words) - _MIN_QUOTED_WORDS + 1)
    }
    prompt_text = f" {' '.join(prompt_words)} "
    for case, words in cases:
        first_words = tuple(words[:_MIN_QUOTED_WORDS])
        if first_words in prompt_ngrams and f" {' '.join(words)} " in prompt_text:
            message = f"The prompt quotes {_quote_input(case)}, so a pass proves little."
            yield _build_finding("in_prompt", message, [case])


def _find_near_duplicates(cases: list[_TokenizedCase]) -> Iterator[LintFinding]:
    """Yield a finding for each group of nearly identical inputs."""
    clusters = _group_cases(_assign_clusters(cases), (case for case, _ in cases))
    for cluster in clusters.values():
        if len(cluster) > 1:
            inputs = format_list([_quote_input(case) for case in cluster], 2)
            message = f"These inputs are nearly the same: {inputs}."
            yield _build_finding("near_duplicate", message, cluster)


def _assign_clusters(cases: list[_TokenizedCase]) -> Iterator[int]:
    """Yield, for each case, the index of the first case in its cluster of near-duplicates.

    Inputs are near-duplicates if they have the same words, or similar bigrams and the same labels
    and numbers. Similar inputs with different labels or numbers are useful contrasts. Each input is
    compared only with a few that share its rarest bigrams, which keeps the time linear.
    """
    bigram_sets = [set(_hash_bigrams(words)) for _, words in cases]
    counts = Counter(bigram for bigrams in bigram_sets for bigram in bigrams)
    # Bigrams that occur in over a tenth of the cases come from a template, and are ignored.
    max_count = max(20, len(cases) / 10)
    template_bigrams = {bigram for bigram, count in counts.items() if count > max_count}
    cluster_by_text: dict[str, int] = {}
    clusters_by_bigram: dict[tuple[int, int], list[int]] = defaultdict(list)  # per signature
    for index, (case, words) in enumerate(cases):
        bigrams = bigram_sets[index]
        bigrams -= template_bigrams
        numbers = (word for word in words if word[-1].isdigit())
        signature = hash((*sorted(_get_labels(case).items()), *numbers))
        shared = (item for item in _hash_bigrams(words) if item in bigrams and counts[item] > 1)
        rarest = sorted(shared, key=counts.__getitem__)[:_MAX_INDEXED_BIGRAMS]
        candidates: set[int] = set()
        for bigram in rarest:
            candidates.update(clusters_by_bigram[signature, bigram][-_MAX_CANDIDATES_PER_BIGRAM:])
        matches = (
            other for other in sorted(candidates) if _are_similar(bigrams, bigram_sets[other])
        )
        cluster = next(matches, index)
        if words:
            cluster = cluster_by_text.setdefault(" ".join(words), cluster)
        if cluster == index:
            for bigram in rarest:
                clusters_by_bigram[signature, bigram].append(index)
        yield cluster


def _are_similar(first_bigrams: set[int], second_bigrams: set[int]) -> bool:
    """Return whether at most 20% of the bigrams, and at most _MAX_DIFFERING_BIGRAMS, differ."""
    max_difference = min(_MAX_DIFFERING_BIGRAMS, len(first_bigrams | second_bigrams) / 5)
    return len(first_bigrams ^ second_bigrams) <= max_difference


def _hash_bigrams(words: list[str]) -> Iterator[int]:
    """Yield a hash of each pair of adjacent words. Each repetition of a pair hashes differently.

    Hashes take less memory than the pairs.
    """
    occurrences: dict[tuple[str, str], int] = {}
    for bigram in pairwise(["", *words, ""]):
        occurrences[bigram] = occurrences.get(bigram, 0) + 1
        yield hash((bigram, occurrences[bigram]))


def _check_category_sizes(cases: Sequence[Case], max_drop: float | None) -> Iterator[LintFinding]:
    """Yield a finding if one case moves the pass rate of a category by more than `max_drop`."""
    min_size = _compute_min_case_count(max_drop or _DEFAULT_MAX_CATEGORY_DROP)
    sizes = Counter(case["category"] for case in cases if "category" in case)
    undersized = {category: size for category, size in sorted(sizes.items()) if size < min_size}
    if undersized:
        details = format_list([f"{name!r} has {size}" for name, size in undersized.items()], 10)
        message = f"A category needs {min_size} cases for its rate to be of use: {details}."
        affected_cases = (case for case in cases if case.get("category") in undersized)
        yield _build_finding("thin_category", message, affected_cases)


def _check_dataset_size(cases: Sequence[Case], max_drop: float | None) -> Iterator[LintFinding]:
    """Yield a finding if one case moves the overall pass rate by more than `max_drop`."""
    if not cases or not max_drop:
        return
    min_size = _compute_min_case_count(max_drop)
    if len(cases) < min_size:
        yield LintFinding(
            "too_small",
            f"With {format_count(len(cases), 'case')}, one is worth {100 / len(cases):.3g} points, "
            f"but max_drop is {100 * max_drop:g}. The gate needs {min_size:,} cases to see a drop "
            "that small.",
        )


def _compute_min_case_count(max_drop: float) -> int:
    """Return the fewest cases for which one case moves the pass rate by at most `max_drop`."""
    return math.ceil(round(1 / max_drop, 6))  # rounding removes floating-point error
