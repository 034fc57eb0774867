"""Conversion, sanitizing, formatting and hashing of text."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from evalkit._utils.redaction import redact_text

# U+202D and U+202E override the text direction, so that "evil" is displayed as "live".
_CONTROL_CHARACTER_PATTERN = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ufffe\uffff]"
_encode_canonical_json = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), default=str, check_circular=False
).encode


def to_text(value: Any) -> str:
    """Return a string unchanged, None as "", and any other value as JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def sanitize_text(text: str) -> str:
    """Make text safe to display: redact credentials, and escape terminal control characters."""
    return _escape_control_characters(redact_text(text).replace("\r\n", "\n"))


def _escape_control_characters(text: str) -> str:
    """Replace control characters, except tabs and newlines, with their Python escapes."""
    if text.isprintable():
        return text
    return re.sub(_CONTROL_CHARACTER_PATTERN, lambda match: ascii(match[0])[1:-1], text)


def truncate_line(text: str, width: int = 80) -> str:
    """Return `text` as one sanitized line of at most `width` characters, ending in "…" if cut."""
    # Redaction comes first, because a truncated credential would no longer be detected.
    words = redact_text(text).split(maxsplit=width)
    line = _escape_control_characters(" ".join(words[:width])[: width + 1])
    return line if len(line) <= width else line[: width - 1] + "…"


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Format a count with its noun, such as "1 case" or "2,000 cases"."""
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


def format_list(items: Sequence[str], max_items: int = 5) -> str:
    """Join items as "a, b and c", or as "a, b and 4 more" if there are over `max_items`."""
    if len(items) > max_items:
        return f"{', '.join(items[:max_items])} and {len(items) - max_items:,} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def compute_digest(value: Any, length: int = 12) -> str:
    """Return `length` hex digits of the SHA-256 of JSON-like data. Key order does not matter."""
    return hashlib.sha256(_encode_canonical_json(value).encode()).hexdigest()[:length]
