"""A file that exceeds a size or depth limit is rejected before it exhausts memory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import xlsxwriter
from cases.file_helpers import write_case_file

from evalkit.cases import (
    read_cases,
)
from evalkit.errors import DataError

EXPONENTIAL_ALIASES_YAML = "- a0: &a0 [x, x]\n" + "".join(
    f"  a{index + 1}: &a{index + 1} [*a{index}, *a{index}]\n" for index in range(40)
)
OVER_LIMIT_CONTENT_FACTORIES = {
    "cell.csv": lambda: "input\n" + "x" * 10_000_001,
    "cell.jsonl": lambda: json.dumps({"input": "x" * 10_000_001}),
    "deep.jsonl": lambda: '{"input": ' + "[" * 200 + "]" * 200 + "}",
    "deeper.json": lambda: "[" * 100_000,
    "deep.yaml": lambda: "[" * 100_000,
    "aliases.yaml": lambda: EXPONENTIAL_ALIASES_YAML,
    "cycle.yaml": lambda: "- &a {input: *a}",
}


@pytest.mark.parametrize("name", OVER_LIMIT_CONTENT_FACTORIES)
def test_a_file_that_exceeds_a_limit_is_rejected(name):
    with pytest.raises(DataError, match=f"{name}, line .*limit"):
        read_cases(write_case_file(name, OVER_LIMIT_CONTENT_FACTORIES[name]()))


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with RLIMIT_AS")
def test_huge_files_are_rejected_under_a_memory_limit():
    with Path("huge.csv").open("wb") as file:
        file.truncate(257_000_000)
    write_case_file("wide.csv", "," * 30_000_000)
    with xlsxwriter.Workbook("stray.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write("A1", "input")
        sheet.write("XFD1048576", "stray")
    with xlsxwriter.Workbook("repeats.xlsx") as workbook:
        workbook.add_worksheet().write_column("A1", ["x" * 30_000] * 10_000)
    script = """
import resource, sys
from evalkit.cases import read_cases
from evalkit.errors import DataError
resource.setrlimit(resource.RLIMIT_AS, (200_000_000, 200_000_000))
for name in sys.argv[1:]:
    try:
        read_cases(name)
    except DataError as error:
        print(error)
"""
    command = [sys.executable, "-c", script, "huge.csv", "wide.csv", "stray.xlsx", "repeats.xlsx"]
    assert subprocess.check_output(command, text=True).count("the limit") == 4
