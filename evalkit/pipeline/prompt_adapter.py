"""The adapter for evalkit's own requests: those of a `Prompt`, a judge or a simulated user."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from evalkit.pipeline.core import Pipeline
from evalkit.pipeline.direct_transport import DirectTransport, needs_sdk
from evalkit.pipeline.request import PROMPT_POLICY, CallScope, ModelRequest, get_max_tokens
from evalkit.pipeline.sdk_transport import SdkTransport
from evalkit.providers.answers import InvalidResponseError, extract_answer
from evalkit.providers.messages import Json, Reply, Request
from evalkit.providers.model import Model

ResultT = TypeVar("ResultT")

_DEFAULT_CLIENT_THREADS = 64


def encode_prompt(model: Model, prompt: Request) -> tuple[Json, Json]:
    """Return a request's body, and the options that the SDK's `create` takes from `params`."""
    if not prompt.params:
        return model.provider.encode_request(model.name, prompt), {}
    params, headers = dict(prompt.params), {}
    for name, header_name in model.provider.header_params.items():
        value = params.pop(name, None)
        headers[header_name] = ",".join(value) if isinstance(value, list | tuple) else value
    headers |= params.pop("extra_headers", None) or {}
    options = {
        "headers": {name: str(value) for name, value in headers.items() if value not in (None, "")},
        "params": params.pop("extra_query", None),
        "timeout": params.pop("timeout", None),
    }
    params |= params.pop("extra_body", None) or {}
    body = model.provider.encode_request(model.name, replace(prompt, params=params))
    return body, {name: value for name, value in options.items() if value}


async def send_prompt(
    pipeline: Pipeline,
    scope: CallScope,
    model: Model,
    prompt: Request,
    parse: Callable[[Reply], ResultT],
    max_attempts: int,
    batchable: bool,
) -> ResultT:
    """Send `prompt`, and return its parsed reply. A reply is cached only if `parse` accepts it.

    Raises:
        InvalidResponseError: If `max_attempts` replies in a row were invalid.
    """
    request = _build_request(pipeline, scope, model, prompt)
    remaining_attempts = max_attempts - 1
    while True:
        if batchable and not prompt.tools:
            request.batch_suffix = f"-{remaining_attempts}"
        try:
            with scope.calls.pause():
                reply = await pipeline.call(pipeline.send(request))
        except asyncio.CancelledError:
            await pipeline.close_scope(scope)
            raise
        try:
            result = parse(extract_answer(reply, model.provider, prompt.schema))
        except InvalidResponseError:
            if reply.cached:  # an earlier version of evalkit accepted it
                scope.calls.replies.remove(reply)
                continue
            if not remaining_attempts:
                raise
            remaining_attempts -= 1
            scope.calls.retries += 1
        else:
            if pipeline.cache and not reply.cached:
                pipeline.cache.put(request.cache_key, reply)
            return result


def _build_request(
    pipeline: Pipeline, scope: CallScope, model: Model, prompt: Request
) -> ModelRequest:
    """Encode `prompt`, and pair it with the run's transport for its model."""
    body, options = encode_prompt(model, prompt)
    uses_sdk_features = bool(options or pipeline.ledger)
    model_key = (model.label, model.provider, model.base_url, id(model.client), model.api_key_env)
    transport = pipeline.get_resource(
        (model_key, uses_sdk_features),
        lambda: _create_transport(pipeline, model, uses_sdk_features),
    )
    request = ModelRequest(
        model, model.provider, body, model.server, options, PROMPT_POLICY, scope, transport
    )
    request.attachments = prompt.attachments
    if prompt.max_tokens_is_default:  # unless `params` has replaced it
        request.has_default_max_tokens = get_max_tokens(model.provider, body) == prompt.max_tokens
    return request


def _create_transport(
    pipeline: Pipeline, model: Model, uses_sdk_features: bool
) -> SdkTransport | DirectTransport:
    if uses_sdk_features or needs_sdk(model):
        return SdkTransport(model, pipeline.run_id, pipeline.concurrency or _DEFAULT_CLIENT_THREADS)
    return DirectTransport(model, pipeline.run_id)
