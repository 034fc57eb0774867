"""The state that all stages of one run's pipeline share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from evalkit.errors import RunStopped
from evalkit.pipeline.budget import Budget
from evalkit.pipeline.unattributed_cost import UnattributedCost

STALL_TIMEOUT_S = 1.0


@dataclass
class RunState:
    """Values that more than one stage reads or writes.

    Attributes:
        budget: The spending limit, if there is one.
        stop_error: The first reason to stop the run. Once it is set, nothing more is sent.
        unattributed_cost: The failed requests and discarded replies so far.
        answered_models: Labels of the models that have replied, from the cache or not.
        stall_checks: For each request that an app's own client is sending, a function that returns
            whether the app has stopped serving it.
    """

    budget: Budget | None
    stop_error: RunStopped | None = None
    unattributed_cost: UnattributedCost = field(default_factory=UnattributedCost)
    answered_models: set[str] = field(default_factory=set)
    stall_checks: set[Callable[[], bool]] = field(default_factory=set)

    @property
    def has_stalled_request(self) -> bool:
        """Whether waiting for the requests in flight could deadlock.

        An app can make a call while it holds a stream open, or block its event loop with one.
        """
        return any(is_stalled() for is_stalled in self.stall_checks)

    def add_unattributed_cost(self, cost: UnattributedCost) -> None:
        """Add `cost` to the run's total, and count what may be billed against the budget."""
        self.unattributed_cost.add(cost)
        if self.budget:
            self.budget.maybe_billed_usd += cost.maybe_billed_usd or 0.0
