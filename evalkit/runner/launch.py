"""Creation of runners for new runs, resumed runs, rescoring and unstored extra trials."""

import subprocess
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from itertools import product
from pathlib import Path

from evalkit._utils.redaction import register_dotenv_secrets
from evalkit._utils.text import compute_digest, format_count
from evalkit.cases import Case
from evalkit.errors import ConfigError
from evalkit.pipeline.budget import Budget, require_price
from evalkit.pipeline.stages.batch import require_batch_support
from evalkit.pipeline.unattributed_cost import UnattributedCost
from evalkit.records.run import (
    Purpose,
    RunRecord,
    ScoringInput,
    Trial,
    format_case_input,
    get_case_category,
    group_by_case,
)
from evalkit.records.spend import track_spend
from evalkit.records.totals import sum_spend_usd
from evalkit.runner.options import SELECTION_OPTION_NAMES, RunOptions, validate_run_options
from evalkit.runner.plan import Plan, ScorerLike
from evalkit.runner.recorder import Recorder
from evalkit.runner.resume import require_resumable, runs_project_code
from evalkit.runner.runner import Runner
from evalkit.runner.trial import TrialJob
from evalkit.scorers.base import Scorer
from evalkit.storage.paths import find_git_root, get_repository_relative_path
from evalkit.storage.run_locks import lock_run
from evalkit.storage.snapshots import ProjectSnapshot, take_snapshot
from evalkit.storage.store import Store
from evalkit.tasks.recorded import Recorded

# The execution options that rescoring rejects. It also rejects every selection option.
UNSUPPORTED_RESCORE_OPTIONS = ("resume",)
_EXTRA_TRIAL_OPTIONS: RunOptions = {"cache": False, "batch": False, "on_trial": None}
_MAX_TRIAL_COUNT = 5_000_000  # a run holds its trials in memory


