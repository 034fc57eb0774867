"""The adapter for apps in any language: a loopback HTTP proxy in front of the model APIs.

An app's base URLs are `http://127.0.0.1:PORT/TOKEN/anthropic` and `.../TOKEN/openai`. The token is
unguessable, and identifies who is calling. This module imports aiohttp, so import it on first use.
"""

import asyncio
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
from aiohttp import web
from yarl import URL

from evalkit._utils.credentials import find_dotenv_files, read_dotenv_variables
from evalkit._utils.network import HttpClient, find_proxy, get_host
from evalkit._utils.redaction import format_error
from evalkit.errors import RunStopped
from evalkit.pipeline.app_requests import (
    CallRecorder,
    encode_body,
    is_billed_path,
    parse_model_call,
)
from evalkit.pipeline.failures import RequestError, RequestNotRecorded
from evalkit.pipeline.request import ModelRequest, Response
from evalkit.pipeline.streams import StreamRecorder, is_stream
from evalkit.providers.base import Provider
from evalkit.providers.registry import get_provider

# Returns the recorder for a request with these headers.
RecorderResolver = Callable[[Mapping[str, str]], CallRecorder]

_HOST = "127.0.0.1"
_PROVIDERS = {prefix: get_provider(prefix) for prefix in ("anthropic", "openai")}
_MAX_REQUEST_BYTES = 512 * 2**20
# These describe one connection, or the encoded bytes of a body, which the proxy decodes.
_UNFORWARDED_HEADERS = frozenset(
    {"host", "connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"}
    | {"proxy-authorization", "content-length", "content-encoding", "accept-encoding"}
)


