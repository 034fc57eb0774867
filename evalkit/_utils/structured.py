"""Strict parsing of JSON replies, and their validation against a schema."""

import functools
import json
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from evalkit.errors import ConfigError

Json = dict[str, Any]

_CODE_FENCE_PATTERN = re.compile(r"(```+|~~~+)(?:json)?\s*", re.IGNORECASE)
_JSON_START_PATTERN = re.compile(r"""[{\[]\s*["{\[]|\[\s*-?\d""")
_JSON_STRING_PATTERN = re.compile(r'"(?:[^"\\]|\\.)*+(?:"|\\?$)', re.DOTALL)


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> Json:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return members


_DECODER = json.JSONDecoder(parse_constant=_reject_constant, object_pairs_hook=_build_unique_dict)


def parse_json(text: str) -> Any:
    """Parse strict JSON. Raises ValueError for NaN, a duplicate key or any surrounding text."""
    try:
        return _DECODER.decode(text.strip())
    except RecursionError:
        raise ValueError("nested too deeply") from None


def find_json(text: str) -> Any:
    """Parse the strict JSON that is all of `text`, or all of its only code fence.

    Raises:
        ValueError: There is no such JSON value.
    """
    try:
        return parse_json(text)
    except ValueError:
        fence = _CODE_FENCE_PATTERN.search(text)
        if fence is None or _ends_inside_json(text[: fence.start()]):
            raise
    # The decoder finds the end of the value, because a JSON string may contain a fence.
    try:
        value, end = _DECODER.raw_decode(text, fence.end())
    except RecursionError:
        raise ValueError("nested too deeply") from None
    remainder = text[end:].lstrip()
    if not remainder.startswith(fence[1]):
        raise ValueError("the code fence does not close after the value")
    if fence[1] in remainder.removeprefix(fence[1]):
        raise ValueError("there is more than one code fence")
    return value


def _ends_inside_json(text: str) -> bool:
    """Return whether `text` opens a JSON object or array that it does not close."""
    if (start := _JSON_START_PATTERN.search(text)) is None:
        return False
    syntax = _JSON_STRING_PATTERN.sub("", text[start.start() :])
    return sum(map(syntax.count, "{[")) > sum(map(syntax.count, "}]"))


def build_object_schema(properties: Json) -> Json:
    """Build the schema of an object that requires all of `properties` and allows no others."""
    required = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **required}


class Schema:
    """A validator for a JSON Schema, given as a dict or as a pydantic model.

    The constructor raises ConfigError if the schema is invalid.

    Attributes:
        model: The pydantic model, or None for a dict.
        json: The schema as a dict.
    """

    def __init__(self, schema: Any) -> None:
        import jsonschema
        from referencing import Registry

        self.model: Any = schema if hasattr(schema, "model_json_schema") else None
        self.json: Json = self.model.model_json_schema() if self.model else schema
        default_class = jsonschema.Draft202012Validator
        validator_class: Any = default_class
        if isinstance(self.json, dict) and isinstance(self.json.get("$schema"), str):
            validator_class = jsonschema.validators.validator_for(self.json, default=default_class)
        try:
            validator_class.check_schema(self.json)
        except jsonschema.SchemaError as error:
            raise ConfigError(
                f"Not a JSON Schema, at {error.json_path}: {error.message}."
            ) from None
        checker = None if self.model else default_class.FORMAT_CHECKER  # pydantic checks formats
        # With an empty registry, a remote $ref is an error instead of a download.
        self._validator = validator_class(self.json, registry=Registry(), format_checker=checker)

    def __reduce__(self) -> tuple[Any, ...]:
        return Schema, (self.model or self.json,)

    def iter_errors(self, value: Any) -> Iterator[str]:
        """Yield each validation error of `value`, as "JSON path: message"."""
        if self.model:
            return self._iter_model_errors(value)
        errors = self._validator.iter_errors(value)
        return (f"{error.json_path}: {error.message}" for error in errors)

    def _iter_model_errors(self, value: Any) -> Iterator[str]:
        from pydantic import ValidationError

        try:
            self.model.model_validate_json(json.dumps(value))
        except ValidationError as validation_error:
            for error in validation_error.errors():
                yield f"{_format_json_path(error['loc'])}: {error['msg']}"

    def parse(self, text: str) -> Any:
        """Parse and validate a structured reply, correcting the letter case of enum values.

        Raises:
            ValueError: `text` is not strict JSON, or does not match the schema.
        """
        value = parse_json(text)
        for error in list(self._validator.iter_errors(value)):
            if (option := _match_enum_ignoring_case(error)) is None:
                raise ValueError(f"{error.json_path}: {error.message}")
            if error.path:
                *parent_keys, last_key = error.path
                functools.reduce(operator.getitem, parent_keys, value)[last_key] = option
            else:
                value = option
        if self.model and (message := next(self._iter_model_errors(value), None)):
            raise ValueError(message)
        return value


def _format_json_path(keys: Iterable[int | str]) -> str:
    return "$" + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)


def _match_enum_ignoring_case(error: Any) -> str | None:
    """Return the only enum value that differs from the rejected one just in letter case, or None.

    Some Claude models change the letter case of enum values.
    """
    if error.validator != "enum" or not isinstance(error.instance, str):
        return None
    options = [option for option in error.validator_value if isinstance(option, str)]
    matches = [option for option in options if option.casefold() == error.instance.casefold()]
    return matches[0] if len(matches) == 1 else None
