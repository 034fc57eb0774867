"""The transport of the in-process hook: the app's own HTTP client, on the app's own thread.

The app's client may have its own proxy, authentication or mock transport, and an async one is bound
to its event loop. So the pipeline decides when to send, and the thread that called `send` does it.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from queue import SimpleQueue
from time import monotonic
from typing import Any

from evalkit._utils.threads import get_running_loop_or_none
from evalkit.errors import RunStopped
from evalkit.pipeline.app_requests import CallRecorder, ModelCall, encode_body
from evalkit.pipeline.failures import RequestError, RequestNotRecorded
from evalkit.pipeline.request import ModelRequest, Response
from evalkit.pipeline.run_state import STALL_TIMEOUT_S
from evalkit.pipeline.streams import StreamRecorder, is_stream


class RequestRefused(BaseException):
    """Ends an app's work. An SDK would retry an `Exception`, and the app might catch it."""


class Relay:
    """Coordinates one request between the pipeline's loop and the app's thread.

    The pipeline puts each attempt into the app's queue, and then None when it has finished.

    Args:
        httpx: The module of the app's client: httpx or httpx2.
        http_request: The request that the app is sending.
        call: That request, parsed.
        recorder: The trial and the pipeline that it belongs to.
    """

    def __init__(
        self, httpx: Any, http_request: Any, call: ModelCall, recorder: CallRecorder
    ) -> None:
        self._httpx = httpx
        self._http_request = http_request
        self._pipeline = recorder.pipeline
        self._request = recorder.build_request(call, dict(http_request.headers.items()), self)
        self._app_loop = get_running_loop_or_none()
        self._outcome: Any = None  # the HTTP response or the exception of the last attempt
        self._stream: StreamRecorder | None = None
        self._unread_since: float | None = None
        self._ping_sent_at: float | None = None

    # On the app's thread

    def run(self, send: Callable[[Any], Any]) -> Any:
        """Make the attempts with a blocking client's `send`, and return the app's response."""
        attempts: SimpleQueue[Any] = SimpleQueue()
        with self._submit(attempts.put):
            while http_request := attempts.get():
                with self._report_error():
                    response = send(http_request)
                    if wrapped_response := self._wrap_stream(response):
                        return wrapped_response
                    self._report_response(response, response.read())
        return self._get_final_response()

    async def run_async(self, send: Callable[[Any], Any]) -> Any:
        """Make the attempts with an async client's `send`, and return the app's response."""
        attempts: asyncio.Queue[Any] = asyncio.Queue()
        with self._submit(lambda attempt: self._call_on_app_loop(attempts.put_nowait, attempt)):
            while http_request := await attempts.get():
                with self._report_error():
                    response = await send(http_request)
                    if wrapped_response := self._wrap_stream(response):
                        return wrapped_response
                    self._report_response(response, await response.aread())
        return self._get_final_response()

    @contextmanager
    def _submit(self, enqueue: Callable[[Any], None]) -> Iterator[None]:
        """Start the request in the pipeline, and cancel it if the app is interrupted."""
        self._enqueue = enqueue
        sending = self._pipeline.send(self._request)
        self._reply_future = asyncio.run_coroutine_threadsafe(sending, self._pipeline.loop)
        self._reply_future.add_done_callback(lambda _: enqueue(None))
        try:
            yield
        except BaseException:
            self._reply_future.cancel()
            raise

    @contextmanager
    def _report_error(self) -> Iterator[None]:
        """Pass the client's exception to the pipeline. One from a stream also reaches the app."""
        try:
            yield
        except Exception as error:
            self._outcome = error
            self._report(RequestError.from_exception(self._http_request.url.host, error))
            if self._stream:
                raise

    def _report_response(self, response: Any, content: bytes) -> None:
        self._outcome = response
        self._report(Response(response.status_code, dict(response.headers.items()), content))

    def _report(self, result: Response | RequestError) -> None:
        """End the current attempt. Only its first result counts."""
        future = self._attempt_future

        def set_result() -> None:
            if not future.done():
                future.set_result(result)

        self._pipeline.loop.call_soon_threadsafe(set_result)

    def _wrap_stream(self, response: Any) -> Any:
        """Return a response that records a stream as the app reads it. None for any other."""
        if not is_stream(response.status_code, response.headers):
            return None
        headers = dict(response.headers.items())
        self._stream = StreamRecorder(self._request, response.status_code, headers)
        self._unread_since = monotonic()
        return self._httpx.Response(
            response.status_code,
            headers=_remove_encoding_headers(response.headers),
            stream=_get_stream_class(self._httpx)(self, self._stream, response),
            request=response.request,
            extensions=response.extensions,
        )

    def _get_final_response(self) -> Any:
        """Return the cached reply or the last response, or raise the last attempt's exception."""
        future = self._reply_future
        error = None if future.cancelled() else future.exception()
        is_refused = isinstance(error, RunStopped | RequestNotRecorded)
        if is_refused or (future.cancelled() and self._outcome is None):
            raise RequestRefused(str(error or "The trial has ended."))
        if error and not isinstance(error, RequestError):
            raise error
        if isinstance(self._outcome, Exception):
            raise self._outcome
        if self._outcome is not None:
            return self._outcome
        reply = future.result()
        media_type, content = reply.wire
        response = self._httpx.Response(
            200,
            headers={"content-type": media_type},
            content=content.encode("latin-1"),
            request=self._http_request,
        )
        response.elapsed = timedelta(seconds=reply.latency_s or 0)
        return response

    # On the pipeline's loop

    async def prepare(self) -> str:
        """Return the host and port of the app's request."""
        return str(self._http_request.url.netloc.decode())

    async def send(self, request: ModelRequest) -> Response:
        """Have the app's thread make one attempt, and wait for its result."""
        self._attempt_future: asyncio.Future[Response | RequestError] = asyncio.Future()
        stall_checks = self._pipeline.state.stall_checks
        stall_checks.add(self._is_stalled)
        try:
            self._enqueue(self._build_http_request(request))
            result = await self._attempt_future
        except asyncio.CancelledError:
            if self._stream is None:
                raise
            return self._stream.build_response(was_abandoned=True)  # it may be complete
        finally:
            stall_checks.discard(self._is_stalled)
        if isinstance(result, RequestError):
            raise result
        return result

    def _build_http_request(self, request: ModelRequest) -> Any:
        original = self._http_request
        content = encode_body(request, original.content)
        if content is original.content:
            return original
        headers = _remove_encoding_headers(original.headers)
        return self._httpx.Request(
            "POST", original.url, headers=headers, content=content, extensions=original.extensions
        )

    def _is_stalled(self) -> bool:
        """Return whether the app has stopped reading the stream, or its event loop is blocked."""
        if self._app_loop and self._ping_sent_at is None:
            self._ping_sent_at = monotonic()
            self._call_on_app_loop(setattr, self, "_ping_sent_at", None)
        times = filter(None, [self._unread_since, self._ping_sent_at])
        return any(monotonic() - time > STALL_TIMEOUT_S for time in times)

    def _call_on_app_loop(self, function: Callable[..., Any], *arguments: Any) -> None:
        assert self._app_loop
        with suppress(RuntimeError):  # the app has closed its loop
            self._app_loop.call_soon_threadsafe(function, *arguments)


