"""An audit hook that records which files are read by imports and by scorers.

`import evalkit` installs it, so this module must stay fast to import. The hook records every path
outside the Python installation. `project_files` decides which of them belong to the project.
"""

# ruff: noqa: PTH100, PTH118, PTH120, PTH113, PTH123, PTH202 (pathlib is slow to import)

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

# A checksum of each file when it was read, by absolute path or glob pattern. See `read_checksum`.
Reads = dict[str, int | None]
# The reads of one run by the `id` of each scorer function, and the `id` of the one being called.
Observer = tuple[dict[int, Reads], int | None]
ImportSnapshot = tuple[dict[str, bytes], dict[str | CodeType, Reads], dict[str, Any]]

current_observer: ContextVar[Observer | None] = ContextVar("evalkit_observer", default=None)
# The source of each module when it was last imported, by path.
imported_sources: dict[str, bytes] = {}
# What a module (by path) or a function (by code) has read, and may still hold in memory.
retained_reads: dict[str | CodeType, Reads] = {}
written_paths: set[str] = set()
# The names of the modules that were imported before the hook was installed, by path.
unobserved_modules: dict[str, str] = {}
_active_calls: list[None] = []  # a thread-safe counter of the scorer calls in progress

_MAX_CHECKSUM_BYTES = 1 << 20
_LIBRARY_PREFIXES = (
    "<frozen",
    os.path.dirname(os.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(os.path.join(sys.prefix, name, "") for name in ("bin", "etc", "lib", "share")),
)
# What these modules read is not data: it is source for an import or a traceback, or metadata.
_IGNORED_READERS = {"_frozen_importlib", "importlib._bootstrap", "importlib.metadata", "linecache"}


def is_library_path(path: str) -> bool:
    """Return whether `path` belongs to Python, evalkit or an installed package."""
    return path.startswith(_LIBRARY_PREFIXES) or "site-packages" in path or "dist-packages" in path


def read_checksum(path: str) -> int | None:
    """Return a checksum that is valid in this process, or None if the file is large or missing."""
    with suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= _MAX_CHECKSUM_BYTES:
            with open(path, "rb") as file:
                return hash(file.read())
    return None


def snapshot_imports() -> ImportSnapshot:
    """Copy `imported_sources` of the modules still imported, `retained_reads` and `sys.modules`."""
    paths = _list_module_paths().keys() & imported_sources.keys()
    return (
        {path: imported_sources[path] for path in paths},
        retained_reads.copy(),
        sys.modules.copy(),
    )


@contextmanager
def observe_reads(function: object) -> Iterator[None]:
    """Attribute the block's reads to the scorer `function`, if a run is in progress."""
    observer = current_observer.get()
    token = current_observer.set(observer and (observer[0], id(function)))
    _active_calls.append(None)
    try:
        yield
    finally:
        _active_calls.pop()
        current_observer.reset(token)


def install_audit_hook() -> None:
    """Start recording. Python cannot remove an audit hook."""
    for path, name in _list_module_paths().items():
        is_importing = getattr(getattr(sys.modules[name], "__spec__", None), "_initializing", False)
        if not (is_importing or name.endswith("main__") or is_library_path(path)):
            unobserved_modules[path] = name

    def handle_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENT_HANDLERS:
            with suppress(Exception):  # it would fail the audited call, such as `open(descriptor)`
                _EVENT_HANDLERS[event](sys._getframe(1), *arguments)

    sys.addaudithook(handle_event)


def _list_module_paths() -> dict[str, str]:
    """Return the name of each imported module by its path, without triggering a lazy import."""
    names_by_path = {}
    for name, module in sys.modules.copy().items():
        with suppress(AttributeError, KeyError, TypeError):
            names_by_path[os.fspath(object.__getattribute__(module, "__dict__")["__file__"])] = name
    return names_by_path


def _may_be_scorer_thread() -> bool:
    """Return whether a scorer may have started this thread, which inherits no context."""
    if not _active_calls or current_observer.get():
        return False
    import threading

    return threading.current_thread() is not threading.main_thread()


def _find_readers(frame: FrameType | None, is_import: bool) -> list[Reads]:
    """Return the records that a read in `frame` belongs to.

    These are the module being imported, any `functools.cache` function on the stack and, during a
    scorer's call, the scorer and all project code on the stack, which may cache what it reads.
    """
    run_reads, scorer_id = current_observer.get() or ({}, None)
    is_scoring = scorer_id or _may_be_scorer_thread()
    owners: list[str | CodeType] = []
    while frame:
        code, module_name = frame.f_code, frame.f_globals.get("__name__")
        if module_name == __name__ or (module_name in _IGNORED_READERS and not is_import):
            return []
        if code.co_name == "<module>" and module_name != "__main__":
            is_imported = frame.f_globals.get("__file__") == code.co_filename  # and not by `exec`
            if not is_library_path(code.co_filename):
                owners.append(code.co_filename)
            elif is_imported:
                return []
            if is_imported:
                break
        is_cached = hasattr(type(frame.f_globals.get(code.co_name)), "cache_info")
        if (is_scoring or is_cached) and not is_library_path(code.co_filename):
            owners += [code, code.co_filename]
        frame = frame.f_back
    readers = [retained_reads.setdefault(owner, {}) for owner in owners]
    return [*readers, run_reads.setdefault(scorer_id, {})] if scorer_id else readers


def _record_read(frame: FrameType, path: Any, is_import: bool = False) -> None:
    """Record a read of a file or a glob pattern."""
    path = os.path.abspath(os.fsdecode(path))
    if not is_library_path(path) and (readers := _find_readers(frame, is_import)):
        checksum = None if is_import else read_checksum(path)
        for reads in readers:
            reads[path] = checksum


def _record_write(frame: FrameType, path: Any) -> None:
    """Record that a file is an output, if a run or an import writes it."""
    if current_observer.get() or _find_readers(frame, is_import=False):
        written_paths.add(os.path.abspath(os.fsdecode(path)))


def _handle_open(frame: FrameType, path: Any, mode: str | None, flags: int) -> None:
    if flags & (os.O_WRONLY | os.O_RDWR):
        _record_write(frame, path)
    else:
        _record_read(frame, path)


def _handle_listing(frame: FrameType, directory: Any) -> None:
    """Record a directory listing, unless it is a step of a glob, which has its own event."""
    caller: FrameType | None = frame
    while caller:
        if caller.f_globals.get("__name__") == "glob" or caller.f_code.co_name == "_select_from":
            return
        caller = caller.f_back
    _record_read(frame, os.path.join(os.fsdecode(directory or "."), "*"))


def _handle_exec(frame: FrameType, code: CodeType) -> None:
    """Record an import, which may be dynamic, and forget the module's previous import."""
    if code.co_name == "<module>" and _record_source(code.co_filename):
        retained_reads.pop(code.co_filename, None)
        unobserved_modules.pop(code.co_filename, None)
        _record_read(frame, code.co_filename, is_import=True)


def _handle_setattr(frame: FrameType, target: Any, name: str, value: Any) -> None:
    """Record the source that IPython's autoreload has patched into a function."""
    if name == "__code__" and frame.f_globals["__name__"].startswith("IPython."):
        _record_source(target.__globals__["__file__"])


def _record_source(path: str) -> bool:
    """Store the current source of a module, and return whether it is a project module."""
    if not path.endswith(".py") or is_library_path(path):
        return False
    with open(path, "rb") as file:
        imported_sources[path] = file.read()
    return True


_EVENT_HANDLERS: dict[str, Any] = {
    "open": _handle_open,
    "os.rename": lambda frame, source, target, *_: _record_write(frame, target),
    "os.listdir": _handle_listing,
    "os.scandir": _handle_listing,
    "glob.glob/2": lambda frame, pattern, _, root, __: _record_read(
        frame, os.path.join(root or "", pattern)
    ),
    "pathlib.Path.glob": lambda frame, root, pattern: _record_read(frame, root / pattern),
    "pathlib.Path.rglob": lambda frame, root, pattern: _record_read(frame, root / "**" / pattern),
    "exec": _handle_exec,
    "object.__setattr__": _handle_setattr,
}
