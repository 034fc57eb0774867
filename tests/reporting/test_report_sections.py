"""Tests of report content, rendered section by section without starting a kernel."""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from reporting.sample_suites import (
    build_classifier_suite,
    build_regressed_variant,
    build_replay_suite,
    capture_report_outputs,
    check_changed_replies,
    run_regressed_check,
)

import evalkit as ek
from evalkit.cli.report_commands import parse_template_parameters
from evalkit.pipeline.unattributed_cost import UnattributedCost


def render_report(result, rows=None):
    bundles = capture_report_outputs(result, rows=rows)
    return BeautifulSoup("".join(bundle.get("text/html", "") for bundle in bundles), "html.parser")


def select_texts(page, selector):
    return [" ".join(element.get_text().split()) for element in page.select(selector)]


def test_passing_report_has_no_empty_sections():
    suite = build_classifier_suite(["a", "b"])
    suite.accept()
    page = render_report(suite.check())
    assert select_texts(page, "h1") == ["✓ Passed"]
    assert select_texts(page, "h2") == [
        "Categories",
        "Cases 8",
        "Trend",
        "How the gate decided",
        "Provenance",
    ]


def test_passing_report_warns_about_broken_cases():
    page = render_report(
        run_regressed_check(cases_per_label=1, gate={"max_drop": 0.9, "max_category_drop": None})
    )
    assert select_texts(page, "h1") == ["Passed, but 1 case broke and it ran a variant"]
    assert "1 case broke: a 0. No rule blocks that." in select_texts(page, ".ek-warning")[0]


def test_report_without_a_baseline_says_so_and_has_no_change_tile():
    page = render_report(build_classifier_suite(["a", "b"]).check(gate={"baseline": False}))
    assert "Passed, but no baseline was used" in select_texts(page, "header")[0]
    assert not any(tile.startswith("Change") for tile in select_texts(page, ".ek-tile"))


def test_run_report_has_no_verdict():
    page = render_report(build_regressed_variant(build_classifier_suite(["a", "b"]), "a").run())
    assert select_texts(page, "h1") == ["4 of 8 cases passed"]
    assert "no verdict" in select_texts(page, "header")[0]
    assert "How the gate decided" not in select_texts(page, "h2")


def test_incomplete_run_is_marked_as_stopped():
    record = build_classifier_suite(["a", "b"]).run().record
    page = render_report(ek.Run(replace(record, trials=record.trials[:3], complete=False)))
    assert "it stopped after 3 trials of 8" in select_texts(page, "header")[0]
    assert select_texts(page, ".ek-tile")[0].startswith("Pass rate so far")
    assert page.header["data-verdict"] == "caution" and page.select("h1.ek-caution")


def test_a_request_that_may_be_billed_is_counted_once():
    unattributed_requests = UnattributedCost(failed_requests=3, maybe_billed_requests=2)
    page = render_report(
        ek.Run(
            replace(
                build_replay_suite([OSError("timed out")]).run().record,
                losses=unattributed_requests,
            )
        )
    )
    assert select_texts(page, ".ek-tile")[2] == "Cost unknown3 requests had no answer"


def test_improvement_is_reported_with_its_fixed_cases():
    page = render_report(check_changed_replies(["wrong"] * 12 + ["ok"] * 8, ["ok"] * 20))
    assert select_texts(page, "h1") == ["Better than the baseline: record it"]
    assert select_texts(page, ".ek-moves") == ["Cases: 12 fixed"]


def test_score_regression_names_the_scorer_and_its_cases():
    size_scorer = ek.scorer(lambda output: len(output), name="size", better="higher")
    page = render_report(
        check_changed_replies(
            ["a full answer"] * 20, ["curt"] * 12 + ["a full answer"] * 8, scorers=[size_scorer]
        )
    )
    assert select_texts(page, "h1") == ["✕ Regressed in “size”"]
    assert select_texts(page, "tr.ek-worse") == ["size blocksmean20137.6-5.4"]
    assert select_texts(page, ".ek-case summary")[0].endswith("curt size: from 13 to 4")


def test_outage_cause_is_shown_in_the_header():
    page = render_report(
        check_changed_replies(["ok"] * 20, [OSError("overloaded")] * 12 + ["ok"] * 8)
    )
    [reason] = select_texts(page, "header > ul > li")
    assert "12 trials errored" in reason and "overloaded" in reason
    assert (
        select_texts(page, ".ek-tile")[0]
        == "Pass rate 100.0%8 of 8 cases with a result, 12 errored"
    )


@pytest.mark.parametrize(
    ("error_count", "expected_figures"),
    [(1, ["95.0%", "76% to 99%"]), (2, ["100.0%", "82% to 100%"]), (20, ["no result", "unknown"])],
)
def test_errors_are_excluded_from_the_pass_rate_only_in_an_outage(error_count, expected_figures):
    page = render_report(
        build_replay_suite(
            [OSError("overloaded")] * error_count + ["ok"] * (20 - error_count)
        ).run()
    )
    assert select_texts(page, ".ek-figure")[:2] == expected_figures


def test_scorer_change_is_rounded_like_the_overall_change():
    passing_scorer = ek.scorer(lambda output: True, name="civil")
    page = render_report(
        check_changed_replies(["ok"] * 80, ["wrong"] * 3 + ["ok"] * 77, scorers=[passing_scorer])
    )
    change = select_texts(page, ".ek-figure")[1]
    assert change == "-3.8 points" and change in select_texts(page, "td")


