"""Attribution of a flaky case to the task's outputs, or to a scorer."""

from collections import defaultdict
from collections.abc import Sequence

from evalkit._utils.text import format_list
from evalkit._utils.transcripts import build_transcript_steps
from evalkit.gate.changes import CaseChange
from evalkit.records.run import Trial


def describe_flakiness(case: CaseChange, trials: Sequence[Trial]) -> str:
    """Return a phrase that says what varied, in `trials` and in the baseline's result of `case`.

    A scorer can read the transcript, so trials have the same output only if their steps match too.
    """
    # For each distinct output and transcript, the verdicts of each score.
    groups: dict[tuple[object, ...], dict[str, set[bool]]] = {}
    for trial in trials:
        if trial.status == "error":
            continue
        steps = build_transcript_steps(trial.transcript)
        steps = [] if steps == [("assistant", trial.output)] else steps
        verdicts = groups.setdefault((trial.output, *steps), defaultdict(set))
        for score in trial.scores:
            if score.passed is not None:
                verdicts[score.scorer].add(score.passed)
    # A baseline has one output, whose verdict is known only for the scores that never failed.
    for name, values in groups.get((case.before_output,), {}).items():
        if name not in case.failed_before:
            values.add(True)
    names = {name for group in groups.values() for name in group if len(group[name]) > 1}
    phrases = []
    if len(groups) > 1 or any(output != case.before_output for output, *_ in groups):
        phrases.append("the outputs differed")
    if names:
        phrases.append(f"{format_list(sorted(names))} graded one output differently")
    return ", and ".join(phrases) or "the output was the same, and the baseline's verdicts varied"
