"""The Markdown format, for a pull request comment or a job summary.

GitHub detects mentions, issue numbers and emoji after it has processed Markdown's escapes, so a
backslash does not disable them. A code span does, so every word with special syntax is put in one.
"""

import re
from collections import Counter
from collections.abc import Sequence

from evalkit._utils.text import format_count, format_list, sanitize_text, truncate_line
from evalkit.display.text_diff import find_first_difference
from evalkit.gate.changes import CaseChange
from evalkit.gate.commands import COMMAND_PATTERN
from evalkit.records.blame import Blame, Edit
from evalkit.reporting.metrics import Breakdown
from evalkit.reporting.summary import DisplayStatus, Summary

_MAX_DOCUMENT_BYTES = 60_000  # a comment, with its footer, is limited to 65,536 characters
_RESERVED_BYTES = 500  # for the title and the note about omitted suites
_MIN_SUITE_BUDGET_BYTES = 2_000
_ROW_LIMITS = (100, 25, 10, 3, 0)  # tried in order, until a suite fits in its budget
_MAX_REASONS = 10
_MAX_EXPANDED_BREAKDOWN_ROWS = 12
_MAX_EXPANDED_CASES = 25
_MAX_CELL_CHARS = 120
_DIFFERENCE_CONTEXT_CHARS = 20
_ICONS_AND_LABELS: dict[DisplayStatus, tuple[str, str]] = {  # most severe first
    "regressed": ("❌", "regressed"),
    "invalid": ("⚠️", "could not be decided"),
    "outdated": ("🔄", "to record anew"),
    "caution": ("⚠️", "passed with caveats"),
    "pass": ("✅", "passed"),
}
_TOKEN_PATTERN = re.compile(rf"{COMMAND_PATTERN.pattern}|\S+")  # a command, or else one word
_SPECIAL_SYNTAX_PATTERN = re.compile(
    r"[\\`*\[\]<>&|~$@#]"  # Markdown, HTML, math, mentions and issue numbers
    r"|:[\w/+-]|www\.|gh-\d"  # emoji, URLs and issue references
    r"|(?<![^\W_])_|_(?![^\W_])"  # an underscore that is not between two letters or digits
    r"|^[-+=]+$",  # list markers, horizontal rules and heading underlines
    re.IGNORECASE,
)


def render(summaries: list[Summary]) -> str:
    """Render check results as at most `_MAX_DOCUMENT_BYTES` of Markdown, most severe first.

    Rows and suites that do not fit are omitted, and the text says how many.
    """
    status_order = list(_ICONS_AND_LABELS)
    summaries = sorted(summaries, key=lambda summary: status_order.index(summary.display_status))
    blocks = [f"## evalkit: {_format_status_counts(summaries)}"] if len(summaries) != 1 else []
    remaining_bytes = _MAX_DOCUMENT_BYTES - _RESERVED_BYTES
    for index, summary in enumerate(summaries):
        remaining_summaries = summaries[index:]
        budget_bytes = _compute_suite_budget(remaining_summaries, remaining_bytes)
        for max_rows in _ROW_LIMITS:
            block = _render_suite(summary, max_rows)
            size_bytes = len(f"{block}\n\n".encode())
            if size_bytes <= budget_bytes:
                break
        if size_bytes > remaining_bytes:
            omitted_counts = _format_status_counts(remaining_summaries)
            blocks.append(f"_Left out for space, and in the log: {omitted_counts}._")
            break
        blocks.append(block)
        remaining_bytes -= size_bytes
    return "\n\n".join(blocks) + "\n"


