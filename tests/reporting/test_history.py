"""Tests of store discovery, the trend over stored runs, and `explain_fall`."""

import os
import random
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

import pytest
from bs4 import BeautifulSoup
from gate.git_project import run_git
from reporting.sample_suites import (
    build_classifier_suite,
    build_regressed_variant,
    build_replay_suite,
    capture_report_outputs,
)

import evalkit as ek
from evalkit.display.theme import PLOTLY_MIME_TYPE
from evalkit.reporting import slack

APP_SOURCE = """
import os

def route(input, prompt):
    if os.path.exists("outage"):
        raise ConnectionError("503")
    return input if input in prompt.split() else "other"
"""
SUITE_YAML = """
cases: cases.csv
task: {function: "app:route", system_file: prompt.md}
scorers: [exact]
"""
TEAMS = ["billing", "login", "bug"]


def get_traces_by_name(figure):
    return {trace.name: trace for trace in figure.data if trace.name and trace.x}


def write_suite(directory):
    directory.mkdir(parents=True)
    rows = [f"{team}-{n},{team},{team},{team}" for team in TEAMS for n in range(12)]
    (directory / "cases.csv").write_text("\n".join(["id,input,expected,category", *rows]))
    for name, text in {
        "app.py": APP_SOURCE,
        "suite.yaml": SUITE_YAML,
        "prompt.md": " ".join(TEAMS),
    }.items():
        (directory / name).write_text(text)


def test_nightly_runs_in_fresh_checkouts_show_the_outage_and_explain_the_regression(
    evalkit, tmp_path, monkeypatch
):
    monkeypatch.delenv("EVALKIT_HOME")
    origin, cache = tmp_path / "origin", tmp_path / "cache"
    write_suite(origin / "evals")
    run_git("init", "-b", "main", origin)
    with ek.scratch_store():
        assert evalkit("accept", origin / "evals").exit_code == 0
    dates = [datetime.now(UTC) - timedelta(10 - night) for night in range(10)]
    exit_codes = []
    for night, date in enumerate(dates):
        if night == 7:
            (origin / "evals/prompt.md").write_text("billing login")
        run_git("-C", origin, "add", "-A")
        run_git("-C", origin, "commit", "--allow-empty", "-m", f"Day {night}")
        checkout = tmp_path / f"runner-{night}"
        run_git("clone", origin, checkout)
        monkeypatch.chdir(checkout)
        if cache.exists():
            shutil.move(cache, ".evalkit")
        if night == 3:
            Path("outage").touch()
        with mock.patch("evalkit.runner.launch.datetime", now=lambda zone, date=date: date):
            exit_codes.append(evalkit("check", "evals").exit_code)
        assert evalkit("prune", "--older-than", 90).exit_code == 0
        shutil.copytree(".evalkit", cache)
    assert exit_codes == [0, 0, 0, 2, 0, 0, 0, 1, 1, 1]

    text_bundle, chart_bundle = capture_report_outputs(ek.load_report("evals").check, "trend")
    assert f"{dates[3]:%Y-%m-%d %H:%M} (36 of 36 cases errored)" in text_bundle["text/html"]
    traces_by_name = {trace.get("name"): trace for trace in chart_bundle[PLOTLY_MIME_TYPE]["data"]}
    assert traces_by_name["evals"]["y"] == [1, 1, 1, None, 1, 1, 1, *[2 / 3] * 3]
    assert (traces_by_name["no result"]["x"], traces_by_name["regressed"]["x"]) == ([3], [7, 8, 9])
    annotations = chart_bundle[PLOTLY_MIME_TYPE]["layout"]["annotations"]
    assert [(annotation["x"], annotation["text"]) for annotation in annotations] == [
        (6.5, "new prompt")
    ]

    runs = ek.list_runs("evals")
    regression = ek.explain_fall(runs)
    assert (regression.before.id, regression.after.id) == tuple(runs.run_id[6:8])
    assert f"fell to 66.7% on {dates[7]:%Y-%m-%d}" in regression.headline
    commit_range = f"{runs.commit[6][:7]}..{runs.commit[7][:7]}"
    for expected_text in ("“bug” (100% to 0%)", "the prompt changed", commit_range):
        assert expected_text in repr(regression)
    assert BeautifulSoup(regression._repr_html_(), "html.parser").select_one("del").text == "bug"
    assert "between 66.7% and 100.0%" in slack.format_trend_message()[1]


def run_until_first_trial(suite):
    def raise_error(trial):
        raise ValueError("stop")

    with pytest.raises(ValueError, match="stop"):
        suite.run(on_trial=raise_error, concurrency=1)


def test_outage_stopped_run_and_variant_are_not_regressions(evalkit):
    passing_suite = build_replay_suite(["ok"] * 40)
    passing_suite.run()
    build_replay_suite([OSError("down")] * 30 + ["ok"] * 10).run()
    run_until_first_trial(build_replay_suite(["wrong"] * 40))
    passing_suite.variant("bold", task=lambda number: "wrong").run()
    build_replay_suite([OSError("down")] + ["ok"] * 39).run()
    runs = ek.list_runs("echo")
    assert ek.explain_fall(runs) is None
    traces_by_name = get_traces_by_name(ek.charts.trend(runs))
    assert (traces_by_name["echo"].y, traces_by_name["bold"].y) == ((1, None, None, 1), (0,))
    outage_hover, stopped_hover = traces_by_name["no result"].hovertext
    assert "30 of 40 cases errored" in outage_hover and "stopped after" in stopped_hover
    assert "leaving out 1 case that errored" in traces_by_name["echo"].hovertext[-1]
    assert "30 of 40 cases errored" in evalkit("runs").output

    build_replay_suite(["wrong"] * 12 + ["ok"] * 28).run()
    runs = ek.list_runs("echo")
    regression = ek.explain_fall(runs)
    assert (regression.before.id, regression.after.id) == tuple(runs.run_id[4:])
    assert "on 39 shared cases" in regression.headline


