"""Execution of a task on a `concurrent.futures` executor, whose workers may be remote."""

import asyncio
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor
from functools import partial
from typing import Any, NamedTuple

from evalkit._utils.redaction import format_error
from evalkit._utils.threads import ThreadPool, Worker
from evalkit.cases import Case
from evalkit.errors import RunStopped
from evalkit.pipeline.budget import Budget
from evalkit.pipeline.context import TrialContext, current_trial, pinned_worker
from evalkit.pipeline.core import Pipeline
from evalkit.pipeline.hook import install_hook
from evalkit.pipeline.relay import RequestRefused
from evalkit.pipeline.request import TrialState
from evalkit.pipeline.unattributed_cost import UnattributedCost
from evalkit.tasks.task import Task

# The attributes of a `TrialContext` that are copied to the worker, and those copied back.
_CONTEXT_INPUT_ATTRIBUTES = ("fixture", "sent_requests")
_CONTEXT_OUTPUT_ATTRIBUTES = ("calls", "task_calls", "side_calls", "transcript", "sent_requests")


class _WorkerResult(NamedTuple):
    """The outcome of one task execution, as a worker returns it."""

    output: Any
    error: BaseException | None
    context_outputs: dict[str, Any]
    unattributed_cost: UnattributedCost
    trial: TrialState


async def execute_on_executor(
    executor: Executor, task: Task, case: Case, context: TrialContext, timeout_s: float | None
) -> Any:
    """Execute `task` on a worker, update `context` with its model calls, and return its output.

    Only the case's id and the columns that the task reads are sent to the worker.

    Raises:
        RunStopped: If the executor is broken. An exception from the task is re-raised as it is.
    """
    pipeline = context.pipeline
    budget = pipeline.budget
    pipeline_options = {
        "run_id": pipeline.run_id,
        "outage_timeout_s": pipeline.outage_timeout_s,
        "intercepts_calls": pipeline.intercepts_calls,
        "budget": budget and Budget(budget.limit_usd, budget.spent_usd + budget.maybe_billed_usd),
    }
    execute = partial(
        _execute_in_worker,
        task,
        case={column: case.get(column) for column in ("id", *task.columns)},
        trial=context.state,
        timeout_s=timeout_s,
        pipeline_options=pipeline_options,
        context_inputs={name: getattr(context, name) for name in _CONTEXT_INPUT_ATTRIBUTES},
    )
    try:
        result = await _submit_with_retry(executor, execute)
    except BrokenExecutor as error:
        raise RunStopped(f"The executor is broken. {format_error(error)}") from error

    vars(context).update(result.context_outputs)
    context.state.exchange_log = result.trial.exchange_log
    context.state.must_repeat |= result.trial.must_repeat
    context.state.has_unseen_calls |= result.trial.has_unseen_calls
    context.state.has_unpriced_calls |= result.trial.has_unpriced_calls
    pipeline.loop.call_soon_threadsafe(
        pipeline.state.add_unattributed_cost, result.unattributed_cost
    )
    if budget:
        replies = context.task_calls.replies + context.side_calls.replies
        await pipeline.call(budget.charge_reported(replies))
    if result.error:
        raise result.error
    return result.output


async def _submit_with_retry(
    executor: Executor, execute: Callable[[], _WorkerResult]
) -> _WorkerResult:
    """Submit `execute` and await its result, and submit it once more after a `ValueError`.

    Dask's executor raises `ValueError` if a worker dies just as its result arrives. The task cannot
    be the source, because `execute` returns the task's exception instead of raising it.
    """
    try:
        return await asyncio.wrap_future(executor.submit(execute))
    except ValueError:
        return await asyncio.wrap_future(executor.submit(execute))


def _execute_in_worker(
    task: Task,
    case: Case,
    trial: TrialState,
    timeout_s: float | None,
    pipeline_options: dict[str, Any],
    context_inputs: dict[str, Any],
) -> _WorkerResult:
    """Execute `task` with a new pipeline and trial context. This runs on the executor."""
    executor_thread = Worker()
    if pipeline_options["intercepts_calls"]:
        install_hook()

    async def execute() -> _WorkerResult:
        pipeline = Pipeline(**pipeline_options)
        context = TrialContext(pipeline, trial, ThreadPool(1))
        vars(context).update(context_inputs)
        current_trial.set(context)
        # A blocking task runs on the executor's thread, unless a timeout may have to abandon it.
        pinned_worker.set(None if timeout_s else executor_thread)
        output = None
        task_error: BaseException | None = None
        try:
            output = await task.execute_with_timeout(case, context, timeout_s)
        except (Exception, RequestRefused) as error:
            task_error = error
        finally:
            context.threads.close()
            await pipeline.close()
        return _WorkerResult(
            output=output,
            error=pipeline.state.stop_error or task_error,
            context_outputs={name: getattr(context, name) for name in _CONTEXT_OUTPUT_ATTRIBUTES},
            unattributed_cost=pipeline.state.unattributed_cost,
            trial=context.state,
        )

    return executor_thread.run_coroutine(execute())
