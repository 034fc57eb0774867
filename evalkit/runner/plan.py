"""The plan of a run: cases, a task and scorers that have been validated against each other."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evalkit._utils.binding import FunctionBinding, bind_parameters, get_function_name
from evalkit._utils.file_access import Reads, current_observer
from evalkit._utils.text import compute_digest, format_count, format_list, to_text
from evalkit.cases import Case, normalize_column_name
from evalkit.cases.attachment import (
    ATTACHMENTS_COLUMN,
    get_attachment_references,
    resolve_case_attachments,
)
from evalkit.errors import ConfigError, format_suggestion
from evalkit.providers.model import Model
from evalkit.records.run import DEFAULT_VARIANT, AttemptTag, RunRecord, ScorerSetup, Setup, Vote
from evalkit.runner.options import CaseFilter, RunOptions
from evalkit.runner.recorder import Recorder
from evalkit.scorers.base import FunctionScorer, Scorer
from evalkit.scorers.dependencies import hash_scorer_files
from evalkit.scorers.judge import Judge
from evalkit.tasks.prompt import Prompt
from evalkit.tasks.task import Task

ScorerLike = Scorer | Callable[..., Any]

_MAX_LISTED_COLUMNS = 12
# Maps a fingerprint after a run to the one before it. What the run itself changed, such as a
# counter or a cache in a closure, is state and not an edit.
_fingerprints_before_run: dict[str, str] = {}


@dataclass(slots=True)
class CaseFields:
    """The `Trial` fields that depend only on `case`, computed once for all of its repetitions."""

    case: Case
    category: str
    input: str
    expected: dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """An immutable description of what to run. The `with_*` methods validate and return a copy.

    Attributes:
        name: Name of the suite.
        directory: Directory of the suite's baseline and labels, and the base of relative paths.
        cases: The cases to run.
        task: The task under test.
        variant: Name of the suite's variant.
        repetitions: Number of trials per case.
        vote: How many of a case's trials must pass for the case to pass.
        timeout_s: Timeout of one task execution, in seconds.
        setup_hook: Function called before each trial. Its return value is the trial's fixture.
        teardown_hook: Function called after each trial.
        scorers: All scorers, with unique names.
        scorers_by_case: The scorers that apply to each case, by case id.
        is_subset: Whether only some of the suite's cases or scorers are selected.
        attempt: The workbench attempt that the run is, if any.
        file: The suite file, if the suite was loaded from one.
        case_file_digests: The hash of each cases file when it was read, by path.
        watch_calls: Whether to intercept the model calls that user code makes.
        is_recorded: Whether `accept` writes a recording, and `check` may replay it.
        recorder: Records the trials of the current command, and reuses earlier responses.
        full_case_count: Number of cases before selection. 0 until `apply_selection` is called.
        fingerprint_cache: The task's fingerprint and each scorer's `ScorerSetup`, by object.
            If None, they are recomputed on every access of `setup`.
        case_fields_cache: The `CaseFields` of the cases that run more than once, by case id.
    """

    name: str
    directory: Path
    cases: list[Case]
    task: Task
    variant: str = DEFAULT_VARIANT
    repetitions: int = 1
    vote: Vote = "majority"
    timeout_s: float | None = None
    setup_hook: FunctionBinding | None = None
    teardown_hook: FunctionBinding | None = None
    scorers: list[Scorer] = field(default_factory=list)
    scorers_by_case: dict[str, list[Scorer]] = field(default_factory=dict)
    is_subset: bool = False
    attempt: AttemptTag | None = None
    file: Path | None = None
    case_file_digests: dict[Path, str] = field(default_factory=dict)
    watch_calls: bool = True
    is_recorded: bool = True
    recorder: Recorder | None = None
    full_case_count: int = 0
    fingerprint_cache: dict[Task | Scorer, Any] | None = None
    case_fields_cache: dict[str, CaseFields] = field(default_factory=dict)

    @property
    def column_names(self) -> set[str]:
        """The columns that at least one case has."""
        return set[str]().union(*self.cases)

    @property
    def scorer_names_by_case(self) -> dict[str, list[str]]:
        """The names of the scorers that apply to each selected case, by case id."""
        return {
            case["id"]: [scorer.name for scorer in self.scorers_by_case[case["id"]]]
            for case in self.cases
        }

    @property
    def judges(self) -> list[Judge]:
        """The scorers that are judges."""
        return [scorer for scorer in self.scorers if isinstance(scorer, Judge)]

    @property
    def models(self) -> list[Model]:
        """The models that evalkit calls for the task and judges, excluding calls by user code."""
        return self.task.models + [judge.model for judge in self.judges]

    @property
    def has_hooks(self) -> bool:
        """Whether there is a setup or teardown hook."""
        return bool(self.setup_hook or self.teardown_hook)

    @property
    def has_function_scorer(self) -> bool:
        """Whether any scorer is a user's function."""
        return any(isinstance(scorer, FunctionScorer) for scorer in self.scorers)

    @property
    def intercepts_task_calls(self) -> bool:
        """Whether the task makes its own model calls, and they go through the pipeline."""
        return self.watch_calls and self.task.exposes_calls

    @property
    def can_record(self) -> bool:
        """Whether `record` is on, and every model request of the task can be observed."""
        return self.is_recorded and (self.intercepts_task_calls or not self.setup.is_app)

    @property
    def should_record_calls(self) -> bool:
        """Whether `watch_calls` is on and the task, a scorer or a hook makes its own calls."""
        runs_user_code = self.task.exposes_calls or self.has_function_scorer or self.has_hooks
        return self.watch_calls and runs_user_code

    @property
    def setup(self) -> Setup:
        """The fingerprints and other properties of the task and scorers, as a run records them.

        Fingerprints are cached for one command at most, because a notebook can change a function's
        constants between runs.
        """
        task = self.task
        cache = {} if self.fingerprint_cache is None else self.fingerprint_cache
        if task not in cache:
            fingerprint = _compute_fingerprint(task)
            cache[task] = _fingerprints_before_run.get(fingerprint, fingerprint)
        for scorer in self.scorers:
            if scorer not in cache:
                cache[scorer] = _build_scorer_setup(scorer, self.directory)
        hook_columns = self.setup_hook.column_parameters.values() if self.setup_hook else ()
        return Setup(
            kind=task.kind,
            fingerprint=cache[task],
            columns=sorted({*task.columns, *hook_columns}),
            scorers={scorer.name: cache[scorer] for scorer in self.scorers},
            model=task.model,
            prompt=task.prompt,
            templates=task.templates,
            simulator=task.simulator_fingerprint,
        )

    @contextmanager
    def observe_scorers(self, record: RunRecord) -> Iterator[None]:
        """Add the files that the scorers read, in the block or earlier, to `record.setup`."""
        components: list[Task | Scorer] = [self.task, *self.scorers]
        # A user can edit a notebook while a workbench attempt runs in the background.
        initial = {} if self.attempt else {c: _compute_fingerprint(c) for c in components}
        run_reads: dict[int, Reads] = {}
        token = current_observer.set((run_reads, None))
        try:
            yield
        finally:
            current_observer.reset(token)
            for component, fingerprint in initial.items():
                original = _fingerprints_before_run.get(fingerprint, fingerprint)
                _fingerprints_before_run[_compute_fingerprint(component)] = original
            scorers = dict(record.setup.scorers)
            for scorer in self.scorers:
                if files := hash_scorer_files(scorer, self.directory, run_reads):
                    setup = scorers[scorer.name]
                    scorers[scorer.name] = replace(setup, files=files | setup.files)
            record.setup = replace(record.setup, scorers=scorers)

    def with_hooks(
        self, setup: Callable[..., Any] | None, teardown: Callable[..., Any] | None
    ) -> "Plan":
        """Return a copy with these hooks, their parameters bound to the case columns.

        If there is a `setup` hook, `teardown` can also take its return value, the fixture.
        """
        columns = self.column_names
        setup_hook = bind_parameters(setup, columns, []) if setup else None
        teardown_hook = None
        if teardown and setup:
            teardown_hook = bind_parameters(teardown, columns, ["fixture"], "fixture")
        elif teardown:
            teardown_hook = bind_parameters(teardown, columns, [], None)
        return replace(self, setup_hook=setup_hook, teardown_hook=teardown_hook)

    def with_task(self, task: Task) -> "Plan":
        """Return a copy with `task` bound to the cases. Raise `ConfigError` if they do not fit."""
        task = task.bind(self.cases, self.column_names, bool(self.setup_hook))
        if "input" in task.columns and "turns" not in task.columns:
            for case in self.cases:
                if "turns" in case and "input" not in case:
                    raise ConfigError(
                        f"Case {case['id']} has `turns`, which {task!r} would never get. Use "
                        "ek.Conversation, or `conversation: true` in a suite file."
                    )
        return replace(self, task=task)

    def with_scorers(
        self, scorers: ScorerLike | Iterable[ScorerLike], require_listed: bool = True
    ) -> "Plan":
        """Return a copy with `scorers` bound to the cases.

        Args:
            scorers: One scorer or function, or several.
            require_listed: Whether each name in a case's `scorers` column must be one of `scorers`.
                If False, a case that lists none of them gets all that are applicable.

        Raises:
            ConfigError: If a scorer applies to no case, or no scorer applies to a case.
        """
        columns = self.column_names
        bound_scorers = [
            scorer.bind(self.cases, columns, bool(self.setup_hook))
            for scorer in _normalize_scorers(scorers)
        ]
        task = self.task.task_under_test
        if isinstance(task, Prompt) and task.tools:
            for scorer in bound_scorers:
                scorer.validate_tool_names(task.tools)
        scorers_by_case = {
            case["id"]: _select_case_scorers(case, bound_scorers, require_listed)
            for case in self.cases
        }
        _validate_scorer_coverage(bound_scorers, scorers_by_case, columns)
        return replace(self, scorers=bound_scorers, scorers_by_case=scorers_by_case)

    def validate_attachment_limits(self) -> None:
        """Raise `ConfigError` if a case's attachments exceed a receiving model's limits."""
        for case in self.cases:
            if ATTACHMENTS_COLUMN not in case or not get_attachment_references(case):
                continue
            attachments = resolve_case_attachments(case, self.directory)[ATTACHMENTS_COLUMN]
            judge_models = [
                scorer.model
                for scorer in self.scorers_by_case[case["id"]]
                if isinstance(scorer, Judge) and ATTACHMENTS_COLUMN in scorer.columns
            ]
            for model in filter(None, [self.task.paced_model, *judge_models]):
                for reason in model.provider.media_limits.iter_violations(attachments, model.name):
                    raise ConfigError(
                        f"Case {case['id']} cannot be sent to {model.label}: {reason}."
                    )

    def apply_selection(self, options: RunOptions) -> "Plan":
        """Return a copy with the `only`, `scorers`, `judges` and `repetitions` options applied."""
        plan = replace(
            self,
            repetitions=options.get("repetitions") or self.repetitions,
            full_case_count=self.full_case_count or len(self.cases),
        )
        if (only := options.get("only")) is not None:
            plan = replace(plan, cases=_filter_cases(self.cases, only), is_subset=True)
        if (scorers := options.get("scorers")) is not None:
            selected_names = {scorers} if isinstance(scorers, str) else set(scorers)
            valid_names = [scorer.name for scorer in self.scorers]
            for name in selected_names:
                if name not in valid_names:
                    suggestion = format_suggestion(str(name), valid_names)
                    raise ConfigError(f"There is no scorer named {name!r}. {suggestion}")
            plan = plan._filter_scorers(lambda case, scorer: scorer.name in selected_names)
        if options.get("judges") is False and 0 < len(plan.judges) < len(plan.scorers):
            # A `must_pass` case keeps its judges, so that it cannot regress undetected.
            plan = plan._filter_scorers(
                lambda case, scorer: case.get("must_pass") or not isinstance(scorer, Judge)
            )
        return plan

    def _filter_scorers(self, should_keep: Callable[[Case, Scorer], bool]) -> "Plan":
        """Return a copy with each case's scorers filtered, minus unused cases and scorers."""
        scorers_by_case = {
            case["id"]: [
                scorer for scorer in self.scorers_by_case[case["id"]] if should_keep(case, scorer)
            ]
            for case in self.cases
        }
        cases = [case for case in self.cases if scorers_by_case[case["id"]]]
        if not cases:
            raise ConfigError("The selected scorers check none of the selected cases.")
        used_scorers = set[Scorer]().union(*scorers_by_case.values())
        return replace(
            self,
            cases=cases,
            scorers=[scorer for scorer in self.scorers if scorer in used_scorers],
            scorers_by_case=scorers_by_case,
            is_subset=True,
        )


