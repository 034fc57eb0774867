from dataclasses import replace
from pathlib import Path

import pytest
from gate.git_project import run_git
from gate.simulated_suite import (
    EXACT_SCORER_SETUP,
    TONE_SCORER_SETUP,
    SimulatedSuite,
    build_accepted_suite,
    join_reasons_and_notes,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import evalkit as ek
from evalkit.errors import BaselineError
from evalkit.gate.accept import accept
from evalkit.gate.baseline import build_baseline_from_run
from evalkit.gate.baseline_file import get_baseline_path, read_baseline, write_baseline


def commit_all():
    run_git("add", "-A")
    run_git("commit", "--allow-empty", "-m", "change")


@pytest.fixture
def committed_suite():
    suite = SimulatedSuite(20)
    suite.baseline_path = Path("evals", "suite.baseline.jsonl")
    suite.accept()
    run_git("init", "-b", "main")
    commit_all()
    return suite


@settings(max_examples=25)
@given(st.text(min_size=1), st.text())
def test_arbitrary_text_round_trips_through_the_baseline_file(case_id, text):
    suite = SimulatedSuite(1)
    suite.cases[0]["id"] = case_id
    suite.edit_prompt(text + "\u2028\n<<<<<<< \x00")
    baseline = replace(build_baseline_from_run(suite.run(2)), reason=text)
    baseline.cases[case_id].output = text
    write_baseline(suite.baseline_path, baseline)
    assert read_baseline(suite.baseline_path) == baseline


def test_unsafe_suite_name_is_sanitized_and_long_output_is_truncated():
    suite = SimulatedSuite(1)
    suite.baseline_path = get_baseline_path(".", "a:b/c")
    baseline = build_baseline_from_run(suite.run())
    baseline.cases["c0"].output = "\ud83d" + "x" * 200_000
    write_baseline(suite.baseline_path, baseline)
    assert suite.baseline_path.parent == Path()
    assert len(read_baseline(suite.baseline_path).cases["c0"].output) == 2000


def test_accepting_equivalent_results_leaves_the_file_unchanged(tmp_path):
    suite = SimulatedSuite(12, kind="function")
    suite.trial_overrides = {"latency_s": 0.010}
    suite.set_behavior([3], [0, 1, 1, 1, 1])
    suite.accept()
    original_text = suite.baseline_path.read_text()
    suite.trial_overrides = {"latency_s": 0.013}
    suite.set_behavior([3], [1, 1, 1, 0, 1])
    suite.cases.reverse()
    suite.accept()
    assert suite.baseline_path.read_text() == original_text
    assert str(tmp_path) not in original_text


def test_branches_that_add_cases_merge_without_conflict(committed_suite):
    suite = committed_suite
    for branch in ("a", "z"):
        run_git("switch", "-c", branch, "main")
        suite.cases[20:] = [{"id": branch, "input": branch, "expected": "yes"}]
        suite.accept()
        commit_all()
    run_git("merge", "a")
    assert {"a", "z"} < read_baseline(suite.baseline_path).cases.keys()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text + "<<<<<<< HEAD\n", "line 7: a merge conflict"),
        (lambda text: text[:-9], "line 6: not valid JSON"),
        (lambda text: text + "[]\n", "line 7: expected a JSON object"),
        (lambda text: text + text.splitlines()[-1], "line 7: case 'c1' is given twice"),
        (lambda text: text + text.splitlines()[2], "line 7: 'prompt' is given twice"),
        (lambda text: text.replace('"passed": 5', '"passed": 6'), "line 5: 6 of 5"),
        (lambda text: text.replace('"passed": 5', '"passed": "x"'), "line 5: passed"),
        (lambda text: text.replace('"format": 2', '"format": 3'), "newer evalkit"),
        (lambda text: "", "the baseline is incomplete"),
    ],
)
def test_corrupt_baseline_error_reports_the_line_and_cause(corrupt, message):
    suite = build_accepted_suite(2)
    suite.baseline_path.write_text(corrupt(suite.baseline_path.read_text()))
    with pytest.raises(BaselineError, match=message):
        suite.build_gate()


