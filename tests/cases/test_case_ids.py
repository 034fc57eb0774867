"""A default case id is derived from the case's inputs, not from file format or row order."""

import copy
from pathlib import Path

import pandas as pd
import yaml
from cases.file_helpers import CHAT_MESSAGES, read_column, write_case_file
from hypothesis import given
from hypothesis import strategies as st

from evalkit.cases import (
    read_cases,
    write_table,
)


def test_without_an_input_the_id_ignores_labels_notes_and_outputs():
    def compute_case_id(**overrides):
        rows = [{"q": "a", "label": "x", "reply": "r", **overrides}]
        return read_cases(rows, {"expected": "label"}, output_column="reply")[0]["id"]

    assert (
        compute_case_id()
        == compute_case_id(label="y", notes="n", reply="s", must_pass=True)
        != compute_case_id(q="b")
    )


INPUTS = st.one_of(
    st.text(st.characters(categories=["L", "N", "P", "S"]) | st.sampled_from(" \n"), min_size=1)
    .filter(str.strip),
    st.integers(-(10**9), 10**9),
    st.sampled_from(["same", True, 1.5, 12.0, CHAT_MESSAGES, {"a": [1]}]),
)  # fmt: skip
DATASETS = st.lists(
    st.fixed_dictionaries({"input": INPUTS, "expected": st.sampled_from("xyz")}),
    min_size=1,
    max_size=6,
)


@given(DATASETS, st.sampled_from(["csv", "tsv", "xlsx", "json", "jsonl", "yaml"]))
def test_ids_do_not_depend_on_the_format(rows, suffix):
    path = Path(f"c.{suffix}")
    if suffix == "yaml":
        write_case_file(path, yaml.safe_dump(copy.deepcopy(rows)))
    else:
        write_table(pd.DataFrame(rows, dtype=object), path)
    assert read_column(path, "id") == read_column(rows, "id")


@given(DATASETS, st.randoms())
def test_ids_are_unique_and_do_not_depend_on_the_order(rows, random):
    rows += [rows[0] | {"expected": "other"}, rows[0]]
    expected_by_id = {case["id"]: case["expected"] for case in read_cases(rows)}
    random.shuffle(rows)
    assert {case["id"]: case["expected"] for case in read_cases(rows)} == expected_by_id
    assert len(expected_by_id) == len(rows)
