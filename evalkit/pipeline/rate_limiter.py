"""Admission of the requests to one model, as fast as its server allows."""

import asyncio
from collections import deque
from collections.abc import Iterable
from time import monotonic
from typing import NamedTuple

from evalkit.pipeline.outage import CircuitBreaker
from evalkit.pipeline.run_state import STALL_TIMEOUT_S, RunState
from evalkit.pipeline.token_buckets import TokenBuckets
from evalkit.providers.messages import RateLimit

_INITIAL_WINDOW = 32
_NON_QUEUEING_INITIAL_WINDOW = 256
# Until the first reply, or this timeout, only a few requests are sent: a bad key costs only those.
_CANARY_COUNT, _CANARY_TIMEOUT_S = 4, 0.3
_WINDOW_GROWTH = 7  # per reply, until a limit is found
_RAMP_INTERVAL_S = 0.002  # between requests that set a new peak, so that a 429 arrives in time
_QUEUEING_LATENCY_FACTOR, _MIN_QUEUEING_LATENCY_S = 3, 2.0


class Permit(NamedTuple):
    """The permission to send one request.

    Attributes:
        sequence_number: Position of the request among all that were sent, from 1.
        in_flight_count: Number of requests in flight, this one included.
        sent_at: The monotonic time of admission.
    """

    sequence_number: int
    in_flight_count: int
    sent_at: float


class RateLimiter:
    """A queue of requests, held back by token buckets, a circuit breaker and a concurrency window.

    The window grows quickly until a 429 shows the limit, then drops below it and grows slowly. A
    server that queues requests instead of rejecting them shows its limit by rising latency.

    Args:
        state: The run's shared state.
        breaker: Holds requests back during an outage.
        concurrency: The user's limit on trials in progress. With one, latency is not considered.
        server_queues: Whether the server may queue excess requests instead of rejecting them.

    Attributes:
        breaker: The circuit breaker.
        buckets: The limits that the server has reported.
        has_response: Whether the server has sent any HTTP response.
    """

    def __init__(
        self, state: RunState, breaker: CircuitBreaker, concurrency: int | None, server_queues: bool
    ) -> None:
        self.breaker = breaker
        self.buckets = TokenBuckets()
        self.has_response = False
        self._state = state
        self._is_adaptive = concurrency is None
        self._window = self._peak = float(max(concurrency or 0, _INITIAL_WINDOW))
        if self._is_adaptive and not server_queues:
            self._window = _NON_QUEUEING_INITIAL_WINDOW
        self._mean_latency_s = self._unloaded_latency_s = 0.0
        self._in_flight_count = self._sent_count = self._reply_count = 0
        self._replies_since_limit: int | None = None  # None until a limit is found
        self._first_sent_at = self._paused_until = 0.0
        self._waiters: deque[asyncio.Future[Permit]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    def is_limited_by(self, max_tokens: int) -> bool:
        """Return whether counting each request as `max_tokens` would throttle the run."""
        if (is_limited := self.buckets.is_limited_by(max_tokens)) is not None:
            return is_limited
        # Until the limit is known, the first window could use up half a minute of it.
        return not self._reply_count and self._in_flight_count > _CANARY_COUNT

    async def acquire(self) -> Permit:
        """Wait until a request may be sent. The caller must call `release` afterwards."""
        waiter: asyncio.Future[Permit] = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self.admit_waiters()
        try:
            return await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self.release()
            raise

    def release(self) -> None:
        """Record that a request is no longer in flight."""
        self._in_flight_count -= 1
        self.admit_waiters()

    def admit_waiters(self) -> None:
        """Issue permits in order until one must wait. Once the run has stopped, none must."""
        if self._timer:
            self._timer.cancel()
        while self._waiters:
            now = monotonic()
            if not self._state.stop_error and (delay_s := self._compute_delay_s(now)) > 0:
                self._timer = asyncio.get_running_loop().call_later(delay_s, self.admit_waiters)
                return
            if not (waiter := self._waiters.popleft()).cancelled():
                waiter.set_result(self._issue_permit(now))

    def record_response(self, permit: Permit, limits: Iterable[RateLimit]) -> None:
        """Record a response that shows the server to be up. After an outage, start slowly."""
        self.buckets.synchronize(limits, permit.sent_at, self._sent_count - permit.sequence_number)
        if self.breaker.record_response(permit.sent_at) and self._is_adaptive:
            self._window = self._peak = min(self._window, _INITIAL_WINDOW)

    def record_reply(self, permit: Permit, is_latency_comparable: bool) -> None:
        """Resize the window after a successful request."""
        self._reply_count += 1
        latency_s = monotonic() - permit.sent_at
        if is_latency_comparable:
            weight = max(1 / self._reply_count, 0.2)
            self._mean_latency_s += (latency_s - self._mean_latency_s) * weight
            if permit.in_flight_count <= _CANARY_COUNT:
                previous_s = self._unloaded_latency_s or latency_s
                self._unloaded_latency_s = previous_s + (latency_s - previous_s) * 0.3
        unloaded_s = self._unloaded_latency_s
        uses_latency = (
            is_latency_comparable and unloaded_s and self._is_adaptive and not self.buckets
        )
        queueing_latency_s = max(_QUEUEING_LATENCY_FACTOR * unloaded_s, _MIN_QUEUEING_LATENCY_S)
        if uses_latency and self._mean_latency_s > queueing_latency_s:
            self._window = max(_CANARY_COUNT, min(self._window, self._in_flight_count) - 1)
            self._replies_since_limit = 0
        elif self._replies_since_limit is not None:
            self._replies_since_limit += 1
            self._window += min(1.0, (self._replies_since_limit / self._window / 20) ** 2)
        elif not uses_latency or latency_s < 1.5 * unloaded_s:
            self._window += _WINDOW_GROWTH

    def record_rejection(self, permit: Permit, delay_s: float) -> None:
        """Pause for `delay_s` after a 429, and shrink the window below the rejected request."""
        self._paused_until = max(self._paused_until, monotonic() + delay_s)
        if self._is_adaptive and not self._reply_count and permit.in_flight_count > _INITIAL_WINDOW:
            # A limit on the first burst says little about how many may be in flight later.
            self._window = min(self._window, _INITIAL_WINDOW)
            return
        self._window = max(1.0, min(self._window, (permit.in_flight_count - 1) * 0.95))
        self._peak = self._window / 2
        self._replies_since_limit = 0

    def _compute_delay_s(self, now: float) -> float:
        """Return how long the next request must wait, unless a release comes first."""
        if self._in_flight_count + 1 > self._window and not self._state.has_stalled_request:
            return STALL_TIMEOUT_S
        delay_s = max(self._paused_until - now, self.breaker.compute_delay_s(now))
        if not self._reply_count and self._in_flight_count >= _CANARY_COUNT:
            delay_s = max(delay_s, self._first_sent_at + _CANARY_TIMEOUT_S - now)
        return max(delay_s, self.buckets.compute_delay_s(now))

    def _issue_permit(self, now: float) -> Permit:
        self._first_sent_at = self._first_sent_at or now
        self._in_flight_count += 1
        self._sent_count += 1
        self.breaker.record_request(now)
        self.buckets.consume()
        if self._in_flight_count > self._peak:
            self._peak = self._in_flight_count
            self._paused_until = max(self._paused_until + _RAMP_INTERVAL_S, now)
        return Permit(self._sent_count, self._in_flight_count, now)
