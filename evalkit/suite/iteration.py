"""The `Iteration` class: successive attempts at a prompt, which the workbench displays."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, Unpack

from evalkit._utils.docstrings import document_options
from evalkit._utils.text import compute_digest
from evalkit.cases import read_text
from evalkit.errors import ConfigError, DataError, format_suggestion
from evalkit.gate.baseline import Baseline, build_baseline_from_run, list_read_columns
from evalkit.gate.baseline_file import get_baseline_path, read_baseline
from evalkit.gate.changes import Diff
from evalkit.gate.diff import compute_diff
from evalkit.optimization.holdout import is_holdout
from evalkit.optimization.launcher import TrackingLauncher
from evalkit.optimization.prompt_persistence import (
    find_redaction_contexts,
    recover_redacted_prompt,
    write_prompt_file,
)
from evalkit.optimization.proposals import Writer, propose_revision
from evalkit.records.run import (
    AttemptTag,
    RunRecord,
    Status,
    StoredRun,
    compute_case_status,
    get_case_category,
    group_by_case,
)
from evalkit.results.run import Run, RunHandle, load_run
from evalkit.runner.estimate import Estimate
from evalkit.runner.options import (
    ExecutionOptions,
    RunOptions,
    SelectionOptions,
    validate_run_options,
)
from evalkit.runner.plan import Plan
from evalkit.storage.history import list_stored_runs
from evalkit.storage.store import Store
from evalkit.suite.suite import Suite

HOLDOUT_SELECTION = "holdout"

_SAMPLE_SIZE = 40
UNSUPPORTED_ITERATION_OPTIONS = ("only", "id", "resume")  # each attempt sets these itself
_UNFINISHED_REASON = (
    "Its kernel ended first, unless another is still running it. Requests under way may be billed."
)
# The share of the best available coverage that a comparison target needs. It is below 1 so that
# an occasional errored case does not disqualify an attempt.
_MIN_TARGET_COVERAGE = 0.98

ComparisonTarget = int | Literal["baseline"]

# These are global because re-executing a notebook cell creates a new Iteration.
_handles_by_run_id: dict[str, RunHandle] = {}
_unredacted_prompts_by_run_id: dict[str, str | None] = {}  # the store has only redacted prompts


@dataclass(frozen=True)
class Attempt:
    """One prompt and model, run on one selection of cases.

    Attributes:
        number: Number of the attempt, starting at 1.
        parent: Number of the attempt whose prompt it was edited from, or 0 for the saved prompt.
        cases: Name of the selection: a key of `Iteration.choices()`, or "holdout".
        prompt: Text of the prompt, if the task has one.
        is_redacted: Whether `prompt` has "[redacted]" in place of a credential.
        model: The model id, if the task has one.
        has_other_scorers: Whether the suite's scorers have changed since it ran.
        has_edited_cases: Whether any of its cases has been edited since it ran.
        complete: Whether all of its trials finished.
        stopped: Why it is incomplete, if that is known.
        planned_trial_count: Number of trials that it has when complete.
        run_id: Id of its stored run.
        totals: Summary statistics, as in `Run.totals`.
    """

    number: int
    parent: int
    cases: str
    prompt: str | None
    is_redacted: bool
    model: str | None
    has_other_scorers: bool
    has_edited_cases: bool
    complete: bool
    stopped: str | None
    planned_trial_count: int
    run_id: str
    totals: dict[str, Any] = field(hash=False)


@dataclass(frozen=True)
class AttemptChange:
    """The comparison of an attempt with another attempt or the baseline, on their shared cases.

    Attributes:
        target: What it is compared with: the number of an attempt, or "baseline".
        before: The target's results on the shared cases.
        contrast: The differences. For example, `contrast.ids("broken")` lists the broken cases.
    """

    target: ComparisonTarget
    before: Baseline
    contrast: Diff


@document_options(SelectionOptions, ExecutionOptions, unsupported=UNSUPPORTED_ITERATION_OPTIONS)
class Iteration:
    """A history of attempts at a suite's prompt: `ek.workbench` without the widget.

    Each attempt is a stored run, so the history survives a restart. Attempts exclude the cases
    whose `split` is "holdout", which only `run_holdout` and `start_holdout` run.

    Args:
        suite: The suite whose prompt to edit.
        **options: Options of `Suite.run`, which apply to every attempt; see below.

    Attributes:
        suite: The suite.
        attempts: The attempts that have ended, by number.
        holdout_attempts: The holdout runs that have ended, by the number of their attempt.
        running: The handles of the attempts in progress, by a tag with their `number` and `cases`.
        parent: Number of the attempt that the next prompt is edited from, or 0 for the saved
            prompt. It is the latest attempt, until `restore` or `reload_prompt` changes it.
        saved_prompt: Text of the suite's prompt when its file was last read or saved.
        prompt_file_state: Whether the prompt file is the "same", "edited" or "missing" since then.
        holdout_ids: Ids of the holdout cases.
        baseline: The baseline of the selected cases and scorers, or None if the suite has none.
        baseline_mtime_ns: Modification time of the baseline file when it was read, or None.

    Raises:
        ConfigError: An option is invalid, or every case is in the holdout.

    Examples:
        >>> def greet(input, prompt="Hi"):
        ...     return f"{prompt}, {input}"
        >>> cases = [{"id": "ada", "input": "Ada", "expected": "Hello, Ada"}]
        >>> iteration = ek.Iteration(ek.Suite(cases, greet, ek.exact()))
        >>> iteration.run("Hey").totals["pass_rate"]
        0.0
        >>> attempt = iteration.run("Hello")
        >>> iteration.change(attempt.number).contrast.ids("fixed")
        ['ada']
    """

    def __init__(self, suite: Suite, **options: Unpack[RunOptions]) -> None:
        validate_run_options(options, unsupported=UNSUPPORTED_ITERATION_OPTIONS)
        self.suite = suite
        self._options = options
        self._plan = suite.plan.apply_selection(options)
        self._scorer_names_by_case = self._plan.scorer_names_by_case

        cases = self._plan.cases
        self.holdout_ids = [case["id"] for case in cases if is_holdout(case)]
        self._dev_cases = {case["id"]: case for case in cases if not is_holdout(case)}
        if not self._dev_cases:
            raise ConfigError("Every case has split `holdout`, which leaves none to iterate on.")
        self._sample_ids = sorted(self._dev_cases, key=compute_digest)[:_SAMPLE_SIZE]
        self._category_selections: dict[str, list[str]] = {}
        for case in sorted(self._dev_cases.values(), key=get_case_category):
            selection = f"category={get_case_category(case)}"
            self._category_selections.setdefault(selection, []).append(case["id"])

        # The workbench requests the same few attempts repeatedly, and a run can be large.
        self.load_attempt_run = lru_cache(4)(_load_attempt_run)
        self._get_case_statuses = lru_cache(32)(self._compute_case_statuses)
        self._get_snapshot = lru_cache(4)(self._build_snapshot)
        self._attempt_cache: dict[Hashable, Attempt] = {}
        self._edited_cases_cache: dict[Hashable, bool] = {}

        self.baseline_mtime_ns: int | None = None
        self.baseline: Baseline | None = None
        self.running: dict[AttemptTag, RunHandle] = {}
        self.attempts: dict[int, Attempt] = {}
        self.holdout_attempts: dict[int, Attempt] = {}
        self.saved_prompt = suite.task.prompt
        self.reload_prompt()
        self.parent = max(self.attempts, default=0)

    def run(
        self, prompt: str | None = None, model: str | None = None, cases: str = "all"
    ) -> Attempt:
        """Run an attempt, and wait for it to end.

        Args:
            prompt: Text of the prompt. Default: `saved_prompt`.
            model: The model id. Default: the suite's.
            cases: Which cases to run, as a key of `choices()`.

        Returns:
            The attempt, which becomes the `parent` of the next one.

        Raises:
            ConfigError: `cases` is unknown, or `create_variant` rejects the prompt or model.
            RunStopped: The run cannot continue, as for `Suite.run`.
        """
        run = self._wait_for_run(self.start(prompt, model, cases))
        return next(attempt for attempt in self.attempts.values() if attempt.run_id == run.id)

    def start(
        self, prompt: str | None = None, model: str | None = None, cases: str = "all"
    ) -> RunHandle:
        """Start an attempt in the background. Call `refresh` after it ends.

        Args:
            prompt: Text of the prompt. Default: `saved_prompt`.
            model: The model id. Default: the suite's.
            cases: Which cases to run, as a key of `choices()`.

        Returns:
            The handle of the attempt's run.

        Raises:
            ConfigError: `cases` is unknown, or `create_variant` rejects the prompt or model.
        """
        from filelock import FileLock

        options = self._build_run_options(cases)
        with Store() as store:
            store.connect()  # creates the directory of the lock file
        with FileLock(store.path.with_name("attempts.lock")):  # two kernels must not share a number
            self.refresh()
            used_numbers = [*self.attempts, *(tag.number for tag in self.running)]
            tag = AttemptTag(max(used_numbers, default=0) + 1, cases, self.parent)
            handle = self._start_tagged_run(tag, prompt, model, options)
        self.parent = tag.number
        return handle

    def estimate(
        self, prompt: str | None = None, model: str | None = None, cases: str = "all"
    ) -> Estimate:
        """Estimate the model calls and cost of an attempt, without calling any model.

        Args:
            prompt: Text of the prompt. Default: `saved_prompt`.
            model: The model id. Default: the suite's.
            cases: Which cases to run, as a key of `choices()`.

        Returns:
            The estimate, as from `Suite.estimate`.

        Raises:
            ConfigError: `cases` is unknown, or `create_variant` rejects the prompt or model.
        """
        variant = self.create_variant("estimate", prompt, model)
        return variant.estimate(**self._build_run_options(cases))

    def run_holdout(self, number: int) -> Attempt:
        """Run an attempt's prompt and model on the holdout cases, and wait for the result.

        Args:
            number: Number of the attempt.

        Returns:
            The result on the holdout, which is also in `holdout_attempts[number]`.

        Raises:
            ConfigError: There is no such attempt, or no holdout case.
            RunStopped: The run cannot continue, as for `Suite.run`.
        """
        self._wait_for_run(self.start_holdout(number))
        return self.holdout_attempts[number]

    def start_holdout(self, number: int) -> RunHandle:
        """Start `run_holdout` in the background. Call `refresh` after it ends.

        Args:
            number: Number of the attempt.

        Returns:
            The handle of the holdout run.

        Raises:
            ConfigError: There is no such attempt, or no holdout case.
        """
        if not self.holdout_ids:
            raise ConfigError("No case has `split` set to `holdout`.")
        attempt = self._get_attempt(number)
        tag = AttemptTag(number, HOLDOUT_SELECTION, attempt.parent)
        options = self._options | {"only": {"id": self.holdout_ids}}
        return self._start_tagged_run(tag, attempt.prompt, attempt.model, options)

    def choices(self) -> dict[str, list[str]]:
        """List the selections of cases that an attempt can run.

        Returns:
            The case ids of each selection, by name. "all" is every case outside the holdout.
            "sample" is a fixed subset of 40, if there are more. "failures" is the cases that did
            not pass in the `parent` attempt, or else in the baseline, if there are any.
            "category=NAME" is one category, if there are several.
        """
        selections = {"all": list(self._dev_cases)}
        if len(self._dev_cases) > _SAMPLE_SIZE:
            selections["sample"] = self._sample_ids
        target: ComparisonTarget = self.parent if self.parent in self.attempts else "baseline"
        failed_ids = [
            case_id
            for case_id, status in self._get_target_statuses(target).items()
            if status != "pass" and case_id in self._dev_cases
        ]
        if failed_ids:
            selections["failures"] = failed_ids
        if len(self._category_selections) > 1:
            selections |= self._category_selections
        return selections

    def run_of(self, number: int) -> Run:
        """Load the full results of an attempt.

        Args:
            number: Number of the attempt.

        Returns:
            The attempt's run, with its trials.

        Raises:
            ConfigError: There is no such attempt.
        """
        return self.load_attempt_run(self._get_attempt(number))

    def change(
        self, number: int, against: ComparisonTarget | None = None, holdout: bool = False
    ) -> AttemptChange | None:
        """Compare an attempt with another attempt or the baseline, to see what it fixed and broke.

        Args:
            number: Number of the attempt.
            against: Number of the other attempt, or "baseline". Default: the result of
                `find_comparison_target`.
            holdout: Whether to compare the attempts' holdout runs instead.

        Returns:
            The comparison, or None if either side has no results.

        Raises:
            ConfigError: There is no attempt `number` to find a default for `against` from.
        """
        target = against or self.find_comparison_target(number)
        attempts = self.holdout_attempts if holdout else self.attempts
        if number not in attempts:
            return None
        if target == "baseline" and self.baseline is not None:
            before, target_name = self.baseline, "baseline"
        elif isinstance(target, int) and target in attempts:
            before, target_name = self._get_snapshot(attempts[target]), f"attempt {target}"
        else:
            return None
        run = self.load_attempt_run(attempts[number]).record
        after = self._get_snapshot(attempts[number])
        before = before.select_subset({case["id"]: before.setup.scorers for case in run.cases})
        contrast = compute_diff(before, run, (target_name, f"attempt {number}"), after)
        return AttemptChange(target, before, contrast)

    def find_comparison_target(self, number: int) -> ComparisonTarget | None:
        """Find what an attempt is compared with by default: normally its parent.

        A parent that lacks results for the attempt's cases, because it ran fewer, stopped or
        errored, would hide regressions. The nearest ancestor with enough results is used instead,
        with the baseline as the last ancestor.

        Args:
            number: Number of the attempt.

        Returns:
            The number of an attempt, "baseline", or None if there is no ancestor or baseline.

        Raises:
            ConfigError: There is no such attempt.
        """
        case_ids = self._get_target_statuses(number).keys()
        result_counts: dict[ComparisonTarget, int] = {}
        for ancestor in self._iter_ancestors(number):
            statuses = self._get_target_statuses(ancestor)
            result_counts[ancestor] = sum(
                statuses.get(case_id, "error") != "error" for case_id in case_ids
            )
            if result_counts[ancestor] == len(case_ids):
                break
        min_count = _MIN_TARGET_COVERAGE * max(result_counts.values(), default=0)
        return next((target for target, count in result_counts.items() if count >= min_count), None)

    def restore(self, number: int) -> Attempt:
        """Make an attempt the `parent`, so that the next attempt is compared with it.

        Args:
            number: Number of the attempt.

        Returns:
            That attempt, whose `prompt` and `model` you can continue from.

        Raises:
            ConfigError: There is no such attempt.
        """
        attempt = self._get_attempt(number)
        self.parent = attempt.number
        return attempt

    def suggest_revision(
        self, number: int, writer: Writer = None, launcher: TrackingLauncher | None = None
    ) -> str:
        """Ask a writer to revise an attempt's prompt from its failures, without running the result.

        Args:
            number: Number of the attempt.
            writer: A model id, an `ek.Prompt` or a function, as for `Suite.improve`. Default: the
                attempt's model.
            launcher: The result of `create_suggestion_launcher(number)`. Pass it to be able to
                cancel the call or to read its cost.

        Returns:
            The text of the revised prompt.

        Raises:
            ConfigError: There is no such attempt, or `writer` is invalid.
        """
        launcher = launcher or self.create_suggestion_launcher(number)
        return propose_revision(launcher, self.run_of(number).record, writer)

    def create_suggestion_launcher(self, number: int) -> TrackingLauncher:
        """Create the launcher for one call of `suggest_revision`.

        It bypasses the reply cache, so that each request gives a new suggestion.

        Args:
            number: Number of the attempt.

        Returns:
            A launcher with `cancel()` and `spent_usd`, limited to this object's `budget_usd`.

        Raises:
            ConfigError: There is no such attempt.
        """
        attempt = self._get_attempt(number)
        plan = self.create_variant("suggestion", attempt.prompt, attempt.model).plan
        budget_usd = self._options.get("budget_usd")
        return TrackingLauncher(plan, {"budget_usd": budget_usd, "cache": False, "progress": False})

    def create_variant(
        self, name: str, prompt: str | None = None, model: str | None = None
    ) -> Suite:
        """Create a variant of the suite with a given prompt and model.

        Args:
            name: Name of the variant.
            prompt: Text of the prompt. Default: `saved_prompt`.
            model: The model id. Default: the suite's.

        Returns:
            The variant, as from `Suite.variant`.

        Raises:
            ConfigError: The task rejects the prompt or model, as for an invalid template, or the
                prompt has a "[redacted]" placeholder that was copied from a stored attempt.
        """
        if prompt is None:
            prompt = self.saved_prompt
        redactions = self._find_new_redactions(prompt)
        for attempt in self.attempts.values():
            if attempt.is_redacted and redactions & find_redaction_contexts(attempt.prompt or ""):
                raise ConfigError(
                    "This text has [redacted] where its attempt had something like a credential, "
                    "which is never stored. Type that part in again, or remove it."
                )
        return self.suite.variant(name, prompt=prompt, model=model)

    @property
    def prompt_file_state(self) -> Literal["same", "edited", "missing"]:
        """The state of the prompt file, relative to when this object last read or saved it."""
        prompt_file = self.suite.task.prompt_file
        if prompt_file is None:
            return "same"
        try:
            return "same" if read_text(prompt_file) == self.saved_prompt else "edited"
        except DataError:
            return "edited" if prompt_file.exists() else "missing"

    def reload_prompt(self) -> str | None:
        """Read the prompt file again, and make its text the starting point of the next attempt.

        Returns:
            The new `saved_prompt`, which is None if the task has no prompt.

        Raises:
            DataError: The prompt file cannot be read.
        """
        if prompt_file := self.suite.task.prompt_file:
            self.saved_prompt = read_text(prompt_file)
        self.parent = 0
        self.refresh()
        return self.saved_prompt

    def save(self, prompt: str) -> None:
        """Write a prompt to the suite's prompt file, preserving the file's line endings.

        Args:
            prompt: Text of the prompt.

        Raises:
            ConfigError: The prompt is not from a file, or `create_variant` rejects the text.
            DataError: The file was edited elsewhere since this object last read or saved it.
        """
        prompt_file = self.suite.task.prompt_file
        if prompt_file is None:
            raise ConfigError("This prompt did not come from a file, so there is none to write.")
        self.create_variant("saved", prompt)  # an invalid template would stop the suite loading
        current_text = read_text(prompt_file) if prompt_file.exists() else None
        if current_text not in (None, self.saved_prompt, prompt):
            raise DataError(
                f"{prompt_file.name} was edited outside the workbench, so nothing was saved."
            )
        if current_text != prompt:
            write_prompt_file(prompt_file, prompt)
        self.saved_prompt = read_text(prompt_file)

    def refresh(self) -> None:
        """Update `baseline`, `attempts`, `holdout_attempts` and `running` from disk."""
        self._reload_baseline()
        running = {}
        attempts: dict[int, Attempt] = {}
        holdout_attempts: dict[int, Attempt] = {}
        plan = replace(self._plan, fingerprint_cache={})  # fingerprints are computed once a refresh
        for stored_run in list_stored_runs(self.suite.name, self.suite.dir):
            run = stored_run.run
            if run.attempt is None:
                continue
            handle = _handles_by_run_id.get(run.id)
            if handle and not handle.done:
                running[run.attempt] = handle
                continue
            _handles_by_run_id.pop(run.id, None)
            cache_key = run.id, run.duration_s, self.saved_prompt  # resuming adds to the duration
            if cache_key not in self._attempt_cache:
                self._attempt_cache[cache_key] = self._build_attempt(stored_run, run.attempt, plan)
            attempt = self._attempt_cache[cache_key]
            if attempt.cases == HOLDOUT_SELECTION:
                holdout_attempts[attempt.number] = attempt
            else:
                attempts[attempt.number] = attempt
        self.running = running
        self.attempts = attempts
        self.holdout_attempts = holdout_attempts

        if self.parent == 0:  # prefer the latest attempt that ran the saved prompt, if any did
            matching_numbers = [
                attempt.number
                for attempt in attempts.values()
                if attempt.prompt == self.saved_prompt and attempt.model == self.suite.task.model
            ]
            self.parent = max(matching_numbers, default=0)

    def _reload_baseline(self) -> None:
        """Read the baseline file if its modification time has changed."""
        path = get_baseline_path(self.suite.dir, self.suite.name)
        mtime_ns = path.stat().st_mtime_ns if path.exists() else None
        if mtime_ns != self.baseline_mtime_ns:
            baseline = read_baseline(path)
            self.baseline = baseline.select_subset(self._scorer_names_by_case) if baseline else None
            self.baseline_mtime_ns = mtime_ns

    def _build_attempt(self, stored_run: StoredRun, tag: AttemptTag, plan: Plan) -> Attempt:
        """Build the `Attempt` of a stored run that has ended, relative to the current `plan`."""
        run, totals = stored_run.run, stored_run.totals
        if not run.complete:
            loaded_run = load_run(run.id)
            run, totals = loaded_run.record, loaded_run.totals
        prompt = _unredacted_prompts_by_run_id.get(run.id) or recover_redacted_prompt(
            run.setup, self.saved_prompt or "", self.suite.plan
        )
        # Recovery copies the redacted parts from the prompt file, which can change later.
        _unredacted_prompts_by_run_id[run.id] = prompt
        return Attempt(
            number=tag.number,
            parent=tag.parent,
            cases=tag.cases,
            prompt=prompt or run.setup.prompt,
            is_redacted=not prompt and bool(self._find_new_redactions(run.setup.prompt)),
            model=run.setup.model,
            has_other_scorers=bool(run.setup.diff_scorers(plan.setup)),
            has_edited_cases=self._has_edited_cases(run, plan),
            complete=run.complete,
            # Totals are stored when a run ends, so a run without them was killed or is running.
            stopped=run.stopped if stored_run.totals or run.complete else _UNFINISHED_REASON,
            planned_trial_count=totals["trials"] if run.complete else run.planned_trial_count,
            run_id=run.id,
            totals=totals,
        )

    def _find_new_redactions(self, prompt: str | None) -> set[tuple[str, str]]:
        """Return the contexts of "[redacted]" that are in `prompt` but not in `saved_prompt`."""
        saved_contexts = find_redaction_contexts(self.saved_prompt or "")
        return find_redaction_contexts(prompt or "") - saved_contexts

    @cached_property
    def _dev_dataset_hash(self) -> str:
        """The `dataset_hash` of a run of all the current cases outside the holdout."""
        return compute_digest(list(self._dev_cases.values()))

    def _has_edited_cases(self, run: RunRecord, plan: Plan) -> bool:
        """Return whether a column that the task or a scorer reads was edited since `run`."""
        if run.dataset_hash == self._dev_dataset_hash:
            return False  # avoids loading the run
        # Attempts that read the same columns of the same cases share a cache entry.
        compared_columns = Baseline(run.suite, run.setup, {}).list_compared_columns(plan.setup)
        cases_key = run.dataset_hash if run.complete else (run.id, len(run.trials))
        cache_key = cases_key, tuple(list_read_columns(run.setup)), tuple(compared_columns)
        if cache_key not in self._edited_cases_cache:
            changed_cases = build_baseline_from_run(load_run(run.id).record).find_edited_cases(
                plan.cases, plan.setup
            )
            self._edited_cases_cache[cache_key] = bool(changed_cases)
        return self._edited_cases_cache[cache_key]

    def _get_attempt(self, number: int) -> Attempt:
        """Return the attempt with this number, or raise ConfigError."""
        if number not in self.attempts:
            raise ConfigError(f"There is no attempt {number}.")
        return self.attempts[number]

    def _iter_ancestors(self, number: int) -> Iterator[ComparisonTarget]:
        """Yield an attempt's parent, its grandparent and so on, then "baseline" if there is one."""
        attempt = self._get_attempt(number)
        while attempt.parent in self.attempts and attempt.parent < attempt.number:
            attempt = self.attempts[attempt.parent]
            yield attempt.number
        if self.baseline:
            yield "baseline"

    def _get_target_statuses(self, target: ComparisonTarget) -> dict[str, Status]:
        """Return each case's status in an attempt, or by majority vote in the baseline."""
        if target != "baseline":
            return self._get_case_statuses(self._get_attempt(target))
        cases = self.baseline.cases.values() if self.baseline else ()
        return {case.id: "pass" if 2 * case.passed > case.trials else "fail" for case in cases}

    def _compute_case_statuses(self, attempt: Attempt) -> dict[str, Status]:
        """Compute the status of each case in an attempt, by case id."""
        run = self.load_attempt_run(attempt).record
        return {
            case_id: compute_case_status(trials, run.vote)
            for case_id, trials in group_by_case(run.trials).items()
        }

    def _build_snapshot(self, attempt: Attempt) -> Baseline:
        """Convert an attempt's results to a `Baseline`, the form that `diff` compares."""
        return build_baseline_from_run(self.load_attempt_run(attempt).record)

    def _build_run_options(self, selection: str) -> RunOptions:
        """Return this object's run options, with `only` set to a selection from `choices()`."""
        selections = self.choices()
        if selection not in selections:
            suggestion = format_suggestion(selection, selections)
            raise ConfigError(f"There is no choice of cases {selection!r}. {suggestion}")
        case_ids = selections[selection]
        has_all_cases = len(case_ids) == len(self.suite.plan.cases)
        return self._options | {"only": None if has_all_cases else {"id": case_ids}}

    def _start_tagged_run(
        self, tag: AttemptTag, prompt: str | None, model: str | None, options: RunOptions
    ) -> RunHandle:
        """Start a background run that is stored with `tag`, and add it to `running`."""
        variant = self.create_variant(f"attempt {tag.number}: {tag.cases}", prompt, model)
        variant.plan = replace(variant.plan, attempt=tag)
        handle = variant.start(**options)
        _handles_by_run_id[handle.id] = handle
        _unredacted_prompts_by_run_id[handle.id] = variant.task.prompt
        self.running = self.running | {tag: handle}  # a new dict: other threads iterate the old one
        return handle

    def _wait_for_run(self, handle: RunHandle) -> Run:
        """Wait for a background run, cancel it on Ctrl-C, and refresh in either case."""
        try:
            return handle.result()
        finally:
            if not handle.done:
                handle.cancel()
                handle.result()
            self.refresh()


def _load_attempt_run(attempt: Attempt) -> Run:
    """Load the run of an attempt, with the attempt's reason for stopping."""
    return Run(replace(load_run(attempt.run_id).record, stopped=attempt.stopped))
