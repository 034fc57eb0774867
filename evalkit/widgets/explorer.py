"""The explorer widget: filter a run's trials, and display one in full."""

import json
import re
from collections import Counter
from contextlib import suppress
from functools import cached_property

from evalkit._utils.text import format_count, sanitize_text, to_text, truncate_line
from evalkit._utils.transcripts import build_transcript_steps
from evalkit._utils.units import format_duration, format_usd
from evalkit.cases.attachment import get_attachment_references
from evalkit.display.case_view import create_preview_loader, format_case_cells
from evalkit.gate.baseline import list_read_columns
from evalkit.records.run import NO_CATEGORY, Trial
from evalkit.reporting.summary import Summary
from evalkit.results.run import Run
from evalkit.widgets.panel import TRIAL_VIEW_ASSET_STEM, JsonObject, Panel, read_static_files

_PAGE_SIZE = 50
_MAX_IMAGE_SIDE_PX = 480
# Closing quotes are optional, because the query is evaluated while it is being typed.
_SEARCH_TERM_PATTERN = (
    r'[{[]*(?P<key>"[^"]*"): ?(?P<value>"[^"]*"?|\S*)'  # a JSON "key": value pair
    r'|"(?P<phrase>[^"]*)"?'  # a "quoted phrase"
    r"|\S+"  # a word
)


def explore(run: Run) -> "Explorer":
    """Create a widget for browsing a run's trials by status, category and text.

    A search matches the trials that contain all of its terms, ignoring letter case. A term is a
    word, a `"quoted phrase"` or a JSON `"key": value` pair. The browser receives one page of 50
    trials at a time.

    Args:
        run: The run to browse.

    Returns:
        The widget. Its `trials` attribute lists all the trials that match the current filters.
    """
    return Explorer(run)


