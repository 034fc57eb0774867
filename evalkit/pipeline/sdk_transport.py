"""The transport of evalkit's own requests through an SDK, with its retries and spans off."""

import asyncio
import importlib
import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import quote

from evalkit._utils.network import get_host
from evalkit._utils.redaction import format_error, register_secrets
from evalkit._utils.threads import ThreadPool, run_on_loop
from evalkit.errors import RunStopped
from evalkit.pipeline.failures import RequestError
from evalkit.pipeline.request import ModelRequest, Response, get_max_tokens
from evalkit.providers.media import inline_attachments
from evalkit.providers.messages import Json
from evalkit.providers.model import Model

RUN_HEADER = "X-Evalkit-Run-Id"

# Ten minutes of output, by the Anthropic SDK's estimate. An idle connection may not last longer.
_MAX_UNSTREAMED_TOKENS = 21_333


def build_final_body(request: ModelRequest) -> Json:
    """Return the body of the current attempt, with its attachments, streamed if it may be long."""
    provider, body = request.provider, request.build_body()
    if request.attachments:
        body = inline_attachments(body)
    is_streamed = (
        body.pop("stream", False) or get_max_tokens(provider, body) > _MAX_UNSTREAMED_TOKENS
    )
    if is_streamed and not request.is_batched:
        body = provider.enable_streaming(body)
    return provider.finalize_body(body)


def read_api_key(model: Model) -> str | None:
    """Return the model's API key from the environment. Register one with an unusual name."""
    key = os.environ.get(model.key_variable or "", "").strip() or None
    if model.api_key_env:
        register_secrets(key)
    return key


class SdkTransport:
    """The client of one model, which is created on first use: a cached run imports no SDK.

    A client that the user supplied is user code, so it never runs on the pipeline's event loop. An
    async one runs on the loop that created this transport, and a blocking one on threads.

    Attributes:
        client: The SDK client, once `prepare` has returned.
    """

    def __init__(self, model: Model, run_id: str, thread_count: int) -> None:
        self.client: Any = None
        self._model = model
        self._run_id = run_id
        self._caller_loop = asyncio.get_running_loop()
        self._threads = ThreadPool(thread_count)
        self._import_task: asyncio.Task[Any] | None = None
        self._has_succeeded = False

    async def prepare(self) -> str:
        """Import the SDK, create the client, and return its host and port."""
        if self._import_task is None:
            # The import takes a second, which would add to other requests' latency on the loop.
            importing = asyncio.to_thread(_import_sdk, self._model.provider.sdk)
            self._import_task = asyncio.create_task(importing)
        self._sdk = await asyncio.shield(self._import_task)
        if self.client is None:
            self._configure_client()
        return self._host

    async def close(self) -> None:
        """Close the client, unless it is the user's. Call this on the pipeline's loop."""
        self._threads.close()
        if self.client and self._model.client is None:
            await self.client.close()

    async def send(self, request: ModelRequest) -> Response:
        """POST `request`. The timeout applies to each read, so a stream may take longer."""
        post = partial(self._post, body=build_final_body(request), options=request.options)
        response = await self.call(post)
        return Response(response.status_code, dict(response.headers.items()), response.content)

    async def call(self, method: Callable[[], Any]) -> Any:
        """Make one attempt at a method of the client, and return its result.

        Raises:
            RequestError: If the server responds with an error, or not at all.
            RunStopped: If the client is misconfigured.
        """
        try:
            if self._model.client is None:
                result = await method()
            elif inspect.iscoroutinefunction(self.client.post):
                result = await run_on_loop(_await_result(method), self._caller_loop)
            else:
                result = await self._threads.call(method)
        except self._sdk.APIStatusError as error:
            response = error.response
            raise RequestError.from_response(
                self._model.label, response.status_code, response.headers, response.content
            ) from None
        except self._sdk.APIConnectionError as error:
            raise RequestError.from_exception(self._host, error.__cause__ or error) from None
        except (TypeError, ValueError):  # only this request could not be encoded
            raise
        except Exception as error:  # a cloud's client looks for credentials on first use
            if self._has_succeeded and not _is_credentials_error(error):
                raise
            raise self._build_configuration_error(error) from error
        self._has_succeeded = True
        return result

    def _configure_client(self) -> None:
        model = self._model
        client = model.client or self._create_client()
        options: Json = {"max_retries": 0, "default_headers": {RUN_HEADER: quote(self._run_id)}}
        if "open_telemetry" in inspect.signature(client.with_options).parameters:
            options["open_telemetry"] = False  # a second span would count the tokens twice
        client = client.with_options(**options)
        if model.client:
            key_names = ("api_key", "auth_token", "access_token")
            register_secrets(*(getattr(client, name, None) for name in key_names))
        self._post = partial(
            client.post, model.provider.path, cast_to=_import_sdk("httpx2").Response
        )
        self._host = get_host(str(client.base_url))
        self.client = client

    def _create_client(self) -> Any:
        model = self._model
        key = read_api_key(model)
        missing_key_error = RunStopped(
            f"No credentials for {model.label}. Set {model.key_variable}."
        )
        if key is None and model.api_key_env:
            raise missing_key_error
        http_client = self._sdk.DefaultAioHttpClient()
        try:
            return model.provider.create_client(self._sdk, key, model.url, http_client=http_client)
        except Exception as error:  # such as a cloud's missing region
            if _is_credentials_error(error):
                raise missing_key_error from error
            raise self._build_configuration_error(error) from error

    def _build_configuration_error(self, error: Exception) -> RunStopped:
        return RunStopped(
            f"The client for {self._model.label} is not set up. {format_error(error)}"
        )


async def _await_result(method: Callable[[], Any]) -> Any:
    return await method()


def _import_sdk(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise RunStopped(f"{error}. Install evalkit with its [{name}] extra.") from error


def _is_credentials_error(error: Exception) -> bool:
    """Match by name, because each SDK and each cloud's library has a class of its own."""
    return any("Credential" in base.__name__ for base in type(error).__mro__)
