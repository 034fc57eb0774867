"""The project files that a scorer depends on, as `ScorerSetup.files` records them."""

from pathlib import Path
from types import CodeType

from evalkit._utils.file_access import Reads, retained_reads
from evalkit._utils.fingerprint import CodeDependencies
from evalkit._utils.project_files import (
    find_project_root,
    hash_declared_dependencies,
    hash_observed_reads,
    observe_earlier_imports,
    to_relative_path,
)
from evalkit.scorers.base import Scorer


def hash_scorer_files(
    scorer: Scorer, directory: Path, run_reads: dict[int, Reads] | None = None
) -> dict[str, str]:
    """Hash the modules that a scorer imports, its `depends_on` and, after a run, what it read.

    Args:
        scorer: The scorer.
        directory: The suite's directory, to which the returned paths are relative.
        run_reads: The reads of a finished run, by the `id` of each scorer function.
    """
    hashes: dict[str, str] = {}
    for code in map(CodeDependencies, scorer.user_functions):
        roots = {find_project_root(directory), code.root.resolve()}
        if not Path.home().is_relative_to(Path.cwd()):
            roots.add(Path.cwd())
        if run_reads is not None:
            reads = _collect_reads(code, run_reads.get(id(code.function), {}))
            hashes |= hash_observed_reads(reads, directory, roots)
        for path, digest in code.module_hashes.items():
            if name := to_relative_path(path, directory, roots):
                hashes[name] = digest
    return hashes | hash_declared_dependencies(scorer.depends_on, directory)


def _collect_reads(code: CodeDependencies, call_reads: Reads) -> Reads:
    """Combine the reads of this run's calls with those of imports and of earlier calls."""
    observe_earlier_imports(code.module_hashes)
    owners: list[str | CodeType] = [*code.module_hashes, *code.script_code, *call_reads]
    reads: Reads = {}
    for owner in owners:  # the list grows, since a module may import another dynamically
        # The snapshot lacks what the subprocess of `observe_earlier_imports` has just found.
        owner_reads = (code.retained_reads.get(owner) or retained_reads.get(owner, {})).copy()
        owners += owner_reads.keys() - reads.keys()
        reads |= owner_reads
    return reads | call_reads
