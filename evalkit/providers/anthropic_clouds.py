"""Claude on Amazon Bedrock, Google Vertex AI and Microsoft Foundry.

The SDK's clients resolve the region and credentials, and rewrite each request's URL path.
"""

import base64
import io
import json
import re
import struct
from collections.abc import Iterator
from typing import Any

from evalkit.providers.anthropic_messages import Claude
from evalkit.providers.base import register
from evalkit.providers.messages import Json

# The HTTP status of each exception in a Bedrock stream. Any other is a retryable server error.
_STATUS_BY_EXCEPTION = {
    "validationexception": 400,
    "accessdeniedexception": 403,
    "resourcenotfoundexception": 404,
    "modeltimeoutexception": 408,
    "throttlingexception": 429,
    "serviceunavailableexception": 503,
}
# Size in bytes of a frame header's value, by type code. Types 6 and 7 have a length prefix.
_HEADER_VALUE_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


class CloudClaude(Claude):
    """Claude on a cloud, whose URL depends on the account and whose batch API is unsupported."""

    default_url = None
    has_batches = False


@register
class Bedrock(CloudClaude):
    """Claude on Amazon Bedrock."""

    prefix = "bedrock"
    trace_name = "aws.bedrock"
    media_limits = Claude.media_limits._replace(image_mb=5, request_mb=20)
    key_variable = "AWS_BEARER_TOKEN_BEDROCK"
    url_variable = "ANTHROPIC_BEDROCK_BASE_URL"
    price_list = "aws"

    def create_client(self, sdk: Any, key: str | None, url: str | None, **options: Any) -> Any:
        """Create an AsyncAnthropicBedrock client. `key` is a bearer token."""
        return sdk.AsyncAnthropicBedrock(api_key=key, base_url=url, **options)

    def matches_path(self, path: str) -> bool:
        """Return whether `path` invokes a model, with or without streaming."""
        return bool(re.search(r"/model/.+/invoke(-with-response-stream)?$", path))

    def parse_events(self, stream: bytes) -> Iterator[Json]:
        """Yield the events of an AWS event stream.

        A frame has two lengths and a checksum (12 bytes), headers, the payload and a checksum.
        """
        if stream.startswith((b"event:", b"data:")):  # as Bedrock's Mantle endpoint sends
            yield from super().parse_events(stream)
            return
        start = 0
        while start + 12 <= len(stream):
            length, headers_length = struct.unpack_from(">II", stream, start)
            payload_start = start + 12 + headers_length
            payload = json.loads(stream[payload_start : start + length - 4] or b"{}")
            if "bytes" in payload:
                yield json.loads(base64.b64decode(payload["bytes"]))
            else:
                headers = _parse_frame_headers(stream[start + 12 : payload_start])
                yield {"type": "error", "error": _build_stream_error(headers, payload)}
            start += length


@register
class Vertex(CloudClaude):
    """Claude on Google Vertex AI."""

    prefix = "vertex"
    trace_name = "gcp.vertex_ai"
    media_limits = Claude.media_limits._replace(image_mb=5, request_mb=30)
    key_variable = None  # google-auth finds the credentials
    url_variable = "ANTHROPIC_VERTEX_BASE_URL"
    price_list = "google"

    def create_client(self, sdk: Any, key: str | None, url: str | None, **options: Any) -> Any:
        """Create an AsyncAnthropicVertex client. `key` is an access token."""
        return sdk.AsyncAnthropicVertex(access_token=key, base_url=url, **options)

    def matches_path(self, path: str) -> bool:
        """Return whether `path` requests a prediction from an Anthropic model."""
        is_claude = "/publishers/anthropic/" in path and "count-tokens" not in path
        return is_claude and path.endswith((":rawPredict", ":streamRawPredict"))


@register
class Foundry(CloudClaude):
    """Claude on Microsoft Foundry."""

    prefix = "foundry"
    trace_name = "azure.ai.inference"
    key_variable = "ANTHROPIC_FOUNDRY_API_KEY"
    url_variable = "ANTHROPIC_FOUNDRY_BASE_URL"

    def create_client(self, sdk: Any, key: str | None, url: str | None, **options: Any) -> Any:
        """Create an AsyncAnthropicFoundry client."""
        return sdk.AsyncAnthropicFoundry(api_key=key, base_url=url, **options)


def _parse_frame_headers(data: bytes) -> dict[str, str]:
    """Return the headers of an AWS event stream frame. Only string values are meaningful."""
    headers, buffer = {}, io.BytesIO(data)
    while name_length := int.from_bytes(buffer.read(1)):
        name = buffer.read(name_length).decode()
        size = _HEADER_VALUE_SIZES.get(int.from_bytes(buffer.read(1)))
        value = buffer.read(int.from_bytes(buffer.read(2)) if size is None else size)
        headers[name] = value.decode(errors="replace")
    return headers


def _build_stream_error(headers: dict[str, str], payload: Json) -> Json:
    """Build the error object of an exception frame, with the equivalent HTTP status as `code`."""
    name = headers.get(":exception-type") or headers.get(":error-code", "")
    status = _STATUS_BY_EXCEPTION.get(name.lower(), 500)
    return {"message": headers.get(":error-message", name)} | payload | {"code": status}
