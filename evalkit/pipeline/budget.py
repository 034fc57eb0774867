"""A spending limit that is enforced before the money is spent."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from evalkit._utils.text import format_count
from evalkit.errors import BudgetExhausted, ConfigError, RunStopped
from evalkit.pipeline.request import ModelRequest, get_max_tokens
from evalkit.providers.messages import Reply, Usage
from evalkit.providers.model import Model
from evalkit.providers.request_bodies import estimate_max_input_tokens, get_price_tier

_MIN_OUTPUT_TOKENS = 64
_HIDDEN_PROMPT_TOKENS = 600  # what a provider adds to a prompt for tools or a schema
_HIDDEN_PROMPT_KEYS = frozenset({"tools", "output_config", "response_format", "text"})
_SERVER_HISTORY_KEYS = ("thread", "previous_response_id", "conversation")


class Budget:
    """The spend of one command, and the reservations of its requests and trials in progress.

    Its methods must be called on the pipeline's event loop.

    Attributes:
        limit_usd: The spending limit.
        spent_usd: The cost of the replies so far.
        maybe_billed_usd: Upper bound on the cost of the requests that got no reply.
        request_count: Number of requests that hold a reservation.
        has_task_usage: Whether the task has been seen to make or report a model call.
    """

    def __init__(self, limit_usd: float, spent_usd: float = 0.0) -> None:
        if not limit_usd >= 0:
            raise ConfigError(f"The budget must be 0 or more USD, not {limit_usd!r}.")
        self.limit_usd = limit_usd
        self.spent_usd = spent_usd
        self.maybe_billed_usd = 0.0
        self.request_count = 0
        self.has_task_usage = False
        self._request_reservations_usd = 0.0
        self._trial_reservations_usd: dict[object, float] = {}
        self._max_usage: dict[str, Usage] = {}  # by model label
        self._models_ignoring_limit: set[str] = set()
        self._max_reported_usd: float | None = None  # None until a trial has finished
        self._released = asyncio.Event()

    @property
    def available_usd(self) -> float:
        """The amount that is neither spent nor reserved."""
        reserved_usd = self._request_reservations_usd + sum(self._trial_reservations_usd.values())
        return self.limit_usd - self.spent_usd - self.maybe_billed_usd - reserved_usd

    def build_exhausted_error(self) -> RunStopped:
        """Return the error that stops a run at the limit."""
        spend = f"having spent ${self.spent_usd:.4f}"
        if self.maybe_billed_usd:
            spend += f", and up to ${self.maybe_billed_usd:.4f} on requests that got no reply"
        if self.request_count:
            spend += f", besides {format_count(self.request_count, 'request')} in progress"
        return BudgetExhausted(
            f"Stopped to stay within the budget of ${self.limit_usd:g}, {spend}."
        )

    def get_max_output_tokens(self, model: Model) -> int:
        """Return the length of the model's longest reply so far, or a small minimum."""
        return max(self._max_usage.get(model.label, Usage()).output, _MIN_OUTPUT_TOKENS)

    def estimate_max_usd(self, request: ModelRequest, max_tokens: int) -> float:
        """Return an upper bound on the cost of `request`, informed by the earlier replies."""
        max_usage = self._max_usage.get(request.model.label, Usage())
        if request.model.label in self._models_ignoring_limit:
            max_tokens = max(max_tokens, max_usage.output)
        return estimate_max_cost_usd(request, max_tokens, max_usage.input) or 0.0

    def should_wait(self, request: ModelRequest) -> bool:
        """Return whether `request` should wait for another one to release its reservation.

        Until the first reply shows what requests cost, they are sent one at a time.
        """
        return self.request_count > 0 and (
            not self._max_usage
            or self.estimate_max_usd(request, request.max_tokens) > self.available_usd
        )

    async def wait_for_release(self, timeout_s: float | None = None) -> None:
        """Wait until a reservation is released, or until the timeout."""
        self._released.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._released.wait()

    @contextmanager
    def reserve_request(self, request: ModelRequest, max_tokens: int) -> Iterator[int]:
        """Reserve the maximum cost of one attempt, and yield the token limit that it may use.

        That is `max_tokens`, or else as many tokens as the available amount pays for.

        Raises:
            RunStopped: If the model has no price, or its longest reply so far would not fit.
        """
        require_price(request.model)
        cost_usd = self.estimate_max_usd(request, max_tokens)
        if cost_usd > self.available_usd:
            min_tokens = min(max_tokens, self.get_max_output_tokens(request.model))
            if self.estimate_max_usd(request, min_tokens) > self.available_usd:
                raise self.build_exhausted_error()
            input_usd = self.estimate_max_usd(request, 0)
            max_tokens = int(max_tokens * (self.available_usd - input_usd) / (cost_usd - input_usd))
            cost_usd = self.estimate_max_usd(request, max_tokens)
        self.request_count += 1
        self._request_reservations_usd += cost_usd
        try:
            yield max_tokens
        finally:
            self.request_count -= 1
            self._request_reservations_usd -= cost_usd
            if not self.request_count:
                self._request_reservations_usd = 0.0  # discards rounding errors
            self._released.set()

    def charge_reply(self, request: ModelRequest, reply: Reply) -> None:
        """Add the cost of a reply to the spend. Raise `RunStopped` if it is not fully known."""
        label = request.model.label
        self.spent_usd += reply.cost_usd or 0.0
        if reply.usage is None or reply.cost_usd is None:
            raise RunStopped(f"{label} reports no usage, so the budget cannot be kept.")
        if reply.is_cost_partial:
            raise RunStopped(f"{label} billed an item with no price, so the budget cannot be kept.")
        if reply.usage.output > get_max_tokens(request.provider, request.build_body()):
            self._models_ignoring_limit.add(label)
        previous = self._max_usage.get(label, Usage())
        self._max_usage[label] = Usage(
            max(previous.input, reply.usage.prompt), max(previous.output, reply.usage.output)
        )

    async def reserve_trial(self, key: object) -> None:
        """Reserve the highest cost that a trial has reported so far, until `release_trial(key)`.

        An app that reports its own usage does so after spending, so its first trial runs alone.
        """
        while (self._trial_reservations_usd or self.request_count) and (
            self._max_reported_usd is None or self._max_reported_usd > self.available_usd
        ):
            await self.wait_for_release()
        if (self._max_reported_usd or 0.0) > self.available_usd:
            raise self.build_exhausted_error()
        self._trial_reservations_usd[key] = self._max_reported_usd or 0.0

    def release_trial(self, key: object, has_succeeded: bool) -> None:
        """Release the reservation under `key`, if there is one."""
        self._trial_reservations_usd.pop(key, None)
        if has_succeeded and self._max_reported_usd is None:
            self._max_reported_usd = 0.0
        self._released.set()

    async def charge_reported(self, replies: list[Reply]) -> None:
        """Add the cost that one trial reported. Raise `RunStopped` if a price is unknown."""
        cost_usd = sum(reply.cost_usd or 0.0 for reply in replies)
        self.spent_usd += cost_usd
        self._max_reported_usd = max(self._max_reported_usd or 0.0, cost_usd)
        for reply in replies:
            if reply.cost_usd is None:
                raise _build_missing_price_error(reply.model or "the task's model")