def _compute_fingerprint(component: Task | Scorer) -> str:
    """Hash a task, or a scorer and the part of the output that it reads."""
    if isinstance(component, Task):
        return compute_digest(component.get_fingerprint_data())
    if component.part:
        return compute_digest([component.compute_fingerprint(), component.part.fingerprint_inputs])
    return component.compute_fingerprint()


def _build_scorer_setup(scorer: Scorer, directory: Path) -> ScorerSetup:
    """Build the record of a scorer, without the files that it reads."""
    fingerprint = _compute_fingerprint(scorer)
    setup = ScorerSetup(
        fingerprint=_fingerprints_before_run.get(fingerprint, fingerprint),
        columns=sorted(scorer.columns),
        better=scorer.better,
        is_function=isinstance(scorer, FunctionScorer),
        subscores=list(scorer.subscores),
        files=hash_scorer_files(scorer, directory),
    )
    if not isinstance(scorer, Judge):
        return setup
    return replace(
        setup,
        model=scorer.model.label,
        rubric=scorer.labelling_rubric,
        reads_transcript=scorer.reads_transcript,
        criteria=scorer.rubric.criteria,
        pass_at=scorer.rubric.pass_at,
    )


def _normalize_scorers(scorers: ScorerLike | Iterable[ScorerLike]) -> list[Scorer]:
    """Return a list of `Scorer`s with unique names: a second `contains` becomes `contains_2`."""
    values = (
        scorers if isinstance(scorers, Iterable) and not isinstance(scorers, str) else [scorers]
    )
    scorers_by_name: dict[str, Scorer] = {}
    for scorer in map(_convert_to_scorer, values):
        name = scorer.name
        suffix = 2
        while name in scorers_by_name:
            name = f"{scorer.name}_{suffix}"
            suffix += 1
        scorers_by_name[name] = scorer.with_name(name)
    if not scorers_by_name:
        raise ConfigError("A suite needs at least one scorer, such as ek.exact().")
    return list(scorers_by_name.values())


