"""Process-wide notifications of finished trials and runs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from evalkit._utils.redaction import format_error
from evalkit.records.run import Trial

logger = logging.getLogger("evalkit")


@dataclass(frozen=True, slots=True)
class Event:
    """A notification that a trial finished, or that a run ended for any reason.

    Attributes:
        kind: "trial" or "run".
        run_id: Id of the run.
        suite: Name of the suite.
        completed: Number of trials finished so far, including this event's trial.
        total: Number of trials that the run has when it is complete.
        duration_s: Duration of the trial or the run, in seconds.
        exception: The exception that made the trial an error or stopped the run, if any.
        trial: The finished trial. None for a "run" event.
    """

    kind: Literal["trial", "run"]
    run_id: str
    suite: str
    completed: int
    total: int
    duration_s: float
    exception: BaseException | None = None
    trial: Trial | None = None


# Keyed by a unique token, so that one function can be subscribed more than once.
subscribers: dict[object, Callable[[Event], object]] = {}


def subscribe(function: Callable[[Event], object]) -> Callable[[], None]:
    """Register a function to receive the events of every run in this process.

    The gate's extra trials produce no events.

    Args:
        function: Called with each `Event`. An exception that it raises is logged, and does not
            stop the run.

    Returns:
        A function with no parameters that cancels the subscription.

    Examples:
        >>> events = []
        >>> unsubscribe = ek.subscribe(events.append)
        >>> cases = [{"input": "a", "expected": "A"}]
        >>> run = ek.Suite(cases, lambda input: input.upper(), [ek.exact()]).run()
        >>> unsubscribe()
        >>> [event.kind for event in events]
        ['trial', 'run']
    """
    token = object()
    subscribers[token] = function

    def unsubscribe() -> None:
        subscribers.pop(token, None)

    return unsubscribe


def publish_event(event: Event) -> None:
    """Call every subscriber with `event`, and log any exception that one raises."""
    for subscriber in list(subscribers.values()):
        try:
            subscriber(event)
        except Exception as error:
            logger.warning("A subscriber raised %s", format_error(error))
