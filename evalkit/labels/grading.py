"""Validating a labeller's answer against the rubric, and converting scores after a rubric change.

A label's verdict is never altered by a later scale or `pass_at`. Its scores are stored with the
scales that were in use, and are compared with the judge's only if those scales are compatible.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from evalkit._utils.text import format_list
from evalkit.errors import ConfigError, format_suggestion
from evalkit.labels.label_file import Label, ScaleBounds, get_utc_timestamp
from evalkit.records.run import ScorerSetup


def resolve_human_verdict(
    scorer: ScorerSetup, passed: bool | None, scores: Mapping[str, float]
) -> bool:
    """Validate a labeller's answer against the rubric, and return whether it is a pass.

    Args:
        scorer: The scorer that defines the rubric.
        passed: The explicit verdict, or None to derive it from `scores`.
        scores: Scores by criterion. With an explicit verdict, some or all may be missing.

    Raises:
        ConfigError: If a criterion or score is not in the rubric, if the answer does not determine
            a verdict, or if the scores contradict `passed`.
    """
    for name, score in scores.items():
        if name not in scorer.criteria:
            raise ConfigError(
                f"There is no criterion {name!r}. {format_suggestion(name, scorer.criteria)}"
            )
        if score not in scorer.criteria[name]:
            scale = ", ".join(map(str, sorted(scorer.criteria[name])))
            raise ConfigError(f"{name} is {score:g}, but must be one of {scale}.")
    unscored = [name for name in scorer.criteria if name not in scores]
    if passed is None and (unscored or scorer.pass_at is None):
        alternative = f", or score {format_list(unscored)}" if unscored else ""
        raise ConfigError(f"Answer pass or fail{alternative}.")
    if not scores or scorer.pass_at is None:
        return bool(passed)

    # Each unscored criterion is assumed to have the score that best supports the verdict.
    select_score = max if passed else min
    total = sum(scores.values()) + sum(select_score(scorer.criteria[name]) for name in unscored)
    is_passing_total = total >= scorer.pass_at
    if passed is not None and passed != is_passing_total:
        verdict = "pass" if passed else "fail"
        qualifier = ""
        if unscored:
            qualifier = "at most " if passed else "at least "
        raise ConfigError(
            f"It is marked {verdict}, but its scores total {qualifier}{total:g} "
            f"and the rubric passes at {scorer.pass_at:g}."
        )
    return is_passing_total


def get_scale_bounds(scorer: ScorerSetup) -> ScaleBounds:
    """Return the lowest and highest score of each criterion."""
    return {name: (min(scale), max(scale)) for name, scale in scorer.criteria.items()}


def convert_to_current_scales(labels: Sequence[Label], scorer: ScorerSetup) -> list[Label]:
    """Convert the labels' scores to `scorer`'s scales, dropping scores that have no equivalent.

    Labels that do not record their scales are assumed to use the current ones. If any such label is
    invalid under the current rubric, the scores of all of them are dropped instead.
    """
    current_scales = get_scale_bounds(scorer)
    unscaled_labels = [label for label in labels if label.criteria and not label.scales]
    is_consistent = all(_is_valid_for_rubric(label, scorer) for label in unscaled_labels)
    default_scales = current_scales if is_consistent else {}
    return [
        _convert_scores(label, label.scales or default_scales, current_scales) for label in labels
    ]


def amend_label(
    label: Label,
    scorer: ScorerSetup,
    passed: bool | None,
    criteria: Mapping[str, int] | None,
    note: str,
) -> Label:
    """Return a copy of `label` with a new answer, note and timestamp.

    If the verdict is unchanged and `criteria` is None or unchanged, the stored scores and scales
    are preserved. Otherwise the answer is validated, and replaces them.
    """
    [converted] = convert_to_current_scales([label], scorer)
    if passed == label.passed and criteria in (None, converted.criteria):
        return replace(label, note=note, at=get_utc_timestamp())
    scores = criteria or {}
    return replace(
        label,
        passed=resolve_human_verdict(scorer, passed, scores),
        criteria={name: int(score) for name, score in scores.items()},
        scales=get_scale_bounds(scorer),
        note=note,
        at=get_utc_timestamp(),
    )


def _is_valid_for_rubric(label: Label, scorer: ScorerSetup) -> bool:
    """Return whether `scorer`'s rubric accepts the label's answer, ignoring removed criteria."""
    scores = {name: score for name, score in label.criteria.items() if name in scorer.criteria}
    try:
        resolve_human_verdict(scorer, label.passed, scores)
    except ConfigError:
        return False
    return True


def _convert_scores(label: Label, old_scales: ScaleBounds, new_scales: ScaleBounds) -> Label:
    """Shift each score onto its new scale, so that 2 on 0-2 becomes 3 on 1-3.

    A score is dropped if either scale is missing, or if they differ in length.
    """
    if not label.criteria or old_scales == new_scales:
        return label
    scores = {}
    for name, score in label.criteria.items():
        if name in old_scales and name in new_scales:
            old_min, old_max = old_scales[name]
            new_min, new_max = new_scales[name]
            if old_max - old_min == new_max - new_min:
                scores[name] = score - old_min + new_min
    return replace(label, criteria=scores, scales=dict(new_scales))
