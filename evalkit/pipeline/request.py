"""A model request as the stages see it, and the interfaces of a stage and a transport."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from evalkit.cases.attachment import Attachment
from evalkit.pipeline.call_log import CallLog
from evalkit.pipeline.exchanges import ExchangeLog
from evalkit.pipeline.failures import RequestError
from evalkit.providers.base import Provider
from evalkit.providers.messages import Json, Reply
from evalkit.providers.model import Model

DEFAULT_MAX_TOKENS = 8192


class Policy(NamedTuple):
    """The intended differences between evalkit's own requests and an app's.

    Attributes:
        handles_all_failures: Whether every transient failure is retried, and a configuration
            error, such as a 404, stops the run. If False, only rate limits and outages are
            retried, and other failures reach the caller as they would in production.
        replays_responses: Whether the caller parses the HTTP response itself. Its bytes are then
            cached, and the pipeline writes the transcript. If False, the caller receives a `Reply`,
            and caches it only after validating it.
        has_uniform_requests: Whether the requests are alike. One is then sent first to fill the
            provider's prompt cache, and rising latency is taken to mean that the server queues.
        is_traced: Whether each request gets an OpenTelemetry span. An app's SDK creates its own.
    """

    handles_all_failures: bool
    replays_responses: bool
    has_uniform_requests: bool
    is_traced: bool


PROMPT_POLICY = Policy(
    handles_all_failures=True, replays_responses=False, has_uniform_requests=True, is_traced=True
)
APP_POLICY = Policy(
    handles_all_failures=False, replays_responses=True, has_uniform_requests=False, is_traced=False
)


@dataclass(slots=True)
class TrialState:
    """The identity of a trial, and the flags that its requests set.

    Attributes:
        case_id: Id of the case.
        repetition: Number of the trial within its case, from 1.
        reads_cache: Whether its requests may be answered from the cache.
        exchange_log: Records its requests and replays earlier ones, if the command is the gate's.
        sample_keys: The cache keys that its requests have used.
        was_stopped: Whether the run stopped during it, so that its output is not a result.
        must_repeat: Whether it must be discarded and executed again, without the cache.
        has_unseen_calls: Whether it may have caused a model call that belongs to no trial.
        has_unpriced_calls: Whether its cost omits a call, such as an abandoned stream.
    """

    case_id: str
    repetition: int
    reads_cache: bool = True
    exchange_log: ExchangeLog | None = None
    sample_keys: set[str] = field(default_factory=set)
    was_stopped: bool = False
    must_repeat: bool = False
    has_unseen_calls: bool = False
    has_unpriced_calls: bool = False


@dataclass(eq=False, slots=True)
class CallScope:
    """The destination of the requests that one function call, command or prompt makes.

    Attributes:
        trial: The trial that the requests belong to.
        calls: The log that receives their replies.
        transcript: The list that receives an app's texts and tool calls, if there is one.
        on_request: Called with each request before any other stage. It may modify the request.
        is_closed: Whether the call has ended. Further requests are then cancelled.
        last_failure: The last provider failure that reached the app, unless a reply followed it.
        model_names: The models that were requested, and those that replied.
        pending_tasks: The task of each request in progress.
        entry_counts: Number of transcript entries of each request, in the order of the requests.
        open_tool_calls: The transcript entries of the tool calls that have no result yet, by id.
    """

    trial: TrialState
    calls: CallLog
    transcript: list[Json] | None = None
    on_request: Callable[["ModelRequest"], None] | None = None
    is_closed: bool = False
    last_failure: RequestError | None = None
    model_names: set[str | None] = field(default_factory=set)
    pending_tasks: dict["ModelRequest", asyncio.Task[Any]] = field(default_factory=dict)
    entry_counts: list[int] = field(default_factory=list)
    open_tool_calls: dict[str, Json] = field(default_factory=dict)


class Response(NamedTuple):
    """An HTTP response.

    Attributes:
        status: The status code.
        headers: The headers, with lowercase names.
        content: The decompressed body.
        app_content: The body as the app received it, if evalkit removed a part of it.
        was_abandoned: Whether the app stopped reading, so that `content` may be incomplete.
    """

    status: int
    headers: Mapping[str, str]
    content: bytes
    app_content: bytes | None = None
    was_abandoned: bool = False


class Transport(Protocol):
    """Sends requests over HTTP. Each adapter supplies one."""

    async def prepare(self) -> str:
        """Finish any slow initialization, and return the server's host and port."""

    async def send(self, request: "ModelRequest") -> Response:
        """Make one attempt at `request`. Raise `RequestError` if no response arrives."""


