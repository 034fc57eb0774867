import os
import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

import evalkit as ek

CASES = [{"id": f"c{n}", "input": str(n), "expected": str(n)} for n in range(100)]
RUN_SCRIPT = """
import sys, evalkit as ek
async def echo_input(input):
    return input
cases = [{"id": f"c{n}", "input": str(n), "expected": str(n)} for n in range(int(sys.argv[2]))]
suite = ek.Suite(cases, echo_input, [ek.exact()])
suite.run(id=sys.argv[1], on_trial=lambda trial: print(trial.case_id, flush=True))
"""


def start_run_process(run_id, case_count):
    command = [sys.executable, "-c", RUN_SCRIPT, run_id, str(case_count)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_killing_the_process_loses_no_reported_trial():
    rng = random.Random(0)
    for attempt in range(20):
        with start_run_process(f"killed-{attempt}", 3000) as process:
            first_line = process.stdout.readline()
            time.sleep(rng.random() / 20)
            process.kill()
            reported_case_ids = set((first_line + process.stdout.read()).split("\n")[:-1])
        assert reported_case_ids
        assert reported_case_ids <= {trial.case_id for trial in ek.load_run(f"killed-{attempt}")}


def test_concurrent_processes_can_create_and_share_a_store():
    processes = [start_run_process(f"run-{n}", 500) for n in range(3)]
    for process in processes:
        process.communicate()
    assert [ek.load_run(f"run-{n}").totals["passed"] for n in range(3)] == [500] * 3


def test_resume_after_a_kill_runs_only_unfinished_trials():
    script = f"""
import os, evalkit as ek
task = lambda input: os._exit(9) if input == "40" else input
ek.Suite({CASES!r}, task, [ek.exact()]).run(id="r", concurrency=1)
"""
    subprocess.run([sys.executable, "-c", script])
    calls = []
    run = ek.Suite(CASES, lambda input: calls.append(int(input)) or input, [ek.exact()]).run(
        resume="r"
    )
    assert sorted(calls) == list(range(40, 100))
    assert (run.complete, run.trials.case_id.tolist()) == (True, [case["id"] for case in CASES])


def test_resume_reruns_only_errored_trials_of_the_original_selection():
    failing_suite = ek.Suite(CASES, lambda input: str(1 // int(input)), [ek.exact()])
    failing_suite.run(id="r", only=["c0", "c2"], repetitions=2)
    ek.Suite(CASES, lambda input: input, [ek.exact()]).run(resume="r")
    assert ek.load_run("r").trials.status.tolist() == ["pass", "pass", "fail", "fail"]


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("cases", {"cases": CASES[:1]}),
        ("prompt", {"task": ek.Prompt("claude-haiku-5-5", "New.")}),
        ("model", {"task": ek.Prompt("claude-sonnet-5-6")}),
        ("task", {"task": ek.Prompt("claude-haiku-5-5", max_tokens=5)}),
        ("scorers", {"scorers": [ek.exact(ignore_case=True)]}),
    ],
)
def test_resume_refuses_a_changed_suite(provider, part, change):
    suite_options = {
        "cases": CASES[:2],
        "task": ek.Prompt("claude-haiku-5-5"),
        "scorers": [ek.exact()],
    }
    ek.Suite(**suite_options).run(id="r")
    with pytest.raises(ek.ConfigError, match=f"its {part} changed"):
        ek.Suite(**suite_options | change).run(resume="r")


@pytest.fixture
def accepted_suite():
    """Yield a suite that has a baseline, then assert that the baseline file is unchanged."""
    suite = ek.Suite(CASES, lambda input: input * 1, [ek.exact()])
    baseline_path = suite.accept(repetitions=1).path
    original_baseline = baseline_path.read_bytes()
    yield suite
    assert baseline_path.read_bytes() == original_baseline


def test_corrupt_store_is_reported_and_leaves_the_baseline_unchanged(accepted_suite):
    Path(os.environ["EVALKIT_HOME"], "store.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(ek.StoreError, match=r"store.sqlite is damaged.*Move it aside"):
        accepted_suite.accept()


def test_a_store_from_a_newer_evalkit_is_refused(accepted_suite):
    with closing(sqlite3.connect(Path(os.environ["EVALKIT_HOME"], "store.sqlite"))) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(ek.StoreError, match="newer evalkit"):
        accepted_suite.run()


@pytest.mark.skipif(os.name != "posix", reason="limits file sizes with setrlimit")
def test_full_disk_during_a_run_raises_store_error(accepted_suite):
    script = f"""
import resource, evalkit as ek
resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
suite = ek.Suite({CASES!r}, lambda input: input + " " * 50_000, [ek.exact()])
suite.accept(id="full", concurrency=1)
"""
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "StoreError: The run store" in stderr.splitlines()[-1]
    assert 0 < len(ek.load_run("full").trials) < 100
