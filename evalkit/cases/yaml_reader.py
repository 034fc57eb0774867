"""A strict YAML reader in which `no`, `0123`, `12:30` and dates stay strings."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalkit.cases.cells import (
    MAX_CELLS,
    MAX_DEPTH,
    MAX_DEPTH_MESSAGE,
    MAX_YAML_BYTES,
    MISSING_ROW_LIST_MESSAGE,
    ROW_LIST_KEYS,
    build_line_error,
    normalize_column_name,
    read_text,
)
from evalkit.errors import DataError

if TYPE_CHECKING:
    from yaml import MarkedYAMLError, Node

TAG_PREFIX = "tag:yaml.org,2002:"
# An unquoted scalar that matches none of these is a string. "float" covers integers too.
_IMPLICIT_TAG_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "float": r"-?((0|[1-9][0-9]{0,99})(\.[0-9]+)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?",
    "merge": r"<<",
}
_JSON_SCALAR_TAGS = {TAG_PREFIX + name for name in ("bool", "int", "float")}
_MAX_EXPANDED_VALUES = MAX_CELLS // 2
_CHARS_PER_VALUE = 25  # a string counts as one more value for each this many characters


def read_yaml(path: str | Path) -> Any:
    """Read a YAML file as dicts, lists and scalars. A duplicate key raises DataError."""
    root = _compose_document(path, read_text(path, MAX_YAML_BYTES))
    return None if root is None else _construct_value(path, root)


def find_yaml_key_line(path: str | Path, keys: Sequence[str | int]) -> int:
    """Return the line number of a nested key, or of its deepest ancestor that exists."""
    node = _compose_document(path, read_text(path, MAX_YAML_BYTES))
    line = 1
    for key in keys:
        if node is None or isinstance(node.value, str):
            break
        children = {
            item[0].value if isinstance(item, tuple) else str(index): item
            for index, item in enumerate(node.value)
        }
        child = children.get(str(key))
        if child is None:
            break
        key_node, node = child if isinstance(child, tuple) else (child, child)
        line = _get_line_number(key_node)
    return line


def iter_yaml_rows(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yield the line number and the value of each row of a YAML table."""
    row_list = find_yaml_row_list(path, text)
    for node in row_list.value if row_list else []:
        yield _get_line_number(node), _construct_value(path, node, is_row=True)


def find_yaml_row_list(path: Path, text: str) -> Node | None:
    """Return the sequence node that lists the rows, or None if it is null or the file is empty."""
    node = _compose_document(path, text)
    if node is not None and node.tag.endswith(":map"):
        row_lists = [
            value for key, value in node.value if normalize_column_name(key.value) in ROW_LIST_KEYS
        ]
        if len(row_lists) != 1:
            raise _build_node_error(path, node, f"{MISSING_ROW_LIST_MESSAGE}, given once")
        node = row_lists[0]
    if node is None or node.tag.endswith(":null"):
        return None
    if not node.tag.endswith(":seq"):
        raise _build_node_error(path, node, MISSING_ROW_LIST_MESSAGE)
    return node


def _get_line_number(node: Any) -> int:
    """Return the 1-based line on which a node or a parser event starts."""
    return int(node.start_mark.line) + 1


def _build_node_error(path: str | Path, node: Any, cause: str) -> DataError:
    return build_line_error(path, _get_line_number(node), cause)


@cache
def _get_loader_class() -> Any:
    """Return a libyaml loader class that resolves only _IMPLICIT_TAG_PATTERNS."""
    import yaml

    loader_class: Any = type("Loader", (yaml.CBaseLoader,), {})
    for name, pattern in _IMPLICIT_TAG_PATTERNS.items():
        loader_class.add_implicit_resolver(TAG_PREFIX + name, re.compile(f"(?:{pattern})$"), None)
    return loader_class