class Launcher:
    """Creates the runners of one command, which share its options and its budget.

    Args:
        full_plan: The suite's plan, before any cases or scorers are selected.
        options: The run options.
        cache: Whether to use the reply cache if `options` does not say.

    Attributes:
        full_plan: A copy of `full_plan`, with empty caches that last for this command.
        plan: The part of `full_plan` that `options` selects.
        options: The run options, with `cache` always set.
        run_id: Id of the run that this launcher creates or resumes.
        rerun_spend_usd: Total spend of `rerun_cases`, including trials that were stopped or whose
            results were never used.

    Raises:
        ConfigError: If an option is invalid, or the plan has too many trials.
    """

    def __init__(self, full_plan: Plan, options: RunOptions, *, cache: bool = True) -> None:
        validate_run_options(options)
        task_directory = getattr(full_plan.task.task_under_test, "cwd", None)
        register_dotenv_secrets(full_plan.directory, task_directory)
        self.full_plan = replace(full_plan, fingerprint_cache={}, case_fields_cache={})
        self.plan = self.full_plan.apply_selection(options)
        _validate_trial_count(self.plan)
        if options.get("cache") is None:
            options = options | {"cache": cache}
        self.options = options
        self.run_id = str(options.get("id") or uuid.uuid4())
        self.rerun_spend_usd = 0.0
        budget_usd = options.get("budget_usd")
        self._budget = None if budget_usd is None else Budget(budget_usd)
        self._stored_record: RunRecord | None = None
        self._rerun_counts: Counter[str] = Counter()
        self._snapshot: ProjectSnapshot | None = None

    def create_runner(
        self, purpose: Purpose = "run", reusable_trials: Iterable[Trial] = ()
    ) -> Runner:
        """Create a runner for a new stored run, or for the run that the `resume` option names.

        Args:
            purpose: The operation that the run is for.
            reusable_trials: Finished trials that a new run copies instead of executing them.
        """
        if run_id := self.options.get("resume"):
            runner = self._create_resume_runner(run_id, purpose)
        else:
            runner = self._create_new_runner(purpose, reusable_trials)
        self._stored_record = runner.record
        return runner

    def _create_new_runner(self, purpose: Purpose, reusable_trials: Iterable[Trial]) -> Runner:
        record = self._create_record(purpose)
        if self._snapshot is None and runs_project_code(self.plan):
            self._snapshot = take_snapshot(self.plan.directory, record.commit)
        reusable_by_case = group_by_case(reusable_trials)
        jobs = []
        reused_trials = []
        for job in _create_jobs(self.plan):
            if candidates := reusable_by_case.get(job.case["id"]):
                trial = replace(
                    candidates.pop(0),
                    run_id=record.id,
                    variant=record.variant,
                    repetition=job.repetition,
                )
                reused_trials.append((job.position, trial))
            else:
                jobs.append(job)
        record.trials = [trial for _, trial in reused_trials]
        return self._register_run(record, jobs, reused_trials)

    def rerun_cases(
        self, case_ids: Sequence[str], texts: Mapping[str, str] | None = None
    ) -> list[Trial]:
        """Run one new trial per item of `case_ids`, without the cache and without storing it.

        Args:
            case_ids: Ids of cases in `full_plan`. An id may be repeated.
            texts: Replacements for the task's prompt or templates, by name.
        """
        plan = self.plan.with_task(self.plan.task.with_texts(texts)) if texts else self.plan
        jobs = []
        for position, case_id in enumerate(case_ids):
            self._rerun_counts[case_id] += 1
            repetition = plan.repetitions + self._rerun_counts[case_id]
            jobs.append(TrialJob(position, self._cases_by_id[case_id], repetition))
        options = self.options | _EXTRA_TRIAL_OPTIONS
        runner = self._build_runner(plan, self._unstored_record, jobs, options)
        with track_spend() as spend:
            try:
                return runner.run().trials
            finally:
                self.rerun_spend_usd += spend.priced_usd
                if record := self._stored_record:  # a scorer may read a file only for some outputs
                    record.setup = record.setup.merge_files(runner.record.setup)

    def replay_trials(self, recorder: Recorder) -> list[Trial]:
        """Execute each trial of an offline recorder's `source` again, without storing it."""
        keys = [(key, number) for key, trials in recorder.source.items() for number in trials]
        jobs = [
            TrialJob(position, self._cases_by_id[case_id], repetition)
            for position, (case_id, repetition) in enumerate(keys)
        ]
        plan, options = replace(self.plan, recorder=recorder), self.options | _EXTRA_TRIAL_OPTIONS
        record = replace(self._unstored_record, losses=UnattributedCost())
        return Runner(plan, record, jobs, options, budget=None).run().trials  # it spends nothing

    def score_outputs(self, scorer: Scorer, outputs: Iterable[ScoringInput]) -> RunRecord:
        """Score existing outputs with `scorer`, and return a run with one trial per output.

        The trials are not stored, but a judge's replies go to the reply cache.
        """
        plan = self.plan
        jobs = []
        scorers_by_case = {}
        for position, (case, text, is_json, transcript) in enumerate(outputs):
            trial = Trial(
                run_id="",
                suite=plan.name,
                variant=plan.variant,
                case_id=case["id"],
                category=get_case_category(case),
                repetition=1,
                status="pass",
                input=format_case_input(case, plan.task.columns),
                output=text,
                structured=is_json,
                transcript=list(transcript),
            )
            jobs.append(TrialJob(position, case, repetition=1, trial_to_rescore=trial))
            scorers_by_case[case["id"]] = [scorer] if scorer.is_applicable(case) else []
        plan = replace(plan, scorers_by_case=scorers_by_case)
        return self._build_runner(plan, self._unstored_record, jobs, self.options).run()

    @classmethod
    def create_rescore_runner(
        cls, run: RunRecord, scorers: ScorerLike | Iterable[ScorerLike], options: RunOptions
    ) -> Runner:
        """Create a runner for a new stored run that scores the outputs of `run` with `scorers`."""
        validate_run_options(options, [*SELECTION_OPTION_NAMES, *UNSUPPORTED_RESCORE_OPTIONS])
        if not run.complete:
            raise ConfigError(f"Run {run.id} is incomplete. Resume it before rescoring it.")
        # This task is never executed. It supplies the prompt and model to scorers that take them.
        task = Recorded().with_overrides(run.setup.prompt, run.setup.model)
        plan = Plan(
            run.suite, Path(run.dir), run.cases, task, run.variant, run.repetitions, run.vote
        )
        launcher = cls(plan.with_scorers(scorers, require_listed=False), options)
        record = launcher._create_record("rescore")
        record.setup = replace(run.setup, scorers=record.setup.scorers)
        record.commit = run.commit
        record.is_subset = run.is_subset
        jobs = [
            replace(job, trial_to_rescore=trial)
            for job, trial in zip(_create_jobs(plan), run.trials, strict=True)
        ]
        return launcher._register_run(record, jobs)

    @cached_property
    def _cases_by_id(self) -> dict[str, Case]:
        return {case["id"]: case for case in self.full_plan.cases}

    @cached_property
    def _unstored_record(self) -> RunRecord:
        """The record for runners whose trials are not stored. Each runner gets a copy."""
        plan = self.plan
        return RunRecord(self.run_id, plan.name, plan.variant, plan.setup, [], purpose="extra")

    def _build_runner(
        self, plan: Plan, record: RunRecord, jobs: list[TrialJob], options: RunOptions
    ) -> Runner:
        """Build a runner with a copy of `record`.

        Raises:
            ConfigError: If a model does not support the attachments, `batch` or `budget_usd`.
        """
        if options.get("batch") and not plan.models:
            raise ConfigError("batch needs a prompt task or a judge, and this suite has neither.")
        plan.validate_attachment_limits()
        for model in plan.models:
            if options.get("batch"):
                require_batch_support(model)
            if self._budget:
                require_price(model)
        record_copy = replace(record, losses=replace(record.losses))
        return Runner(plan, record_copy, jobs, options, self._budget)

    def _register_run(
        self,
        record: RunRecord,
        jobs: list[TrialJob],
        reused_trials: Sequence[tuple[int, Trial]] = (),
    ) -> Runner:
        """Add a new run and its `(position, trial)` pairs to the store, and return its runner."""
        # Built first, so that a run with an invalid configuration is not stored.
        runner = self._build_runner(self.plan, record, jobs, self.options)
        with Store() as store:
            store.connect()  # creates the directory of the lock
            with lock_run(record.id) as run_lock:
                store.add_run(record)
                runner.exit_stack.push(run_lock.pop_all())
            if self._snapshot:
                store.save_snapshot(record.id, self._snapshot)
            store.add_trials(record.id, list(reused_trials))
        return runner

    def _create_record(self, purpose: Purpose) -> RunRecord:
        """Create the record of a new run of `self.plan`, with no trials."""
        plan = self.plan
        return RunRecord(
            id=self.run_id,
            suite=plan.name,
            variant=plan.variant,
            setup=plan.setup,
            cases=plan.cases,
            repetitions=plan.repetitions,
            vote=plan.vote,
            purpose=purpose,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            dataset_hash=compute_digest(plan.cases),
            commit=_get_head_commit(plan.directory),
            dir=str(plan.directory),
            folder=get_repository_relative_path(plan.directory),
            is_subset=plan.is_subset,
            attempt=plan.attempt,
        )

    def _create_resume_runner(self, run_id: str, purpose: Purpose) -> Runner:
        """Create a runner for the unfinished and errored trials of a stored run.

        This updates `run_id`, `plan` and `options` to match that run. The gate must measure the
        current task, so for `accept` and `check` the project must be unchanged, and cached
        trials are run again unless the `cache` option is on.
        """
        is_for_gate = purpose != "run"
        with Store() as store:
            record = store.load_run(run_id)
            if store.has_batches(record.id):  # submitted batches are billed, so collect them
                self.options = self.options | {"batch": True}
        has_selection = any(self.options.get(name) is not None for name in SELECTION_OPTION_NAMES)
        if not is_for_gate and not has_selection:
            self.plan = _restore_selection(record, self.full_plan)
        require_resumable(record, self.plan, is_for_gate)
        self.run_id = record.id
        record.cases = self.plan.cases

        _discard_trials(record, lambda trial: trial.status == "error")
        if purpose == "accept" and record.is_missing_instructions:
            # Extracting the instructions needs a request from every case, so repeat one round.
            _discard_trials(record, lambda trial: trial.repetition == record.repetitions)
        if is_for_gate and not self.options["cache"]:
            record.trials = [trial for trial in record.trials if not trial.cached]

        finished_keys = {(trial.case_id, trial.repetition) for trial in record.trials}
        jobs = [
            job
            for job in _create_jobs(self.plan)
            if (job.case["id"], job.repetition) not in finished_keys
        ]
        runner = self._build_runner(self.plan, record, jobs, self.options)
        runner.exit_stack.push(lock_run(record.id))
        return runner


