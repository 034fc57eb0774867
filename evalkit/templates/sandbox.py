"""A sandboxed Jinja environment in which case data takes precedence over built-in names."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.exceptions import TemplateRuntimeError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from evalkit._utils.text import to_text

# These prefixes put Jinja's global functions and the case's columns in separate namespaces.
_GLOBAL_PREFIX, _COLUMN_PREFIX = "_jinja_", "_column_"


class _DataFirstEnvironment(ImmutableSandboxedEnvironment):
    """An environment in which a missing key is undefined, even if a method has that name."""

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, Mapping) and argument not in obj:
            return self.undefined(obj=obj, name=argument)
        return super().getitem(obj, argument)


def _format_output(value: Any) -> Any:
    """Convert the value of a `{{ }}` expression to text, rejecting an uncalled method."""
    if isinstance(value, Undefined):
        return value
    if callable(value):
        raise TemplateRuntimeError(f"{getattr(value, '__name__', value)} is a method, not data")
    return to_text(value)


def _serialize_json(value: Any, indent: int | None = None) -> str:
    """Serialize `value`. Jinja's own filter sorts keys and escapes non-ASCII and HTML text."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)


_ENV = _DataFirstEnvironment(
    undefined=StrictUndefined,
    keep_trailing_newline=True,
    finalize=_format_output,
    comment_start_string="\0{#",  # disables comments, to preserve Markdown's {#anchor}
)
_ENV.filters["tojson"] = _serialize_json
_ENV.globals = {_GLOBAL_PREFIX + key: value for key, value in _ENV.globals.items()}


class _NameResolver(NodeTransformer):
    """Resolves `cart.items` and `range` to data, and `cart.items()` and `range(3)` to functions."""

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        callee = node.node
        self.generic_visit(node)
        if isinstance(callee, nodes.Getattr):
            node.node = callee
        elif isinstance(callee, nodes.Name) and _GLOBAL_PREFIX + callee.name in _ENV.globals:
            callee.name = _GLOBAL_PREFIX + callee.name
        return node

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        self.generic_visit(node)
        return nodes.Getitem(node.node, nodes.Const(node.attr), node.ctx, lineno=node.lineno)

    def visit_Name(self, node: nodes.Name) -> nodes.Node:
        if node.name == "self":  # Jinja reserves this name for the template
            node.name = _COLUMN_PREFIX + node.name
        return node


@functools.lru_cache(maxsize=1024)
def compile_template(source: str) -> tuple[Template, dict[str, str]]:
    """Compile `source`, and return the template and the column name of each of its variables.

    Raises:
        TemplateSyntaxError: The syntax is invalid, or a tag that loads a file was not expanded.
    """
    tree = _ENV.parse(source)
    for node in tree.find_all((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends)):
        message = 'only a prompt or rubric can use a file, and only as {% include "name.md" %}'
        raise TemplateSyntaxError(message, node.lineno)
    tree = _NameResolver().visit(tree).set_environment(_ENV)
    variables = meta.find_undeclared_variables(tree)
    return _ENV.from_string(tree), {name: name.removeprefix(_COLUMN_PREFIX) for name in variables}
