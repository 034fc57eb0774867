"""The data classes of a comparison. Every field is JSON-serializable, and none is NaN."""

from dataclasses import dataclass, field
from typing import Literal

from evalkit.records.run import Status

Change = Literal["broken", "fixed", "flaky", "same", "error", "new", "changed"]
# The label of a case in a report, in order of severity.
Standing = Literal[
    "broken",
    "new, failing",
    "now failing",
    "worse score",
    "errored",
    "flaky",
    "fixed",
    "now passing",
    "failing",
    "passing",
]
REGRESSED_STANDINGS: tuple[Standing, ...] = ("broken", "new, failing", "now failing", "worse score")


@dataclass(slots=True)
class CaseChange:
    """One case's results on the two sides of a comparison.

    Attributes:
        case_id: Id of the case.
        category: Category of the case.
        change: The type of change. None if there is no earlier side.
        before: The earlier probability of passing, under the later run's repetitions and vote.
        after: The later probability of passing.
        status: Status of the case in the later run.
        input: The case's input, as text.
        expected: The case's `expected*` columns, as text.
        before_output: The earlier output.
        after_output: The later output.
        reason: The error or the scorers' reasons, if the case did not pass.
        scores: The earlier and later mean of each score that changed.
        broken_by: Names of the scorers that passed the case before, and now fail it.
        is_gated: Whether the gate retried flips, so that "flaky" means an unconfirmed flip.
        blocks: Whether a failed rule names the case.
        before_tally: The number of earlier trials that passed, and that had a result.
        failed_before: Names of the scorers that failed any earlier trial.
    """

    case_id: str
    category: str
    change: Change | None
    before: float | None
    after: float | None
    status: Status | None
    input: str
    expected: str | None
    before_output: str | None
    after_output: str | None
    reason: str
    scores: dict[str, tuple[float, float]] = field(default_factory=dict)
    broken_by: list[str] = field(default_factory=list)
    is_gated: bool = False
    blocks: bool = False
    before_tally: tuple[int, int] | None = None
    failed_before: tuple[str, ...] = ()

    @property
    def is_paired(self) -> bool:
        """Whether the case is unedited and has a result on both sides."""
        return self.change in ("broken", "fixed", "flaky", "same")

    @property
    def explanation(self) -> str:
        """The failure reason, followed by the score changes if the case blocks."""
        changes = (f"{name}: from {a:.4g} to {b:.4g}" for name, (a, b) in self.scores.items())
        return "; ".join(filter(None, [self.reason, *(changes if self.blocks else ())]))

    @property
    def standing(self) -> Standing:
        """The label of the case in a report."""
        if self.status == "error":
            return "errored"
        if self.change in ("broken", "fixed"):
            return self.change
        before = self.before if self.is_paired and self.before is not None else 0.5
        if self.status == "fail" and self.change == "new":
            return "new, failing"
        if self.status == "fail" and before > 0.5:
            return "flaky" if self.is_gated else "now failing"
        if self.blocks and self.scores:
            return "worse score"
        if self.status == "fail":
            return "failing"
        return "now passing" if before < 0.5 and not self.is_gated else "passing"


@dataclass
class Side:
    """The statistics of one side of a comparison, over the cases that both sides have."""

    variant: str  # unique within a comparison
    run_id: str | None  # None for a baseline
    model: str | None  # the model ids in the responses, else the requested id
    n: int
    pass_rate: float
    low: float
    high: float
    errors: int  # errored trials, including those of unpaired cases
    cost_usd: float | None  # the task's cost of one trial of every case, before discounts
    cost_per_trial_usd: float | None
    tokens_per_trial: float | None
    p50_latency_s: float | None
    p95_latency_s: float | None


@dataclass
class Difference:
    """The paired difference in pass rate over shared cases, with its 95% interval."""

    category: str | None  # None for all cases
    n: int
    before: float
    after: float
    difference: float
    low: float
    high: float
    p: float  # two-sided, with the case as the unit, and not corrected for other categories
    broken: int
    fixed: int


@dataclass
class ScoreChange:
    """A scorer's pass rate by trial, or a score's mean, over the shared cases that have it."""

    name: str
    measure: Literal["pass rate", "mean"]
    n: int
    before: float | None  # None if it was not recorded
    after: float


@dataclass
class CostChange:
    """Mean task cost per trial on shared cases, before discounts."""

    unit: Literal["usd", "tokens"]
    before: float
    after: float
    change: float | None  # as a fraction of `before`; None when that is 0


@dataclass
class Diff:
    """The comparison of a run with a baseline or an earlier run."""

    before: Side
    after: Side
    overall: Difference | None  # None when no case is shared
    categories: list[Difference]
    cases: list[CaseChange]
    cost: CostChange | None
    scores: list[ScoreChange] = field(default_factory=list)
    drift: str | None = None  # a note, if the results of an unchanged task changed
    notes: list[str] = field(default_factory=list)  # on the cases and scorers that were excluded

    def ids(self, change: Change) -> list[str]:
        """Return the ids of the cases whose type of change is `change`."""
        return [case.case_id for case in self.cases if case.change == change]
