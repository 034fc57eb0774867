"""Selection and hashing of the project files that a scorer depends on.

A file is identified by its POSIX path relative to the suite's directory. A glob pattern identifies
a directory listing, and `$NAME` an environment variable.
"""

import glob
import hashlib
import json
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from evalkit._utils import file_access
from evalkit._utils.credentials import extract_env_secrets, remove_known_keys
from evalkit._utils.file_access import Reads
from evalkit._utils.python_source import summarize_source
from evalkit._utils.text import compute_digest
from evalkit.errors import ConfigError

_OUTDATED_HASH = "outdated"  # matches no file, so a baseline that records it is stale
_MAX_SETTINGS_CHARS = 1 << 16  # credentials are removed from this many characters of a file
_MIN_SECRET_LENGTH = 8
_IMPORT_TIMEOUT_S = 300
_SETTING_PATTERN = r"""\b([\w-]++)["']?[ \t]*[:=][ \t]*["']?([^\s"',]+)"""
_EXCLUDED_PATH_PATTERN = (
    r"(?i)(^|/)(\.git|\.evalkit|__pycache__|\.ipynb_checkpoints|\.DS_Store|\.netrc|pyvenv\.cfg"
    r"|\.env(\.[^/]*)?|\.?(secrets?|credentials?)(\.(json|toml|ya?ml|ini))?)(/|$)"
    r"|\.(env|pem|key|report\.json\.gz|(baseline|labels|recording|annotations)\.jsonl)$"
)
_IMPORT_SCRIPT = """
import importlib, json, os, sys
sys.path[:], names = json.load(sys.stdin)
from evalkit._utils.file_access import retained_reads
for name in names:
    importlib.import_module(name)
paths = {owner: list(reads) for owner, reads in retained_reads.items() if isinstance(owner, str)}
print("\\n" + json.dumps(paths), flush=True)
os._exit(0)  # without waiting for the modules' threads
"""


def find_project_root(directory: Path) -> Path:
    """Return the nearest git root, else the nearest Python project, else `directory`."""
    roots = (
        path
        for marker in (".git", "pyproject.toml")
        for path in (directory, *directory.parents)
        if (path / marker).exists()
    )
    return next(roots, directory)


def hash_dependency(name: str, directory: Path) -> str:
    """Hash a file, the names that match a glob, or a variable. A missing file matches nothing."""
    if name.startswith("$"):
        return compute_digest(_read_variable(name))
    path = directory / name
    if not path.is_file():
        return compute_digest(sorted(_remove_excluded(_expand_glob(name, directory), directory)))
    if path.suffix == ".py":
        return summarize_source(path.read_bytes()).digest
    with suppress(OSError), path.open(encoding="latin-1") as file:  # converts CRLF
        digest = hashlib.sha256(_remove_secrets(file.read(_MAX_SETTINGS_CHARS)).encode())
        while chunk := file.read(1 << 20):
            digest.update(chunk.encode())
        return digest.hexdigest()[:12]
    return _OUTDATED_HASH


def hash_declared_dependencies(entries: Iterable[str], directory: Path) -> dict[str, str]:
    """Hash the entries of `depends_on`, and each file that they match.

    Raises:
        ConfigError: If a path or pattern matches no file, or a variable holds a credential.
    """
    names = []
    for entry in entries:
        pattern = f"{entry.rstrip('/')}/**/*" if (directory / entry).is_dir() else entry
        if not entry.startswith("$"):
            pattern = Path(os.path.relpath(directory / pattern, directory)).as_posix()
            if not (matches := _expand_glob(pattern, directory)):
                raise ConfigError(f"depends_on: no file matches {entry!r} in {directory}.")
            names += [name for name in matches if not re.search(_EXCLUDED_PATH_PATTERN, name)]
        names.append(pattern)
    return {name: hash_dependency(name, directory) for name in names}


