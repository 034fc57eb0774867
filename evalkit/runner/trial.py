"""Execution of one trial: the setup hook, the task, the scorers, the teardown hook and its cost."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from evalkit._utils.redaction import format_error, redact_data, redact_text, to_redacted_json
from evalkit._utils.telemetry import mark_span_failed
from evalkit._utils.text import to_text, truncate_line
from evalkit._utils.threads import ThreadPool, call_on_loop, start_worker
from evalkit._utils.transcripts import TURN_ENTRY_TYPES
from evalkit.cases import Case
from evalkit.cases.attachment import resolve_case_attachments
from evalkit.cases.cells import to_json_value
from evalkit.errors import RunStopped, TrialError
from evalkit.pipeline.budget import Budget
from evalkit.pipeline.call_log import CallLog
from evalkit.pipeline.context import NoTranscript, TrialContext, current_trial, pinned_worker
from evalkit.pipeline.core import Pipeline
from evalkit.pipeline.hook import CallHook, install_hook
from evalkit.pipeline.request import CallScope, TrialState
from evalkit.pipeline.unattributed_cost import UnattributedCost
from evalkit.providers.answers import InvalidResponseError
from evalkit.records.judge_models import SIMULATED_USER
from evalkit.records.run import (
    ScoreRow,
    Status,
    Trial,
    format_case_input,
    get_case_category,
    get_expected_values,
)
from evalkit.runner.executors import execute_on_executor
from evalkit.runner.plan import CaseFields, Plan
from evalkit.runner.trial_cost import record_judge_models, record_task_replies, record_trial_spend
from evalkit.scorers.base import ScorerInput
from evalkit.tasks.app import AppTask

_MAX_SCORER_THREADS = 16
_MAX_SCORER_ERROR_CHARS = 2000
_NULL_CONTEXT = nullcontext()
_NO_TRANSCRIPT: Any = NoTranscript()


@dataclass(slots=True)
class TrialJob:
    """A trial to execute.

    Attributes:
        position: Index of the trial among the run's trials.
        case: The case.
        repetition: Number of the trial within its case, from 1.
        trial_to_rescore: A finished trial whose output is scored instead of executing the task.
    """

    position: int
    case: Case
    repetition: int
    trial_to_rescore: Trial | None = None


class TrialRunner:
    """Executes individual trials of one plan. `run` is called concurrently.

    Args:
        plan: The task, scorers and hooks to execute.
        pipeline: Sends the run's model requests.
        max_tasks: Maximum number of task executions in progress, which this class enforces.
        max_trials: Maximum number of concurrent `run` calls, which the caller enforces.
        executor: Executes a function, HTTP or command task. Other tasks run in this process.

    Attributes:
        on_requests_sent: If set, it is called after each successful task execution with the case
            and the requests that the task's own SDK clients sent.
        unattributed_cost: The spend of the discarded trials, and the number of partial ones.
    """

    def __init__(
        self,
        plan: Plan,
        pipeline: Pipeline,
        max_tasks: int,
        max_trials: int,
        executor: Executor | None,
    ) -> None:
        self.on_requests_sent: Callable[[Case, list[Any]], None] | None = None
        self._plan = plan
        self._pipeline = pipeline
        self._has_hooks = plan.has_hooks
        self._has_function_scorer = plan.has_function_scorer
        is_app_task = isinstance(plan.task.task_under_test, AppTask)
        self._executor = executor if plan.task.supports_executor else None
        # An app reserves budget per trial. A prompt task reserves it per request instead.
        self._budget = pipeline.budget if is_app_task else None
        self.unattributed_cost = UnattributedCost()
        self._task_semaphore = asyncio.Semaphore(max_tasks) if max_tasks < max_trials else None
        # Separate pools, so that waiting for a slow scorer never adds to a task's latency.
        self._task_threads = ThreadPool(max_tasks)
        self._scorer_threads = ThreadPool(_MAX_SCORER_THREADS)
        if pipeline.intercepts_calls:
            install_hook()

    def close(self) -> None:
        """Close the thread pools."""
        self._task_threads.close()
        self._scorer_threads.close()

    async def run(self, job: TrialJob) -> tuple[Trial, BaseException | None]:
        """Execute one job.

        Returns:
            The finished trial, and the exception that made it an error, if any.

        Raises:
            RunStopped: If the run was stopped during the trial, which is then discarded.
        """
        state = TrialState(job.case["id"], job.repetition)
        while (result := await self._attempt_trial(job, state)) is None:
            state = TrialState(job.case["id"], job.repetition, reads_cache=False)
        return result

    async def _attempt_trial(
        self, job: TrialJob, state: TrialState
    ) -> tuple[Trial, BaseException | None] | None:
        """Execute `job` as `run` does, but return None if the trial must be repeated."""
        pipeline, recorder = self._pipeline, self._plan.recorder
        if recorder:
            state.exchange_log = recorder.create_log(state)
        context = TrialContext(pipeline, state, self._task_threads)
        current_trial.set(context)
        trial = self._create_trial(job)
        try:
            case = resolve_case_attachments(job.case, self._plan.directory)
            if job.trial_to_rescore:
                trial_error = await self._rescore_trial(trial, case, context)
            elif self._has_hooks:
                scope = CallScope(state, CallLog(context.hook_replies))
                async with CallHook(pipeline, scope), self._run_hooks(case, context):
                    trial_error = await self._execute_and_score(trial, case, context)
            else:
                trial_error = await self._execute_and_score(trial, case, context)
        except BaseException as error:
            if self._should_stop_run(error):
                self._record_discarded_spend(context)
                raise
            trial_error = error
            trial.status = "error"
            trial.error = format_error(error)
            if isinstance(error, InvalidResponseError):
                trial.output = redact_text(error.text)
        if state.was_stopped or pipeline.has_ended:
            # User code may have caught the stop and returned a value, which is not a valid result.
            self._record_discarded_spend(context)
            raise pipeline.state.stop_error or RunStopped()
        if state.must_repeat:
            self._record_discarded_spend(context)
            return None
        if state.has_unseen_calls or state.has_unpriced_calls:
            self.unattributed_cost.partial_trials += 1
        record_trial_spend(trial, context)
        if recorder:
            recorder.add_trial(trial, context)
        return trial, trial_error

    def _record_discarded_spend(self, context: TrialContext) -> None:
        """Add the cost of a trial that will not be saved to the run's `discarded_usd`."""
        spent_usd = sum(reply.cost_usd or 0.0 for reply in context.paid_replies)
        self.unattributed_cost.discarded_usd += spent_usd

    def _should_stop_run(self, error: BaseException) -> bool:
        """Return whether `error` must propagate, instead of being recorded as the trial's error.

        A `CancelledError` that user code raises while the run is active is an ordinary error.
        """
        return self._pipeline.has_ended or isinstance(error, RunStopped | KeyboardInterrupt)

    def _create_trial(self, job: TrialJob) -> Trial:
        """Create the trial to fill in. For rescoring, copy the original without its spend."""
        plan, case = self._plan, job.case
        run_id = self._pipeline.run_id
        if original := job.trial_to_rescore:
            return replace(
                original,
                run_id=run_id,
                variant=plan.variant,
                judge_cost_usd=None,
                spent_usd=None if original.cost_usd is None else 0.0,
                saved_usd=0.0,
                retries=0,
                said={},
                judge_models={},
            )
        fields = plan.case_fields_cache.get(case["id"])
        if fields is None or fields.case is not case:
            input_text = format_case_input(case, plan.task.columns)
            fields = CaseFields(
                case, get_case_category(case), input_text, get_expected_values(case)
            )
            if plan.repetitions > 1 or job.repetition > 1:
                plan.case_fields_cache[case["id"]] = fields
        trial = Trial(run_id, plan.name, plan.variant, case["id"], fields.category, job.repetition)
        trial.input = fields.input
        trial.expected = fields.expected
        return trial

    @asynccontextmanager
    async def _run_hooks(self, case: Case, context: TrialContext) -> AsyncIterator[None]:
        """Call the setup hook on entry and, if that succeeded, the teardown hook on exit.

        The hooks and all blocking calls between them share one thread, which a database
        transaction requires. Cancellation does not interrupt either hook.
        """
        setup_hook, teardown_hook = self._plan.setup_hook, self._plan.teardown_hook
        workers = [start_worker()]
        token = pinned_worker.set(workers[0])

        async def run_setup() -> None:
            if setup_hook:
                call = setup_hook.build_call(case, {})
                context.fixture = await context.call(call, setup_hook.is_async)

        async def run_teardown() -> None:
            await setup_task  # after Ctrl-C, the setup hook may still be running
            if workers[0].is_busy:  # a task that timed out still occupies the thread
                workers.append(start_worker())
                pinned_worker.set(workers[1])
            if teardown_hook:
                call = teardown_hook.build_call(case, {"fixture": context.fixture})
                await context.call(call, teardown_hook.is_async)

        setup_task = asyncio.ensure_future(run_setup())
        try:
            await asyncio.shield(setup_task)
            yield
        except BaseException:
            with suppress(Exception):  # a teardown error must not mask the original error
                await _await_shielded(run_teardown())
            raise
        else:
            await _await_shielded(run_teardown())
        finally:
            pinned_worker.reset(token)
            for worker in workers:
                worker.close()

    async def _execute_and_score(
        self, trial: Trial, case: Case, context: TrialContext
    ) -> BaseException | None:
        """Execute the task, score its output into `trial`, and return the first scorer error."""
        context.sent_requests = [] if self.on_requests_sent else None
        try:
            if self._task_semaphore or self._budget:
                output = await self._execute_task_within_limits(case, context)
            else:
                output = await self._execute_task(case, context)
        finally:
            self._record_task_calls(trial, context)
        if self.on_requests_sent and context.sent_requests:
            self.on_requests_sent(case, context.sent_requests)
        try:
            json_output = output if type(output) is str else to_json_value(output)
        except ValueError as error:
            raise TrialError(f"The task's output is not text or JSON-like: {error}.") from None
        trial.structured = not isinstance(json_output, str)
        if trial.structured:
            trial.output = to_text(redact_data(json_output))
        else:
            trial.output = redact_text(json_output)
        return await self._score_output(trial, case, context, output, json_output)

    async def _execute_task_within_limits(self, case: Case, context: TrialContext) -> Any:
        """Acquire the task semaphore and a budget reservation, then execute the task."""
        async with self._task_semaphore or _NULL_CONTEXT:
            if (budget := self._budget) is None:
                return await self._execute_task(case, context)
            pipeline = self._pipeline
            has_succeeded = False
            try:
                await pipeline.call(budget.reserve_trial(context))
                if pipeline.state.stop_error:
                    raise pipeline.state.stop_error
                output = await self._execute_task(case, context)
                if not self._plan.task.may_make_no_calls:
                    self._require_known_cost(budget, context)
                has_succeeded = True
                return output
            finally:
                call_on_loop(partial(budget.release_trial, context, has_succeeded), pipeline.loop)

    def _require_known_cost(self, budget: Budget, context: TrialContext) -> None:
        """Stop the run if the task's spend is not observable, so that a budget cannot seem met.

        An app whose calls are intercepted may declare its price, to show that a trial without any
        is free. Any other app may declare a price of zero.
        """
        task = self._plan.task
        budget.has_task_usage |= bool(context.calls.replies)
        is_intercepted = self._plan.intercepts_task_calls
        is_declared = task.price is not None and (is_intercepted or not any(task.price.values()))
        if not (budget.has_task_usage or is_declared):
            reason = "evalkit saw no model call from it"
            if not is_intercepted:
                reason = "`watch_calls` is off" if task.exposes_calls else "has no `start_command`"
            message = (
                f"The budget cannot be kept: {task!r} reports no usage, and {reason}. Let evalkit "
                "see its calls (docs/apps.md), or have it return {output, model, usage}. If it "
                "calls no model, give the task `price: {input: 0, output: 0}`."
            )
            raise self._pipeline.stop(RunStopped(message), context.state)

    def _execute_task(self, case: Case, context: TrialContext) -> Awaitable[Any]:
        """Return an awaitable of the task's output, computed on the executor if there is one."""
        task, timeout_s = self._plan.task, self._plan.timeout_s
        if self._executor:
            return execute_on_executor(self._executor, task, case, context, timeout_s)
        return task.execute_with_timeout(case, context, timeout_s)

    def _record_task_calls(self, trial: Trial, context: TrialContext) -> None:
        """Copy the task's latency, retries, transcript, usage and cost to `trial`."""
        task, calls = self._plan.task, context.task_calls
        replies = calls.replies
        has_only_failed_calls = (calls.failures or task.kind == "prompt") and not replies
        if task.kind == "recorded" or has_only_failed_calls:
            trial.latency_s = None
        elif task.kind == "prompt" and len(replies) == 1:
            trial.latency_s = replies[0].latency_s
        else:
            trial.latency_s = calls.compute_elapsed_s()
        trial.retries = calls.retries
        if context.transcript:
            trial.transcript = json.loads(to_redacted_json(context.transcript))
        if replies:
            record_task_replies(trial, replies)

    async def _rescore_trial(
        self, trial: Trial, case: Case, context: TrialContext
    ) -> BaseException | None:
        """Score the output that `trial` already has, and return the first scorer error."""
        if trial.status == "error" and not trial.scores:
            return None  # the task failed, so there is nothing to score
        output = json.loads(trial.output or "null") if trial.structured else trial.output
        context.transcript = trial.transcript
        return await self._score_output(trial, case, context, output, output)

    async def _score_output(
        self, trial: Trial, case: Case, context: TrialContext, output: Any, json_output: Any
    ) -> BaseException | None:
        """Apply the case's scorers, and set the scores, status and error of `trial`.

        `output` is what the task returned, and `json_output` is its JSON-compatible form. If a
        scorer raises, the rest still run.

        Returns:
            The first exception that a scorer raised, if any.
        """
        task = self._plan.task
        scorer_input = ScorerInput(
            trial.input, output, json_output, to_text(json_output), task.prompt, task.model
        )
        context.calls = context.side_calls  # which count towards `judge_cost_usd`
        context.threads = self._scorer_threads
        _set_transcript_visibility(trial, context)
        rows: list[ScoreRow] = []
        first_error = None
        status: Status = "pass"
        trial.error = None
        hook = None
        if self._has_function_scorer:
            hook = CallHook(self._pipeline, CallScope(context.state, context.side_calls))
        replies = context.side_calls.replies
        record_judge_models(trial, SIMULATED_USER, replies)
        async with hook or _NULL_CONTEXT:
            for scorer in self._plan.scorers_by_case[case["id"]]:
                reply_count = len(replies)
                try:
                    scores = await scorer.score(scorer_input, case, context)
                    record_judge_models(trial, scorer.name, replies[reply_count:])
                    for name, score in scores.items():
                        reason = redact_text(score.reason)
                        rows.append(ScoreRow(name, score.value, score.passed, reason))
                        if score.passed is False:
                            status = "fail"
                        if score.said is not None:
                            trial.said[name] = redact_text(score.said)
                        context.log_score(name, score.value, score.passed)
                except BaseException as error:
                    if self._should_stop_run(error):
                        raise
                    reason = _format_scorer_error(error)
                    rows.append(ScoreRow(scorer.name, None, None, reason))
                    context.log_score(scorer.name, None, None, error)
                    if first_error is None:
                        first_error = error
                        short_reason = truncate_line(reason, _MAX_SCORER_ERROR_CHARS)
                        trial.error = f"{scorer.name}: {short_reason}"
        trial.status = "error" if first_error else status
        trial.scores = rows
        return first_error


