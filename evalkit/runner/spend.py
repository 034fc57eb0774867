"""Accounting of what one runner spends. Every model call of every operation is counted here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime

from evalkit._utils.text import compute_digest
from evalkit.providers.messages import Usage
from evalkit.records.run import RunRecord, Setup, Trial
from evalkit.records.spend import Spend, add_spend, track_spend
from evalkit.records.totals import sum_spend_usd
from evalkit.runner.plan import Plan
from evalkit.storage.paths import get_repository_relative_path
from evalkit.storage.store import Store


@contextmanager
def record_spend(
    plan: Plan, record: RunRecord, get_new_trials: Callable[[], list[Trial]]
) -> Iterator[None]:
    """Add what the block spends to the enclosing `track_spend` blocks, however it ends.

    A stored run's trials hold their own spend. That of extra trials is stored here.

    Args:
        plan: The plan that the block executes.
        record: The run that the block adds trials to.
        get_new_trials: Returns the trials that the block has finished.
    """
    initial_losses = replace(record.losses)
    with track_spend() as spend:
        try:
            yield
        finally:
            trials, losses = get_new_trials(), record.losses
            add_spend(
                sum_spend_usd(trials) + (losses.discarded_usd - initial_losses.discarded_usd),
                _has_unpriced_calls(plan, trials),
                (losses.maybe_billed_usd or 0.0) - (initial_losses.maybe_billed_usd or 0.0),
            )
            if record.purpose == "extra" and spend.usd != 0:
                with Store() as store:
                    store.add_extra_spend(_create_spend_record(plan, record.id, spend), spend.usd)


def _has_unpriced_calls(plan: Plan, trials: list[Trial]) -> bool:
    """Return whether a trial lacks `spent_usd` although it, or its judge, called a model."""
    trials = [trial for trial in trials if trial.spent_usd is None]
    return bool(trials) and (
        any(trial.model or trial.input_tokens is not None for trial in trials)
        or any(model.compute_cost(Usage(1, 1)) is None for model in plan.models)
    )


def _create_spend_record(plan: Plan, run_id: str, spend: Spend) -> RunRecord:
    """Create the run, with no cases, that lists the spend of an operation that stores no run."""
    return RunRecord(
        id=run_id,
        suite=plan.name,
        variant=spend.operation or plan.variant,
        setup=Setup(plan.task.kind, "", [], {}, model=plan.task.model),
        cases=[],
        purpose="extra",
        complete=True,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        dataset_hash=compute_digest([]),
        dir=str(plan.directory),
        folder=get_repository_relative_path(plan.directory),
        is_subset=True,
    )