def test_blamed_edit_shows_its_prompt_line_number():
    suite = build_classifier_suite(["a", "b"])
    suite.accept()
    check = suite.variant("edited", prompt="Sort.\n\nForget:\na").check()
    check.blame()
    assert "line 4 of the prompt" in select_texts(render_report(check), "td[data-name=Where]")


def test_blocking_case_is_listed_first_without_a_baseline():
    cases = [
        {"id": case_id, "input": "q", "expected": "a", "must_pass": case_id == "b"}
        for case_id in "ab"
    ]
    check = ek.Suite(cases, lambda input: "no", ek.exact()).check(gate={"baseline": False})
    assert [(case.case_id, case.blocks) for case in check.summary.problem_cases] == [
        ("b", True),
        ("a", False),
    ]


def test_data_file_round_trips_trials_and_compared_cases():
    check = check_changed_replies(["ok"] * 3, ["wrong"] * 3)
    capture_report_outputs(check, "verdict")
    report = ek.load_report("s.report.json.gz")
    assert report.run.trials.equals(check.run.trials)
    assert report.check.comparison.cases.equals(check.comparison.cases)


def test_invalid_check_shows_only_its_reason_with_a_relative_path(tmp_path):
    page = render_report(build_classifier_suite(["a"]).check())
    assert select_texts(page, "h1, h2, .ek-tile") == ["No decision was possible"]
    assert "no baseline at labels.baseline.jsonl" in select_texts(page, "li")[0]


def test_truncated_table_shows_a_notice_and_keeps_failing_cases():
    page = render_report(
        build_regressed_variant(build_classifier_suite(["a", "b"]), "b").run(), rows=4
    )
    assert "it shows 4 of 8 cases" in select_texts(page, "#cases + p")[0]
    assert select_texts(page, ".ek-case .ek-badge") == ["failing"] * 4


def test_labels_add_the_judge_section(examples):
    run = ek.Suite.load(examples / "support-replies").run()
    assert "Judge agreement" not in select_texts(render_report(run), "h2")
    run.import_labels(examples / "support-replies/sample-labels.csv")
    page = render_report(run)
    agreement = run.agreement()
    assert "Judge agreement" in select_texts(page, "h2")
    assert f"{agreement.corrected.rate:.1%}" in select_texts(page, "p b")
    assert f"{len(agreement.disagreements)} disagreements" in select_texts(page, "summary")


def test_corrupt_labels_file_does_not_hide_the_verdict():
    check = run_regressed_check()
    Path("labels.labels.jsonl").write_text("{not json\n")
    page = render_report(check)
    assert select_texts(page, "h1")[0].startswith("✕ Regressed")
    assert "labels.labels.jsonl" in select_texts(page, ".ek-warning")[0]


def test_load_report_resolves_a_run_id_a_suite_or_the_latest_run(examples):
    with pytest.raises(ek.StoreError, match="No run is stored"):
        ek.load_report()
    replies_run = ek.Suite.load(examples / "support-replies").run()
    check = run_regressed_check()
    assert ek.load_report().check.reasons == check.reasons
    for source in (
        replies_run.id,
        replies_run.id[:8],
        "support-replies",
        examples / "support-replies",
    ):
        report = ek.load_report(source)
        assert (report.run.id, report.check) == (replies_run.id, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(json.dumps({"format": 99}).encode()), "from a newer evalkit"),
        (gzip.compress(b'{"format": 1, "report": {}}'), "cannot be read"),
        (gzip.compress(b"[]")[:-4], "cannot be read"),
        (b"text", "cannot be read"),
    ],
    ids=["newer", "hollow", "cut", "not gzip"],
)
def test_invalid_data_file_raises_an_error_naming_the_file(content, message):
    Path("s.report.json.gz").write_bytes(content)
    with pytest.raises(ek.DataError, match=f"s.report.json.gz.* {message}"):
        ek.load_report("s.report.json.gz")


def test_the_committed_example_still_opens(repository):
    report = ek.load_report(repository / "reports/example/support-triage.report.json.gz")
    assert report.check.regressed_categories == ["bug"]


def test_template_parameters_are_parsed_without_lossy_conversion():
    pairs = ("id=007", "version=1.10", "n=5", "x=0.5", "on=false", "tags=[1]", "text=a=b", "no=NaN")
    assert list(parse_template_parameters(pairs).values()) == [
        "007",
        "1.10",
        5,
        0.5,
        False,
        [1],
        "a=b",
        "NaN",
    ]
    with pytest.raises(ek.ConfigError, match="NAME=VALUE"):
        parse_template_parameters(("title",))


def test_category_with_no_result_is_named_in_a_warning():
    suite = build_classifier_suite(["a", "b", "safety"])
    suite.accept()

    def raise_on_safety_cases(input):
        return 1 / 0 if "safety" in input else input.split()[1]

    check = suite.variant("down", task=raise_on_safety_cases).check()
    for notes in (select_texts(render_report(check), ".ek-warning"), check.notes):
        assert any(text.startswith("Left out") and text.endswith(": safety.") for text in notes)
