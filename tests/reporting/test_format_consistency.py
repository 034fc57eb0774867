"""Tests that every output format reports the same results for one check."""

import re
from collections import Counter
from xml.etree import ElementTree

import cmarkgfm
import pytest
from bs4 import BeautifulSoup

import evalkit as ek
from evalkit.cli import terminal
from evalkit.reporting import junit, markdown, slack
from evalkit.reporting.report_data import build_report_data

EXPECTED_STATUSES = {"c1": "broken", "c2": "broken", "c3": "broken", "c4": "flaky", "c5": "errored"}
EXPECTED_STATUSES |= {"c6": "fixed", "c40": "new, failing"}


@pytest.fixture
def regressed_check():
    call_counts = Counter()

    def run_baseline_task(input):
        return "no" if input in (6, 7) else "yes"

    def run_regressed_task(input):
        call_counts[input] += 1
        if input == 5:
            raise ValueError("down")
        is_wrong = input in (1, 2, 3, 7, 40) or (input == 4 and call_counts[input] == 1)
        return "no" if is_wrong else "yes"

    def build_suite(case_count, task):
        cases = [
            {"id": f"c{i}", "input": i, "expected": "yes", "category": "ab"[i % 2]}
            for i in range(case_count)
        ]
        size_scorer = ek.scorer(lambda output: len(output), name="size", better="higher")
        return ek.Suite(cases, task, [ek.exact(), size_scorer], name="demo")

    build_suite(40, run_baseline_task).accept()
    return build_suite(42, run_regressed_task).check()


def extract_text(html):
    return " ".join(BeautifulSoup(html, "html.parser").get_text(" ").split())


@pytest.fixture
def text_by_format(regressed_check, capsys, monkeypatch):
    """The plain text of the check in each output format, keyed by format name."""
    summary = regressed_check.summary
    bundles = []
    terminal.print_summary(summary)
    monkeypatch.setattr("IPython.display.display", lambda bundle, raw: bundles.append(bundle))
    report = ek.Report(build_report_data(summary.run, regressed_check.decision))
    for section in ("verdict", "categories", "flipped", "cases", "provenance"):
        report.show(section)
    allow_raw_html = cmarkgfm.cmark.Options.CMARK_OPT_UNSAFE
    return {
        "terminal": capsys.readouterr().out,
        "markdown": extract_text(
            cmarkgfm.github_flavored_markdown_to_html(markdown.render([summary]), allow_raw_html)
        ),
        "junit": ElementTree.fromstring(junit.render([summary])).find(".//system-out").text,
        "slack": "\n".join(slack.format_trend_message()),
        "card": extract_text(regressed_check._repr_html_()),
        "report": extract_text("".join(output.get("text/html", "") for output in bundles)),
    }


def test_formats_agree_on_case_statuses_and_statistics(regressed_check, text_by_format):
    assert regressed_check.verdict == "regressed"
    for format_name, text in text_by_format.items():
        case_groups = re.findall(r"([A-Z][a-z, ]+) \(\d+ cases?\): (c[c\d, and]+)\.", text)
        statuses = {
            case_id: status.lower()
            for status, case_ids in case_groups
            for case_id in re.findall(r"c\d+", case_ids)
        }
        assert statuses == EXPECTED_STATUSES, format_name
        assert regressed_check.headline in text, format_name
        for statistic in (
            "83.3%",
            "35 of 42 cases, 1 errored",
            "-7.5 points",
            "95.0% to 87.5% on 39",
        ):
            assert statistic in text, format_name
        assert format_name == "slack" or re.search(r"size\W.*?2\.949\W.*?2\.872", text), format_name
    check_fields = regressed_check.to_dict()
    assert (check_fields["passed"], check_fields["broken_cases"]) == (35, ["c1", "c2", "c3"])


def test_format_tables_list_the_same_cases_in_the_same_order(regressed_check, text_by_format):
    problem_cases = [
        (case.case_id, case.standing) for case in regressed_check.summary.problem_cases
    ]
    assert {case_id for case_id, _ in problem_cases} >= {"c1", "c2", "c3", "c5", "c40"}
    row_pattern = rf"\b(c\d+) +({'|'.join(set(EXPECTED_STATUSES.values()))})"
    assert (
        re.findall(row_pattern, text_by_format["terminal"])
        == re.findall(row_pattern, text_by_format["markdown"])
        == problem_cases
    )
    root = ElementTree.fromstring(junit.render([regressed_check.summary]))
    failed_tests = [
        test for test in root.iter("testcase") if test.find("skipped") is None and len(test)
    ]
    assert [test.get("name") for test in failed_tests] == [
        "gate",
        *(case_id for case_id, _ in problem_cases),
    ]
    assert "skipped" not in root.attrib
