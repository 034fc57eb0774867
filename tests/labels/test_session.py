import subprocess
import sys
from dataclasses import replace
from multiprocessing import get_context

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evalkit.errors import ConfigError, DataError
from evalkit.labels.judge_agreement import compute_run_agreement
from evalkit.labels.label_file import get_labels_path, load_suite_labels
from evalkit.labels.session import LabelSession
from evalkit.records.run import ScorerSetup

MOSTLY_PASSING = [index % 10 > 0 for index in range(300)]


def run_git(*arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def get_run_labels_path(run):
    return get_labels_path(run.dir, run.suite)


def test_reopened_session_resumes_at_the_first_unlabelled_output(make_run):
    run = make_run([True, True, False, True, False])
    session = LabelSession(run, labeller="a")
    session.answer(True, note="fine")
    session.answer(False)
    assert len(get_run_labels_path(run).read_text().splitlines()) == 2
    reopened_session = LabelSession(run, labeller="a")
    assert reopened_session.current == session.current
    assert (
        reopened_session.current.position,
        reopened_session.progress.labelled,
        reopened_session.progress.total,
    ) == (3, 2, 5)
    assert LabelSession(run, labeller="b").current.position == 1


@pytest.mark.parametrize(("output_count", "sample_size"), [(5, 5), (100, 20), (300, 30), (305, 31)])
def test_the_sample_is_a_tenth_and_at_least_twenty(make_run, output_count, sample_size):
    run = make_run([True] * output_count, repetitions=3)
    assert LabelSession(run, labeller="a").progress.total == sample_size


def test_labellers_share_a_sample_order_that_a_larger_sample_extends(make_run, label_sample):
    run = make_run(MOSTLY_PASSING)
    first_order = label_sample(run, MOSTLY_PASSING)
    assert label_sample(run, MOSTLY_PASSING, "b", size=45)[:30] == first_order
    assert label_sample(run, MOSTLY_PASSING, "c", seed=1) != first_order
    assert {MOSTLY_PASSING[index] for index in first_order[:10]} == {True, False}


def test_each_label_records_its_sampling_probability(make_run, label_sample):
    run = make_run(MOSTLY_PASSING)
    label_sample(run, MOSTLY_PASSING)
    for verdict in (True, False):
        draws = [
            saved_label.draw
            for saved_label in load_suite_labels(run)
            if saved_label.judge.passed is verdict
        ]
        assert sum(1 / draw.chance for draw in draws) == pytest.approx(
            MOSTLY_PASSING.count(verdict)
        )


def test_the_verdict_is_hidden_until_the_answer(make_run):
    session = LabelSession(make_run([False]), labeller="a")
    card = session.current
    assert (card.input, card.output, card.rubric) == ("question 0", "reply 0", "Is it right?")
    assert card.columns == {"expected": "fact 0"}
    assert "because" not in repr(card)
    assert session.answer(True).verdict.reason == "because 0"
    assert (session.current, session.progress.agreement) == (None, 0)
    with pytest.raises(ConfigError, match="finished"):
        session.answer(True)


def test_live_agreement_is_weighted_like_the_final_one(make_run, label_sample):
    run = make_run(MOSTLY_PASSING)
    label_sample(run, [True] * 300, max_labels=17)
    assert LabelSession(run, labeller="a").progress.agreement == pytest.approx(0.9)
    assert compute_run_agreement(run).agreement == pytest.approx(0.9)


def test_skip_back_and_undo(make_run):
    run = make_run([True] * 4)
    session = LabelSession(run, labeller="a")
    session.skip()
    session.answer(True)
    assert (session.current.position, session.progress.skipped) == (3, 1)
    assert LabelSession(run, labeller="a").current.position == 1
    session.back()
    assert session.current.label.passed
    session.answer(False)
    assert [saved_label.passed for saved_label in load_suite_labels(run)] == [False]
    assert session.undo()
    assert [saved_label.passed for saved_label in load_suite_labels(run)] == [True]
    assert session.undo()
    assert (load_suite_labels(run), session.current.position, session.undo()) == ([], 2, False)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(["answer", "skip", "back", "undo", "note"]), max_size=15))
def test_labels_file_matches_the_session_after_any_action_sequence(make_run, steps):
    run = make_run([True, False, True])
    get_run_labels_path(run).unlink(missing_ok=True)
    session = LabelSession(run, labeller="a")
    for step_index, step in enumerate(steps):
        if step not in ("answer", "note"):
            getattr(session, step)()
        elif session.current and step == "note":
            session.note(str(step_index))
        elif session.current:
            session.answer(step_index % 2 == 0)
    assert LabelSession(run, labeller="a").progress == replace(session.progress, skipped=0)


