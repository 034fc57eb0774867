"""The stage that answers a request with the reply that the same request got before."""

from dataclasses import dataclass
from typing import Any, Protocol

from evalkit._utils.redaction import is_free_of_secrets
from evalkit._utils.text import compute_digest
from evalkit.pipeline.failures import RequestError
from evalkit.pipeline.request import ModelRequest, Stage, TrialState
from evalkit.pipeline.run_state import RunState
from evalkit.providers.messages import Json, Reply
from evalkit.providers.request_bodies import iter_property_orders

_MESSAGE_KEYS = frozenset({"messages", "input", "system"})


class ReplyCache(Protocol):
    """Storage for replies, which any thread may use."""

    def get(self, key: str) -> Reply | None:
        """Return the reply under `key`, or None."""

    def put(self, key: str, reply: Reply) -> None:
        """Store `reply` under `key`."""


@dataclass
class CacheStage:
    """Assigns each request its key, and serves it from `cache` if there is one."""

    next_stage: Stage
    cache: ReplyCache | None
    state: RunState

    async def send(self, request: ModelRequest) -> Reply:
        """Return the cached reply to `request`, or else send it."""
        trial = request.scope.trial
        if request.cache_key:
            return await self.next_stage.send(request)
        request.cache_key = compute_cache_key(
            request.cache_namespace, request.body, request.options, trial
        )
        if self.cache and trial.reads_cache and (reply := self.cache.get(request.cache_key)):
            return account_for_stored_reply(request, reply, self.state)
        try:
            reply = await self.next_stage.send(request)
        except BaseException as error:
            trial.sample_keys.discard(request.cache_key)  # the app's retry is the same sample
            is_rejected = isinstance(error, RequestError) and not error.is_transient
            if is_rejected and _refers_to_cached_reply(request):
                trial.must_repeat = True  # the server may no longer have that reply
            raise
        if self.cache and reply.wire and not has_fragmented_secret(request, reply):
            self.cache.put(request.cache_key, reply)
        return reply


def account_for_stored_reply(request: ModelRequest, reply: Reply, state: RunState) -> Reply:
    """Add a cached or recorded reply to the request's trial, at any declared price. Return it."""
    state.answered_models.add(request.model.label)
    if request.model.price:
        request.model.add_cost(reply)
    request.scope.calls.replies.append(reply)
    return reply


def compute_cache_key(server: str | None, body: Json, options: Json, trial: TrialState) -> str:
    """Return the key of a request, and add it to `trial.sample_keys`.

    A trial that repeats a request gets another sample, under another key. The order of JSON keys
    is ignored, except among a schema's properties, which a model writes in that order. A submitted
    batch is found again by these keys, so a change to them would submit it twice.
    """
    parts = [server, body, trial.case_id, trial.repetition]
    if "headers" in options or "params" in options:
        parts += [options.get("headers"), options.get("params")]
    digest = compute_digest(parts, 40)
    fields = [body[name] for name in sorted(body.keys() - _MESSAGE_KEYS)]
    property_orders = list(iter_property_orders(fields))
    suffix = f"-{compute_digest(property_orders, 8)}" if property_orders else ""
    key, sample_number = digest + suffix, 1
    while key in trial.sample_keys:
        sample_number += 1
        key = f"{digest}_{sample_number}{suffix}"
    trial.sample_keys.add(key)
    return key


def _refers_to_cached_reply(request: ModelRequest) -> bool:
    """Return whether `request` contains the id of a reply that came from the cache."""
    cached_ids = [reply.id for reply in request.scope.calls.replies if reply.cached and reply.id]
    return any(repr(reply_id) in str(request.body) for reply_id in cached_ids)


def has_fragmented_secret(request: ModelRequest, reply: Reply) -> bool:
    """Return whether a stream has a credential, which a search would see only in fragments."""
    if not request.has_started_streaming:
        return False
    media_type, content = reply.wire
    if "json" in media_type:
        return False
    fragments: dict[tuple[Any, ...], list[str]] = {}
    _collect_fragments(
        list(request.provider.parse_events(content.encode("latin-1"))), (), fragments
    )
    return not is_free_of_secrets("\n".join(map("".join, fragments.values())))


def _collect_fragments(
    value: Any, path: tuple[Any, ...], fragments: dict[tuple[Any, ...], list[str]]
) -> None:
    """Group all strings by their path within an event, since servers add fields of their own."""
    if isinstance(value, list):
        for item in value:
            _collect_fragments(item, path, fragments)
    elif isinstance(value, dict):
        index = str(value.get("index"))  # the fragments of several choices are interleaved
        for key, item in value.items():
            _collect_fragments(item, (path, index, key), fragments)
    elif isinstance(value, str):
        fragments.setdefault(path, []).append(value)
