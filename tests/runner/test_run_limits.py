"""`prune` keeps runs in progress, and a run has a limited number of trials."""

import subprocess
import sys
from pathlib import Path

import pytest

import evalkit as ek

CASES = [{"input": f"q{index}", "expected": f"q{index}"} for index in range(3)]
KILLED_RUN_SCRIPT = """
import os
import evalkit as ek

ek.Suite([{"input": "a", "expected": "a"}], lambda input: os._exit(1), ek.exact()).run()
"""


def build_suite(task=lambda input: input, **options):
    return ek.Suite(CASES, task, ek.exact(), **options)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_prune_keeps_a_run_until_it_ends(is_resumed):
    build_suite().run(id="finished")
    options = {"id": "running"}
    if is_resumed:
        build_suite(lambda input: 1 / 0).run(**options)
        options = {"resume": "running"}
    deleted_counts = []
    build_suite().run(**options, on_trial=lambda trial: deleted_counts.append(ek.prune(0)[0]))
    assert deleted_counts == [1, 0, 0]
    assert ek.load_run("running").pass_rate == 1
    assert ek.prune(0)[0] == 1


def test_prune_keeps_a_check_during_its_extra_trials():
    build_suite().accept()

    def prune_and_fail(input):
        ek.prune(0)
        return "wrong"

    check = build_suite(prune_and_fail).check(id="checked", concurrency=1)
    assert check.decision.retries
    assert ek.list_runs()[["run_id", "verdict"]].values.tolist() == [["checked", "regressed"]]
    assert ek.prune(0)[0] == 1


def test_prune_deletes_the_run_and_the_lock_of_a_killed_process():
    assert subprocess.run([sys.executable, "-c", KILLED_RUN_SCRIPT], check=False).returncode == 1
    assert ek.prune(0)[0] == 1
    assert not list(Path(".evalkit").glob(".run-*"))


@pytest.mark.parametrize("method", ["run", "check", "accept", "estimate"])
def test_too_many_trials_are_refused_before_anything_is_stored(method):
    message = "3,000,000,000 trials, and the limit of a run is 5,000,000"
    with pytest.raises(ek.ConfigError, match=message):
        getattr(build_suite(), method)(repetitions=10**9)
    with pytest.raises(ek.ConfigError, match=message):
        getattr(build_suite(repetitions=10**9), method)()
    assert ek.list_runs().empty
