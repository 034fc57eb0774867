"""`Run`, the results of running a suite, and `RunHandle`, a run in the background."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

from evalkit._utils.docstrings import document_options
from evalkit.cases import build_cases_frame, write_table
from evalkit.labels import Agreement, compute_run_agreement, export_labels, import_labels
from evalkit.records import frames
from evalkit.records.predictions import ClassLabels, validate_label_field
from evalkit.records.run import RunRecord, Trial
from evalkit.records.totals import compute_run_totals
from evalkit.reporting.report_data import build_report_data
from evalkit.reporting.report_writer import ReportOptions, write_report
from evalkit.reporting.summary import Summary
from evalkit.runner.launch import UNSUPPORTED_RESCORE_OPTIONS, Launcher
from evalkit.runner.options import ExecutionOptions, RunOptions
from evalkit.runner.plan import ScorerLike
from evalkit.runner.runner import Runner
from evalkit.stats.classification import (
    ConfusionCounts,
    LabelMetrics,
    compute_average_metrics,
    compute_label_metrics,
)
from evalkit.storage.store import Store

if TYPE_CHECKING:
    import pandas as pd

    from evalkit.display.theme import Figure


class Run:
    """The results of running a suite, as returned by `Suite.run` and `ek.load_run`.

    Iterating over a run yields its `Trial` objects, in case order.

    Args:
        record: The run's data.

    Attributes:
        record: The run's metadata, cases and trials, as plain dataclasses.
        id: Id of the run.
        complete: Whether every planned trial has finished.
        trials: DataFrame with one row per case and repetition.
        scores: DataFrame with one row per trial and score.
        cases: DataFrame of the cases that were run.
        totals: The run's counts, pass rate, costs and latencies, as a dict.
        pass_rate: Fraction of the cases that passed.

    Examples:
        >>> cases = [{"input": "a", "expected": "A"}, {"input": "b", "expected": "C"}]
        >>> run = ek.Suite(cases, lambda input: input.upper(), [ek.exact()]).run()
        >>> run.pass_rate
        0.5
        >>> run.trials[["input", "output", "status"]]
          input output status
        0     a      A   pass
        1     b      B   fail
    """

    def __init__(self, record: RunRecord) -> None:
        self.record = record

    @property
    def id(self) -> str:
        """The run's id, which `ek.load_run` and the `resume` option accept."""
        return self.record.id

    @property
    def complete(self) -> bool:
        """Whether every planned trial has finished. A trial that errored counts as finished."""
        return self.record.complete

    @property
    def trials(self) -> pd.DataFrame:
        """One row per case and repetition, in case order. `Trial` describes the columns."""
        return frames.build_trials_frame(self.record.trials)

    @property
    def scores(self) -> pd.DataFrame:
        """One row per trial and score, with its `scorer`, `value`, `passed` and `reason`."""
        return frames.build_scores_frame(self.record.trials)

    @property
    def cases(self) -> pd.DataFrame:
        """One row per case that was selected for the run."""
        return build_cases_frame(self.record.cases, self.record.dir)

    @property
    def totals(self) -> dict[str, Any]:
        """The run's id, counts, pass rate, costs, tokens and latencies, as JSON-ready data."""
        record = self.record
        return {
            "run_id": record.id,
            "suite": record.suite,
            "variant": record.variant,
            "complete": record.complete,
            **compute_run_totals(record),
        }

    @property
    def pass_rate(self) -> float | None:
        """The fraction of cases that passed, or None if no trial has finished.

        Cases that errored count in the denominator.
        """
        return self.totals["pass_rate"]  # type: ignore[no-any-return]

    def summary(self, by: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Compute the pass rate, cost, tokens and latency, overall or per group of cases.

        Args:
            by: A case column to group by, or several. "variant" and "suite" are also accepted.
                A case with a list value, such as tags, counts once under each item. A column that
                has the name of a statistic is prefixed, as in `by_n`. Default: a single group.

        Returns:
            One row per group: the `by` columns, the case counts `n`, `passed`, `failed` and
            `errors`, `pass_rate` with its 95% Wilson interval `low` and `high`, the total costs,
            and the per-trial p50 and p95 of cost, tokens and latency.

        Raises:
            ConfigError: If no case has a column named in `by`.

        Examples:
            >>> cases = [
            ...     {"input": "a", "expected": "A", "category": "letters"},
            ...     {"input": "1", "expected": "one", "category": "digits"},
            ... ]
            >>> run = ek.Suite(cases, lambda input: input.upper(), [ek.exact()]).run()
            >>> run.summary(by="category")[["category", "n", "pass_rate"]]
              category  n  pass_rate
            0   digits  1        0.0
            1  letters  1        1.0
        """
        return frames.build_summary_frame(self.record, by)

    def classification(self, field: str | None = None) -> pd.DataFrame:
        """Compute classification metrics, treating each trial's output as a predicted label.

        An error, or an output that is not a label, lowers the recall of the expected label.

        Args:
            field: Field of a structured output that holds the label, which is compared with the
                `expected_<field>` column. Default: the labels in `expected`, `expected_category`,
                or else the first `expected_<field>` column that a scorer reads.

        Returns:
            The `precision`, `recall`, `f1` and `support` of each `label`, followed by their macro
            and weighted averages.

        Raises:
            ConfigError: If the cases have no expected labels, or none for `field`.
        """
        rows = compute_label_metrics(self._compute_confusion(field))
        return frames.build_typed_frame(LabelMetrics._fields, rows + compute_average_metrics(rows))

    def _compute_confusion(self, field: str | None) -> ConfusionCounts:
        """Count the trials by their pair of expected and predicted labels."""
        record = self.record
        if field:
            validate_label_field(record, field)
        return ClassLabels(record.cases, record.setup, field).compute_confusion(record.trials)

    def plot(self, kind: str = "categories", *, field: str | None = None) -> Figure:
        """Create a chart of the run.

        Args:
            kind: "categories", "confusion", "scores", "cost", "latency" or "flakiness".
            field: For "confusion", the field that holds the label, as in `classification`.

        Returns:
            A Plotly figure.

        Raises:
            ConfigError: If `kind` is unknown, or if it is "confusion" and the cases have no
                expected labels or more than 200 distinct ones.
        """
        from evalkit.display import charts

        return charts.plot_by_kind(
            kind,
            categories=lambda: charts.pass_rates(self.summary(by="category")),
            confusion=lambda: charts.confusion(
                frames.build_confusion_frame(self._compute_confusion(field))
            ),
            scores=lambda: charts.scores(self.scores),
            cost=lambda: charts.cost(self.trials),
            latency=lambda: charts.latency(self.trials),
            flakiness=lambda: charts.flakiness(self.trials),
        )

    @document_options(ReportOptions)
    def report(self, dir: str | Path = "reports", **options: Unpack[ReportOptions]) -> Path:
        """Write an HTML report, together with its executed notebook and its data file.

        Args:
            dir: The output directory.
            **options: The report options below.

        Returns:
            The path of the HTML file.

        Raises:
            ReportError: If an option or the template is invalid, or the notebook fails.
        """
        return write_report(build_report_data(self.record), dir, **options)

    def to_dict(self) -> dict[str, Any]:
        """Convert the run to JSON-serializable data.

        Returns:
            The keys of `totals`, and `results`, which lists `Trial.to_dict()` of each trial.
        """
        return self.totals | {"results": [trial.to_dict() for trial in self.record.trials]}

    def export(self, path: str | Path) -> None:
        """Write one row per trial, with the expected values and each score's columns, to a file.

        Args:
            path: The output file. Its suffix selects CSV, TSV, xlsx, Parquet, JSON Lines or JSON.

        Raises:
            DataError: If the format is unsupported or the file cannot be written.
        """
        write_table(frames.build_wide_frame(self.record), Path(path))

    @document_options(ExecutionOptions, unsupported=UNSUPPORTED_RESCORE_OPTIONS)
    def rescore(
        self, scorers: ScorerLike | Iterable[ScorerLike], **options: Unpack[ExecutionOptions]
    ) -> Run:
        """Score this run's outputs with other scorers, without executing the task again.

        Args:
            scorers: One scorer or function, or several. They replace the run's scorers.
            **options: The execution options below.

        Returns:
            A new stored run. This run is unchanged.

        Raises:
            ConfigError: If this run is incomplete, or a scorer or option is invalid.
            RunStopped: If the budget runs out, or a judge's provider rejects the credentials.
        """
        runner = Launcher.create_rescore_runner(self.record, scorers, cast(RunOptions, options))
        return Run(runner.run())

    def agreement(self, scorer: str | None = None) -> Agreement:
        """Compare a scorer's verdicts with the suite's saved labels.

        Args:
            scorer: Name of the scorer. Default: the only scorer that has labels.

        Returns:
            The agreement statistics, and the pass rate corrected for the scorer's errors.

        Raises:
            ConfigError: If the scorer is unknown or ambiguous, or has no labels.
        """
        return compute_run_agreement(self.record, scorer)

    def export_labels(
        self, path: str | Path, scorer: str | None = None, *, size: int | None = None
    ) -> int:
        """Write a sample of the outputs, without the scorer's verdicts, to a file for labelling.

        Args:
            path: The spreadsheet to create, such as a CSV or xlsx file.
            scorer: Name of the scorer to collect labels for. Default: the run's only judge or
                only scorer.
            size: Number of outputs. Default: the sample size of `ek.label`.

        Returns:
            The number of rows written.

        Raises:
            ConfigError: If the scorer is unknown or ambiguous, it gave no verdict, or `size` is
                less than 1.
            DataError: If `path` already exists or cannot be written.
        """
        return export_labels(self.record, path, scorer, size=size)

    def import_labels(
        self, path: str | Path, scorer: str | None = None, *, labeller: str | None = None
    ) -> int:
        """Save the filled rows of a spreadsheet as labels. If any row is invalid, none is saved.

        Args:
            path: The spreadsheet, usually one that `export_labels` wrote.
            scorer: Name of the scorer. Default: the one that the file was exported for.
            labeller: The labeller of rows that name none. Default: git's `user.name`, or else the
                login name.

        Returns:
            The number of labels saved.

        Raises:
            ConfigError: If the scorer is unknown or ambiguous.
            DataError: If the file cannot be read, a row is invalid, or no row is filled in.
        """
        return import_labels(self.record, path, scorer, labeller)

    def __iter__(self) -> Iterator[Trial]:
        return iter(self.record.trials)

    def __repr__(self) -> str:
        counts = "{passed} of {cases} cases passed, {errors} errored".format(**self.totals)
        suffix = "" if self.complete else ", incomplete"
        return f"<Run {self.id} of {self.record.suite}: {counts}{suffix}>"

    def _repr_html_(self) -> str:
        return Summary(self.record)._repr_html_()


def load_run(id: str) -> Run:
    """Load a run from the store.

    Args:
        id: The run's id. A UUID can be shortened to a unique prefix of at least 4 characters.

    Returns:
        The run. If it is unfinished, it has the trials saved so far.

    Raises:
        StoreError: If no run or several runs match `id`, or the store cannot be read.
    """
    with Store() as store:
        return Run(store.load_run(id))


class RunHandle:
    """A run in a background thread, as returned by `Suite.start`. All members are thread-safe.

    Args:
        runner: The runner, which is started immediately.

    Attributes:
        id: Id of the run.
        total: Number of trials that the run has when it is complete.
        completed: Number of trials saved so far.
        done: Whether the run has ended.
        outage_message: Description of the provider outage that the run is waiting on, if any.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._future: Future[Run] = Future()
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=[self._execute_run], name="evalkit-run").start()

    def _execute_run(self) -> None:
        """Run to the end, and resolve the future with the result or the exception."""
        try:
            self._future.set_result(Run(self._runner.run()))
        except BaseException as error:
            self._future.set_exception(error)

    @property
    def id(self) -> str:
        """The run's id."""
        return self._runner.record.id

    @property
    def total(self) -> int:
        """The number of trials that the run has when it is complete."""
        return self._runner.total_count

    @property
    def completed(self) -> int:
        """The number of trials saved so far."""
        return self._runner.completed_count

    @property
    def done(self) -> bool:
        """Whether the run has ended, by completing, being cancelled or raising."""
        return self._future.done()

    @property
    def outage_message(self) -> str | None:
        """A description of the provider outage that the run is waiting on, if any."""
        outage = self._runner.outage_status
        return str(outage) if outage else None

    def partial(self) -> Run:
        """Return the results so far, without waiting.

        Returns:
            A snapshot of the run, with the trials that have been saved.
        """
        return Run(replace(self._runner.record, trials=self._runner.trials))

    def cancel(self) -> None:
        """Stop the run. `result` then returns the incomplete run, which can be resumed."""
        self._runner.cancel()

    def result(self, timeout: float | None = None) -> Run:
        """Wait for the run to end, and re-raise any exception that stopped it.

        Args:
            timeout: Maximum time to wait, in seconds. Default: no limit.

        Returns:
            The run, which is incomplete if it was cancelled.

        Raises:
            TimeoutError: If the run has not ended within `timeout`. It continues running.
            RunStopped: If the run could not continue, for example because of its budget.
        """
        return self._future.result(timeout)

    def __repr__(self) -> str:
        return f"<RunHandle {self.id}: {self.completed} of {self.total} trials>"
