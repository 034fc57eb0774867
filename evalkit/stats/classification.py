"""Precision, recall and F1, matching scikit-learn with `zero_division=0`."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

ConfusionCounts = Counter[tuple[str, str]]  # keyed by (expected label, predicted label)


class LabelMetrics(NamedTuple):
    """The metrics of one class label, or an average over labels.

    `support` is the number of items that have `label` as their expected label.
    """

    label: str
    precision: float
    recall: float
    f1: float
    support: int


def compute_label_metrics(counts: ConfusionCounts) -> list[LabelMetrics]:
    """Compute the metrics of each expected label, sorted by label.

    A label that is predicted but never expected has no row. It only lowers other labels' recall.
    """
    expected_counts = Counter[str]()
    predicted_counts = Counter[str]()
    for (expected, predicted), count in counts.items():
        expected_counts[expected] += count
        predicted_counts[predicted] += count

    rows = []
    for label, support in sorted(expected_counts.items()):
        true_positives = counts[label, label]
        predicted_count = predicted_counts[label]
        precision = true_positives / predicted_count if predicted_count else 0.0
        recall = true_positives / support
        f1 = 2 * true_positives / (support + predicted_count)
        rows.append(LabelMetrics(label, precision, recall, f1, support))
    return rows


def compute_average_metrics(rows: Sequence[LabelMetrics]) -> list[LabelMetrics]:
    """Return the "macro" (unweighted) and "weighted" (by support) averages, or [] for no rows."""
    if not rows:
        return []
    supports = [row.support for row in rows]
    return [
        LabelMetrics(
            label=name,
            precision=fmean([row.precision for row in rows], weights),
            recall=fmean([row.recall for row in rows], weights),
            f1=fmean([row.f1 for row in rows], weights),
            support=sum(supports),
        )
        for name, weights in (("macro", [1] * len(rows)), ("weighted", supports))
    ]


def compute_classification_metrics(counts: ConfusionCounts) -> dict[str, float]:
    """Compute every metric, under names such as `accuracy`, `macro_f1` and `precision.fraud`."""
    rows = compute_label_metrics(counts)
    if not rows:
        return {}
    averages = compute_average_metrics(rows)
    metrics: dict[str, float] = {}
    for name in ("precision", "recall", "f1"):
        metrics |= {f"{name}.{row.label}": getattr(row, name) for row in rows}
        metrics |= {f"{row.label}_{name}": getattr(row, name) for row in averages}
    metrics["accuracy"] = metrics["weighted_recall"]
    return metrics
