"""Time this evalkit against the one in another environment, such as the last release.

Usage: python benchmarks/compare_versions.py OTHER_PYTHON [commands] [frames] [calls] [--rounds N]

The two versions alternate, on equal inputs. A ratio is this version's best time over the other's.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

from interface_speed import (
    CASE_COUNTS,
    CLI_COMMANDS,
    PYTHON_EXPRESSIONS,
    measure_duration_s,
    write_suite,
)
from peers.compare import measure_workload

WORKLOAD_NAMES = ["large", "medium", "cached", "trivial", "slow"]
# Prints the best time of each expression in its arguments. It must work in both versions.
TIME_EXPRESSIONS_SCRIPT = """
import gc, json, sys, timeit
import evalkit as ek

run, bad = ek.load_run("good"), ek.load_run("bad")
timers = (timeit.Timer(code, gc.enable, globals=globals()) for code in sys.argv[1:])
print(json.dumps([min(timer.repeat(3, 1)) for timer in timers]))
"""


def run_python(python, directory, *arguments):
    """Run `python` in a project and return its stdout. Exit if its exit code is over 1."""
    env = os.environ | {"EVALKIT_HOME": str(directory / ".evalkit")}
    process = subprocess.run([python, *arguments], cwd=directory, env=env, capture_output=True)
    if process.returncode > 1:
        sys.exit(process.stdout.decode() + process.stderr.decode())
    return process.stdout


def print_row(name, rounds):
    """Print the best times and their ratio. Each round is (other version, this version)."""
    other_s, current_s = map(min, zip(*rounds, strict=True))
    print(f"| {name} | {other_s:.3f} | {current_s:.3f} | {current_s / other_s:.2f} |", flush=True)


@contextmanager
def create_projects(pythons, case_count):
    """Yield a (python, directory) pair per interpreter, each with its own copy of one suite."""
    with tempfile.TemporaryDirectory() as root:
        directories = [Path(root, name) for name in ("other", "current")]
        for directory in directories:
            directory.mkdir()
            with chdir(directory):
                write_suite(case_count)
        yield list(zip(pythons, directories, strict=True))


def measure_command_from_snapshot(python, directory, command, is_first_round):
    """Return a command's duration in seconds, from the same project state in every round.

    The first round saves a snapshot, and later rounds restore it. The command's effects remain
    for the next command.
    """
    snapshot = directory.with_suffix(".snapshot")
    source, target = (directory, snapshot) if is_first_round else (snapshot, directory)
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)
    os.sync()  # otherwise the command would wait for the copy to be flushed
    return measure_duration_s(run_python, python, directory, "-m", "evalkit", *command.split())


def compare_commands(pythons, round_count):
    for case_count in CASE_COUNTS:
        with create_projects(pythons, case_count) as projects:
            for command in CLI_COMMANDS:
                rounds = [
                    [
                        measure_command_from_snapshot(*project, command, index == 0)
                        for project in projects
                    ]
                    for index in range(round_count)
                ]
                print_row(f"`{command}`, {case_count:,}", rounds)


def compare_expressions(pythons, round_count):
    arguments = ["-c", TIME_EXPRESSIONS_SCRIPT, *PYTHON_EXPRESSIONS]
    for case_count in CASE_COUNTS:
        with create_projects(pythons, case_count) as projects:
            for project in projects:
                for command in CLI_COMMANDS[:2]:  # these store the runs "good" and "bad"
                    run_python(*project, "-m", "evalkit", *command.split())
            rounds = [
                [json.loads(run_python(*project, *arguments)) for project in projects]
                for _ in range(round_count)
            ]
            for index, expression in enumerate(PYTHON_EXPRESSIONS):
                durations_s = [(other[index], current[index]) for other, current in rounds]
                print_row(f"`{expression}`, {case_count:,}", durations_s)


def compare_model_calls(pythons, round_count):
    for workload_name in WORKLOAD_NAMES:
        rounds = [
            [measure_workload(python, "evalkit", workload_name).duration_s for python in pythons]
            for _ in range(round_count)
        ]
        print_row(workload_name, rounds)


def main():
    tables = {
        "commands": compare_commands,
        "frames": compare_expressions,
        "calls": compare_model_calls,
    }
    parser = argparse.ArgumentParser()
    parser.add_argument("other_python", type=os.path.abspath)
    parser.add_argument("tables", nargs="*", default=list(tables))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print("| | other, s | this, s | ratio |\n|---|--:|--:|--:|")
    for name in arguments.tables:
        tables[name]([arguments.other_python, sys.executable], arguments.rounds)


if __name__ == "__main__":
    main()
