"""Locks that mark runs as in progress, so that `prune` keeps them.

The operating system releases the lock of a killed process, so its run can be pruned.
"""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from evalkit._utils.files import lock_file
from evalkit._utils.text import compute_digest
from evalkit.errors import DataError
from evalkit.storage.paths import get_store_directory

_enclosing_stack: ContextVar[ExitStack | None] = ContextVar("run_locks", default=None)


def lock_run(run_id: str) -> ExitStack:
    """Mark a run as in progress. Several processes may do so at once.

    Returns:
        A context manager whose exit removes the mark, unless `hold_run_locks` encloses this call.
    """
    stack = ExitStack()
    path = get_store_directory() / f"run-{compute_digest(run_id)}-{uuid.uuid4().hex}"
    (_enclosing_stack.get() or stack).enter_context(lock_file(path))
    return stack


@contextmanager
def hold_run_locks() -> Iterator[None]:
    """Keep the runs that start in the block marked as in progress until the block ends."""
    with ExitStack() as stack:
        stack.callback(_enclosing_stack.reset, _enclosing_stack.set(stack))
        yield


def find_locked_runs(run_ids: list[str]) -> set[str]:
    """Return those of `run_ids` that are in progress, and delete the locks of killed processes."""
    locked_digests = set()
    for lock_path in get_store_directory().glob(".run-*.lock"):
        try:
            with lock_file(lock_path.with_name(lock_path.stem.removeprefix(".")), timeout_s=0):
                pass
        except DataError:
            locked_digests.add(lock_path.name.split("-")[1])
    return {run_id for run_id in run_ids if compute_digest(run_id) in locked_digests}
