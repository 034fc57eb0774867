"""Terminal layout of run summaries, comparisons and blame results."""

from evalkit._utils.text import format_count, truncate_line
from evalkit._utils.units import format_points
from evalkit.cli.output import print_line, print_table
from evalkit.gate.changes import REGRESSED_STANDINGS, CaseChange
from evalkit.gate.decision import Decision, Verdict
from evalkit.records.blame import Blame
from evalkit.reporting.metrics import (
    Breakdown,
    Metric,
    build_category_diff_breakdown,
    build_replay_metric,
    build_score_breakdown,
    build_variant_breakdown,
    describe_interval,
)
from evalkit.reporting.summary import Summary
from evalkit.results.comparison import Comparison

_MAX_TABLE_ROWS = 25
_MAX_BRIEF_ROWS = 5
_MAX_BRIEF_REASONS = 3
_COLORS_BY_STATUS = {"pass": "green", "regressed": "red"}


def print_summary(summary: Summary, verbose: bool = True) -> None:
    """Print a run's summary, or a check's verdict, cause and next steps and then its evidence.

    Args:
        summary: The summary of a run or check.
        verbose: Whether to print all of a check's metrics, tables and notes.
    """
    if summary.verdict:
        _print_verdict(summary, summary.verdict, verbose)
    if summary.metrics and verbose:
        _print_details(summary)
    elif summary.metrics and summary.decision:
        _print_brief_evidence(summary, summary.decision)
    if not summary.verdict:
        print_caveats(summary)


def print_caveats(summary: Summary) -> None:
    """Print each of the summary's caveats on a line."""
    for caveat in summary.caveats:
        print_line(f"  ! {caveat.sentence}", fg="yellow")


def _print_verdict(summary: Summary, verdict: Verdict, verbose: bool) -> None:
    """Print the verdict, its causes and the next steps."""
    color = _COLORS_BY_STATUS.get(summary.display_status, "yellow")
    print_line(f"{verdict.upper()}: {summary.suite}", fg=color, bold=True)
    if summary.headline.casefold() not in ("passed", verdict):
        print_line(summary.headline, fg=color, bold=True)
    # The first reason of an invalid check is the cause of the others.
    max_reasons = None if verbose else 1 if verdict == "invalid" else _MAX_BRIEF_REASONS
    reasons = summary.reasons[:max_reasons]
    for reason in reasons:
        print_line(f"  - {reason.sentence}")
    if omitted_count := len(summary.reasons) - len(reasons):
        print_line(f"  - and {format_count(omitted_count, 'more reason')}, under --verbose")
    print_caveats(summary)
    if summary.blame:
        print_blame(summary.blame)
    for index, step in enumerate(summary.next_steps):
        print_line(f"{'' if index else 'Next:':<5} {step}", bold=True)


def _print_brief_evidence(summary: Summary, decision: Decision) -> None:
    """Print the main statistics and, unless the check is a plain pass, tables of what changed."""
    is_plain_pass = summary.display_status == "pass"
    if is_plain_pass and summary.diff and (overall := summary.diff.overall):
        change = f"{format_points(overall.difference)} points"
        interval = describe_interval(overall)
        change += f" ({interval})" if interval else ""
        print_line(f"  {summary.pass_count_text}. Change: {change}.")
    else:
        print_line()
        _print_metrics(summary.metrics[:2])
    if summary.verdict == "pass" and summary.detection_limit:
        print_line(f"  {summary.detection_limit}")
    if decision.affected_case_ids is not None:
        _print_metrics([build_replay_metric(summary.run, decision.affected_case_ids)])
    for sentence in decision.replay_summary:
        print_line(f"  {sentence}")
    if not is_plain_pass:
        _print_breakdown(summary.changed_category_breakdown, _MAX_BRIEF_ROWS)
        _print_case_changes(summary.problem_cases, _MAX_BRIEF_ROWS)


def _print_details(summary: Summary) -> None:
    """Print a summary's metrics, spend, tables and notes."""
    title = " · ".join([summary.suite, *summary.subtitle_parts])
    if summary.decision:
        print_line(f"\n{title}: {summary.pass_count_text}", bold=True)
    else:
        print_line(f"{title}: {summary.headline}", bold=True)
    _print_metrics(summary.metrics)
    if summary.spend_notes:
        print_line(f"  This run: {'; '.join(summary.spend_notes)}")
    _print_breakdown(summary.score_breakdown)
    _print_breakdown(summary.category_breakdown)
    if summary.decision:
        _print_case_changes(summary.problem_cases)
    if summary.notes:
        print_line("\n" + "\n".join(summary.notes), dim=True)


def print_comparison(comparison: Comparison) -> None:
    """Print a table of the variants, then each variant's differences from the first."""
    _print_breakdown(build_variant_breakdown(comparison.sides, comparison.diffs))
    for diff in comparison.diffs:
        print_line(f"\n{diff.after.variant} against {diff.before.variant}", bold=True)
        _print_breakdown(build_score_breakdown(diff))
        _print_breakdown(build_category_diff_breakdown(diff))
        _print_case_changes(
            [
                case
                for standing in REGRESSED_STANDINGS
                for case in diff.cases
                if case.standing == standing
            ]
        )
    for note in comparison.notes:
        print_line(note)


def print_blame(blame: Blame) -> None:
    """Print the prompt's edits, with the number of cases that recover when each is reverted."""
    rows = []
    for edit in blame.edits[:_MAX_TABLE_ROWS]:
        recovered = f"{edit.recovered} of {edit.tried}" if edit.tried else ""
        rows.append((edit.before, edit.after, edit.location, recovered))
    print_table(["was", "is now", "where", "recovered"], rows, text_column_count=3)
    print_line(f"\n{blame.summary}\n")


def _print_metrics(metrics: list[Metric]) -> None:
    for metric in metrics:
        print_line(f"  {metric.name}: {metric.value} ({metric.detail})")


def _print_breakdown(breakdown: Breakdown, max_rows: int = _MAX_TABLE_ROWS) -> None:
    """Print the first rows of a breakdown, highlighting those that fail the gate."""
    rows = breakdown.rows[:max_rows]
    print_table(
        [header.lower() for header in (breakdown.row_label, *breakdown.headers)],
        [(truncate_line(row.name, 40), *row.cells) for row in rows],
        highlighted_rows=[index for index, row in enumerate(rows) if row.is_blocking],
    )
    _print_omitted_count(
        len(breakdown.rows) - max_rows, breakdown.row_label.lower(), breakdown.plural_row_label
    )


def _print_case_changes(cases: list[CaseChange], max_rows: int = _MAX_TABLE_ROWS) -> None:
    """Print a table of the first changed cases."""
    rows = [
        (
            case.case_id,
            case.standing,
            case.category,
            truncate_line(case.input, 50),
            case.explanation,
        )
        for case in cases[:max_rows]
    ]
    print_table(["case", "result", "category", "input", "why"], rows, text_column_count=5)
    _print_omitted_count(len(cases) - max_rows, "case", "cases")


def _print_omitted_count(omitted_count: int, singular: str, plural: str) -> None:
    """Print "and 3 more cases" if `omitted_count` is positive."""
    if omitted_count > 0:
        print_line(f"and {format_count(omitted_count, f'more {singular}', f'more {plural}')}")