def test_crlf_and_byte_order_mark_are_ignored():
    suite = build_accepted_suite(2)
    expected = read_baseline(suite.baseline_path)
    suite.baseline_path.write_bytes(
        b"\xef\xbb\xbf" + suite.baseline_path.read_bytes().replace(b"\n", b"\r\n")
    )
    assert read_baseline(suite.baseline_path) == expected


def test_missing_baseline_error_suggests_accept():
    with pytest.raises(BaselineError, match=r"suite\.accept"):
        SimulatedSuite(2).build_gate()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda suite: suite.cases.pop(), "no longer has 1 case: c2"),
        (lambda suite: suite.cases[1].update(expected="no"), "'expected' changed in 1 case: c1"),
        (lambda suite: suite.cases[1].update(input="other"), "'input' changed"),
        (lambda suite: suite.cases[1].update(scorers=["exact"]), "'scorers' changed"),
        (lambda suite: suite.set_scorers(exact=EXACT_SCORER_SETUP), "'tone' was removed"),
        (
            lambda suite: suite.set_scorers(
                exact=EXACT_SCORER_SETUP, tone=TONE_SCORER_SETUP, more=EXACT_SCORER_SETUP
            ),
            "'more' is new",
        ),
        (
            lambda suite: suite.set_scorers(exact=TONE_SCORER_SETUP, tone=TONE_SCORER_SETUP),
            "'exact' changed",
        ),
        (
            lambda suite: suite.set_scorers(
                exact=EXACT_SCORER_SETUP, tone=replace(TONE_SCORER_SETUP, model="j2")
            ),
            "judge-1 to j2",
        ),
    ],
)
def test_stale_baseline_is_rejected_until_accept(change, message):
    suite = SimulatedSuite(3)
    suite.set_scorers(exact=EXACT_SCORER_SETUP, tone=TONE_SCORER_SETUP)
    suite.accept()
    change(suite)
    with pytest.raises(BaselineError, match=f"stale: .*{message}.*suite.accept"):
        suite.build_gate()
    suite.accept()
    assert suite.check().verdict == "pass"


def test_metadata_and_task_changes_do_not_make_the_baseline_stale():
    suite = build_accepted_suite(3)
    suite.cases[0].update(notes="x", tags=["y"], category="moved", customer="z")
    suite.setup = replace(suite.setup, fingerprint="task-2", columns=["input", "customer"])
    assert suite.check().diff.cases[0].category == "moved"


def test_subset_check_compares_only_selected_cases_and_scorers():
    suite = SimulatedSuite(10)
    suite.set_scorers(exact=EXACT_SCORER_SETUP, tone=TONE_SCORER_SETUP)
    suite.tone_failure_ids = {"c0", "c1", "c2"}
    suite.accept()
    suite.set_behavior([0, 1, 2], 0)
    check = suite.check(ids=["c0", "c1", "c2", "c3"], scorers=["exact"])
    assert check.verdict == "regressed"
    assert (check.diff.overall.before, check.diff.before.n) == (1, 4)


def test_a_failing_new_case_blocks_until_accepted():
    suite = build_accepted_suite()
    suite.cases.append({"id": "fresh", "input": "x", "expected": "yes"})
    assert suite.check().verdict == "pass"
    suite.set_behavior(["fresh"], 0)
    assert "1 new case kept failing: fresh" in suite.check().reasons[0]
    suite.accept()
    assert suite.call_counts == {"fresh": 5}
    assert suite.check().verdict == "pass"


def test_accept_after_a_label_edit_reruns_only_the_edited_case():
    suite = build_accepted_suite(20)
    suite.cases[0]["expected"] = "no"
    suite.set_behavior(range(1, 6), 0)
    suite.accept()
    assert suite.call_counts == {"c0": 5}
    assert suite.check().verdict == "regressed"
    assert suite.build_accept_plan().ids == []
    assert len(suite.build_accept_plan(measure_all=True).ids) == 20
    assert len(build_accepted_suite(20, kind="function").build_accept_plan().ids) == 20


@pytest.mark.parametrize(
    "changed_scorers",
    [{}, {"tone": TONE_SCORER_SETUP}, {"exact": replace(EXACT_SCORER_SETUP, fingerprint="2")}],
)
def test_a_regression_needs_a_reason_even_if_the_scorers_changed_too(changed_scorers):
    suite = build_accepted_suite(20)
    original_text = suite.baseline_path.read_text()
    suite.edit_prompt()
    suite.set_scorers(**suite.setup.scorers | changed_scorers)
    suite.set_behavior(range(5), 0)
    with pytest.raises(BaselineError, match=r"is a regression.*c0.*--reason"):
        suite.accept(reason=" ")
    assert suite.baseline_path.read_text() == original_text
    assert suite.accept("Cheaper.").reason == "Cheaper."
    assert suite.accept().reason == "Cheaper."