def _convert_to_scorer(value: ScorerLike) -> Scorer:
    """Return a `Scorer` unchanged, or wrap a user's function. Raise `ConfigError` otherwise."""
    if isinstance(value, Scorer):
        return value
    if not callable(value):
        raise ConfigError(f"A scorer is a function or a built-in like ek.exact(), not {value!r}.")
    if str(getattr(value, "__module__", "")).startswith("evalkit."):
        name = get_function_name(value)
        raise ConfigError(f"ek.{name} must be called to create a scorer: ek.{name}().")
    return FunctionScorer(value)


def _select_case_scorers(case: Case, scorers: list[Scorer], require_listed: bool) -> list[Scorer]:
    """Return the scorers that apply to `case`, limited to those that its `scorers` column lists."""
    if listed_names := case.get("scorers"):
        valid_names = [scorer.name for scorer in scorers]
        for name in listed_names:
            if require_listed and name not in valid_names:
                suggestion = format_suggestion(name, valid_names)
                raise ConfigError(f"Case {case['id']} names a scorer {name!r}. {suggestion}")
        scorers = [scorer for scorer in scorers if scorer.name in listed_names] or scorers
    try:
        return [scorer for scorer in scorers if scorer.is_applicable(case)]
    except ValueError as error:
        raise ConfigError(f"Case {case['id']}: {error}.") from None


