"""Time evalkit against pydantic-evals and inspect_ai, as whole processes run one at a time.

Usage: python benchmarks/peers/compare.py [WORKLOAD...] [--peers DIR] [--repeats N] [--alone]

Each peer is installed in its own environment under DIR. Each timing is the median of N runs in an
empty directory, and the tools alternate. POSIX only.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import evalkit


class Workload(NamedTuple):
    case_count: int
    concurrency: int  # 0 selects each tool's default
    tool_flags: list[str]  # for run_workload.py
    server_flags: list[str]  # for server.py
    other_tools: list[str]  # to compare evalkit with


class Measurement(NamedTuple):
    duration_s: float
    peak_mb: float
    lost_case_count: int
    rejected_request_count: int
    request_count: int


SCRIPT_DIRECTORY = Path(__file__).parent.resolve()
PEER_REQUIREMENTS = {
    "pydantic_evals": "pydantic-evals==2.85.0",
    "inspect_ai": "inspect_ai==0.3.299",
}
PEERS = list(PEER_REQUIREMENTS)
RATE_LIMIT_FLAGS = ["--latency=1", "--rate=50"]
OUTAGE_FLAGS = ["--latency=0.5", "--outage=60", "--outage-after=500"]
WORKLOADS = {
    "large": Workload(20_000, 64, [], [], ["pydantic_evals", "bare_sdk"]),
    "medium": Workload(2_000, 64, [], [], [*PEERS, "bare_sdk"]),
    "cached": Workload(2_000, 64, ["cached"], [], ["inspect_ai"]),
    "trivial": Workload(20_000, 0, ["trivial"], [], ["pydantic_evals"]),
    "trivial-x10": Workload(200_000, 0, ["trivial"], [], []),
    "large-x10": Workload(200_000, 64, [], [], []),
    "slow": Workload(200, 0, [], ["--latency=1"], PEERS),
    "limited": Workload(1_000, 0, [], RATE_LIMIT_FLAGS, PEERS),
    "limited-no-headers": Workload(1_000, 0, [], [*RATE_LIMIT_FLAGS, "--no-headers"], []),
    "failing": Workload(1_000, 0, [], ["--failures=0.2"], PEERS),
    "outage": Workload(1_000, 64, [], OUTAGE_FLAGS, ["pydantic_evals"]),
}


def ensure_interpreter(tool, peers_directory):
    """Return the Python interpreter for `tool`, first installing a peer that is missing."""
    if tool not in PEERS:
        return sys.executable
    environment = peers_directory / tool
    python = environment / "bin" / "python"
    if not python.exists():
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--python", sys.executable, environment], check=True)
        install = ["pip", "install", "--compile-bytecode", "--python", python]
        subprocess.run([*uv, *install, PEER_REQUIREMENTS[tool], "anthropic==2.25.0"], check=True)
    return python


@contextmanager
def start_server(flags):
    """Run server.py in a subprocess, and yield its URL."""
    command = [sys.executable, SCRIPT_DIRECTORY / "server.py", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.terminate()


def measure_process(command, directory, url=""):
    """Run `command`, and return its duration in seconds, its peak memory in MB and its stdout."""
    env = os.environ | {
        "EVALKIT_HOME": f"{directory}/store",
        "XDG_CACHE_HOME": directory,
        "XDG_DATA_HOME": directory,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "loopback-only",
    }
    start_time = time.perf_counter()
    with subprocess.Popen(command, cwd=directory, env=env, stdout=subprocess.PIPE) as process:
        stdout = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024, stdout


def measure_workload(python, tool, workload_name):
    """Run a workload in `tool` against a new server. A cached one is timed on its second run."""
    workload = WORKLOADS[workload_name]
    command = [python, SCRIPT_DIRECTORY / "run_workload.py", tool]
    command += [str(workload.case_count), str(workload.concurrency), *workload.tool_flags]
    with start_server(workload.server_flags) as url, tempfile.TemporaryDirectory() as directory:
        for _ in range(2 if "cached" in workload.tool_flags else 1):
            duration_s, peak_mb, stdout = measure_process(command, directory, url)
            with urllib.request.urlopen(f"{url}/stats") as response:
                counts = json.load(response)
    lost_case_count = workload.case_count - int(stdout.split()[-1])
    return Measurement(
        duration_s, peak_mb, lost_case_count, counts.get("rejected", 0), counts.get("requests", 0)
    )


def print_workload_rows(workload_name, tools, peers_directory, repeat_count):
    """Print each tool's median measurements on one workload."""
    measurements = {tool: [] for tool in tools}
    for _ in range(repeat_count):
        for tool in tools:
            python = ensure_interpreter(tool, peers_directory)
            measurements[tool].append(measure_workload(python, tool, workload_name))
    medians = {
        tool: Measurement(*map(statistics.median, zip(*repeats, strict=True)))
        for tool, repeats in measurements.items()
    }
    for tool, (duration_s, *other_values) in medians.items():
        ratio = duration_s / medians["evalkit"].duration_s
        cells = [workload_name, tool, f"{duration_s:.2f}", f"{ratio:.2f}"]
        cells += [f"{value:,.0f}" for value in other_values]
        print(f"| {' | '.join(cells)} |", flush=True)


def print_startup_times():
    for arguments in (["-c", "pass"], ["-c", "import evalkit"], ["-m", "evalkit", "--help"]):
        command = [sys.executable, *arguments]
        durations_s = [measure_process(command, tempfile.gettempdir())[0] for _ in range(5)]
        print(f"python {' '.join(arguments)}: {statistics.median(durations_s):.2f} s")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--peers", type=Path, default=Path(".venv-peers"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="time only evalkit")
    arguments = parser.parse_args()
    for directory in (Path(evalkit.__file__).parent, sysconfig.get_path("purelib")):
        compileall.compile_dir(directory, quiet=2)
    print("| workload | tool | seconds | x evalkit | MB | lost | rejected | requests |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name in arguments.workloads:
        tools = ["evalkit"] if arguments.alone else ["evalkit", *WORKLOADS[name].other_tools]
        print_workload_rows(name, tools, arguments.peers.absolute(), arguments.repeats)
    print_startup_times()


if __name__ == "__main__":
    main()