def _discard_trials(run: RunRecord, should_discard: Callable[[Trial], bool]) -> None:
    """Remove the matching trials from `run`, and add their spend to its `discarded_usd`."""
    run.losses.discarded_usd += sum_spend_usd(filter(should_discard, run.trials))
    run.trials = [trial for trial in run.trials if not should_discard(trial)]


def _restore_selection(run: RunRecord, full_plan: Plan) -> Plan:
    """Return `full_plan` restricted to the cases, scorers and repetitions that `run` selected."""
    plan = replace(full_plan, repetitions=run.repetitions)
    if not run.is_subset:
        return plan
    scorer_names = [scorer.name for scorer in plan.scorers if scorer.name in run.setup.scorers]
    plan = plan.apply_selection({"scorers": scorer_names or None})
    case_ids = {case["id"] for case in run.cases}
    return replace(plan, cases=[case for case in plan.cases if case["id"] in case_ids])


def _validate_trial_count(plan: Plan) -> None:
    """Raise `ConfigError` if `plan` has more than `_MAX_TRIAL_COUNT` trials."""
    if (trial_count := len(plan.cases) * plan.repetitions) > _MAX_TRIAL_COUNT:
        raise ConfigError(
            f"{format_count(len(plan.cases), 'case')} with repetitions={plan.repetitions} would be "
            f"{trial_count:,} trials, and the limit of a run is {_MAX_TRIAL_COUNT:,}. "
            "Lower repetitions, or select fewer cases with `only`."
        )


def _create_jobs(plan: Plan) -> list[TrialJob]:
    """Create one job per case and repetition, in case order."""
    pairs = product(plan.cases, range(1, plan.repetitions + 1))
    return [
        TrialJob(position, case, repetition) for position, (case, repetition) in enumerate(pairs)
    ]


def _get_head_commit(directory: Path) -> str | None:
    """Return the commit hash of HEAD, or None if `directory` has no repository or git fails."""
    if not (root := find_git_root(directory)):
        return None
    try:
        return subprocess.check_output(
            ["git", "rev-parse", "HEAD"], cwd=root, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
