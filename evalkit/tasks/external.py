"""The base class of the tasks that reach an app in any language, over HTTP or as a command."""

import asyncio
import functools
import json
import logging
from abc import abstractmethod
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self

from evalkit._utils.structured import parse_json
from evalkit._utils.text import truncate_line
from evalkit._utils.transcripts import is_transcript
from evalkit.cases import Case, normalize_column_name
from evalkit.cases.attachment import ATTACHMENTS_COLUMN, Attachment
from evalkit.errors import ConfigError, TrialError, format_suggestion
from evalkit.pipeline.app_requests import CallRecorder
from evalkit.pipeline.context import TrialContext
from evalkit.providers.messages import Json
from evalkit.tasks.app import AppTask, is_usage

logger = logging.getLogger("evalkit")

_CALL_TIMEOUT_S = 600
_MAX_REPLY_EXCERPT_LENGTH = 200
_EXAMPLES_BY_KEY = {
    "usage": '{"input_tokens": 812, "output_tokens": 9}',
    "transcript": '[{"type": "tool_call", "name": "refund", "arguments": {}}]',
}


class CallTimeoutError(TrialError):
    """An app did not reply within the limit on one call."""


class ExternalTask(AppTask):
    """Base class of the tasks that send one JSON object per case to another process.

    The reply is text, any JSON, or an object of "output", "usage", "model" and "transcript".
    """

    def __init__(
        self, columns: Sequence[str], output: str | None, price: Mapping[str, float] | None
    ) -> None:
        keys = [columns] if isinstance(columns, str) else columns
        # The payload's keys keep the user's spelling, while column names are normalized.
        self._column_by_key = {key: normalize_column_name(key) for key in keys}
        self.columns = sorted(self._column_by_key.values())
        self.output = output
        self.price = price

    def with_extra_columns(self, names: Sequence[str]) -> Self:
        """Copy the task so that it sends more columns.

        Args:
            names: Names of the additional columns.

        Returns:
            The modified copy.
        """
        column_by_key = self._column_by_key | {name: name for name in names}
        columns = sorted(set(column_by_key.values()))
        return self._copy_with(_column_by_key=column_by_key, columns=columns)

    def bind(self, cases: Sequence[Case], column_names: Collection[str], has_fixture: bool) -> Self:
        """Check the task's environment, and that the columns that it sends exist.

        Args:
            cases: Unused.
            column_names: Names of the cases' columns.
            has_fixture: Unused.

        Returns:
            The task. One that sends only `input` is copied to send any attachments too.

        Raises:
            ConfigError: If a column, a header's environment variable or the executable is missing.
        """
        self._validate_environment()
        if ATTACHMENTS_COLUMN in column_names and self.columns == ["input"]:
            return self.with_extra_columns([ATTACHMENTS_COLUMN])
        optional_columns = {"input"} if ATTACHMENTS_COLUMN in self.columns else set()
        if missing_columns := set(self.columns) - set(column_names) - optional_columns:
            name = min(missing_columns)
            suggestion = format_suggestion(name, column_names)
            raise ConfigError(f"The task sends {name!r}, which is not a column. {suggestion}")
        return self

    async def execute(self, case: Case, context: TrialContext) -> Any:
        """Send one case to the app, with the prompt, model and fixture if there are any.

        Args:
            case: The case's values, by column.
            context: The trial's context, which records the app's model calls.

        Returns:
            The output in the app's reply.

        Raises:
            TrialError: If the call fails or takes over 600 s, or the reply has no output.
            RunStopped: If an HTTP app is unreachable, or rejects the credentials.
        """
        extra_fields = {"prompt": self.prompt, "model": self.model, "fixture": context.fixture}
        fields = {key: case.get(column) for key, column in self._column_by_key.items()}
        fields |= {key: value for key, value in extra_fields.items() if value is not None}
        payload = json.dumps(fields, default=_serialize_attachment).encode()
        scope = self._create_scope(case, context)
        transcript_length = len(context.transcript)
        try:
            content = await self._send_payload(
                payload, CallRecorder(context.pipeline, scope, self.price)
            )
        except TrialError as error:
            if scope.last_failure:  # the likely cause, which the app's own error may not show
                raise TrialError(f"{scope.last_failure} Then {error}") from None
            raise
        finally:
            await context.pipeline.close_scope(scope)
        self._require_successful_calls(scope)
        output, report = self._parse_reply(content.decode(errors="replace"))
        if is_usage(report.get("usage")):
            await self._add_reported_usage(report, scope, context)
        elif report.get("usage") and report is not output:
            _warn_of_ignored_key(repr(self), "usage")
        if is_transcript(report.get("transcript")):
            # It adds to what the proxy recorded, so that it cannot hide a call.
            recorded = [_identify_entry(entry) for entry in context.transcript[transcript_length:]]
            entries = report["transcript"]
            context.transcript += [
                entry for entry in entries if _identify_entry(entry) not in recorded
            ]
        elif report.get("transcript") and output not in (report, report["transcript"]):
            _warn_of_ignored_key(repr(self), "transcript")
        return output

    @abstractmethod
    def _validate_environment(self) -> None:
        """Raise a ConfigError if the environment lacks something that the task needs."""

    @abstractmethod
    async def _send_payload(self, payload: bytes, recorder: CallRecorder) -> bytes:
        """Send the JSON payload to the app, attribute its model calls, and return its reply."""

    def _parse_reply(self, text: str) -> tuple[Any, Json]:
        """Return the output in a reply, and the reply itself if it is a JSON object."""
        try:
            reply = parse_json(text)
        except ValueError:
            reply = None
        if not isinstance(reply, dict):
            if self.output:
                raise TrialError(f"The reply is not a JSON object: {format_excerpt(text)}")
            return reply if isinstance(reply, str) else text.rstrip("\r\n"), {}
        default_path = "output" if "output" in reply else ""
        path = self.output or default_path
        output: Any = reply
        try:
            for key in filter(None, path.split(".")):
                output = output[int(key) if isinstance(output, list) else key]
        except (LookupError, TypeError, ValueError):
            message = f"The reply has nothing at {path!r}: {format_excerpt(text)}"
            raise TrialError(message) from None
        return "" if output is None else output, reply


def _identify_entry(entry: Json) -> list[Any]:
    """Return the fields that identify a transcript entry, which exclude a tool's result."""
    return [entry.get(key) for key in ("text", "name", "arguments")]


@functools.cache
def _warn_of_ignored_key(task_name: str, key: str) -> None:
    """Log that a reply's `key` is malformed, once for each task and key."""
    message = "The `%s` that %s returned is ignored, because it does not have the form %s."
    logger.warning(message, key, task_name, _EXAMPLES_BY_KEY[key])


@asynccontextmanager
async def limit_call_duration() -> AsyncIterator[None]:
    """Cancel a call to an app that takes too long, and raise CallTimeoutError."""
    try:
        async with asyncio.timeout(_CALL_TIMEOUT_S):
            yield
    except TimeoutError:
        raise CallTimeoutError(f"No reply within the limit of {_CALL_TIMEOUT_S} s.") from None


def _serialize_attachment(value: Any) -> dict[str, str]:
    """Convert an Attachment for `json.dumps(default=...)`. Raise TypeError for any other value."""
    if not isinstance(value, Attachment):
        raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
    return {"name": value.name, "media_type": value.media_type, "base64": value.base64}


def format_excerpt(reply: str) -> str:
    """Return the start of a reply as one line, for an error message."""
    return truncate_line(reply, _MAX_REPLY_EXCERPT_LENGTH)
