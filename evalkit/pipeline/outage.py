"""Detection of a provider outage, so that all requests to a model wait for it together."""

import math
import os
from dataclasses import dataclass
from itertools import count, takewhile
from time import monotonic

from evalkit.errors import ConfigError

_TIMEOUT_VARIABLE = "EVALKIT_OUTAGE_WAIT_S"
_DEFAULT_TIMEOUT_S = 300
_MIN_FAILURES, _DEFAULT_FAILURES = 3, 8  # consecutive failures that start an outage
_FIRST_PROBE_INTERVAL_S, _MAX_PROBE_INTERVAL_S = 1.0, 15.0


def get_outage_timeout_s() -> float:
    """Return how long to wait for an outage to end. Raise `ConfigError` if that is invalid."""
    value = os.environ.get(_TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT_S
    try:
        timeout_s = float(value)
    except ValueError:
        timeout_s = math.nan
    if not 0 <= timeout_s < math.inf:
        raise ConfigError(f"{_TIMEOUT_VARIABLE} must be a number of seconds, not {value!r}.")
    return timeout_s


@dataclass(frozen=True)
class OutageStatus:
    """An outage in progress. `status` is that of the last failure, or None if none arrived."""

    model: str
    status: int | None
    waited_s: float
    timeout_s: float

    def __str__(self) -> str:
        cause = f"status {self.status}" if self.status else "no answer"
        times = f"{self.waited_s:.0f} s of at most {self.timeout_s:.0f}"
        return f"Waiting for {self.model} ({cause}): {times}"


class CircuitBreaker:
    """Opens when consecutive requests fail, and then lets only an occasional probe through.

    The first probe that is answered closes it. After `timeout_s`, it holds nothing back.
    """

    def __init__(self, model_label: str, timeout_s: float, concurrency: int | None) -> None:
        self.timeout_s = timeout_s
        self._model_label = model_label
        self._failure_threshold = _DEFAULT_FAILURES
        if concurrency:  # few trials in progress can produce only a few failures
            self._failure_threshold = min(_DEFAULT_FAILURES, max(_MIN_FAILURES, concurrency // 2))
        self._interval_scale = min(1.0, timeout_s / _DEFAULT_TIMEOUT_S)  # keeps the probe count
        self._failures: dict[int, bool] = {}  # by sequence number: whether it suggests an outage
        self._opened_at: float | None = None
        self._closed_at = self._next_probe_at = self._probe_interval_s = 0.0
        self._last_status: int | None = None

    @property
    def outage(self) -> OutageStatus | None:
        """The outage that requests are waiting on, if any. Thread-safe."""
        opened_at = self._opened_at
        if opened_at is None or (waited_s := monotonic() - opened_at) >= self.timeout_s:
            return None
        return OutageStatus(self._model_label, self._last_status, waited_s, self.timeout_s)

    @property
    def has_timed_out(self) -> bool:
        """Whether an outage has lasted longer than `timeout_s`."""
        return self._opened_at is not None and self.outage is None

    def record_failure(
        self, sequence_number: int, sent_at: float, status: int | None, suggests_outage: bool
    ) -> None:
        """Record a failed request, and open the breaker if enough adjacent ones failed too."""
        self._last_status = status
        if self._opened_at is not None or not self.timeout_s or sent_at < self._closed_at:
            return
        self._failures[sequence_number] = suggests_outage
        earlier = takewhile(self._failures.__contains__, count(sequence_number, -1))
        later = takewhile(self._failures.__contains__, count(sequence_number + 1))
        failure_count = sum(self._failures[number] for number in (*earlier, *later))
        if suggests_outage and failure_count >= self._failure_threshold:
            self._opened_at = monotonic()
            self._probe_interval_s = _FIRST_PROBE_INTERVAL_S * self._interval_scale
            self._next_probe_at = self._opened_at + self._probe_interval_s

    def record_response(self, sent_at: float) -> bool:
        """Close the breaker if the answered request was a probe, and return whether it was."""
        if self._opened_at is None or sent_at < self._opened_at:
            return False
        self._opened_at = None
        self._closed_at = monotonic()
        self._failures.clear()
        return True

    def record_request(self, now: float) -> None:
        """Schedule the next probe, if the request that is being sent is one."""
        if self._opened_at is not None:
            max_interval_s = _MAX_PROBE_INTERVAL_S * self._interval_scale
            self._probe_interval_s = min(self._probe_interval_s * 2, max_interval_s)
            self._next_probe_at = now + self._probe_interval_s

    def postpone_probe(self, delay_s: float) -> None:
        """Send no probe for the next `delay_s` seconds."""
        self._next_probe_at = max(self._next_probe_at, monotonic() + delay_s)

    def compute_delay_s(self, now: float) -> float:
        """Return how long the next request must wait."""
        if self._opened_at is None:
            return 0.0
        return min(self._next_probe_at, self._opened_at + self.timeout_s) - now
