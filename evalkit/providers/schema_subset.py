"""Conversion of a JSON Schema to the subset that a provider can enforce.

A constraint that the provider cannot enforce moves into the description, and the reply is validated
against the original schema afterwards. A structure that the provider cannot generate is an error.
"""

import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from evalkit.providers.messages import Json

_ANNOTATION_KEYS = ("title", "description")
_IGNORED_KEYS = ("$defs", "definitions", "$schema", "$id", "$comment", "$anchor", "discriminator")
_TYPE_KEYS = ("type", "properties", "required", "additionalProperties", "items", "enum", "const")
# Matches a lookaround, a word boundary or a backreference.
_UNSUPPORTED_REGEX_PATTERN = re.compile(r"\(\?<?[=!]|\\[bB1-9]")
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "pattern": "string"}


@dataclass(frozen=True)
class SchemaSubset:
    """What a provider supports, in addition to types, enums, `anyOf`, `$ref` and closed objects.

    Attributes:
        constraints: The supported constraint keywords, such as "minimum".
        extra_formats: The supported values of `format`, besides those that every provider has.
        supports_recursion: Whether a definition may refer to itself.
    """

    constraints: Container[str] = ()
    extra_formats: Container[str] = ()
    supports_recursion: bool = False

    def supports(self, keyword: str, value: Any) -> bool:
        """Return whether the provider accepts `keyword` with this value."""
        match keyword:
            case "format":
                return value in _FORMATS or value in self.extra_formats
            case "pattern":
                return not _UNSUPPORTED_REGEX_PATTERN.search(value)
            case "minItems" if value <= 1:
                return True
        return keyword in self.constraints or keyword in _ANNOTATION_KEYS

    def convert(self, schema: Json) -> Json:
        """Convert `schema` to this subset, with its definitions under the root's `$defs`.

        Raises:
            UnsupportedSchemaError: If the provider cannot generate the values that it describes.
        """
        converter = _SchemaConverter(self, schema)
        root = converter.convert(schema, "$")
        return (root | {"$defs": converter.definitions}) if converter.definitions else root


class UnsupportedSchemaError(Exception):
    """A schema has no equivalent in a subset. The message gives the JSON path and the reason."""


def iter_subschemas(schema: Json) -> Iterator[Json]:
    """Yield a converted schema and all of its subschemas."""
    yield schema
    children = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for child in [*children, *schema.get("anyOf", []), *filter(None, [schema.get("items")])]:
        yield from iter_subschemas(child)


