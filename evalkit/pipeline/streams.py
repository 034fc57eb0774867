"""Recording of a streamed response while it is forwarded to an app."""

import re
from collections.abc import Mapping
from itertools import filterfalse

from evalkit.pipeline.request import ModelRequest, Response

_WHITESPACE = rb"(?:\s|data:)*"  # within an event's JSON, which may span several lines
_FINISH_REASON_PATTERN = re.compile(rb'"finish_reason"%b:%b"\w' % (_WHITESPACE, _WHITESPACE))
_USAGE_EVENT_PATTERN = re.compile(rb'"choices"%b:%b\[%b\]' % ((_WHITESPACE,) * 3))
_EVENT_PATTERN = re.compile(rb".*?(?>\r\n|\r|\n){2}|.+", re.DOTALL)
_MAX_PATTERN_BYTES = 64


def is_stream(status: int, headers: Mapping[str, str]) -> bool:
    """Return whether a response is a successful event stream."""
    return 200 <= status < 300 and "stream" in headers.get("content-type", "")


class StreamRecorder:
    """Keeps a copy of a stream, and decides which bytes the app receives.

    An app may stop reading a chat completion at its finish reason, which precedes the usage. So
    everything from the finish reason on is held back until the stream has ended.
    """

    def __init__(
        self, request: ModelRequest | None, status: int, headers: Mapping[str, str]
    ) -> None:
        if request:
            request.has_started_streaming = True
        self._status = status
        self._headers = headers
        # An app that did not ask for the usage event would fail on its empty list of choices.
        self._hides_usage = request is not None and "stream_options" in request.overrides
        self._content = bytearray()
        self._forwarded_count = 0

    def feed(self, chunk: bytes) -> bytes:
        """Record `chunk`, and return the bytes that the app receives now."""
        is_holding_back = self._forwarded_count < len(self._content)
        self._content += chunk
        search_start = self._forwarded_count - _MAX_PATTERN_BYTES
        if is_holding_back or _FINISH_REASON_PATTERN.search(self._content, search_start):
            return b""
        self._forwarded_count += len(chunk)
        return chunk

    def get_remainder(self) -> bytes:
        """Return the bytes that were held back, to forward once the stream has ended."""
        remainder = bytes(self._content[self._forwarded_count :])
        if not self._hides_usage:
            return remainder
        return b"".join(filterfalse(_USAGE_EVENT_PATTERN.search, _EVENT_PATTERN.findall(remainder)))

    def build_response(self, was_abandoned: bool) -> Response:
        """Return what has arrived so far as a response."""
        content = bytes(self._content)
        app_content = content[: self._forwarded_count] + self.get_remainder()
        return Response(self._status, self._headers, content, app_content, was_abandoned)
