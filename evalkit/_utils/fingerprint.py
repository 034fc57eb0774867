"""The fingerprint of a callable: its bound arguments, and the project modules that it imports.

A script (a notebook, a test module or a file that uses `Suite`) also holds the task and the cases,
so it is not hashed whole. Its functions are hashed by their source and the globals that they name.
"""

import datetime
import dis
import functools
import inspect
import re
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, get_args, get_origin

from evalkit._utils.credentials import extract_env_secrets
from evalkit._utils.file_access import ImportSnapshot, is_library_path, snapshot_imports
from evalkit._utils.project_files import find_project_root
from evalkit._utils.python_source import (
    SourceSummary,
    resolve_import,
    summarize_function,
    summarize_source,
    walk_code,
)
from evalkit._utils.redaction import REDACTED, redact_text, register_secrets
from evalkit._utils.text import compute_digest

_MAX_DEPTH = 60
_SCALARS = (bytes, Number, range, datetime.date, datetime.time, datetime.timedelta)
_COLLECTIONS = (dict, MappingProxyType, list, tuple, deque, set, frozenset)
# Methods that return the contents of an evalkit, pandas or NumPy object.
_EXPORT_METHODS = ("compute_fingerprint", "get_fingerprint_data", "to_dict", "tolist")
# The attributes that define objects of these standard types.
_DEFINING_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    re.Pattern: ("pattern", "flags"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    MethodType: ("__func__", "__self__"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    type(len): ("__name__", "__self__"),
}
_SCRIPT_FILE_PATTERN = r"test_.*\.py|.*_test\.py|conftest\.py"


def compute_fingerprint(function: Callable[..., Any]) -> str:
    """Hash a function, class, partial or callable object, but no data file that it reads."""
    return CodeDependencies(function).fingerprint


class CodeDependencies:
    """The code and values that a callable depends on. Finding them imports nothing.

    Attributes:
        function: The callable.
        fingerprint: Hash of the values and modules, which is the same in every checkout.
        module_hashes: Hash of each project module that it imports, directly or not, by path.
        script_code: The code of the script functions that it uses.
        retained_reads: What the imported version of each module has read. See `file_access`.
        root: Root of the project that defines the callable.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        register_secrets()
        self.function = function
        self.module_hashes: dict[str, str] = {}
        self.script_code: list[CodeType] = []
        self._descriptions: dict[int, tuple[Any, str]] = {}  # holds each object, to reserve its id
        self._depth = 0
        definition = inspect.unwrap(
            function.func if type(function) is functools.partial else function
        )
        namespace = _get_namespace(definition, sys.modules)
        self._package = str(namespace.get("__package__")).partition(".")[0]
        imports: ImportSnapshot = namespace.get("__imports__") or snapshot_imports()
        self._sources, self.retained_reads, self._modules = imports
        self.root = find_project_root(
            Path(namespace.get("__file__") or "notebook").absolute().parent
        )
        description = self._describe(function)
        self.fingerprint = compute_digest([description, sorted(self.module_hashes.values())])

    def summarize_module(self, path: str) -> SourceSummary:
        """Summarize a module as it was imported, or as it is on disk if it has not been."""
        with suppress(OSError):
            return summarize_source(self._sources.get(path) or Path(path).read_bytes())
        return summarize_source(b"")

    def _is_project_module(self, name: str, path: str) -> bool:
        """Return whether a module counts. The callable's own package does, even if installed."""
        package = name.partition(".")[0]
        if package == "evalkit" or package in sys.stdlib_module_names:
            return False
        return package == self._package or not is_library_path(path)

    def _is_project_code(self, namespace: dict[str, Any]) -> bool:
        return self._is_project_module(
            str(namespace.get("__name__")), namespace.get("__file__") or ""
        )

    def _is_script(self, namespace: dict[str, Any]) -> bool:
        path = namespace.get("__file__")
        if not path or namespace.get("__name__") == "__main__":
            return True
        is_test_module = re.fullmatch(_SCRIPT_FILE_PATTERN, Path(path).name)
        return bool(is_test_module) or self.summarize_module(path).uses_suite

    def _add_modules(self, modules: list[tuple[str, str]]) -> None:
        """Hash each project module of `modules`, a list of names and paths, and all it imports."""
        for name, path in modules:  # the list grows
            if path not in self.module_hashes and self._is_project_module(name, path):
                summary = self.summarize_module(path)
                self.module_hashes[path] = summary.digest
                modules += [m for target in summary.imports for m in resolve_import(target, path)]

    def _describe(self, value: Any, name: object = None) -> Any:
        """Convert a value to data that is equal in every process. A credential becomes None.

        `isinstance` is avoided, because it evaluates a lazy proxy.
        """
        kind = type(value)
        if issubclass(kind, Enum):
            return [self._describe(kind), value.name]
        if value is None or issubclass(kind, _SCALARS):
            return value if value is None else [str(value)]
        if issubclass(kind, str | PurePath):
            text = value.as_posix() if isinstance(value, PurePath) else str(value)
            if type(name) is str and text in extract_env_secrets(name, text):
                return None
            text = text.replace(str(self.root), "").replace(self.root.as_posix(), "")
            return None if (text := redact_text(text)) == REDACTED else text
        if id(value) not in self._descriptions and self._depth < _MAX_DEPTH:
            self._descriptions[id(value)] = (value, "cycle")
            self._depth += 1
            self._descriptions[id(value)] = (value, compute_digest(self._describe_object(value)))
            self._depth -= 1
        return {"object": self._descriptions.get(id(value), (None, None))[1]}

    def _describe_object(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._describe_function(value)
        if issubclass(kind, ModuleType):
            namespace = _get_attributes(value)
            if namespace.get("__file__"):
                self._add_modules([(namespace["__name__"], namespace["__file__"])])
            return namespace["__name__"]
        if issubclass(kind, type):
            return self._describe_class(value)
        for base, names in _DEFINING_ATTRIBUTES.items():
            if issubclass(kind, base):
                return self._describe([getattr(value, name) for name in names])
        if kind.__module__ in ("typing", "types") and get_origin(value):
            return self._describe(get_args(value))
        attributes = _get_attributes(value)
        if not self._is_project_code(_get_namespace(kind, self._modules)):
            for method_name in _EXPORT_METHODS:
                if method := getattr(kind, method_name, None):
                    with suppress(TypeError):  # an unrelated method, which requires arguments
                        return self._describe(method(value))
            attributes = _select_settings(attributes)
        return [self._describe(kind), self._describe_items(attributes), self._describe_items(value)]

    def _describe_items(self, collection: Any) -> Any:
        """Describe the items of a collection, sorted if it is a mapping or a set."""
        kind = type(collection)
        if issubclass(kind, dict | MappingProxyType):
            items = list(collection.items())
            return sorted(ascii([self._describe(k), self._describe(v, k)]) for k, v in items)
        if issubclass(kind, _COLLECTIONS):
            descriptions = [ascii(self._describe(item)) for item in list(collection)]
            return sorted(descriptions) if issubclass(kind, set | frozenset) else descriptions
        return None

    def _describe_function(self, function: FunctionType) -> Any:
        namespace, code = function.__globals__, function.__code__
        if not self._is_project_code(namespace):
            return [function.__name__, self._describe_items(_select_settings(vars(function)))]
        positional_names = reversed(code.co_varnames[: code.co_argcount])
        values = dict(zip(positional_names, reversed(function.__defaults__ or ()), strict=False))
        values |= (function.__kwdefaults__ or {}) | vars(function)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                values[name] = cell.cell_contents
        if not self._is_script(namespace):
            self._add_modules([(namespace["__name__"], namespace["__file__"])])
            is_lambda = code.co_name == "<lambda>"
            source = self._sources.get(code.co_filename)
            return [
                summarize_function(code, source).digest if is_lambda else code.co_qualname,
                self._describe_items(values),
            ]
        self.script_code += walk_code(code)
        summary = summarize_function(code, self._sources.get(code.co_filename))
        path = namespace.get("__file__") or str(Path("notebook").absolute())
        self._add_modules([m for target in summary.imports for m in resolve_import(target, path)])
        return [summary.digest, self._describe_items(values | self._find_globals(function))]

    def _find_globals(self, function: FunctionType) -> dict[str, Any]:
        """Return the globals that a function names, and the attributes of project modules."""
        steps = [
            step for code in walk_code(function.__code__) for step in dis.get_instructions(code)
        ]
        values, name, value = {}, "", None
        for step in steps:
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval.isidentifier():
                name, value = step.argval, function.__globals__.get(step.argval)
            elif (
                step.opname in ("LOAD_ATTR", "LOAD_METHOD")
                and type(value) is ModuleType
                and self._is_project_code(vars(value))
            ):
                name, value = f"{name}.{step.argval}", vars(value).get(step.argval)
            elif step.opname != "EXTENDED_ARG":
                value = None
            if value is not None and name != "__name__":
                values[name] = value
        return values

    def _describe_class(self, cls: type) -> Any:
        namespace = _get_namespace(cls, self._modules)
        if not self._is_project_code(namespace):
            return cls.__name__
        if not self._is_script(namespace):
            self._add_modules([(namespace["__name__"], namespace["__file__"])])
            if "<locals>" not in cls.__qualname__:
                return cls.__qualname__
        if vars(cls).get("__pydantic_complete__") is False:  # resolve its forward references
            cls.model_rebuild(raise_errors=False)  # type: ignore[attr-defined]
        # Generated special methods, such as a dataclass's, differ between versions of Python.
        members = {
            name: member
            for name, member in vars(cls).items()
            if (
                type(member) is FunctionType
                and member.__code__.co_qualname.startswith(cls.__qualname__)
                and not name.startswith("__annotate")
            )
            or not (name.endswith("_") or name.startswith("_abc"))
        }
        members |= {name: m.value for name, m in vars(cls).get("_member_map_", {}).items()}
        for name, field in vars(cls).get("__dataclass_fields__", {}).items():
            members[name] = [field.default, field.default_factory]
        for name, field in vars(cls).get("__pydantic_fields__", {}).items():
            bounds = [_get_attributes(constraint) for constraint in field.metadata]
            members[name] = [
                field.annotation,
                field.default,
                field.default_factory,
                field.alias,
                bounds,
            ]
        return [cls.__name__, self._describe(cls.__bases__), self._describe_items(members)]


def _get_namespace(definition: Any, modules: dict[str, Any]) -> dict[str, Any]:
    """Return the globals of the module that defines a function, a class or an instance's class."""
    definition = definition.__func__ if type(definition) is MethodType else definition
    if type(definition) is FunctionType:
        return definition.__globals__
    cls = definition if issubclass(type(definition), type) else type(definition)
    for member in vars(cls).values():  # its module may have been unloaded, or loaded by path
        if type(member) is FunctionType and member.__globals__.get("__name__") == cls.__module__:
            return member.__globals__
    return _get_attributes(modules.get(cls.__module__)) or {"__name__": cls.__module__}


def _get_attributes(instance: Any) -> dict[str, Any]:
    """Return the `__dict__` and slots of an object, without calling its `__getattr__`."""
    attributes: dict[str, Any] = {}
    with suppress(AttributeError):
        attributes |= object.__getattribute__(instance, "__dict__")
    for cls in type(instance).__mro__:
        for name, member in vars(cls).items() if "__slots__" in vars(cls) else ():
            if inspect.ismemberdescriptor(member):
                with suppress(AttributeError):
                    attributes[name] = member.__get__(instance)
    return attributes


def _select_settings(attributes: dict[str, Any]) -> dict[str, Any]:
    """Select a library object's public data and wrapped function, omitting its other objects."""
    kinds = (str, PurePath, FunctionType, *_SCALARS, *_COLLECTIONS)
    return {
        name: value
        for name, value in attributes.items()
        if name == "__wrapped__" or (not name.startswith("_") and issubclass(type(value), kinds))
    }