class _SchemaConverter:
    """Converts the subschemas of one root schema, and collects the definitions that they use.

    In every method, `path` is the JSON path of the described value, for error messages.
    """

    def __init__(self, subset: SchemaSubset, root: Json) -> None:
        self._subset, self._root = subset, root
        self.definitions: Json = {}
        self._definition_names: dict[str, str] = {}  # keyed by reference
        self._reference_stack: list[str] = []  # the references that are being converted

    def convert(self, schema: Any, path: str) -> Json:
        """Return the equivalent of one subschema in the subset."""
        if not isinstance(schema, dict):
            raise UnsupportedSchemaError(f"{path} may be any value")
        schema = _omit_keys(schema, _IGNORED_KEYS)
        if "$ref" in schema:
            return self._convert_reference(schema, path)
        if parts := schema.pop("allOf", None):
            return self._convert_all_of([*parts, schema], path)
        if options := schema.pop("anyOf", None) or schema.pop("oneOf", None):
            return self._convert_union(options, schema, path)
        return self._convert_type(schema, path) | self._convert_constraints(schema)

    def _convert_reference(self, schema: Json, path: str) -> Json:
        reference = schema.pop("$ref")
        if schema.keys() & _TYPE_KEYS:
            return self._convert_all_of([{"$ref": reference}, schema], path)
        if reference in self._reference_stack and not self._subset.supports_recursion:
            raise UnsupportedSchemaError(f"{path} is recursive")
        if reference not in self._definition_names:
            name = re.sub(r"[^\w.-]", "_", reference.rpartition("/")[2])
            while name in self._definition_names.values():
                name += "_"
            self._definition_names[reference] = name
            self._reference_stack.append(reference)
            self.definitions[name] = self.convert(self._resolve_reference(reference, path), path)
            self._reference_stack.pop()
        return {"$ref": f"#/$defs/{self._definition_names[reference]}"} | _build_annotations(schema)

    def _resolve_reference(self, reference: str, path: str) -> Any:
        target: Any = {"#": self._root}
        try:
            for segment in unquote(reference).split("/"):
                key = segment.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise UnsupportedSchemaError(
                f"{path} refers to {reference}, outside the schema"
            ) from None
        return target

    def _convert_all_of(self, parts: list[Any], path: str) -> Json:
        """Merge the properties and keywords of `parts` into one schema, and convert it."""
        merged: Json = {}
        references: list[str] = []
        for part in parts:
            while isinstance(part, dict) and (reference := part.get("$ref")):
                if reference in self._reference_stack or references.count(reference) > len(parts):
                    raise UnsupportedSchemaError(f"{path} is recursive")
                references.append(reference)
                target = self._resolve_reference(reference, path)
                part = _merge_schemas(target, _omit_keys(part, ("$ref",)))
            merged = _merge_schemas(merged, part)
        self._reference_stack += references
        converted = self.convert(merged, path)
        del self._reference_stack[len(self._reference_stack) - len(references) :]
        return converted

    def _convert_union(self, options: list[Any], schema: Json, path: str) -> Json:
        """Convert to `anyOf`. It may have no sibling type keywords, so each option gets them."""
        if schema.keys() & _TYPE_KEYS:
            shared_keywords = _omit_keys(schema, _ANNOTATION_KEYS)
            options = [{"allOf": [shared_keywords, option]} for option in options]
            schema = {key: schema[key] for key in _ANNOTATION_KEYS if key in schema}
        converted_options = [self.convert(option, path) for option in options]
        return {"anyOf": converted_options} | _build_annotations(schema)

    def _convert_type(self, schema: Json, path: str) -> Json:
        if literals := {key: schema[key] for key in ("enum", "const") if key in schema}:
            values = schema["enum"] if "enum" in schema else [schema["const"]]
            if not all(type(value) in _TYPE_NAMES for value in values):
                raise UnsupportedSchemaError(f"{path} has a list or an object among its choices")
            type_names = list(dict.fromkeys(_TYPE_NAMES[type(value)] for value in values))
            return {"type": type_names[0] if len(type_names) == 1 else type_names} | literals
        implied_types = (name for key, name in _IMPLIED_TYPES.items() if key in schema)
        if (json_type := schema.get("type") or next(implied_types, None)) is None:
            raise UnsupportedSchemaError(f"{path} may be any value")
        converted = {"type": json_type}
        if "object" in json_type:
            converted |= self._convert_object(schema, path)
        if "array" in json_type:
            converted["items"] = self.convert(_get_item_schema(schema), f"{path}[]")
        return converted

    def _convert_object(self, schema: Json, path: str) -> Json:
        properties, additional = schema.get("properties", {}), schema.get("additionalProperties")
        is_mapping = (isinstance(additional, dict) and additional) or "patternProperties" in schema
        is_unconstrained = not properties and additional is not False
        if is_mapping or is_unconstrained or set(schema.get("required", ())) - set(properties):
            raise UnsupportedSchemaError(f"{path} is an object whose keys are not all listed")
        converted = {key: self.convert(child, f"{path}.{key}") for key, child in properties.items()}
        required = {"required": schema["required"]} if "required" in schema else {}
        return {"properties": converted, "additionalProperties": False} | required

    def _convert_constraints(self, schema: Json) -> Json:
        """Keep the supported constraints, and move the others into the description."""
        keywords = _omit_keys(schema, _TYPE_KEYS)
        kept = {key: value for key, value in keywords.items() if self._subset.supports(key, value)}
        return kept | _build_annotations(keywords, enforced_keys=kept)


def _get_item_schema(schema: Json) -> Any:
    """Return a schema that matches any item of an array. A tuple's order is not enforced."""
    items = schema.get("items")
    options = [*schema.get("prefixItems", []), *(items if isinstance(items, list) else [items])]
    options = [option for option in options if option not in (None, False)]
    return {"anyOf": options} if len(options) > 1 else next(iter(options), None)


def _merge_schemas(first: Any, second: Any) -> Json:
    """Combine `properties`, `required` and `allOf`. For any other keyword, `second` wins."""
    first, second = (part if isinstance(part, dict) else {} for part in (first, second))
    merged: Json = first | second
    for key in first.keys() & second.keys():
        if key == "properties":
            old, new = first[key], second[key]
            merged[key] = {name: _merge_schemas(old.get(name), new.get(name)) for name in old | new}
        elif key in ("required", "allOf"):
            merged[key] = first[key] + [item for item in second[key] if item not in first[key]]
    return merged


def _omit_keys(schema: Json, keys: Container[str]) -> Json:
    return {key: value for key, value in schema.items() if key not in keys}


def _build_annotations(schema: Json, enforced_keys: Iterable[str] = ()) -> Json:
    """Return the title, and a description that lists the keywords that are not enforced."""
    annotations = {key: schema[key] for key in _ANNOTATION_KEYS if key in schema}
    if unenforced := _omit_keys(schema, {*_ANNOTATION_KEYS, *enforced_keys}):
        constraints = ", ".join(f"{key}: {value}" for key, value in unenforced.items())
        paragraphs = [annotations.get("description"), f"{{{constraints}}}"]
        annotations["description"] = "\n\n".join(filter(None, paragraphs))
    return annotations