def test_criterion_scores_are_validated_and_determine_the_verdict(make_run):
    run = make_run([True] * 3, criteria=True)
    session = LabelSession(run, labeller="a")
    for answer, message in [
        ({"criteria": {"facts": 2}}, "or score tone"),
        ({"criteria": {"facts": 9, "tone": 1}}, "one of 0, 1, 2"),
        ({"criteria": {"fatcs": 1}}, "Did you mean 'facts'"),
        ({"passed": True, "criteria": {"facts": 0, "tone": 0}}, "passes at 3"),
        ({"passed": True, "criteria": {"facts": 0}}, "total at most 2 and the rubric passes at 3"),
    ]:
        with pytest.raises(ConfigError, match=message):
            session.answer(**answer)
    assert load_suite_labels(run) == []
    assert session.answer(criteria={"facts": 2, "tone": 1}).label.passed
    assert not session.answer(criteria={"facts": 1, "tone": 1}).label.passed


def test_partial_scores_must_be_consistent_with_the_verdict(make_run):
    run = make_run([True] * 2, criteria=True)
    run.setup.scorers["judge"] = replace(run.setup.scorers["judge"], pass_at=2)
    session = LabelSession(run, labeller="a")
    with pytest.raises(ConfigError, match="marked fail, but its scores total at least 2"):
        session.answer(False, {"facts": 2})
    assert not session.answer(False, {"facts": 1}).label.passed
    assert session.answer(True, {"facts": 0}).label.passed


def test_relabelling_preserves_fields_that_are_not_replaced(make_run):
    def read_label_and_go_back():
        [label] = load_suite_labels(run)
        session.back()
        return label.passed, label.criteria, label.note

    run = make_run([True], criteria=True)
    scores = {"facts": 2, "tone": 1}
    session = LabelSession(run, labeller="a")
    session.answer(criteria=scores)
    session.back()
    session.note("Terse.")
    assert read_label_and_go_back() == (True, scores, "Terse.")
    session.answer(True)
    assert read_label_and_go_back() == (True, scores, "Terse.")
    session.answer(False)
    assert read_label_and_go_back() == (False, {}, "Terse.")
    session.undo()
    assert read_label_and_go_back() == (True, scores, "Terse.")


def test_pending_note_is_preserved_across_skip_and_undo(make_run):
    run = make_run([True] * 2)
    session = LabelSession(run, labeller="a")
    session.note("Unsure.")
    session.skip()
    assert (session.current.note, load_suite_labels(run)) == ("", [])
    session.back()
    assert session.answer(True).label.note == "Unsure."
    session.answer(True, note="Second.")
    session.undo()
    assert session.current.note == "Second."


def test_undo_does_not_revert_a_label_changed_by_another_session(make_run):
    run = make_run([True] * 2)
    first_session = LabelSession(run, labeller="a")
    first_session.answer(True)
    second_session = LabelSession(run, labeller="a")
    second_session.back()
    second_session.answer(False)
    with pytest.raises(ConfigError, match="changed elsewhere"):
        first_session.undo()
    assert [saved_label.passed for saved_label in load_suite_labels(run)] == [
        False
    ] and not first_session.undo()


def test_label_from_another_session_is_shown_before_it_can_be_replaced(make_run):
    run = make_run([True] * 2)
    first_session, second_session = (LabelSession(run, labeller="a") for _ in range(2))
    first_session.answer(True, note="Sound.")
    with pytest.raises(ConfigError, match="changed elsewhere"):
        second_session.answer(False)
    assert second_session.current.note == "Sound."
    assert second_session.answer(False).label.note == "Sound."


def test_moving_forward_after_back_advances_one_output_at_a_time(make_run):
    session = LabelSession(make_run([True] * 9), labeller="a")
    for _ in range(7):
        session.answer(True)
    for _ in range(5):
        session.back()
    positions = []
    for navigate in [session.skip, session.skip, lambda: session.answer(False), session.skip]:
        navigate()
        positions.append(session.current.position)
    assert (positions, session.progress.skipped) == ([4, 5, 6, 7], 0)


def test_the_scorer_defaults_to_the_only_judge_then_the_only_scorer(make_run):
    run = make_run([True])
    scorers = run.setup.scorers
    scorers["exact"] = ScorerSetup("", [])
    assert LabelSession(run, labeller="a").scorer == "judge"
    scorers["judge"] = ScorerSetup("", [])
    with pytest.raises(ConfigError, match="judge and exact"):
        LabelSession(run)
    with pytest.raises(ConfigError, match="Did you mean 'judge'"):
        LabelSession(run, "jugde")
    with pytest.raises(ConfigError, match="passed or failed no output"):
        LabelSession(run, "exact")
    del scorers["exact"]
    assert LabelSession(run, labeller="a").scorer == "judge"


