"""The data that the workbench displays for an attempt: its cost, progress and results."""

import time
from collections import Counter
from dataclasses import replace

from evalkit._utils.text import format_count, format_list, sanitize_text, truncate_line
from evalkit._utils.units import format_usd
from evalkit.display.markup import truncate_with_count, wrap_with_styles
from evalkit.display.text_diff import extract_excerpt, find_first_difference, render_prompt_diff
from evalkit.gate.changes import CaseChange, Standing
from evalkit.optimization.launcher import TrackingLauncher
from evalkit.records.case_results import format_failure_reason
from evalkit.records.run import AttemptTag
from evalkit.reporting.metrics import Metric, format_pass_rate
from evalkit.reporting.summary import Summary
from evalkit.results.run import Run, RunHandle
from evalkit.runner.estimate import Estimate
from evalkit.suite.iteration import (
    HOLDOUT_SELECTION,
    Attempt,
    AttemptChange,
    ComparisonTarget,
    Iteration,
)
from evalkit.widgets.panel import JsonObject

_CASES_PER_PAGE = 20
_MAX_TEXT_CHARS = 1500
_MAX_RECENT_FAILURES = 6
_SCORERS_DIFFER_CAVEAT = (
    "The two runs used different scorers, so the prompt may not be the cause of the difference. "
    "Run the earlier prompt again, and compare with that."
)
_STANDINGS_BY_CASE_LIST: dict[str, tuple[Standing, ...]] = {
    "broken": ("broken", "now failing"),
    "fixed": ("fixed", "now passing"),
    "errors": ("errored",),
    "failing": ("new, failing", "failing"),
}


def format_cost_estimate(estimate: Estimate) -> str:
    """Format the trial count and estimated cost of an attempt, as in "6 trials, about $0.03"."""
    trials = format_count(estimate.trials, "trial")
    if estimate.cost_usd is None:
        return f"{trials}, cost unknown"
    if not estimate.cost_usd and not estimate.model_calls:
        return f"{trials}, free from the cache" if estimate.cached_calls else f"{trials}, free"
    text = f"{trials}, about {format_usd(estimate.cost_usd)}"
    if estimate.cached_calls:
        text += f", with {format_count(estimate.cached_calls, 'call')} cached"
    return text


def format_suggestion_cost(launcher: TrackingLauncher) -> str:
    """Format the cost of one Suggest, and of its unanswered requests that may be billed."""
    text = "Suggest was stopped. " if launcher.is_cancelled else ""
    text += f"Recorded cost of the writer's calls: {format_usd(launcher.spent_usd)}"
    text += ", which no attempt includes."
    unattributed = launcher.unattributed_cost
    if unattributed.maybe_billed_requests:
        requests = format_count(unattributed.maybe_billed_requests, "unanswered request")
        text += f" {requests} may be billed"
        if unattributed.maybe_billed_usd:
            text += f", for up to {format_usd(unattributed.maybe_billed_usd)}"
        text += "."
    return text


def build_progress(tag: AttemptTag, handle: RunHandle) -> JsonObject:
    """Build the progress display of a running attempt: its counts and most recent failures.

    A holdout run lists no failures, because a prompt can be overfitted to any case that its
    author has read.
    """
    trials = handle.partial().record.trials
    if tag.cases == HOLDOUT_SELECTION:
        title = f"Scoring the holdout of attempt {tag.number}"
        failures = []
    else:
        title = f"Running attempt {tag.number}"
        failures = [trial for trial in trials if trial.status != "pass"]
    recent_failures = [
        {
            "status": trial.status,
            "case_id": truncate_line(trial.case_id, 40),
            "input": truncate_line(trial.input),
            "reason": truncate_line(format_failure_reason(trial)),
        }
        for trial in failures[-_MAX_RECENT_FAILURES:]
    ]
    return {
        "title": title,
        "planned_trial_count": handle.total,
        "trial_count": len(trials),
        "status_counts": dict(Counter(trial.status for trial in trials)),
        "recent_failures": recent_failures,
        "outage_message": handle.outage_message and truncate_line(handle.outage_message, 200),
        # Changes every second, so the browser can distinguish a slow run from a dead kernel.
        "heartbeat": int(time.monotonic()),
    }


