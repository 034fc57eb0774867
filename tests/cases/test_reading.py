"""Reading cases from each file format, including common formatting irregularities."""

import datetime
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from cases.file_helpers import CHAT_MESSAGES, read_column, write_case_file
from hypothesis import given
from hypothesis import strategies as st

from evalkit.cases import (
    build_cases_frame,
    find_yaml_key_line,
    load_cases,
    parse_bool,
    read_cases,
    read_table_rows,
    read_text,
    read_yaml,
    write_table,
)
from evalkit.errors import DataError

CANONICAL_CSV = "input,expected,must_pass\nrefund me,billing,true\nlog in,account,false\n"


def write_workbook(**sheets):
    with xlsxwriter.Workbook("c.xlsx", {"default_date_format": "yyyy-mm-dd"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return "c.xlsx"


def test_importing_loads_no_heavy_library():
    script = "import sys, evalkit.cases; print({'pandas', 'numpy', 'yaml'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_csv_cells_are_not_coerced_and_a_blank_is_missing():
    path = write_case_file("c.csv", "input,expected\na,00420\nb,NA\nc,None\nd,1.10\ne,\n")
    assert read_column(path, "expected") == ["00420", "NA", "None", "1.10", None]
    assert "expected" not in read_cases(path)[-1]


def test_yaml_case_values_are_not_coerced():
    literals = ["no", "0123", "12:30", "2024-01-02", "1.10", "1_000", "0x1F", "12e34"]
    text = "".join(f"- input: {value}\n" for value in literals)
    assert read_column(write_case_file("c.yaml", text), "input") == literals


def test_read_yaml_parses_numbers_booleans_and_merge_keys():
    text = (
        "a: [true, null, 0.10, .5, -3, 1e-3, no, '1', !!str 2]\nb: &b {x: 1}\nc: {<<: *b, on: 2}\n"
    )
    data = read_yaml(write_case_file("s.yaml", text))
    assert data["a"] == [True, None, 0.1, 0.5, -3, 0.001, "no", "1", "2"]
    assert data["c"] == {"x": 1, "on": 2}


def test_find_yaml_key_line_returns_the_deepest_existing_key():
    path = write_case_file("s.yaml", "name: x\nscorers:\n  - exact\n  - judge:\n      rubric: r\n")
    key_paths = [["scorers", 1, "judge", "rubric"], ["scorers", 0, "x"], ["scorers", 7], ["gate"]]
    assert [find_yaml_key_line(path, key_path) for key_path in key_paths] == [5, 3, 2, 1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.csv", "input\nhi\n"),
        ("c.TSV", "input\nhi\n"),
        ("c.jsonl", '{"input": "hi"}'),
        ("c.jsonl", '[{"input": "hi"}]'),
        ("c.json", '{"name": "x", "cases": [{"Input": "hi"}]}'),
        ("c.yaml", "tests:\n- input: hi"),
    ],
)
def test_a_byte_order_mark_is_ignored(name, text):
    assert read_cases(write_case_file(name, "\ufeff" + text)) == read_cases([{"input": "hi"}])


def test_read_text_normalizes_line_endings():
    assert read_text(write_case_file("p.md", "\ufeffa\r\nb\rc")) == "a\nb\nc"


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_CSV.replace(",", ";"),
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.replace(",", ", "),
        CANONICAL_CSV.replace("\n", "\r"),
        CANONICAL_CSV.replace("\n", ",\r\n"),
        CANONICAL_CSV.replace("e\n", "e,\n"),
        CANONICAL_CSV.replace("\n", "\n,,\n  \n"),
        CANONICAL_CSV.replace("input,expected,must_pass", " Input ,EXPECTED,Must Pass"),
        CANONICAL_CSV.replace("log in", '" log in "').replace("true", "Yes"),
        "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
        "Golden set,,\n,,\n" + CANONICAL_CSV,
        "# Exported: 1 May, 2024\n# By: me\n" + CANONICAL_CSV,
        "Case,Checks,\n" + CANONICAL_CSV,
        CANONICAL_CSV.replace("log in", "input,expected,must_pass\nlog in"),
    ],
)
def test_csv_dialects_and_preambles_produce_the_same_cases(text):
    assert read_cases(write_case_file("c.csv", text)) == read_cases(
        write_case_file("clean.csv", CANONICAL_CSV)
    )


def test_a_data_row_is_not_detected_as_the_header():
    assert read_column(write_case_file("c.csv", "msg,kind\nHow?,question\n"), "kind") == [
        "question"
    ]
    assert read_column(write_case_file("c.csv", "Title\n\nmsg,kind\nHow?,ask\n"), "kind") == ["ask"]


