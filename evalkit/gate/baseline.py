"""The accepted results of a suite, and whether they still apply to it."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from evalkit._utils.text import compute_digest, format_count, format_list, to_text
from evalkit.records.case_results import CaseResult, find_scorer_name
from evalkit.records.judge_models import collect_judge_models
from evalkit.records.run import RunRecord, ScorerSetup, Setup, Trial, Vote, group_by_case
from evalkit.stats.rates import compute_percentile

Case = Mapping[str, Any]
ScorerNamesByCase = Mapping[str, Collection[str]]  # the names of each case's scorers, by its id

_METADATA_COLUMNS = {"id", "notes", "tags", "must_pass"}


@dataclass
class Baseline:
    """Results by case, with the task and the scorers that produced them.

    Attributes:
        suite: Name of the suite.
        setup: The task and the scorers.
        cases: The results, by case id.
        models: Ids of the models that answered the task.
        p50_latency_s: Median latency of all trials.
        p95_latency_s: 95th percentile of their latency.
        reason: The reason given for the last regression that was accepted.
        rules: The suite's `gate:` section. None in format 1.
        vote: How a case's trials are combined.
        abstainers: Names of the scorers that returned a number without a verdict in any trial.
        has_scores: Whether numeric scores are recorded. Format 1 has only verdicts.
        skipped: Names of the scorers that `accept` was told to skip.
        scale: The factors by which the file's costs and token counts are multiplied.
        judge_models: Ids of the models that answered each scorer and the simulated user.
    """

    suite: str
    setup: Setup
    cases: dict[str, CaseResult]
    models: list[str] = field(default_factory=list)
    p50_latency_s: float | None = None
    p95_latency_s: float | None = None
    reason: str | None = None
    rules: dict[str, Any] | None = None
    vote: Vote = "majority"
    abstainers: list[str] = field(default_factory=list)
    has_scores: bool = True
    skipped: list[str] = field(default_factory=list)
    scale: dict[str, float] = field(default_factory=dict)
    judge_models: dict[str, list[str]] = field(default_factory=dict)

    @property
    def is_format_1(self) -> bool:
        """Whether the results date from format 1, which has no rules, marks or scores."""
        return self.rules is None and not self.has_scores

    def select_subset(self, checks: ScorerNamesByCase) -> "Baseline":
        """Return the baseline restricted to the cases and scorers in `checks`."""
        setup = select_scorers(self.setup, set[str]().union(*checks.values()))
        cases = {key: case for key, case in self.cases.items() if key in checks}
        for key, case in cases.items():
            if case.scores or not all(name in checks[key] for name in case.failed):
                cases[key] = case.filter_by_scorers(checks[key])
        subset = replace(self, setup=setup, cases=cases)
        if len(cases) < len(self.cases):  # latency is recorded only for all cases together
            subset.p50_latency_s = subset.p95_latency_s = None
        return subset

    def list_compared_columns(self, setup: Setup) -> list[str]:
        """List the columns whose edits change a case, between this baseline and a later `setup`."""
        columns, recorded = {"scorers"}, self.setup.scorers
        pairs: list[tuple[Setup | ScorerSetup, Setup | ScorerSetup]] = [(self.setup, setup)]
        pairs += [(recorded[name], setup.scorers[name]) for name in recorded.keys() & setup.scorers]
        for before, after in pairs:
            # A column that only a new task or scorer reads belongs to that change, not to the case.
            combine = set.union if before.fingerprint == after.fingerprint else set.intersection
            columns |= combine(set(before.columns), after.columns)
        return sorted(columns - _METADATA_COLUMNS)

    def find_edited_cases(self, cases: Iterable[Case], setup: Setup) -> dict[str, list[str]]:
        """Return the edited columns of each recorded case, of those that a task or scorer reads."""
        columns, typed_columns = self.list_compared_columns(setup), _find_typed_columns(setup)
        edits: dict[str, list[str]] = {}
        for case in (case for case in cases if case["id"] in self.cases):
            for name in columns:
                value, digest = case.get(name), self.cases[case["id"]].columns.get(name)
                if digest == (None if value is None else compute_digest(value, 8)):
                    continue
                if name in typed_columns or digest not in _hash_other_encodings(value):
                    edits.setdefault(case["id"], []).append(name)
        return edits

    def apply_renames(self, cases: Sequence[Case], setup: Setup) -> "Baseline":
        """Return a copy in which each case and scorer that was only renamed has its new name."""
        case_ids, columns = {case["id"] for case in cases}, list_read_columns(self.setup)
        removed_cases = (case for key, case in self.cases.items() if key not in case_ids)
        old_ids_by_digest = {compute_digest(case.columns): case.id for case in removed_cases}
        results = dict(self.cases)
        for case in (case for case in cases if old_ids_by_digest and case["id"] not in self.cases):
            if old_id := old_ids_by_digest.pop(compute_digest(_hash_columns(case, columns)), None):
                results[case["id"]] = replace(results.pop(old_id), id=case["id"])
        baseline = replace(self, cases=results)
        for old_name in self.setup.scorers.keys() - setup.scorers.keys():
            fingerprint = self.setup.scorers[old_name].fingerprint
            for name, scorer in setup.scorers.items():
                if name not in baseline.setup.scorers and scorer.fingerprint == fingerprint:
                    baseline = baseline._rename_scorer(old_name, name)
                    break
        return baseline

    def _rename_scorer(self, old: str, new: str) -> "Baseline":
        """Return a copy in which the scorer `old` and its subscores are called `new`."""

        def rename_keys(by_name: dict[str, Any]) -> dict[str, Any]:
            return {
                new + name.removeprefix(old) if find_scorer_name(name, [old]) else name: value
                for name, value in by_name.items()
            }

        cases = {
            key: replace(case, failed=rename_keys(case.failed), scores=rename_keys(case.scores))
            for key, case in self.cases.items()
        }
        setup = replace(self.setup, scorers=rename_keys(self.setup.scorers))
        abstainers = list(rename_keys(dict.fromkeys(self.abstainers)))
        return replace(self, setup=setup, cases=cases, abstainers=abstainers)


def build_baseline_from_run(run: RunRecord, *, hashed: bool = True) -> Baseline:
    """Convert `run` to a baseline, omitting the cases that have no finished trial.

    Args:
        run: The run.
        hashed: Whether to hash each case's columns, which is needed to detect a later edit.
    """
    trials_by_case = group_by_case(_fill_zero_usage(run.trials))
    columns, cases = list_read_columns(run.setup), {}
    for case in run.cases:
        if trials := trials_by_case.get(case["id"]):
            result = cases[case["id"]] = CaseResult.from_trials(trials, run.vote)
            result.must_pass = bool(case.get("must_pass"))
            if hashed:
                result.columns = _hash_columns(case, columns)
    models = sorted({trial.model for trial in run.trials if trial.model})
    abstainers = sorted(find_abstentions_by_scorer(run.trials, run.setup.scorers))
    p50, p95 = compute_latency_percentiles(cases.values())
    setup = _add_returned_subscores(run)
    baseline = Baseline(run.suite, setup, cases, models, p50, p95, abstainers=abstainers)
    baseline.judge_models = collect_judge_models(trial.judge_models for trial in run.trials)
    return baseline


def _add_returned_subscores(run: RunRecord) -> Setup:
    """Return the run's setup, with the keys that its scorer functions returned as subscores."""
    scorers = {name: replace(scorer, subscores=[]) for name, scorer in run.setup.scorers.items()}
    functions = [name for name, scorer in scorers.items() if scorer.is_function]
    names = {row.scorer for trial in run.trials for row in trial.scores} if functions else set()
    for score in sorted(names - scorers.keys()):
        if name := find_scorer_name(score, functions):
            scorers[name].subscores.append(score.removeprefix(f"{name}."))
    return replace(run.setup, scorers=scorers)


