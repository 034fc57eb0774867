"""Concurrent edits of a baseline or a cases file are all kept, and leave no lock file."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import evalkit as ek
from evalkit._utils.files import lock_file
from evalkit.gate.baseline_file import read_baseline

CASES = [{"id": f"c{index}", "input": f"q{index}", "expected": f"q{index}"} for index in range(4)]
BASELINE_PATH = Path("suite.baseline.jsonl")
INCREMENT_SCRIPT = """
from pathlib import Path
from evalkit._utils.files import lock_file

for _ in range(200):
    with lock_file(path := Path("count")):
        path.write_text(str(int(path.read_text()) + 1))
"""


def build_suite(cases=CASES, scorer=None):
    return ek.Suite(cases, ek.Recorded("input"), scorer or ek.exact())


def call_once(function):
    """Return an `on_trial` callback that calls `function` after the first trial."""
    pending_functions = [function]
    return lambda trial: pending_functions and pending_functions.pop()()


@pytest.mark.parametrize("has_baseline", [False, True])
def test_concurrent_accepts_of_different_cases_are_all_recorded(has_baseline):
    if has_baseline:
        build_suite().accept(only="c0")
    barrier = threading.Barrier(3, timeout=60)

    def accept_case(case_id):
        build_suite().accept(only=case_id, on_trial=call_once(barrier.wait), progress=False)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(accept_case, ["c1", "c2", "c3"]))
    expected_ids = {"c1", "c2", "c3"} | ({"c0"} if has_baseline else set())
    assert read_baseline(BASELINE_PATH).cases.keys() == expected_ids
    assert not list(Path().glob("*.lock"))


def test_accept_keeps_a_case_that_was_added_and_accepted_meanwhile():
    build_suite(CASES[:1]).accept(on_trial=call_once(lambda: build_suite().accept(only="c3")))
    assert read_baseline(BASELINE_PATH).cases.keys() == {"c0", "c3"}


def test_accept_is_compared_with_a_baseline_that_was_written_meanwhile():
    broken_suite = ek.Suite(CASES, lambda input: "wrong", ek.exact())
    with pytest.raises(ek.BaselineError, match="regression"):
        broken_suite.accept(on_trial=call_once(build_suite().accept))
    assert all(case.passed for case in read_baseline(BASELINE_PATH).cases.values())


def test_partial_accept_refuses_to_erase_results_of_other_scorers_written_meanwhile():
    other_suite = build_suite(scorer=ek.exact(ignore_case=True))
    with pytest.raises(ek.BaselineError, match="scorers changed"):
        build_suite().accept(only="c0", on_trial=call_once(other_suite.accept))
    assert len(read_baseline(BASELINE_PATH).cases) == 4


def test_concurrent_adds_are_all_kept():
    Path("cases.jsonl").write_text(json.dumps(CASES[0]) + "\n")
    suite = build_suite("cases.jsonl")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(suite.add, [{"input": f"new {n}", "expected": "a"} for n in range(24)]))
    assert len(build_suite("cases.jsonl").cases) == 25
    assert [path.name for path in Path().iterdir()] == ["cases.jsonl"]


def test_lock_excludes_other_processes():
    Path("count").write_text("0")
    processes = [subprocess.Popen([sys.executable, "-c", INCREMENT_SCRIPT]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert Path("count").read_text() == "600"
    assert [path.name for path in Path().iterdir()] == ["count"]


def test_lock_timeout_names_the_file_and_leaves_the_lock_held():
    with lock_file(BASELINE_PATH):
        for _ in range(2):
            with (
                pytest.raises(ek.DataError, match=r"baseline\.jsonl: another process"),
                lock_file(BASELINE_PATH, timeout_s=0),
            ):
                pass