def _compute_suite_budget(remaining_summaries: list[Summary], remaining_bytes: int) -> int:
    """Return the number of bytes that the first of `remaining_summaries` may use.

    The bytes are divided equally, except that while any suite with another status remains, all
    suites that passed without caveats count as one.
    """
    share_count = len(remaining_summaries)
    if problem_count := sum(summary.display_status != "pass" for summary in remaining_summaries):
        share_count = min(problem_count + 1, share_count)
    return max(remaining_bytes // share_count, _MIN_SUITE_BUDGET_BYTES)


def _format_status_counts(summaries: list[Summary]) -> str:
    """Format the number of suites by status, as in "1 suite regressed, 2 suites passed"."""
    labels = Counter(_ICONS_AND_LABELS[summary.display_status][1] for summary in summaries)
    return ", ".join(f"{format_count(count, 'suite')} {label}" for label, count in labels.items())


def _render_suite(summary: Summary, max_rows: int) -> str:
    """Render one suite's result, with at most `max_rows` in each table and list.

    The first reason, all caveats and the next steps are always included.
    """
    icon, _ = _ICONS_AND_LABELS[summary.display_status]
    reasons = [reason.sentence for reason in summary.reasons]
    caveats = [f"> {_escape_text(caveat.sentence, 1000)}" for caveat in summary.caveats]
    next_steps = " ".join(_escape_text(step, 1000) for step in summary.next_steps)
    blocks = [
        f"### {icon} {_render_code_span(summary.suite)}: {_escape_text(summary.headline)}",
        _render_list(reasons, max(min(max_rows, _MAX_REASONS), 1), "reason"),
        "> [!WARNING]\n" + "\n>\n".join(caveats) if caveats else "",
        _render_blame(summary.blame) if summary.blame else "",
        f"**Next:** {next_steps}" if next_steps else "",
        _render_metrics(summary),
        _render_breakdown(summary.score_breakdown, max_rows, prefer_expanded=True),
        _render_breakdown(summary.category_breakdown, max_rows),
        _render_problem_cases(summary, max_rows),
        _render_details("Notes", _render_list(summary.notes, max_rows, "note")),
    ]
    return "\n\n".join(filter(None, blocks))


def _render_blame(blame: Blame) -> str:
    """Render each edit that caused a regression as a diff or, without one, the blame's summary."""
    if not blame.causes:
        return f"**Blame:** {_escape_text(blame.summary, 1000)}"
    blocks = [_render_cause(edit, blame.has_single_cause) for edit in blame.causes]
    if not blame.has_single_cause and blame.unattributed_cases:
        blocks.append(f"No cause was found for {_format_cases(blame.unattributed_cases)}.")
    return "\n\n".join(blocks)


def _format_cases(case_ids: list[str]) -> str:
    """Format the number of cases, and their first ids."""
    return f"{format_count(len(case_ids), 'case')}: {_escape_text(format_list(case_ids))}"


def _render_cause(edit: Edit, is_only_cause: bool) -> str:
    """Render one harmful edit: its location, its effect and its diff."""
    # Each line starts with its sign, so that none can close the code fence.
    diff = "".join(
        f"{sign} {truncate_line(text, 400)}\n"
        for sign, text in (("-", edit.before), ("+", edit.after))
        if text
    )
    location = _escape_text(edit.location)
    sentence = f"**The edit on {location}** is the cause for {_format_cases(edit.broken_cases)}."
    if is_only_cause:
        sentence = (
            f"**The cause is the edit on {location}.** Reverting it recovers "
            f"{edit.recovered:,} of {format_count(edit.tried, 'case')} tried."
        )
    return f"{sentence}\n\n```diff\n{diff}```"


def _render_metrics(summary: Summary) -> str:
    """Render the headline metrics as a table of one row."""
    metrics = summary.metrics
    cells = [f"**{metric.value}** ({metric.detail})".replace("<", "&lt;") for metric in metrics]
    return _render_table([metric.name for metric in metrics], [cells] if cells else [])


def _render_breakdown(breakdown: Breakdown, max_rows: int, prefer_expanded: bool = False) -> str:
    """Render a breakdown as a table.

    The table is collapsed, unless it is short and either has a blocking row or `prefer_expanded`.
    """
    rows = [
        [_render_code_span(row.name) + (" ❌" if row.is_blocking else ""), *row.cells]
        for row in breakdown.rows[:max_rows]
    ]
    row_count = len(breakdown.rows)
    noun, plural = breakdown.row_label.lower(), breakdown.plural_row_label
    table = _render_table([breakdown.row_label, *breakdown.headers], rows)
    table += _render_omission_note(row_count - max_rows, noun, plural)
    has_blocking_row = any(row.is_blocking for row in breakdown.rows)
    if row_count <= _MAX_EXPANDED_BREAKDOWN_ROWS and (prefer_expanded or has_blocking_row):
        return table
    return _render_details(format_count(row_count, noun, plural), table)


def _render_problem_cases(summary: Summary, max_rows: int) -> str:
    """Render `summary.problem_cases` as a collapsible table."""
    cases = summary.problem_cases
    rows = []
    for case in cases[:max_rows]:
        texts = [case.input, *_trim_common_prefix(case), case.explanation or None]
        rows.append(
            [_render_code_span(case.case_id), case.standing, *map(_render_code_span, texts)]
        )
    table = _render_table(["Case", "Result", "Input", "Before", "After", "Why"], rows)
    table += _render_omission_note(len(cases) - max_rows, "case")
    standing_counts = Counter(case.standing for case in cases)
    counts = "; ".join(f"{count:,} {standing}" for standing, count in standing_counts.items())
    is_open = summary.display_status != "pass" and len(cases) <= _MAX_EXPANDED_CASES
    return _render_details(f"{format_count(len(cases), 'case')}: {counts}", table, is_open)


def _trim_common_prefix(case: CaseChange) -> tuple[str | None, str | None]:
    """Return a case's outputs before and after, with a long common prefix replaced by "…"."""
    before, after = case.before_output, case.after_output
    if before and after:
        before, after = sanitize_text(before), sanitize_text(after)
        difference_index = find_first_difference(before, after)
        if difference_index > _MAX_CELL_CHARS // 2:
            start = difference_index - _DIFFERENCE_CONTEXT_CHARS
            return f"…{before[start:]}", f"…{after[start:]}"
    return before, after


def _render_code_span(text: str | None, max_chars: int = _MAX_CELL_CHARS) -> str:
    """Render `text` as a one-line code span. None is rendered as "", and blank text as _empty_."""
    if text is None:
        return ""
    line = truncate_line(text, max_chars)
    if not line:
        return "_empty_"
    if "`" not in line:
        return f"`{line}`"
    delimiter = max(re.findall("`+", line), key=len) + "`"
    return f"{delimiter} {line} {delimiter}"


def _escape_text(sentence: str, max_chars: int = 500) -> str:
    """Truncate a sentence to one line, and put each word with special syntax in a code span.

    The gate's sentences need this because they can quote case ids, errors and outputs.
    """

    def escape_token(match: re.Match[str]) -> str:
        token = match[0]
        is_first = match.start() == 0
        is_less_than_sign = token == "<" and not is_first  # as in "p < 0.001"
        if command := match[1]:
            return _render_code_span(command, max_chars)
        if is_less_than_sign:
            return token
        is_list_number = is_first and re.fullmatch(r"\d+[.)]", token)
        if is_list_number or _SPECIAL_SYNTAX_PATTERN.search(token):
            return _render_code_span(token, max_chars)
        return token

    return _TOKEN_PATTERN.sub(escape_token, truncate_line(sentence, max_chars))


def _render_list(sentences: list[str], max_items: int, noun: str) -> str:
    """Render at most `max_items` sentences as a bulleted list, and count the rest as `noun`s."""
    items = "\n".join(f"- {_escape_text(sentence)}" for sentence in sentences[:max_items])
    return items + _render_omission_note(len(sentences) - max_items, noun)


def _render_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Render a table whose cells are already Markdown. Return "" if there are no rows."""
    if not rows:
        return ""
    lines = [" | ".join(headers), " | ".join(["---"] * len(headers))]
    lines += [" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows]
    return "\n".join(f"| {line} |" for line in lines)


def _render_omission_note(omitted_count: int, noun: str, plural: str | None = None) -> str:
    """Render a paragraph that counts omitted items. Return "" unless the count is positive."""
    if omitted_count <= 0:
        return ""
    return f"\n\n_Left out for space: {format_count(omitted_count, noun, plural)}._"


def _render_details(title: str, body: str, is_open: bool = False) -> str:
    """Render a collapsible <details> element. Return "" if `body` is empty."""
    if not body:
        return ""
    start_tag = "<details open>" if is_open else "<details>"
    return f"{start_tag}<summary>{title}</summary>\n\n{body.strip()}\n\n</details>"