def test_a_tsv_cell_may_start_with_a_quote_character():
    path = write_case_file("c.tsv", "input\texpected\n\"Hi\" she said\ta\n'+' adds\tb\n")
    assert read_column(path, "input") == ['"Hi" she said', "'+' adds"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.csv", "input,expected\nHi, refund me,billing\n", "line 2: 3 fields against 2"),
        ("c.csv", "input,expected\na,b\nHi, refund me,\n", "line 3: 3 fields against 2"),
        ("c.csv", "utterance\nHi, refund me\nhello\n", "line 2: 2 fields against 1"),
        ("c.csv", 'input,expected\n"a\nb",c\nd\n', "line 4: 1 field against 2"),
        ("c.csv", 'input,expected\n"open,a\nb,c\n', "line 2: a quoted cell is not closed"),
        ("c.csv", "input,Input \na,b\n", "line 1: two columns are named 'input'"),
        ("c.csv", "id,input\na,x\nb,y\na,z\n", "line 4: the id 'a' is already used by line 2"),
        ("c.csv", "input,expected\na,1\nTotal,1\n", "line 3: this is a row of totals"),
        ("c.csv", "input,expected,price\n,,$\na,b,1\n", "line 2: this row has no input"),
        ("c.csv", "input,must_pass\na,maybe\n", "line 2, column must_pass: 'maybe'"),
        ("c.csv", "input,tags\na,['x'\n", "line 2, column tags: .* starts like a list"),
        ("c.csv", "input\ncafé\n".encode("cp1252"), "line 2: not UTF-8"),
        ("c.csv", "input,expected\n", "no cases"),
        ("c.csv", "```csv\ninput\na\n```", "code fence"),
        ("c.yaml", "- input: a\n  input: b\n", "line 2: the key 'input' is given twice"),
        ("c.yaml", "- input: a\n\texpected: b\n", "line 2: .*not tabs"),
        ("c.yaml", "- input: {{ name }}\n", "line 1: .*Quote"),
        ("c.yaml", "- input: !!python/name:os.getcwd ''\n", "line 1: the tag"),
        ("c.yaml", "- input: a\n- input: \x01\n", "line 2: not valid YAML"),
        ("c.yaml", "rows: []", "under `cases` or `tests`"),
        ("c.jsonl", '{"input": "a"}\n{"input": "b"\n{"input": "c"}', "line 2: not valid JSON"),
        ("c.jsonl", '\n{"input": 1, "input": 2}', "line 2: the key 'input' is given twice"),
        ("c.jsonl", '{"input": 1}\n"text"', "line 2: expected named columns"),
        ("c.json", '[\n{"id": 1},\n{"id": "1"}]', "line 3: the id '1' is already used by line 2"),
        ("c.jsonl", '{"input": 1}\n{"id": 2, "inptu": 2}', "line 2: this row has 'inptu'"),
        ("c.json", '[{"input": 1},\n]', "extra comma"),
        ("c.xlsx", "input\na", "not an xlsx workbook"),
        ("c.parquet", "input\na", "not a Parquet file"),
        ("c.docx", "", "not a supported table format"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_cause(name, text, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read_cases(write_case_file(name, text))


def test_unicode_line_separators_and_long_cells_are_preserved():
    assert read_column(write_case_file("c.jsonl", '{"input": "a\u2028b"}\n'), "input") == [
        "a\u2028b"
    ]
    assert read_column(write_case_file("c.csv", "input\n" + "x" * 200_000), "input") == [
        "x" * 200_000
    ]


def test_a_workbook_with_a_title_blank_rows_and_a_notes_sheet_is_read():
    rows = [["Golden set"], [], ["ID", "Input", "Expected"], [1, "a", 12], [2, "b", 0.1 + 0.2]]
    rows += [[], [3, "c", datetime.date(2024, 1, 2)], [4, "d", "00420"]]
    path = write_workbook(notes=[["Read me"], ["first"]], data=rows)
    assert read_column(path, "expected") == [12, 0.3, "2024-01-02", "00420"]
    assert read_column(path, "id") == ["1", "2", "3", "4"]
    assert [row.line for row in read_table_rows(path)] == [4, 5, 7, 8]


def test_a_vertically_merged_cell_applies_to_each_row():
    with xlsxwriter.Workbook("c.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("A1", ["input", "a", "b"])
        sheet.write("B1", "category")
        sheet.merge_range("B2:B3", "billing")
    assert read_column("c.xlsx", "category") == ["billing", "billing"]


@pytest.mark.parametrize(("result", "message"), [("#N/A", "line 2.*#N/A"), ("", "no saved result")])
def test_a_formula_with_an_error_or_no_cached_result_is_rejected(result, message):
    with xlsxwriter.Workbook("c.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write("A1", "input")
        sheet.write_formula("A2", "=NA()", None, result)
    with pytest.raises(DataError, match=message):
        read_cases("c.xlsx")


def test_a_workbook_with_ambiguous_sheets_is_rejected():
    with pytest.raises(DataError, match="old and new look alike"):
        read_cases(write_workbook(old=[["input"], ["a"]], new=[["input"], ["b"]]))


def test_lists_and_json_in_cells_equal_the_structured_file():
    rows = [
        {
            "input": CHAT_MESSAGES,
            "tags": ["a", "b"],
            "expected_contains": "x, y",
            "docs": [{"n": 1}],
        }
    ]
    write_table(pd.DataFrame(rows), "c.csv")
    assert read_cases("c.csv") == read_cases(rows)
    assert read_column("c.csv", "expected_contains") == [["x, y"]]
    pd.DataFrame(rows).to_csv("pandas.csv", index=False)
    assert (read_column("pandas.csv", "input"), read_column("pandas.csv", "tags")) == (
        [CHAT_MESSAGES],
        [["a", "b"]],
    )


def test_json_like_text_is_not_parsed():
    text = (
        'input,output,expected,expected_excludes\n{},[1],[ ],[1]\n"[{""role"": ""CEO""}]",{},],[x]'
    )
    first, second = read_cases(write_case_file("c.csv", text))
    assert (first["input"], first["output"], first["expected"]) == ("{}", "[1]", "[ ]")
    assert (first["expected_excludes"], second["input"]) == (["[1]"], '[{"role": "CEO"}]')


def test_values_are_converted_to_json_types_without_mutating_the_input_rows():
    nested = {"when": datetime.date(2024, 1, 2), "n": (np.int64(1), float("nan"))}
    rows = [{"Input": "\ud83d", "x": nested, "y": pd.NA, "expected_category": 7, "tags": ["a"]}]
    original_repr = repr(rows)
    (case,) = read_cases(rows)
    case["tags"].append("b")
    assert repr(rows) == original_repr
    assert (case["input"], case["category"], case["y"]) == ("\ufffd", "7", None)
    assert case["x"] == {"when": "2024-01-02", "n": [1, None]}
    with pytest.raises(DataError, match=r"Case 1: .*JSON cannot store"):
        read_cases([{"input": object()}])


def test_a_dataframe_preserves_integers_and_a_named_index():
    frame = pd.DataFrame({"id": [7, 8], "input": ["a", "b"], "expected": [12, None]}).set_index(
        "id"
    )
    assert json.dumps(read_cases(frame)) == json.dumps(
        [{"id": "7", "input": "a", "expected": 12}, {"id": "8", "input": "b"}]
    )


def test_a_column_mapping_ignores_case_keeps_the_source_column_and_suggests_names():
    path = write_case_file("c.csv", "id,Model Answer,Text\n1,x,a\n1,y,b\n")
    first, _ = read_cases(path, {"Input": "TEXT", "output": "model answer", "id": None})
    assert (first["input"], first["text"], first["output"]) == ("a", "a", "x")
    with pytest.raises(DataError, match=r"no column 'txt'. Did you mean 'text'"):
        read_cases(path, {"input": "txt"})


def test_blank_columns_and_inputs_are_read_as_none_missing_or_empty():
    first, second = read_cases(
        write_case_file("c.csv", "input,expected,output,category\na,x,,\n,y,,\n")
    )
    assert first["output"] is None
    assert "category" not in first
    assert second["input"] == ""
    assert read_column(write_case_file("c.csv", "input,q\n,a\n,b\n"), "input") == [None, None]


@given(st.sampled_from(["csv", "tsv", "json", "jsonl", "yaml"]), st.text("ab1,;\t\n\"'[]{}:-&*! "))
def test_any_text_produces_cases_or_a_data_error(suffix, text):
    try:
        cases = read_cases(write_case_file(f"c.{suffix}", text))
    except DataError as error:
        assert f"c.{suffix}" in str(error)
    else:
        assert all(isinstance(case["id"], str) for case in cases)


def test_a_cases_frame_has_typed_columns_and_round_trips_through_parquet():
    rows = [
        {"input": CHAT_MESSAGES, "n": 1, "must_pass": "yes", "expected": {"a": None}, "raw": "[1]"},
        {"input": {"q": "b"}, "tags": "t", "score": 0.5, "big": 2**70, "blank": None},
    ]
    frame = load_cases(rows)
    assert frame.dtypes[["n", "must_pass", "score"]].tolist() == ["Int64", "boolean", "float64"]
    assert isinstance(frame["input"].dtype, pd.StringDtype)
    assert (frame["raw"] == "[1]").tolist() == [True, False]
    frame.to_parquet("c.parquet")
    cases = read_cases(rows)
    cases[1]["big"] = str(2**70)
    assert read_cases(pd.read_parquet("c.parquet")) == read_cases(build_cases_frame(cases)) == cases


def test_parse_bool_accepts_common_spellings_and_rejects_other_values():
    assert [parse_bool(cell) for cell in (" Yes", "PASS", 1, 1.0, True)] == [True] * 5
    assert [parse_bool(cell) for cell in ("n", "Fail", 0, False)] == [False] * 4
    with pytest.raises(ValueError, match="'2'"):
        parse_bool(2)