class _RecordingStream:
    """The byte stream that the app reads in place of `response`'s. It reports to `relay`."""

    def __init__(self, relay: Relay, recorder: StreamRecorder, response: Any) -> None:
        self._relay = relay
        self._recorder = recorder
        self._response = response

    @property
    def elapsed(self) -> Any:
        return self._response.elapsed

    def __iter__(self) -> Iterator[bytes]:
        with self._relay._report_error():
            self._relay._unread_since = None
            for chunk in self._response.iter_bytes():
                with self._time_consumer():
                    yield self._recorder.feed(chunk)
        yield self._finish(was_abandoned=False)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._relay._report_error():
            self._relay._unread_since = None
            async for chunk in self._response.aiter_bytes():
                with self._time_consumer():
                    yield self._recorder.feed(chunk)
        yield self._finish(was_abandoned=False)

    def close(self) -> None:
        self._finish(was_abandoned=True)
        self._response.close()

    async def aclose(self) -> None:
        self._finish(was_abandoned=True)
        await self._response.aclose()

    @contextmanager
    def _time_consumer(self) -> Iterator[None]:
        """Mark the stream as unread while the app processes a chunk."""
        self._relay._unread_since = monotonic()
        yield
        self._relay._unread_since = None

    def _finish(self, was_abandoned: bool) -> bytes:
        """Report the response, and return the bytes that the app has yet to receive."""
        self._relay._report(self._recorder.build_response(was_abandoned))
        return self._recorder.get_remainder()


@cache
def _get_stream_class(httpx: Any) -> type[_RecordingStream]:
    """Return a subclass of `_RecordingStream` that the module `httpx` accepts as a byte stream."""
    return type(
        "RecordingStream", (_RecordingStream, httpx.SyncByteStream, httpx.AsyncByteStream), {}
    )


def _remove_encoding_headers(headers: Any) -> list[tuple[bytes, bytes]]:
    """Return the raw headers without those that describe the original bytes of the body."""
    names = (b"content-length", b"content-encoding")
    return [(name, value) for name, value in headers.raw if name.lower() not in names]
