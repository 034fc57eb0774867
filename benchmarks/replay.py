"""Time `check --affected` on an unchanged app beside a plain check, and size the recording.

Usage: python benchmarks/replay.py [CASE_COUNT ...]

Commands are whole processes, and the loopback server replies at once. Each time is the minimum of
`ROUND_COUNT`. The exit code is 1 if a replay sends a request, or if its time grows over 1.5 times
as fast as the number of cases.
"""

import resource
import shutil
import sys
import tempfile
import time
import zlib
from pathlib import Path

from routed_app import run_evalkit, start_provider, write_project

DEFAULT_CASE_COUNTS = (200, 2000)
ROUND_COUNT = 2
MAX_GROWTH_FACTOR = 1.5


def time_check(provider, directory, *flags):
    """Run a check with an empty store. Return its wall time, its CPU time and its request count."""
    shutil.rmtree(directory / ".evalkit")
    start_usage, start_time = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    result = run_evalkit(provider, directory, "check", "evals", *flags)
    wall_time_s = time.perf_counter() - start_time
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_time_s = usage.ru_utime + usage.ru_stime - start_usage.ru_utime - start_usage.ru_stime
    return wall_time_s, cpu_time_s, result["request_count"]


def measure_suite(provider, directory, case_count):
    """Accept and check a suite of `case_count` cases, and return its measurements by name."""
    write_project(directory, case_count)
    run_evalkit(provider, directory, "accept", "evals")
    measurements = {}
    for name, flags in {"`check --affected`": ["--affected"], "`check`": []}.items():
        rounds = [time_check(provider, directory, *flags) for _ in range(ROUND_COUNT)]
        wall_times_s, cpu_times_s, request_counts = zip(*rounds, strict=True)
        measurements[f"{name}, s"] = min(wall_times_s)
        measurements[f"{name}, CPU s"] = min(cpu_times_s)
        measurements[f"{name}, requests"] = max(request_counts)
    recording = (directory / "evals/support.recording.jsonl").read_bytes()
    return measurements | {
        "distinct trials": recording.count(b'"repetitions"'),
        "recording, MB": len(recording) / 1e6,
        "recording compressed with zlib, MB": len(zlib.compress(recording)) / 1e6,
    }


def main():
    case_counts = [int(argument) for argument in sys.argv[1:]] or DEFAULT_CASE_COUNTS
    provider, columns = start_provider(), []
    for case_count in case_counts:
        with tempfile.TemporaryDirectory() as directory:
            columns.append(measure_suite(provider, Path(directory), case_count))
    first, last = columns[0], columns[-1]
    print(f"| | {' | '.join(f'{count:,} cases' for count in case_counts)} | ratio |")
    print(f"|---|{'--:|' * (len(columns) + 1)}")
    for name, value in first.items():
        cell_format = "," if isinstance(value, int) else ".2f"
        cells = [format(column[name], cell_format) for column in columns]
        print(f"| {name} | {' | '.join(cells)} | {f'{last[name] / value:.1f}' if value else ''} |")
    time_ratio = last["`check --affected`, s"] / first["`check --affected`, s"]
    is_linear = time_ratio <= MAX_GROWTH_FACTOR * case_counts[-1] / case_counts[0]
    has_requests = any(column["`check --affected`, requests"] for column in columns)
    return 0 if is_linear and not has_requests else 1


if __name__ == "__main__":
    sys.exit(main())
