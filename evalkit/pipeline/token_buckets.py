"""Local copies of a provider's token buckets, synchronized from its rate-limit headers."""

from collections.abc import Iterable
from dataclasses import dataclass
from time import monotonic

from evalkit.providers.messages import RateLimit, Usage

_HEADROOM = 0.05  # as a fraction of the capacity, against jitter between the two clocks
_MIN_REQUESTS_PER_MINUTE = 1000  # below this, `max_tokens` is considered to limit the rate


@dataclass
class _Bucket:
    level: float
    capacity: float
    refill_per_s: float
    refilled_at: float

    def refill(self, now: float) -> None:
        self.level = min(self.capacity, self.level + (now - self.refilled_at) * self.refill_per_s)
        self.refilled_at = now


class TokenBuckets:
    """One bucket for each limit that a model's responses have reported.

    Attributes:
        counted_max_tokens: The minimum number of tokens that a request counts as. Some providers
            count the whole `max_tokens`, however short the reply is.
    """

    def __init__(self) -> None:
        self.counted_max_tokens = 0
        self._buckets: dict[str, _Bucket] = {}
        self._mean_costs = {
            "requests": 1.0,
            "tokens": 0.0,
            "input-tokens": 0.0,
            "output-tokens": 0.0,
        }
        self._usage_count = 0

    def __bool__(self) -> bool:
        return bool(self._buckets)

    def is_limited_by(self, max_tokens: int) -> bool | None:
        """Return whether requests with `max_tokens` would be throttled. None if it is unknown."""
        if (bucket := self._buckets.get("tokens")) is None:
            return None
        return bucket.refill_per_s * 60 < _MIN_REQUESTS_PER_MINUTE * max_tokens

    def compute_delay_s(self, now: float) -> float:
        """Return how long it takes until every bucket can pay for one more request."""
        delay_s = 0.0
        for kind, bucket in self._buckets.items():
            bucket.refill(now)
            required = min(bucket.capacity, self._get_cost(kind) + bucket.capacity * _HEADROOM)
            delay_s = max(delay_s, (required - bucket.level) / bucket.refill_per_s)
        return delay_s

    def consume(self) -> None:
        """Subtract the expected cost of one request from every bucket."""
        for kind, bucket in self._buckets.items():
            bucket.level -= self._get_cost(kind)

    def record_usage(self, usage: Usage, counts_max_tokens: bool) -> None:
        """Update the moving average of a request's cost. Cache reads are free of limits."""
        self._usage_count += 1
        weight = max(1 / self._usage_count, 0.05)
        uncached_tokens = usage.input + usage.cache_write
        for kind, token_count in (
            ("input-tokens", uncached_tokens),
            ("output-tokens", usage.output),
            ("tokens", usage.prompt if counts_max_tokens else uncached_tokens + usage.output),
        ):
            self._mean_costs[kind] += (token_count - self._mean_costs[kind]) * weight

    def synchronize(self, limits: Iterable[RateLimit], sent_at: float, later_count: int) -> None:
        """Apply the limits in the response to a request that `later_count` others have followed."""
        now = monotonic()
        for kind, per_minute, remaining, full_in_s in limits:
            if per_minute <= 0:
                continue
            bucket = self._buckets.setdefault(kind, _Bucket(per_minute, 1.0, per_minute / 60, now))
            cost = self._get_cost(kind)
            # A provider may enforce a per-minute limit per second, with a smaller bucket.
            bucket.capacity = max(bucket.capacity, min(per_minute, remaining + cost))
            bucket.refill_per_s = max(bucket.refill_per_s, per_minute / 60)
            if full_in_s is not None and bucket.capacity > per_minute / 2 > remaining:
                observed_per_s = (per_minute - remaining) / max(full_in_s, 1.0)
                bucket.refill_per_s = max(per_minute / 60, observed_per_s)
            bucket.refill(now)
            refilled = (now - sent_at) * bucket.refill_per_s
            bucket.level = min(bucket.level, remaining + refilled - later_count * cost)

    def _get_cost(self, kind: str) -> float:
        """Return the amount that the next request is expected to take from a bucket."""
        return max(self._mean_costs[kind], self.counted_max_tokens if kind == "tokens" else 0)
