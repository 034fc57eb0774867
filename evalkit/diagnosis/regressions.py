"""The search of a suite's run history for regressions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from math import comb

from evalkit.gate.changes import Difference
from evalkit.gate.decision import RuleOutcome
from evalkit.gate.stored_checks import load_decision
from evalkit.stats.trends import TrendPoint

# Compares the runs with two ids on the cases that they share. Returns None if there are none.
CompareRuns = Callable[[str, str], Difference | None]

_RuleKey = tuple[str, str | None, str | None]  # the rule, its category and its score

# The family-wise error rate: the probability that noise in a stable history looks like a drop.
_SIGNIFICANCE_LEVEL = 0.05
_DECIDED_VERDICTS = ("pass", "outdated", "regressed")


@dataclass
class RegressionSpan:
    """The position of one regression in a history.

    Attributes:
        start: The run before it. None if the history begins with a blocked run.
        end: The run that shows it.
        failures: The rules that the gate first failed because of it. Empty if it was not blocked.
        recovery: The first later run that no longer shows it. None if it persists.
    """

    start: TrendPoint | None
    end: TrendPoint
    failures: list[RuleOutcome] = field(default_factory=list)
    recovery: TrendPoint | None = None


def find_regressions(points: list[TrendPoint], compare: CompareRuns) -> list[RegressionSpan]:
    """Find every blocked or significant regression: persisting ones first, then the latest first.

    Args:
        points: The suite's trend, oldest first.
        compare: The function that compares two runs. It should cache its results.
    """
    # A blocked run counts even if it is a gap: the gate's verdict already allows for its errors.
    points = [
        point
        for point in points
        if point.kind == "measured" or (point.kind == "gap" and _is_blocked(point))
    ]
    return _History(points, compare).find_spans()


class _History:
    """A suite's comparable runs, which its methods refer to by index."""

    def __init__(self, points: list[TrendPoint], compare: CompareRuns) -> None:
        self._points = points
        self._compare = compare
        self._rates = [_compute_pass_rate(point) for point in points]
        self._failures = [_load_failures(point) for point in points]
        self._starts: dict[int, int | None] = {}  # for each regression, by the index of its end
        self._new_failures: dict[int, list[RuleOutcome]] = {}  # also by the index of its end

    def find_spans(self) -> list[RegressionSpan]:
        """Find sudden, blocked and gradual regressions, and the recovery from each."""
        points = self._points
        for start, end in pairwise(range(len(points))):
            # If easy cases were added, the shared cases can drop while the total rises.
            if self._rates[end] < self._rates[start] or points[end].changed_components:
                self._add_if_significant(start, end, len(points) - 1)
        self._add_blocked_runs()
        for first, stop in pairwise([0, *sorted(self._starts), len(points)]):
            self._add_gradual_decline(range(first, stop))
        latest_first = list(self._iter_spans())[::-1]
        return sorted(latest_first, key=lambda span: span.recovery is not None)

    def _add_if_significant(self, start: int, end: int, test_count: int) -> None:
        """Add a drop that is significant after a Bonferroni correction for `test_count` tests."""
        change = self._compare_points(start, end)
        if change and change.difference < 0 and change.p * test_count <= _SIGNIFICANCE_LEVEL:
            self._starts.setdefault(end, start)

    def _add_blocked_runs(self) -> None:
        """Add each run that failed a rule which had not failed since the last passing check."""
        known_rules: set[_RuleKey] = set()
        for index, failures in enumerate(self._failures):
            if not failures and _is_decided(self._points[index]):
                known_rules.clear()
            if new_failures := [failures[key] for key in failures if key not in known_rules]:
                start = self._find_reference(index)
                # A run without the gate may have shown the same drop first.
                end = start + 1 if start is not None and start + 1 in self._starts else index
                self._starts.setdefault(end, start)
                self._new_failures[end] = new_failures
                known_rules.update(failures)

    def _find_reference(self, end: int) -> int | None:
        """Return the latest run before `end` that was checked, accepted or had a higher rate."""
        for index in reversed(range(end)):
            is_gated = (
                _is_decided(self._points[index]) or self._points[index].run["purpose"] == "accept"
            )
            if is_gated or self._rates[index] > self._rates[end]:
                return index
        return None

    def _add_gradual_decline(self, indexes: range) -> None:
        """Add the largest decline from an earlier peak among `indexes`, if it is significant."""
        declines = []
        peak = indexes.start
        for index in indexes:
            if self._rates[index] < self._rates[peak]:
                declines.append((self._rates[peak] - self._rates[index], peak, index))
            else:
                peak = index
        if declines:
            _, start, end = max(declines, key=lambda decline: decline[0])
            self._add_if_significant(start, end, comb(len(self._points), 2))

    def _iter_spans(self) -> Iterator[RegressionSpan]:
        """Yield the regressions with their recoveries, oldest first."""
        points = self._points
        for end in filter(self._starts.__contains__, range(len(points))):
            start = self._starts[end]
            span = RegressionSpan(None if start is None else points[start], points[end])
            span.failures = self._new_failures.get(end, [])
            for index in range(end + 1, len(points)):
                if self._has_recovered(end, index):
                    span.recovery = points[index]
                    if start is not None:  # what remains of the drop is another regression
                        self._add_if_significant(start, index, len(points) - 1)
                    break
            yield span

    def _has_recovered(self, end: int, index: int) -> bool:
        """Return whether run `index` no longer shows the regression that ends at `end`.

        It must fail none of the same rules, and have regained over half of any drop in pass rate.
        """
        if any(
            _get_rule_key(failure) in self._failures[index]
            for failure in self._new_failures.get(end, [])
        ):
            return False
        start = self._starts[end]
        drop = self._compare_points(start, end)
        if drop is None or drop.difference >= 0:
            return _is_decided(self._points[index])
        remaining_drop = self._compare_points(start, index)
        return remaining_drop is not None and remaining_drop.difference > drop.difference / 2

    def _compare_points(self, start: int | None, end: int) -> Difference | None:
        """Return the paired difference in pass rate between two runs, if there is one."""
        if start is None:
            return None
        return self._compare(self._points[start].run["run_id"], self._points[end].run["run_id"])


def _is_blocked(point: TrendPoint) -> bool:
    """Return whether the run is a check whose verdict was "regressed"."""
    return bool(point.run["verdict"] == "regressed")


def _is_decided(point: TrendPoint) -> bool:
    """Return whether the run is a check that was not invalid."""
    return point.run["verdict"] in _DECIDED_VERDICTS


def _compute_pass_rate(point: TrendPoint) -> float:
    """Compute the pass rate over the cases that have a result. A gap has no `rate` of its own."""
    return float(point.run["passed"] / max(point.run["passed"] + point.run["failed"], 1))


def _get_rule_key(outcome: RuleOutcome) -> _RuleKey:
    """Return what identifies a rule's outcome across checks."""
    return outcome.rule, outcome.category, outcome.score


def _load_failures(point: TrendPoint) -> dict[_RuleKey, RuleOutcome]:
    """Load the failed rules of a blocked run. Other runs have none."""
    decision = load_decision(point.run["run_id"]) if _is_blocked(point) else None
    return (
        {_get_rule_key(outcome): outcome for outcome in decision.deciding_outcomes}
        if decision
        else {}
    )
