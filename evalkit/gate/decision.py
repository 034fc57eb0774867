"""The data classes of the gate's result. Every field is JSON-serializable, and none is NaN."""

from dataclasses import dataclass, field
from typing import Literal

from evalkit._utils.text import format_list
from evalkit.gate.changes import Diff
from evalkit.records.blame import Blame
from evalkit.records.run import RunRecord, Trial
from evalkit.records.totals import sum_spend_usd

Verdict = Literal["pass", "regressed", "invalid", "outdated"]
RuleStatus = Literal["passed", "failed", "undecided", "outdated", "unconfirmed", "not measured"]

# In order of precedence. "unconfirmed" and "not measured" never affect the verdict.
STATUS_BY_VERDICT: dict[Verdict, RuleStatus] = {
    "regressed": "failed",
    "invalid": "undecided",
    "outdated": "outdated",
    "pass": "passed",
}
_MAX_LISTED_CASES = 8


@dataclass
class RuleOutcome:
    """The result of one rule. A rule on categories or scores has one for each that it names.

    Attributes:
        rule: A key under `gate:`, or "must_pass", "new_cases", "scorers" or "complete".
        status: Whether the rule is met.
        message: The evidence, as one or more sentences.
        category: The category that the outcome applies to, if any.
        score: The score that the outcome applies to, if any.
        cases: Ids of the cases that caused the status, worst first.
        is_gain: Whether the change is an improvement.
    """

    rule: str
    status: RuleStatus
    message: str
    category: str | None = None
    score: str | None = None
    cases: list[str] = field(default_factory=list)
    is_gain: bool = False

    @property
    def sentence(self) -> str:
        """The message, followed by the ids of its first cases."""
        if not self.cases:
            return self.message
        return f"{self.message.removesuffix('.')}: {format_list(self.cases, _MAX_LISTED_CASES)}."


@dataclass(frozen=True)
class Caveat:
    """A warning about a result, which does not affect the verdict."""

    label: str  # a phrase for the headline; empty if another caveat's label covers it
    sentence: str


@dataclass(frozen=True)
class RateChange:
    """The change in a pass rate as the gate tested it: in trials, and over all rounds.

    Attributes:
        category: Name of the category, or None for all cases.
        before: The baseline's rate.
        after: The check's rate.
        low: The lower bound of the change's 95% interval, from the noise within each case.
        high: Its upper bound.
        trials_per_case: The number of trials of each case behind `after`.
    """

    category: str | None
    before: float
    after: float
    low: float
    high: float
    trials_per_case: int


@dataclass
class Decision:
    """The gate's verdict and its evidence.

    Attributes:
        run: The check's first run.
        outcomes: The result of each rule.
        caveats: The warnings.
        notes: Sentences on the evidence, which no reason or caveat states.
        diff: The comparison of `run` with the baseline, if there is one.
        retries: Every trial in addition to `run`.
        rate_changes: The tested change in the pass rate, overall and then by category.
        detectable_drop: The smallest uniform drop that is blocked 80% of the time.
        baseline_texts: The task's texts in the baseline, by name.
        task_changed: Whether the task's fingerprint differs from the baseline's.
        blame: The result of blame, if it was run.
        affected_case_ids: Ids of the cases that ran live. None unless the recording was replayed.
        replay_summary: Short sentences on why those cases ran live, and how to replay them.
        aside_usd: The spend in addition to `run` and `retries`: on blame, and on unused trials.
        suite_argument: The suite's path, quoted for a shell. None if the suite has no file.
    """

    run: RunRecord
    outcomes: list[RuleOutcome]
    caveats: list[Caveat] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    diff: Diff | None = None
    retries: list[Trial] = field(default_factory=list)
    rate_changes: list[RateChange] = field(default_factory=list)
    detectable_drop: float | None = None
    baseline_texts: dict[str, str] = field(default_factory=dict)
    task_changed: bool = True
    blame: Blame | None = None
    affected_case_ids: list[str] | None = None
    replay_summary: list[str] = field(default_factory=list)
    aside_usd: float = 0.0
    suite_argument: str | None = None

    @property
    def extra_usd(self) -> float:
        """The total spend in addition to `run`, in US dollars."""
        return sum_spend_usd(self.retries) + self.aside_usd

    @property
    def verdict(self) -> Verdict:
        """The verdict of the outcome with the highest precedence."""
        return compute_verdict(self.outcomes)

    @property
    def deciding_outcomes(self) -> list[RuleOutcome]:
        """The outcomes that determined the verdict. Empty for a pass."""
        status = STATUS_BY_VERDICT[self.verdict]
        return [outcome for outcome in self.outcomes if outcome.status == status != "passed"]

    @property
    def reasons(self) -> list[str]:
        """The sentences of the outcomes that determined the verdict."""
        return [outcome.sentence for outcome in self.deciding_outcomes]

    @property
    def regressed_categories(self) -> list[str]:
        """The names of the categories that failed a rule, sorted."""
        failures = (outcome for outcome in self.outcomes if outcome.status == "failed")
        return sorted({outcome.category for outcome in failures if outcome.category})


def compute_verdict(outcomes: list[RuleOutcome]) -> Verdict:
    """Return the verdict of the outcome with the highest precedence, or "pass" if there is none."""
    statuses = {outcome.status for outcome in outcomes} | {"passed"}
    return next(verdict for verdict, status in STATUS_BY_VERDICT.items() if status in statuses)