class Proxy:
    """Forwards an app's requests to the configured providers. It runs on the pipeline's loop.

    Args:
        directory: The app's working directory, whose `.env` files may name the providers' URLs.
    """

    def __init__(self, directory: Path) -> None:
        self._base_urls = {
            prefix: _find_upstream_url(provider, directory).rstrip("/")
            for prefix, provider in _PROVIDERS.items()
        }
        self._resolvers: dict[str, RecorderResolver] = {}  # by token
        self._startup: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Start listening, unless the proxy already does."""
        self._startup = self._startup or asyncio.create_task(self._listen())
        await asyncio.shield(self._startup)

    async def _listen(self) -> None:
        self._clients = {prefix: HttpClient(url, {}) for prefix, url in self._base_urls.items()}
        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle_request)
        self._server = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        await self._server.setup()
        await web.TCPSite(self._server, _HOST, 0, backlog=1024).start()

    async def close(self) -> None:
        """Stop listening, and close every connection."""
        if self._startup:
            await self._startup
            await self._server.cleanup()
            for client in self._clients.values():
                await client.close()

    @contextmanager
    def issue_token(self, resolve: RecorderResolver) -> Iterator[dict[str, str]]:
        """Yield the environment variables that direct an app here, valid until the block exits."""
        token = secrets.token_hex(16)
        root_url = f"http://{_HOST}:{self._server.addresses[0][1]}/{token}"
        variables = {
            provider.url_variable: f"{root_url}/{prefix}" for prefix, provider in _PROVIDERS.items()
        }
        if find_proxy(root_url):  # an outbound proxy could not reach this machine's loopback
            exclusions = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
            variables |= dict.fromkeys(["no_proxy", "NO_PROXY"], f"{exclusions or _HOST},{_HOST}")
        self._resolvers[token] = resolve
        try:
            yield variables
        finally:
            del self._resolvers[token]

    async def _handle_request(self, incoming: web.Request) -> web.StreamResponse:
        """Send a model call through the pipeline, and any other request straight upstream."""
        token, prefix, path = [*incoming.raw_path.split("/", 3), "", ""][1:4]
        resolve = self._resolvers.get(token)
        if resolve is None or prefix not in self._base_urls or ".." in incoming.path.split("/"):
            return _build_error_response(404, "Unknown path, or expired proxy token.")
        base_url = self._base_urls[prefix]
        if prefix == "anthropic":  # some SDKs expect "/v1" in the base URL, and others in the path
            base_url, path = base_url.removesuffix("/v1") + "/v1", path.removeprefix("v1/")
        url, content = f"{base_url}/{path}", await incoming.read()
        transport = _ProxyTransport(self._clients[prefix], incoming, url, content)
        is_post = incoming.method == "POST"
        try:
            if is_post and (call := parse_model_call(url, content)):
                recorder = resolve(transport.headers)
                request = recorder.build_request(call, transport.headers, transport)
                if (reply := await recorder.pipeline.send(request)).cached:
                    media_type, text = reply.wire
                    return web.Response(body=text.encode("latin-1"), content_type=media_type)
            else:
                if is_post and is_billed_path(url):
                    resolve(transport.headers).record_unpriced_call(url)
                await transport.forward(content, None)
        except (RunStopped, RequestNotRecorded) as error:
            return transport.stream or _build_error_response(402, format_error(error))
        except RequestError as error:
            return transport.response or _build_error_response(502, format_error(error))
        assert transport.response
        return transport.response


class _ProxyTransport:
    """Forwards one incoming request to `url`.

    Attributes:
        headers: The headers that are forwarded, with lowercase names.
        response: The last attempt's response for the app, or None if the attempt got none.
        stream: The same response, if it is a stream that the app is already receiving.
    """

    def __init__(self, client: HttpClient, incoming: web.Request, url: str, content: bytes) -> None:
        self.headers = _filter_headers(incoming.headers)
        self.response: web.StreamResponse | None = None
        self.stream: web.StreamResponse | None = None
        self._client = client
        self._incoming = incoming
        self._url = url
        self._content = content

    async def prepare(self) -> str:
        return get_host(self._url)

    async def send(self, request: ModelRequest) -> Response:
        return await self.forward(encode_body(request, self._content), request)

    async def forward(self, content: bytes, request: ModelRequest | None) -> Response:
        """Make one attempt. Only a stream is forwarded to the app at once."""
        self.response = None
        try:
            async with self._client.request(
                self._incoming.method,
                URL(self._url, encoded=True),
                data=content or None,
                headers=self.headers,
            ) as upstream:
                status, headers = upstream.status, _filter_headers(upstream.headers)
                if is_stream(status, headers):
                    self.response = self.stream = web.StreamResponse(status=status, headers=headers)
                    recorder = StreamRecorder(request, status, headers)
                    return await self._forward_stream(upstream, self.stream, recorder)
                body = await upstream.read()
        except self._client.errors as error:
            if self.stream and self._incoming.transport:
                self._incoming.transport.close()  # the app must not take the stream for complete
            raise RequestError.from_exception(get_host(self._url), error) from None
        self.response = web.Response(status=status, headers=headers, body=body)
        return Response(status, headers, body)

    async def _forward_stream(
        self, upstream: aiohttp.ClientResponse, stream: web.StreamResponse, recorder: StreamRecorder
    ) -> Response:
        """Copy a stream to the app, and return as much of it as arrived before the app left."""
        with suppress(asyncio.CancelledError, ConnectionResetError):
            await stream.prepare(self._incoming)
            async for chunk in upstream.content.iter_any():
                await stream.write(recorder.feed(chunk))
            await stream.write(recorder.get_remainder())
            return recorder.build_response(was_abandoned=False)
        return recorder.build_response(was_abandoned=True)


def _find_upstream_url(provider: Provider, directory: Path) -> str:
    """Return the base URL that an app in `directory` would use without the proxy.

    Raises:
        RunStopped: If its `.env` files disagree. A guess could send its key to the wrong server.
    """
    name = provider.url_variable
    if url := os.environ.get(name):
        return url
    variables = {
        str(path): dict(read_dotenv_variables(path)) for path in find_dotenv_files(directory)
    }
    urls = {path: values[name] for path, values in variables.items() if name in values}
    if len(set(urls.values())) > 1:
        raise RunStopped(f"{name} differs between {', '.join(urls)}. Export the value to use.")
    return next(iter(urls.values()), str(provider.default_url))


def _filter_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the end-to-end headers, with lowercase names."""
    pairs = ((name.lower(), value) for name, value in headers.items())
    return {name: value for name, value in pairs if name not in _UNFORWARDED_HEADERS}


def _build_error_response(status: int, message: str) -> web.Response:
    """Build an error that both vendors' SDKs parse. Only a 502 invites a retry."""
    body = {"type": "error", "error": {"type": "evalkit_error", "message": message}}
    return web.json_response(body, status=status)
