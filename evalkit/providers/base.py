"""The interface of a provider, which encodes requests and decodes responses of one API.

Every method but `create_client` is a function of plain data. A cached run therefore needs no SDK,
and a response that an app's own client received can be decoded too.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar

from evalkit.providers.media import MediaLimits
from evalkit.providers.messages import Billing, Json, RateLimit, Reply, Request, Usage

_SSE_DATA_PATTERN = re.compile(rb"\ndata:[ \t]*+(?!\[DONE\])(\S.*(?:\ndata:.*)*)")


class MissingCredentialsError(Exception):
    """Raised by `Provider.create_client` if it finds no credentials."""


class Provider(ABC):
    """The codec of one model API.

    Attributes:
        prefix: The prefix of a model label, as in `prefix:NAME`.
        sdk: Name of the SDK's module. Its clients must have the interface that Anthropic's and
            OpenAI's share.
        path: URL path that requests are posted to, relative to the base URL.
        key_variable: Name of the environment variable with the API key, if there is one.
        url_variable: Name of the environment variable with the base URL.
        default_url: Base URL if `url_variable` is unset, or None if it depends on the account.
        price_list: The provider's id in genai-prices.
        max_tokens_keys: Keys of a request body that can hold the limit on output tokens.
        header_params: Maps each param that the SDK sends as a header to the header's name.
        required_headers: Headers that every request needs, apart from its key.
        has_batches: Whether the provider has a batch API that evalkit supports.
        media_limits: Limits on the attachments of a request.
        response_marker: Name and value of the attribute that identifies the SDK's response object.
        trace_name: The provider's name in OpenTelemetry, if it differs from `prefix`.
    """

    prefix: str
    sdk: str
    path: str
    key_variable: str | None
    url_variable: str
    default_url: str | None = None
    price_list: str | None = None
    max_tokens_keys: tuple[str, ...] = ("max_tokens",)
    header_params: ClassVar[dict[str, str]] = {}
    required_headers: ClassVar[dict[str, str]] = {}
    has_batches = False
    media_limits = MediaLimits()
    response_marker = ("", "")
    trace_name = ""

    @abstractmethod
    def create_client(self, sdk: Any, key: str | None, url: str | None, **options: Any) -> Any:
        """Create an async SDK client.

        Raises:
            MissingCredentialsError: If neither `key` nor the SDK provides credentials.
        """

    @abstractmethod
    def encode_request(self, model: str, request: Request) -> Json:
        """Return the JSON body of a request. The reply's cache key is derived from it."""

    @abstractmethod
    def decode_reply(self, body: Json) -> Reply:
        """Decode the JSON body of a response.

        Raises:
            LookupError: If `body` lacks a required field.
            TypeError: If a field has the wrong type.
        """

    def decode_stream(self, events: Iterable[Json]) -> Reply:
        """Assemble the events of a finished stream into one reply."""
        raise ValueError(f"{self.prefix} has no streams")

    def decode_response(self, content: bytes, content_type: str) -> Reply:
        """Decode the complete body of a response, streamed or not.

        Raises:
            ValueError: If `content` is not a model's reply.
        """
        try:
            if "json" not in content_type and "stream" in content_type:
                return self.decode_stream(self.parse_events(content))
            return self.decode_reply(json.loads(content))
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"not a reply: {error!r}") from error

    def parse_events(self, stream: bytes) -> Iterable[Json]:
        """Return the JSON data of each server-sent event."""
        lines = b"\n".join([b"", *stream.splitlines()])
        data = b",".join(_SSE_DATA_PATTERN.findall(lines)).replace(b"\ndata:", b"\n")
        events: list[Json] = json.loads(b"[%b]" % data)  # faster than one parse per event
        return events

    def matches_path(self, path: str) -> bool:
        """Return whether a POST to this URL path is a model request of this API."""
        return path.endswith(self.path)

    def resolve_prefix(self, model: str, client: Any, request: Request | None) -> str:
        """Return the prefix of the provider that must handle `request`: by default, this one."""
        return self.prefix

    def validate_request(self, request: Request) -> None:  # noqa: B027 (optional)
        """Raise a ConfigError for params or a schema that would fail on every case."""

    def enable_streaming(self, body: Json) -> Json:
        """Return `body` with streaming on. An override also requires `decode_stream`."""
        return body

    def finalize_body(self, body: Json) -> Json:
        """Return the body to send, after the changes that do not affect the cache key."""
        return body

    def restore_output(self, text: str, schema: Json) -> str:
        """Convert structured output to fit `schema`, if the schema was transformed for the API."""
        return text

    def counts_max_tokens(self, model: str) -> bool:
        """Return whether a request's entire `max_tokens` counts towards the rate limit."""
        return False

    def get_cached_prefix(self, body: Json) -> str | None:
        """Return a key for the prefix of `body` that the provider will cache, or None.

        Among requests with the same key, one is sent first to warm the prompt cache.
        """
        return None

    def decode_usage(self, usage: Json) -> Usage | None:
        """Return the token counts of a `usage` object, or None if it has another API's format."""
        return None

    def decode_billing(self, body: Json) -> Billing | None:
        """Return what a response states about its price besides token totals, if anything."""
        return None

    def add_metadata(self, reply: Reply, body: Json) -> Reply:
        """Set the reply's `model`, `id`, `usage` and `billing` from a response, and return it."""
        reply.model, reply.id = body.get("model"), body.get("id")
        reply.usage = self.decode_usage(body.get("usage") or {})
        reply.billing = self.decode_billing(body)
        return reply

    def parse_rate_limits(self, headers: Mapping[str, str]) -> Iterable[RateLimit]:
        """Return the rate limits that a response's headers report."""
        return ()

    def get_trace_name(self, client: Any) -> str:
        """Return the value of OpenTelemetry's `gen_ai.provider.name`."""
        return self.trace_name or self.prefix


P = TypeVar("P", bound=Provider)
REGISTERED: dict[str, Provider] = {}  # by prefix


def register(provider_class: type[P]) -> type[P]:
    """Register the decorated provider class. Its module must be imported in registry.py."""
    REGISTERED[provider_class.prefix] = provider_class()
    return provider_class
