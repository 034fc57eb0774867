"""Writing tables in each file format."""

import csv
import json
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalkit.cases import read_cases, read_table_rows, write_table
from evalkit.errors import DataError

SUFFIXES = ["csv", "tsv", "xlsx", "parquet", "jsonl", "json"]
FORMULAS = ["=1+1", "+A1", "- it's 'so'", "@team", " =1", "{=A1}"]
SPECIAL_TEXTS = [
    "'=1",
    "'\tx",
    "a\x00b\x1b[0m",
    "<r>x</r>",
    "_x0041_",
    "a\nb",
    " a ",
    "https://example.com",
]


def write_and_read_texts(texts, suffix):
    write_table(
        pd.DataFrame({"id": range(len(texts)), "output": texts}, dtype=object), f"t.{suffix}"
    )
    return [row.cells.get("output") for row in read_table_rows(f"t.{suffix}")]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_special_characters_and_long_text_round_trip(suffix):
    texts = [
        *FORMULAS,
        *SPECIAL_TEXTS,
        "x" * 70_000,
        "😀 " * 20_000,
        "a" + " " * 70_000 + "b",
        None,
    ]
    assert write_and_read_texts([*texts, "\ud83d"], suffix) == [*texts, "\ufffd"]


@given(
    st.lists(st.text("='+-@\t\n\",;a1 \x00é_").filter(str.strip), min_size=1, max_size=4),
    st.sampled_from(SUFFIXES),
)
def test_any_text_round_trips(texts, suffix):
    assert write_and_read_texts(texts, suffix) == texts


def test_formula_like_cells_are_written_as_text():
    frame = pd.DataFrame({"=head": FORMULAS, "n": -1.5})
    write_table(frame, "t.csv")
    rows = list(csv.reader(Path("t.csv").read_text("utf-8-sig").splitlines()))
    assert rows[:2] == [["'=head", "n"], ["'=1+1", "-1.5"]]
    assert not any(row[0].lstrip().startswith(tuple("=+-@")) for row in rows)
    write_table(frame, "t.xlsx")
    with zipfile.ZipFile("t.xlsx") as archive:
        assert b"<f" not in archive.read("xl/worksheets/sheet1.xml")


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "jsonl"])
def test_types_and_blanks_round_trip(suffix):
    frame = pd.DataFrame({"ok": [True, None], "cost": [None, 0.25], "n": [1, 2]})
    write_table(frame, f"t.{suffix}")
    cells = [row.cells for row in read_table_rows(f"t.{suffix}")]
    assert repr(cells) == repr([{"ok": True, "n": 1}, {"cost": 0.25, "n": 2}])


def test_a_failed_write_keeps_the_old_file():
    Path("t.csv").write_text("old")
    with pytest.raises(DataError, match=r"t\.csv: could not be written"):
        write_table(pd.DataFrame({"a": [object()]}), "t.csv")
    assert Path("t.csv").read_text() == "old"


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl", "json"])
def test_sample_command_preserves_lists_and_objects(evalkit, suffix):
    row = {"input": "[1]", "passages": ["a", "b"], "user": {"plan": "free"}}
    Path("log.jsonl").write_text(json.dumps(row))
    assert evalkit("sample", "log.jsonl", f"few.{suffix}").exit_code == 0
    assert read_cases(f"few.{suffix}")[0].items() >= row.items()
