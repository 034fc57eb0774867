"""The requests and costs of a run that none of its trials accounts for."""

from dataclasses import dataclass


@dataclass
class UnattributedCost:
    """Counts of what a run sent or paid for, apart from its trials' replies.

    Attributes:
        failed_requests: Requests that were sent, and then cancelled, timed out or failed.
        maybe_billed_requests: Those of them that the provider did not explicitly reject.
        maybe_billed_usd: Upper bound on the cost of those. None if a price is unknown.
        discarded_usd: Cost of the replies that are in no saved trial.
        partial_trials: Number of trials whose cost may omit a call.
    """

    failed_requests: int = 0
    maybe_billed_requests: int = 0
    maybe_billed_usd: float | None = 0.0
    discarded_usd: float = 0.0
    partial_trials: int = 0

    def add(self, other: "UnattributedCost") -> None:
        """Add the counts of `other` to these."""
        self.failed_requests += other.failed_requests
        self.maybe_billed_requests += other.maybe_billed_requests
        self.discarded_usd += other.discarded_usd
        self.partial_trials += other.partial_trials
        if self.maybe_billed_usd is None or other.maybe_billed_usd is None:
            self.maybe_billed_usd = None
        else:
            self.maybe_billed_usd += other.maybe_billed_usd