def find_abstentions_by_scorer(
    trials: Iterable[Trial], scorers: Collection[str]
) -> dict[str, list[str]]:
    """Return, by scorer, the ids of the cases that got a number but no verdict."""
    ids_by_scorer: dict[str, dict[str, None]] = {}
    for trial in trials:
        for row in trial.scores:
            if row.passed is None and row.value is not None and row.scorer in scorers:
                ids_by_scorer.setdefault(row.scorer, {})[trial.case_id] = None
    return {name: list(ids) for name, ids in ids_by_scorer.items()}


def compute_latency_percentiles(cases: Iterable[CaseResult]) -> tuple[float | None, float | None]:
    """Compute the median and the 95th percentile of the trials' latencies, in seconds."""
    seconds = sorted(latency for case in cases for latency in case.latencies)
    return compute_percentile(seconds, 0.5), compute_percentile(seconds, 0.95)


def list_stale_reasons(baseline: Baseline, cases: Sequence[Case], setup: Setup) -> list[str]:
    """List the reasons why `baseline` does not apply to `cases` and `setup`, if there are any."""
    changes = baseline.setup.diff_scorers(setup)
    problems = [f"scorer {name!r} {change}" for name, change in changes.items()]
    if removed := sorted(baseline.cases.keys() - {case["id"] for case in cases}):
        problems.append(
            f"the suite no longer has {format_count(len(removed), 'case')}: {format_list(removed)}"
        )
    if changed := baseline.find_edited_cases(cases, setup):
        columns = format_list(sorted({repr(name) for names in changed.values() for name in names}))
        problems.append(
            f"{columns} changed in {format_count(len(changed), 'case')}: {format_list([*changed])}"
        )
    return problems


