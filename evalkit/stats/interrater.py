"""Inter-rater agreement statistics, with 95% intervals.

A *cell* is a pair of ratings, one from each rater. Every statistic is a function of the cells'
weights. Its interval is the central 95% of that function over random weights: a Bayesian
bootstrap. Each draw adds one pseudo-observation, which agrees or disagrees with equal probability.
Without it, 20 agreements out of 20 would have an interval of zero width. For a single rate, the
result is the mid-p interval.

The private functions share these arrays:

- `cell_weights` has one column per cell. Row 0 is the observed data, and each later row is a
  bootstrap draw. `proportions` is the same with each row normalised to sum to 1.
- `human_codes` and `judge_codes` hold each cell's two ratings, as indexes into the sorted levels.
- A statistic has one value per row, which is NaN where the statistic is undefined.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evalkit.stats.corrected_rate import (
    DRAW_COUNT,
    compute_effective_sample_size,
    sample_posterior_rates,
)
from evalkit.stats.rates import compute_wilson_interval

Array = NDArray[Any]

_MAX_BOOTSTRAP_WEIGHTS = 1_000_000  # limits memory use: many cells get fewer draws
_MIN_DRAW_COUNT = 200
_PSEUDO_CELL_COUNT = 64


class IntervalEstimate(NamedTuple):
    """A statistic with its 95% interval."""

    value: float
    low: float
    high: float


def compute_binary_agreement(
    human: ArrayLike, judge: ArrayLike, weights: ArrayLike | None = None
) -> dict[str, IntervalEstimate]:
    """Compute `agreement`, Cohen's `kappa`, `tpr` and `tnr` of two arrays of bools.

    `tpr` is the fraction of human passes that the judge passes, and `tnr` is the fraction of human
    fails that it fails. Undefined statistics are omitted. Without `weights`, the three rates have
    Wilson intervals.
    """
    cell_weights = _bootstrap_binary_cells(human, judge, weights)
    tn, fn, fp, tp = cell_weights.T
    with np.errstate(all="ignore"):
        statistics = _compute_nominal_statistics(
            cell_weights, human_codes=np.array([0, 1, 0, 1]), judge_codes=np.array([0, 0, 1, 1])
        )
        estimates = _summarize_draws(statistics | {"tpr": tp / (tp + fn), "tnr": tn / (tn + fp)})
    if weights is None:
        tn, fn, fp, tp = map(int, cell_weights[0])
        counts = {"agreement": (tp + tn, fp + fn), "tpr": (tp, fn), "tnr": (tn, fp)}
        for name, (correct_count, incorrect_count) in counts.items():
            if name in estimates:
                interval = compute_wilson_interval(correct_count, correct_count + incorrect_count)
                estimates[name] = IntervalEstimate(estimates[name].value, *interval)
    return estimates


def compute_rating_agreement(
    human: ArrayLike,
    judge: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    is_ordinal: bool = False,
) -> dict[str, IntervalEstimate]:
    """Compute the exact-match `agreement` and Cohen's `kappa` of two arrays of ratings.

    With `is_ordinal`, also compute the quadratic `weighted_kappa`, Kendall's `tau` (tau-b) and
    Krippendorff's ordinal `alpha`. The ratings must then be numbers, and may be fractional, such
    as means over raters. Undefined statistics are omitted.
    """
    levels, codes = np.unique(np.concatenate([human, judge]), return_inverse=True)
    item_count = len(codes) // 2
    item_weights = np.ones(item_count) if weights is None else np.asarray(weights, float)
    cell_weights, human_codes, judge_codes = _bootstrap_rating_cells(
        codes[:item_count], codes[item_count:], item_weights, len(levels)
    )
    with np.errstate(all="ignore"):
        statistics = _compute_nominal_statistics(cell_weights, human_codes, judge_codes)
        if is_ordinal:
            proportions = cell_weights / cell_weights.sum(1, keepdims=True)
            statistics["weighted_kappa"] = _compute_weighted_kappa(
                proportions, levels[human_codes], levels[judge_codes]
            )
            statistics["tau"] = _compute_kendall_tau(proportions, human_codes, judge_codes)
            statistics["alpha"] = _compute_krippendorff_alpha(
                proportions, human_codes, judge_codes, item_count
            )
    estimates = _summarize_draws(statistics)
    if weights is None or len(levels) == 1:
        agreement = estimates["agreement"].value
        sample_size = compute_effective_sample_size(item_weights.tolist())
        interval = compute_wilson_interval(round(agreement * sample_size), round(sample_size))
        estimates["agreement"] = IntervalEstimate(agreement, *interval)
    return estimates


def estimate_rogan_gladen_rate(
    human: ArrayLike, judge: ArrayLike, weights: ArrayLike, judge_rate: float, output_count: float
) -> IntervalEstimate | None:
    """Estimate the human pass rate of unlabelled outputs from labels on other outputs.

    The judge's precision depends on the quality of the outputs, so it does not transfer between
    runs. Its TPR and TNR may, and the Rogan-Gladen formula needs only those.

    Args:
        human: Human verdicts on the labelled outputs.
        judge: The judge's verdicts on the labelled outputs.
        weights: Sampling weights of the labelled outputs.
        judge_rate: The judge's pass rate on the unlabelled outputs.
        output_count: Effective number of unlabelled outputs.

    Returns:
        The rate and its 95% interval, or None if the judge is no better than chance.
    """
    tn, fn, fp, tp = _bootstrap_binary_cells(human, judge, weights).T
    rng = np.random.default_rng(1)
    judge_rates = np.append(judge_rate, sample_posterior_rates(rng, judge_rate, output_count))
    with np.errstate(all="ignore"):
        tpr = tp / (tp + fn)
        fpr = fp / (tn + fp)
        rates = np.clip((judge_rates - fpr) / (tpr - fpr), 0, 1)
    is_informative = tpr > fpr
    if not is_informative[0]:
        return None
    # A draw in which the judge is no better than chance is consistent with any rate.
    low = np.quantile(np.where(is_informative, rates, 0), 0.025)
    high = np.quantile(np.where(is_informative, rates, 1), 0.975)
    return _build_estimate(rates[0], low, high)


def _bootstrap_binary_cells(human: ArrayLike, judge: ArrayLike, weights: ArrayLike | None) -> Array:
    """Return `cell_weights` for pass/fail ratings, with the columns TN, FN, FP and TP.

    Labels are sampled within each of the judge's verdicts, so each stratum is resampled separately.
    """
    human_passed = np.asarray(human, bool)
    judge_passed = np.asarray(judge, bool)
    item_weights = np.ones(len(human_passed)) if weights is None else np.asarray(weights, float)
    rng = np.random.default_rng(0)
    columns = []
    for in_stratum in (~judge_passed, judge_passed):
        failed_weight = item_weights[in_stratum & ~human_passed].sum()
        passed_weight = item_weights[in_stratum & human_passed].sum()
        total_weight = failed_weight + passed_weight
        sample_size = compute_effective_sample_size(item_weights[in_stratum].tolist())
        unit_weight = total_weight / sample_size if sample_size else 1.0
        pass_rate = passed_weight / total_weight if sample_size else 0.0
        drawn_totals = rng.standard_gamma(sample_size + 0.5, DRAW_COUNT) * unit_weight
        drawn_rates = sample_posterior_rates(rng, pass_rate, sample_size)
        columns.append(np.append(failed_weight, drawn_totals * (1 - drawn_rates)))
        columns.append(np.append(passed_weight, drawn_totals * drawn_rates))
    return np.column_stack(columns)


def _bootstrap_rating_cells(
    human: Array, judge: Array, item_weights: Array, level_count: int
) -> tuple[Array, Array, Array]:
    """Return `cell_weights`, `human_codes` and `judge_codes`, from per-item level indexes."""
    cell_ids, item_cells = np.unique(human * level_count + judge, return_inverse=True)
    sample_size = compute_effective_sample_size(item_weights.tolist())
    observed = np.bincount(item_cells, item_weights * sample_size / item_weights.sum())
    draw_count = min(max(_MAX_BOOTSTRAP_WEIGHTS // len(cell_ids), _MIN_DRAW_COUNT), DRAW_COUNT)
    rng = np.random.default_rng(0)

    # Each draw's pseudo-observation goes in one of these extra cells. The odd ones disagree.
    pseudo_human = rng.integers(level_count, size=_PSEUDO_CELL_COUNT)
    offsets = rng.integers(1, max(level_count, 2), size=_PSEUDO_CELL_COUNT)
    offsets[::2] = 0
    pseudo_judge = (pseudo_human + offsets) % level_count
    one_hot = np.eye(_PSEUDO_CELL_COUNT)[rng.integers(_PSEUDO_CELL_COUNT, size=draw_count)]
    pseudo_weights = one_hot * rng.exponential(size=(draw_count, 1))

    drawn = rng.standard_gamma(observed, (draw_count, len(cell_ids)))
    cell_weights = np.block([[observed, np.zeros(_PSEUDO_CELL_COUNT)], [drawn, pseudo_weights]])
    human_codes = np.append(cell_ids // level_count, pseudo_human)
    judge_codes = np.append(cell_ids % level_count, pseudo_judge)
    return cell_weights, human_codes, judge_codes


def _summarize_draws(statistics: dict[str, Array]) -> dict[str, IntervalEstimate]:
    """Reduce each statistic to its observed value and interval, omitting the undefined ones."""
    estimates = {}
    for name, values in statistics.items():
        if np.isfinite(values[0]):
            low, high = np.quantile(values[np.isfinite(values)], [0.025, 0.975])
            estimates[name] = _build_estimate(values[0], low, high)
    return estimates


def _build_estimate(value: float, low: float, high: float) -> IntervalEstimate:
    """Convert numpy scalars to an estimate, widening the interval to contain `value`."""
    return IntervalEstimate(float(value), float(min(low, value)), float(max(high, value)))


def _compute_marginals(proportions: Array, human_codes: Array, judge_codes: Array) -> list[Array]:
    """Return the human's and the judge's distribution over levels, each of shape (rows, levels)."""
    level_count = max(human_codes.max(), judge_codes.max()) + 1
    # Giving each row its own range of bins lets one `bincount` call process every row.
    row_offsets = np.arange(len(proportions))[:, None] * level_count
    bin_count = len(proportions) * level_count
    marginals = []
    for codes in (human_codes, judge_codes):
        totals = np.bincount((row_offsets + codes).ravel(), proportions.ravel(), bin_count)
        marginals.append(totals.reshape(-1, level_count))
    return marginals


def _divide_or_nan(numerator: Array, denominator: Array) -> Array:
    """Divide, giving NaN where `denominator` is zero within rounding error.

    That happens when every rating is the same.
    """
    return np.where(denominator > 1e-12, numerator / denominator, np.nan)


def _compute_nominal_statistics(
    cell_weights: Array, human_codes: Array, judge_codes: Array
) -> dict[str, Array]:
    """Compute the exact-match `agreement` and Cohen's `kappa`."""
    totals = cell_weights.sum(1)
    disagreement = cell_weights[:, human_codes != judge_codes].sum(1) / totals
    human, judge = _compute_marginals(cell_weights / totals[:, None], human_codes, judge_codes)
    chance_disagreement = 1 - (human * judge).sum(1)
    kappa = 1 - _divide_or_nan(disagreement, chance_disagreement)
    return {"agreement": 1 - disagreement, "kappa": kappa}


