"""The last stage, which calls the transport, decodes the response and accounts for its cost."""

import asyncio
from dataclasses import dataclass
from time import perf_counter

from evalkit._utils.text import truncate_line
from evalkit.pipeline.budget import estimate_max_cost_usd
from evalkit.pipeline.failures import RequestError
from evalkit.pipeline.request import ModelRequest, Response, get_max_tokens
from evalkit.pipeline.run_state import RunState
from evalkit.pipeline.unattributed_cost import UnattributedCost
from evalkit.providers.messages import Reply
from evalkit.providers.request_bodies import get_price_tier

_MAX_EXCERPT_LENGTH = 200


@dataclass
class CostStage:
    """Accounts for every attempt: as a priced reply, or as a failure that may be billed."""

    state: RunState

    async def send(self, request: ModelRequest) -> Reply:
        """Make one attempt at `request`, unless the run has stopped."""
        if self.state.stop_error:
            raise self.state.stop_error
        if request.policy.replays_responses and request.body.get("stream"):
            _request_stream_usage(request)
        try:
            reply, error = await self._fetch_reply(request)
        except (RequestError, asyncio.CancelledError) as failure:
            self._record_failure(request, failure)
            raise
        request.model.add_cost(reply, get_price_tier(request.body))
        request.scope.calls.replies.append(reply)
        request.scope.trial.has_unpriced_calls |= reply.is_cost_partial
        if self.state.budget:
            self.state.budget.charge_reply(request, reply)
        if error:
            raise error
        self.state.answered_models.add(request.model.label)
        return reply

    async def _fetch_reply(self, request: ModelRequest) -> tuple[Reply, RequestError | None]:
        """Return the reply, and its error if it failed after producing billed output."""
        start_time = perf_counter()
        request.is_sending = True
        try:
            if request.is_batched:  # the wait for a batch is not latency
                response = await request.transport.send(request)
            else:
                with request.scope.calls.time_request():
                    response = await request.transport.send(request)
        finally:
            request.is_sending = False
        request.response_headers = response.headers
        reply = _decode_response(request, response)
        reply.batched = request.is_batched
        reply.latency_s = None if request.is_batched else perf_counter() - start_time
        if reply.error is None:
            return reply, None
        error = RequestError.from_reply_error(request.model.label, reply.error, response.headers)
        if response.was_abandoned and not error.details:
            error.status = 200  # the stream is incomplete only because the app closed it
        if not (reply.usage and reply.usage.output):
            raise error
        return reply, error

    def _record_failure(self, request: ModelRequest, failure: BaseException) -> None:
        """Count an attempt that ended without a reply that states its usage."""
        request.scope.calls.failures += 1
        if isinstance(failure, RequestError) and not failure.was_sent:
            return
        cost = UnattributedCost(failed_requests=1)
        if not isinstance(failure, RequestError) or failure.may_be_billed:
            max_tokens = get_max_tokens(request.provider, request.build_body())
            cost.maybe_billed_requests = 1
            cost.maybe_billed_usd = estimate_max_cost_usd(request, max_tokens)
            request.scope.trial.has_unpriced_calls |= not request.policy.handles_all_failures
        self.state.add_unattributed_cost(cost)


def _request_stream_usage(request: ModelRequest) -> None:
    """Ask for the usage of an app's stream, which Chat Completions otherwise omits."""
    for key, value in request.provider.enable_streaming(request.body).items():
        if value != request.body.get(key) and key not in request.rejected_fields:
            request.overrides[key] = value


def _decode_response(request: ModelRequest, response: Response) -> Reply:
    """Decode a successful response. Raise `RequestError` for any other."""
    label, content = request.model.label, response.content
    if not 200 <= response.status < 300:
        raise RequestError.from_response(label, response.status, response.headers, content)
    media_type = response.headers.get("content-type", "").partition(";")[0]
    try:
        reply = request.provider.decode_response(content, media_type)
    except ValueError:
        excerpt = truncate_line(content.decode(errors="replace"), _MAX_EXCERPT_LENGTH)
        message = f"{label} sent no model reply, but: {excerpt}"
        raise RequestError(message, 200, was_accepted=True) from None
    if request.policy.replays_responses:
        reply.wire = [media_type, (response.app_content or content).decode("latin-1")]
        reply.turn = None  # the app sends back its own copy
    return reply
