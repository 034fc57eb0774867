"""The pipeline of one run: its stages in order, and the event loop that they run on."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from contextlib import AsyncExitStack
from typing import Any, NamedTuple, Protocol, TypeVar

from evalkit._utils.telemetry import SpanFactory
from evalkit._utils.threads import get_background_loop, run_on_loop
from evalkit.errors import RunStopped
from evalkit.pipeline.batch_budget import BatchBudget
from evalkit.pipeline.batch_transport import BatchLedger
from evalkit.pipeline.budget import Budget
from evalkit.pipeline.outage import CircuitBreaker, OutageStatus
from evalkit.pipeline.rate_limiter import RateLimiter
from evalkit.pipeline.request import CallScope, ModelRequest, Stage, TrialState
from evalkit.pipeline.run_state import RunState
from evalkit.pipeline.stages.authorization import AuthorizationStage
from evalkit.pipeline.stages.batch import BatchStage
from evalkit.pipeline.stages.budget import BudgetStage
from evalkit.pipeline.stages.cache import CacheStage, ReplyCache
from evalkit.pipeline.stages.cost import CostStage
from evalkit.pipeline.stages.rate_limit import ByteSemaphore, RateLimitStage
from evalkit.pipeline.stages.recording import RecordingStage
from evalkit.pipeline.stages.retry import RetryStage
from evalkit.pipeline.stages.rewrite import RewriteStage
from evalkit.pipeline.stages.tracing import TracingStage
from evalkit.pipeline.stages.transcript import TranscriptStage
from evalkit.pipeline.stages.warmup import WarmupStage
from evalkit.providers.messages import Reply, Usage
from evalkit.providers.model import Model


class _Resource(Protocol):
    async def close(self) -> None: ...


ResultT = TypeVar("ResultT")
ResourceT = TypeVar("ResourceT", bound=_Resource)


class _Endpoint(NamedTuple):
    """The stages that keep state about one model on one server."""

    first_stage: Stage
    limiter: RateLimiter
    authorization: AuthorizationStage


class _EndpointRouter:
    """The stage that passes each request to its endpoint, whichever adapter it came from."""

    def __init__(self, create_endpoint: Callable[[Model], _Endpoint]) -> None:
        self.endpoints: dict[tuple[str, str], _Endpoint] = {}
        self._create_endpoint = create_endpoint

    async def send(self, request: ModelRequest) -> Reply:
        key = (request.model.name, await request.transport.prepare())
        if key not in self.endpoints:
            self.endpoints[key] = self._create_endpoint(request.model)
        return await self.endpoints[key].first_stage.send(request)


class Pipeline:
    """The one path of a run's model requests.

    The stages run on a private event loop that never runs user code, so they need no locks, and a
    blocked task cannot delay them. `send` must run on it, as through `call`.

    Args:
        run_id: Id of the run.
        concurrency: The user's limit on trials in progress, if any.
        cache: The reply cache, if it is on.
        budget: The spending limit, if any.
        ledger: The storage for batches, if the run uses them.
        outage_timeout_s: How long requests wait for an outage to end.
        intercepts_calls: Whether the calls of an app go through the pipeline too.

    Attributes:
        loop: The private event loop.
        state: What the stages share, such as the reason to stop and the unattributed cost.
        spans: Creates the run's OpenTelemetry spans.
        has_ended: Whether `end` was called.
    """

    def __init__(
        self,
        run_id: str,
        *,
        concurrency: int | None = None,
        cache: ReplyCache | None = None,
        budget: Budget | None = None,
        ledger: BatchLedger | None = None,
        outage_timeout_s: float = 0.0,
        intercepts_calls: bool = False,
    ) -> None:
        self.run_id = run_id
        self.concurrency = concurrency
        self.cache = cache
        self.budget = budget
        self.outage_timeout_s = outage_timeout_s
        self.intercepts_calls = intercepts_calls
        self.loop = get_background_loop("evalkit-pipeline")
        self.state = RunState(budget)
        self.spans = SpanFactory.from_run_id(run_id)
        self.has_ended = False
        self.ledger = ledger
        self._attachment_bytes = ByteSemaphore()
        self._resources: dict[Hashable, Any] = {}
        self._cleanups = AsyncExitStack()  # unwound on the private loop
        self._batch_budget = BatchBudget(budget) if budget and ledger else None
        if self._batch_budget:
            self._cleanups.callback(self._batch_budget.close)

        self._router = _EndpointRouter(self._create_endpoint)
        stage: Stage = self._router
        if self.spans.is_tracing_enabled:
            stage = TracingStage(stage, self.spans)
        stage = RecordingStage(CacheStage(stage, cache, self.state), self.state)
        self._first_stage = RewriteStage(TranscriptStage(stage))

    def _create_endpoint(self, model: Model) -> _Endpoint:
        """Build the stages for one model on one server, from the last to the first."""
        state = self.state
        breaker = CircuitBreaker(model.label, self.outage_timeout_s, self.concurrency)
        limiter = RateLimiter(state, breaker, self.concurrency, "claude" not in model.name)
        authorization = AuthorizationStage(CostStage(state), model, state)
        stage: Stage = RateLimitStage(authorization, limiter, self._attachment_bytes, state)
        if self.budget:
            stage = BudgetStage(stage, self.budget, state)
        retry = RetryStage(stage, limiter)
        stage = WarmupStage(retry)
        if self.ledger:
            stage = BatchStage(stage, retry.compute_delay_s, self.ledger, self._batch_budget, state)
            self._cleanups.callback(stage.close)
        model.compute_cost(Usage())  # loads the price table before any latency is being measured
        return _Endpoint(stage, limiter, authorization)

    async def send(self, request: ModelRequest) -> Reply:
        """Pass `request` through every stage, and return its reply.

        Raises:
            RequestError: If the request produced no reply.
            RunStopped: If the run cannot continue.
            CancelledError: If the request's scope is closed.
        """
        scope, task = request.scope, asyncio.current_task()
        assert task
        scope.pending_tasks[request] = task
        try:
            if scope.is_closed:  # checked second, so that `close_scope` cannot miss the request
                raise asyncio.CancelledError
            with scope.calls.pause():
                return await self._first_stage.send(request)
        except RunStopped as error:
            raise self.stop(error, scope.trial) from error.__cause__
        finally:
            del scope.pending_tasks[request]

    async def close_scope(self, scope: CallScope) -> None:
        """Cancel the scope's requests, and wait, on any loop, until they are accounted for."""
        scope.is_closed = True
        if scope.pending_tasks:
            await self.call(_cancel_requests(scope))

    async def call(self, coroutine: Coroutine[Any, Any, ResultT]) -> ResultT:
        """Run `coroutine` on the private loop, and return its result."""
        return await run_on_loop(coroutine, self.loop)

    def get_resource(self, key: Hashable, create: Callable[[], ResourceT]) -> ResourceT:
        """Return the resource under `key`, creating it on first use. It is closed with the run."""
        if key not in self._resources:
            self._resources[key] = create()
            self._cleanups.push_async_callback(self._resources[key].close)
        return self._resources[key]  # type: ignore[no-any-return]

    @property
    def outage(self) -> OutageStatus | None:
        """An outage that the run is waiting on, if any."""
        outages = [endpoint.limiter.breaker.outage for endpoint in self._list_endpoints()]
        return next(filter(None, outages), None)

    @property
    def forbidden_error(self) -> RunStopped | None:
        """The reason to stop the run, if a model has answered only with status 403."""
        errors = [endpoint.authorization.forbidden_error for endpoint in self._list_endpoints()]
        return next(filter(None, errors), None)

    def stop(self, error: RunStopped, trial: TrialState | None = None) -> RunStopped:
        """Send no more requests, invalidate `trial`, and return the first reason. Thread-safe."""
        if trial:
            trial.was_stopped = True
        if self.state.stop_error is None:
            self.state.stop_error = error
            for endpoint in self._list_endpoints():  # the queued requests then fail at once
                self.loop.call_soon_threadsafe(endpoint.limiter.admit_waiters)
        return self.state.stop_error

    def end(self) -> None:
        """Stop the run, also for any abandoned thread that is still running."""
        self.has_ended = True
        self.stop(RunStopped("The run has ended."))

    async def close(self) -> None:
        """Close the clients, servers and other resources of the run."""
        await self.call(self._cleanups.aclose())

    def _list_endpoints(self) -> list[_Endpoint]:
        """Return a snapshot of the endpoints, which any thread may read."""
        return list(self._router.endpoints.values())


async def _cancel_requests(scope: CallScope) -> None:
    if tasks := list(scope.pending_tasks.values()):
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
