"""The error of a failed model request, its classification, and retry delays."""

import json
import random
import re
from collections.abc import Mapping
from contextlib import suppress

from evalkit._utils.text import truncate_line
from evalkit.errors import TrialError
from evalkit.providers.messages import Json

MAX_ATTEMPTS = 8

_MAX_MESSAGE_LENGTH = 400
_SPEND_LIMIT_PATTERN = r"spend.limit|insufficient_quota|usage limits|credit balance"
_MODERATION_PATTERN = r"(?i)moderat|flagged|content.(policy|filter)|guardrail"
# An error in the body of a 200 response often has a name but no status code.
_STATUS_BY_NAME_PATTERN = {
    "overloaded|unavailable": 529,
    "rate.?limit|throttl|exhausted": 429,
    "authentication|invalid.api.key": 401,
    "permission": 403,
    "invalid|validation|policy|filter|too.large|context.length": 400,
}
# Matched by name, because a client may be built on aiohttp, httpx or httpx2.
_CONNECT_ERROR_NAMES = {
    "ClientConnectorError",
    "ConnectionTimeoutError",
    "ConnectTimeout",
    "ProxyError",
}


class RequestError(TrialError):
    """One attempt at a model request produced no reply.

    Attributes:
        status: The HTTP status, or its equivalent. None if no complete response arrived.
        details: The provider's error body or error code, if it sent one.
        headers: The response's headers, with lowercase names.
        was_sent: False if no connection was made.
        was_accepted: Whether the failure followed status 200.
    """

    def __init__(
        self,
        message: str,
        status: int | None = None,
        details: str = "",
        headers: Mapping[str, str] | None = None,
        *,
        was_sent: bool = True,
        was_accepted: bool = False,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.details = details
        self.headers = headers or {}
        self.was_sent = was_sent
        self.was_accepted = was_accepted

    @classmethod
    def from_response(
        cls, label: str, status: int, headers: Mapping[str, str], content: bytes
    ) -> "RequestError":
        """Create the error for a response from the model `label` that has an error status."""
        message = details = content.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            message = str(json.loads(details)["error"]["message"])
        message = truncate_line(message, _MAX_MESSAGE_LENGTH)
        return cls(f"{label} answered {status}: {message}", status, details, headers)

    @classmethod
    def from_reply_error(
        cls, label: str, error: Json, headers: Mapping[str, str]
    ) -> "RequestError":
        """Create the error for an `error` object in the body of a 200 response."""
        code = " ".join(str(error[key]) for key in ("code", "status", "type") if error.get(key))
        if status_match := re.match(r"[45]\d\d\b", code):
            status = int(status_match[0])
        else:
            patterns = _STATUS_BY_NAME_PATTERN.items()
            status = next((n for pattern, n in patterns if re.search(pattern, code.lower())), 500)
        message = truncate_line(str(error.get("message") or error), _MAX_MESSAGE_LENGTH)
        return cls(f"{label} broke off: {message}", status, code, headers, was_accepted=True)

    @classmethod
    def from_exception(cls, host: str, error: BaseException) -> "RequestError":
        """Create the error for an HTTP client's exception, such as a timeout."""
        chain = filter(None, [error, error.__cause__])
        names = {base.__name__ for cause in chain for base in type(cause).__mro__}
        # The SDKs' aiohttp transport wraps a dropped connection in ConnectError too.
        is_connect_error = "ConnectError" in names and "ClientError" not in names
        was_sent = not (is_connect_error or names & _CONNECT_ERROR_NAMES)
        cause_text = f"{type(error).__name__}: {error}".removesuffix(": ")
        return cls(f"No answer from {host}: {cause_text}", was_sent=was_sent)

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        is_transient = self.status is None or self.status >= 500 or self.status in (408, 409, 429)
        return is_transient and self.headers.get("x-should-retry") != "false"

    @property
    def is_invalid_request(self) -> bool:
        """Whether the provider rejected the request's content."""
        return self.status in (400, 413, 422)

    @property
    def may_be_billed(self) -> bool:
        """Whether the model may have run, as it does after a gateway's timeout."""
        was_lost = self.status in (None, 408, 499, 502, 504, 520, 524)
        return self.was_sent and (self.was_accepted or was_lost)

    @property
    def is_provider_down(self) -> bool:
        """Whether any other request would have failed too, which a 500 does not imply."""
        has_no_server = self.status == 502 and not self.was_accepted
        return not self.was_sent or has_no_server or self.status in (503, 529)

    @property
    def is_spend_limit(self) -> bool:
        """Whether the account has reached a spend limit, or has no credit."""
        return self.status == 402 or bool(re.search(_SPEND_LIMIT_PATTERN, f"{self.details} {self}"))

    @property
    def is_moderation(self) -> bool:
        """Whether a content filter rejected the request."""
        return bool(re.search(_MODERATION_PATTERN, f"{self.details} {self}"))


class RequestNotRecorded(RequestError):
    """A replay has no response to a request, and must not send it."""

    def __init__(self) -> None:
        super().__init__("The recording has no response to this request.", 402, was_sent=False)


def parse_retry_after_s(headers: Mapping[str, str]) -> float | None:
    """Return the delay that a response's headers ask for, or None."""
    for name, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return float(headers[name]) / units_per_second
    return None


def compute_retry_delay_s(headers: Mapping[str, str], attempt_count: int) -> float:
    """Return the delay that the headers ask for, or else exponential backoff with jitter."""
    if (delay_s := parse_retry_after_s(headers)) is not None:
        return delay_s
    return min(8.0, 0.1 * 2.0**attempt_count) * random.uniform(0.5, 1)
