"""The results of `Suite.check` and `Suite.accept`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from evalkit._utils.docstrings import document_options
from evalkit._utils.text import format_count, sanitize_text
from evalkit._utils.units import format_percent
from evalkit.diagnosis.blame import run_blame
from evalkit.errors import ConfigError
from evalkit.gate.baseline import Baseline
from evalkit.gate.decision import Decision, RuleOutcome
from evalkit.gate.stored_checks import save_decision
from evalkit.records.blame import Blame
from evalkit.records.frames import build_trials_frame
from evalkit.records.run import (
    DEFAULT_VARIANT,
    RunRecord,
    Setup,
    Trial,
    Vote,
    compute_required_passes,
)
from evalkit.records.spend import track_spend
from evalkit.records.totals import add_extra_spend
from evalkit.reporting.report_data import build_report_data
from evalkit.reporting.report_writer import ReportOptions, write_report
from evalkit.reporting.summary import Summary
from evalkit.results.comparison import Comparison
from evalkit.results.run import Run
from evalkit.runner.launch import Launcher
from evalkit.stats.rates import compute_wilson_interval

if TYPE_CHECKING:
    import pandas as pd

    from evalkit.display.theme import Figure


class Check:
    """The gate's verdict and its evidence, as returned by `Suite.check`.

    A check is truthy only if its verdict is "pass", so `assert suite.check()` works as a test.

    Args:
        decision: The gate's decision.
        launcher: The launcher that ran the check, which `blame` needs to run further trials.

    Attributes:
        verdict: "pass", "regressed", "invalid" or "outdated".
        reasons: Sentences that explain why the check did not pass. Empty for a pass.
        headline: One line that states the verdict and any warnings.
        next_steps: Sentences on what to do next. Empty for a plain pass, or if an error says it.
        notes: The warnings, other changes, and the size of drop that the suite can detect.
        regressed_categories: Names of the categories that failed a rule, sorted.
        affected_case_ids: With `affected=True`, the ids of the cases that could not be replayed
            from the recording. Otherwise None.
        detectable_drop: The smallest uniform drop in the pass rate, as a fraction, that this suite
            would block 80% of the time at its measured noise. None if no drop would, or no rule
            limits it.
        run: The `Run` that was checked.
        comparison: The `Comparison` of the baseline with `run`. None if there is no baseline.
        retries: DataFrame of the extra trials that the gate ran.
        decision: All of the gate's evidence, as plain dataclasses.
    """

    def __init__(self, decision: Decision, launcher: Launcher | None = None) -> None:
        self.decision = decision
        self.verdict = decision.verdict
        self.reasons = decision.reasons
        self.regressed_categories = decision.regressed_categories
        self.affected_case_ids = decision.affected_case_ids
        self.detectable_drop = decision.detectable_drop
        self.run = Run(decision.run)
        self.comparison = Comparison([decision.diff]) if decision.diff else None
        self._launcher = launcher

    @classmethod
    def from_error(cls, suite: str, reason: str, spent_usd: float = 0.0) -> Self:
        """Create the check of a suite that could not be run.

        Args:
            suite: Name of the suite.
            reason: The error message.
            spent_usd: What was spent before the error.

        Returns:
            An "invalid" check, whose run has no trials and an empty id.
        """
        outcome = RuleOutcome("complete", "undecided", reason)
        return cls(Decision(_create_empty_record(suite), [outcome], aside_usd=spent_usd))

    @cached_property
    def summary(self) -> Summary:
        """The content that every output format renders."""
        return Summary.from_decision(self.decision)

    @property
    def headline(self) -> str:
        """One line that states the verdict and any warnings."""
        return self.summary.headline

    @property
    def next_steps(self) -> list[str]:
        """Sentences on what to do next. Empty for a plain pass, or if an error says it."""
        return self.summary.next_steps

    @property
    def notes(self) -> list[str]:
        """The warnings, other changes, and the size of drop that the suite can detect."""
        return self._caveat_sentences + self.summary.notes

    @property
    def retries(self) -> pd.DataFrame:
        """The extra trials run to distinguish change from noise, in the columns of `Run.trials`."""
        return build_trials_frame(self.decision.retries)

    @property
    def _caveat_sentences(self) -> list[str]:
        return [caveat.sentence for caveat in self.summary.caveats]

    def plot(self) -> Figure:
        """Create a chart of each category's pass rate, next to the baseline's if there is one.

        Returns:
            A Plotly figure.
        """
        return (self.comparison or self.run).plot()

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
        return write_report(build_report_data(self.decision.run, self.decision), dir, **options)

    def to_dict(self) -> dict[str, Any]:
        """Convert the check to JSON-serializable data.

        Returns:
            The keys of `Run.totals`, the verdict with its reasons and notes, and the changes from
            the baseline. `spent_usd` includes the gate's extra trials and `blame`.
        """
        decision = self.decision
        diff = decision.diff
        return add_extra_spend(decision.extra_usd, self.run.totals) | {
            "run_id": decision.run.id or None,
            "verdict": self.verdict,
            "headline": self.headline,
            "caveats": self._caveat_sentences,
            "reasons": self.reasons,
            "next_steps": self.next_steps,
            "notes": self.notes,
            "regressed_categories": self.regressed_categories,
            "affected_case_ids": self.affected_case_ids,
            "detectable_drop": self.detectable_drop,
            "broken_cases": [case.case_id for case in self.summary.get_cases_by_standing("broken")],
            "scores": [asdict(row) for row in diff.scores] if diff else [],
            "baseline_pass_rate": diff.overall.before if diff and diff.overall else None,
            "baseline_p50_latency_s": diff.before.p50_latency_s if diff else None,
            "extra_trials": len(decision.retries),
            "blame": asdict(decision.blame) if decision.blame else None,
        }

    def blame(self) -> Blame:
        """Find the prompt edits that caused the regression, by reverting each edit in turn.

        The first call runs the broken cases again, which costs model calls. The result is stored
        with the check, and later calls return it.

        Returns:
            The `causes`, each with its `broken_cases`, all `edits`, and a `summary` of the
            conclusion. `spent_usd` is the cost of the trials.

        Raises:
            ConfigError: If the check has no stored result and was not run in this process.
        """
        decision, launcher = self.decision, self._launcher
        if decision.blame is None:
            if launcher is None:
                message = "Blame needs a check that was run in this process."
                raise ConfigError(" ".join([message, *self.reasons]))
            with track_spend() as spend:
                decision.blame = run_blame(decision, launcher.rerun_cases)
            decision.blame.spent_usd = spend.usd
            decision.aside_usd += spend.priced_usd
            save_decision(decision)
        return decision.blame

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __repr__(self) -> str:
        title = f"<Check of {self.summary.suite}: {self.verdict}>"
        lines = [title, *self.reasons, *self._caveat_sentences, *self.next_steps]
        return sanitize_text("\n".join(dict.fromkeys(lines)))

    def _repr_html_(self) -> str:
        return self.summary._repr_html_()


@dataclass(frozen=True, repr=False)
class AcceptResult:
    """A description of the baseline that `Suite.accept` wrote.

    The case counts cover the entire baseline, even if only some cases were run.

    Attributes:
        path: Path of the baseline file.
        case_count: Number of cases in the baseline.
        passed_count: Number of cases that passed.
        error_count: Number of cases whose trials all errored.
        run: The run that measured the cases. None if no case had to be run.
        extra_trials: Trials executed in addition to `run`, for cases with inconclusive results.
        reused_response_count: Number of model requests that the last check or the recording
            answered.
        notes: Sentences on rounds that could not be run, and on what the recording lacks.
        extra_usd: The spend in addition to `run`, in US dollars.
    """

    path: Path
    case_count: int
    passed_count: int
    error_count: int
    run: Run | None = None
    extra_trials: Sequence[Trial] = ()
    reused_response_count: int = 0
    notes: Sequence[str] = ()
    extra_usd: float = 0.0

    @classmethod
    def from_baseline(
        cls,
        path: Path,
        baseline: Baseline,
        vote: Vote,
        run: RunRecord | None = None,
    ) -> Self:
        """Count the cases of a baseline.

        Args:
            path: Path of the baseline file.
            baseline: The baseline that was written.
            vote: How many of a case's trials must pass for the case to pass.
            run: The run that measured the cases, if there was one.

        Returns:
            The result of `accept`.
        """
        scored_cases = [case for case in baseline.cases.values() if case.trials]
        return cls(
            path=path,
            case_count=len(baseline.cases),
            passed_count=sum(
                case.passed >= compute_required_passes(vote, case.trials) for case in scored_cases
            ),
            error_count=len(baseline.cases) - len(scored_cases),
            run=Run(run) if run else None,
        )

    @property
    def measured_case_count(self) -> int:
        """The number of cases in `run`."""
        return len(self.run.record.cases) if self.run else 0

    def to_dict(self) -> dict[str, Any]:
        """Convert the result to JSON-serializable data.

        Returns:
            The keys of `Run.totals`, with the case counts and pass rate of the entire baseline,
            plus `baseline`, `measured`, `extra_trials` and `reused_responses`. `spent_usd` includes
            the extra trials.
        """
        run = self.run or Run(_create_empty_record(suite=""))
        low, high = compute_wilson_interval(self.passed_count, self.case_count)
        return add_extra_spend(self.extra_usd, run.totals) | {
            "run_id": run.id or None,
            "extra_trials": len(self.extra_trials),
            "reused_responses": self.reused_response_count,
            "baseline": str(self.path),
            "measured": self.measured_case_count,
            "cases": self.case_count,
            "passed": self.passed_count,
            "failed": self.case_count - self.passed_count - self.error_count,
            "errors": self.error_count,
            "pass_rate": self.passed_count / self.case_count,
            "low": low,
            "high": high,
        }

    def __repr__(self) -> str:
        counts = f"{self.passed_count:,} of {format_count(self.case_count, 'case')} passed"
        counts += f", {format_percent(self.passed_count / self.case_count)}"
        if self.error_count:
            counts += f", and {self.error_count:,} errored"
        measured = format_count(self.measured_case_count, "case")
        if self.reused_response_count:
            measured += f", reusing {format_count(self.reused_response_count, 'model response')}"
        return f"The baseline: {counts}. Measured now: {measured}. {' '.join(self.notes)}".rstrip()


def _create_empty_record(suite: str) -> RunRecord:
    """Create a placeholder run with no id, cases or trials."""
    setup = Setup(kind="function", fingerprint="", columns=[], scorers={})
    return RunRecord(id="", suite=suite, variant=DEFAULT_VARIANT, setup=setup, cases=[])
