"""One version of a suite: the current one, the one that its baseline records, or one in git."""

import tempfile
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evalkit.cases import read_cases, read_yaml
from evalkit.errors import EvalkitError
from evalkit.gate.baseline import Baseline, Case
from evalkit.gate.baseline_history import find_baseline_at
from evalkit.gate.gate_input import GateInput
from evalkit.gate.git_commit import Commit
from evalkit.gate.rules import Rules, parse_rules
from evalkit.records.run import Vote


class SuiteVersion(NamedTuple):
    """Everything that determines how strict a suite's gate is.

    Attributes:
        baseline: The scorers, and each case's category, column hashes and results.
        rules: The rules. None if they, `vote` and `must_pass_ids` are unknown, as in format 1.
        vote: How a case's trials are combined.
        must_pass_ids: Ids of the cases that are marked `must_pass`.
        ref: The git ref of this version, if it was read from git.
        path: The path of the suite's baseline at `ref`, if it had one.
        deleted_baselines: Names of the other baselines in its directory that no longer exist.
    """

    baseline: Baseline | None
    rules: Rules | None = None
    vote: Vote = "majority"
    must_pass_ids: Set[str] = frozenset()
    ref: str | None = None
    path: Path | None = None
    deleted_baselines: Sequence[str] = ()


def describe_current_version(suite: GateInput, baseline: Baseline) -> SuiteVersion:
    """Describe the suite that is being checked, with the results in `baseline`."""
    return SuiteVersion(baseline, suite.rules, suite.vote, _select_must_pass(suite.cases))


def describe_recorded_version(baseline: Baseline | None) -> SuiteVersion:
    """Describe the suite as it was when `baseline` was accepted."""
    if baseline is None or baseline.rules is None:
        return SuiteVersion(baseline)
    must_pass_ids = {key for key, case in baseline.cases.items() if case.must_pass}
    return SuiteVersion(baseline, parse_rules(baseline.rules), baseline.vote, must_pass_ids)


def read_version_at(ref: str, suite: GateInput, stored: Baseline | None) -> SuiteVersion:
    """Describe the suite at a git ref. Renamed cases and scorers get their current names.

    The rules, vote and marks come from the first source that has them: the suite's files at `ref`,
    which may be stricter than their baseline records, the baseline at `ref`, or `stored`.
    """
    commit = Commit.from_ref(ref, suite.path.parent)
    baseline, path = find_baseline_at(commit, suite) or (None, None)
    baseline = baseline and baseline.apply_renames(suite.cases, suite.setup)
    has_settings = baseline and baseline.rules is not None
    version = describe_recorded_version(baseline if has_settings else stored)
    if suite.file:
        with suppress(EvalkitError, LookupError, TypeError):  # the file is absent or invalid there
            version = _read_suite_file(commit, suite.file, version)
    directory = suite.path.resolve().parent
    siblings = (other for other in commit.list_baseline_paths() if other.parent == directory)
    deleted_names = [other.name for other in siblings if other != path and not other.exists()]
    return version._replace(baseline=baseline, ref=ref, path=path, deleted_baselines=deleted_names)


def _read_suite_file(commit: Commit, file: Path, recorded: SuiteVersion) -> SuiteVersion:
    """Read the rules, vote and marks of `file` in `commit`. Renamed cases keep `recorded` marks."""
    with tempfile.TemporaryDirectory() as directory:

        def extract_file(path: Path) -> Path:
            (copy := Path(directory, path.name)).write_bytes(commit.read_file(path))
            return copy

        suite = read_yaml(extract_file(file))
        source = suite["cases"]
        source = extract_file(file.parent / source) if isinstance(source, str) else source
        cases = read_cases(source, suite.get("columns"), suite["task"].get("column", "output"))
    renamed_ids = recorded.must_pass_ids - {case["id"] for case in cases}
    rules, marked_ids = parse_rules(suite.get("gate")), renamed_ids | _select_must_pass(cases)
    return SuiteVersion(None, rules, suite.get("vote") or "majority", marked_ids)


def _select_must_pass(cases: Iterable[Case]) -> set[str]:
    return {case["id"] for case in cases if case.get("must_pass")}