class TracedTrialRunner(TrialRunner):
    """Adds OpenTelemetry spans. It is a subclass so that untraced runs have no overhead."""

    async def run(self, job: TrialJob) -> tuple[Trial, BaseException | None]:
        """Execute one job inside an "invoke_workflow" span."""
        spans = self._pipeline.spans.with_trial_attributes(job.case["id"], job.repetition)
        with spans.start_span("invoke_workflow", self._plan.name) as span:
            trial, error = await super().run(job)
            if error:
                mark_span_failed(span, error)
        return trial, error

    async def _execute_task(self, case: Case, context: TrialContext) -> Any:
        with context.spans.start_span("perform") as context.task_span:
            return await super()._execute_task(case, context)

    async def _score_output(
        self, trial: Trial, case: Case, context: TrialContext, output: Any, json_output: Any
    ) -> BaseException | None:
        with context.spans.start_span("evaluate"):
            return await super()._score_output(trial, case, context, output, json_output)


def _set_transcript_visibility(trial: Trial, context: TrialContext) -> None:
    """Record in `context` whether scorers can rely on the transcript to list all tool calls.

    If they cannot, and it has no conversation turns either, it is replaced with an object that
    raises when read, so that it is not mistaken for the transcript of a task that used no tool.
    """
    entry_types = {entry["type"] for entry in trial.transcript} if trial.transcript else None
    # Only an observed call has a stop reason. Usage that an app merely reports has none.
    has_observed_calls = bool(trial.stop_reason or (entry_types and entry_types - TURN_ENTRY_TYPES))
    has_turns = entry_types and entry_types & TURN_ENTRY_TYPES
    context.sees_tools = has_observed_calls and not context.state.has_unseen_calls
    if not (context.sees_tools or has_turns):
        context.transcript = _NO_TRANSCRIPT


def _format_scorer_error(error: BaseException) -> str:
    """Format a scorer's exception, followed by the model's reply if that was invalid."""
    if isinstance(error, InvalidResponseError):
        return f"{format_error(error)} It was: {redact_text(error.text)}"
    return format_error(error)


async def _await_shielded(awaitable: Awaitable[None]) -> None:
    """Await `awaitable`. If the caller is cancelled, let it finish before propagating that."""
    task = asyncio.ensure_future(awaitable)
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.wait([task])
