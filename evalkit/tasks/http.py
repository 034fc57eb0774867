"""The task that sends each case to an app over HTTP."""

import asyncio
import os
import string
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from evalkit._utils.network import HttpClient, get_host
from evalkit._utils.redaction import register_secrets
from evalkit.errors import ConfigError, RunStopped, TrialError
from evalkit.pipeline.app_requests import CallRecorder
from evalkit.pipeline.core import Pipeline
from evalkit.pipeline.failures import MAX_ATTEMPTS, compute_retry_delay_s
from evalkit.pipeline.sdk_transport import RUN_HEADER
from evalkit.tasks.app_server import AppServer
from evalkit.tasks.external import ExternalTask, format_excerpt, limit_call_duration
from evalkit.tasks.subprocesses import (
    READ_CHUNK_BYTES,
    parse_argv,
    resolve_executable,
    validate_reply_size,
)

_AUTHENTICATION_STATUS_CODES = (401, 407)
_RETRY_STATUS_CODES = (429, 503)  # any other failure may follow a side effect
_CREDENTIAL_HEADER_SUFFIXES = ("authorization", "key", "token", "cookie")


class Http(ExternalTask):
    """A task that POSTs each case to a URL as a JSON object.

    The object has the case's `columns`, and `prompt`, `model` and `fixture` if the suite has them.
    The reply is text, any JSON, or `{"output": ..., "usage": ..., "model": ...}`. Only the statuses
    429 and 503 are retried, and redirects are not followed.

    Args:
        url: The endpoint, starting with http:// or https://.
        start_command: The program and arguments that start the server, such as
            `["bin/rails", "server"]`. evalkit then starts it for each run, with its model calls
            directed through evalkit's proxy, and stops it afterwards. Default: the server is
            already running, and evalkit knows only the usage that it reports.
        cwd: Working directory of `start_command`. Default: the current directory.
        headers: Request headers. A value may refer to environment variables, as in
            `"Bearer ${APP_TOKEN}"`. A header that holds a credential must do so.
        columns: The columns to send.
        output: Dotted path to the output in a JSON reply, such as "data.0.text".
            Default: the key "output" if the reply has it, or else the whole reply.
        price: USD per million tokens, such as `{"input": 1, "output": 5}`, for every model
            that the app calls or reports. Default: each model's published price.

    Attributes:
        url: The endpoint.
        start_command: The command that starts the server, or None.
        cwd: Its absolute working directory.
        headers: The request headers, with their variables unexpanded.
        columns: Normalized names of the columns that are sent.
        output: The path to the output, or None.
        price: The price override, or None.

    Raises:
        ConfigError: If `url` is not an HTTP or HTTPS URL, or `start_command` is a string.

    Examples:
        >>> ek.Http("http://localhost:3000/answer", columns=["input", "locale"], output="data.text")
        Http('http://localhost:3000/answer')
    """

    kind = "http"

    def __init__(
        self,
        url: str,
        *,
        start_command: Sequence[str | Path] | None = None,
        cwd: str | Path | None = None,
        headers: Mapping[str, str] | None = None,
        columns: Sequence[str] = ("input",),
        output: str | None = None,
        price: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(columns, output, price)
        if urlsplit(url).scheme not in ("http", "https"):
            raise ConfigError("The task's URL must start with http:// or https://.")
        self.url = url
        self.start_command = None if start_command is None else parse_argv(start_command)
        self.cwd = Path(cwd or ".").resolve()
        self.exposes_calls = self.start_command is not None
        self.supports_executor = self.start_command is None  # the workers would share one port
        self.headers = dict(headers or {})

    def __repr__(self) -> str:
        parts = urlsplit(self.url)  # the user info and the query may hold credentials
        return f"Http('{parts.scheme}://{get_host(self.url)}{parts.path}')"

    def get_fingerprint_data(self) -> Any:
        """Return the input of the task's fingerprint.

        Returns:
            The URL's path without its host, the columns, the output path, the prompt and the model.
        """
        return [urlsplit(self.url).path, self.columns, self.output, self.prompt, self.model]

    def _validate_environment(self) -> None:
        self._resolve_headers()
        if self.start_command:
            resolve_executable(self.start_command[0], self.cwd)

    def _resolve_headers(self) -> dict[str, str]:
        """Expand the environment variables in the headers, and register them for redaction.

        Raises:
            ConfigError: If a variable is unset, or a credential header has a literal value.
        """
        headers = {}
        for name, value in self.headers.items():
            template = string.Template(value)
            variables = {key: os.environ.get(key, "").strip() for key in template.get_identifiers()}
            for key, variable_value in variables.items():
                if not variable_value:
                    raise ConfigError(f"The {name} header needs the environment variable {key}.")
            if not variables and name.lower().endswith(_CREDENTIAL_HEADER_SUFFIXES):
                raise ConfigError(f"Give the {name} header as a variable, such as ${{APP_TOKEN}}.")
            register_secrets(*variables.values())
            headers[name] = template.safe_substitute(variables)
        return headers

    def _create_client(self, run_id: str) -> HttpClient:
        default_headers = {"Content-Type": "application/json", RUN_HEADER: quote(run_id)}
        return HttpClient(self.url, default_headers | self._resolve_headers())

    async def _send_payload(self, payload: bytes, recorder: CallRecorder) -> bytes:
        """POST the payload, once the task's server is ready for it if evalkit starts that."""
        if self.start_command is None:
            async with limit_call_duration():
                return await self._post_with_retry(payload, {}, recorder)
        pipeline = recorder.pipeline
        create = partial(AppServer, self.start_command, self.cwd, self.url, pipeline, self.price)
        server = pipeline.get_resource((self, AppServer), create)
        async with server.serve_trial(recorder) as traceparent, limit_call_duration():
            return await self._post_with_retry(payload, {"traceparent": traceparent}, recorder)

    async def _post_with_retry(
        self, payload: bytes, headers: dict[str, str], recorder: CallRecorder
    ) -> bytes:
        """POST the payload, with retries after a 429 or 503, and return the response body."""
        calls = recorder.scope.calls
        for attempt in range(1, MAX_ATTEMPTS + 1):
            response, body = await self._post_once(payload, headers, recorder.pipeline)
            if response.status < 300:
                return body
            if response.status not in _RETRY_STATUS_CODES or attempt == MAX_ATTEMPTS:
                break
            calls.retries += 1
            with calls.pause():  # the delay counts towards neither the latency nor the timeout
                await asyncio.sleep(compute_retry_delay_s(response.headers, attempt))
        excerpt = format_excerpt(body.decode(errors="replace"))
        message = f"{self!r} answered {response.status}: {excerpt}"
        if response.status in _AUTHENTICATION_STATUS_CODES:
            raise RunStopped(message)
        raise TrialError(message)

    async def _post_once(
        self, payload: bytes, headers: dict[str, str], pipeline: Pipeline
    ) -> tuple[Any, bytes]:
        """Send one request through the run's client, and return the response and its body.

        Raises:
            RunStopped: If no connection can be made.
            TrialError: If the body exceeds the size limit.
        """
        import aiohttp

        client = pipeline.get_resource(self, lambda: self._create_client(pipeline.run_id))
        body = bytearray()
        try:
            async with client.request("POST", self.url, data=payload, headers=headers) as response:
                while chunk := await response.content.read(READ_CHUNK_BYTES):
                    body += chunk
                    validate_reply_size(body)
        except (aiohttp.ClientProxyConnectionError, aiohttp.ClientHttpProxyError) as error:
            reason = getattr(error, "status", None) or getattr(error, "strerror", "")
            raise RunStopped(
                f"{self!r} cannot be reached through the environment's proxy: {reason}. "
                "List its host in NO_PROXY to bypass the proxy."
            ) from None
        except aiohttp.ClientConnectorError as error:
            raise RunStopped(f"{self!r} cannot be reached: {error.strerror}.") from None
        return response, bytes(body)
