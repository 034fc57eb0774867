"""Detection of files that were edited after a long-lived `Suite` read them."""

from pathlib import Path

from evalkit.cases import read_text
from evalkit.cases.globs import expand_glob
from evalkit.errors import BaselineError
from evalkit.runner.plan import Plan
from evalkit.storage.snapshots import hash_file


def hash_case_files(cases_path: Path | None) -> dict[Path, str]:
    """Return the hash of each file that `cases_path`, a file or a glob, matches."""
    return {path: hash_file(path) for path in expand_glob(cases_path)} if cases_path else {}


def require_current_files(plan: Plan) -> None:
    """Raise BaselineError if the prompt's file, an included file or a cases file was edited.

    The verdict or the baseline would otherwise describe a suite that is no longer on disk. A
    deleted file is ignored, because a suite may be built from temporary files.
    """
    task = plan.task.task_under_test
    texts = task.templates | {"prompt": task.prompt}
    edited_paths = [
        path
        for name, path in task.text_files.items()
        if path.exists() and read_text(path) != texts[name]
    ]
    edited_paths += [
        path
        for path, digest in plan.case_file_digests.items()
        if path.exists() and hash_file(path) != digest
    ]
    if edited_paths:
        raise BaselineError(
            f"{edited_paths[0]} was edited after this suite read it, so the suite has the old "
            "contents. Create the suite again, or load it again with `ek.Suite.load`."
        )
