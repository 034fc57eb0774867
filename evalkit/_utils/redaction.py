"""Redaction of credentials from everything that evalkit stores or displays."""

import functools
import json
import os
import re
import threading
from pathlib import Path
from typing import Any

from evalkit._utils.credentials import (
    BUILTIN_DETECTORS,
    SecretDetector,
    build_secret_detectors,
    extract_env_secrets,
    find_dotenv_files,
    read_dotenv_variables,
)
from evalkit.errors import EvalkitError

REDACTED = "[redacted]"

_MIN_SECRET_LENGTH = 6
_CHARACTERS_RARE_TO_COMMON = "zqxjkvbpygfwmucldrhsnioate. "  # an unlisted character is rarest
_JSON_STRING_PATTERN = r'"(?:[^"\\]++|\\.)*+"'
# These JSON escapes end in a letter or digit, which hides the word boundary before a key.
_JSON_CONTROL_ESCAPE = re.compile(r"\\[ubf]")
_compile_pattern = functools.cache(re.compile)  # unbounded, unlike the cache of `re`


class _SecretRegistry:
    """The known secrets of this process, and the detectors that find credentials in text.

    A secret is never removed, since a text that contains it may outlive its variable.
    """

    def __init__(self) -> None:
        self.secrets: set[str] = set()
        self._detectors = BUILTIN_DETECTORS
        self._detector_groups = _group_by_rarest_character(BUILTIN_DETECTORS)
        self._scanned_variables: set[tuple[str, str]] = set()
        self._lock = threading.Lock()

    def register(self, *values: object) -> None:
        """Add the strings among `values`, and the secrets in new environment variables."""
        with self._lock:
            variables = set(os.environ.copy().items())
            candidates = [value.strip() for value in values if isinstance(value, str)]
            for name, value in variables - self._scanned_variables:
                candidates += extract_env_secrets(name, value.strip())
            for secret in set(filter(_is_distinctive, candidates)) - self.secrets:
                self.secrets.add(secret)
                self._detectors = [*self._detectors, *build_secret_detectors(secret)]
                self._detector_groups = _group_by_rarest_character(self._detectors)
            self._scanned_variables = variables

    def find_spans(self, text: str) -> list[tuple[int, int]]:
        """Return the start and end of each credential in `text`. They may overlap."""
        if len(os.environ) != len(self._scanned_variables):  # as when a task loads a .env file
            self.register()
        return [
            match.span(match.lastgroup or 0)
            for character, detectors in self._detector_groups
            if character in text
            for substring, pattern in detectors
            if substring in text
            for match in _compile_pattern(pattern).finditer(text)
        ]


def _is_distinctive(secret: str) -> bool:
    """Return whether `secret` is unlikely to occur in text by chance.

    That takes 8 characters, or 6 that mix digits and other characters.
    """
    return bool(re.match(r"(?s).{8}|(?=.*\d)(?=.*\D).{6}", secret))


def _group_by_rarest_character(
    detectors: list[SecretDetector],
) -> list[tuple[str, list[SecretDetector]]]:
    """Group detectors by the rarest character of their substring.

    A search for one character is much faster than one for a substring, and skips a whole group.
    """
    groups: dict[str, list[SecretDetector]] = {}
    for detector in detectors:
        character = min(detector.substring, key=_CHARACTERS_RARE_TO_COMMON.find, default="")
        groups.setdefault(character, []).append(detector)
    return list(groups.items())


_secret_registry = _SecretRegistry()


def register_secrets(*values: object) -> None:
    """Register for redaction the strings among `values`, and the environment's current secrets."""
    _secret_registry.register(*values)


def register_dotenv_secrets(*directories: Path | str | None) -> None:
    """Register the environment's secrets, and those in `.env` files, which are not exported.

    Args:
        *directories: Where to look for `.env` files, in addition to the working directory.
            None is ignored.
    """
    resolved_directories = {Path(directory or ".").resolve() for directory in (".", *directories)}
    paths = {path for directory in resolved_directories for path in find_dotenv_files(directory)}
    variables = {variable for path in paths for variable in read_dotenv_variables(path)}
    register_secrets(*(secret for item in variables for secret in extract_env_secrets(*item)))


def redact_text(text: str) -> str:
    """Replace each credential with "[redacted]", and each lone surrogate with U+FFFD."""
    spans = _secret_registry.find_spans(text) if len(text) >= _MIN_SECRET_LENGTH else None
    if not spans:
        return text if text.isascii() else replace_lone_surrogates(text)  # a hot path: skip a call
    parts = []
    position = 0
    for start, end in sorted(spans):
        if start >= position:  # otherwise the span overlaps the previous one
            parts += [text[position:start], REDACTED]
        position = max(position, end)
    return replace_lone_surrogates("".join(parts) + text[position:])


def is_free_of_secrets(text: str) -> bool:
    """Return whether `redact_text` leaves `text` unchanged."""
    return redact_text(text) == text


def redact_json_text(text: str) -> str:
    """Redact serialized JSON. Only its string literals change, so it stays valid."""
    if _secret_registry.find_spans(text):
        text = re.sub(_JSON_STRING_PATTERN, _redact_json_string, text)
    return replace_lone_surrogates(text)


def _redact_json_string(match: re.Match[str]) -> str:
    """Redact a matched JSON string literal. One without credentials keeps its exact escapes."""
    text = json.loads(match[0])
    redacted = redact_text(text)
    return match[0] if redacted == text else json.dumps(redacted, ensure_ascii=False)


def replace_lone_surrogates(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot encode, with U+FFFD."""
    return text if text.isascii() else _compile_pattern("[\ud800-\udfff]").sub("\ufffd", text)


def redact_data(data: Any) -> Any:
    """Return a copy of JSON-like data in which every string, keys included, is redacted."""
    if isinstance(data, dict):
        return {redact_data(key): redact_data(value) for key, value in data.items()}
    if isinstance(data, list):
        return [redact_data(item) for item in data]
    if type(data) is int and 10**7 <= data < 10**40 and str(data) in _secret_registry.secrets:
        return REDACTED  # a numeric password of 8 to 40 digits
    return redact_text(data) if isinstance(data, str) else data


def to_redacted_json(data: Any) -> str:
    """Serialize `redact_data(data)` as compact JSON.

    Most data has no credentials, which one search of its JSON shows faster than a traversal.
    """
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"), check_circular=False)
    if not _JSON_CONTROL_ESCAPE.search(text) and is_free_of_secrets(text):
        return text
    return json.dumps(redact_data(data), separators=(",", ":"))


def format_error(error: BaseException) -> str:
    """Return an exception's redacted message, prefixed with its type unless it is evalkit's."""
    if isinstance(error, BaseExceptionGroup):  # a group's own message only counts its exceptions
        return "; ".join(dict.fromkeys(map(format_error, error.exceptions)))
    if isinstance(error, EvalkitError):
        return redact_text(str(error))
    return redact_text(f"{type(error).__name__}: {error}".removesuffix(": "))