def _validate_scorer_coverage(
    scorers: list[Scorer], scorers_by_case: dict[str, list[Scorer]], columns: set[str]
) -> None:
    """Raise `ConfigError` if a scorer applies to no case, or no scorer applies to a case."""
    used_scorers = set[Scorer]().union(*scorers_by_case.values())
    for scorer in scorers:
        if scorer not in used_scorers:
            reason = "None lists it under `scorers`"
            if scorer.required_columns_text:
                reason = f"None has {scorer.required_columns_text}"
            raise ConfigError(
                f"The scorer {scorer.name} checks no case. {reason}. The columns are: "
                f"{format_list(sorted(columns), _MAX_LISTED_COLUMNS)}; `columns` can rename them."
            )

    unscored_ids = [case_id for case_id, applicable in scorers_by_case.items() if not applicable]
    if unscored_ids:
        case_count = format_count(len(unscored_ids), "case")
        message = f"No scorer checks {case_count}: {format_list(unscored_ids)}."
        requirements = [
            f"{scorer.name} needs {scorer.required_columns_text}"
            for scorer in scorers
            if scorer.required_columns_text
        ]
        if requirements:
            message += f" {format_list(requirements)}."
        raise ConfigError(message)


def _filter_cases(cases: list[Case], only: CaseFilter) -> list[Case]:
    """Return the cases that match at least one of the `only` values of every column in `only`.

    Raises:
        ConfigError: If a column or value occurs in no case, or if no case matches.
    """
    values_by_column = _parse_case_filter(only, {case["id"] for case in cases})
    matches = cases if values_by_column else []
    for column, values in values_by_column.items():
        existing_values = set[str]().union(*(_to_text_set(case.get(column)) for case in cases))
        if not existing_values:
            suggestion = format_suggestion(column, set[str]().union(*cases))
            raise ConfigError(f"only: the cases have no column {column!r}. {suggestion}")
        if unknown_values := values - existing_values:
            value = min(unknown_values)
            suggestion = format_suggestion(value, existing_values)
            raise ConfigError(f"only: no case has {column} {value!r}. {suggestion}")
        matches = [case for case in matches if values & _to_text_set(case.get(column))]
    if not matches:
        raise ConfigError("only: no case matches all of the filters.")
    return matches


def _parse_case_filter(only: Any, case_ids: set[str]) -> dict[str, set[str]]:
    """Parse the `only` option into the accepted values of each column.

    A term is a `column=value` filter if it contains "=" and is not one of `case_ids`.
    """
    if isinstance(only, Mapping):
        return {normalize_column_name(name): _to_text_set(value) for name, value in only.items()}
    terms = [only] if isinstance(only, str | int) else only
    values_by_column: dict[str, set[str]] = {}
    for term in map(str, terms):
        column, value = term.split("=", 1) if "=" in term and term not in case_ids else ("id", term)
        values_by_column.setdefault(normalize_column_name(column), set()).add(value.strip())
    return values_by_column


def _to_text_set(value: Any) -> set[str]:
    """Convert a scalar, or each item of a collection, to text. None is omitted."""
    items = value if isinstance(value, list | tuple | set) else [value]
    return {to_text(item) for item in items if item is not None}
