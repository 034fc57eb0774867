"""Agreement between two raters: the `Agreement` result and the functions that compute it.

The dataclass fields are stored in report data and read by templates, so their names are fixed.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any

from evalkit._utils.text import format_count
from evalkit.cases import get_text_dtype
from evalkit.display.markup import render_macro
from evalkit.errors import ConfigError, format_suggestion
from evalkit.labels.ratings import RatingType, format_level, parse_ratings
from evalkit.stats.corrected_rate import VerdictStratum, estimate_additional_labels

if TYPE_CHECKING:
    import pandas as pd

    from evalkit.display.theme import Figure

# `summary` and `plot` accept a grouping's name in the plural or the singular.
_GROUPING_BY_PLURAL = {"categories": "category", "criteria": "criterion", "people": "people"}


@dataclass(frozen=True)
class CorrectedRate:
    """The estimated fraction of a run's trials that people would have passed.

    Attributes:
        rate: The estimate, from 0 to 1.
        low: Lower bound of the 95% interval.
        high: Upper bound of the 95% interval.
        labels: Number of labelled outputs that the estimate is based on.
        rough: Whether the estimate is carried over, or is based on fewer than 60 labels that do
            not cover every output.
        carried_over: Whether the estimate comes from labels on other runs' outputs. It then
            assumes that the judge has the same error rates on this run.
    """

    rate: float
    low: float
    high: float
    labels: int
    rough: bool
    carried_over: bool


@dataclass(frozen=True)
class Disagreement:
    """An output on which the human majority and the judge gave different verdicts.

    Attributes:
        case_id: ID of the case.
        category: Category of the case.
        human: Whether the majority of labellers passed the output.
        judge: Whether the judge passed it.
        reason: The judge's explanation.
        note: The labellers' notes, separated by semicolons.
        labellers: The labellers' names, separated by commas.
        input: The input, as text.
        output: The output, as text.
    """

    case_id: str
    category: str
    human: bool
    judge: bool
    reason: str
    note: str
    labellers: str
    input: str
    output: str


@dataclass(frozen=True)
class SplitVote:
    """An output that some labellers passed and others failed.

    Attributes:
        case_id: ID of the case.
        category: Category of the case.
        tie: Whether equally many labellers passed and failed the output.
        passed_by: Names of the labellers who passed it, separated by commas.
        failed_by: Names of the labellers who failed it, separated by commas.
        judge: Whether the judge passed it.
        note: The labellers' notes, separated by semicolons.
        input: The input, as text.
        output: The output, as text.
    """

    case_id: str
    category: str
    tie: bool
    passed_by: str
    failed_by: str
    judge: bool
    note: str
    input: str
    output: str


@dataclass(frozen=True)
class UnscoredTrialCounts:
    """Counts of a run's trials that have no verdict and so cannot be labelled, by cause.

    Attributes:
        trials: Denominator of the pass rates. It includes `unanswered` and `unjudged`.
        unanswered: Trials in which the task raised an error.
        unjudged: Trials in which the scorer raised an error.
        unfinished: Planned trials that did not execute because the run stopped.
    """

    trials: int = 0
    unanswered: int = 0
    unjudged: int = 0
    unfinished: int = 0

    @property
    def unjudged_fraction(self) -> float:
        """The fraction of `trials` in which the scorer raised an error."""
        return self.unjudged / self.trials if self.trials else 0.0


@dataclass
class Agreement:
    """Statistics on how well a judge agrees with people.

    `ek.agreement` and `Run.agreement` return one. A statistic is None if it is undefined or does
    not apply to the type of rating. Only `Run.agreement` sets the attributes from `scorer` onward.

    Attributes:
        n: Number of items that both sides rated.
        kind: Type of the ratings: "pass/fail", "nominal" or "scale".
        agreement: Fraction of items with identical ratings.
        kappa: Cohen's kappa. 0 is chance agreement and 1 is perfect agreement.
        tpr: Fraction of human passes that the judge passes. For pass/fail ratings.
        tnr: Fraction of human fails that the judge fails. For pass/fail ratings.
        weighted_kappa: Kappa with quadratic weights. For scales.
        tau: Kendall's tau-b. For scales.
        alpha: Krippendorff's ordinal alpha. For scales.
        intervals: The 95% interval `(low, high)` of each defined statistic, by name.
        levels: Names of the rating values, in display order.
        counts: Unweighted item counts, as `counts[human_level][judge_level]`. Zeros are omitted.
        scorer: Name of the scorer that was compared with the labels.
        stale: Whether some verdicts come from another version of the scorer.
        superseded: Whether the result is stale because the scorer changed after the run.
        ties: Number of outputs on which the labellers are evenly split. `n` excludes them.
        off_scale: Number of labels with a score that cannot be converted to the current scale.
        gaps: Counts of the run's `trials`, and of those that are `unanswered` (task error),
            `unjudged` (scorer error) or `unfinished`.
        judge_rate: Fraction of the run's trials that the judge passed.
        corrected: Estimated fraction of the run's trials that people would have passed, or None
            if the labels do not support an estimate.
        strata: Summaries of the judge's passes and fails, which `labels_needed` uses.
        categories: Agreement within each case category.
        criteria: Agreement on the scores of each rubric criterion.
        people: Agreement between each pair of labellers, under keys such as "ana vs ben".
        disputed: The rows of `disagreements`.
        divided: The rows of `splits`.
    """

    n: int
    kind: RatingType
    agreement: float | None = None
    kappa: float | None = None
    tpr: float | None = None
    tnr: float | None = None
    weighted_kappa: float | None = None
    tau: float | None = None
    alpha: float | None = None
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    levels: list[str] = field(default_factory=list)
    counts: dict[str, dict[str, int]] = field(default_factory=dict)

    scorer: str | None = None
    stale: bool = False
    superseded: bool = False
    ties: int = 0
    off_scale: int = 0
    gaps: UnscoredTrialCounts = UnscoredTrialCounts()
    judge_rate: float | None = None
    corrected: CorrectedRate | None = None
    strata: list[VerdictStratum] = field(default_factory=list)
    categories: dict[str, "Agreement"] = field(default_factory=dict)
    criteria: dict[str, "Agreement"] = field(default_factory=dict)
    people: dict[str, "Agreement"] = field(default_factory=dict)
    disputed: list[Disagreement] = field(default_factory=list)
    divided: list[SplitVote] = field(default_factory=list)

    @property
    def is_above_chance(self) -> bool:
        """Whether the lower bound of kappa's 95% interval is above zero."""
        return "kappa" in self.intervals and self.intervals["kappa"][0] > 0

    @property
    def confusion(self) -> "pd.DataFrame":
        """The unweighted confusion matrix, with people as rows and the judge as columns."""
        import pandas as pd

        counts = pd.DataFrame.from_dict(self.counts, orient="index")
        matrix = counts.reindex(index=self.levels, columns=self.levels)
        return matrix.fillna(0).astype(int).rename_axis(index="human", columns="judge")

    @property
    def disagreements(self) -> "pd.DataFrame":
        """One row per output that people and the judge graded differently, with their reasons."""
        return _build_frame(Disagreement, self.disputed)

    @property
    def splits(self) -> "pd.DataFrame":
        """One row per output that the labellers disagree on, with who passed and who failed it."""
        return _build_frame(SplitVote, self.divided)

    @property
    def caveats(self) -> list[str]:
        """Warnings about the limits of the statistics. Every view of the result shows them all."""
        caveats = []
        total_trials = format_count(self.gaps.trials, "trial")
        if self.superseded:
            caveats.append(
                "Stale: the scorer has changed since this run, so these figures describe an older "
                "version of it. Run the suite again to measure the current version."
            )
        elif self.stale:
            caveats.append(
                "Stale: the scorer has changed since it judged the labelled outputs, so these "
                "figures describe an older version of it. `evalkit rejudge SUITE` brings them up "
                "to date."
            )
        if self.gaps.unjudged:
            caveats.append(
                f"The judge gave an error on {self.gaps.unjudged:,} of {total_trials}. Its own "
                "pass rate counts them as not passed; the corrected interval allows for none or "
                "all of them to pass."
            )
        if self.gaps.unanswered:
            caveats.append(
                f"The task gave an error on {self.gaps.unanswered:,} of {total_trials}, which did "
                "not pass."
            )
        if self.gaps.unfinished:
            unfinished_trials = format_count(self.gaps.unfinished, "trial")
            caveats.append(f"The run is incomplete: the pass rates leave out {unfinished_trials}.")
        if self.ties:
            caveats.append(
                f"People are evenly split on {format_count(self.ties, 'more output')}. A tie is "
                "excluded from the agreement, and counts as half a pass in the corrected rate. "
                "Add another label to break it."
            )
        if self.off_scale:
            caveats.append(
                f"The scores of {format_count(self.off_scale, 'label')} were given on another "
                "scale, and are left out of the agreement by criterion. Their verdicts still count."
            )
        if self.corrected and self.corrected.carried_over:
            caveats.append(
                "The labels are carried over from other outputs, which assumes that the judge has "
                "the same error rates on this run."
            )
        if "kappa" in self.intervals and not self.is_above_chance:
            caveats.append(
                "These labels do not show that the judge beats chance: kappa's interval reaches "
                "zero."
            )
        return caveats

    def summary(self, by: str | None = None) -> "pd.DataFrame":
        """Tabulate the statistics, overall or by group.

        Args:
            by: "category", "criterion" or "people" (pairs of labellers). The plurals are accepted
                too. By default, the overall statistics are returned.

        Returns:
            Without `by`, one row per statistic, with the columns `statistic`, `value`, `low` and
            `high` (the 95% interval). With `by`, one row per group, with its name, `n`,
            `agreement`, `low`, `high` and the other statistics that apply.

        Raises:
            ConfigError: If `by` is not one of those names.
        """
        import pandas as pd

        if by is None:
            rows = [[name, getattr(self, name), *bounds] for name, bounds in self.intervals.items()]
            return pd.DataFrame(rows, columns=["statistic", "value", "low", "high"])

        groupings = {
            "category": (self.categories, ["kappa", "tpr", "tnr"]),
            "criterion": (self.criteria, ["kappa", "weighted_kappa", "tau", "alpha"]),
            "people": (self.people, ["kappa"]),
        }
        by = _GROUPING_BY_PLURAL.get(by, by)
        if by not in groupings:
            raise ConfigError(f"There is no summary by {by!r}. {format_suggestion(by, groupings)}")
        groups, statistics = groupings[by]
        rows = [
            [name, group.n, group.agreement, *group.intervals["agreement"]]
            + [getattr(group, statistic) for statistic in statistics]
            for name, group in groups.items()
        ]
        float_dtypes = dict.fromkeys(["agreement", "low", "high", *statistics], "float64")
        frame = pd.DataFrame(rows, columns=[by, "n", *float_dtypes])
        return frame.astype({by: get_text_dtype(), "n": int, **float_dtypes})

    def labels_needed(self, width: float) -> int:
        """Estimate how many more labels would narrow the corrected rate's interval to `width`.

        Args:
            width: Target width of the 95% interval (high minus low), as a fraction. For example,
                0.1 is ten percentage points.

        Returns:
            The number of additional labels, or 0 if the interval is already that narrow.

        Raises:
            ConfigError: If this result does not come from `Run.agreement`, if `width` is not in
                (0, 1], or if the judge's errors alone make the interval wider than `width`.
        """
        if not self.strata:
            raise ConfigError("Only a run's agreement has a corrected rate. Use run.agreement().")
        if not 0 < width <= 1:
            raise ConfigError(f"width is a fraction, such as 0.1 for ten points, not {width}.")
        min_width = self.gaps.unjudged_fraction
        if width < min_width:
            raise ConfigError(
                f"No number of labels can reach width={width}: the judge's errors alone make the "
                f"interval {min_width:.0%} wide. Resume the run to judge those trials."
            )
        return estimate_additional_labels(self.strata, width - min_width)

    def plot(self, kind: str = "confusion") -> "Figure":
        """Plot the confusion matrix, or the agreement of each group.

        Args:
            kind: "confusion" (the default), "categories", "criteria" or "people". The singulars
                are accepted too.

        Returns:
            A Plotly figure.

        Raises:
            ConfigError: If `kind` is not one of those names.
        """
        from evalkit.display import charts

        grouping_names = [*_GROUPING_BY_PLURAL, *_GROUPING_BY_PLURAL.values()]
        return charts.plot_by_kind(
            kind,
            confusion=lambda: charts.judge_confusion(self.confusion),
            **dict.fromkeys(grouping_names, lambda: charts.agreement(self.summary(kind))),
        )

    def _repr_html_(self) -> str:
        return render_macro("agreement.html", "card", self)

    def __repr__(self) -> str:
        parts = [f"n {self.n}", *(f"{name} {getattr(self, name):.2f}" for name in self.intervals)]
        if self.ties:
            parts.append(format_count(self.ties, "tie"))
        if error_count := self.gaps.unanswered + self.gaps.unjudged:
            parts.append(format_count(error_count, "errored trial"))
        return f"<Agreement{' (stale)' if self.stale else ''}: {', '.join(parts)}>"