def select_scorers(setup: Setup, names: Collection[str]) -> Setup:
    """Return `setup` with only the scorers in `names`."""
    scorers = {name: scorer for name, scorer in setup.scorers.items() if name in names}
    return replace(setup, scorers=scorers)


def list_read_columns(setup: Setup) -> list[str]:
    """List the columns on which a case's result depends."""
    scorer_columns = (column for scorer in setup.scorers.values() for column in scorer.columns)
    return sorted({*setup.columns, *scorer_columns, "scorers"} - _METADATA_COLUMNS)


def _hash_columns(case: Case, columns: Iterable[str]) -> dict[str, str]:
    """Return a short hash of each of `columns` that `case` has."""
    return {name: compute_digest(case[name], 8) for name in columns if case.get(name) is not None}


def _find_typed_columns(setup: Setup) -> set[str]:
    """Return the columns that a scorer function reads, since it can distinguish 12 from "12"."""
    functions = (scorer for scorer in setup.scorers.values() if scorer.is_function)
    return {column for scorer in functions for column in scorer.columns}


def _hash_other_encodings(value: Any) -> Iterator[str | None]:
    """Yield the hashes that `value` would have in another file format. CSV has only strings."""
    if value is None:
        return
    if isinstance(value, bool):
        for text in (to_text(value), str(value), str(value).upper()):
            yield compute_digest(text, 8)
    elif not isinstance(value, str):
        yield compute_digest(to_text(value), 8)
    else:
        with suppress(ValueError, RecursionError):
            text = value.lower() if value.lower() in ("true", "false") else value
            if to_text(parsed := json.loads(text)) == text:  # 1.10 is not 1.1
                yield compute_digest(parsed, 8)


def _fill_zero_usage(trials: list[Trial]) -> list[Trial]:
    """Set the usage of trials without a model call to 0, if any other trial's usage is known."""
    cost_usd = 0.0 if any(trial.list_cost_usd is not None for trial in trials) else None
    tokens = 0 if any(trial.input_tokens is not None for trial in trials) else None
    if cost_usd is None and tokens is None:
        return trials
    return [
        replace(trial, list_cost_usd=cost_usd, input_tokens=tokens)
        if (trial.model, trial.input_tokens, trial.list_cost_usd) == (None, None, None)
        else trial
        for trial in trials
    ]
