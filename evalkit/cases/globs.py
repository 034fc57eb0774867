"""Glob patterns that select several cases files."""

import glob
from pathlib import Path

from evalkit.errors import DataError

_EXCLUDED_SUFFIXES = (".baseline.jsonl", ".recording.jsonl", ".labels.jsonl")
_EXCEL_LOCK_PREFIX = "~$"


def is_glob(path: Path) -> bool:
    """Return whether `path` contains a wildcard and is not itself an existing path."""
    return glob.has_magic(str(path)) and not path.exists()


def get_base_directory(path: Path) -> Path:
    """Return the directory of a file, or the longest prefix of a glob that has no wildcard."""
    if not is_glob(path):
        return path.parent
    return next(parent for parent in path.parents if not is_glob(parent))


def get_dataset_stem(path: Path) -> str:
    """Return the stem of a file, or the name of the base directory of a glob."""
    return get_base_directory(path).name if is_glob(path) else path.stem


def expand_glob(path: Path) -> list[Path]:
    """Return the sorted files that match a glob, or `[path]` if it is not a glob.

    Baselines, recordings, label files, hidden files and Excel's lock files are excluded.

    Raises:
        DataError: No file matches.
    """
    if not is_glob(path):
        return [path]
    directory = get_base_directory(path)
    pattern = str(path.relative_to(directory))
    # Unlike Path.glob, glob.glob skips hidden files.
    matches = glob.glob(pattern, root_dir=directory, recursive=True)  # noqa: PTH207
    files = [
        file
        for file in sorted(directory / match for match in matches)
        if file.is_file()
        and not file.name.endswith(_EXCLUDED_SUFFIXES)
        and not file.name.startswith(_EXCEL_LOCK_PREFIX)
    ]
    if not files:
        raise DataError(f"{path}: no file matches.")
    return files
