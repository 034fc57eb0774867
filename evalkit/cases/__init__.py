"""Reading, editing and linting cases. Importing this package loads no heavy library."""

from evalkit.cases.cells import Case, normalize_column_name, parse_bool, read_text
from evalkit.cases.dataframes import build_cases_frame, get_text_dtype, load_cases, write_table
from evalkit.cases.loading import read_cases
from evalkit.cases.tables import Row, read_table_rows
from evalkit.cases.yaml_reader import find_yaml_key_line, read_yaml

__all__ = [
    "Case",
    "Row",
    "build_cases_frame",
    "find_yaml_key_line",
    "get_text_dtype",
    "load_cases",
    "normalize_column_name",
    "parse_bool",
    "read_cases",
    "read_table_rows",
    "read_text",
    "read_yaml",
    "write_table",
]
