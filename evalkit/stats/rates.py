"""Pass rate intervals and percentiles. Every run needs these, so they do not import numpy."""

from collections.abc import Sequence
from math import sqrt

Z_95 = 1.959963984540054  # the 97.5th percentile of the standard normal distribution


def compute_wilson_interval(passed_count: int, total_count: int) -> tuple[float, float]:
    """Compute the lower and upper bounds of the 95% Wilson score interval of a pass rate.

    Unlike the Wald interval, it stays within [0, 1] and has a nonzero width when every case
    passes. If `total_count` is 0, the interval is [0, 1].
    """
    failed_count = total_count - passed_count
    center = passed_count + Z_95**2 / 2
    half_width = Z_95 * sqrt(passed_count * failed_count / max(total_count, 1) + Z_95**2 / 4)
    denominator = total_count + Z_95**2
    low = (center - half_width) / denominator if passed_count else 0.0
    high = (center + half_width) / denominator if failed_count else 1.0
    return low, high


def compute_percentile(values: Sequence[float], fraction: float) -> float | None:
    """Compute the `fraction` quantile (0 to 1) by linear interpolation, or None for no values."""
    if not values:
        return None
    ordered = sorted(values)
    position = fraction * (len(ordered) - 1)
    lower = int(position)
    upper = min(lower + 1, len(ordered) - 1)
    return ordered[lower] + (ordered[upper] - ordered[lower]) * (position - lower)