def test_a_stricter_scorer_needs_no_reason():
    suite = build_accepted_suite(20)
    suite.set_scorers(exact=EXACT_SCORER_SETUP, tone=TONE_SCORER_SETUP)
    suite.tone_failure_ids = {"c0", "c1", "c2"}
    assert suite.accept().cases["c0"].failed == {"tone": [1, 2, 3, 4, 5]}


def test_accepting_a_drop_within_noise_needs_no_reason():
    suite = SimulatedSuite(50, kind="function")
    suite.set_behavior(range(10), [0, 0, 1, 1, 1])
    suite.accept()
    suite.set_behavior(range(10), [0, 0, 0, 1, 1] + [1, 0, 1, 0, 1] * 3)
    assert sum(case.passed for case in suite.accept().cases.values()) == 230  # the old lines stay


def test_accept_rejects_incomplete_partial_and_errored_runs():
    suite = SimulatedSuite(3)
    runs = {"incomplete": suite.run(complete=False), "leaves out c1": suite.run(ids=["c0", "c2"])}
    suite.set_behavior([1], "error")
    for message, run in (runs | {"in case c1: ValueError": suite.run()}).items():
        with pytest.raises(BaselineError, match=message):
            accept(suite.build_accept_plan(), run, None, reason="Anyway.")
    assert not suite.baseline_path.exists()


def test_accepting_a_subset_records_the_new_task_fingerprint_per_case():
    suite = build_accepted_suite(4)
    original_setup = suite.setup
    suite.edit_prompt()
    baseline = suite.accept(ids=["c1"])
    assert baseline.setup.prompt == "Be right."
    assert [case.task for case in baseline.cases.values()] == [None, "Be wrong.", None, None]
    suite.setup = original_setup
    assert suite.build_accept_plan().ids == ["c1"]


def test_accept_rejects_subsets_that_would_corrupt_the_baseline():
    suite = build_accepted_suite(4)
    suite.set_scorers(exact=EXACT_SCORER_SETUP, tone=TONE_SCORER_SETUP)
    with pytest.raises(BaselineError, match="without --only"):
        suite.build_accept_plan(ids=["c1"])
    with pytest.raises(BaselineError, match="erase the baseline of exact"):
        suite.build_accept_plan(scorers=["tone"])


def test_base_shows_an_accepted_drop_and_its_reason(committed_suite):
    assert committed_suite.check(base="main").caveats == []
    committed_suite.edit_prompt()
    committed_suite.set_behavior(range(5), 0)
    committed_suite.accept("Cheaper.")
    check = committed_suite.check(base="main")
    assert ek.Check(check).headline == "Passed, but the baseline was lowered"
    assert "from 100.0% of 20 cases to 75.0%" in join_reasons_and_notes(check)
    assert "The reason given: Cheaper." in join_reasons_and_notes(check)


def test_base_shows_a_recreated_baseline_and_removed_or_edited_cases(committed_suite):
    run_git("rm", str(committed_suite.baseline_path))
    commit_all()
    committed_suite.set_behavior([0], 0)
    committed_suite.cases.pop()
    committed_suite.cases[1]["expected"] = "no"
    committed_suite.accept("A new start.")
    messages = join_reasons_and_notes(committed_suite.check(base="main~1"))
    for expected_text in ("1 of 19 cases broke: c0", "removed: c19", "edited: c1", "A new start."):
        assert expected_text in messages


def test_base_shows_a_drop_when_the_baseline_was_turned_off(committed_suite):
    committed_suite.set_behavior(range(5), 0)
    assert "to 75.0%" in join_reasons_and_notes(committed_suite.check(base="main", baseline=False))


@pytest.mark.parametrize("ref", ["mian", "--help"])
def test_a_missing_ref_is_an_error(committed_suite, ref):
    with pytest.raises(BaselineError, match="no such ref"):
        committed_suite.build_gate(base=ref)
