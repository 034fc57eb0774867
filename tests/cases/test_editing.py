"""Editing case files in place, importing feedback and sampling rows."""

import difflib
import json
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalkit.cases import read_cases, read_table_rows, write_table
from evalkit.cases.editing import append_cases, mark_must_pass, revise_cases
from evalkit.cases.feedback import read_feedback, sample_rows
from evalkit.errors import DataError

FILE_CONTENTS = {
    "a.jsonl": '{"input":"a",  "expected":"x"}\n\n{"input": "b", "expected": "y"}',
    "crlf.jsonl": '\ufeff{"Input": "a", "expected": "x"}\r\n{"Input": "b", "must_pass": null}\r\n',
    "indented.json": json.dumps([{"input": "a", "expected": "x"}, {"input": "b"}], indent=2),
    "nested.json": '{"cases": [{"input": "a", "expected": "x"}, {}, {"input": "b"}], "v": 1}',
    "a.yaml": "# é😀\n- input: a  # why\n  expected: x\n- input: |-\n    b\n",
    "nested.yaml": "cases:\r\n  - {input: a, expected: x}\r\n  - input: b  # c\r\n\r\n# d\r\nv: 1",
    "flow.yaml": "[{input: a, expected: x}, {input: b}]",
    "alias.yaml": "- input: a\n  tags: &t [x]\n- input: b\n  must_pass:\n  tags: *t",
    "a.csv": '\ufeffTitle;\r\n\r\nInput;Expected\r\n"a";"x;\r\n""y"""\r\nb;y',
    "marked.csv": 'input,must_pass,expected,\n"a",no,x,\nb,,y,\n',
    "a.tsv": "input\texpected\na\tx\nb\ty\n",
}


def write_sample_file(name, text=None):
    """Write `text` (default: `FILE_CONTENTS[name]`) to the file `name` and return its path."""
    Path(name).write_bytes((FILE_CONTENTS[name] if text is None else text).encode())
    return Path(name)


def is_subsequence(old_text, new_text):
    characters = iter(new_text)
    return all(character in characters for character in old_text)


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_append_skips_duplicates_and_preserves_existing_text(name):
    path = write_sample_file(name)
    original_cases = read_cases(path)
    rows = [{"input": " a "}, {"input": '=c, "d"\ne', "notes": "no", "tags": ["t"]}]
    added, duplicates = append_cases(path, [*rows, rows[1]])
    assert read_cases(path) == original_cases + added
    assert [(case["input"], case["notes"]) for case in added] == [(rows[1]["input"], "no")]
    assert duplicates == [original_cases[0], added[0]]
    text = path.read_bytes().decode()
    assert is_subsequence(FILE_CONTENTS[name], text)
    assert append_cases(path, rows).added == []
    assert path.read_bytes().decode() == text


@pytest.mark.parametrize("name", FILE_CONTENTS)
@pytest.mark.parametrize("index", [0, 1])
def test_mark_must_pass_changes_only_the_selected_case(name, index):
    path = write_sample_file(name)
    cases = read_cases(path)
    ids = [cases[index]["id"]]
    diff = mark_must_pass(path, ids, write=False)
    assert path.read_bytes().decode() == FILE_CONTENTS[name]
    assert mark_must_pass(path, ids) == diff
    cases[index]["must_pass"] = True
    assert read_cases(path) == cases
    if name not in ("a.csv", "a.tsv"):  # a new column changes every row of these
        assert diff.count("\n+") <= 3  # the +++ header and at most 2 added lines
    assert mark_must_pass(path, ids) == ""


@pytest.mark.parametrize("name", sorted(FILE_CONTENTS.keys() - {"alias.yaml"}))
@pytest.mark.parametrize("first_action", ["keep", "blank", "set", "drop"])
@pytest.mark.parametrize("second_action", ["keep", "set", "drop"])
def test_revise_cases_sets_cells_and_drops_cases(name, first_action, second_action):
    def revise_case(case):
        return {
            "keep": case,
            "blank": {name: value for name, value in case.items() if name != "expected"},
            "set": case | {"expected": 'a: "b",\n#c', "notes": "no"},
            "drop": None,
        }[first_action if case["input"] == "a" else second_action]

    path = write_sample_file(name)
    expected_cases = list(filter(None, map(revise_case, read_cases(path))))
    revise_cases(path, revise_case)
    assert (read_cases(path) if read_table_rows(path) else []) == expected_cases


def test_revise_cases_preserves_surrounding_comments():
    text = "# a\n- input: a\n  expected:\n  - x\n  # why\n  notes: n\n"
    text += "# b\n- input: b\n# c\n- input: c\n"
    path = write_sample_file("c.yaml", text)
    revise_cases(path, lambda case: None if case["input"] == "b" else case | {"expected": None})
    assert path.read_text() == text.replace("\n  - x", " null").replace("- input: b\n", "")


def test_mark_must_pass_returns_a_unified_diff():
    path = write_sample_file(
        "c.yaml", "".join(f"- id: c{index}\n  input: a\n" for index in range(6))
    )
    original_lines = path.read_text().splitlines(keepends=True)
    diff = mark_must_pass(path, ["c0", "c4"])
    assert diff.startswith(
        "--- c.yaml\n+++ c.yaml\n@@ -1,2 +1,3 @@\n - id: c0\n+  must_pass: true\n"
    )
    edited_lines = path.read_text().splitlines(keepends=True)
    assert diff == "".join(
        difflib.unified_diff(original_lines, edited_lines, "c.yaml", "c.yaml", n=1)
    )


