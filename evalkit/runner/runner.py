"""Concurrent execution of a run's trials. Each trial is saved before any listener is notified."""

import asyncio
import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

from evalkit._utils.redaction import format_error, register_secrets
from evalkit._utils.threads import Worker
from evalkit.errors import ConfigError, RunStopped
from evalkit.pipeline.budget import Budget
from evalkit.pipeline.core import Pipeline
from evalkit.pipeline.outage import OutageStatus, get_outage_timeout_s
from evalkit.records.run import RunRecord, Trial
from evalkit.runner import events
from evalkit.runner.options import RunOptions
from evalkit.runner.plan import Plan
from evalkit.runner.progress import show_progress
from evalkit.runner.spend import record_spend
from evalkit.runner.trial import TracedTrialRunner, TrialJob, TrialRunner
from evalkit.storage.long_texts import intern_trial_texts
from evalkit.storage.store import Store
from evalkit.tasks.app import AppTask
from evalkit.tasks.instructions import CasePlaceholders, InstructionExtractor

USER_INTERRUPT_REASON = "It was stopped manually."

# Default limits on the number of trials in progress.
_DEFAULT_JUDGED_CONCURRENCY = 512  # the rate limiter decides how many requests are in flight
_DEFAULT_EXECUTOR_CONCURRENCY = 256
# Each trial in progress holds a fixture, and a budget should be spent on trials that finish.
_DEFAULT_HOOK_OR_BUDGET_CONCURRENCY = 16

_GC_THRESHOLDS = (100_000, 100)  # for generations 0 and 1
# Unstored trials need not wait to be saved, so their workers yield only at this interval.
_UNSTORED_YIELD_INTERVAL_S = 0.005


@dataclass(slots=True)
class _FinishedTrial:
    """A trial, with its index in the run and the data for its event."""

    position: int
    trial: Trial
    error: BaseException | None
    duration_s: float


class _WrappedInterrupt(Exception):
    """Wraps a `KeyboardInterrupt` or `SystemExit`, which would otherwise stop the event loop."""

    def __init__(self, interrupt: BaseException) -> None:
        super().__init__(interrupt)
        self.interrupt = interrupt