def estimate_max_cost_usd(
    request: ModelRequest, max_tokens: int, min_input_tokens: int = 0
) -> float | None:
    """Return an upper bound on the cost of `request`, or None if its model has no price."""
    body, model = request.body, request.model
    if request.max_input_tokens is None:  # cached, since it parses any inline PDF
        request.max_input_tokens = estimate_max_input_tokens(body, model.name)
    input_tokens = request.max_input_tokens
    if not _HIDDEN_PROMPT_KEYS.isdisjoint(body):
        input_tokens += _HIDDEN_PROMPT_TOKENS
    if any(map(body.get, _SERVER_HISTORY_KEYS)):  # the server bills the earlier turns again
        usages = (reply.usage for reply in request.scope.calls.replies if reply.usage)
        input_tokens += max((usage.prompt + usage.output for usage in usages), default=0)
    input_tokens = max(input_tokens, min_input_tokens)
    output_tokens = max_tokens * (body["n"] if type(body.get("n")) is int else 1)
    if "cache_control" in str(body):
        usage = Usage(output=output_tokens, cache_write=input_tokens)
    else:
        usage = Usage(input_tokens, output_tokens)
    return model.compute_cost(usage, request.is_batched, get_price_tier(body))


def require_price(model: Model) -> None:
    """Raise `RunStopped` if the model has no price, which a budget needs."""
    if model.compute_cost(Usage(1, 1)) is None:
        raise _build_missing_price_error(model.label)


def _build_missing_price_error(label: str) -> RunStopped:
    return RunStopped(
        f"A budget needs a price for {label}. Give `price`, in USD per million tokens."
    )
