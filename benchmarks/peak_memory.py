"""Run an evalkit command and measure its peak memory. Linux only."""

import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

POLL_INTERVAL_S = 0.02


def read_process_tree_pss_mb(pid):
    """Return the proportional set size of a process and its descendants, or 0 if it has exited.

    A page that they share counts once.
    """
    with suppress(OSError):
        match = re.search(r"Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
        pss_mb = int(match[1]) * 1024 / 1e6 if match else 0
        children_files = Path(f"/proc/{pid}/task").glob("*/children")
        child_pids = [child for path in children_files for child in path.read_text().split()]
        return pss_mb + sum(map(read_process_tree_pss_mb, child_pids))
    return 0


def measure_command(command, directory, expected_exit_code=0):
    """Run `evalkit COMMAND`. Return seconds, and peak MB of its largest process and of them all."""
    arguments = [sys.executable, "-m", "evalkit", *command.split()]
    env = os.environ | {"EVALKIT_HOME": f"{directory}/store"}
    total_peak_mb = 0
    start_time = time.perf_counter()
    with subprocess.Popen(arguments, cwd=directory, env=env, stdout=subprocess.DEVNULL) as process:
        while True:
            exited_pid, status, usage = os.wait4(process.pid, os.WNOHANG)
            if exited_pid:
                break
            total_peak_mb = max(total_peak_mb, read_process_tree_pss_mb(process.pid))
            time.sleep(POLL_INTERVAL_S)
    assert os.waitstatus_to_exitcode(status) == expected_exit_code, command
    largest_peak_mb = usage.ru_maxrss * 1024 / 1e6
    return time.perf_counter() - start_time, largest_peak_mb, max(largest_peak_mb, total_peak_mb)