class Runner:
    """Executes a list of jobs concurrently, once, and adds their trials to a run's record.

    Worker tasks take jobs from a shared iterator. A supervisor saves the finished trials in batches
    and notifies listeners, and each worker waits for that before it takes its next job.

    Args:
        plan: The task, scorers and hooks to execute.
        record: The run, with any trials that are already finished. If its purpose is "extra", the
            trials are not stored and subscribers get no events.
        jobs: The trials to execute. `record.trials` fills the remaining positions, in order.
        options: The execution options.
        budget: The spending limit, which may be shared with other runners.

    Attributes:
        record: The run. Its trials and status are updated when the run ends.
        total_count: Number of trials that the run has when it is complete.
        completed_count: Number of trials saved so far.
        exit_stack: Resources that are released when the run ends.
    """

    def __init__(
        self,
        plan: Plan,
        record: RunRecord,
        jobs: list[TrialJob],
        options: RunOptions,
        budget: Budget | None,
    ) -> None:
        self.record = record
        self.total_count = len(record.trials) + len(jobs)
        self.completed_count = len(record.trials)
        self._plan = plan
        self._jobs = jobs
        self._options = options
        self._budget = budget
        self._store = Store()
        self._is_stored = record.purpose != "extra"
        # A run of one trial does not wait for an outage to end. It only retries.
        self._outage_timeout_s = get_outage_timeout_s() if self.total_count > 1 else 0.0

        pending_positions = {job.position for job in jobs}
        existing_trials = iter(record.trials)
        self._trials_by_position = [
            None if position in pending_positions else next(existing_trials)
            for position in range(self.total_count)
        ]
        self._unsaved_trials: list[_FinishedTrial] = []
        # Resolved when the trials now in `_unsaved_trials` have been saved and reported.
        self._flush_future: asyncio.Future[None] | None = None
        self._supervisor_wakeup = asyncio.Event()
        self._main_task: asyncio.Task[Any] | None = None
        self._is_cancelled = False
        self._pipeline: Pipeline | None = None
        self.exit_stack = ExitStack()

    @property
    def outage_status(self) -> OutageStatus | None:
        """The provider outage that the run is waiting on, if any. Thread-safe."""
        pipeline = self._pipeline
        return pipeline.outage if pipeline and not pipeline.has_ended else None

    @property
    def trials(self) -> list[Trial]:
        """The trials saved so far, in case order."""
        return [trial for trial in self._trials_by_position if trial]

    def run(self) -> RunRecord:
        """Execute the jobs on the background event loop, and block until the run ends.

        `on_trial` and subscribers are called on the calling thread.
        """
        caller_thread = Worker()
        with self._handle_interrupts(), record_spend(self._plan, self.record, self._get_new_trials):
            return caller_thread.run_coroutine(self._run_and_finalize(caller_thread))

    async def arun(self) -> RunRecord:
        """Execute the jobs on the running event loop, which also calls the listeners."""
        with self._handle_interrupts(), record_spend(self._plan, self.record, self._get_new_trials):
            return await self._run_and_finalize(caller_thread=None)

    def cancel(self) -> None:
        """Stop the run, so that `run` returns an incomplete record without raising. Thread-safe."""
        self._is_cancelled = True
        if task := self._main_task:
            task.get_loop().call_soon_threadsafe(task.cancel)

    def _get_new_trials(self) -> list[Trial]:
        """Return the saved trials of this runner's jobs, without reused or resumed ones."""
        return [trial for job in self._jobs if (trial := self._trials_by_position[job.position])]

    @contextmanager
    def _handle_interrupts(self) -> Iterator[None]:
        """Re-raise an interrupt unwrapped, with a note on how to resume a stored run."""
        try:
            yield
        except (_WrappedInterrupt, KeyboardInterrupt) as error:
            interrupt = error.interrupt if isinstance(error, _WrappedInterrupt) else error
            if self._is_stored:
                interrupt.add_note(f"To run what is left: --resume {self.record.id}")
            raise interrupt from None

    async def _run_and_finalize(self, caller_thread: Worker | None) -> RunRecord:
        """Execute the jobs, then update and store the record however the execution ended."""
        record = self.record
        start_time = perf_counter()
        run_error: BaseException | None = None
        try:
            self._main_task = asyncio.create_task(self._execute_jobs(caller_thread))
            await self._main_task
        except BaseException as error:
            run_error = error

        record.trials = self.trials
        record.duration_s += perf_counter() - start_time
        record.complete = len(record.trials) == self.total_count
        record.stopped = None if record.complete else _format_stop_reason(run_error)
        if isinstance(run_error, RunStopped) and self._is_stored:
            run_error.run_id = record.id
        try:
            with self.exit_stack, self._store:
                if self._is_stored:
                    self._store.finish_run(record)
        finally:
            await self._publish_run_event(run_error, caller_thread)

        was_cancelled = self._is_cancelled and isinstance(run_error, asyncio.CancelledError)
        if run_error and not was_cancelled:
            raise run_error
        return record

    async def _execute_jobs(self, caller_thread: Worker | None) -> None:
        """Set up the pipeline and the progress display, and run workers until they finish."""
        options, record, plan = self._options, self.record, self._plan
        register_secrets()
        pipeline = self._pipeline = Pipeline(
            record.id,
            concurrency=options.get("concurrency"),
            cache=self._store.reply_cache if options.get("cache") else None,
            budget=self._budget,
            ledger=self._store.get_batch_ledger(record.id) if options.get("batch") else None,
            outage_timeout_s=self._outage_timeout_s,
            intercepts_calls=plan.should_record_calls,
        )
        max_tasks, max_trials = self._compute_concurrency_limits()
        runner_type = TracedTrialRunner if pipeline.spans.is_tracing_enabled else TrialRunner
        trial_runner = runner_type(plan, pipeline, max_tasks, max_trials, options.get("executor"))
        async with AsyncExitStack() as stack:
            stack.enter_context(plan.observe_scorers(record))
            stack.callback(self._save_trials)
            stack.callback(record.losses.add, trial_runner.unattributed_cost)
            stack.callback(record.losses.add, pipeline.state.unattributed_cost)
            stack.push_async_callback(pipeline.close)
            stack.callback(trial_runner.close)
            stack.enter_context(_reduce_gc_frequency())
            if options.get("progress") is not False:
                stack.enter_context(show_progress(record.suite, self))
            task = plan.task.task_under_test
            if record.purpose in ("accept", "check", "extra") and isinstance(task, AppTask):
                stack.enter_context(self._extract_instructions(task, trial_runner))
            pending_jobs = iter(self._jobs)
            workers = [
                asyncio.create_task(self._run_worker(trial_runner, pending_jobs, pipeline))
                for _ in range(min(max_trials, len(self._jobs)))
            ]
            await self._supervise_workers(workers, pipeline, caller_thread)

    @contextmanager
    def _extract_instructions(self, task: AppTask, trial_runner: TrialRunner) -> Iterator[None]:
        """Collect an app's requests, and record the text they share as its templates.

        The templates are recorded only if the jobs cover every case of the suite, because the
        requests of a subset may also share case data.

        Raises:
            ConfigError: If the task rewrites sentences of its requests, and no request had any.
        """
        record, plan = self.record, self._plan
        extractor = InstructionExtractor()
        case_count = len({job.case["id"] for job in self._jobs})
        should_extract = self._is_stored and case_count == plan.full_case_count
        expects_rewrites = (
            task.rewriter and task.rewriter.sentence_replacements and case_count == len(plan.cases)
        )
        if should_extract or expects_rewrites:
            trial_runner.on_requests_sent = lambda case, requests: extractor.add_requests(
                CasePlaceholders(case, plan.task.columns), requests
            )
        yield
        if expects_rewrites and extractor.has_no_rewrites:
            raise ConfigError(
                "None of the app's requests contained the text to rewrite. "
                "If the app's prompt has changed, accept a new baseline first."
            )
        if should_extract:
            record.setup = replace(record.setup, templates=extractor.extract_texts(task.prompt))

    def _compute_concurrency_limits(self) -> tuple[int, int]:
        """Return the maximum numbers of task executions and of trials in progress.

        The second can be larger, because a trial is still in progress while it is scored.
        """
        plan, options = self._plan, self._options
        concurrency = options.get("concurrency")
        default = (
            _DEFAULT_EXECUTOR_CONCURRENCY if options.get("executor") else plan.task.concurrency
        )
        if options.get("batch") and not plan.has_hooks:
            # A batch holds only the requests of trials in progress, so all trials start at once.
            if plan.task.paced_model:
                return self.total_count, self.total_count
            return concurrency or default, self.total_count
        if concurrency or self._budget or plan.has_hooks:
            limit = concurrency or min(default, _DEFAULT_HOOK_OR_BUDGET_CONCURRENCY)
            return limit, limit
        if plan.judges:
            return default, max(default, _DEFAULT_JUDGED_CONCURRENCY)
        return default, default

    async def _supervise_workers(
        self,
        workers: list[asyncio.Task[None]],
        pipeline: Pipeline,
        caller_thread: Worker | None,
    ) -> None:
        """Save and report trials until the workers finish. No worker outlives this call.

        Raises:
            RunStopped: If the pipeline stopped the run early, or if every trial errored and a
                model responded only with status 403.
        """
        all_workers = asyncio.gather(*workers)
        all_workers.add_done_callback(lambda _: self._supervisor_wakeup.set())
        try:
            while not all_workers.done():
                await self._supervisor_wakeup.wait()
                self._supervisor_wakeup.clear()
                await self._flush_trials(caller_thread)
            all_workers.result()
            if pipeline.state.stop_error and self.completed_count < self.total_count:
                raise pipeline.state.stop_error
            forbidden_error = pipeline.forbidden_error if self._is_stored else None
            if forbidden_error and all(trial.status == "error" for trial in self.trials):
                raise forbidden_error
        finally:
            pipeline.end()
            for worker in workers:
                worker.cancel()
            await asyncio.gather(all_workers, *workers, return_exceptions=True)

    async def _run_worker(
        self, trial_runner: TrialRunner, pending_jobs: Iterator[TrialJob], pipeline: Pipeline
    ) -> None:
        """Execute jobs one at a time, until none is left or the run stops."""
        next_yield_time = 0.0
        for job in pending_jobs:
            if self._is_cancelled or pipeline.state.stop_error:
                return
            start_time = perf_counter()
            try:
                trial, error = await trial_runner.run(job)
            except RunStopped as stop_error:
                pipeline.stop(stop_error)
                return  # without raising, so that other workers finish their already billed trials
            except KeyboardInterrupt as interrupt:
                pipeline.end()
                raise _WrappedInterrupt(interrupt) from None
            intern_trial_texts(trial)
            duration_s = perf_counter() - start_time
            self._unsaved_trials.append(_FinishedTrial(job.position, trial, error, duration_s))
            if self._flush_future is None:
                self._flush_future = asyncio.Future()
                self._supervisor_wakeup.set()
            if self._is_stored or perf_counter() > next_yield_time:
                await self._flush_future
                next_yield_time = perf_counter() + _UNSTORED_YIELD_INTERVAL_S

    async def _flush_trials(self, caller_thread: Worker | None) -> None:
        """Save the unsaved trials, notify listeners of each, and resume their workers."""
        flush_future, self._flush_future = self._flush_future, None
        first_number = self.completed_count + 1
        saved_trials = self._save_trials()
        if self._options.get("on_trial") or (events.subscribers and self._is_stored):
            for number, finished in enumerate(saved_trials, first_number):
                event = events.Event(
                    kind="trial",
                    run_id=self.record.id,
                    suite=self.record.suite,
                    completed=number,
                    total=self.total_count,
                    duration_s=finished.duration_s,
                    exception=finished.error,
                    trial=finished.trial,
                )
                await _call_listener(partial(self._notify_trial_listeners, event), caller_thread)
        if flush_future and not flush_future.done():
            flush_future.set_result(None)

    def _save_trials(self) -> list[_FinishedTrial]:
        """Save the unsaved trials in one transaction, and return them."""
        finished_trials, self._unsaved_trials = self._unsaved_trials, []
        rows = [(finished.position, finished.trial) for finished in finished_trials]
        # Called for an unstored run too, because it also commits newly cached replies.
        self._store.add_trials(self.record.id, rows if self._is_stored else [])
        for position, trial in rows:
            self._trials_by_position[position] = trial
        self.completed_count += len(rows)
        return finished_trials

    def _notify_trial_listeners(self, event: events.Event) -> object:
        """Publish a trial's event, then return the result of `on_trial`, which may be awaitable."""
        if self._is_stored:
            events.publish_event(event)
        on_trial = self._options.get("on_trial")
        return on_trial(event.trial) if on_trial and event.trial else None

    async def _publish_run_event(
        self, error: BaseException | None, caller_thread: Worker | None
    ) -> None:
        """Notify subscribers that a stored run has ended, and of the `error` that stopped it."""
        if not (events.subscribers and self._is_stored):
            return
        event = events.Event(
            kind="run",
            run_id=self.record.id,
            suite=self.record.suite,
            completed=self.completed_count,
            total=self.total_count,
            duration_s=self.record.duration_s,
            exception=error.interrupt if isinstance(error, _WrappedInterrupt) else error,
        )
        await _call_listener(partial(events.publish_event, event), caller_thread)


@contextmanager
def _reduce_gc_frequency() -> Iterator[None]:
    """Raise the garbage collector's thresholds: a run allocates many objects and frees few."""
    original_thresholds = gc.get_threshold()
    if not 0 < original_thresholds[0] < _GC_THRESHOLDS[0]:  # set by the user or by another run
        yield
        return
    gc.set_threshold(*_GC_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*original_thresholds)


def _format_stop_reason(error: BaseException | None) -> str:
    """Return the value of `RunRecord.stopped`. Cancellations and interrupts share one message."""
    if isinstance(error, Exception) and not isinstance(error, _WrappedInterrupt):
        return format_error(error)
    return USER_INTERRUPT_REASON


async def _call_listener(listener: Callable[[], object], caller_thread: Worker | None) -> None:
    """Call `listener` on `caller_thread`, or directly if that is None, and await its result."""
    try:
        result = await caller_thread.call(listener) if caller_thread else listener()
        if inspect.isawaitable(result):
            await result
    except (KeyboardInterrupt, SystemExit) as interrupt:
        raise _WrappedInterrupt(interrupt) from None
