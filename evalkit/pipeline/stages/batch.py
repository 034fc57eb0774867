"""The stage that diverts requests into Message Batches, at half price."""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace

from evalkit._utils.text import compute_digest
from evalkit.errors import ConfigError
from evalkit.pipeline.batch_budget import BatchBudget
from evalkit.pipeline.batch_transport import BatchLedger, BatchTransport, RetrySchedule
from evalkit.pipeline.request import ModelRequest, Stage
from evalkit.pipeline.run_state import RunState
from evalkit.pipeline.stages.cost import CostStage
from evalkit.pipeline.stages.warmup import WarmupBarrier
from evalkit.providers.messages import Reply
from evalkit.providers.model import Model

_TOKEN_LIMIT_GROWTH = 4  # after a limit that the budget lowered has truncated a reply


def require_batch_support(model: Model) -> None:
    """Raise `ConfigError` if the model's API has no batches."""
    if not model.provider.has_batches:
        raise ConfigError(f"Batches need Anthropic's own API, which does not serve {model.label}.")


class BatchStage:
    """Batches the requests to one model that have a `batch_suffix`.

    A batch reports invalid parameters only when it ends, so the first request with each output
    schema goes through `next_stage`, as do all requests that cannot be batched.
    """

    def __init__(
        self,
        next_stage: Stage,
        retry_schedule: RetrySchedule,
        ledger: BatchLedger,
        batch_budget: BatchBudget | None,
        state: RunState,
    ) -> None:
        self._next_stage = next_stage
        self._retry_schedule = retry_schedule
        self._ledger = ledger
        self._batch_budget = batch_budget
        self._state = state
        self._barriers: defaultdict[str, WarmupBarrier] = defaultdict(WarmupBarrier)
        self._transports: dict[tuple[object, str], BatchTransport] = {}

    def close(self) -> None:
        """Stop submitting and polling. Submitted batches continue at the provider."""
        for transport in self._transports.values():
            transport.close()

    async def send(self, request: ModelRequest) -> Reply:
        """Return the reply to `request`, from a batch if it may go into one."""
        if request.batch_suffix is None:
            return await self._next_stage.send(request)
        key = (request.transport, str(request.options.get("headers")))  # one set for a whole batch
        if key not in self._transports:
            self._transports[key] = BatchTransport(request, self._ledger, self._retry_schedule)
        transport = self._transports[key]
        batch_key = request.cache_key + request.batch_suffix
        if not transport.was_submitted(batch_key):
            barrier = self._barriers[str(request.body.get("output_config"))]
            if reply := await barrier.send_if_leader(self._next_stage, request):
                return reply
        return await self._send_batched(transport, request, batch_key)

    async def _send_batched(
        self, transport: BatchTransport, request: ModelRequest, batch_key: str
    ) -> Reply:
        """Batch a copy of `request`, and again with a higher limit if the budget truncates it."""
        request = replace(request, transport=transport, is_batched=True, cache_key=batch_key)
        min_tokens, max_tokens = 0, request.max_tokens
        while True:
            budget = self._batch_budget
            reservation = budget.reserve(request, min_tokens) if budget else nullcontext(max_tokens)
            async with reservation as token_limit:
                request.overrides = {"max_tokens": token_limit}
                reply = await CostStage(self._state).send(request)
            output_tokens = reply.usage.output if reply.usage else max_tokens
            may_be_lowered = token_limit < max_tokens or transport.was_submitted(request.cache_key)
            if not (
                may_be_lowered and reply.stop_reason == "max_tokens" and output_tokens < max_tokens
            ):
                return reply
            request.scope.calls.replies.remove(reply)
            self._state.unattributed_cost.discarded_usd += reply.cost_usd or 0.0
            request.cache_key = compute_digest(request.cache_key, 40)
            min_tokens = _TOKEN_LIMIT_GROWTH * max(output_tokens, min_tokens)
