"""The search for the baseline that a suite had before it was renamed, moved or deleted."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evalkit._utils.text import format_list
from evalkit.cases import read_yaml
from evalkit.errors import BaselineError, EvalkitError
from evalkit.gate.baseline import Baseline
from evalkit.gate.baseline_file import BASELINE_SUFFIX, get_baseline_path, read_baseline
from evalkit.gate.gate_input import GateInput
from evalkit.gate.git_commit import Commit
from evalkit.storage.paths import SUITE_FILE_SUFFIXES, read_suite_name

MIN_SHARED_CASES = 0.5  # the fraction of a baseline's cases that its suite must still have


class Predecessor(NamedTuple):
    """An earlier baseline of a suite, and the path that it had."""

    baseline: Baseline
    path: Path


def find_baseline_at(commit: Commit, suite: GateInput) -> Predecessor | None:
    """Find the suite's baseline in `commit`, even if the suite had another name or directory."""
    paths, own_path = commit.list_baseline_paths(), suite.path.resolve()
    if own_path in paths:
        return Predecessor(commit.read_baseline(own_path), own_path)
    return _find_renamed_baseline(paths, commit.read_baseline, suite)


def find_predecessor(suite: GateInput) -> Predecessor | None:
    """Find the earlier baseline of a suite that has none: beside it, at HEAD, or in history."""
    directory = suite.path.resolve().parent
    match = _find_renamed_baseline(
        sorted(directory.glob(f"*{BASELINE_SUFFIX}")), read_baseline, suite
    )
    with suppress(BaselineError):  # there may be no repository, or no commit yet
        head = Commit.from_ref("HEAD", directory)
        match = match or find_baseline_at(head, suite)
        match = match or find_baseline_at(head.find_commit_before_deletion(suite.path), suite)
    return match


def require_own_baseline(suite: GateInput) -> None:
    """Raise BaselineError if two suite files would overwrite each other's baseline."""
    own_path = suite.path.resolve()
    paths_by_file = _map_baseline_paths(own_path.parent)
    file_names = [file.name for file, path in paths_by_file.items() if path == own_path]
    if suite.file and len(file_names) > 1:
        raise BaselineError(
            f"{format_list(file_names)} have the same name, and would share {own_path.name}. "
            "Give each a different `name`."
        )


def _find_renamed_baseline(
    paths: Iterable[Path], read: Callable[[Path], Baseline | None], suite: GateInput
) -> Predecessor | None:
    """Return the baseline most like `suite`, of those that no existing suite file uses."""
    candidates = []
    for path in paths:
        with suppress(BaselineError):  # another suite's corrupt baseline must not fail this suite
            is_in_use = path.exists() and path in _map_baseline_paths(path.parent).values()
            if not is_in_use and (baseline := read(path)):
                candidates.append(Predecessor(baseline, path))
    best = max(candidates, key=lambda item: _compute_similarity(item, suite), default=None)
    return best if best and _compute_similarity(best, suite) >= MIN_SHARED_CASES else None


def _compute_similarity(candidate: Predecessor, suite: GateInput) -> float:
    """Compute the fraction of the candidate's cases that `suite` has unedited."""
    baseline, setup = candidate.baseline.apply_renames(suite.cases, suite.setup), suite.setup
    has_same_scorers = baseline.setup.scorers.keys() == setup.scorers.keys()
    # A file that still exists may belong to another suite that is defined in Python.
    may_be_in_use = suite.file is None and candidate.path.exists()
    if may_be_in_use and not (has_same_scorers and baseline.setup.model == setup.model):
        return 0
    unedited_ids = (
        suite.scorer_names_by_case.keys() - baseline.find_edited_cases(suite.cases, setup).keys()
    )
    return len(baseline.cases.keys() & unedited_ids) / len(baseline.cases)


def _map_baseline_paths(directory: Path) -> dict[Path, Path]:
    """Return the baseline path of each suite file in `directory`."""
    paths = {}
    for file in sorted(directory.glob("*")):
        with suppress(EvalkitError, OSError):
            # The substring test avoids parsing a large file of cases.
            has_suffix = file.suffix.lower() in SUITE_FILE_SUFFIXES
            if has_suffix and b"task" in file.read_bytes() and "task" in (read_yaml(file) or ()):
                paths[file] = get_baseline_path(directory, read_suite_name(file))
    return paths
