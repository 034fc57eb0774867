"""Updating the judge verdicts that are stored in labels, after a scorer has changed."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from evalkit._utils.text import format_count, truncate_line
from evalkit.display.markup import render_macro
from evalkit.errors import EvalkitError
from evalkit.labels.agreement import Agreement
from evalkit.labels.judge_agreement import compute_population_agreement
from evalkit.labels.label_file import (
    Label,
    LabelFile,
    Verdict,
    get_labels_path,
    get_utc_timestamp,
    load_suite_labels,
)
from evalkit.labels.sampling import Population
from evalkit.records.run import RunRecord, ScoringInput

# Takes a scorer's name and a list of outputs, and returns a run with one trial per output.
ScoreOutputs = Callable[[str, list[ScoringInput]], RunRecord]


class RejudgeResult(int):
    """The number of outputs that were rejudged. It prints and compares as that integer.

    Attributes:
        before: Each labelled scorer's agreement before rejudging, by name.
        after: Each labelled scorer's agreement after rejudging, by name.
        spent_usd: Cost of the model calls, or None if a model has no price.
    """

    before: dict[str, Agreement]
    after: dict[str, Agreement]
    spent_usd: float | None = None

    @property
    def changes(self) -> list[tuple[str, Agreement, Agreement]]:
        """The name, previous agreement and new agreement of each scorer that was stale."""
        return [
            (name, previous, self.after[name])
            for name, previous in self.before.items()
            if previous.stale and name in self.after
        ]

    def _repr_html_(self) -> str:
        return render_macro("agreement.html", "rejudged", self)


def rejudge_stale_labels(suite: RunRecord, score_outputs: ScoreOutputs) -> RejudgeResult:
    """Rejudge each labelled output whose verdict comes from another version of its scorer.

    Args:
        suite: A record with the suite's cases and scorers. It needs no trials.
        score_outputs: The function that executes a scorer.

    Raises:
        EvalkitError: If a scorer fails on some outputs. Its other verdicts are saved first.
    """
    labels = load_suite_labels(suite)
    scorers = dict(suite.setup.scorers)
    for name, setup in scorers.items():
        paths = {path for label in labels if label.scorer == name for path in label.judge.files}
        scorers[name] = setup.rehash_files(paths, Path(suite.dir))
    suite = replace(suite, setup=replace(suite.setup, scorers=scorers))
    rejudged_count = sum(
        _rejudge_scorer(suite, scorer, labels, score_outputs) for scorer in suite.setup.scorers
    )
    result = RejudgeResult(rejudged_count)
    result.before = _compute_agreement_by_scorer(suite, labels)
    if rejudged_count:
        result.after = _compute_agreement_by_scorer(suite, load_suite_labels(suite))
    else:
        result.after = result.before
    return result


def _compute_agreement_by_scorer(suite: RunRecord, labels: list[Label]) -> dict[str, Agreement]:
    """Compute the agreement of each scorer that has labels."""
    return {
        scorer: agreement
        for scorer in suite.setup.scorers
        if (agreement := compute_population_agreement(Population(suite, scorer), labels))
    }


def _rejudge_scorer(
    suite: RunRecord, scorer: str, labels: list[Label], score_outputs: ScoreOutputs
) -> int:
    """Replace one scorer's stale verdicts in the label file, and return the number of outputs."""
    setup = suite.setup.scorers[scorer]
    stale_labels = {  # one per output, however many people labelled it
        (label.item, label.input): label
        for label in labels
        if label.scorer == scorer and not label.judge.is_current(setup)
    }
    if not stale_labels:
        return 0

    outputs = [
        ScoringInput(label.case, label.output, label.structured, label.transcript)
        for label in stale_labels.values()
    ]
    run = score_outputs(scorer, outputs)
    verdicts = {}
    errors = []
    for (output_key, label), trial in zip(stale_labels.items(), run.trials, strict=True):
        error_rows = [row for row in trial.scores if row.scorer == scorer and row.value is None]
        if error_rows:
            errors.append(f"{label.case_id}: {truncate_line(error_rows[0].reason, 200)}")
        else:
            verdict = Verdict.from_score_rows(trial.scores, scorer, run.setup.scorers[scorer])
            verdicts[output_key] = replace(verdict, at=get_utc_timestamp())

    # Scoring is slow, so the lock is acquired only now. People can keep labelling until then.
    with LabelFile(get_labels_path(suite.dir, suite.suite)).edit_labels() as saved_labels:
        for label_key, label in saved_labels.items():
            output_key = (label.item, label.input)
            if label.scorer == scorer and output_key in verdicts:
                saved_labels[label_key] = replace(label, judge=verdicts[output_key])
    if errors:
        total = format_count(len(stale_labels), "labelled output")
        raise EvalkitError(
            f"{scorer} could not judge {len(errors)} of {total}, and its agreement is still stale. "
            f"The first is case {errors[0]}"
        )
    return len(verdicts)
