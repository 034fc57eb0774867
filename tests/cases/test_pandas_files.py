"""Reading tables exported by pandas and chat transcripts exported from logs."""

import datetime
import json
import re
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.cases import read_cases

REQUEST_MESSAGES = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
MESSAGES_WITH_REPLY = [*REQUEST_MESSAGES, {"role": "assistant", "content": "Hello"}]


def write_csv(frame):
    frame.to_csv("c.csv", index=False)
    return "c.csv"


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("docs", [["a", "it's"], [], None]),
        ("docs", [np.array(["a", "b c"]), np.array(["long text " * 9] * 3)]),
        ("docs", [np.array([[1, -2], [3, 4]]), np.array([0.5, 2.0, np.nan])]),
        ("docs", [[np.int64(1), np.str_("a"), np.True_, float("nan"), pd.NA], [Decimal("1.10")]]),
        ("docs", [("a", "b"), {"c"}]),
        ("cart", [{"paid": True, "note": None, "items": np.array(["a"], dtype=object)}, {1: 2}]),
        ("cart", [{"on": datetime.date(2026, 1, 2), "at": pd.Timestamp("2026-01-02 10:30")}]),
        ("vip", [True, False, None]),
        ("tags", [np.array(["a", "b"]), ("c",), {"d"}, "e"]),
        ("expected", [{"a": ["b"]}, {"a": None}]),
        ("expected_any", [["B", "b)"], "C", [1], [{"a": 1}]]),
        ("input", [{"question": "a"}, {"question": "b"}]),
        ("input", [REQUEST_MESSAGES, np.array(REQUEST_MESSAGES[::-1])]),
        ("output", [{"total": 1}, {}]),
    ],
)
def test_a_csv_and_its_source_dataframe_produce_the_same_cases(column, cells):
    frame = pd.DataFrame({"n": [*"abcd"][: len(cells)], column: pd.Series(cells, dtype=object)})
    assert json.dumps(read_cases(write_csv(frame))) == json.dumps(read_cases(frame))


JSON_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
JSON_VALUES = st.recursive(
    JSON_SCALARS,
    lambda children: st.lists(children) | st.dictionaries(st.text(max_size=4), children),
)


@given(
    st.lists(JSON_VALUES, max_size=3)
    | st.dictionaries(st.text(max_size=4), JSON_VALUES, max_size=3)
)
def test_any_list_or_object_round_trips_through_a_pandas_csv(value):
    frame = pd.DataFrame({"input": ["q"], "data": [value]})
    assert read_cases(write_csv(frame)) == read_cases(frame)


def test_a_list_with_non_breaking_spaces_is_parsed_as_a_list():
    Path("c.csv").write_text('input,ids\na,"[1,\xa02]"\n', encoding="utf-8")
    assert read_cases("c.csv")[0]["ids"] == [1, 2]


def test_boolean_text_is_parsed_except_in_expected_and_mixed_columns():
    Path("c.csv").write_text("input,vip,answer,expected\na,false,false,True\nb,TRUE,maybe,False\n")
    first, second = read_cases("c.csv")
    assert (first["vip"], second["vip"]) == (False, True)
    assert (first["answer"], first["expected"]) == ("false", "True")


def test_an_invalid_json_output_is_not_repaired():
    frame = pd.DataFrame({"output": ['{"a": 1}', "{'a': 2}"], "id": [1, 2]})
    run = ek.Suite(write_csv(frame), ek.Recorded(), [ek.valid_json()]).run()
    assert [trial.status for trial in run] == ["pass", "fail"]


@pytest.mark.parametrize(
    "cell", ["['a', 'b", "[{'a': <Doc at 0x1>}]", np.arange(2000), "['a', open('x')]"]
)
def test_an_unparseable_list_cell_is_rejected(cell):
    frame = pd.DataFrame({"input": ["a", "b"], "docs": [["a"], cell]})
    with pytest.raises(ek.DataError, match=r"c\.csv, line 3, column docs: .* is incomplete"):
        read_cases(write_csv(frame))


def test_a_column_mapping_can_select_a_nested_value():
    frame = pd.DataFrame({"inputs": [{"turns": ["a", "b"]}], "Score [1]": ["x"]})
    (case,) = read_cases(write_csv(frame), {"input": "inputs.turns[-1]", "expected": "score [1]"})
    assert (case["input"], case["expected"]) == ("b", "x")


@pytest.mark.parametrize("column", ["input", "messages"])
@pytest.mark.parametrize("export_frame", [write_csv, lambda frame: frame.to_dict("records")])
def test_a_chat_ending_with_an_assistant_message_is_rejected_with_a_working_mapping(
    column, export_frame
):
    source = export_frame(pd.DataFrame({column: [MESSAGES_WITH_REPLY]}))
    with pytest.raises(ek.DataError, match="ends with the assistant's answer") as exc_info:
        read_cases(source, {"input": column})
    columns = json.loads(re.search(r"columns: (\{.*\})", str(exc_info.value))[1])
    suite = ek.Suite(
        source, lambda input: "Hello" * (input == REQUEST_MESSAGES), [ek.exact()], columns=columns
    )
    assert suite.run().pass_rate == 1


@pytest.mark.parametrize("name", ["stop", "Stop", "expected"])
def test_export_keeps_both_a_scorer_and_a_column_with_the_same_name(name):
    cases = [{"input": "a", "expected": "a", "expected_value": "v"}]
    ek.Suite(cases, lambda input: input, [ek.exact(name=name)]).run().export("run.csv")
    table = pd.read_csv("run.csv")
    assert (table[f"score_{name}_passed"][0], table.expected_value[0]) == (True, "v")
    assert "stop_reason" in table


@pytest.mark.parametrize(("column", "header"), [("n", "by_n"), ("low", "by_low"), ("rows", "rows")])
def test_summary_keeps_both_a_group_column_and_a_statistic_with_the_same_name(column, header):
    cases = [{"input": text, "expected": "a", column: text[0]} for text in ("a", "ab", "b")]
    summary = ek.Suite(cases, lambda input: input, [ek.exact()]).run().summary(by=[column, column])
    assert (summary[header].tolist(), summary.n.tolist()) == (["a", "b"], [2, 1])
