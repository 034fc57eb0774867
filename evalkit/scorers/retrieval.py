"""The `retrieval` scorer, which evaluates a ranked list of sources."""

import math
from collections.abc import Iterable
from typing import Any, Unpack

from evalkit._utils.docstrings import document_options
from evalkit._utils.text import compute_digest, format_list, truncate_line
from evalkit.cases import Case, normalize_column_name
from evalkit.cases.cells import normalize_name
from evalkit.cases.python_literals import parse_container_literal
from evalkit.errors import ConfigError, TrialError
from evalkit.pipeline.context import TrialContext
from evalkit.scorers.base import Score, Scorer, ScorerInput, Scores
from evalkit.scorers.equality import format_reason_value
from evalkit.scorers.output_part import PartOptions


@document_options(PartOptions)
def retrieval(
    k: int | None = None,
    *,
    pass_at: float = 1,
    column: str = "expected_sources",
    name: str = "retrieval",
    **part: Unpack[PartOptions],
) -> Scorer:
    """Create a scorer that passes when the top `k` sources include the case's `expected_sources`.

    The output is a ranked list of ids, or of objects with an `id`. A repeated source counts once,
    at its first rank. The subscores are `recall`, `precision`, `mrr` and `ndcg`.

    Args:
        k: Number of top-ranked sources to evaluate. Default: all of them.
        pass_at: Minimum fraction of the expected sources (or of `k`, if that is smaller) that must
            be retrieved. Greater than 0 and at most 1.
        column: Column with the expected sources: one id, a list of ids, or a mapping from each id
            to its relevance grade. Cases with no expected source are skipped.
        name: Name of the score.
        **part: The part of the output that lists the sources. Default: all of it.

    Returns:
        A scorer to pass to `Suite`.

    Raises:
        ConfigError: If `k`, `pass_at` or an option is invalid.

    Examples:
        >>> cases = [{"expected_sources": ["plans"]}]
        >>> scorer = ek.retrieval(k=2, field="sources")
        >>> suite = ek.Suite(cases, lambda: {"sources": ["trial", "plans", "faq"]}, [scorer])
        >>> scores = suite.run(progress=False).scores
        >>> scores.set_index("scorer").value[["retrieval.recall", "retrieval.mrr"]].tolist()
        [1.0, 0.5]
    """
    if k is not None and (type(k) is not int or k < 1):
        raise ConfigError(f"{name}: k must be an integer of at least 1, not {k!r}.")
    if not 0 < pass_at <= 1:
        raise ConfigError(f"{name}: pass_at must be greater than 0 and at most 1, not {pass_at}.")
    return _RetrievalScorer(k, pass_at, normalize_column_name(column), name).with_part(part)


class _RetrievalScorer(Scorer):
    """Implementation of `retrieval`."""

    subscores = ("recall", "precision", "mrr", "ndcg")

    def __init__(self, k: int | None, pass_at: float, column: str, name: str) -> None:
        self.name = name
        self.columns = [column]
        self.required_columns_text = column
        self._column = column
        self._k = k
        self._pass_at = pass_at

    def is_applicable(self, case: Case) -> bool:
        return bool(self._read_relevance_grades(case))

    def compute_fingerprint(self) -> str:
        return compute_digest(["retrieval", self._k, float(self._pass_at), self.columns])

    async def score(self, scorer_input: ScorerInput, case: Case, context: TrialContext) -> Scores:
        """Compute the verdict and the ranking metrics over the top `k` sources."""
        scorer_input = self._extract_part(scorer_input)
        grades = self._read_relevance_grades(case)
        try:
            ranked_ids = _extract_source_ids(_try_parse_container(scorer_input.data))[: self._k]
        except ValueError as error:
            raise TrialError(f"{error}. Name the ids, as in field: sources.doc_id.") from None
        hit_ranks = [rank for rank, source_id in enumerate(ranked_ids, 1) if source_id in grades]
        ranked_grades = [grades.get(source_id, 0) for source_id in ranked_ids]
        ideal_grades = sorted(grades.values(), reverse=True)[: self._k]
        metrics = {
            "recall": len(hit_ranks) / len(grades),
            "precision": len(hit_ranks) / (self._k or len(ranked_ids) or 1),
            "mrr": 1 / hit_ranks[0] if hit_ranks else 0.0,
            "ndcg": _compute_dcg(ranked_grades) / _compute_dcg(ideal_grades),
        }
        passed = len(hit_ranks) / len(ideal_grades) >= self._pass_at
        reason = ""
        if not passed:
            reason = scorer_input.missing_part_reason or _describe_misses(grades, ranked_ids)
        subscores = {f"{self.name}.{metric}": Score(value) for metric, value in metrics.items()}
        return {self.name: Score(float(passed), passed, reason), **subscores}

    def _read_relevance_grades(self, case: Case) -> dict[str, float]:
        """Return the grade of each relevant source, by id. An ungraded source has the grade 1."""
        sources = _try_parse_container(case.get(self._column))
        if not isinstance(sources, dict):
            return dict.fromkeys(_extract_source_ids(sources), 1)
        if not all(isinstance(grade, int | float) and grade >= 0 for grade in sources.values()):
            raise ValueError(
                f"{self._column} must map each id to a non-negative grade, "
                f"not {format_reason_value(sources)}"
            )
        return {normalize_name(source_id): grade for source_id, grade in sources.items() if grade}


def _try_parse_container(value: Any) -> Any:
    """Parse a string that contains a list or dict literal. Return any other value unchanged."""
    container = parse_container_literal(value)
    return value if container is None else container


def _extract_source_ids(sources: Any) -> list[str]:
    """Return the distinct ids of one source or a list of them, in order of first occurrence.

    Ids repeat when several chunks come from one document.

    Raises:
        ValueError: If a source is a list, or an object without an `id`.
    """
    items = sources if isinstance(sources, list) else [sources]
    source_ids = [item.get("id", item) if isinstance(item, dict) else item for item in items]
    for source_id in source_ids:
        if isinstance(source_id, dict | list):
            raise ValueError(
                "a source must be an id, or an object with an `id`, "
                f"not {format_reason_value(source_id)}"
            )
    return list(dict.fromkeys(filter(None, map(normalize_name, source_ids))))


def _compute_dcg(grades: Iterable[float]) -> float:
    """Compute the discounted cumulative gain of relevance grades in rank order."""
    return math.fsum(grade / math.log2(rank + 1) for rank, grade in enumerate(grades, 1))


def _describe_misses(grades: dict[str, float], ranked_ids: list[str]) -> str:
    """Build a failure reason that lists the missed sources and the retrieved ones."""
    missed_ids = [source_id for source_id in grades if source_id not in ranked_ids]
    reason = f"missed {_format_ids(missed_ids)}, and got {_format_ids(ranked_ids) or 'nothing'}"
    # A single id that contains a delimiter was probably intended as several ids.
    if len(grades) == 1 and any(delimiter in missed_ids[0] for delimiter in ",;|\n"):
        reason += '. Several sources are written as a list: ["a", "b"]'
    return reason


def _format_ids(source_ids: list[str]) -> str:
    """Format source ids as a list of quoted, truncated strings."""
    return format_list([repr(truncate_line(source_id, 40)) for source_id in source_ids])
