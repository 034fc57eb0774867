"""The stage that paces the requests to one model, and reports their outcomes to its limiter."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from evalkit.pipeline.failures import RequestError, compute_retry_delay_s
from evalkit.pipeline.rate_limiter import Permit, RateLimiter
from evalkit.pipeline.request import ModelRequest, Stage
from evalkit.pipeline.run_state import RunState
from evalkit.providers.messages import RateLimit, Reply

_MAX_ATTACHMENT_BYTES = 24_000_000  # memory holds about four copies of each while it is sent


class ByteSemaphore:
    """Limits the attachment bytes in flight, and so the memory of a run. It is fair."""

    def __init__(self) -> None:
        self._byte_count = 0
        self._queue_head = asyncio.Semaphore()
        self._released = asyncio.Event()

    @asynccontextmanager
    async def acquire(self, size: int) -> AsyncIterator[None]:
        """Hold `size` bytes for the duration of the block. An oversized request goes alone."""
        async with self._queue_head:
            while self._byte_count and self._byte_count + size > _MAX_ATTACHMENT_BYTES:
                self._released.clear()
                await self._released.wait()
            self._byte_count += size
        try:
            yield
        finally:
            self._byte_count -= size
            self._released.set()


@dataclass
class RateLimitStage:
    """Sends each attempt under a permit from `limiter`."""

    next_stage: Stage
    limiter: RateLimiter
    attachment_bytes: ByteSemaphore
    state: RunState

    async def send(self, request: ModelRequest) -> Reply:
        """Wait until the limits allow `request`, and send it."""
        if not request.attachments:
            return await self._send_with_permit(request)
        async with self.attachment_bytes.acquire(sum(file.size for file in request.attachments)):
            return await self._send_with_permit(request)

    async def _send_with_permit(self, request: ModelRequest) -> Reply:
        limiter = self.limiter
        counts_max_tokens = request.provider.counts_max_tokens(request.model.name)
        permit = await limiter.acquire()
        try:
            if counts_max_tokens:
                self._count_max_tokens(request)
            reply = await self.next_stage.send(request)
        except RequestError as error:
            self._record_failure(request, permit, error)
            raise
        else:
            limiter.has_response = True
            if reply.usage:
                limiter.buckets.record_usage(reply.usage, counts_max_tokens)
            limiter.record_response(permit, _parse_limits(request, request.response_headers))
            limiter.record_reply(permit, request.policy.has_uniform_requests)
            return reply
        finally:
            limiter.release()

    def _count_max_tokens(self, request: ModelRequest) -> None:
        """Pace for the request's token limit, or omit a default one that would throttle the run."""
        keys = request.max_tokens_keys
        is_optional = request.has_default_max_tokens and not self.state.budget
        if is_optional and self.limiter.is_limited_by(request.max_tokens):
            request.overrides |= dict.fromkeys(keys)
            keys = []
        self.limiter.buckets.counted_max_tokens = request.max_tokens if keys else 0

    def _record_failure(self, request: ModelRequest, permit: Permit, error: RequestError) -> None:
        limiter = self.limiter
        limiter.has_response |= error.status is not None
        is_retried = error.is_provider_down or request.policy.handles_all_failures
        if error.is_transient and error.status != 429 and is_retried:
            if limiter.has_response:
                # One case that always breaks the server must not pass for an outage.
                suggests_outage = error.is_provider_down or not request.attempt_count
                limiter.breaker.record_failure(
                    permit.sequence_number, permit.sent_at, error.status, suggests_outage
                )
        elif error.status:
            limiter.record_response(permit, _parse_limits(request, error.headers))
        if error.status == 429:
            delay_s = compute_retry_delay_s(error.headers, request.attempt_count + 1)
            limiter.record_rejection(permit, delay_s)


def _parse_limits(request: ModelRequest, headers: Mapping[str, str]) -> list[RateLimit]:
    """Return the limits in `headers`. A gateway's malformed header must not lose a paid reply."""
    try:
        return list(request.provider.parse_rate_limits(headers))
    except ValueError:
        return []
