"""Closed-form sample sizes, for advising how many labels a judge needs."""

from evalkit.stats.rates import Z_95


def compute_wilson_sample_size(rate: float, lower_bound: float) -> float:
    """Compute the sample size at which the 95% Wilson interval of `rate` starts at `lower_bound`.

    `lower_bound` must be less than `rate`. The result is 0 if `lower_bound` is not positive.
    """
    return Z_95**2 * max(lower_bound, 0) * (1 - lower_bound) / (rate - lower_bound) ** 2


def compute_association_sample_size(tp: int, fn: int, fp: int, tn: int) -> float | None:
    """Compute the sample size at which a 2x2 table with these proportions becomes significant.

    The chi-squared statistic is the sample size times phi squared, so it reaches the 5% level at
    z squared over phi squared. Kappa has the same sign as phi, so this is also approximately where
    kappa's 95% interval excludes zero.

    Returns:
        The sample size, or None if the table has no positive association.
    """
    determinant = tp * tn - fn * fp
    if determinant <= 0:
        return None
    phi_squared = determinant**2 / ((tp + fn) * (fp + tn) * (tp + fp) * (fn + tn))
    return Z_95**2 / phi_squared
