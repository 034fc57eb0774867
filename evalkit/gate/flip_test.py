"""The test of whether a single case broke or was fixed, with retries until that is clear.

A case flips if it passed reliably and now mostly fails, or if it never passed and now mostly does.
That may be as a whole, or under one scorer. Fisher's exact test confirms a flip, so a noisy judge
that sometimes passes a broken case does not hide it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from evalkit.gate.diff import MIN_RELIABLE_PASS_RATE, Flip
from evalkit.gate.evidence import Evidence
from evalkit.records.case_results import find_scorer_name
from evalkit.stats.sequential import compute_discovery_threshold, compute_fisher_p_value

MAX_FLIP_TRIALS = 20
FALSE_DISCOVERY_RATE = 0.02
_MIN_RETRY_BUDGET = 60  # trials, for a suite with fewer cases than that


@dataclass
class FlipResults:
    """The cases that flipped.

    Attributes:
        broken: The confirmed flips to failing.
        fixed: The confirmed flips to passing.
        unconfirmed: The cases that now mostly fail, but on too little evidence to be `broken`.
    """

    broken: set[Flip] = field(default_factory=set)
    fixed: set[Flip] = field(default_factory=set)
    unconfirmed: set[Flip] = field(default_factory=set)


class _Counts(NamedTuple):
    """The trials of a flipped case, and how many had its earlier verdict, before and after."""

    kept_before: int
    trials_before: int
    kept_after: int
    trials_after: int

    @property
    def has_mostly_flipped(self) -> bool:
        return 3 * self.kept_after <= self.trials_after


def run_flip_test(
    evidence: Evidence, is_change_suspected: bool, is_change_confirmed: bool
) -> FlipResults:
    """Retry each flipped case until its flip is confirmed or refuted, or it reaches its limit.

    Args:
        evidence: The results, which receive the retries.
        is_change_suspected: Whether the overall pass rate will get another round.
        is_change_confirmed: Whether a test on a metric has already shown that the suite changed.
    """
    case_ids = evidence.shared_ids
    # Many cases may then have become flaky, which rounds measure more cheaply than retries do.
    max_kept_share = 1 / 4 if is_change_suspected or is_change_confirmed else 1 / 2
    while True:
        breaks, fixes = _find_candidates(evidence, case_ids, max_kept_share)
        # A suite without noise has nothing to tell apart, and needs its cases only to be named.
        needs_one_retry = is_change_confirmed and _is_deterministic(evidence)
        broken, break_retries = _test_candidates(evidence, breaks, needs_one_retry)
        fixed, fix_retries = _test_candidates(evidence, fixes, needs_one_retry)
        retry_counts = break_retries | fix_retries
        if not evidence.retry([key for key, count in retry_counts.items() for _ in range(count)]):
            mostly_failing = {flip for flip, counts in breaks.items() if counts.has_mostly_flipped}
            return FlipResults(broken, fixed, mostly_failing - broken)
        case_ids = sorted({flip.case_id for flip in breaks | fixes})


def _find_candidates(
    evidence: Evidence, case_ids: list[str], max_kept_share: float
) -> tuple[dict[Flip, _Counts], dict[Flip, _Counts]]:
    """Return the possible breaks and fixes: those that seldom keep their earlier verdict."""
    breaks, fixes = {}, {}
    for case_id in case_ids:
        before, after = evidence.before[case_id], evidence.after_retries[case_id]
        if not after.trials or not (before.failed or after.failed):
            continue
        failed_scorers = before.failed | after.failed
        scorers = [name for name in failed_scorers if find_scorer_name(name, evidence.scorers)]
        for scorer in (None, *scorers):
            passed_before, passed_after = before.count_passes(scorer), after.count_passes(scorer)
            flip = Flip(case_id, scorer)
            failed_after, max_kept = after.trials - passed_after, max_kept_share * after.trials
            if passed_before >= MIN_RELIABLE_PASS_RATE * before.trials and passed_after <= max_kept:
                breaks[flip] = _Counts(passed_before, before.trials, passed_after, after.trials)
            elif passed_before == 0 and failed_after <= max_kept:
                fixes[flip] = _Counts(before.trials, before.trials, failed_after, after.trials)
    return breaks, fixes


def _test_candidates(
    evidence: Evidence, candidates: dict[Flip, _Counts], needs_one_retry: bool
) -> tuple[set[Flip], dict[str, int]]:
    """Return the confirmed flips, and the number of retries that each other case needs next."""
    if not candidates:
        return set(), {}
    case_count = len(evidence.shared_ids)
    p_values = {flip: compute_fisher_p_value(*counts) for flip, counts in candidates.items()}
    p_values_by_case = {
        flip.case_id: p_values[flip]
        for flip in sorted(p_values, key=p_values.__getitem__, reverse=True)
    }
    threshold = compute_discovery_threshold(
        p_values_by_case.values(), case_count, FALSE_DISCOVERY_RATE
    )
    # The retries of all candidates together cost about one more round at most.
    affordable_trials = 1 + max(case_count, _MIN_RETRY_BUDGET) // len(p_values_by_case)
    max_trials = 2 if needs_one_retry else min(affordable_trials, MAX_FLIP_TRIALS)

    confirmed, retry_counts = set(), {}
    for flip, counts in candidates.items():
        can_retry = evidence.rerun is not None and flip.case_id not in evidence.replayed_ids
        remaining_trials = max_trials - counts.trials_after if can_retry else 0
        is_significant = p_values[flip] <= threshold and counts.has_mostly_flipped
        # A baseline of few trials can never be significant, so an unbroken series also counts.
        if is_significant or (remaining_trials <= 0 and counts.kept_after == 0):
            confirmed.add(flip)
        elif remaining_trials > 0:
            retry_counts[flip.case_id] = min(remaining_trials, max(counts.trials_after // 2, 1))
    return confirmed, retry_counts


def _is_deterministic(evidence: Evidence) -> bool:
    """Return whether no case has both passed and failed on the same side."""
    cases = (*evidence.before.values(), *evidence.after_retries.values())
    return all(case.passed in (0, case.trials) for case in cases)
