"""Pairwise comparison, in which a judge chooses between the outputs of two runs."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalkit.cases import Case
from evalkit.errors import ConfigError
from evalkit.pipeline.context import TrialContext
from evalkit.records.run import ScoringInput, Trial
from evalkit.records.spend import track_spend
from evalkit.results.run import Run
from evalkit.runner.launch import Launcher
from evalkit.runner.options import RunOptions, validate_run_options
from evalkit.runner.plan import Plan
from evalkit.scorers.base import Score, Scorer, ScorerInput, Scores
from evalkit.scorers.judge import Judge, judge
from evalkit.stats.rates import compute_wilson_interval
from evalkit.tasks.recorded import Recorded

if TYPE_CHECKING:
    import pandas as pd

_WINNERS_BY_SCORE = {0.0: "a", 0.5: "tie", 1.0: "b"}


@dataclass(frozen=True, repr=False)
class PairwiseResult:
    """A judge's choices between the outputs of runs `a` and `b`.

    Each pair of outputs is judged in both orders, and a run wins a case only if it wins in both.

    Attributes:
        cases: One row per case, with the columns `case_id`, `category`, `winner`, `a_first` and
            `b_first` (the choice in each order), `reason` and `cost_usd`.
        a_wins: Number of cases that `a` won.
        b_wins: Number of cases that `b` won.
        ties: Number of cases that were judged a tie, or whose two orders disagreed.
        errors: Number of cases on which the judge raised an error.
        b_win_rate: `(rate, low, high)`: the fraction of the cases with a winner that `b` won, and
            its 95% Wilson interval. None if no case has a winner.
        consistency: Fraction of the judged cases with the same choice in both orders. None if
            every case errored.
        position_bias: Fraction of the non-tie choices that went to the first output, minus 0.5.
            0 is unbiased, and 0.5 means always the first. None if there is no such choice.
        spent_usd: Cost of the judge's calls, or None if its model has no price.
    """

    cases: pd.DataFrame
    a_wins: int
    b_wins: int
    ties: int
    errors: int
    b_win_rate: tuple[float, float, float] | None
    consistency: float | None
    position_bias: float | None
    spent_usd: float | None = None

    def __repr__(self) -> str:
        wins = f"a wins {self.a_wins}, b wins {self.b_wins}"
        bias = "" if self.position_bias is None else f", position bias {self.position_bias:+.2f}"
        return f"<Pairwise: {wins}, ties {self.ties}, errors {self.errors}{bias}>"


def pairwise(a: Run, b: Run, rubric: str | Path | Judge, **options: Any) -> PairwiseResult:
    """Have a judge choose the better output of two runs, on each case that they share.

    The first repetition of each case is judged twice, once in each order.

    Args:
        a: The first run.
        b: The second run.
        rubric: The text or file that describes a better output, or a judge from `ek.judge`.
        **options: Options of `ek.judge`, such as `model`, unless `rubric` is already a judge.
            Also options of `Suite.run`, such as `budget_usd` and `only`, except for `id`, `resume`
            and `repetitions`.

    Returns:
        The number of wins of each run, the judge's position bias, and each case's choices.

    Raises:
        ConfigError: If an option is invalid, the judge has `transcript=True`, or no case has an
            output in both runs.
        RunStopped: If the budget runs out, or the judge's provider rejects the credentials.
    """
    run_option_names = RunOptions.__optional_keys__ & options.keys()
    run_options: Any = {name: options.pop(name) for name in run_option_names}
    validate_run_options(run_options, unsupported=["id", "resume", "repetitions"])
    if isinstance(rubric, Judge) and options:
        raise ConfigError(f"rubric is already a judge, so pass {min(options)} to ek.judge instead.")
    pair_judge = rubric if isinstance(rubric, Judge) else judge(rubric, **options)
    if pair_judge.reads_transcript:
        raise ConfigError("pairwise compares outputs, so its judge cannot have transcript=True.")

    a_trials, b_trials = _index_first_trials(a), _index_first_trials(b)
    cases = [case for case in b.record.cases if case["id"] in a_trials and case["id"] in b_trials]
    if not cases:
        raise ConfigError("The two runs have no case with an output in common.")
    plan = Plan(b.record.suite, Path(b.record.dir), cases, Recorded())
    plan = plan.with_scorers(pair_judge, require_listed=False)
    launcher = Launcher(plan, run_options)
    b_outputs = [
        ScoringInput(case, b_trials[case["id"]].output or "") for case in launcher.plan.cases
    ]
    with track_spend("pairwise") as spend:
        trials = launcher.score_outputs(_PairwiseScorer(plan.judges[0], a_trials), b_outputs).trials
    result = _summarize_choices([_build_case_row(trial) for trial in trials])
    return replace(result, spent_usd=spend.usd)


def _index_first_trials(run: Run) -> dict[str, Trial]:
    """Return the first repetition of each case, by case id, if it has an output that was scored."""
    return {trial.case_id: trial for trial in run if trial.repetition == 1 and trial.scores}


class _PairwiseScorer(Scorer):
    """Scores an output of run `b` against run `a`'s output for the same case, in both orders.

    The scores `a_first` and `b_first` are 1 if `b` is better, 0 if `a` is, and 0.5 for a tie.
    """

    name = "pairwise"

    def __init__(self, pair_judge: Judge, a_trials: dict[str, Trial]) -> None:
        self._judge = pair_judge
        self._a_trials = a_trials

    def is_applicable(self, case: Case) -> bool:
        return self._judge.is_applicable(case)

    def compute_fingerprint(self) -> str:
        return self._judge.compute_fingerprint()

    async def score(self, answer: ScorerInput, case: Case, context: TrialContext) -> Scores:
        a_trial = self._a_trials[case["id"]]
        a_text, b_text = a_trial.output or "", answer.text
        scores = {}
        for order, first, second in (("a_first", a_text, b_text), ("b_first", b_text, a_text)):
            choice = await self._judge.compare_outputs(case, a_trial.input, first, second, context)
            first_score = {"first": 1.0, "tie": 0.5, "second": 0.0}[choice["better"]]
            b_score = first_score if order == "b_first" else 1 - first_score
            scores[order] = Score(b_score, reason=choice["explanation"])
        return scores


def _build_case_row(trial: Trial) -> dict[str, Any]:
    """Convert a trial that `_PairwiseScorer` scored to a row of `PairwiseResult.cases`."""
    choices = {
        row.scorer: _WINNERS_BY_SCORE[row.value] for row in trial.scores if row.value is not None
    }
    a_first, b_first = choices.get("a_first"), choices.get("b_first")
    winner = a_first if a_first == b_first else "tie"
    return {
        "case_id": trial.case_id,
        "category": trial.category,
        "winner": "error" if trial.error else winner,
        "a_first": a_first,
        "b_first": b_first,
        "reason": trial.error or trial.scores[0].reason,
        "cost_usd": trial.judge_cost_usd,
    }


def _summarize_choices(rows: list[dict[str, Any]]) -> PairwiseResult:
    """Compute the win counts, consistency and position bias from the rows of `_build_case_row`."""
    import pandas as pd

    winner_counts = Counter(row["winner"] for row in rows)
    decided_count = winner_counts["a"] + winner_counts["b"]
    b_win_rate = None
    if decided_count:
        low, high = compute_wilson_interval(winner_counts["b"], decided_count)
        b_win_rate = (winner_counts["b"] / decided_count, low, high)

    judged_rows = [row for row in rows if row["winner"] != "error"]
    consistent_count = sum(row["a_first"] == row["b_first"] for row in judged_rows)
    chose_first = [row["a_first"] == "a" for row in judged_rows if row["a_first"] != "tie"]
    chose_first += [row["b_first"] == "b" for row in judged_rows if row["b_first"] != "tie"]
    return PairwiseResult(
        cases=pd.DataFrame(rows),
        a_wins=winner_counts["a"],
        b_wins=winner_counts["b"],
        ties=winner_counts["tie"],
        errors=winner_counts["error"],
        b_win_rate=b_win_rate,
        consistency=consistent_count / len(judged_rows) if judged_rows else None,
        position_bias=chose_first.count(True) / len(chose_first) - 0.5 if chose_first else None,
    )
