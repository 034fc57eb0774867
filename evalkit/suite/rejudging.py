"""Rescoring of a suite's labelled outputs: connects `labels.rejudging` to the runner."""

from evalkit.labels.rejudging import RejudgeResult, rejudge_stale_labels
from evalkit.records.run import RunRecord, ScoringInput
from evalkit.records.spend import track_spend
from evalkit.runner.launch import Launcher
from evalkit.runner.options import RunOptions, validate_run_options
from evalkit.runner.plan import Plan

UNSUPPORTED_REJUDGE_OPTIONS = ("id", "resume", "repetitions", "only")


def rejudge_labels(full_plan: Plan, options: RunOptions) -> RejudgeResult:
    """Score the outputs of stale labels again with the suite's current scorers."""
    validate_run_options(options, unsupported=UNSUPPORTED_REJUDGE_OPTIONS)
    launcher = Launcher(full_plan, options)
    plan = launcher.plan
    cases_by_id = {case["id"]: case for case in full_plan.cases}
    scorers_by_name = {scorer.name: scorer for scorer in plan.scorers}

    def score_outputs(scorer_name: str, outputs: list[ScoringInput]) -> RunRecord:
        # A label stores only the columns that the old rubric read. The case supplies the others.
        scoring_inputs = [
            output._replace(case=cases_by_id.get(output.case["id"], {}) | output.case)
            for output in outputs
        ]
        return launcher.score_outputs(scorers_by_name[scorer_name], scoring_inputs)

    empty_run = RunRecord(
        "", plan.name, plan.variant, plan.setup, full_plan.cases, dir=str(plan.directory)
    )
    with track_spend("rejudge") as spend:
        result = rejudge_stale_labels(empty_run, score_outputs)
    result.spent_usd = spend.usd
    return result
