"""Decoding, version checks and encoding that all of evalkit's stored formats share."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, TypeVar

from evalkit._utils.redaction import redact_json_text, register_secrets
from evalkit.errors import EvalkitError

T = TypeVar("T")
JsonObject = dict[str, Any]

_MERGE_CONFLICT_MARKERS = (b"<<<<<<<", b"=======", b">>>>>>>")


@dataclass(frozen=True)
class VersionedFormat:
    """One kind of stored data.

    Each method's `location` is for error messages: the file, and the line if there is one.

    Attributes:
        version: The version that is written, and the newest that can be read.
        error_type: The exception raised for unreadable data.
        migrations: For an older version, the function that converts it to the next version.
        corruption_hint: What the user can do about corrupt data.
        merge_conflict_hint: What the user can do about an unresolved git merge conflict.
    """

    version: int
    error_type: type[EvalkitError]
    migrations: Mapping[int, Callable[[JsonObject], JsonObject]] = field(default_factory=dict)
    corruption_hint: str = ""
    merge_conflict_hint: str = ""

    def build_error(self, location: str, cause: str) -> EvalkitError:
        """Build the exception for corrupt data."""
        return self.error_type(f"{location}: {cause}. {self.corruption_hint}".strip())

    def decode_json(self, text: bytes | str, location: str) -> JsonObject:
        """Parse `text` as one JSON object, or raise `error_type`."""
        if isinstance(text, bytes) and text.startswith(_MERGE_CONFLICT_MARKERS):
            raise self.error_type(
                f"{location}: a merge conflict is unresolved. {self.merge_conflict_hint}"
            )
        try:
            data = json.loads(text)
        except (ValueError, RecursionError) as error:
            cause = f"not valid JSON: {getattr(error, 'msg', error)}"
            raise self.build_error(location, cause) from error
        if not isinstance(data, dict):
            raise self.build_error(location, "expected a JSON object")
        return data

    def validate_version(self, version: object, location: str) -> int:
        """Return `version`, or raise `error_type` if it is missing or too new to read."""
        if not isinstance(version, int) or version < 1:
            raise self.build_error(location, "it has no format version")
        if version > self.version:
            raise self.error_type(
                f"{location}: format {version} is from a newer evalkit; this one reads up to "
                f"format {self.version}. Upgrade evalkit."
            )
        return version

    def migrate(self, data: JsonObject, version: object, location: str) -> JsonObject:
        """Convert `data` from the stored `version` to the current one. May modify `data`."""
        with self.translate_structure_errors(location):
            for source_version in range(self.validate_version(version, location), self.version):
                if source_version in self.migrations:
                    data = self.migrations[source_version](data)
        return data

    @contextmanager
    def translate_structure_errors(self, location: str) -> Iterator[None]:
        """Raise `error_type` where the block fails on a missing key or a mistyped value."""
        try:
            yield
        except (LookupError, TypeError, AttributeError) as error:
            cause = f"its structure does not match its format version ({error!r})"
            raise self.build_error(location, cause) from error

    def parse_dataclass(self, dataclass_type: type[T], data: Any, location: str) -> T:
        """Validate `data` as a `dataclass_type`, or raise `error_type` naming the bad field."""
        from pydantic import ValidationError

        try:
            instance: T = _get_type_adapter(dataclass_type).validate_python(data)  # type: ignore[arg-type]
        except ValidationError as error:
            first_error = error.errors()[0]
            field_path = ".".join(map(str, first_error["loc"]))
            raise self.build_error(location, f"{field_path}: {first_error['msg']}") from error
        return instance


def encode_json_lines(*items: Any) -> str:
    """Encode each item as a line of JSON, with dataclasses as objects and credentials redacted."""
    register_secrets()
    return redact_json_text("".join(f"{_JSON_ENCODER.encode(item)}\n" for item in items))


def _to_json_value(value: Any) -> Any:
    """Convert a dataclass or a pydantic model to a dict, and any other object to a string."""
    if is_dataclass(value):
        return {attribute.name: getattr(value, attribute.name) for attribute in fields(value)}
    return value.model_dump() if hasattr(value, "model_dump") else str(value)


_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_to_json_value, check_circular=False)


@functools.cache
def _get_type_adapter(dataclass_type: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(dataclass_type)
