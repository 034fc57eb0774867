"""The `Suite` class: the entry point for running, gating and improving a prompt."""

from __future__ import annotations

import copy
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack, get_args

from evalkit._utils.docstrings import document_options
from evalkit._utils.redaction import register_dotenv_secrets
from evalkit._utils.text import format_count
from evalkit.cases import build_cases_frame, read_cases
from evalkit.cases.editing import AppendResult
from evalkit.cases.globs import get_base_directory, get_dataset_stem
from evalkit.cases.lint import LintFinding, lint_cases
from evalkit.cases.loading import CaseSource, ColumnMapping
from evalkit.diagnosis.mutants import Mutant
from evalkit.diagnosis.mutation import Mutation, MutationEstimate
from evalkit.display.markup import render_macro
from evalkit.errors import ConfigError, DataError, format_suggestion
from evalkit.gate.rules import Rules, parse_rules, validate_rules
from evalkit.labels.rejudging import RejudgeResult
from evalkit.optimization.case_generation import generate_candidates
from evalkit.optimization.improvement import Improvement, improve_prompt
from evalkit.optimization.launcher import UNSUPPORTED_WRITER_OPTIONS
from evalkit.optimization.proposals import Writer
from evalkit.records.blame import Blame
from evalkit.records.run import NO_CATEGORY, Vote, get_case_category
from evalkit.records.spend import track_spend
from evalkit.results.check import AcceptResult, Check
from evalkit.results.run import Run, RunHandle
from evalkit.runner.estimate import Estimate, estimate_run_cost
from evalkit.runner.launch import Launcher
from evalkit.runner.options import (
    ExecutionOptions,
    RunOptions,
    SelectionOptions,
    validate_run_options,
)
from evalkit.runner.plan import Plan, ScorerLike
from evalkit.scorers.base import Scorer
from evalkit.storage.paths import resolve_suite_file
from evalkit.storage.run_locks import hold_run_locks
from evalkit.suite.accepting import accept_baseline
from evalkit.suite.checking import load_last_failed_check, run_check
from evalkit.suite.dataset_editing import (
    CasesFile,
    NewCases,
    add_cases,
    get_recorded_column,
    graduate_cases,
)
from evalkit.suite.edited_files import hash_case_files
from evalkit.suite.loader import load_suite_file
from evalkit.suite.mutation import UNSUPPORTED_MUTATION_OPTIONS, MutationRunner
from evalkit.suite.rejudging import UNSUPPORTED_REJUDGE_OPTIONS, rejudge_labels
from evalkit.tasks.function import Function
from evalkit.tasks.task import Task

if TYPE_CHECKING:
    import pandas as pd

TaskLike = Task | Callable[..., Any]


