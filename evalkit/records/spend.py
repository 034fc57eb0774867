"""Tracking of what an operation spends on model calls, over all of its runs and extra trials."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from evalkit.errors import EvalkitError


@dataclass
class Spend:
    """The cost of the model calls of one operation, including those of discarded trials.

    Attributes:
        operation: Name of the operation, such as "mutate", or an empty string.
        priced_usd: Total cost of the calls that have a price.
        has_unpriced_calls: Whether the cost of any call is unknown.
        maybe_billed_usd: The maximum cost of the requests that were sent and got no reply.
    """

    operation: str = ""
    priced_usd: float = 0.0
    has_unpriced_calls: bool = False
    maybe_billed_usd: float = 0.0

    @property
    def usd(self) -> float | None:
        """The total in US dollars, or None if the cost of any call is unknown."""
        return None if self.has_unpriced_calls else self.priced_usd


_active_spends: ContextVar[tuple[Spend, ...]] = ContextVar("evalkit_spends", default=())


@contextmanager
def track_spend(operation: str = "") -> Iterator[Spend]:
    """Yield the running total of what the block spends. Blocks can be nested.

    An EvalkitError that leaves the block gets the total as its `spent_usd`.

    Args:
        operation: The name under which spend that belongs to no stored run is listed.
            Default: that of the enclosing block.
    """
    enclosing_spends = _active_spends.get()
    spend = Spend(operation or (enclosing_spends[-1].operation if enclosing_spends else ""))
    token = _active_spends.set((*enclosing_spends, spend))
    try:
        yield spend
    except EvalkitError as error:
        error.spent_usd = spend.usd
        raise
    finally:
        _active_spends.reset(token)


def add_spend(priced_usd: float, has_unpriced_calls: bool, maybe_billed_usd: float) -> None:
    """Add to the totals of every enclosing `track_spend` block."""
    for spend in _active_spends.get():
        spend.priced_usd += priced_usd
        spend.has_unpriced_calls |= has_unpriced_calls
        spend.maybe_billed_usd += maybe_billed_usd
