"""Selection of the cases whose history qualifies them for `must_pass`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from evalkit.gate.baseline import Case, list_read_columns
from evalkit.records.run import RunRecord, Setup, group_by_case


def find_graduating_cases(
    runs: Iterable[RunRecord],
    cases: Sequence[Case],
    setup: Setup,
    *,
    min_runs: int = 5,
    min_versions: int = 2,
) -> list[str]:
    """Return the ids of the cases without `must_pass` that never failed and passed often enough.

    A run counts only for the cases that are unchanged since. A failure of any unchanged scorer
    disqualifies a case, and a pass counts only if the run had all the current scorers. Cached
    trials and rescorings are not new evidence of a pass, and errors are ignored.

    Args:
        runs: The suite's stored runs.
        cases: The current cases.
        setup: The current task and scorers.
        min_runs: Minimum number of runs in which a case passed.
        min_versions: Minimum number of distinct task fingerprints among those runs.
    """
    candidates = {case["id"]: case for case in cases if not case.get("must_pass")}
    columns = list_read_columns(setup)
    versions: dict[str, list[str]] = defaultdict(list)  # the task fingerprint of each passing run
    for run in runs:
        trials_by_case = group_by_case(run.trials)
        unchanged_scorers = setup.scorers.keys() - run.setup.diff_scorers(setup).keys()
        counts_passes = unchanged_scorers == setup.scorers.keys() and run.purpose != "rescore"
        for case in run.cases:
            current = candidates.get(case["id"])
            if not current or any(case.get(column) != current.get(column) for column in columns):
                continue
            trials = trials_by_case.get(case["id"], [])
            scores = (score for trial in trials for score in trial.scores)
            if any(score.passed is False and score.scorer in unchanged_scorers for score in scores):
                del candidates[case["id"]]
            elif counts_passes and any(
                trial.status == "pass" and not trial.cached for trial in trials
            ):
                versions[case["id"]].append(run.setup.fingerprint)
    return [
        case_id
        for case_id in candidates
        if len(versions[case_id]) >= min_runs and len(set(versions[case_id])) >= min_versions
    ]
