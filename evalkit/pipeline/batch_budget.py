"""Division of a budget among batched requests, so that they need as few batches as possible.

A batch cannot be stopped, so the budget must cover its maximum cost. Most replies are far shorter
than `max_tokens`, so the requests share the budget with lower limits, instead of waiting for
batches that may each take a day.
"""

import asyncio
import logging
import math
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple

from evalkit.pipeline.batch_transport import wait_until_idle
from evalkit.pipeline.budget import Budget
from evalkit.pipeline.request import ModelRequest

logger = logging.getLogger("evalkit")

_SEVERAL_BATCHES_WARNING = (
    "This takes more than one batch, since the budget of $%g must cover the most that each could "
    "cost. For one batch, lower max_tokens or give a budget of $%.2f."
)


class _Waiter(NamedTuple):
    """A request that waits for its `token_limit`. `reservation` then holds its share."""

    request: ModelRequest
    min_tokens: int
    token_limit: asyncio.Future[int]
    reservation: ExitStack


class BatchBudget:
    """Grants reservations to all the requests of a batch at once."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._waiters: list[_Waiter] = []
        self._grant_task: asyncio.Task[None] | None = None
        self._sufficient_budget_usd = 0.0
        self._has_warned = False

    @asynccontextmanager
    async def reserve(self, request: ModelRequest, min_tokens: int) -> AsyncIterator[int]:
        """Hold a share of the budget, and yield the token limit that it pays for."""
        with ExitStack() as reservation:
            token_limit: asyncio.Future[int] = asyncio.get_running_loop().create_future()
            self._waiters.append(_Waiter(request, min_tokens, token_limit, reservation))
            if self._grant_task is None or self._grant_task.done():
                self._grant_task = asyncio.create_task(self._serve_waiters())
            yield await token_limit

    def close(self) -> None:
        """Stop granting reservations."""
        if self._grant_task:
            self._grant_task.cancel()

    async def _serve_waiters(self) -> None:
        while self._waiters:
            await wait_until_idle(self._waiters)
            waiters = [waiter for waiter in self._waiters if not waiter.token_limit.done()]
            self._waiters = []
            try:
                self._waiters = self._grant_reservations(waiters)
            except Exception as error:
                for waiter in waiters:
                    if not waiter.token_limit.done():
                        waiter.token_limit.set_exception(error)
            if self._waiters:
                await self._budget.wait_for_release()

    def _grant_reservations(self, waiters: list[_Waiter]) -> list[_Waiter]:
        """Reserve for as many waiters as fit, and return those that need a later batch."""
        budget = self._budget
        requests = [waiter.request for waiter in waiters]
        max_usd = sum(budget.estimate_max_usd(request, request.max_tokens) for request in requests)
        output_share = 1.0
        if max_usd > budget.available_usd:
            if budget.request_count:
                return waiters
            input_usd = sum(budget.estimate_max_usd(request, 0) for request in requests)
            output_share = (budget.available_usd - input_usd) / (max_usd - input_usd or 1)
        required_usd = budget.limit_usd - budget.available_usd + max_usd
        self._sufficient_budget_usd = max(self._sufficient_budget_usd, required_usd)
        deferred = []
        for waiter in waiters:
            request, limit = waiter.request, self._compute_token_limit(waiter, output_share)
            if (
                budget.request_count
                and budget.estimate_max_usd(request, limit) > budget.available_usd
            ):
                deferred.append(waiter)
            else:
                limit = waiter.reservation.enter_context(budget.reserve_request(request, limit))
                waiter.token_limit.set_result(limit)
        if not self._has_warned and (deferred or any(waiter.min_tokens for waiter in waiters)):
            self._has_warned = True
            sufficient_usd = math.ceil(self._sufficient_budget_usd * 100) / 100
            logger.warning(_SEVERAL_BATCHES_WARNING, budget.limit_usd, sufficient_usd)
        return deferred

    def _compute_token_limit(self, waiter: _Waiter, output_share: float) -> int:
        """Return the waiter's share of `max_tokens`, but at least twice the longest reply."""
        request = waiter.request
        thinking_tokens = int((request.body.get("thinking") or {}).get("budget_tokens", 0))
        min_tokens = thinking_tokens + 2 * self._budget.get_max_output_tokens(request.model)
        share_tokens = int(request.max_tokens * output_share)
        return min(request.max_tokens, max(waiter.min_tokens, min_tokens, share_tokens))
