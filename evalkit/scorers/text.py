"""Scorers for prose: `contains`, `excludes`, `regex`, `mentions` and `similar`."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, Self, Unpack

from evalkit._utils.docstrings import document_options
from evalkit._utils.structured import find_json
from evalkit._utils.text import compute_digest, format_list, to_text, truncate_line
from evalkit.cases import Case, normalize_column_name
from evalkit.errors import ConfigError
from evalkit.pipeline.context import TrialContext
from evalkit.scorers.base import (
    PASSING_SCORE,
    Rule,
    Score,
    Scorer,
    ScorerInput,
    Scores,
    build_failing_score,
)
from evalkit.scorers.embeddings import embed, validate_scripts
from evalkit.scorers.expected_rule import ExpectedRule, resolve_label_columns
from evalkit.scorers.normalization import normalize_prose
from evalkit.scorers.output_part import PartOptions, compile_pattern
from evalkit.scorers.term_matching import LabelMatcher, TermMatcher, normalize_label

Terms = Sequence[str] | str | None


@document_options(PartOptions)
def contains(
    terms: Terms = None,
    *,
    ignore_case: bool = True,
    name: str = "contains",
    **part: Unpack[PartOptions],
) -> Scorer:
    """Create a scorer that passes when the output contains all of `terms` and `expected_contains`.

    A term must start at the start of a word, and must not split a number: "refund" matches
    "refunded", but "5 days" does not match "15 days". Typography, markup and digit grouping in
    the output are ignored. The score is the fraction of terms that are present.

    Args:
        terms: One term or a list of them, required in every case in addition to the terms in the
            case's `expected_contains` column.
        ignore_case: Whether to match case-insensitively.
        name: Name of the score.
        **part: The part of the output to score. Default: all of it.

    Returns:
        A scorer to pass to `Suite`.

    Raises:
        ConfigError: If a term is empty, or an option is invalid.

    Examples:
        >>> cases = [{"expected_contains": "5 days"}, {"expected_contains": "15 days"}]
        >>> suite = ek.Suite(cases, lambda: "Refunded in **15** days.", [ek.contains("refund")])
        >>> suite.run(progress=False).pass_rate
        0.5
    """
    return _TermsRule(name, terms, ignore_case, must_be_present=True).with_part(part)


@document_options(PartOptions)
def excludes(
    terms: Terms = None,
    *,
    ignore_case: bool = True,
    name: str = "excludes",
    **part: Unpack[PartOptions],
) -> Scorer:
    """Create a scorer that passes when the output contains none of `terms` or `expected_excludes`.

    Terms are matched as in `contains`. The score is the fraction of terms that are absent.

    Args:
        terms: One term or a list of them, forbidden in every case in addition to the terms in the
            case's `expected_excludes` column.
        ignore_case: Whether to match case-insensitively.
        name: Name of the score.
        **part: The part of the output to score. Default: all of it.

    Returns:
        A scorer to pass to `Suite`.

    Raises:
        ConfigError: If a term is empty, or an option is invalid.
    """
    return _TermsRule(name, terms, ignore_case, must_be_present=False).with_part(part)


class _TermsRule(Rule):
    """Implementation of `contains` (if `must_be_present`) and `excludes`."""

    def __init__(self, name: str, terms: Terms, ignore_case: bool, must_be_present: bool) -> None:
        self._shared_terms = _to_string_list(terms)
        if not all(term.strip() for term in self._shared_terms):
            raise ConfigError(f"{name} was given an empty term, which matches every output.")
        self._ignore_case = ignore_case
        self._must_be_present = must_be_present
        self._column = "expected_contains" if must_be_present else "expected_excludes"
        super().__init__(name, [self._shared_terms, ignore_case], [self._column])

    def _get_expected(self, case: Case) -> list[str] | None:
        case_terms = case.get(self._column) or []
        if not all(term.strip() for term in case_terms):
            raise ValueError(f"{self._column} has an empty term, which matches every output")
        return [*self._shared_terms, *case_terms] or None

    def _check_output(self, scorer_input: ScorerInput, expected: list[str]) -> Score:
        matcher = TermMatcher(_build_searchable_text(scorer_input), self._ignore_case)
        failed_terms = [
            repr(term) for term in expected if matcher.contains_term(term) != self._must_be_present
        ]
        if not failed_terms:
            return PASSING_SCORE
        verb = "lacks" if self._must_be_present else "holds"
        reason = f"{verb} {format_list(failed_terms, 10)}"
        return Score(1 - len(failed_terms) / len(expected), False, reason)


def _to_string_list(terms: Terms) -> list[str]:
    """Convert None, one term or a sequence of terms to a list. Numbers become strings."""
    if isinstance(terms, str | int | float):
        return [to_text(terms)]
    return [] if terms is None else list(map(to_text, terms))


def _build_searchable_text(scorer_input: ScorerInput) -> str:
    """Join the output's text and, for JSON, each of its decoded string values with NUL.

    Decoding prevents escaped quotes and line breaks from hiding a term.
    """
    pending_values = []
    if not isinstance(scorer_input.data, str):
        pending_values.append(scorer_input.data)
    elif "\\" in scorer_input.text:
        with suppress(ValueError):
            pending_values.append(find_json(scorer_input.text))
    texts = [scorer_input.text]
    while pending_values:
        value = pending_values.pop()
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, dict | list):
            pending_values.extend(value.values() if isinstance(value, dict) else value)
    return "\0".join(texts)


@document_options(PartOptions)
def regex(
    pattern: str | re.Pattern[str] | None = None,
    *,
    name: str = "regex",
    **part: Unpack[PartOptions],
) -> Scorer:
    """Create a scorer that passes when a regular expression matches anywhere in the output.

    Args:
        pattern: The regular expression, which is applied to the output without normalization.
            Default: each case's `expected_regex`.
        name: Name of the score.
        **part: The part of the output to score. Default: all of it.

    Returns:
        A scorer to pass to `Suite`.

    Raises:
        ConfigError: If `pattern` is empty or invalid, or an option is invalid.
    """
    try:
        return _RegexRule(_to_pattern(pattern), name).with_part(part)
    except ValueError as error:
        raise ConfigError(f"{name}: {error}.") from None


class _RegexRule(Rule):
    """Implementation of `regex`."""

    def __init__(self, pattern: re.Pattern[str] | None, name: str) -> None:
        self._pattern = pattern
        if pattern:
            super().__init__(name, ["regex", pattern.pattern, pattern.flags], [])
        else:
            super().__init__(name, "regex", ["expected_regex"])

    def _get_expected(self, case: Case) -> re.Pattern[str] | None:
        return self._pattern or _to_pattern(case.get("expected_regex"))

    def _check_output(self, scorer_input: ScorerInput, expected: re.Pattern[str]) -> Score:
        if expected.search(scorer_input.text):
            return PASSING_SCORE
        return build_failing_score(f"no match for {truncate_line(expected.pattern)}")


def _to_pattern(source: Any) -> re.Pattern[str] | None:
    """Compile `source` unless it is a pattern or None. Raise ValueError if it is invalid."""
    return source if isinstance(source, re.Pattern | None) else compile_pattern(to_text(source))


@document_options(PartOptions)
def mentions(
    labels: Terms = None,
    *,
    column: str = "expected",
    name: str = "mentions",
    **part: Unpack[PartOptions],
) -> Scorer:
    """Create a scorer that passes when the output names the expected label and no other label.

    A label must be a complete word, in any letter case. `card_arrival` also matches "card
    arrival". A directly negated label does not count, so "not safe" does not name `safe`.

    Args:
        labels: Labels to recognize in addition to those that any case expects.
        column: Column with the expected label. The default also accepts any item of
            `expected_any`, and falls back to `expected_category`.
        name: Name of the score.
        **part: The part of the output to score. Default: all of it.

    Returns:
        A scorer to pass to `Suite`.

    Raises:
        ConfigError: If an option is invalid.

    Examples:
        >>> cases = [{"expected": "billing"}, {"expected": "shipping"}]
        >>> suite = ek.Suite(cases, lambda: "This is billing, not shipping.", [ek.mentions()])
        >>> suite.run(progress=False).pass_rate
        0.5
    """
    return _MentionsRule(_to_string_list(labels), column, name).with_part(part)


class _MentionsRule(ExpectedRule):
    """Implementation of `mentions`."""

    def __init__(self, extra_labels: list[str], column: str, name: str) -> None:
        self._extra_labels = extra_labels
        self._matcher = LabelMatcher([])  # replaced by `bind`
        self._normalize_label = cache(normalize_label)  # many cases share a label
        super().__init__(name, ["mentions", sorted(extra_labels)], resolve_label_columns(column))

    def bind(self, cases: Sequence[Case], column_names: Collection[str], has_fixture: bool) -> Self:
        """Return a copy that recognizes the extra labels and those that any case expects."""
        bound_rule = super().bind(cases, column_names, has_fixture)
        labels = set(map(self._normalize_label, self._extra_labels))
        for case in cases:
            labels |= bound_rule._read_expected_labels(case)
        return bound_rule._copy_with(_matcher=LabelMatcher(sorted(labels)))

    def compute_fingerprint(self) -> str:
        """Hash the options with `expected_<field>`, if bound, since it determines the labels."""
        if self._field_column:
            return compute_digest([self._fingerprint_options, self.columns])
        return super().compute_fingerprint()

    def _read_expected_labels(self, case: Case) -> set[str]:
        """Return the case's expected labels, normalized and non-empty."""
        values = self._read_expected_values(case, self.columns)
        return {self._normalize_label(to_text(value)) for value in values} - {""}

    def _get_expected(self, case: Case) -> list[set[str]] | None:
        """Return all expected labels as one value, so that naming several of them passes."""
        labels = self._read_expected_labels(case)
        return [labels] if labels else None

    def _check_output(self, scorer_input: ScorerInput, expected: set[str]) -> Score:
        named, negated = self._matcher.find_mentions(_build_searchable_text(scorer_input))
        unexpected_text = format_list([repr(label) for label in sorted(named - expected)])
        if named & expected:
            if unexpected_text:
                return build_failing_score(f"also names {unexpected_text}")
            return PASSING_SCORE
        negated_expected = negated & expected
        verb = "denies" if negated_expected else "does not name"
        expected_text = " or ".join(map(repr, sorted(negated_expected or expected)))
        reason = f"{verb} {expected_text}"
        if unexpected_text:
            reason += f", but names {unexpected_text}"
        predicted_label = next(iter(named)) if len(named) == 1 else None
        return Score(0.0, False, reason, said=predicted_label)


