"""Imports of the `module:function` references in a suite file."""

import importlib
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from evalkit._utils.file_access import snapshot_imports
from evalkit._utils.redaction import format_error
from evalkit.errors import ConfigError, format_suggestion

# The top-level modules imported from the directory of the last loaded suite, by name, with each
# module after those that it imports.
local_module_paths: dict[str, Path] = {}


class SuiteImporter:
    """Imports functions for one load of a suite, searching the suite's directory first.

    Each instance imports the local modules, those in that directory, again. An edit therefore
    takes effect on the next load, and two suites can each have their own `router.py`.
    """

    _active_importer: "SuiteImporter | None" = None

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self._was_activated = False
        self._preloaded_module_names: set[str] = set()

    def import_function(self, reference: str) -> Callable[..., Any]:
        """Import the callable named by `module:function` or `module:object.method`.

        Raises:
            ConfigError: `reference` is malformed or names no callable, or the import fails.
        """
        module_name, _, attribute_path = (part.strip() for part in reference.partition(":"))
        if not (module_name and attribute_path):
            raise ConfigError(f"Name a function as module:function, not {reference!r}.")
        module = self._import_module(module_name.removesuffix(".py").replace("/", "."))
        target: object = module
        for attribute in attribute_path.split("."):
            target = getattr(target, attribute, None)
        if not callable(target):
            function_names = [name for name, value in vars(module).items() if callable(value)]
            suggestion = format_suggestion(attribute_path, function_names)
            raise ConfigError(f"{module_name} has no function {attribute_path!r}. {suggestion}")
        return target

    def _import_module(self, name: str) -> ModuleType:
        """Import a module, preferring a local one, and convert any failure into ConfigError."""
        if not self._was_activated:
            self._activate()
        top_level_name = name.partition(".")[0]
        if self._find_local_source(top_level_name) and top_level_name not in local_module_paths:
            if top_level_name in sys.stdlib_module_names:
                raise ConfigError(
                    f"Rename {top_level_name}: it hides Python's own module of that name."
                )
            _unload_modules(top_level_name)

        previous_module_names = set(sys.modules)
        previous_bytecode_setting = sys.dont_write_bytecode
        sys.dont_write_bytecode = True  # cached bytecode can miss an edit made within a second
        try:
            return importlib.import_module(name)
        except (Exception, SystemExit) as error:  # its exit code must not be read as a verdict
            location = self._format_error_location(error)
            raise ConfigError(
                f"Importing {name} failed{location}. {format_error(error)}"
            ) from error
        finally:
            sys.dont_write_bytecode = previous_bytecode_setting
            local_module_paths.update(self._find_local_modules(excluded=previous_module_names))

    def _activate(self) -> None:
        """Unload the previous suite's local modules, and put this directory first on `sys.path`."""
        self._was_activated = True
        if previous := SuiteImporter._active_importer:
            # Include the modules that its functions imported only when they were called.
            late_imports = previous._find_local_modules(excluded=previous._preloaded_module_names)
            _unload_modules(*local_module_paths, *late_imports)
        local_module_paths.clear()
        SuiteImporter._active_importer = self
        self._preloaded_module_names = set(sys.modules)
        sys.path[:] = dict.fromkeys([str(self._directory), *sys.path, str(Path.cwd())])
        importlib.invalidate_caches()

    def _find_local_source(self, module_name: str) -> Path | None:
        """Return the file or package of a top-level module in the suite's directory, if any."""
        paths = (self._directory / f"{module_name}.py", self._directory / module_name)
        return next((path for path in paths if path.exists()), None)

    def _find_local_modules(self, excluded: set[str]) -> dict[str, Path]:
        """Return the source of each loaded, local, top-level module that is not in `excluded`."""
        paths_by_name = {}
        for name, module in sys.modules.copy().items():
            if name in excluded or "." in name:
                continue
            if source_path := self._find_local_source(name):
                module_file = getattr(module, "__file__", None)  # None for a namespace package
                if module_file is None or module_file.startswith(str(source_path)):
                    paths_by_name[name] = source_path
        return paths_by_name

    def _format_error_location(self, error: BaseException) -> str:
        """Return " at FILE, line N" for the innermost frame in a local module, or ""."""
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if frame.filename.startswith(str(self._directory)):
                return f" at {Path(frame.filename).name}, line {frame.lineno}"
        return ""


def _unload_modules(*top_level_names: str) -> None:
    """Remove these top-level modules and their submodules from `sys.modules`."""
    names = [name for name in sys.modules if name.partition(".")[0] in top_level_names]
    imports = snapshot_imports()
    for module in filter(None, [sys.modules.pop(name) for name in names]):
        # A suite that is still in use is fingerprinted as it was imported.
        vars(module)["__imports__"] = imports
