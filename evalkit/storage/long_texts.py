"""Deduplication of long strings: each is stored once, and replaced by a reference to its hash."""

import functools
import hashlib
import json
import re
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

from evalkit.records.run import Trial

MIN_LONG_TEXT_CHARS = 4096
# Matches a reference in encoded JSON. The group is the key of its text.
JSON_TEXT_REFERENCE_PATTERN = re.compile(r'"\\u0000(evalkit-text:[0-9a-f]{32})"')

_REFERENCE_PREFIX = "\0evalkit-text:"
_JSON_ESCAPED_NUL = "\\u0000"
_SCALAR_TYPES = {type(None), bool, int, float}

encode_compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class LongTextExtractor:
    """Replaces the long strings in data with references, and collects them for storing.

    Attributes:
        keys_by_text: Each string extracted so far, with the key that its reference holds.
    """

    def __init__(self) -> None:
        self.keys_by_text: dict[str, str] = {}

    def extract_texts(self, data: Any) -> Any:
        """Return a copy of `data` with a reference in place of each long string."""
        return _map_long_strings(data, self._create_reference)

    def extract_from_json(self, encoded: str) -> str:
        """Return encoded JSON with a reference in place of each long string."""
        if len(encoded) <= MIN_LONG_TEXT_CHARS and _JSON_ESCAPED_NUL not in encoded:
            return encoded  # the usual case, which needs no traversal
        return encode_compact_json(self.extract_texts(json.loads(encoded)))

    def _create_reference(self, text: str) -> str:
        if text not in self.keys_by_text:
            digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
            self.keys_by_text[text] = f"evalkit-text:{digest[:32]}"
        return f"\0{self.keys_by_text[text]}"


def restore_long_texts(data: Any, load_text: Callable[[str], str]) -> Any:
    """Return a copy of `data` with each reference replaced by `load_text(key)`, interned."""

    def resolve_reference(text: str) -> str:
        return sys.intern(load_text(text[1:])) if text.startswith(_REFERENCE_PREFIX) else text

    return _map_long_strings(data, resolve_reference)


def decode_json(encoded: str, load_text: Callable[[str], str]) -> Any:
    """Parse JSON, and replace each reference in it by `load_text(key)`."""
    data = json.loads(encoded)
    return restore_long_texts(data, load_text) if _JSON_ESCAPED_NUL in encoded else data


def intern_trial_texts(trial: Trial) -> None:
    """Make the long strings in a trial's output and transcript share memory with equal ones."""
    if len(trial.output or "") >= MIN_LONG_TEXT_CHARS:
        trial.output = _intern(trial.output)
    if trial.transcript:
        trial.transcript = _map_long_strings(trial.transcript, _intern)


def _intern(text: object) -> str:
    return sys.intern(str(text))  # `sys.intern` rejects a subclass of str


def _map_long_strings(data: Any, transform: Callable[[str], str]) -> Any:
    """Copy `data` into lists and dicts, applying `transform` to each long string.

    A short string that resembles a reference is transformed too, so that it survives a round trip.
    """
    if isinstance(data, str):
        is_extracted = len(data) >= MIN_LONG_TEXT_CHARS or data.startswith(_REFERENCE_PREFIX)
        return transform(data) if is_extracted else data
    # Most values are scalars or empty. Testing for them inline saves a call for each.
    if isinstance(data, list | tuple):
        return [
            _map_long_strings(item, transform) if item and type(item) not in _SCALAR_TYPES else item
            for item in data
        ]
    if not isinstance(data, dict):
        field_names = _get_field_names(data.__class__)
        if not field_names:
            return data
        data = {name: getattr(data, name) for name in field_names}
    return {
        key: _map_long_strings(item, transform)
        if item and type(item) not in _SCALAR_TYPES
        else item
        for key, item in data.items()
    }


@functools.cache
def _get_field_names(value_type: type) -> list[str]:
    """Return a dataclass's field names, or an empty list for any other type."""
    return [field.name for field in fields(value_type)] if is_dataclass(value_type) else []