@document_options(PartOptions)
def similar(
    threshold: float = 0.8,
    *,
    model: str | None = None,
    column: str = "expected",
    name: str = "similar",
    **part: Unpack[PartOptions],
) -> Scorer:
    """Create a scorer that passes when the embeddings of the output and `expected` are similar.

    The score is their cosine similarity. It measures topic rather than correctness: a sentence and
    its negation are similar. A trial is an error if the model does not support the text's script.

    Args:
        threshold: Minimum cosine similarity that passes, from -1 to 1.
        model: The embedding model, as for `embed`. Default: a local English model, which is
            downloaded on first use.
        column: Column with the expected text. The default also accepts any item of
            `expected_any`.
        name: Name of the score.
        **part: The part of the output to score. Default: all of it.

    Returns:
        A scorer to pass to `Suite`.

    Raises:
        ConfigError: If `threshold` is out of range, or an option is invalid.
    """
    if not -1 <= threshold <= 1:
        raise ConfigError(f"{name}: threshold must be between -1 and 1, not {threshold}.")
    return _SimilarityRule(threshold, model, normalize_column_name(column), name).with_part(part)


class _SimilarityRule(ExpectedRule):
    """Implementation of `similar`."""

    def __init__(self, threshold: float, model: str | None, column: str, name: str) -> None:
        self._threshold = threshold
        self._model = model
        fingerprint_options = ["similar", threshold, model] if model else ["similar", threshold]
        super().__init__(name, fingerprint_options, [column])

    async def score(self, scorer_input: ScorerInput, case: Case, context: TrialContext) -> Scores:
        """Score on a worker thread, because embedding would block the event loop."""
        compute_score = partial(self._score_output, self._extract_part(scorer_input), case)
        return {self.name: await context.call(compute_score, is_async=False)}

    def _check_output(self, scorer_input: ScorerInput, expected: Any) -> Score:
        texts = [normalize_prose(scorer_input.text), normalize_prose(to_text(expected))]
        validate_scripts(texts, self._model)
        output_vector, expected_vector = embed(texts, self._model)
        # Rounding gives identical texts a similarity of exactly 1.
        similarity = round(float(output_vector @ expected_vector), 5)
        reason = f"similarity {similarity:.2f}, needs {self._threshold:g}"
        return Score(similarity, similarity >= self._threshold, reason)