def build_attempt_row(attempt: Attempt, holdout_attempt: Attempt | None) -> JsonObject:
    """Build an attempt's row in the history list.

    Args:
        attempt: The attempt.
        holdout_attempt: The run of its prompt on the holdout cases, if there is one.
    """
    result, warning = _format_result(attempt)
    warnings = [warning] if warning else []
    holdout_pass_rate = ""
    if holdout_attempt:
        holdout_result, holdout_warning = _format_result(holdout_attempt)
        if holdout_warning:
            warnings.append(f"holdout {holdout_warning}")
        else:
            holdout_pass_rate = holdout_result
    if attempt.has_other_scorers:
        warnings.append("other scorers")
    if attempt.has_edited_cases:
        warnings.append("cases edited since")
    return {
        "number": attempt.number,
        "parent": attempt.parent,
        "model": attempt.model or "",
        "cases": sanitize_text(attempt.cases.removeprefix("category=")),
        "result": result,
        "warnings": warnings,
        "holdout_pass_rate": holdout_pass_rate,
    }


def _format_result(attempt: Attempt) -> tuple[str, str]:
    """Format an attempt's result, and a warning that is empty unless it stopped or had errors.

    The result is the pass rate, or the number of finished trials if the attempt is incomplete.
    """
    totals = attempt.totals
    if not attempt.complete:
        return f"{totals['trials']:,} of {attempt.planned_trial_count:,}", "stopped"
    warning = f"{totals['errors']:,} errored" if totals["errors"] else ""
    return format_pass_rate(totals), warning


class AttemptView:
    """The results of one attempt, compared with another attempt or the baseline.

    Constructing it is slow for a large run. The instance is small and `to_json` is fast, so the
    workbench caches it.

    Args:
        iteration: The iteration that has the attempt.
        number: The attempt's number.
        target: What to compare it with. None selects the iteration's default.
    """

    def __init__(self, iteration: Iteration, number: int, target: ComparisonTarget | None) -> None:
        change = iteration.change(number, target)
        summary = _summarize_run(iteration.run_of(number), change)
        self._overview = _build_overview(iteration, number, summary, change)
        self._case_lists = {
            list_name: [
                case for standing in standings for case in summary.get_cases_by_standing(standing)
            ]
            for list_name, standings in _STANDINGS_BY_CASE_LIST.items()
        }
        self._has_repetitions = summary.run.repetitions > 1
        self._trial_counts = Counter[tuple[str, str]]()  # by case id and status
        if self._has_repetitions:
            self._trial_counts.update((trial.case_id, trial.status) for trial in summary.run.trials)

    def to_json(self, extra_page_counts: Counter[str]) -> JsonObject:
        """Convert to JSON, with one page of each case list plus `extra_page_counts[list_name]`."""
        case_lists = {}
        for list_name, cases in self._case_lists.items():
            row_count = _CASES_PER_PAGE * (1 + extra_page_counts[list_name])
            rows = [self._serialize_case(case) for case in cases[:row_count]]
            case_lists[list_name] = {"count": len(cases), "rows": rows}
        return self._overview | {"cases": case_lists}

    def _serialize_case(self, case: CaseChange) -> JsonObject:
        """Convert a case to a row of a case list, with its texts sanitized and truncated."""
        texts = {
            "case_id": case.case_id,
            "category": case.category,
            "input": case.input,
            "expected": case.expected,
            "reason": case.explanation,
        }
        row = {
            name: truncate_with_count(sanitize_text(text or ""), _MAX_TEXT_CHARS)
            for name, text in texts.items()
        }
        tally = self._format_tally(case) if self._has_repetitions else ""
        return row | _extract_output_excerpts(case) | {"tally": tally}

    def _format_tally(self, case: CaseChange) -> str:
        """Format how many of a case's trials passed, as in "1 of 3 passed, was 3 of 3"."""
        passed_count = self._trial_counts[case.case_id, "pass"]
        scored_count = passed_count + self._trial_counts[case.case_id, "fail"]
        text = f"{passed_count} of {scored_count} passed" if scored_count else ""
        if case.before_tally and case.is_paired:
            text += f", was {case.before_tally[0]} of {case.before_tally[1]}"
        return text


def _summarize_run(run: Run, change: AttemptChange | None) -> Summary:
    """Summarize an attempt's run, without the caveat that it covers a subset of the cases.

    Nearly every attempt is a subset, so the view states its scope instead.
    """
    return Summary(replace(run.record, is_subset=False), change.contrast if change else None)


