"""Hashing of Python source and resolution of its imports, without executing it.

A hash ignores comments, layout, docstrings and annotations that cannot affect behaviour, and is the
same on every version of Python.
"""

import ast
import functools
import importlib.util
import linecache
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from evalkit._utils.credentials import remove_known_keys
from evalkit._utils.text import compute_digest

_parser_lock = threading.Lock()  # `ast.parse` is not thread-safe in some releases of Python 3.11


class SourceSummary(NamedTuple):
    """The properties of a module or function that a fingerprint needs.

    Attributes:
        digest: Hash of the syntax tree.
        imports: The dotted names that it imports at any depth, with leading dots if relative.
        uses_suite: Whether it refers to the name `Suite`.
    """

    digest: str
    imports: list[str]
    uses_suite: bool = False


@functools.lru_cache(maxsize=4096)
def summarize_source(source: bytes) -> SourceSummary:
    """Summarize a module. One with a syntax error is hashed as text."""
    tree = _parse_source(source)
    return _summarize_nodes([tree or ast.Constant(source.replace(b"\r\n", b"\n"))])


def summarize_function(code: CodeType, source: bytes | None) -> SourceSummary:
    """Summarize a function's parameters and body, or its bytecode if it has no source.

    Args:
        code: The function's code.
        source: The source of its module. Default: that of its file or notebook cell.
    """
    definitions = _index_functions(source or "".join(linecache.getlines(code.co_filename)))
    # Of several lambdas on a line, the function is the innermost one that spans its instructions.
    starts = [(line, column) for line, _, column, _ in code.co_positions() if line and column]
    for node in reversed(definitions.get((code.co_firstlineno, code.co_name), [])):
        if not isinstance(node, ast.Lambda):
            return _summarize_nodes([node.args, *node.body])
        end = (node.end_lineno, node.end_col_offset)
        if all((node.lineno, node.col_offset) < start < end for start in starts):
            return _summarize_nodes([node.args, node.body])
    bytecode = [
        [part.co_code, part.co_names, [c for c in part.co_consts if not isinstance(c, CodeType)]]
        for part in walk_code(code)
    ]
    return SourceSummary(compute_digest(ascii(bytecode)), [])


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of the functions, classes and comprehensions nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def resolve_import(target: str, importer_path: str) -> list[tuple[str, str]]:
    """Return the name and path of each module that importing `target` executes.

    The importer's own directory is searched first, because `sys.path` may now be another suite's.
    """
    parts = target.lstrip(".").split(".")
    level = len(target) - len(target.lstrip("."))
    ancestors = list(Path(importer_path).parents)
    root = next((path for path in ancestors if not (path / "__init__.py").exists()), ancestors[0])
    if level:
        package = ancestors[min(level, len(ancestors)) - 1]
        root = root if root in package.parents else package.parent
        return _find_modules(root, [*package.relative_to(root).parts, *parts])
    if parts[0] in sys.stdlib_module_names:
        return []
    modules = _find_modules(root, parts)
    with suppress(ImportError, ValueError):
        if not modules and (spec := importlib.util.find_spec(parts[0])):
            for location in spec.submodule_search_locations or [spec.origin or ""]:
                modules += _find_modules(Path(location).parent, parts)
    return modules


def _find_modules(root: Path, parts: list[str]) -> list[tuple[str, str]]:
    """Return the name and path of the module under `root`, if any, for each prefix of `parts`."""
    return [
        (".".join(parts[:length]), str(path))
        for length in range(1, len(parts) + 1)
        for suffix in ("/__init__.py", ".py")
        if (path := root / ("/".join(parts[:length]) + suffix)).is_file()
    ]


def _parse_source(source: str | bytes) -> ast.Module | None:
    with _parser_lock, suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(source)
    return None


@functools.lru_cache(maxsize=64)
def _index_functions(source: str | bytes) -> dict[tuple[int, str], list[Any]]:
    """Group function definitions by their first line and name, with outer ones first."""
    definitions: dict[tuple[int, str], list[Any]] = {}
    for node in ast.walk(_parse_source(source) or ast.Pass()):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            line = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            definitions.setdefault((line, getattr(node, "name", "<lambda>")), []).append(node)
    return definitions


def _summarize_nodes(nodes: list[ast.AST]) -> SourceSummary:
    """Summarize syntax trees iteratively, since a long `elif` chain is deeply nested."""
    tokens: list[str] = []
    imports: list[str] = []
    pending = [(node, False) for node in nodes if not _is_inert(node, None)]
    while pending:
        node, keeps_annotations = pending.pop()
        match node:
            case ast.Import(aliases):
                imports += [alias.name for alias in aliases]
            case ast.ImportFrom(module, aliases, level):
                prefix = "." * level + (f"{module}." if module else "")
                imports += [prefix + alias.name for alias in aliases]
            case ast.AnnAssign(target, _, value) if value and not keeps_annotations:
                node = ast.Assign([target], value)
            case ast.ClassDef():  # pydantic and dataclass fields
                keeps_annotations = True
            case ast.FunctionDef() | ast.AsyncFunctionDef():  # a decorator may read them
                keeps_annotations = bool(node.decorator_list)
        tokens.append(type(node).__name__)
        for field, content in ast.iter_fields(node):
            is_ignored_annotation = field in ("annotation", "returns") and not keeps_annotations
            # An empty field adds no token, because each version of Python adds some.
            if content is None or field == "kind" or is_ignored_annotation:
                continue
            for item in content if isinstance(content, list) else [content]:
                if not isinstance(item, ast.AST):
                    tokens.append(f"{field}={item!a}")
                elif not _is_inert(item, node):
                    tokens.append(field)
                    pending.append((item, keeps_annotations))
    uses_suite = "id='Suite'" in tokens or "attr='Suite'" in tokens
    return SourceSummary(compute_digest(remove_known_keys(" ".join(tokens))), imports, uses_suite)


def _is_inert(node: ast.AST, parent: ast.AST | None) -> bool:
    """Return whether `node` is a docstring, `pass`, or Python 3.12's padding of an f-string."""
    if isinstance(parent, ast.JoinedStr):
        return isinstance(node, ast.Constant) and not node.value
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Pass)