@dataclass(eq=False, slots=True)
class ModelRequest:
    """One request to one model, on its way through the stages.

    Attributes:
        model: The model, with its price.
        provider: The API whose format `body` has.
        body: The JSON body, as the caller wrote it.
        cache_namespace: The part of the cache key that identifies the server.
        options: The "headers" and the query "params" that may affect the reply, and a "timeout".
        policy: How the stages treat the request.
        scope: The trial and the log that the request belongs to.
        transport: Sends each attempt.
        attachments: The files that `body` refers to.
        has_default_max_tokens: Whether evalkit chose the token limit in `body`, and may omit it.
        batch_suffix: Appended to the cache key to form the request's id in a batch. None if the
            request must not be batched.
        cache_key: Set by the cache stage. A request that already has one bypasses the cache.
        max_input_tokens: Upper bound on the tokens in `body`, once a budget has needed it.
        was_rewritten: Whether `scope.on_request` modified `body`.
        overrides: Fields that replace those of `body` in the current attempt. None removes one.
        rejected_fields: Fields that evalkit must not add, because the server rejects them.
        attempt_count: Number of failed attempts, excluding probes during an outage.
        response_headers: The headers of the last response.
        is_batched: Whether the current attempt goes into a batch.
        is_sending: Whether an attempt is in the transport.
        has_started_streaming: Whether the app is receiving a stream, which rules out a retry.
    """

    model: Model
    provider: Provider
    body: Json
    cache_namespace: str | None
    options: Json
    policy: Policy
    scope: CallScope
    transport: Transport
    attachments: Sequence[Attachment] = ()
    has_default_max_tokens: bool = False
    batch_suffix: str | None = None
    cache_key: str = ""
    max_input_tokens: int | None = None
    was_rewritten: bool = False
    overrides: Json = field(default_factory=dict)
    rejected_fields: frozenset[str] = frozenset()
    attempt_count: int = 0
    response_headers: Mapping[str, str] = field(default_factory=dict)
    is_batched: bool = False
    is_sending: bool = False
    has_started_streaming: bool = False

    @property
    def max_tokens_keys(self) -> list[str]:
        """The keys under which `body` has a limit on output tokens."""
        return [key for key in self.provider.max_tokens_keys if type(self.body.get(key)) is int]

    @property
    def max_tokens(self) -> int:
        """The caller's limit on output tokens, or the default if it gave none."""
        return get_max_tokens(self.provider, self.body)

    def build_body(self) -> Json:
        """Return a copy of `body` with the current attempt's `overrides` applied."""
        body = self.body | self.overrides
        for key, value in self.overrides.items():
            if value is None:
                del body[key]
        return body


def get_max_tokens(provider: Provider, body: Json) -> int:
    """Return the limit on output tokens in `body`, or the default if it has none."""
    for key in provider.max_tokens_keys:
        if type(limit := body.get(key)) is int:
            return limit
    return DEFAULT_MAX_TOKENS


class Stage(Protocol):
    """One step of the pipeline. It does its own job, and calls the next stage."""

    async def send(self, request: ModelRequest) -> Reply:
        """Return the reply to `request`.

        Raises:
            RequestError: If the request produced no reply.
            RunStopped: If the run cannot continue.
        """