def agreement(human: Iterable[Any], judge: Iterable[Any]) -> Agreement:
    """Measure the agreement between two raters.

    The type of rating is detected from the values. Bools, 0 and 1, and the words pass, fail, yes
    and no are pass/fail ratings. Other numbers are a scale. Anything else is a nominal label.

    Args:
        human: The reference ratings, as a Series or a list.
        judge: The other rater's ratings. Two Series are paired by index, and anything else by
            position. A pair with a missing rating is dropped.

    Returns:
        The statistics that apply to the type of rating, with 95% intervals.

    Raises:
        ConfigError: If the ratings cannot be paired, if no pair is complete, or if they mix
            pass/fail with a scale.

    Examples:
        >>> result = ek.agreement(["pass", "pass", "fail", "fail"], [True, False, False, False])
        >>> result.n, result.agreement, result.kappa
        (4, 0.75, 0.5)
    """
    return measure_agreement(*parse_ratings(human, judge))


def measure_agreement(
    rating_type: RatingType,
    human: Sequence[Any],
    judge: Sequence[Any],
    weights: Sequence[float] | None = None,
) -> Agreement:
    """Compute the statistics and counts of ratings that are already paired and parsed."""
    from evalkit.stats.interrater import compute_binary_agreement, compute_rating_agreement

    if weights and max(weights) - min(weights) < 1e-9:
        weights = None  # unweighted rates get Wilson intervals instead of the bootstrap
    if rating_type == "pass/fail":
        human = [bool(rating) for rating in human]
        judge = [bool(rating) for rating in judge]
        estimates = compute_binary_agreement(human, judge, weights)
        levels = [True, False]
    else:
        is_ordinal = rating_type == "scale"
        estimates = compute_rating_agreement(human, judge, weights, is_ordinal=is_ordinal)
        levels = sorted({*human, *judge})

    result = Agreement(
        len(human), rating_type, levels=list(dict.fromkeys(map(format_level, levels)))
    )
    for name, (value, low, high) in estimates.items():
        setattr(result, name, value)
        result.intervals[name] = low, high
    counts = Counter(zip(map(format_level, human), map(format_level, judge), strict=True))
    for (human_level, judge_level), count in sorted(counts.items()):
        result.counts.setdefault(human_level, {})[judge_level] = count
    return result


def _build_frame(row_type: type, rows: Iterable[Any]) -> "pd.DataFrame":
    """Convert dataclass instances to a DataFrame, which has `row_type`'s columns even if empty."""
    import pandas as pd

    return pd.DataFrame(map(asdict, rows), columns=[column.name for column in fields(row_type)])
