"""Paired comparison of runs on the cases that they share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any

from evalkit._utils.text import format_count
from evalkit.cases import get_text_dtype
from evalkit.display.markup import render_macro
from evalkit.errors import ConfigError
from evalkit.gate.baseline import build_baseline_from_run
from evalkit.gate.changes import CaseChange, Diff, Difference, ScoreChange, Side
from evalkit.gate.diff import compute_diff, compute_side
from evalkit.records.run import RunRecord
from evalkit.reporting.metrics import build_score_breakdown, build_variant_breakdown
from evalkit.results.run import Run, load_run

if TYPE_CHECKING:
    import pandas as pd

    from evalkit.display.theme import Figure

_DTYPES_BY_FIELD_TYPE: dict[Any, str] = {int: "int64", float: "float64", float | None: "float64"}
# Fields of `CaseChange` that are not columns of `Comparison.cases`.
_EXCLUDED_FIELDS = ("scores", "broken_by", "is_gated", "blocks", "before_tally", "failed_before")


@dataclass(repr=False)
class Comparison:
    """Paired differences between a reference, which is a run or a baseline, and later runs.

    `ek.compare` returns one, and `Check.comparison` is one.

    Attributes:
        diffs: One record per later run, of its differences from the reference.
        sides: The statistics of the reference and then of each later run, on the cases that all of
            them share. Default: the two sides of the first diff.
        variants: DataFrame with one row per side.
        categories: DataFrame with one row per later run and category.
        scores: DataFrame with one row per later run and score.
        cases: DataFrame with one row per later run and case.
        notes: Sentences about model drift and about cases that could not be compared.
    """

    diffs: list[Diff]
    sides: list[Side] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sides = self.sides or [self.diffs[0].before, self.diffs[0].after]

    @property
    def variants(self) -> pd.DataFrame:
        """One row per side: pass rate, cost, latency, and the overall paired difference."""
        rows = [(diff.after.variant, diff.overall) for diff in self.diffs if diff.overall]
        differences = (
            _build_variant_frame(Difference, rows)
            .drop(columns=["category", "before", "after"])
            .rename(columns={"n": "shared", "low": "difference_low", "high": "difference_high"})
        )
        frame = _build_variant_frame(Side, [(side.variant, side) for side in self.sides])
        frame = frame.merge(differences, on="variant", how="left")
        # Nullable integers, because the reference's row has no difference.
        return frame.astype(dict.fromkeys(["shared", "broken", "fixed"], "Int64"))

    @property
    def categories(self) -> pd.DataFrame:
        """One row per later run and category, with the difference and its 95% interval."""
        rows = [(diff.after.variant, row) for diff in self.diffs for row in diff.categories]
        return _build_variant_frame(Difference, rows)

    @property
    def scores(self) -> pd.DataFrame:
        """One row per later run and score, with its pass rate or mean before and after."""
        rows = [(diff.after.variant, row) for diff in self.diffs for row in diff.scores]
        return _build_variant_frame(ScoreChange, rows)

    @property
    def cases(self) -> pd.DataFrame:
        """One row per later run and case. `change` has values such as "broken" and "fixed"."""
        rows = [(diff.after.variant, row) for diff in self.diffs for row in diff.cases]
        return _build_variant_frame(CaseChange, rows)

    @property
    def notes(self) -> list[str]:
        """Sentences about model drift and about cases that could not be compared."""
        notes = []
        for diff in self.diffs:
            prefix = f"{diff.after.variant}: " if len(self.diffs) > 1 else ""
            notes += [prefix + note for note in [diff.drift, *diff.notes] if note]
        shared_count = self.sides[0].n
        if any(diff.overall and diff.overall.n > shared_count for diff in self.diffs):
            notes.append(
                f"Pass rates, cost and latency are of the {format_count(shared_count, 'case')} "
                "that every side has a result for. "
                "Each difference uses all the cases that its variant shares with the first."
            )
        return notes

    def plot(self, kind: str = "categories") -> Figure:
        """Create a chart of the comparison.

        Args:
            kind: "categories" for each category's pass rate before and after, or "cost" for each
                side's pass rate against its cost.

        Returns:
            A Plotly figure.

        Raises:
            ConfigError: If `kind` is unknown.
        """
        from evalkit.display import charts

        error_counts = {side.variant: side.errors for side in self.sides}
        return charts.plot_by_kind(
            kind,
            categories=lambda: charts.changes(self.categories, self.sides[0].variant, error_counts),
            cost=lambda: charts.quality_vs_cost(self.variants),
        )

    def to_dict(self) -> dict[str, Any]:
        """Convert the comparison to JSON-serializable data.

        Returns:
            `before`, the reference's statistics, and `after`, a list with each later run's
            differences and, under `variant`, its statistics. `before` and each `variant` cover
            the cases that all sides share.
        """
        reference, *later_sides = self.sides
        return {
            "before": asdict(reference),
            "after": [
                asdict(diff) | {"variant": asdict(side)}
                for diff, side in zip(self.diffs, later_sides, strict=True)
            ],
        }

    def __repr__(self) -> str:
        rates = ", ".join(f"{side.variant} {side.pass_rate:.1%}" for side in self.sides)
        return f"<Comparison on {format_count(self.sides[0].n, 'shared case')}: {rates}>"

    def _repr_html_(self) -> str:
        variant_breakdown = build_variant_breakdown(self.sides, self.diffs)
        score_breakdowns = [build_score_breakdown(diff) for diff in self.diffs]
        return render_macro("cards.html", "comparison", self, variant_breakdown, score_breakdowns)


def compare(before: Run | str, *after: Run | str) -> Comparison:
    """Compare one or more runs with a reference run, on the cases that they share.

    Args:
        before: The reference run, or its id.
        *after: The runs to compare with `before`, or their ids. At least one is required.

    Returns:
        The paired differences overall, and per category, score and case.

    Raises:
        ConfigError: If `after` is empty, a run has no finished trials, or a run shares no
            unchanged case with `before` that has a result in both.
        StoreError: If an id matches no stored run.

    Examples:
        >>> cases = [{"input": "a"}, {"input": "B"}]
        >>> before = ek.Suite(cases, lambda input: input, [ek.regex("^[A-Z]$")]).run()
        >>> after = ek.Suite(cases, lambda input: input.upper(), [ek.regex("^[A-Z]$")]).run()
        >>> comparison = ek.compare(before, after)
        >>> comparison.variants["pass_rate"].tolist()
        [0.5, 1.0]
        >>> comparison.cases["change"].tolist()
        ['fixed', 'same']
    """
    if not after:
        raise ConfigError("A comparison needs at least two runs.")
    runs = [(load_run(run) if isinstance(run, str) else run).record for run in (before, *after)]
    for run in runs:
        if not run.trials:
            raise ConfigError(f"Run {run.id} has no finished trials to compare.")
    return compare_run_records(runs, _create_unique_labels(runs))


def compare_run_records(runs: Sequence[RunRecord], labels: Sequence[str]) -> Comparison:
    """Compare `runs[1:]` with `runs[0]`. `labels` has a unique display name for each run.

    Raises:
        ConfigError: If a run shares no unchanged case with the first that has a result in both.
    """
    reference = runs[0]
    # Hashing each case is needed only to detect edits, so it is skipped if the datasets are equal.
    may_be_edited = not reference.dataset_hash or len({run.dataset_hash for run in runs}) > 1
    snapshots = [
        build_baseline_from_run(run, hashed=may_be_edited and run is reference) for run in runs
    ]

    diffs = []
    for run, label, run_snapshot in zip(runs[1:], labels[1:], snapshots[1:], strict=True):
        diff = compute_diff(
            snapshots[0], run, (labels[0], label), run_snapshot, may_be_edited=may_be_edited
        )
        if diff.overall is None:
            raise ConfigError(
                f"Run {run.id} shares no unchanged case with {labels[0]} that has a result in both."
            )
        diff.before.run_id = reference.id
        diff.notes += _format_incomplete_run_notes([reference, run])
        if (run.repetitions, run.vote) != (reference.repetitions, reference.vote):
            repetitions = format_count(run.repetitions, "repetition")
            diff.notes.append(
                f"The pass rate of {labels[0]} is re-estimated for the {repetitions} and the vote "
                f"of {label}: it passes {diff.overall.before:.1%}."
            )
        diffs.append(diff)

    ids_per_side = _select_side_case_ids(diffs)
    sides = [
        compute_side(run_snapshot, label, sorted(case_ids), run, run.id)
        for run_snapshot, label, case_ids, run in zip(
            snapshots, labels, ids_per_side, runs, strict=True
        )
    ]
    return Comparison(diffs, sides)


def _select_side_case_ids(diffs: list[Diff]) -> list[set[str]]:
    """Return the ids of the cases to compute each side's statistics on, the reference first.

    These are the cases that are paired in every diff. If there are none, each later run uses its
    own paired cases, and the reference uses their union.
    """
    paired_ids = [{case.case_id for case in diff.cases if case.is_paired} for diff in diffs]
    if shared_ids := set.intersection(*paired_ids):
        return [shared_ids] * (len(diffs) + 1)
    return [set.union(*paired_ids), *paired_ids]


def _format_incomplete_run_notes(runs: Sequence[RunRecord]) -> list[str]:
    """Return one sentence for each run that has fewer trials than planned."""
    return [
        f"Run {run.id} is incomplete: "
        f"{len(run.trials):,} of {format_count(run.planned_trial_count, 'trial')}."
        for run in runs
        if len(run.trials) < run.planned_trial_count
    ]


def _create_unique_labels(runs: Sequence[RunRecord]) -> list[str]:
    """Return each run's variant name, with duplicates suffixed by model, run id or position."""
    labels = [run.variant for run in runs]
    models = [run.setup.model for run in runs]
    run_ids = [run.id for run in runs]
    positions = range(1, len(runs) + 1)
    for suffixes in (models, run_ids, positions):
        pairs = list(zip(labels, suffixes, strict=True))
        distinct_suffix_counts = Counter(label for label, _ in set(pairs))
        labels = [
            f"{label} ({suffix})" if suffix and distinct_suffix_counts[label] > 1 else label
            for label, suffix in pairs
        ]
    return labels


def _build_variant_frame(record_type: type, rows: Sequence[tuple[str, Any]]) -> pd.DataFrame:
    """Build a DataFrame from `(variant, record)` pairs, with a column per dataclass field."""
    import pandas as pd

    text_dtype = get_text_dtype()
    columns = {"variant": pd.Series([variant for variant, _ in rows], dtype=text_dtype)}
    for record_field in fields(record_type):
        if record_field.name not in _EXCLUDED_FIELDS:
            cells = [getattr(record, record_field.name) for _, record in rows]
            dtype = _DTYPES_BY_FIELD_TYPE.get(record_field.type, text_dtype)
            columns[record_field.name] = pd.Series(cells, dtype=dtype)
    return pd.DataFrame(columns)
