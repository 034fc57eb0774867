"""Tests of generating candidate cases from a prompt file, reviewing them and adding them."""

import csv
import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from optimization.routing_suite import ROUTING_PROMPT, route_ticket
from provider import get_system_text, get_user_text

import evalkit as ek
from evalkit.cases import write_table

GENERATED_TAGS = ["model-written", "model-labelled"]


def handle_model_request(body):
    """Route a task request, or answer a writer request with 5 cases, the last one mislabelled."""
    request = get_user_text(body)
    if "<prompt>" not in request:
        return route_ticket(request, get_system_text(body))
    columns = re.search(r"these columns: (.*)\.", request)[1].split(", ")
    rows = [
        {"input": f"Ticket {n} is about my refund", "expected": "bug" if n == 4 else "billing"}
        for n in range(5)
    ]
    return {"cases": [{name: row.get(name, "billing") for name in columns} for row in rows]}


@pytest.mark.filterwarnings("ignore:Of .* candidates")
def test_readme_commands_turn_a_prompt_file_into_a_passing_check(provider, evalkit, repository):
    provider.reply_handler = handle_model_request
    Path("prompt.md").write_text(ROUTING_PROMPT)
    section = (repository / "README.md").read_text("utf-8").split("## From a prompt file")[1]
    init_command, generate_command, _, add_command, accept_command, check_command = section.split(
        "```"
    )[1].splitlines()[1:]

    def run_command(line):
        return evalkit(*shlex.split(line, comments=True)[1:])

    assert "evalkit generate evals" in run_command(init_command).output
    assert run_command(generate_command).exit_code == 0
    assert (run_command(add_command).exit_code, Path("evals/cases.jsonl").read_text()) == (2, "")
    candidates_path = Path("evals/candidates.csv")
    with candidates_path.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    with candidates_path.open("w", newline="") as file:
        csv_writer = csv.DictWriter(file, rows[0])
        csv_writer.writeheader()
        for row, keep in zip(rows, ["no", "yes", "yes", "yes", "yes"], strict=True):
            csv_writer.writerow(row | {"keep": keep, "expected": "billing"})
    assert [
        run_command(line).exit_code for line in (add_command, accept_command, check_command)
    ] == [0, 0, 0]
    cases = list(map(json.loads, Path("evals/cases.jsonl").read_text().splitlines()))
    assert [(case["expected"], case["tags"]) for case in cases] == [("billing", GENERATED_TAGS)] * 4
    assert not {"keep", "id"} & cases[0].keys()
    Path("prompt.md").write_text(ROUTING_PROMPT.replace("billing", "sales"))
    assert run_command(check_command).exit_code == 1


@pytest.mark.parametrize(
    ("scorer", "columns"),
    [
        ("exact", "input shop expected"),
        ("contains", "input shop expected_contains"),
        ("judge: It is polite.", "input shop"),
    ],
)
def test_initial_candidates_have_the_columns_that_the_suite_reads(
    provider, evalkit, scorer, columns
):
    provider.reply_handler = handle_model_request
    Path("prompt.md").write_text("You work for {{ shop }}.")
    evalkit("init", ".", "--prompt", "prompt.md", "--model", "claude-haiku-5-5")
    Path("suite.yaml").write_text(Path("suite.yaml").read_text().replace("- exact", f"- {scorer}"))
    assert evalkit("generate", ".", "-n", 5).exit_code == 0
    candidates_frame = pd.read_csv("candidates.csv")
    assert set(candidates_frame) == {"keep", *columns.split(), "category", "tags", "notes"}
    candidates_frame.assign(keep="yes").to_csv("candidates.csv", index=False)
    assert "Added 5 cases" in evalkit("add", ".", "candidates.csv").output


@pytest.fixture
def single_case_suite():
    Path("cases.jsonl").write_text('{"input": "old", "expected": {"n": 0}}\n')
    return ek.Suite("cases.jsonl", lambda input: input, ek.exact())


def build_candidates(*keep_values):
    rows = [
        {"keep": keep, "input": f"={n}+1", "expected": {"n": n}, "tags": GENERATED_TAGS}
        for n, keep in enumerate(keep_values)
    ]
    return ek.load_cases(rows).drop(columns="id")


@pytest.mark.parametrize("source_format", [".csv", ".xlsx", "frame"])
def test_add_includes_only_candidates_marked_keep(single_case_suite, source_format):
    def build_source(frame):
        if source_format == "frame":
            return frame
        write_table(frame, Path(f"sheet{source_format}"))
        return f"sheet{source_format}"

    with pytest.raises(ek.DataError, match="Review the candidates first"):
        single_case_suite.add(build_source(build_candidates(None, None)))
    with pytest.raises(ek.DataError, match=r"column keep.*perhaps"):
        single_case_suite.add(build_source(build_candidates("yes", "perhaps")))
    with pytest.warns(UserWarning, match="Left out 1 candidate that nobody has reviewed"):
        [case] = single_case_suite.add(build_source(build_candidates("no", "Yes", None))).added
    assert case == {"id": case["id"], "input": "=1+1", "expected": {"n": 1}, "tags": GENERATED_TAGS}


@pytest.mark.parametrize("source_format", ["sheet.csv", "frame"])
def test_review_widget_saves_each_answer_and_resumes_at_the_next_candidate(
    single_case_suite, source_format
):
    source = build_candidates(None, None, None)
    if source_format != "frame":
        write_table(source, Path(source_format))
        source = source_format
    for position, keep in enumerate([False, True, False]):
        widget = ek.review(source)
        assert widget.view["index"] == position
        message = {"command": "save_decision", "arguments": {"index": position, "keep": keep}}
        widget._handle_custom_msg(message, [])
    assert [(case["input"], case["expected"]) for case in single_case_suite.add(source).added] == [
        ("=1+1", {"n": 1})
    ]
