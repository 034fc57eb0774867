"""The replies and the latency of one part of a trial: its task, or its scorers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

from evalkit.providers.messages import Reply


@dataclass(slots=True)
class CallLog:
    """A list of replies, and a timer that excludes queueing and retry delays.

    The timer runs while it is not paused, or while a request is being sent. Its state is an
    append-only list of events, so any thread may use it without a lock. It starts paused.

    Attributes:
        replies: The replies received, cached ones included.
        retries: Number of attempts that were repeated.
        failures: Number of attempts that got no reply.
    """

    replies: list[Reply] = field(default_factory=list)
    retries: int = 0
    failures: int = 0
    _events: list[tuple[float, int, int]] = field(default_factory=list)

    def start(self) -> None:
        """Remove one pause from the timer."""
        self._events.append((perf_counter(), -1, 0))

    def stop(self) -> None:
        """Add one pause to the timer."""
        self._events.append((perf_counter(), 1, 0))

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Pause the timer for the duration of the block."""
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def time_request(self) -> Iterator[None]:
        """Run the timer for the duration of the block, even if it is paused."""
        self._events.append((perf_counter(), 0, 1))
        try:
            yield
        finally:
            self._events.append((perf_counter(), 0, -1))

    def compute_elapsed_s(self) -> float:
        """Return the time measured so far, plus the original latency of each cached reply."""
        elapsed_s = sum(reply.latency_s or 0.0 for reply in self.replies if reply.cached)
        pause_count, request_count, previous_time = 1, 0, 0.0
        for time, pause_change, request_change in [*self._events, (perf_counter(), 0, 0)]:
            if request_count or not pause_count:
                elapsed_s += time - previous_time
            pause_count += pause_change
            request_count += request_change
            previous_time = time
        return elapsed_s