def test_regression_after_an_outage_notes_that_it_may_have_started_during_it():
    reply_file = Path("service")
    suite = build_replay_suite([reply_file.read_text] * 20)
    for reply in ("ok", None, "wrong", "ok"):
        if reply:
            reply_file.write_text(reply)
        else:
            reply_file.unlink()
        suite.run()
    drift_note, outage_note, latest_run_note = ek.explain_fall(ek.list_runs()).notes
    assert (
        "drifted" in drift_note
        and "(20 of 20 cases errored)" in outage_note
        and "the pass rate was 100.0%" in latest_run_note
    )


def test_gradual_decline_is_a_regression_but_noise_and_harder_cases_are_not():
    rng = random.Random(0)
    for _ in range(8):
        build_replay_suite(rng.choices(["ok", "wrong"], [9, 1], k=60), "noisy").run()
    for replies in (["ok"] * 30, ["ok"] * 30 + ["wrong"] * 30):
        build_replay_suite(replies, "growing").run()
    for failure_count in range(0, 18, 3):
        build_replay_suite(
            ["wrong"] * failure_count + ["ok"] * (60 - failure_count), "sinking"
        ).run()
    assert [ek.explain_fall(ek.list_runs(name)) for name in ("noisy", "growing", "absent")] == [
        None
    ] * 3
    assert "fell to 75.0%" in ek.explain_fall(ek.list_runs("sinking")).headline
    with pytest.raises(ek.ConfigError, match="of one suite"):
        ek.explain_fall(ek.list_runs())
    with pytest.raises(ek.ConfigError, match="list_runs"):
        ek.explain_fall("sinking")


def test_regression_blocked_by_the_gate_needs_no_significance_test():
    suite = build_classifier_suite(["a", "b", "c"], cases_per_label=3)
    suite.accept()
    regressed_task = build_regressed_variant(suite, "a").task
    assert (
        ek.Suite(suite.cases, regressed_task, ek.exact(), name="labels").check().verdict
        == "regressed"
    )
    assert "fell to 66.7%" in ek.explain_fall(ek.list_runs()).headline


def test_read_only_operations_do_not_create_a_store(evalkit):
    write_suite(Path("evals"))
    assert ek.list_runs("evals").empty and ek.list_runs().empty
    assert ek.Report.example().check.verdict == "regressed"
    assert [
        evalkit(*arguments).exit_code for arguments in (["runs"], ["report"], ["report", "x"])
    ] == [
        0,
        2,
        2,
    ]
    with pytest.raises(ek.StoreError, match="no run 'abcd'"):
        ek.load_run("abcd")
    assert not list(Path().rglob(".evalkit"))


@pytest.mark.parametrize(
    ("first_directory", "second_directory"),
    [("evals", "evals/notebooks"), (".", "evals/notebooks"), ("evals/notebooks", "evals")],
)
def test_outside_git_a_project_has_one_store(
    first_directory, second_directory, tmp_path, monkeypatch
):
    monkeypatch.delenv("EVALKIT_HOME")
    suite_directory = tmp_path / "evals"
    write_suite(suite_directory)
    (suite_directory / "notebooks").mkdir()
    (suite_directory / ".evalkit").mkdir()  # older releases kept a lock in this directory
    for directory in (first_directory, second_directory):
        monkeypatch.chdir(tmp_path / directory)
        ek.Suite.load(suite_directory).run()
    assert len(ek.list_runs(suite_directory)) == 2
    assert len(list(tmp_path.rglob("store.sqlite"))) == 1


def test_outside_git_the_history_moves_with_its_project(tmp_path, monkeypatch):
    monkeypatch.delenv("EVALKIT_HOME")
    write_suite(tmp_path / "old/evals")
    monkeypatch.chdir("old")
    run = ek.Suite.load("evals").run()
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    assert list(ek.list_runs(Path("evals")).run_id) == [run.id]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no sticky directories")
def test_store_in_a_shared_sticky_directory_is_ignored(tmp_path, monkeypatch):
    build_replay_suite(["ok"]).run()
    monkeypatch.delenv("EVALKIT_HOME")
    Path("mine").mkdir()
    monkeypatch.chdir("mine")
    assert len(ek.list_runs()) == 1
    tmp_path.chmod(0o1777)
    assert ek.list_runs().empty


def test_scratch_store_starts_empty_and_is_deleted_on_exit():
    persistent_run = build_replay_suite(["ok"]).run()
    with ek.scratch_store():
        scratch_directory = Path(os.environ["EVALKIT_HOME"])
        scratch_run = build_replay_suite(["ok"]).run()
        assert list(ek.list_runs().run_id) == [scratch_run.id]
    assert list(ek.list_runs().run_id) == [persistent_run.id] and not scratch_directory.exists()
