"""Selection of the part of an output to score: a JSON field, or an extracted value."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypedDict

from evalkit._utils.binding import get_function_name
from evalkit._utils.file_access import observe_reads
from evalkit._utils.fingerprint import compute_fingerprint
from evalkit._utils.structured import find_json
from evalkit._utils.text import to_text, truncate_line
from evalkit.cases.cells import to_json_value
from evalkit.errors import ConfigError, format_suggestion

Extractor = str | re.Pattern[str] | Callable[[Any], Any]

MISSING = object()  # marks an absent field, since None is a valid JSON value


class PartOptions(TypedDict, total=False):
    """Options that select the part of the output to score. Every built-in scorer takes them.

    Attributes:
        field: Dotted path into a JSON output, such as "answer.text". In a list, "items.0" is one
            item, and "items.name" is the `name` of every item. A missing field fails the trial.
        extract: A regular expression, whose last match (or that match's first group) is scored,
            or a function that returns the part to score. No match, or None, fails the trial.
            With `field`, it is applied to that field of a JSON output. For any other output,
            it selects the JSON from which `field` is read.
    """

    field: str | None
    extract: Extractor | None


class MissingPartError(Exception):
    """The output lacks the selected part. The message becomes the failing score's reason."""


class OutputPart:
    """A validated selection of part of an output. It is falsy if it selects the entire output.

    See `PartOptions` for the arguments.
    """

    def __init__(self, field: str | None = None, extract: Extractor | None = None) -> None:
        if field is not None and not (isinstance(field, str) and field):
            raise ConfigError(f"field must be a dotted path, such as 'answer.text', not {field!r}.")
        self.field = field
        try:
            self.extract = compile_pattern(extract) if isinstance(extract, str) else extract
        except ValueError as error:
            raise ConfigError(f"extract: {error}.") from None
        if not (isinstance(self.extract, re.Pattern | None) or callable(self.extract)):
            raise ConfigError(f"extract must be a pattern or a function, not {extract!r}.")

    def __bool__(self) -> bool:
        return bool(self.field or self.extract)

    def __str__(self) -> str:
        source = f"the field {self.field}" if self.field else "the output"
        if isinstance(self.extract, re.Pattern):
            return f"the last match of {truncate_line(self.extract.pattern)} in {source}"
        if self.extract:
            return f"what {get_function_name(self.extract)} extracts from {source}"
        return source

    @property
    def fingerprint_inputs(self) -> list[Any]:
        """The data that this selection adds to a scorer's fingerprint."""
        if isinstance(self.extract, re.Pattern):
            return [self.field, self.extract.pattern, self.extract.flags]
        return [self.field, self.extract and compute_fingerprint(self.extract)]

    def extract_from(self, output: Any) -> Any:
        """Return the selected part of an output, or raise MissingPartError.

        For a JSON output, `field` is applied first. For any other, `extract` finds the JSON first.
        """
        if self.field and isinstance(try_parse_json(output), dict | list):
            return self._apply_extractor(get_output_field(output, self.field))
        extracted = self._apply_extractor(output)
        return get_output_field(extracted, self.field) if self.field else extracted

    def _apply_extractor(self, data: Any) -> Any:
        """Apply `extract`, if it is set. Raise MissingPartError if it extracts nothing."""
        if isinstance(self.extract, re.Pattern):
            return _extract_last_match(self.extract, to_text(data))
        if not self.extract:
            return data
        with observe_reads(self.extract):
            extracted = to_json_value(self.extract(data))
        if extracted is None:
            raise MissingPartError(f"{get_function_name(self.extract)} extracted nothing")
        return extracted


def _extract_last_match(pattern: re.Pattern[str], text: str) -> str:
    """Return the first matched group of the last non-empty match, or else that entire match."""
    matches = [match for match in pattern.finditer(text) if match[0]]
    if not matches:
        raise MissingPartError(f"no match for {truncate_line(pattern.pattern)}")
    last_match = matches[-1]
    return next((group for group in last_match.groups() if group is not None), last_match[0])


def compile_pattern(source: str) -> re.Pattern[str]:
    """Compile a user's regular expression. Raise ValueError if it is empty or invalid."""
    if not source:
        raise ValueError("the pattern is empty")
    try:
        return re.compile(source)
    except re.error as error:
        raise ValueError(f"{source!r} is not a regular expression: {error}") from None


def get_output_field(output: Any, path: str) -> Any:
    """Return the value at `path` in a JSON output or JSON text, or raise MissingPartError."""
    data = try_parse_json(output)
    if not isinstance(data, dict | list):
        raise MissingPartError(
            f"the output has no field {path}, as it is not JSON: {truncate_line(to_text(data))}"
        )
    value = get_value_at_path(data, path)
    if value is MISSING:
        hint = format_suggestion(path, data) if isinstance(data, dict) and data else ""
        raise MissingPartError(f"the output has no field {path}. {hint}".rstrip(". "))
    return value


def get_value_at_path(data: Any, path: str) -> Any:
    """Return the value at a dotted path such as `a.b`, or `MISSING`.

    A key that equals the entire path takes precedence. In a list, `0` or `[0]` selects one item,
    and a name selects that key of every item.
    """
    if not isinstance(data, dict | list):
        return MISSING
    if isinstance(data, dict) and path in data:
        return data[path]
    key, _, remaining_path = path.replace("[", ".").replace("]", "").lstrip(".").partition(".")
    if isinstance(data, list) and not key.removeprefix("-").isdecimal():
        values = [get_value_at_path(item, path) for item in data]
        return MISSING if MISSING in values else values
    try:
        child = data[key] if isinstance(data, dict) else data[int(key)]
    except LookupError:
        return MISSING
    return get_value_at_path(child, remaining_path) if remaining_path else child


def try_parse_json(value: Any) -> Any:
    """Parse a string that is JSON, bare or in a code fence. Return any other value unchanged.

    Booleans are case-insensitive, because spreadsheets write TRUE and FALSE.
    """
    if isinstance(value, str):
        with suppress(ValueError):
            return find_json(value.lower() if value.strip().lower() in ("true", "false") else value)
    return value
