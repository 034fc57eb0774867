"""Conversion of schemas to OpenAI's strict mode, and of replies back to the original schema.

Strict mode requires an object at the root, so any other schema is wrapped in one. It also requires
every property, so an optional property is made nullable, and its null is removed from the reply.
"""

import functools
import json
from contextlib import suppress
from typing import Any

from evalkit._utils.structured import build_object_schema, parse_json
from evalkit.providers.messages import Json
from evalkit.providers.schema_subset import SchemaSubset, UnsupportedSchemaError, iter_subschemas

_NUMBER_CONSTRAINTS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_SIZE_CONSTRAINTS = {"minLength", "maxLength", "minItems", "maxItems"}
_STRICT_MODE_SUBSET = SchemaSubset(_NUMBER_CONSTRAINTS | _SIZE_CONSTRAINTS, supports_recursion=True)
_WRAPPER_KEY = "value"


class OutputFormat:
    """An output schema in the form that OpenAI accepts.

    A schema that strict mode cannot express is sent with `strict` off. The model still sees it, and
    the reply is validated locally.

    Attributes:
        json: The request's `name`, `schema` and `strict` fields.
    """

    def __init__(self, schema: Json) -> None:
        try:
            self._subset_schema: Json | None = _STRICT_MODE_SUBSET.convert(schema)
        except UnsupportedSchemaError:
            self._subset_schema = None
        schema = _require_all_properties(self._subset_schema) if self._subset_schema else schema
        self._is_wrapped = schema.get("type") != "object"
        self.json = {
            "name": "output",
            "schema": _wrap_in_object(schema) if self._is_wrapped else schema,
            "strict": self._subset_schema is not None,
        }

    def restore(self, text: str) -> str:
        """Return a reply's text without the wrapper object and the nulls of omitted properties.

        Invalid JSON is returned unchanged, so that schema validation reports the error.
        """
        with suppress(ValueError):
            wire_value = value = parse_json(text)
            if self._is_wrapped and isinstance(value, dict) and value.keys() == {_WRAPPER_KEY}:
                value = value[_WRAPPER_KEY]
            if self._subset_schema:
                value = _remove_placeholder_nulls(value, self._subset_schema, self._subset_schema)
            if value != wire_value:
                return json.dumps(value, ensure_ascii=False)
        return text


def get_output_format(schema: Json) -> OutputFormat:
    """Return the cached output format of `schema`."""
    return _build_output_format(json.dumps(schema))


@functools.lru_cache(maxsize=64)
def _build_output_format(schema_json: str) -> OutputFormat:
    return OutputFormat(json.loads(schema_json))


def _wrap_in_object(schema: Json) -> Json:
    """Return an object schema whose only property is `schema`. Definitions stay at the root."""
    definitions = {key: schema[key] for key in schema.keys() & {"$defs", "definitions"}}
    value_schema = {key: value for key, value in schema.items() if key not in definitions}
    return build_object_schema({_WRAPPER_KEY: value_schema}) | definitions


def _require_all_properties(schema: Json) -> Json:
    """Return a copy of `schema` in which optional properties are required and nullable."""
    strict_schema: Json = json.loads(json.dumps(schema))
    for node in list(iter_subschemas(strict_schema)):
        if "$ref" in node and node.keys() - {"$ref", "$defs"}:  # $ref may have no sibling keywords
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
        if (properties := node.get("properties")) is None:
            continue
        for name in _find_optional_non_nullable(node, schema):
            properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
        if set(node.setdefault("required", [])) != set(properties):
            node["required"] = list(properties)
    return strict_schema


def _resolve_variants(schema: Json, root: Json) -> list[Json]:
    """Return the concrete schemas that a value may match, expanding `$ref` and `anyOf`."""
    if "$ref" in schema:
        return _resolve_variants(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "anyOf" in schema:
        return [leaf for option in schema["anyOf"] for leaf in _resolve_variants(option, root)]
    return [schema]


def _find_optional_non_nullable(object_schema: Json, root: Json) -> set[str]:
    """Return the names of the properties for which null can only mean "omitted"."""
    return {
        name
        for name, subschema in object_schema["properties"].items()
        if name not in object_schema.get("required", ())
        and not any("null" in variant["type"] for variant in _resolve_variants(subschema, root))
    }


def _remove_placeholder_nulls(value: Any, schema: Json, root: Json) -> Any:
    """Return `value` without the null properties that mean "omitted" in every matching variant."""
    variants = _resolve_variants(schema, root)
    if isinstance(value, list):
        item_schema = {"anyOf": [variant["items"] for variant in variants if "items" in variant]}
        return [_remove_placeholder_nulls(item, item_schema, root) for item in value]
    if not isinstance(value, dict):
        return value
    matches = [match for match in variants if value.keys() == match.get("properties", {}).keys()]
    if not (value and matches):
        return value
    omittable = set.intersection(*(_find_optional_non_nullable(match, root) for match in matches))
    restored = {}
    for name, item in value.items():
        if item is not None or name not in omittable:
            property_schema = {"anyOf": [match["properties"][name] for match in matches]}
            restored[name] = _remove_placeholder_nulls(item, property_schema, root)
    return restored