def _build_overview(
    iteration: Iteration, number: int, summary: Summary, change: AttemptChange | None
) -> JsonObject:
    """Build everything in an attempt's results except the case lists."""
    target = change.target if change else None
    holdout_tiles, holdout_caveats = _summarize_holdout(iteration, number, target)
    tiles = [_build_tile(metric) for metric in summary.metrics]
    caveats = [caveat.sentence for caveat in summary.caveats] + holdout_caveats
    notes = list(summary.notes)
    prompt_diff = None
    if change:
        before, after = change.before.setup, summary.run.setup
        prompt_diff = render_prompt_diff(before.prompt or "", after.prompt or "", 0)
        if before.model != after.model:
            notes.append(f"The model was {before.model}, and is {after.model}.")
        if before.diff_scorers(after):
            caveats.append(_SCORERS_DIFFER_CAVEAT)
            tiles = [tile | {"trend": "unclear"} for tile in tiles]
    return {
        "number": number,
        "comparison_target": target,
        "scope": sanitize_text(_format_scope(iteration, summary)),
        "is_paired": bool(summary.diff and summary.diff.overall),
        "caveats": [sanitize_text(caveat) for caveat in caveats],
        "notes": [sanitize_text(note) for note in notes],
        "tiles": tiles[:2] + holdout_tiles + tiles[2:],
        "spending": ", ".join(summary.spend_notes),
        "score_headers": summary.score_breakdown.headers,
        "scores": [[sanitize_text(row.name), *row.cells] for row in summary.score_breakdown.rows],
        "categories": [
            [sanitize_text(row.name), row.raw_values] for row in summary.category_breakdown.rows
        ],
        "prompt_diff_html": prompt_diff and wrap_with_styles(prompt_diff),
    }


def _format_scope(iteration: Iteration, summary: Summary) -> str:
    """Format how many of the suite's cases an attempt covers, and which scorers it skipped."""
    run, plan = summary.run, iteration.suite.plan
    scope = f"{len(run.cases):,} of the suite's {format_count(len(plan.cases), 'case')}"
    if not run.complete:
        scope += " planned"
    skipped_names = [scorer.name for scorer in plan.scorers if scorer.name not in run.setup.scorers]
    if skipped_names:
        scope += f", without {format_list(skipped_names)}"
    return scope


def _build_tile(metric: Metric) -> JsonObject:
    """Convert a metric to a tile. A holdout tile may add `delta` or `button_label`."""
    return {
        "name": metric.name,
        "value": metric.value,
        "detail": metric.detail,
        "trend": metric.trend,
    }


def _summarize_holdout(
    iteration: Iteration, number: int, target: ComparisonTarget | None
) -> tuple[list[JsonObject], list[str]]:
    """Return the tiles and the caveats of an attempt's holdout result. Neither names a case.

    There is one tile, or none if there are no holdout cases and no holdout result.
    """
    holdout_attempt = iteration.holdout_attempts.get(number)
    if holdout_attempt is None:
        if not iteration.holdout_ids:
            return [], []
        detail = f"{format_count(len(iteration.holdout_ids), 'case')} kept out of attempts"
        return [_build_tile(Metric("Holdout", "", detail)) | {"button_label": "Score holdout"}], []

    change = iteration.change(number, target, holdout=True) if target else None
    summary = _summarize_run(iteration.load_attempt_run(holdout_attempt), change)
    result, warning = _format_result(holdout_attempt)
    if warning:
        tile = _build_tile(Metric("Holdout", result, warning)) | {"button_label": "Score again"}
    else:
        # The second metric is the change in the pass rate, if there is a comparison.
        pass_rate, second, *_ = summary.metrics
        second_detail = second.detail if change else f"{second.name} {second.value}"
        detail = f"{pass_rate.detail}; {second_detail}"
        tile = _build_tile(Metric("Holdout", result, detail, second.trend))
        tile["delta"] = second.value if change else None
    return [tile], [f"Holdout: {caveat.sentence}" for caveat in summary.caveats]


def _extract_output_excerpts(case: CaseChange) -> JsonObject:
    """Return a case's `before` and `after` outputs, truncated around their first difference.

    A missing output is omitted, and so is `before` if the two are equal.
    """
    outputs = {}
    if case.before_output is not None and case.before_output != case.after_output:
        outputs["before"] = sanitize_text(case.before_output)
    if case.after_output is not None:
        outputs["after"] = sanitize_text(case.after_output)
    index = find_first_difference(outputs.get("before"), outputs.get("after", ""))
    return {side: extract_excerpt(text, index, _MAX_TEXT_CHARS) for side, text in outputs.items()}
