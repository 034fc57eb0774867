"""The stage that sends one request ahead of the others, to fill the provider's prompt cache."""

import asyncio
from collections import defaultdict

from evalkit.pipeline.request import ModelRequest, Stage
from evalkit.providers.messages import Reply

_MAX_LEADERS = 3  # if this many fail, all may fail, and should not do so one at a time


class WarmupBarrier:
    """Holds back a group of requests until one of them, the leader, has succeeded."""

    def __init__(self) -> None:
        self._leader_slot = asyncio.Semaphore()
        self._remaining_leaders = _MAX_LEADERS

    async def send_if_leader(self, stage: Stage, request: ModelRequest) -> Reply | None:
        """Send `request` through `stage` as the leader, or wait for the leader and return None."""
        if not self._remaining_leaders:
            return None
        async with self._leader_slot:
            if not self._remaining_leaders:
                return None
            try:
                reply = await stage.send(request)
            except BaseException:
                self._remaining_leaders -= 1
                raise
            self._remaining_leaders = 0
            return reply


class WarmupStage:
    """Keeps a barrier for each prompt prefix that the provider will cache."""

    def __init__(self, next_stage: Stage) -> None:
        self._next_stage = next_stage
        self._barriers: defaultdict[str, WarmupBarrier] = defaultdict(WarmupBarrier)

    async def send(self, request: ModelRequest) -> Reply:
        """Send `request` once its prefix is cached, or as the request that caches it."""
        reply = None
        if request.policy.has_uniform_requests and (
            prefix := request.provider.get_cached_prefix(request.body)
        ):
            reply = await self._barriers[prefix].send_if_leader(self._next_stage, request)
        return reply or await self._next_stage.send(request)