def hash_observed_reads(reads: Reads, directory: Path, roots: Collection[Path]) -> dict[str, str]:
    """Hash those of `reads` that are inputs from the project, and warn if one is outdated."""
    written_paths = list(file_access.written_paths)
    paths_by_name = {}
    for path in reads.keys() - written_paths:
        is_output_listing = "*" in path and any(fnmatch(other, path) for other in written_paths)
        if (name := to_relative_path(path, directory, roots)) and not is_output_listing:
            paths_by_name[name] = path
    hashes = {}
    for name in _remove_excluded(paths_by_name, directory):
        path = paths_by_name[name]
        hashes[name] = hash_dependency(name, directory)
        if reads[path] is not None and reads[path] != file_access.read_checksum(path):
            hashes[name] = _OUTDATED_HASH
            warnings.warn(
                f"{name} changed after a scorer read it, so these scores may use its old content. "
                "Load the suite again, or reload the module that reads it.",
                stacklevel=1,
            )
    return hashes


def to_relative_path(path: str, directory: Path, roots: Collection[Path]) -> str | None:
    """Return `path` relative to `directory`, or None if it is under none of `roots`."""
    for candidate in (Path(path), Path(path).resolve()):
        is_in_project = any(candidate.is_relative_to(root) for root in roots)
        if is_in_project and not file_access.is_library_path(path):
            return Path(os.path.relpath(candidate, directory)).as_posix()
    return None


def observe_earlier_imports(module_paths: Iterable[str]) -> None:
    """Record the reads of modules that predate the hook, by importing them in a subprocess."""
    paths = file_access.unobserved_modules.keys() & module_paths
    if not (names := sorted(file_access.unobserved_modules.pop(path) for path in paths)):
        return
    try:
        stdout = subprocess.check_output(
            [sys.executable, "-c", _IMPORT_SCRIPT],
            input=json.dumps([sys.path, names], default=str).encode(),
            stderr=subprocess.DEVNULL,
            timeout=_IMPORT_TIMEOUT_S,
        )
    except (OSError, subprocess.SubprocessError):
        message = (
            f"Import evalkit before {', '.join(names)}, so that it sees which files they read."
        )
        warnings.warn(message, stacklevel=1)
        return
    for path, read_paths in json.loads(stdout.splitlines()[-1]).items():
        reads = file_access.retained_reads.setdefault(path, {})
        reads |= dict.fromkeys(read_paths) | reads


def _expand_glob(pattern: str, directory: Path) -> list[str]:
    """Return the paths that match `pattern`, excluding hidden files."""
    matches = glob.glob(pattern, root_dir=directory, recursive=True)  # noqa: PTH207
    return [Path(match).as_posix() for match in matches]


def _remove_excluded(names: Collection[str], directory: Path) -> set[str]:
    """Remove credentials, evalkit's own files, and files that git ignores, which a clone lacks."""
    included = {
        name
        for name in names
        if not (re.search(_EXCLUDED_PATH_PATTERN, name) or _is_secret_file(directory / name))
    }
    with suppress(OSError):  # git is not installed
        ignored = (
            included
            and subprocess.run(
                ["git", "check-ignore", "-z", "--stdin"],
                input=b"\0".join(map(os.fsencode, [".", *included])),
                cwd=directory,
                capture_output=True,
            ).stdout
        )
        ignored_names = set(map(os.fsdecode, ignored.split(b"\0"))) if ignored else set()
        if "." not in ignored_names:  # otherwise the repository is not this project's
            return included - ignored_names
    return included


def _is_secret_file(path: Path) -> bool:
    """Return whether a file holds only a credential, as `api_key.txt` does."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size < 1000:
            words = path.read_text("latin-1").split()
            return len(words) == 1 and (
                words[0] in extract_env_secrets(path.stem, words[0])
                or not remove_known_keys(words[0])
            )
    return False


def _remove_secrets(text: str) -> str:
    """Remove known keys, and the value of each setting that has a name such as `api_key`."""

    def replace_setting(match: re.Match[str]) -> str:
        is_secret = len(match[2]) >= _MIN_SECRET_LENGTH and match[2] in extract_env_secrets(
            match[1], match[2]
        )
        return match[1] if is_secret else match[0]

    return re.sub(_SETTING_PATTERN, replace_setting, remove_known_keys(text))


def _read_variable(reference: str) -> str | None:
    """Return the value of `$NAME` or `${NAME}`. Raise ConfigError if it holds a credential."""
    name = reference.strip("${}")
    value = os.environ.get(name)
    if value and (any(extract_env_secrets(name, value)) or remove_known_keys(value) != value):
        raise ConfigError(
            f"depends_on: {name} holds a credential, whose hash must not be committed."
        )
    return value