class Explorer(Panel):
    """The widget that `explore` returns.

    Args:
        run: The run to browse.

    Attributes:
        trials: The trials that match the current filters, on every page.
    """

    _esm = read_static_files("dom.js", f"{TRIAL_VIEW_ASSET_STEM}.js", "explorer.js")

    def __init__(self, run: Run) -> None:
        self._run = run.record
        self._cases_by_id = {case["id"]: case for case in self._run.cases}
        self._load_preview = create_preview_loader(self._run.dir, _MAX_IMAGE_SIDE_PX)
        self._used_columns = list_read_columns(self._run.setup)
        self._caveats = [
            (caveat.label, sanitize_text(caveat.sentence)) for caveat in Summary(self._run).caveats
        ]
        self._category_counts = sorted(Counter(trial.category for trial in run).items())
        self._apply_filters()
        super().__init__(
            {
                "filter": self._apply_filters,
                "select": self._select_trial,
                "move_selection": self._move_selection,
            }
        )

    def __repr__(self) -> str:
        return f"<Explorer of {self._run.id}: {len(self.trials)} of {len(self._run.trials)} trials>"

    @cached_property
    def _search_texts(self) -> list[str]:
        """The searchable text of each trial of the run. The first search builds it."""
        return [self._build_search_text(trial) for trial in self._run.trials]

    def _build_search_text(self, trial: Trial) -> str:
        """Join a trial's case, output, error, score reasons and transcript, case-folded.

        The separator is NUL, so that a phrase cannot match across two values.
        """
        values = [*self._cases_by_id[trial.case_id].values(), trial.output, trial.error]
        values += [score.reason for score in trial.scores]
        values += [value for step in trial.transcript for value in step.values()]
        texts = [_append_normalized_json(to_text(value)) for value in values if value]
        return "\0".join(texts).casefold()

    def _apply_filters(self, status: str = "", category: str = "", search: str = "") -> None:
        """Set `trials` to the matches, and select the first. An empty filter matches any trial."""
        self._filters = {"status": status, "category": category, "search": search}
        trials = [
            trial for trial in self._search_trials(search) if category in ("", trial.category)
        ]
        # The status buttons display these counts, so the status filter must not affect them.
        self._status_counts = Counter(trial.status for trial in trials)
        self.trials = [trial for trial in trials if status in ("", trial.status)]
        self._selected_index = 0

    def _search_trials(self, query: str) -> list[Trial]:
        """Return the run's trials that contain every term of `query`."""
        patterns = _compile_search_terms(query)
        if not patterns:
            return self._run.trials
        matches = list(zip(self._run.trials, self._search_texts, strict=True))
        for pattern in patterns:
            matches = [(trial, text) for trial, text in matches if pattern.search(text)]
        return [trial for trial, _ in matches]

    def _select_trial(self, index: int) -> None:
        """Select `trials[index]`, with `index` clamped to the valid range."""
        self._selected_index = max(min(index, len(self.trials) - 1), 0)

    def _move_selection(self, offset: int) -> None:
        """Move the selection forward by `offset` trials, or backward if it is negative."""
        self._select_trial(self._selected_index + offset)

    def _build_view(self) -> JsonObject:
        index = self._selected_index
        page_start = index - index % _PAGE_SIZE
        rows = [
            [
                trial.status,
                truncate_line(self._format_trial_name(trial), 40),
                truncate_line(trial.input, 120),
            ]
            for trial in self.trials[page_start : page_start + _PAGE_SIZE]
        ]
        return {
            "filters": self._filters,
            "caveats": self._caveats,
            "trial_count": len(self._run.trials),
            "planned_trial_count": self._run.planned_trial_count,
            "status_counts": dict(self._status_counts),
            "category_counts": self._category_counts,
            "match_count": len(self.trials),
            "page_size": _PAGE_SIZE,
            "page_start": page_start,
            "selected_index": index,
            "rows": rows,
            "trial": self._serialize_trial(self.trials[index]) if self.trials else None,
        }

    def _format_trial_name(self, trial: Trial) -> str:
        """Format the case id, followed by the repetition number if the run has repetitions."""
        if self._run.repetitions > 1:
            return f"{trial.case_id} #{trial.repetition}"
        return trial.case_id

    def _serialize_trial(self, trial: Trial) -> JsonObject:
        """Convert a trial and its case to JSON, for the detail pane."""
        references = get_attachment_references(self._cases_by_id[trial.case_id])
        return {
            "name": self._format_trial_name(trial),
            "status": trial.status,
            "metadata": _format_trial_metadata(trial),
            "error": trial.error,
            "fields": self._build_fields(trial),
            "scores": [score._asdict() for score in trial.scores],
            "steps": build_transcript_steps(trial.transcript),
            "files": [self._load_preview(reference) for reference in references],
        }

    def _build_fields(self, trial: Trial) -> list[tuple[str, str, str]]:
        """List a trial's case columns and output as (name, group, text), in display order.

        The groups are "input" (the columns that the task or a scorer reads), "output", "expected"
        and "other". A column that would be in "other" is omitted if it equals the output.
        """
        cells = format_case_cells(self._cases_by_id[trial.case_id])
        output = None if trial.output is None else sanitize_text(trial.output)
        input_fields: list[tuple[str, str, str]] = []
        expected_fields = []
        other_fields = []
        for name, cell in cells.items():
            if name in ("id", "category"):
                continue
            text = sanitize_text(cell)
            if name == "input":
                input_fields.insert(0, (name, "input", text))
            elif name.startswith("expected"):
                expected_fields.append((name, "expected", text))
            elif name in self._used_columns:
                input_fields.append((name, "input", text))
            elif text != output:
                other_fields.append((name, "other", text))
        output_fields = [] if output is None else [("output", "output", output)]
        return input_fields + output_fields + expected_fields + other_fields


def _format_trial_metadata(trial: Trial) -> str:
    """Format a trial's category, model, latency, tokens, cost and cache hit, where it has them."""
    parts = [
        trial.category != NO_CATEGORY and trial.category,
        trial.model,
        trial.latency_s is not None and format_duration(trial.latency_s),
        trial.tokens is not None and format_count(trial.tokens, "token"),
        trial.cost_usd is not None and format_usd(trial.cost_usd),
        trial.cached and "cached",
    ]
    return " · ".join(part for part in parts if part)


def _compile_search_terms(query: str) -> list[re.Pattern[str]]:
    """Compile one pattern per term of a query. A space in a term matches any whitespace."""
    patterns = []
    for match in re.finditer(_SEARCH_TERM_PATTERN, query.casefold()):
        if match["key"]:
            term = f"{match['key']}: {match['value']}"  # spaced as in `_append_normalized_json`
        else:
            term = match["phrase"] or match[0].strip('"')
        patterns.append(re.compile(r"\s+".join(map(re.escape, term.split()))))
    return patterns


def _append_normalized_json(text: str) -> str:
    """Return `text`, followed by a normalized copy if it is a JSON object or array.

    The copy has standard spacing and no escape sequences, so that a search does not depend on
    how the JSON was serialized.
    """
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            normalized = to_text(json.loads(text))
            text += " " + re.sub(r'\\(["\\])|\\[nrt]', lambda escape: escape[1] or " ", normalized)
    return text
