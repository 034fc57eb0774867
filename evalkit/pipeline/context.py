"""The context of one trial, through which its task and scorers call models and blocking code."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from evalkit._utils.threads import ThreadPool, Worker
from evalkit.errors import TrialError
from evalkit.pipeline.call_log import CallLog
from evalkit.pipeline.core import Pipeline
from evalkit.pipeline.prompt_adapter import send_prompt
from evalkit.pipeline.request import CallScope, TrialState
from evalkit.providers.messages import Json, Reply, Request
from evalkit.providers.model import Model

ResultT = TypeVar("ResultT")

# Lets a Prompt that is called inside a user's function find its trial.
current_trial: ContextVar["TrialContext | None"] = ContextVar("evalkit_trial", default=None)
# Set when blocking calls must share one thread, as those between setup and teardown do.
pinned_worker: ContextVar[Worker | None] = ContextVar("evalkit_worker", default=None)

UNSEEN_CALLS = (
    "evalkit saw none of this trial's model calls, or not all. It sees those that a function makes "
    "through httpx or httpx2, and those that a command or a started server sends to its proxy."
)


class NoTranscript:
    """Raises when it is read. An empty list would pass for an agent that called no tool."""

    def _raise_error(self, *_: object) -> Any:
        raise TrialError(f"There is no transcript: {UNSEEN_CALLS}")

    __iter__ = __len__ = __getitem__ = __eq__ = __repr__ = _raise_error


class TrialContext:
    """The resources and the records of one trial.

    Attributes:
        pipeline: Sends the run's model requests.
        state: The trial's identity and flags.
        threads: The pool that runs blocking functions.
        loop: The event loop that runs the trial.
        spans: Creates the trial's OpenTelemetry spans.
        task_span: The span of the task's execution, if tracing is enabled.
        task_calls: The task's model calls and latency.
        side_calls: The model calls of the scorers and of a simulated user.
        hook_replies: The replies to the setup and teardown hooks.
        calls: The log that receives model calls now: `task_calls` or `side_calls`.
        transcript: The trial's turns, texts and tool calls.
        sees_tools: Whether `transcript` has every tool call, and not only a conversation's turns.
        sent_requests: Summaries of the app's requests, or None if the run does not need them.
        fixture: The return value of the setup hook.
    """

    def __init__(self, pipeline: Pipeline, state: TrialState, threads: ThreadPool) -> None:
        self.pipeline = pipeline
        self.state = state
        self.threads = threads
        self.loop = asyncio.get_running_loop()
        self.spans = pipeline.spans.with_trial_attributes(state.case_id, state.repetition)
        self.task_span: Any = None
        self.calls = self.task_calls = CallLog()
        self.side_calls = CallLog()
        self.hook_replies: list[Reply] = []
        self.transcript: list[Json] = []
        self.sees_tools = True
        self.sent_requests: list[Any] | None = None
        self.fixture: Any = None

    @property
    def replies(self) -> list[Reply]:
        """The replies to the task, the scorers and the hooks."""
        return self.task_calls.replies + self.side_calls.replies + self.hook_replies

    @property
    def paid_replies(self) -> list[Reply]:
        """The replies that came from neither the cache nor a recording."""
        return [reply for reply in self.replies if not reply.cached]

    @contextmanager
    def exclude_from_task(self) -> Iterator["TrialContext"]:
        """Yield a context whose calls count towards neither the task's cost nor its latency."""
        context = copy.copy(self)
        context.calls = self.side_calls
        with self.task_calls.pause():
            yield context

    def call(self, function: Callable[[], Any], is_async: bool) -> Awaitable[Any]:
        """Call a user's function, on a thread if it is blocking."""
        return function() if is_async else self._call_blocking(function)

    async def _call_blocking(self, function: Callable[[], Any]) -> Any:
        value = await (pinned_worker.get() or self.threads).call(function)
        return await value if inspect.isawaitable(value) else value

    def ask(
        self,
        model: Model,
        request: Request,
        parse: Callable[[Reply], ResultT],
        *,
        max_attempts: int = 1,
        batchable: bool = False,
    ) -> Awaitable[ResultT]:
        """Send `request` to `model`, and return the result of `parse` for its reply.

        The request is sent up to `max_attempts` times while `parse` raises `InvalidResponseError`.
        If it is `batchable`, a run with `batch` on sends it in a batch.
        """
        scope = CallScope(self.state, self.calls)
        return send_prompt(self.pipeline, scope, model, request, parse, max_attempts, batchable)

    async def add_reported_replies(self, replies: list[Reply]) -> None:
        """Count model calls that did not go through the pipeline, but that the app reported."""
        self.calls.replies += replies
        if replies and (budget := self.pipeline.budget):
            await self.pipeline.call(budget.charge_reported(replies))

    def log_score(
        self,
        name: str,
        value: float | None,
        passed: bool | None,
        error: BaseException | None = None,
    ) -> None:
        """Emit a score as an OpenTelemetry event, if a logger provider is registered."""
        if self.spans.is_logging_enabled:
            replies = self.task_calls.replies
            response_id = replies[-1].id if replies else None
            self.spans.log_evaluation(self.task_span, response_id, name, value, passed, error)