def _compute_weighted_kappa(proportions: Array, human_values: Array, judge_values: Array) -> Array:
    """Compute quadratic weighted kappa from each cell's two numeric ratings.

    It is 1 minus the ratio of the mean squared difference to that of independent raters.
    """
    # Rescaling makes the tolerance of `_divide_or_nan` independent of the ratings' unit.
    value_range = np.ptp(np.concatenate([human_values, judge_values]))
    human = (human_values - human_values[0]) / value_range
    judge = (judge_values - human_values[0]) / value_range
    observed = proportions @ (human - judge) ** 2
    mean_squares = proportions @ (human**2 + judge**2)
    expected = mean_squares - 2 * (proportions @ human) * (proportions @ judge)
    return 1 - _divide_or_nan(observed, expected)


def _compute_krippendorff_alpha(
    proportions: Array, human_codes: Array, judge_codes: Array, item_count: int
) -> Array:
    """Compute ordinal alpha, where the distance of two levels is that of their pooled mid-ranks."""
    human, judge = _compute_marginals(proportions, human_codes, judge_codes)
    pooled = (human + judge) / 2
    mid_ranks = pooled.cumsum(1) - pooled / 2
    observed = (proportions * (mid_ranks[:, human_codes] - mid_ranks[:, judge_codes]) ** 2).sum(1)
    rating_count = 2 * item_count
    expected = 2 * (pooled * (mid_ranks - 0.5) ** 2).sum(1) * rating_count / (rating_count - 1)
    return 1 - _divide_or_nan(observed, expected)


