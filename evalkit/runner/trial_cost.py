"""The usage and cost fields of a trial, computed from its replies."""

from collections.abc import Iterable

from evalkit.pipeline.context import TrialContext
from evalkit.providers.messages import Reply, Usage
from evalkit.records.run import Trial


def _merge_replies(replies: list[Reply]) -> Reply:
    """Combine replies into one with their total usage and cost, and the last model and stop reason.

    A total is None if it is unknown for any of the replies.
    """
    last_reply = next((reply for reply in reversed(replies) if reply.model), replies[-1])
    usages = [reply.usage for reply in replies if reply.usage]
    total_usage = None
    if len(usages) == len(replies):
        total_usage = Usage(*(sum(counts) for counts in zip(*usages, strict=True)))
    merged = Reply("", last_reply.stop_reason, last_reply.model, total_usage)
    merged.cached = all(reply.cached for reply in replies)
    merged.cost_usd = _sum_costs(reply.cost_usd for reply in replies)
    merged.list_cost_usd = _sum_costs(reply.list_cost_usd for reply in replies)
    return merged


def record_task_replies(trial: Trial, replies: list[Reply]) -> None:
    """Copy the model, stop reason, cost and token counts of the task's replies to `trial`."""
    reply = replies[0] if len(replies) == 1 else _merge_replies(replies)
    trial.model = reply.model
    trial.stop_reason = reply.stop_reason
    trial.cached = reply.cached
    trial.cost_usd = reply.cost_usd
    trial.list_cost_usd = reply.list_cost_usd
    if usage := reply.usage:
        trial.input_tokens = usage.input
        trial.output_tokens = usage.output
        trial.cache_read_tokens = usage.cache_read
        trial.cache_write_tokens = usage.cache_write


def record_judge_models(trial: Trial, name: str, replies: list[Reply]) -> None:
    """Record the ids of the models that sent `replies` to the scorer or simulated user `name`."""
    if model_ids := {reply.model for reply in replies if reply.model}:
        trial.judge_models[name] = sorted(model_ids)


def record_trial_spend(trial: Trial, context: TrialContext) -> None:
    """Add the scorers' retries and cost to `trial`, and set its `spent_usd` and `saved_usd`."""
    trial.retries += context.side_calls.retries
    side_replies = context.side_calls.replies
    if side_replies:
        trial.judge_cost_usd = _sum_costs(reply.cost_usd for reply in side_replies)
    if context.task_calls.replies or side_replies or context.hook_replies:
        replies = context.paid_replies
        trial.spent_usd = _sum_costs(reply.cost_usd for reply in replies)
        trial.saved_usd = sum(
            (reply.list_cost_usd or 0) - (reply.cost_usd or 0) for reply in replies
        )


def _sum_costs(costs: Iterable[float | None]) -> float | None:
    """Return the sum, or None if any cost is unknown."""
    total = 0.0
    for cost in costs:
        if cost is None:
            return None
        total += cost
    return total
