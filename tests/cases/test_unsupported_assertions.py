"""Datasets written for other evaluation tools load, but their assertions are rejected."""

import pytest
from cases.file_helpers import read_column

from evalkit.cases import (
    read_cases,
)
from evalkit.errors import DataError


@pytest.mark.parametrize(
    ("value", "assertion_name"),
    [
        ("icontains: x", "icontains"),
        ("is-json", "is-json"),
        ("similar(0.8):hi", "similar"),
        ("contains:hi", "contains"),
        ("python:output == 'a'", "python"),
        ("not-contains-any:a,b", "not-contains-any"),
    ],
)
def test_a_promptfoo_assertion_is_rejected_with_its_name(value, assertion_name):
    with pytest.raises(DataError, match=f"promptfoo's '{assertion_name}' check"):
        read_cases([{"input": "a", "__expected": value}], {"expected": "__expected"})


def test_ordinary_answers_are_not_detected_as_assertions():
    answers = ["python:3.11", "grade:A", "cost:5", "is-json", [{"type": "regex", "value": "a"}]]
    assert (
        read_column([{"input": "a", "expected": answer} for answer in answers], "expected")
        == answers
    )
    assert read_column([{"q": "a", "__expected": "Paris"}], "expected", expected="__expected") == [
        "Paris"
    ]


PUBLIC_DATASETS = {
    "promptfoo_self_grading/tests.csv": (10, {"input": "question"}),
    "promptfoo_config_yaml/promptfooconfig.yaml": (5, {"input": "body"}),
    "openai_evals_logic/samples.jsonl": (10, {"expected": "ideal"}),
    "inspect_biology_qa/biology_qa.jsonl": (20, {"input": "question", "expected": "answer"}),
    "pydantic_evals_time_range/time_range_v2.yaml": (10, {"input": "inputs.prompt", "id": "name"}),
    "deepeval_goldens_csv/goldens.csv": (15, {"expected": "expected_output"}),
    "rag_ground_truth_xlsx/ground_truth.xlsx": (100, {"input": "question"}),
    "openqa_human_tsv/NQ301_human.tsv": (1490, {"id": None, "input": "Question"}),
    "../banking77/test.csv": (3080, {"input": "text"}),
}


@pytest.mark.parametrize("relative_path", PUBLIC_DATASETS)
def test_third_party_dataset_files_load(public_data, relative_path):
    case_count, columns = PUBLIC_DATASETS[relative_path]
    cases = read_cases(public_data / "files" / relative_path, columns)
    assert len({case["id"] for case in cases if case["input"]}) == case_count


@pytest.mark.parametrize(
    ("relative_path", "source_column", "message"),
    [
        ("promptfoo_self_grading/tests.csv", "__expected", "line 2.*promptfoo's 'grade'"),
        ("promptfoo_config_yaml/promptfooconfig.yaml", "assert", "promptfoo's 'equals'"),
        ("pydantic_evals_time_range/time_range_v2.yaml", "evaluators", "evals's 'IsInstance'"),
    ],
)
def test_assertions_in_third_party_dataset_files_are_rejected(
    public_data, relative_path, source_column, message
):
    with pytest.raises(DataError, match=message):
        read_cases(public_data / "files" / relative_path, {"expected": source_column})
