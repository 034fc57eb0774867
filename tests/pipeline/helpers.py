"""Task builders and assertions that the pipeline's tests share."""

import os
import socket
import sys
import threading
import time
from pathlib import Path

import pytest

PYTHON_APP = Path(__file__).with_name("python_app.py")


def build_app_argv(*arguments):
    """Return the command line of python_app.py. `-S` skips site-packages, for a fast start."""
    return [sys.executable, "-S", str(PYTHON_APP), *map(str, arguments)]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def require_installed(is_installed, name):
    """Unless `is_installed`, fail the test in CI and skip it elsewhere."""
    if not is_installed:
        reason = f"{name} is not installed; run `make install-test-apps`"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def sum_spend_usd(totals):
    """Return what a run paid, including requests that belong to none of its trials."""
    return (totals["spent_usd"] or 0) + totals["discarded_usd"]


def list_traceparent_warnings(caplog):
    return [
        record
        for record in caplog.records
        if record.name.partition(".")[0] == "evalkit"
        and record.levelname == "WARNING"
        and "traceparent" in record.getMessage()
    ]


class ConcurrencyRecorder:
    """A reply handler that delays `handler`, and records how many requests are in flight.

    Attributes:
        in_flight_counts: The number of requests in flight at each arrival, including the new one.
    """

    def __init__(self, handler, delay_s=0.05):
        self.in_flight_counts = []
        self._handler = handler
        self._delay_s = delay_s
        self._in_flight_count = 0
        self._lock = threading.Lock()

    def __call__(self, body):
        with self._lock:
            self._in_flight_count += 1
            self.in_flight_counts.append(self._in_flight_count)
        time.sleep(self._delay_s)
        with self._lock:
            self._in_flight_count -= 1
        return self._handler(body)
