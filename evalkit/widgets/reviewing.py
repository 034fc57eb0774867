"""The review widget: keep or drop each generated case, by keyboard."""

from pathlib import Path

import pandas as pd

from evalkit._utils.text import sanitize_text, to_text
from evalkit.cases import read_cases, write_table
from evalkit.optimization.candidate_review import drop_derived_columns, parse_keep_decisions
from evalkit.widgets.panel import JsonObject, Panel, read_static_files


def review(candidates: pd.DataFrame | str | Path) -> "Review":
    """Create a widget for keeping or dropping the cases that `Suite.generate` wrote.

    Each decision is written immediately to the `keep` column of `candidates`, as "yes" or "no".
    Afterwards, pass the same `candidates` to `Suite.add`, which adds the cases that were kept.

    Args:
        candidates: A DataFrame of cases, or the path of a spreadsheet of cases. It is modified in
            place.

    Returns:
        The widget, which opens at the first candidate that has no decision.

    Raises:
        DataError: If the file cannot be read, or a value under `keep` is not a yes or a no.
    """
    return Review(candidates)


class Review(Panel):
    """The widget that `review` returns.

    The candidates are read again for each command, because the user may edit them in between.

    Args:
        source: A DataFrame of cases, or the path of a spreadsheet of cases.
    """

    _esm = read_static_files("dom.js", "reviewing.js")

    def __init__(self, source: pd.DataFrame | str | Path) -> None:
        self._source = source
        decisions = parse_keep_decisions(read_cases(source))
        self._index = decisions.index(None) if None in decisions else len(decisions)
        super().__init__({"save_decision": self._save_decision, "select": self._select_candidate})

    def _save_decision(self, index: int, keep: bool) -> None:
        """Write the decision on the candidate at `index` to the source, and select the next."""
        cases = read_cases(self._source)
        cases[index]["keep"] = "yes" if keep else "no"
        if isinstance(self._source, pd.DataFrame):
            self._source["keep"] = [case.get("keep") for case in cases]
        else:
            rows = [{"keep": None} | drop_derived_columns(case) for case in cases]
            write_table(pd.DataFrame(rows, dtype=object), self._source)
        self._index = index + 1

    def _select_candidate(self, index: int) -> None:
        """Display the candidate at `index`, or the end screen if `index` is past the last."""
        self._index = index

    def _build_view(self) -> JsonObject:
        cases = read_cases(self._source)
        fields = []
        if self._index < len(cases):
            candidate = drop_derived_columns(cases[self._index], "keep")
            fields = [
                (sanitize_text(name), sanitize_text(to_text(value)))
                for name, value in candidate.items()
            ]
        return {"index": self._index, "decisions": parse_keep_decisions(cases), "fields": fields}