def test_label_is_keyed_by_exact_output_and_expected_value(make_run, label_sample):
    human_verdicts = [True] * 5
    label_sample(make_run(human_verdicts), human_verdicts)
    later_run = make_run(
        human_verdicts, output=lambda index: "new" if index == 3 else f"reply {index}"
    )
    later_run.cases[1]["expected"] = "corrected"
    later_run.cases[2]["private"] = "edited"
    assert sorted(label_sample(later_run, human_verdicts)) == [1, 3]
    assert "unread" not in get_run_labels_path(later_run).read_text()


def test_control_characters_are_preserved_and_lone_surrogates_replaced(make_run):
    text = "\ud83d \x00 \x1b \u2028 \r\n é"
    run = make_run([True], output=lambda _: text)
    LabelSession(run, labeller="a").answer(False, note=text)
    # UTF-8 cannot encode a lone surrogate, so it is replaced, as it is in a trial.
    expected_text = text.replace("\ud83d", "\ufffd")
    assert [(saved_label.output, saved_label.note) for saved_label in load_suite_labels(run)] == [
        (expected_text, expected_text)
    ]


def label_all_as_passing(session):
    while session.current:
        session.answer(True)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_concurrent_processes_lose_no_labels(make_run):
    run = make_run([True] * 30)
    sessions = [LabelSession(run, labeller=name, size=10**6) for name in "ab"]
    processes = [
        get_context("fork").Process(target=label_all_as_passing, args=[session])
        for session in sessions
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert len(load_suite_labels(run)) == 60


def test_labels_merge_across_git_branches_and_leave_no_extra_files(
    make_run, label_sample, tmp_path
):
    run_git("init", "-b", "main")
    run_git("config", "user.name", "From Git")
    (tmp_path / ".gitattributes").write_text("*.labels.jsonl merge=union\n")
    run = make_run([True] * 6)
    first_indices = label_sample(run, [True] * 6, None, max_labels=1)
    run_git("add", ".")
    run_git("commit", "-m", "one label")
    assert len(run_git("ls-files").splitlines()) == 2
    for branch, passed in [("one", True), ("two", False)]:
        run_git("switch", "-c", branch, "main")
        label_sample(run, [passed] * 6, branch)
        session = LabelSession(run)
        session.back()
        session.answer(passed, note=branch)
        run_git("commit", "-am", branch)
    run_git("merge", "one")
    merged_labels = load_suite_labels(run)
    assert len(merged_labels) == 13
    updated_labels = [
        (int(label.case_id), label.note) for label in merged_labels if label.labeller == "From Git"
    ]
    assert updated_labels == [(*first_indices, "two")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("<<<<<<< HEAD", "a merge conflict"),
        ('{"version": 1, "sco', "not valid JSON"),
        ('{"version": 2}', "format 2 is from a newer evalkit"),
        ('{"version": 1}', "scorer: Field required"),
        ("[]", "expected a JSON object"),
    ],
)
def test_corrupt_labels_file_is_reported_and_not_modified(make_run, line, message):
    run = make_run([True] * 3)
    session = LabelSession(run, labeller="a")
    session.answer(True)
    corrupt_text = get_run_labels_path(run).read_text() + line
    get_run_labels_path(run).write_text(corrupt_text)
    with pytest.raises(DataError, match=f"labels.jsonl, line 2: {message}"):
        session.answer(True)
    assert (get_run_labels_path(run).read_text(), session.current.position) == (corrupt_text, 2)


def test_full_disk_preserves_existing_labels(make_run, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    run = make_run([True] * 3)
    session = LabelSession(run, labeller="a")
    session.answer(True)
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(DataError, match="No space left"):
        session.answer(True)
    assert len(load_suite_labels(run)) == session.progress.labelled == 1


def test_labels_file_with_bom_and_crlf_loads_the_same_labels(make_run, label_sample):
    run = make_run([True] * 3)
    label_sample(run, [True] * 3)
    original_labels = load_suite_labels(run)
    text = get_run_labels_path(run).read_text()
    get_run_labels_path(run).write_text(text.replace("\n", "\r\n\r\n"), encoding="utf-8-sig")
    assert load_suite_labels(run) == original_labels


def test_importing_labels_loads_no_heavy_library():
    heavy_modules = "{'numpy', 'pandas', 'scipy', 'pydantic'}"
    code = f"import sys, evalkit.labels.session; assert not {heavy_modules} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