def _compute_kendall_tau(proportions: Array, human_codes: Array, judge_codes: Array) -> Array:
    """Compute tau-b: concordant minus discordant pairs, over the geometric mean of untied pairs.

    To avoid a quadratic table of all pairs of cells, each pair is counted at the highest bit in
    which its `human_codes` differ, as in a merge sort.
    """
    net_concordant = np.zeros(len(proportions))
    judge_level_count = judge_codes.max() + 1
    for bit in range(int(human_codes.max()).bit_length()):
        # A group is the cells whose human codes share all higher bits. This bit splits it into a
        # lower and an upper half. The sort key orders cells by group, then by judge code.
        is_upper = (human_codes >> bit) % 2 == 1
        group_starts = (human_codes >> (bit + 1)) * judge_level_count
        sort_keys = group_starts + judge_codes
        lower_cells = np.flatnonzero(~is_upper)[np.argsort(sort_keys[~is_upper])]
        prefix_sums = np.pad(proportions[:, lower_cells].cumsum(1), [(0, 0), (1, 0)])
        group_start, tie_start, tie_end, group_end = (
            prefix_sums[:, np.searchsorted(sort_keys[lower_cells], boundary[is_upper])]
            for boundary in (
                group_starts,
                sort_keys,
                sort_keys + 1,
                group_starts + judge_level_count,
            )
        )
        concordant = tie_start - group_start
        discordant = group_end - tie_end
        net_concordant += (proportions[:, is_upper] * (concordant - discordant)).sum(1)
    human, judge = _compute_marginals(proportions, human_codes, judge_codes)
    untied_product = (1 - (human**2).sum(1)) * (1 - (judge**2).sum(1))
    normalizer = np.sqrt(_divide_or_nan(np.ones(1), untied_product))
    tau: Array = np.clip(2 * net_concordant * normalizer, -1, 1)
    return tau
