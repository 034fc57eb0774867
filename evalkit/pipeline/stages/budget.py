"""The stage that reserves the maximum cost of each attempt before it is sent."""

from dataclasses import dataclass

from evalkit.errors import RunStopped
from evalkit.pipeline.budget import Budget
from evalkit.pipeline.failures import RequestError
from evalkit.pipeline.request import ModelRequest, Stage
from evalkit.pipeline.run_state import STALL_TIMEOUT_S, RunState
from evalkit.providers.messages import Json, Reply, Request


@dataclass
class BudgetStage:
    """Holds requests to a budget, and lowers the token limit of one that would not fit.

    If that limit truncates the reply or invalidates the request, the run stops, because the trial
    would otherwise fail for a reason that is not the task's.
    """

    next_stage: Stage
    budget: Budget
    state: RunState

    async def send(self, request: ModelRequest) -> Reply:
        """Wait until the budget can cover `request`, and send it under a reservation."""
        budget = self.budget
        while budget.should_wait(request) and not self.state.has_stalled_request:
            await budget.wait_for_release(STALL_TIMEOUT_S)
        with budget.reserve_request(request, request.max_tokens) as max_tokens:
            is_lowered = max_tokens < request.max_tokens
            limit_fields = _build_limit_fields(request, max_tokens)
            if is_lowered and not limit_fields:
                raise budget.build_exhausted_error()
            request.overrides |= limit_fields
            try:
                reply = await self.next_stage.send(request)
            except RequestError as error:
                names_limit = any(key in error.details for key in request.max_tokens_keys)
                if is_lowered and error.is_invalid_request and names_limit:
                    raise budget.build_exhausted_error() from None
                raise
        if limit_fields and reply.stop_reason == "max_tokens":
            if is_lowered:
                raise budget.build_exhausted_error()
            raise RunStopped(
                f"Under a budget, a request with no token limit gets one of {max_tokens:,}, "
                f"which truncated a reply of {request.model.label}. Give it one in the app."
            )
        return reply


def _build_limit_fields(request: ModelRequest, max_tokens: int) -> Json:
    """Return the fields that limit `request` to `max_tokens`, unless it has that limit already."""
    if keys := request.max_tokens_keys:
        return dict.fromkeys(keys, max_tokens) if max_tokens < request.max_tokens else {}
    provider = request.provider
    usual_body = provider.encode_request(request.model.name, Request(None, [], max_tokens))
    keys = [key for key in provider.max_tokens_keys if key not in request.rejected_fields]
    keys.sort(key=lambda key: key not in usual_body)
    return dict.fromkeys(keys[:1], max_tokens)
