"""Atomic file writes, file locks, portable file names, and the paths of bundled files."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from evalkit._utils.text import compute_digest
from evalkit.errors import DataError

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_MAX_STEM_LENGTH = 80
_LOCK_TIMEOUT_S = 120


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block succeeds.

    A crash or a full disk leaves the previous contents intact. Parent directories are created,
    symbolic links are followed, and the permissions of an existing file are preserved.

    Raises:
        DataError: If the file cannot be written.
    """
    target_path = path.resolve()
    temporary_path = target_path.with_name(f".{uuid.uuid4().hex}{target_path.suffix}")
    try:
        target_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            temporary_path.replace(target_path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise DataError(f"{path}: could not be written: {error.strerror or error}.") from error


def write_text_atomically(path: Path, text: str) -> None:
    """Replace the contents of `path` with `text` in UTF-8, without converting line endings."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode())


@contextmanager
def lock_file(path: Path, timeout_s: float = _LOCK_TIMEOUT_S) -> Iterator[None]:
    """Hold an exclusive lock on `path`, against other threads and processes. It is not reentrant.

    The lock is a hidden file next to `path`, because its users may not share a home directory or a
    store. It is deleted when the block ends. `path` need not exist.

    Raises:
        DataError: If the lock cannot be created, or is not free within `timeout_s` seconds.
    """
    from filelock import FileLock, Timeout

    target_path = path.resolve()
    lock_path = target_path.with_name(f".{target_path.name}.lock")
    lock = FileLock(lock_path, timeout=timeout_s, mode=0o666, thread_local=False)
    with ExitStack() as stack:
        stack.callback(lock.release)
        try:
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            while not lock.is_locked:
                with lock_path.open("ab") as file:
                    lock.acquire()
                    # A lock on a file that its previous holder has deleted excludes nobody.
                    if not _is_same_file(file.fileno(), lock_path):
                        lock.release()
        except Timeout as error:
            raise DataError(
                f"{path}: another process has held the lock for {timeout_s:g} seconds."
            ) from error
        except OSError as error:
            raise DataError(f"{path}: could not be locked: {error.strerror}.") from error
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, releasing the lock deletes the file
                lock_path.unlink()


def _is_same_file(descriptor: int, path: Path) -> bool:
    """Return whether `path` still refers to the open file `descriptor`."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def to_safe_file_stem(name: str) -> str:
    """Convert a name to a portable file stem. If it changes, a hash is added to keep it unique."""
    stem = re.sub(r"[^\w.-]+", "-", name).strip(".-")[:_MAX_STEM_LENGTH]
    return stem if stem == name else f"{stem}-{compute_digest(name, 6)}".lstrip("-")


def get_bundled_path(relative_path: str) -> Path:
    """Return the path of a notebook or example: in the installed wheel, or else in the repository.

    Args:
        relative_path: Path from the repository root, such as "notebooks/trends.ipynb".
    """
    bundled_directory = _PACKAGE_DIRECTORY / "_bundled"
    root = bundled_directory if bundled_directory.is_dir() else _PACKAGE_DIRECTORY.parent
    return root / relative_path
