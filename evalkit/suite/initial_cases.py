"""Adding and generating cases for a suite file that may not have any cases yet.

`Suite` rejects an empty cases file, so these functions then build it with one placeholder case.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from evalkit.cases import Case, read_table_rows
from evalkit.cases.column_mapping import ColumnMapping, get_cell_value, normalize_column_mapping
from evalkit.cases.editing import AppendResult
from evalkit.cases.feedback import read_feedback
from evalkit.cases.globs import expand_glob
from evalkit.cases.tables import load_table
from evalkit.errors import DataError
from evalkit.labels.promotion import build_example_case
from evalkit.optimization.case_generation import generate_candidates, infer_initial_columns
from evalkit.runner.options import RunOptions
from evalkit.suite.dataset_editing import CasesFile, add_cases, get_recorded_column, is_labels_file
from evalkit.suite.loader import load_suite_file
from evalkit.suite.suite import Suite

if TYPE_CHECKING:
    import pandas as pd


def add_cases_to_suite(suite_path: Path, source: str | Path | Case) -> AppendResult:
    """Add cases like `Suite.load(suite_path).add(source)`, even if the cases file is empty."""

    def build_and_add(
        cases: Any, columns: ColumnMapping | None = None, gate: Any = None, **arguments: Any
    ) -> AppendResult:
        if suite := _build_suite_unless_empty(cases, columns=columns, gate=gate, **arguments):
            return suite.add(source)
        cases_file = CasesFile(cases, columns, get_recorded_column(arguments["task"]))
        # The columns that the task and scorers read are known only once they are bound to a case.
        plan = Suite([_build_placeholder_case(source, cases_file)], **arguments).plan
        return add_cases(cases_file, plan, source)

    return load_suite_file(suite_path, build_and_add)


def generate_cases_for_suite(
    suite_path: Path, size: int, writer: str | None, **options: Unpack[RunOptions]
) -> "pd.DataFrame":
    """Generate candidates like `Suite.load(suite_path).generate`, even with an empty cases file."""

    def build_and_generate(
        cases: Any, columns: ColumnMapping | None = None, gate: Any = None, **arguments: Any
    ) -> "pd.DataFrame":
        if suite := _build_suite_unless_empty(cases, columns=columns, **arguments):
            return generate_candidates(suite.plan, size, writer, options)
        placeholder_case = dict.fromkeys(infer_initial_columns(arguments["task"]), "0")
        plan = Suite([placeholder_case], **arguments).plan
        return generate_candidates(plan, size, writer, options, is_suite_empty=True)

    return load_suite_file(suite_path, build_and_generate)


def _build_suite_unless_empty(cases: Any, **arguments: Any) -> Suite | None:
    """Return `Suite(cases, **arguments)`, or None if `cases` is a file or glob with no rows."""
    try:
        return Suite(cases, **arguments)
    except DataError:
        # Tested only after a failure, so that a large file is parsed once.
        if not isinstance(cases, Path) or any(map(read_table_rows, expand_glob(cases))):
            raise
        return None


def _build_placeholder_case(source: str | Path | Case, cases_file: CasesFile) -> Case:
    """Build one case that has every column that the new cases in `source` can have."""
    if not isinstance(source, str | Path):
        return source
    if not is_labels_file(source):
        rows = read_feedback(source, cases_file.column_mapping, load_table(Path(source)).headers)
        return {name: value for row in rows for name, value in row.items() if value is not None}

    example_case = build_example_case(Path(source), cases_file.recorded_column)
    mapped_cells = {
        name: get_cell_value(example_case, source_name)
        for name, source_name in normalize_column_mapping(cases_file.column_mapping).items()
    }
    return {name: value for name, value in mapped_cells.items() if value is not None} | example_case