def _compose_document(path: str | Path, text: str) -> Node | None:
    """Parse `text` into nodes, which record their offsets. Return None for an empty document."""
    import yaml

    try:
        _check_limits(path, text)
        root: Node | None = yaml.compose(text, _get_loader_class())
    except yaml.MarkedYAMLError as error:
        raise _build_syntax_error(path, text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise build_line_error(path, line, f"not valid YAML: {error.reason}") from None
    return root


def _build_syntax_error(path: str | Path, text: str, error: MarkedYAMLError) -> DataError:
    """Convert a parser error to a DataError, with a hint for common mistakes."""
    line_index = error.problem_mark.line if error.problem_mark else 0
    cause = " ".join(filter(None, [error.context, error.problem]))
    if text.startswith("```"):
        cause = "it starts with a Markdown code fence. Delete both fences"
    if "nesting depth" in cause:  # libyaml reads ahead, so it may reach its own limit first
        cause = MAX_DEPTH_MESSAGE
    if "\t" in "".join(text.split("\n")[line_index : line_index + 1]):
        cause += ". Indent with spaces, not tabs"
    if ":\xa0" in text:
        cause += ". A colon is followed by a no-break space; type a plain one"
    return build_line_error(path, line_index + 1, f"not valid YAML: {cause}")


def _check_limits(path: str | Path, text: str) -> None:
    """Raise DataError if the document is too deep, or too large once its aliases are expanded.

    Sizes are summed from parser events, so no alias is actually expanded.
    """
    import yaml

    value_count = 0
    size_by_anchor: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # anchor, and value_count at the start
    for event in yaml.parse(text, _get_loader_class()):
        if isinstance(event, yaml.ScalarEvent):
            size_by_anchor[event.anchor] = 1 + len(event.value) // _CHARS_PER_VALUE
            value_count += size_by_anchor[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            value_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_at_start = open_collections.pop()
            size_by_anchor[anchor] = value_count - count_at_start
        elif isinstance(event, yaml.AliasEvent):
            value_count += size_by_anchor.get(event.anchor, 0)
        if len(open_collections) > MAX_DEPTH:
            raise _build_node_error(path, event, MAX_DEPTH_MESSAGE)
        if value_count > _MAX_EXPANDED_VALUES:
            cause = f"with aliases expanded, more than the limit of {_MAX_EXPANDED_VALUES:,} values"
            raise _build_node_error(path, event, cause)


def _construct_value(path: str | Path, node: Node, depth: int = 0, *, is_row: bool = False) -> Any:
    """Convert a node to dicts, lists and scalars, applying `<<` merge keys.

    If `is_row`, a cell that would change when parsed as a number, such as 1.10, stays a string, as
    it does in CSV.
    """
    if depth > MAX_DEPTH:
        raise _build_node_error(path, node, MAX_DEPTH_MESSAGE)
    if isinstance(node.value, str):
        return _construct_scalar(path, node)
    if node.tag == TAG_PREFIX + "seq":
        return [_construct_value(path, item, depth + 1) for item in node.value]
    if node.tag != TAG_PREFIX + "map":
        raise _build_node_error(path, node, f"the tag {node.tag} is not supported")
    explicit: dict[str, Any] = {}
    inherited: dict[str, Any] = {}
    for key, child in node.value:
        if not isinstance(key.value, str):
            cause = "a key must be text. Quote a value that starts with {"
            raise _build_node_error(path, key, cause)
        if key.value in explicit:
            raise _build_node_error(path, key, f"the key {key.value!r} is given twice")
        if key.tag == TAG_PREFIX + "merge":
            for base in child.value if child.tag == TAG_PREFIX + "seq" else [child]:
                if base.tag != TAG_PREFIX + "map":
                    raise _build_node_error(path, key, "<< takes a mapping, or a list of mappings")
                inherited = _construct_value(path, base, depth + 1, is_row=is_row) | inherited
        else:
            value = _construct_value(path, child, depth + 1)
            is_lossy = is_row and type(value) in (int, float) and str(value) != child.value
            explicit[key.value] = child.value if is_lossy else value
    return inherited | explicit


def _construct_scalar(path: str | Path, node: Node) -> Any:
    """Convert a scalar node to a string, None, a boolean or a number."""
    if node.tag in (TAG_PREFIX + "str", TAG_PREFIX + "merge"):
        return node.value
    if node.tag == TAG_PREFIX + "null":
        return None
    if node.tag in _JSON_SCALAR_TAGS:
        with suppress(ValueError):
            # JSON needs `true` in lower case, and 0.5 for .5.
            return json.loads(re.sub(r"^(-?)\.", r"\g<1>0.", node.value.lower()))
    raise _build_node_error(path, node, f"the tag {node.tag} is not supported here")