@given(
    st.sampled_from(sorted(FILE_CONTENTS)),
    st.text("ab1e.:#-'\"\n\t,;[{=é😀\u2028 ", min_size=1).map(str.strip).filter(bool),
)
def test_any_text_can_be_appended(name, text):
    path = write_sample_file(name)
    append_cases(path, [{"input": "new", "expected": text}])
    assert read_cases(path)[-1]["expected"] == text


@pytest.mark.parametrize("name", ["e.jsonl", "e.json", "e.yaml", "e.csv"])
def test_append_to_an_empty_file(name):
    added, _ = append_cases(write_sample_file(name, ""), [{"input": "a", "expected": "x"}])
    assert added == read_cases([{"input": "a", "expected": "x"}])


def test_append_uses_the_mapped_column_names_and_generates_ids():
    path = write_sample_file("c.csv", "Key,Text,Label\n1,a,x\n")
    columns = {"id": "key", "input": "text", "expected": "label"}
    (case,) = append_cases(path, [{"input": "b", "expected": "y"}], columns).added
    assert path.read_text() == f"Key,Text,Label\n1,a,x\n{case['id']},b,y\n"
    with pytest.raises(DataError, match="the id '1' is already used"):
        append_cases(path, [{"id": "1", "input": "c"}], columns)


def test_append_writes_a_dotted_mapping_as_a_nested_object():
    path = write_sample_file("c.yaml", "- vars: {body: a}\n")
    append_cases(path, [{"input": "b"}], {"input": "vars.body"})
    assert path.read_text() == "- vars: {body: a}\n- vars:\n    body: b\n"


def test_duplicate_detection_includes_input_columns():
    path = write_sample_file("c.jsonl", '{"input": "a", "doc": "1"}\n')
    assert append_cases(path, [{"input": "a", "doc": "2"}]).added == []
    assert len(append_cases(path, [{"input": "a", "doc": "2"}], input_columns=["doc"]).added) == 1


def test_unsafe_edits_are_rejected_and_leave_the_file_unchanged():
    text = "- &a {id: a, input: a}\n- {<<: *a, id: b}\n"
    path = write_sample_file("c.yaml", text)
    with pytest.raises(DataError, match="manually"):
        mark_must_pass(path, ["a"])
    with pytest.raises(DataError, match="no case 'c'"):
        mark_must_pass(path, ["c"])
    assert path.read_text() == text
    with pytest.raises(DataError, match="no input column"):
        append_cases(write_sample_file("q.csv", "question,expected\na,x\n"), [{"input": "b"}])
    write_table(pd.DataFrame({"input": ["a"]}), "c.xlsx")
    with pytest.raises(DataError, match="only text files"):
        append_cases("c.xlsx", [{"input": "b"}])


@pytest.mark.parametrize(
    ("header", "negative_value", "positive_value"),
    [
        ("Feedback", "Thumbs down", "thumbs_up"),
        ("rating", "-1", "+1"),
        ("helpful", "no", "yes"),
        ("thumbs", "👎🏽", "👍"),
        ("thumbs_down", "true", "false"),
    ],
)
def test_feedback_imports_negative_rows_without_using_the_rejected_output_as_expected(
    header, negative_value, positive_value
):
    text = (
        f"question,answer,email,{header}\n"
        f"a,bad,me@example.com,{negative_value}\n"
        f"b,ok,,{positive_value}\n"
        "c,ok,,\n"
    )
    cases = read_feedback(
        write_sample_file("f.csv", text), {"input": "question", "expected": "answer"}
    )
    assert cases == [{"input": "a", "notes": "Rejected output: bad"}]


def test_feedback_uses_a_correction_unless_it_equals_the_output():
    text = "input,output,correction,feedback,vote\na,x,y,so wrong,down\nb,x,x,,down\n"
    first, second = read_feedback(write_sample_file("f.csv", text))
    assert first == {"input": "a", "expected": "y", "notes": "so wrong | Rejected output: x"}
    assert "expected" not in second


def test_without_a_feedback_column_every_row_is_a_case():
    path = write_sample_file("f.csv", "text,label,output\na,x,z\nb,,z\n")
    assert read_feedback(path, {"expected": "label"}) == [
        {"input": "a", "expected": "x"},
        {"input": "b"},
    ]


def test_feedback_rejects_star_ratings():
    with pytest.raises(DataError, match="line 3: rating is '4'"):
        read_feedback(write_sample_file("f.csv", "input,rating\na,1\nb,4\n"))


def test_sample_rows_is_seeded_and_preserves_order():
    path = write_sample_file("log.jsonl", "".join(f'{{"n": {index}}}\n' for index in range(100)))
    numbers = [row["n"] for row in sample_rows(path, 10, 1)]
    assert numbers == sorted(set(numbers))
    assert len(numbers) == 10
    assert sample_rows(path, 10, 1) == sample_rows(path, 10, 1) != sample_rows(path, 10, 2)
    assert len(sample_rows(path, 500)) == 100
