"""Locating a project's git root, run store and suite files."""

import atexit
import os
import stat
import tempfile
from contextlib import ExitStack
from itertools import chain, takewhile
from pathlib import Path

from evalkit.cases import read_yaml
from evalkit.errors import ConfigError

SUITE_FILE_SUFFIXES = (".yaml", ".yml", ".json")
_PROJECT_MARKER_FILES = ("suite.yaml", "suite.yml", "pyproject.toml")


def find_git_root(directory: Path) -> Path | None:
    """Return the root of the git repository that contains `directory`, or None."""
    return next(
        (path for path in (directory, *directory.parents) if (path / ".git").exists()), None
    )


def get_repository_relative_path(directory: Path) -> str | None:
    """Return `directory` relative to its git root or, outside git, to the store's parent.

    The result is the same in every checkout. It is None if `directory` is under neither.
    """
    root = find_git_root(directory) or get_store_directory().parent
    return directory.relative_to(root).as_posix() if directory.is_relative_to(root) else None


def get_store_directory() -> Path:
    """Return `EVALKIT_HOME` if it is set, or else `.evalkit` in the project's root."""
    if configured_path := os.environ.get("EVALKIT_HOME"):
        return Path(configured_path).expanduser().absolute()
    return (find_git_root(Path.cwd()) or find_project_root(Path.cwd())) / ".evalkit"


def get_responses_directory() -> Path:
    """Return the store's directory of the model responses that `accept` may reuse."""
    return get_store_directory() / "responses"


def find_project_root(directory: Path) -> Path:
    """Return the nearest ancestor with a store, else with a project file, else `directory`."""

    def is_trusted(ancestor: Path) -> bool:
        """Reject shared directories such as /tmp, where anyone could plant cached replies."""
        status = ancestor.stat()
        return status.st_uid == directory.stat().st_uid and not status.st_mode & stat.S_ISVTX

    candidates = [directory, *takewhile(is_trusted, directory.parents)]
    store_roots = (path for path in candidates if (path / ".evalkit" / "store.sqlite").exists())
    project_roots = (
        path for path in candidates if any((path / name).exists() for name in _PROJECT_MARKER_FILES)
    )
    return next(chain(store_roots, project_roots), directory)


def scratch_store() -> ExitStack:
    """Send runs and cached replies to an empty temporary store, from this call on.

    Returns:
        A context manager. Leaving it, or the end of the process, deletes the temporary store and
        restores the previous one.

    Examples:
        >>> with ek.scratch_store():
        ...     len(ek.list_runs())
        0
    """
    cleanup = ExitStack()
    atexit.register(cleanup.close)
    if previous_home := os.environ.get("EVALKIT_HOME"):
        cleanup.callback(os.environ.update, EVALKIT_HOME=previous_home)
    else:
        cleanup.callback(os.environ.pop, "EVALKIT_HOME", None)
    directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="evalkit-"))
    os.environ["EVALKIT_HOME"] = directory
    return cleanup


def resolve_suite_file(path: Path) -> Path:
    """Return `path` if it is a suite file, or the `suite.yaml` in it if it is a directory.

    Raises:
        ConfigError: If the file does not exist, or is neither YAML nor JSON.
    """
    if path.is_dir():
        path = next(path.glob("suite.y*ml"), path / "suite.yaml")
    if not path.is_file():
        raise ConfigError(f"There is no suite at {path}. `evalkit init` writes one to start from.")
    if path.suffix.lower() not in SUITE_FILE_SUFFIXES:
        raise ConfigError(
            f"{path} is not a suite. Give a YAML file, or a directory with suite.yaml."
        )
    return path


def read_suite_name(file: Path) -> str:
    """Return the name of the suite in `file`, without importing any of the suite's code."""
    content = read_yaml(file)
    if isinstance(content, dict) and content.get("name") is not None:
        return str(content["name"])
    return file.parent.resolve().name if file.stem == "suite" else file.stem
