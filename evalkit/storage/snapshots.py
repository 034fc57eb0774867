"""Content hashes of a project's files, which show whether a run can be resumed for the gate.

In a git repository, a snapshot holds a commit and hashes only the files that differ from it, so
taking one costs about as much as `git status`.
"""

import hashlib
import os
import re
import stat
import subprocess
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evalkit.storage.paths import find_git_root, find_project_root, get_store_directory

MAX_FILE_COUNT = 10_000
MAX_TOTAL_BYTES = 256 * 2**20
_MAX_BYTES_PER_FILE = 16 * 2**20  # of the rest of a file, only the size is hashed

_REPORT_DATA_SUFFIX = ".report.json.gz"
_EXCLUDED_FILE_PATTERN = re.compile(
    r"\..*|nohup\.out|.*\.((baseline|labels|recording)\.jsonl|report\.json\.gz|ipynb|log(\.\d+)?)"
)
_EXCLUDED_DIRECTORY_PATTERN = re.compile(
    r"\..*|node_modules|site-packages|__pycache__|logs?|(.*[_-])?cache"
)
# Entries of `git ls-files -vsz` whose content git does not compare: those marked assume-unchanged
# or skip-worktree, and symbolic links.
_UNCOMPARED_ENTRY_PATTERN = re.compile(r"\0(?:[a-zS] |. 120000)[^\t]*\t([^\0]*)")


class ProjectSnapshot(NamedTuple):
    """The contents of a project at one time.

    Attributes:
        root: The project's root, relative to the suite's directory.
        commit: The git commit that has every file that is not in `digests`. None outside git.
        digests: The hash of each file, or "" if it is deleted or unreadable, by path from `root`.
            None if the files exceed `MAX_FILE_COUNT` or `MAX_TOTAL_BYTES`.
    """

    root: str
    commit: str | None
    digests: dict[str, str] | None


def take_snapshot(directory: Path, commit: str | None) -> ProjectSnapshot:
    """Hash the project of the suite in `directory`. `commit` is the git HEAD, if there is one."""
    root = find_git_root(directory)
    if root is None:
        root = find_project_root(Path.cwd())
        if not directory.is_relative_to(root):
            root = find_project_root(directory)
    elif root != directory and _run_git(directory, "check-ignore", "."):
        root, commit = directory, None
    return ProjectSnapshot(os.path.relpath(root, directory), commit, _hash_project(root, commit))


def find_changed_files(
    snapshot: ProjectSnapshot, directory: Path, excluded_paths: Collection[Path]
) -> list[str] | None:
    """Return the files that were edited, added or deleted since `snapshot`, or None if unknown.

    Args:
        snapshot: The earlier contents.
        directory: The suite's directory.
        excluded_paths: Resolved paths of files that may differ.
    """
    root = (directory / snapshot.root).resolve()
    if snapshot.digests is None or (digests := _hash_project(root, snapshot.commit)) is None:
        return None
    names = {name for name, _ in digests.items() ^ snapshot.digests.items()}
    return sorted(
        name
        for name in names
        if Path(os.path.realpath(root / name)) not in excluded_paths
        and not _is_report_page(root / name)
    )


def hash_file(path: Path) -> str:
    """Return the hash of a file's size and first 16 MB, or "" if it is missing or unreadable."""
    with suppress(OSError):
        status = path.stat()
        if stat.S_ISREG(status.st_mode):  # opening a named pipe would block
            with path.open("rb") as file:
                digest = hashlib.sha256(file.read(min(status.st_size, _MAX_BYTES_PER_FILE)))
            return f"{status.st_size}:{digest.hexdigest()[:16]}"
    return ""


def _hash_project(root: Path, commit: str | None) -> dict[str, str] | None:
    """Return the `digests` of a snapshot. They are also None if git cannot read `commit`."""
    if (names := _list_uncommitted_paths(root, commit) if commit else [""]) is None:
        return None
    paths: list[Path] = []
    byte_count = 0
    for path in _iter_files(root / name for name in names):
        paths.append(path)
        with suppress(OSError):
            byte_count += min(path.stat().st_size, _MAX_BYTES_PER_FILE)
        if len(paths) > MAX_FILE_COUNT or byte_count > MAX_TOTAL_BYTES:
            return None
    return {path.relative_to(root).as_posix(): hash_file(path) for path in paths}


def _list_uncommitted_paths(root: Path, commit: str) -> list[str] | None:
    """List the paths whose content may not be that of `commit`, or return None if git fails.

    A submodule or a nested repository is listed as a directory.
    """
    diff_options = ("--name-only", "--no-renames", "--ignore-submodules=none", "-z")
    changed = _run_git(root, "diff", *diff_options, commit, "--")
    untracked = _run_git(root, "ls-files", "--others", "--exclude-standard", "-z")
    tracked = _run_git(root, "ls-files", "-vsz")
    if changed is None or untracked is None or tracked is None:
        return None
    names = {*changed.split("\0"), *_UNCOMPARED_ENTRY_PATTERN.findall(f"\0{tracked}")}
    store_directory = get_store_directory().resolve()
    for name in untracked.split("\0"):
        is_excluded = any(map(_EXCLUDED_DIRECTORY_PATTERN.fullmatch, name.split("/")[:-1]))
        if not (is_excluded or (root / name).is_relative_to(store_directory)):
            names.add(name)
    return sorted(names - {""})


def _iter_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield the files among `paths` and below them, except excluded ones. Links are followed."""
    visited_directories = {get_store_directory().resolve()}
    pending_paths = list(paths)
    while pending_paths:
        path = pending_paths.pop()
        with suppress(OSError):
            if not path.is_dir():
                if not _EXCLUDED_FILE_PATTERN.fullmatch(path.name):
                    yield path
            elif path.resolve() not in visited_directories and not (path / "pyvenv.cfg").exists():
                visited_directories.add(path.resolve())
                pending_paths += sorted(
                    child
                    for child in path.iterdir()
                    if not (_EXCLUDED_DIRECTORY_PATTERN.fullmatch(child.name) and child.is_dir())
                )


def _is_report_page(path: Path) -> bool:
    """Return whether `path` is the HTML page of a report, which has its data file beside it."""
    return path.suffix == ".html" and path.with_suffix(_REPORT_DATA_SUFFIX).exists()


def _run_git(directory: Path, *arguments: str) -> str | None:
    """Return the output of a git command, or None if it fails."""
    try:
        output = subprocess.check_output(
            ["git", *arguments], cwd=directory, stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(output)
