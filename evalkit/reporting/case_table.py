"""The report's case table: which cases it includes, and the content of each row.

The rows are embedded in the page as compressed JSON Lines, and templates/case_table.js renders
those that are visible.
"""

import base64
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

from evalkit._utils.text import format_count, sanitize_text, to_text
from evalkit._utils.transcripts import TranscriptStep, build_transcript_steps
from evalkit.cases.attachment import (
    ATTACHMENTS_COLUMN,
    get_attachment_references,
    strip_attachment_digest,
)
from evalkit.cases.previews import Preview
from evalkit.display.markup import render_macro
from evalkit.display.text_diff import extract_excerpt, find_first_difference
from evalkit.gate.baseline import list_read_columns
from evalkit.gate.baseline_file import MAX_OUTPUT_LENGTH
from evalkit.gate.changes import CaseChange
from evalkit.records.case_results import find_scorer_name
from evalkit.records.run import NO_CATEGORY, Trial, group_by_case
from evalkit.reporting.report_data import ReportData

# Matches the encoded rows in the HTML that `CaseTable.render_html` returns.
PACKED_ROWS_PATTERN = re.compile(r"(evalkit-rows:[A-Za-z0-9+/=]*)")

_MAX_COMPRESSED_BYTES = 6_500_000  # keeps the page under 15 MB, with base64 and plotly.js
_MAX_BLOCKING_TEXT_BYTES = 15_000_000  # uncompressed; a larger page would be too slow to open
_MAX_COMPRESSION_RATIO = 10  # a higher ratio saves no budget: the browser holds uncompressed rows
_RESERVED_BYTES_PER_ROW = 1_000  # so that the first rows cannot use the budget of later ones
_MIN_EXCERPT_CHARS = 60
_MAX_UNCHANGED_PASSING_ROWS = 1_000
_MAX_PRERENDERED_ROWS = 50
_MAX_PRERENDERED_CHARS = 5_000

_CaseGroup = Literal["blocking", "changed", "failed", "unchanged_passing"]  # in table order
_Field = tuple[str, str]  # a label and its text, in an expanded row


