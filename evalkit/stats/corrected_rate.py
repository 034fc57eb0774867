"""The corrected pass rate: the human pass rate of a run, estimated from a labelled sample.

The outputs form two strata: those that the judge passed and those that it failed. The estimate is
the human pass rate in each stratum, weighted by the stratum's size. It is unbiased for any judge.
A more accurate judge only narrows the interval.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # report data contains VerdictStratum, and must load without importing numpy
    from numpy import float64
    from numpy.random import Generator
    from numpy.typing import NDArray

DRAW_COUNT = 4000  # Monte Carlo draws per interval


@dataclass(frozen=True)
class VerdictStratum:
    """A summary of the outputs that received the same verdict from the judge.

    Attributes:
        share: Fraction of the run's trials that are in the stratum.
        rate: Human pass rate of the labelled outputs.
        labelled: Effective sample size of the labelled outputs.
        unlabelled: Effective sample size of the unlabelled outputs.
        known: Fraction of the stratum whose human verdict is determined by the labels.
    """

    share: float
    rate: float
    labelled: float
    unlabelled: float
    known: float


def compute_effective_sample_size(weights: Sequence[float]) -> float:
    """Compute Kish's effective sample size: the number of equal weights with the same precision."""
    return sum(weights) ** 2 / sum(weight * weight for weight in weights) if weights else 0.0


def compute_label_allocation(stratum_size: float, other_size: float) -> float:
    """Compute the fraction of labels to draw from one of two strata: 0.2 to 0.8, in tenths.

    The allocation is proportional to the square roots of the sizes. That is a compromise between
    proportional allocation, which is best for the corrected rate, and equal allocation, which is
    best for the judge's error rates.
    """
    fraction = sqrt(stratum_size) / (sqrt(stratum_size) + sqrt(other_size))
    return min(max(round(fraction, 1), 0.2), 0.8)


def sample_posterior_rates(
    rng: "Generator", observed_rate: float, sample_size: float
) -> "NDArray[float64]":
    """Draw `DRAW_COUNT` true rates from the posterior. The central 95% is the mid-p interval.

    Each is a Beta draw with one pseudo-observation, which is a pass in half of the draws. The
    interval therefore has a nonzero width at a rate of 0 or 1, unlike the normal approximation.
    """
    pseudo_passes = rng.permutation(DRAW_COUNT) % 2
    passes = rng.standard_gamma(observed_rate * sample_size + pseudo_passes)
    failures = rng.standard_gamma(max(1 - observed_rate, 0) * sample_size + 1 - pseudo_passes)
    return passes / (passes + failures)


def estimate_corrected_rate(strata: Sequence[VerdictStratum]) -> tuple[float, float, float]:
    """Return the corrected pass rate and the lower and upper bounds of its 95% interval.

    The interval is for the run's finite set of outputs, so only the unlabelled ones are uncertain,
    and its width is zero once all are labelled. Trials in no stratum count as not passed.
    """
    import numpy as np

    rng = np.random.default_rng(0)
    draws = np.zeros(DRAW_COUNT)
    for stratum in strata:
        unlabelled_count = max(round(stratum.unlabelled), 1)
        true_rates = sample_posterior_rates(rng, stratum.rate, stratum.labelled)
        unlabelled_rates = rng.binomial(unlabelled_count, true_rates) / unlabelled_count
        stratum_rates = stratum.known * stratum.rate + (1 - stratum.known) * unlabelled_rates
        draws += stratum.share * stratum_rates
    rate = min(sum(stratum.share * stratum.rate for stratum in strata), 1.0)
    low, high = np.quantile(draws, [0.025, 0.975]).clip(0, 1).tolist()
    return rate, min(low, rate), max(high, rate)


def adjust_for_unjudged(
    estimate: tuple[float, float, float], judged_fraction: float, unjudged_fraction: float
) -> tuple[float, float, float]:
    """Extend an estimate to the trials on which the judge raised an error.

    The rate assumes that those trials pass as often as the judged ones. The interval allows for
    none or all of them to pass, because a judge may fail only on long or bad outputs.

    Args:
        estimate: Rate, lower bound and upper bound, with unjudged trials counted as not passed.
        judged_fraction: Fraction of all trials that have a verdict. Must be positive.
        unjudged_fraction: Fraction of all trials on which the judge raised an error.

    Returns:
        The adjusted rate, lower bound and upper bound.
    """
    rate, low, high = estimate
    high = min(high + unjudged_fraction, 1.0)
    return min(rate + unjudged_fraction * rate / judged_fraction, high), low, high


def estimate_additional_labels(strata: Sequence[VerdictStratum], width: float) -> int:
    """Estimate how many more labels would narrow the interval to `width` (high minus low)."""

    def is_narrow_enough(label_count: int) -> bool:
        projected = _project_strata(strata, label_count) if label_count else strata
        _, low, high = estimate_corrected_rate(projected)
        return high - low <= width

    if is_narrow_enough(0):
        return 0
    unlabelled_count = round(sum(stratum.unlabelled for stratum in strata))
    return bisect_left(range(unlabelled_count), True, key=is_narrow_enough)


def _project_strata(strata: Sequence[VerdictStratum], label_count: int) -> list[VerdictStratum]:
    """Return the expected strata after `label_count` more labels.

    Once one stratum is fully labelled, the remaining labels go to the other.
    """
    projected = []
    for stratum in strata:
        others = [other for other in strata if other is not stratum]
        allocation = compute_label_allocation(stratum.share, sum(other.share for other in others))
        overflow = label_count - sum(other.unlabelled for other in others)
        added = min(max(label_count * allocation, overflow), stratum.unlabelled)
        projected.append(
            VerdictStratum(
                share=stratum.share,
                # Smoothed, because an observed rate of 0 or 1 may not hold for the next labels.
                rate=(stratum.rate * stratum.labelled + 0.5) / (stratum.labelled + 1),
                labelled=stratum.labelled + added,
                unlabelled=stratum.unlabelled - added,
                known=stratum.known + (1 - stratum.known) * added / (stratum.unlabelled or 1),
            )
        )
    return projected
