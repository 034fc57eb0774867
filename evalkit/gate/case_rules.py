"""The rules that single cases must meet: `must_pass` cases, and those that are new."""

from collections.abc import Iterator
from math import log

from evalkit._utils.text import format_count
from evalkit.gate.decision import RuleOutcome
from evalkit.gate.evidence import Evidence
from evalkit.stats.sequential import WaldTest

MUST_PASS_TRIALS = 3  # with fewer, a case that fails half of the time would often go undetected
FALSE_ALARM_RATE = 0.005  # of wrongly naming any case of one rule

_MUST_PASS_TEST = WaldTest(null_rate=0.05, alternative_rate=0.5)
_NEW_CASE_TEST = WaldTest(null_rate=0.3, alternative_rate=0.95)
_ACCEPTANCE_LOG_RATIO = log(1 / 100)
_RETRIES_PER_STEP = 3


def evaluate_must_pass(evidence: Evidence) -> Iterator[RuleOutcome]:
    """Yield the outcome of the `must_pass` cases, if there are any. It counts trials, not votes."""
    results = evidence.after_retries
    case_ids = [key for key, case in results.items() if case.must_pass]
    if not case_ids:
        return
    scored_ids = [key for key in case_ids if results[key].trials]
    evidence.retry(
        [key for key in scored_ids for _ in range(results[key].trials, MUST_PASS_TRIALS)]
    )
    yield _test_cases("must_pass", "must_pass case", evidence, case_ids, case_ids, _MUST_PASS_TEST)


def evaluate_new_cases(evidence: Evidence) -> Iterator[RuleOutcome]:
    """Yield the outcome of the cases that have no result in the baseline, if there are any.

    They are expected to pass. One that the baseline has as erroring is new once it has a result.
    """
    shared_ids = set(evidence.shared_ids)
    case_ids = [
        key
        for key, case in evidence.after.items()
        if key not in shared_ids and (case.trials or key not in evidence.before)
    ]
    if not case_ids:
        return
    suspect_ids = [key for key in case_ids if evidence.after[key].status != "pass"]
    yield _test_cases("new_cases", "new case", evidence, case_ids, suspect_ids, _NEW_CASE_TEST)


def _test_cases(
    rule: str,
    noun: str,
    evidence: Evidence,
    case_ids: list[str],
    suspect_ids: list[str],
    test: WaldTest,
) -> RuleOutcome:
    """Return the outcome of a rule on `case_ids`, of which `suspect_ids` may be failing."""
    results = evidence.after_retries
    evidence.retry([key for key in suspect_ids if not results[key].trials])
    failing_ids, open_ids = _run_wald_test(evidence, suspect_ids, len(case_ids), test)
    if failing_ids:
        message = f"{format_count(len(failing_ids), noun)} kept failing."
        return RuleOutcome(rule, "failed", message, cases=failing_ids)
    errored_ids = [
        key
        for key in suspect_ids
        if results[key].errors and (key in open_ids or not results[key].trials)
    ]
    if errored_ids:
        message = f"Errors left {format_count(len(errored_ids), noun)} undecided."
        return RuleOutcome(rule, "undecided", message, cases=errored_ids)
    if open_ids:
        message = f"{format_count(len(open_ids), noun)} failed intermittently."
        return RuleOutcome(rule, "unconfirmed", message, cases=open_ids)
    message = f"No failure was confirmed in {format_count(len(case_ids), noun)}."
    return RuleOutcome(rule, "passed", message)


def _run_wald_test(
    evidence: Evidence, suspect_ids: list[str], case_count: int, test: WaldTest
) -> tuple[list[str], list[str]]:
    """Retry each case that has failed, until the test decides it or it can have no more trials.

    Returns:
        The ids of the cases that keep failing, and of those that are still undecided.
    """
    results = evidence.after_retries
    failed_ids = [key for key in suspect_ids if results[key].passed < results[key].trials]
    if evidence.rerun is None:
        return failed_ids, []
    rejection_log_ratio = log(case_count / FALSE_ALARM_RATE)
    failing_ids = {key for key in evidence.replayed_ids if not results[key].passed}
    open_ids = failed_ids
    while open_ids:
        ratios = {
            key: test.compute_log_ratio(results[key].passed, results[key].trials)
            for key in open_ids
        }
        failing_ids.update(key for key in open_ids if ratios[key] >= rejection_log_ratio)
        open_ids = [
            key for key in open_ids if _ACCEPTANCE_LOG_RATIO < ratios[key] < rejection_log_ratio
        ]
        if not evidence.retry(open_ids * _RETRIES_PER_STEP):
            break
    return [key for key in failed_ids if key in failing_ids], open_ids