class Suite:
    """A set of cases, the task under test, and the scorers that grade the task's outputs.

    Use `run` to measure the task, `accept` to record a baseline, and `check` to test a change
    against that baseline. `Suite.load` reads the same settings from a YAML file. The constructor
    validates the cases, task and scorers against each other, and calls no model.

    Args:
        cases: The path of a cases file, a glob, a DataFrame or a list of dicts. Each case is a
            row with columns such as `input`, `expected`, `category`, `id` (default: a hash of
            the input) and `must_pass` (true if any failure of the case should fail `check`).
        task: What produces an output for a case: a function, or a task such as `ek.Prompt`,
            `ek.Http` or `ek.Recorded`. A function's parameters are filled by name from the
            case's columns.
        scorers: One scorer or several, such as `ek.exact()`, `ek.judge(...)` or a function.
        name: Name of the suite, which also names its baseline and labels files. Default: derived
            from the name of the cases file, or "suite" if there is no file.
        dir: Directory of the baseline and labels files. Default: the directory of the cases file,
            or the working directory if there is no file.
        columns: Mapping from evalkit's column names to those in `cases`, such as
            `{"input": "text"}`.
        repetitions: Number of trials per case.
        vote: How many of a case's trials must pass for the case to pass: "majority", "all" or
            "any".
        gate: The rules that `check` applies, with the keys of `gate:` in a suite file, such as
            `{"min_pass_rate": 0.9}`. An omitted rule keeps its default. `Suite.rules` shows
            every key with its value.
        setup: Function called before each trial. Its return value is passed to the task, the
            scorers and `teardown` as their `fixture` parameter.
        teardown: Function called after each trial is scored, and also after an error, a timeout
            or Ctrl-C.
        timeout_s: Time limit of the task in each trial, in seconds, excluding waits for a rate
            limit or an outage. Default: no limit.
        watch_calls: Whether to intercept the model calls that your own code makes through an SDK,
            to record their cost, cache them and apply rate limits. With False, evalkit neither
            sees nor affects those calls.
        record: Whether `accept` writes the model's responses to `<name>.recording.jsonl`, for
            `check(affected=True)` to replay.

    Attributes:
        name: Name of the suite.
        dir: Absolute path of the directory of the baseline and labels files.
        cases: The cases as a DataFrame.
        task: The task under test.
        scorers: The list of scorers.
        rules: The gate's rules.
        plan: The validated configuration that the runner executes. For internal use.

    Raises:
        ConfigError: An argument is invalid, or the task or a scorer does not fit the cases.
        DataError: The cases are missing, empty or malformed.

    Examples:
        >>> def classify(input):
        ...     return "billing" if "refund" in input else "bug"
        >>> cases = [
        ...     {"input": "I want a refund", "expected": "billing"},
        ...     {"input": "The app crashes", "expected": "bug"},
        ... ]
        >>> suite = ek.Suite(cases, task=classify, scorers=[ek.exact()], name="triage")
        >>> suite.run().pass_rate
        1.0
    """

    def __init__(
        self,
        cases: CaseSource,
        task: TaskLike,
        scorers: ScorerLike | Iterable[ScorerLike],
        *,
        name: str | None = None,
        dir: str | Path | None = None,
        columns: ColumnMapping | None = None,
        repetitions: int = 1,
        vote: Vote = "majority",
        gate: Mapping[str, Any] | None = None,
        setup: Callable[..., Any] | None = None,
        teardown: Callable[..., Any] | None = None,
        timeout_s: float | None = None,
        watch_calls: bool = True,
        record: bool = True,
    ) -> None:
        if vote not in get_args(Vote):
            suggestion = format_suggestion(str(vote), get_args(Vote))
            raise ConfigError(f"There is no vote {vote!r}. {suggestion}")
        if timeout_s is not None and not timeout_s > 0:  # `not >` also rejects NaN
            raise ConfigError(f"timeout_s must be more than 0, not {timeout_s}.")
        task = _coerce_task(task)
        validate_run_options({"repetitions": repetitions})

        self._cases_path = cases_path = _get_cases_path(cases)
        self._column_mapping = columns
        self._recorded_column = get_recorded_column(task)
        if cases_path and cases_path.is_file() and cases_path.stat().st_size == 0:
            raise DataError(
                f'{cases_path}: there are no cases. Add one with `evalkit add SUITE --input "..." '
                '--expected "..."`, draft some with `evalkit generate SUITE`, or name a file of '
                "your own as the suite's `cases`."
            )
        if cases_path:
            name = name or get_dataset_stem(cases_path)
            dir = dir or get_base_directory(cases_path)
        else:
            name = name or "suite"
        directory = Path(dir or ".").resolve()
        register_dotenv_secrets(directory)
        rows = read_cases(cases, columns, self._recorded_column, directory)

        plan = Plan(
            name, directory, rows, task, repetitions=repetitions, vote=vote, timeout_s=timeout_s
        )
        plan = plan.with_hooks(setup, teardown).with_task(task).with_scorers(scorers)
        self.plan = replace(plan, watch_calls=watch_calls, is_recorded=record)
        self._record_case_files()
        if gate is not None:
            self.rules = self._build_rules(gate)
        self._warn_if_self_judged()

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Load a suite from a YAML file.

        This imports the functions that the file names, so treat a suite file like a script.
        Modules next to the file are imported again on each load, so edits to them take effect.

        Args:
            path: The suite file, or a directory that contains `suite.yaml`.

        Returns:
            The suite, with `dir` set to the directory of the file.

        Raises:
            ConfigError: The file is missing, or has an invalid setting. The message gives the line.
            DataError: The YAML is malformed, or the cases cannot be read.

        Examples:
            >>> from pathlib import Path
            >>> _ = Path("sums.yaml").write_text('''
            ... cases: [{input: "2 + 2", answer: "4", expected: "4"}]
            ... task: {column: answer}
            ... scorers: [exact]
            ... ''')
            >>> ek.Suite.load("sums.yaml").run().pass_rate
            1.0
        """
        suite_file = resolve_suite_file(Path(path))
        suite = load_suite_file(suite_file, cls)
        suite.plan = replace(suite.plan, file=suite_file.absolute())
        return suite

    @property
    def name(self) -> str:
        """The name of the suite, which also names its baseline and labels files."""
        return self.plan.name

    @property
    def dir(self) -> Path:
        """The absolute path of the directory of the baseline and labels files."""
        return self.plan.directory

    @property
    def cases(self) -> pd.DataFrame:
        """The cases as a new DataFrame, with one row per case."""
        return build_cases_frame(self.plan.cases, self.dir)

    @property
    def task(self) -> Task:
        """The task under test, which has the attributes `prompt`, `prompt_file` and `model`."""
        return self.plan.task

    @property
    def scorers(self) -> list[Scorer]:
        """The scorers, as a new list."""
        return list(self.plan.scorers)

    @functools.cached_property
    def rules(self) -> Rules:
        """The gate's rules. Without `gate`, the defaults are built on first access."""
        return self._build_rules(None)

    def __repr__(self) -> str:
        case_count = format_count(len(self.plan.cases), "case")
        scorer_names = ", ".join(scorer.name for scorer in self.scorers)
        return f"<Suite {self.name}: {case_count}, {self.task!r}, {scorer_names}>"

    def _repr_html_(self) -> str:
        category_sizes = Counter(map(get_case_category, self.plan.cases))
        del category_sizes[NO_CATEGORY]
        return render_macro(
            "cards.html", "suite", self.plan, category_sizes.most_common(), dict(self.rules)
        )

    def variant(
        self,
        name: str,
        *,
        prompt: str | Path | None = None,
        model: str | None = None,
        task: TaskLike | None = None,
        cases: CaseSource | None = None,
    ) -> Self:
        """Create a copy of the suite with a different prompt, model, task or cases.

        The copy keeps the suite's name, scorers and rules, and is checked against the same
        baseline. Whatever is left as None stays the same.

        Args:
            name: Name of the variant, which identifies its runs in comparisons and reports.
            prompt: The prompt: a `str` is its text, and a `Path` is a file that contains it.
            model: The model id.
            task: The task. `prompt` and `model` then apply to this task.
            cases: The cases, which are read with the suite's `columns` mapping.

        Returns:
            The new suite. The original is unchanged.

        Raises:
            ConfigError: The task takes no prompt or model, or does not fit the cases.
            DataError: The cases or the prompt file cannot be read.

        Examples:
            >>> cases = [{"input": "hello", "expected": "HELLO"}]
            >>> suite = ek.Suite(cases, lambda input: input.upper(), ek.exact())
            >>> reversed_suite = suite.variant("reversed", task=lambda input: input[::-1])
            >>> suite.run().pass_rate, reversed_suite.run().pass_rate
            (1.0, 0.0)
        """
        variant = copy.copy(self)
        base_task = self.task if task is None else _coerce_task(task)
        variant_task = base_task.with_overrides(prompt, model)
        plan = self.plan
        if cases is not None:
            variant._cases_path = _get_cases_path(cases)
            rows = read_cases(cases, self._column_mapping, self._recorded_column, plan.directory)
            plan = replace(plan, cases=rows).with_scorers(plan.scorers)
        variant.plan = replace(plan.with_task(variant_task), variant=name)
        if cases is not None:
            variant._record_case_files()
        if model or task:
            variant._warn_if_self_judged()
        return variant

    @document_options(SelectionOptions, ExecutionOptions)
    def run(self, **options: Unpack[RunOptions]) -> Run:
        """Run the task on the cases and score its outputs.

        Each trial is saved to the run store as it finishes, so an interrupted run can be resumed.
        An exception in the task or a scorer is recorded as an errored trial, and is not raised.

        Args:
            **options: What to run and how; see below. `on_trial` is called on the calling thread.

        Returns:
            The run. Start with its `pass_rate`, `summary()` and `trials`.

        Raises:
            ConfigError: An option is unknown or invalid.
            RunStopped: The run cannot continue, because of invalid credentials, the provider's
                spend limit or `budget_usd`. Pass the exception's `run_id` as `resume` to continue.

        Examples:
            >>> cases = [
            ...     {"input": "hello", "expected": "HELLO", "category": "words"},
            ...     {"input": "2 + 2", "expected": "4", "category": "sums"},
            ... ]
            >>> suite = ek.Suite(cases, lambda input: input.upper(), ek.exact())
            >>> suite.run().pass_rate
            0.5
            >>> run = suite.run(only="category=words", repetitions=3)
            >>> run.pass_rate, len(run.trials)
            (1.0, 3)
        """
        return Run(Launcher(self.plan, options).create_runner().run())

    @document_options(SelectionOptions, ExecutionOptions)
    async def arun(self, **options: Unpack[RunOptions]) -> Run:
        """Run the suite like `run`, but as a coroutine on the caller's event loop.

        Args:
            **options: What to run and how; see below.

        Returns:
            The run.

        Raises:
            ConfigError: An option is unknown or invalid.
            RunStopped: The run cannot continue, as for `run`.
        """
        return Run(await Launcher(self.plan, options).create_runner().arun())

    @document_options(SelectionOptions, ExecutionOptions)
    def start(self, **options: Unpack[RunOptions]) -> RunHandle:
        """Start a run in a background thread, and return immediately.

        Args:
            **options: What to run and how; see below.

        Returns:
            A handle with the run's progress and the methods `partial`, `cancel` and `result`.
            `result` waits for the run, and raises any exception that stopped it.

        Raises:
            ConfigError: An option is unknown or invalid.

        Examples:
            >>> cases = [{"input": "hello", "expected": "HELLO"}]
            >>> handle = ek.Suite(cases, lambda input: input.upper(), ek.exact()).start()
            >>> handle.result().pass_rate
            1.0
        """
        return RunHandle(Launcher(self.plan, {"progress": False, **options}).create_runner())

    @document_options(SelectionOptions, ExecutionOptions)
    def estimate(self, **options: Unpack[RunOptions]) -> Estimate:
        """Estimate the model calls and cost of `run`, without calling any model.

        Input tokens are estimated from the length of the text, and output tokens from the suite's
        last run. The cost of calls that your own code makes is known only from an earlier run.

        Args:
            **options: The options that you would pass to `run`; see below.

        Returns:
            The numbers of `trials`, `model_calls` and `cached_calls`, the likely `cost_usd`, and
            its upper bound `most_usd`. A cost is None if it is unknown.

        Raises:
            ConfigError: An option is unknown or invalid.
        """
        return estimate_run_cost(Launcher(self.plan, options))

    @document_options(SelectionOptions, ExecutionOptions)
    def accept(
        self, *, reason: str | None = None, all: bool = False, **options: Unpack[RunOptions]
    ) -> AcceptResult:
        """Measure the cases, and write the baseline that `check` compares against.

        The baseline is `<name>.baseline.jsonl` in `dir`. It belongs in version control, as does
        `<name>.recording.jsonl`, which holds the model's responses. Each case gets three to five
        trials, and more if the suite is small and noisy. The task and the scorers are always
        executed, but their requests may be answered with the responses of a `check` from the past
        24 hours, or with recorded ones.

        Args:
            reason: Why a regression is acceptable. Required if the results are confirmed to be
                worse than the current baseline, however slightly. It is stored in the baseline.
            all: Whether to measure every case, and reuse no response. By default, if the task is
                an unchanged `Prompt` with unchanged scorers, only the cases that are new, edited
                or affected are measured.
            **options: What to run and how; see below.

        Returns:
            The baseline's `path` and `case_count`, and the `run` that measured the cases, which is
            None if no case needed measuring.

        Raises:
            BaselineError: The baseline was not written: for example, a regression has no `reason`,
                the run is incomplete or has too many errors, or the prompt's file was edited
                after the suite read it.
            ConfigError: An option is invalid, or files changed since the run to `resume` stopped.
            RunStopped: The run cannot continue, as for `run`.

        Examples:
            >>> cases = [{"input": "hello", "expected": "HELLO"}]
            >>> suite = ek.Suite(cases, lambda input: input.upper(), ek.exact(), name="uppercase")
            >>> suite.accept().path.name
            'uppercase.baseline.jsonl'
        """
        with track_spend(), hold_run_locks():
            return accept_baseline(self.plan, self.rules, options, reason=reason, measure_all=all)

    @document_options(SelectionOptions, ExecutionOptions)
    def check(
        self,
        *,
        base: str | None = None,
        gate: Mapping[str, Any] | None = None,
        sample: int | None = None,
        affected: bool = False,
        **options: Unpack[RunOptions],
    ) -> Check:
        """Run the cases, and test the results against the baseline and the gate's rules.

        The reply cache is off by default. Cases whose results changed are run again, to
        distinguish a regression from noise.

        Args:
            base: A git ref, such as "origin/main". The result then also reports how the baseline,
                the rules and the `must_pass` marks differ from those at that ref.
            gate: Rules that override the suite's for this check, such as `{"min_pass_rate": 0.9}`.
            sample: Number of randomly drawn cases to start with, in addition to all new and
                `must_pass` cases. More are run if the sample suggests a change. Cannot be combined
                with `resume`. Default: run all cases.
            affected: Whether to execute the task and the scorers against the recording first, and
                call a model only for the cases in which a request, the output or a score differs.
                The others keep their baseline results, so this does not detect a model's drift.
            **options: What to run and how; see below.

        Returns:
            A `Check`, which is truthy only if it passed. Its `verdict` is "pass", "regressed",
            "outdated" (the results clearly changed, so call `accept`) or "invalid" (no decision is
            possible), and its `reasons` explain a failure. These give "invalid" rather than an
            exception: a missing baseline, a stale one (cases or scorers changed since `accept`),
            a run that stops early, and a prompt file that was edited after the suite read it.

        Raises:
            ConfigError: An option, a rule in `gate`, or `sample` is invalid.

        Examples:
            >>> cases = [{"input": f"id-{n}", "expected": f"ID-{n}"} for n in range(20)]
            >>> suite = ek.Suite(cases, lambda input: input.upper(), ek.exact())
            >>> _ = suite.accept()
            >>> suite.check().verdict
            'pass'
            >>> suite.variant("broken", task=lambda input: "?").check().verdict
            'regressed'
        """
        rules = self.rules if gate is None else self._build_rules(gate, defaults=self.rules)
        with track_spend(), hold_run_locks():
            return run_check(
                self.plan, rules, options, base_ref=base, sample_size=sample, affected_only=affected
            )

    @document_options(SelectionOptions, ExecutionOptions)
    def blame(self, **options: Unpack[RunOptions]) -> Blame:
        """Find which edits to the prompt, since the baseline, caused cases to fail.

        Each edit is reverted on its own, and the broken cases are run again. This starts from the
        last check if that regressed and neither the suite nor the baseline's prompt has changed
        since. Otherwise it runs `check` first.

        Args:
            **options: What to run and how; see below.

        Returns:
            The `causes`, each with its `broken_cases`, all `edits`, a `summary` of the conclusion,
            and `spent_usd`, which includes any check that this ran.

        Raises:
            ConfigError: An option is invalid, or the baseline is missing or stale.
        """
        check = load_last_failed_check(self.plan, self.rules, options)
        with track_spend() as spend:
            blame = (self.check(**options) if check is None else check).blame()
        return replace(blame, spent_usd=spend.usd)

    @document_options(SelectionOptions, ExecutionOptions, unsupported=UNSUPPORTED_MUTATION_OPTIONS)
    def mutate(
        self, *, on_mutant: Callable[[Mutant], None] | None = None, **options: Unpack[RunOptions]
    ) -> Mutation:
        """Run mutation testing on the prompt, to find lines that the cases do not protect.

        A mutant is the prompt with a line or sentence dropped, two descriptions swapped, or its
        end truncated. It is caught if the gate rejects it. Each mutant costs one run of the suite,
        so call `estimate_mutation` first.

        Args:
            on_mutant: Function called with each mutant once it has a result.
            **options: What to run and how; see below.

        Returns:
            The results. `mutants` is a DataFrame with one row per mutant, and `unprotected` lists
            the prompt's lines that can be deleted without failing the gate. `spent_usd` is the
            cost of all trials.

        Raises:
            BaselineError: The baseline is missing or stale.
            ConfigError: An option is invalid, the task has no prompt, or the unmodified prompt
                does not pass the gate.
        """
        return MutationRunner(self.plan, self.rules, options).run(on_mutant)

    @document_options(SelectionOptions, ExecutionOptions)
    def estimate_mutation(self, **options: Unpack[RunOptions]) -> MutationEstimate:
        """Estimate the size and cost of `mutate`, without calling any model.

        Args:
            **options: The options that you would pass to `mutate`; see below.

        Returns:
            The numbers of `mutants` and `calls`, and `cost_usd`, which is None if it is unknown.
            They exclude the extra trials with which the gate confirms a regression.

        Raises:
            BaselineError: The baseline is missing or stale.
            ConfigError: An option is invalid, or the task has no prompt.
        """
        return MutationRunner(self.plan, self.rules, options).estimate_cost()

    @document_options(SelectionOptions, ExecutionOptions, unsupported=UNSUPPORTED_WRITER_OPTIONS)
    def improve(
        self,
        writer: Writer = None,
        *,
        max_calls: int = 3000,
        seed: int = 0,
        dry_run: bool = False,
        **options: Unpack[RunOptions],
    ) -> Improvement:
        """Search for a better prompt on the dev cases, and test the best one on the holdout.

        The holdout is the cases whose `split` is "holdout", or 30% of the cases if none has a
        split. The prompt file is not modified: call `save()` on the result to write it.

        Args:
            writer: What revises the prompt: a model id, an `ek.Prompt`, or a function
                `(prompt, failures) -> prompt`. Default: the task's model.
            max_calls: Maximum number of trials of the task during the search. It excludes the
                writer's calls and the holdout test, whereas `budget_usd` covers everything.
            seed: Random seed of the search.
            dry_run: Whether to only print the estimated cost, and call no model.
            **options: How to run; see below.

        Returns:
            The best `prompt`, its `edits` and a `verdict`. `improved` is True only if the gain on
            the holdout is significant and the new prompt passes the gate.

        Raises:
            ConfigError: An argument is invalid, or the package `gepa` is not installed.
        """
        with track_spend("improve"):
            return improve_prompt(self.plan, self.rules, writer, max_calls, seed, dry_run, options)

    @document_options(SelectionOptions, ExecutionOptions, unsupported=UNSUPPORTED_WRITER_OPTIONS)
    def generate(
        self, size: int = 50, writer: Writer = None, **options: Unpack[RunOptions]
    ) -> pd.DataFrame:
        """Generate candidate cases with a model, for you to review.

        The suite is not modified. Review the candidates with `ek.review`, or set their `keep`
        column to "yes" or "no" yourself, and then pass the DataFrame to `add`.

        Args:
            size: Number of candidates, from 1 to 1,000. The result can be shorter, because
                duplicates and candidates that no scorer applies to are dropped.
            writer: The model that writes them, as a model id or an `ek.Prompt`. Default: the
                task's model.
            **options: How to run; see below. Pass `cache=False` to get different candidates from
                a repeated call.

        Returns:
            One row per candidate, with the columns that the task and scorers read, and a blank
            `keep` column. `attrs["spent_usd"]` is the cost of the writer's calls.

        Raises:
            ConfigError: An argument is invalid, or the suite uses recorded outputs or attachments.
        """
        return generate_candidates(self.plan, size, writer, options)

    @document_options(SelectionOptions, ExecutionOptions, unsupported=UNSUPPORTED_REJUDGE_OPTIONS)
    def rejudge(self, **options: Unpack[RunOptions]) -> RejudgeResult:
        """Score the labelled outputs again after a change to a judge or its rubric.

        This updates the judge's grades in the labels file, so that its agreement with the labels
        is current. The task is not run.

        Args:
            **options: Which scorers to apply and how; see below.

        Returns:
            The number of outputs that were scored again. This `int` also has the attributes
            `before` and `after`, which map each scorer's name to its `Agreement`, and `spent_usd`.

        Raises:
            ConfigError: An option is unknown or invalid.
        """
        return rejudge_labels(self.plan, options)

    def lint(self) -> list[LintFinding]:
        """Find problems in the cases, without running them.

        It reports duplicates, conflicting or misspelt labels, categories that are too small for
        the gate, and cases that are quoted in the prompt.

        Returns:
            The findings, each with a `kind`, a `message` and the affected `case_ids`.
        """
        rules = self.rules
        return lint_cases(
            self.plan.cases,
            prompt=self.task.prompt,
            max_drop=rules.max_drop if rules.baseline else None,
            max_category_drop=rules.max_category_drop if rules.baseline else None,
            input_columns=self.task.columns,
        )

    def add(self, cases: NewCases) -> AppendResult:
        """Append cases to the suite's cases file, skipping duplicates.

        This object keeps its current cases: load the suite again to run the new ones. If the
        suite's cases are a glob, the last matching file is appended to.

        Args:
            cases: A dict or a list of dicts; reviewed candidates from `generate`, of which those
                with `keep` set to "yes" are added; the path of a feedback table, of which the
                thumbs-down rows are added; or the path of a `.labels.jsonl` file. A labels file
                also corrects or removes existing cases whose expected output was labelled as a
                failure, with a warning for each.

        Returns:
            A named tuple of the cases that were `added`, with their ids, and the `duplicates`.

        Raises:
            ConfigError: The suite's cases are not from a file, or no scorer applies to a new case.
            DataError: A new case lacks a required column, or a file cannot be read or edited.
        """
        result = add_cases(self._get_cases_file(), self.plan, cases)
        self._record_case_files()
        return result

    def graduate(self, *, min_runs: int = 5, min_versions: int = 2, write: bool = True) -> str:
        """Mark the cases that have always passed as `must_pass`, in the cases file.

        A case qualifies only if it failed in none of the suite's last 100 stored runs. A pass
        counts only if it was uncached, on the case as it is now, under all the current scorers.

        Args:
            min_runs: Minimum number of runs in which a case passed.
            min_versions: Minimum number of different versions of the task among those runs.
            write: Whether to modify the file. With False, only the diff is returned.

        Returns:
            The diff of the cases file, or an empty string if no case qualifies.

        Raises:
            ConfigError: The suite's cases are not from a file.
            DataError: The cases file cannot be edited.
        """
        diff = graduate_cases(self._get_cases_file(), self.plan, min_runs, min_versions, write)
        if write and diff:
            self._record_case_files()
        return diff

    def _record_case_files(self) -> None:
        """Hash the cases files, so that `check` and `accept` can detect a later edit."""
        self.plan = replace(self.plan, case_file_digests=hash_case_files(self._cases_path))

    def _build_rules(self, gate: Mapping[str, Any] | None, defaults: Rules | None = None) -> Rules:
        """Parse `gate` on top of `defaults`, and validate the rules against this suite."""
        rules = parse_rules(gate, defaults)
        validate_rules(rules, self.plan.cases, lambda: self.plan.setup)
        return rules

    def _get_cases_file(self) -> CasesFile:
        """Return the cases file to edit, or raise ConfigError if the cases are not from a file."""
        if self._cases_path is None:
            raise ConfigError("These cases did not come from a file, so there is none to edit.")
        return CasesFile(self._cases_path, self._column_mapping, self._recorded_column)

    def _warn_if_self_judged(self) -> None:
        """Warn about each judge that uses the same model as the task."""
        for judge in self.plan.judges:
            if judge.model.label == self.task.model:
                message = f"{judge.name} is judged by {self.task.model}, the model under test."
                warnings.warn(f"{message} Models favour their own answers.", stacklevel=3)


def _get_cases_path(cases: CaseSource) -> Path | None:
    """Return the absolute path or glob of `cases`, or None if they are in memory."""
    return Path(cases).absolute() if isinstance(cases, str | Path) else None


def _coerce_task(task: TaskLike) -> Task:
    """Return `task` as a `Task`, wrapping a plain callable in `Function`."""
    if isinstance(task, Task):
        return task
    if not callable(task):
        raise ConfigError(f"task must be a function or a task such as ek.Prompt, not {task!r}.")
    return Function(task)