@dataclass
class CaseRow:
    """One row of the table. All text is sanitized. case_table.js reads the attributes as JSON.

    Attributes:
        id: The case's id.
        change: Text of the badge, such as "broken" or "score moved".
        category: The case's category, or "" if it has none.
        scorers: Scorers that failed the case before or after, or whose score changed.
        blocks: Whether a failed gate rule names the case.
        is_changed: Whether the result differs from the baseline's.
        input: The case's input.
        before: The baseline's output, or None if there is none.
        after: This run's output.
        before_note: Caption of `before`, such as its number of passed trials.
        after_note: Caption of `after`.
        is_before_truncated: Whether the baseline stored only a prefix of its output. If so, only
            a prefix of `after` of the same length is compared with it.
        reason: Why the case failed or, if it did not, how its scores changed.
        case_fields: Other columns of the case, displayed above the outputs.
        result_fields: Details of the result, displayed below the outputs.
        attachments: Previews of the case's attachments.
        steps: Transcript of a trial that produced `after`.
    """

    id: str
    change: str
    category: str
    scorers: list[str]
    blocks: bool
    is_changed: bool
    input: str
    before: str | None
    after: str
    before_note: str
    after_note: str
    is_before_truncated: bool
    reason: str
    case_fields: list[_Field]
    result_fields: list[_Field]
    attachments: list[Preview]
    steps: list[TranscriptStep]

    def truncate_texts(self, max_chars: int) -> "CaseRow":
        """Return a copy with each text limited to `max_chars`, or `self` if none is longer.

        The outputs keep the part where they first differ. The transcript's steps share one limit.
        """

        def truncate_fields(fields: list[_Field]) -> list[_Field]:
            return [(label, extract_excerpt(text, 0, max_chars)) for label, text in fields]

        difference_index = find_first_difference(self.before, self.after)
        truncated = replace(
            self,
            input=extract_excerpt(self.input, 0, max_chars),
            before=self.before and extract_excerpt(self.before, difference_index, max_chars),
            after=extract_excerpt(self.after, difference_index, max_chars),
            reason=extract_excerpt(self.reason, 0, max_chars),
            case_fields=truncate_fields(self.case_fields),
            result_fields=truncate_fields(self.result_fields),
            steps=[
                TranscriptStep(role, extract_excerpt(text, 0, max_chars // len(self.steps)))
                for role, text in self.steps
            ],
        )
        if truncated == self:
            return self
        note = "Long texts are cut at “…” to keep this page small. The data file has them whole."
        truncated.result_fields.append(("Cut", note))
        truncated.is_before_truncated = False
        return truncated


class CaseTable:
    """The rows of the case table. Every blocking case is included, regardless of any limit.

    Args:
        data: The report's data.
        max_rows: Maximum number of rows. With None, the table includes every case that changed or
            failed, and up to `_MAX_UNCHANGED_PASSING_ROWS` others.
        only_changed: Whether to exclude the cases that neither block nor changed.

    Attributes:
        is_compared: Whether the run has a baseline, and so the table has a "Before" column.
        case_count: Number of cases before `max_rows` is applied.
        has_all_changed_or_failed: Whether `rows` includes every case that changed or failed.
        rows: The included rows, blocking cases first.
        truncated_row_count: Number of rows whose texts were truncated to limit the page's size.
        prerendered_rows: The first rows, which are also rendered as HTML that needs no script.
    """

    def __init__(
        self, data: ReportData, max_rows: int | None, *, only_changed: bool = False
    ) -> None:
        self._summary = data.summary
        self._previews = data.previews
        self.is_compared = data.summary.diff is not None

        groups: dict[_CaseGroup, list[CaseChange]] = {name: [] for name in get_args(_CaseGroup)}
        for case in data.summary.cases:
            groups[self._classify_case(case)].append(case)
        if only_changed:
            groups["failed"] = groups["unchanged_passing"] = []
        cases = [case for group in groups.values() for case in group]
        changed_or_failed_count = len(cases) - len(groups["unchanged_passing"])
        if max_rows:
            row_limit = max(max_rows, len(groups["blocking"]))
        else:
            row_limit = changed_or_failed_count + _MAX_UNCHANGED_PASSING_ROWS
        self.case_count = len(cases)
        self.has_all_changed_or_failed = row_limit >= changed_or_failed_count

        full_rows = [self._build_row(case) for case in cases[:row_limit]]
        self.rows, self._packed_rows, self.truncated_row_count = _pack_rows(full_rows)
        prerendered_count = min(max_rows or row_limit, _MAX_PRERENDERED_ROWS)
        self.prerendered_rows = [
            row.truncate_texts(_MAX_PRERENDERED_CHARS) for row in self.rows[:prerendered_count]
        ]

    def render_html(self, title: str) -> str:
        """Render the table with its styles, script and data. Return "" if it has no rows."""
        if not self.rows:
            return ""
        # The packed rows are inserted afterwards, as Jinja would copy megabytes several times.
        html = render_macro("case_table.html", "render_case_table", self, title)
        head, _, tail = html.partition('data-rows=""')
        return f'{head}data-rows="evalkit-rows:{self._packed_rows}"{tail}'

    def _classify_case(self, case: CaseChange) -> _CaseGroup:
        if case.blocks:
            return "blocking"
        if self._is_changed(case):
            return "changed"
        if case.status != "pass" or case.change == "flaky":
            return "failed"
        return "unchanged_passing"

    def _is_changed(self, case: CaseChange) -> bool:
        """Return whether there is a baseline, and the case's result or scores differ from it."""
        return self.is_compared and _describe_change(case) not in ("passing", "failing")

    def _build_row(self, case: CaseChange) -> CaseRow:
        trials = self._trials_by_case_id[case.case_id]
        retries = self._retries_by_case_id.get(case.case_id)
        references = get_attachment_references(self._cells_by_case_id[case.case_id])
        before = case.before_output
        is_before_truncated = (
            before is not None and len(before) == MAX_OUTPUT_LENGTH and before.endswith("…")
        )
        score_changes = [
            f"{name}: from {before_mean:.4g} to {after_mean:.4g}"
            for name, (before_mean, after_mean) in case.scores.items()
        ]
        case_fields = [*self._list_extra_fields(case), ("Expected", case.expected or "")]
        result_fields = [
            ("Error" if case.status == "error" else "Why it failed", case.reason),
            ("Scores", "\n".join(score_changes)),
            ("Why it is flaky", self._summary.flakiness_causes.get(case.case_id, "")),
            ("When the gate retried it", _format_trial_counts(retries) if retries else ""),
        ]
        return CaseRow(
            id=sanitize_text(case.case_id),
            change=_describe_change(case),
            category="" if case.category == NO_CATEGORY else sanitize_text(case.category),
            scorers=[sanitize_text(name) for name in self._list_scorer_names(case, trials)],
            blocks=case.blocks,
            is_changed=self._is_changed(case),
            input=sanitize_text(case.input),
            before=before and sanitize_text(before),
            after=sanitize_text(case.after_output or ""),
            before_note=_format_before_note(case, is_before_truncated),
            after_note=_format_trial_counts(trials) if len(trials) > 1 else "",
            is_before_truncated=is_before_truncated,
            reason=sanitize_text(case.reason or "; ".join(score_changes)),
            case_fields=_sanitize_fields(case_fields),
            result_fields=_sanitize_fields(result_fields),
            attachments=[self._get_preview(reference) for reference in references],
            steps=_build_steps(case, trials),
        )

    def _get_preview(self, reference: str) -> Preview:
        """Return an attachment's stored preview, or only a caption if it was omitted for size."""
        if reference in self._previews:
            return self._previews[reference]
        name = sanitize_text(strip_attachment_digest(reference))
        return Preview(f"{name} (not shown, to keep this page small)")

    def _list_scorer_names(self, case: CaseChange, trials: list[Trial]) -> list[str]:
        """List the scorers that failed the case before or after, or whose score changed."""
        scorers = self._summary.run.setup.scorers
        failed_names = (
            score.scorer for trial in trials for score in trial.scores if score.passed is False
        )
        score_names = {*failed_names, *case.failed_before, *case.scores}
        return sorted({find_scorer_name(name, scorers) or name for name in score_names})

    def _list_extra_fields(self, case: CaseChange) -> list[_Field]:
        """List the case's cells that the task or a scorer reads, unless the row has them anyway."""
        cells = self._cells_by_case_id[case.case_id]
        excluded_columns: set[str] = set()
        if "input" not in cells:  # the row's input is then built from the task's columns
            excluded_columns.update(self._summary.run.setup.columns)
        if get_attachment_references(cells):
            excluded_columns.add(ATTACHMENTS_COLUMN)
        return [
            (column, to_text(cells.get(column)))
            for column in self._extra_columns
            if column not in excluded_columns
        ]

    @cached_property
    def _extra_columns(self) -> list[str]:
        """The columns that the task or a scorer reads, except those that every row displays."""
        return [
            column
            for column in list_read_columns(self._summary.run.setup)
            if column not in ("input", "category", "scorers") and not column.startswith("expected")
        ]

    @cached_property
    def _cells_by_case_id(self) -> dict[str, dict[str, Any]]:
        return {case["id"]: case for case in self._summary.run.cases}

    @cached_property
    def _trials_by_case_id(self) -> dict[str, list[Trial]]:
        return group_by_case(self._summary.run.trials)

    @cached_property
    def _retries_by_case_id(self) -> dict[str, list[Trial]]:
        return group_by_case(self._summary.decision.retries if self._summary.decision else [])


def _describe_change(case: CaseChange) -> str:
    """Return the text of a case's badge: its standing, refined if it is new or a score changed."""
    standing = case.standing
    if standing == "passing" and case.change == "new":
        return "new, passing"
    if standing == "passing" and case.scores:
        return "score moved"
    if standing == "failing" and case.scores:
        return "failing, score moved"
    return standing


def _build_steps(case: CaseChange, trials: list[Trial]) -> list[TranscriptStep]:
    """Build the transcript of the trial that best matches the case's status and displayed output.

    The result is empty if the transcript is a single reply, which would repeat the output.
    """
    if not any(trial.transcript for trial in trials):
        return []
    displayed_trial = max(
        trials, key=lambda trial: (trial.status == case.status, trial.output == case.after_output)
    )
    steps = build_transcript_steps(displayed_trial.transcript)
    return [] if steps == [("assistant", case.after_output)] else steps


def _sanitize_fields(fields: list[_Field]) -> list[_Field]:
    """Sanitize each label and text, and drop the fields whose text is empty."""
    return [(sanitize_text(label), sanitize_text(text)) for label, text in fields if text]


def _format_trial_counts(trials: Sequence[Trial]) -> str:
    """Format the trials' statuses as, for example, "passed 1 of 3 trials, 1 errored"."""
    statuses = [trial.status for trial in trials]
    text = f"passed {statuses.count('pass')} of {format_count(len(trials), 'trial')}"
    return f"{text}, {statuses.count('error')} errored" if "error" in statuses else text


def _format_before_note(case: CaseChange, is_truncated: bool) -> str:
    """Format the caption of the baseline's output: its trial counts, and any truncation."""
    if case.change == "new":
        return "not in the baseline"
    notes = []
    passed_count, trial_count = case.before_tally or (0, 0)
    if trial_count:
        notes.append(f"passed {passed_count} of {format_count(trial_count, 'trial')}")
    if is_truncated:
        notes.append(f"a baseline holds only the first {MAX_OUTPUT_LENGTH:,} characters")
    return "; ".join(notes)


def _pack_rows(rows: list[CaseRow]) -> tuple[list[CaseRow], str, int]:
    """Compress rows as JSON Lines, truncating texts to stay within `_MAX_COMPRESSED_BYTES`.

    A row is complete as long as the remaining budget covers the reserve of every remaining row. A
    blocking row stays complete until both the budget and `_MAX_BLOCKING_TEXT_BYTES` are exhausted.

    Returns:
        The rows after truncation, their zlib stream in base64, and the number of truncated rows.
    """
    encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
    compressor = zlib.compressobj(level=3)
    compressed = bytearray()
    uncompressed_bytes = 0
    packed_rows = []
    truncated_count = 0
    # The reserves together take at most half of the budget.
    reserved_bytes = min(_RESERVED_BYTES_PER_ROW, _MAX_COMPRESSED_BYTES // 2 // max(len(rows), 1))
    for index, row in enumerate(rows):
        used_bytes = max(len(compressed), uncompressed_bytes // _MAX_COMPRESSION_RATIO)
        bytes_per_row = (_MAX_COMPRESSED_BYTES - used_bytes) // (len(rows) - index)
        if row.blocks:
            is_within_limit = bytes_per_row > 0 or uncompressed_bytes < _MAX_BLOCKING_TEXT_BYTES
            max_chars = MAX_OUTPUT_LENGTH
        else:
            is_within_limit = bytes_per_row > reserved_bytes
            max_chars = max(bytes_per_row // 2, _MIN_EXCERPT_CHARS)
        packed_row = row if is_within_limit else row.truncate_texts(max_chars)
        if packed_row is not row:
            truncated_count += 1
        packed_rows.append(packed_row)
        line = f"{encoder.encode(vars(packed_row))}\n".encode()
        compressed += compressor.compress(line)
        uncompressed_bytes += len(line)
    compressed += compressor.flush()
    return packed_rows, base64.b64encode(compressed).decode(), truncated_count
