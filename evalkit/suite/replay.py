"""Replay of a suite against its recording, which shows the cases that a change affects."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path

from evalkit._utils.placeholder_keys import use_placeholder_keys
from evalkit._utils.text import format_count, format_list
from evalkit.cases import Case
from evalkit.gate.baseline import Baseline
from evalkit.gate.recording import MAX_SIZE_MB, get_recording_path, read_recording
from evalkit.records.run import Trial, get_case_category
from evalkit.runner.launch import Launcher
from evalkit.runner.recorder import RecordedTrial, Recorder, Recording

_MAX_LISTED_DIFFERENCES = 3


@dataclass
class Replay:
    """The result of executing the selected cases against their recorded responses.

    Attributes:
        recording: The valid part of the recording, including cases that were not selected.
        unaffected: The recorded trials of the cases whose every replay was identical.
        differences: For each other recorded case, a phrase that names its first difference.
        retested_ids: Ids of the cases that replay, but must run live for a rule to be decided.
        same_output_ids: Ids of the cases whose task reproduced every recorded output.
        trials: The trial that each distinct recorded trial produced.
        disabled_reason: Why no case of the suite can be replayed, if that is so.
    """

    recording: Recording = field(default_factory=dict)
    unaffected: Recording = field(default_factory=dict)
    differences: dict[str, str] = field(default_factory=dict)
    retested_ids: list[str] = field(default_factory=list)
    same_output_ids: frozenset[str] = frozenset()
    trials: dict[RecordedTrial, Trial] = field(default_factory=dict)
    disabled_reason: str | None = None

    def add_differences(self, differences: dict[str, str]) -> None:
        """Mark the cases in `differences` as affected."""
        self.differences |= differences
        for case_id in differences:
            self.unaffected.pop(case_id, None)

    def retest_flaky_must_pass_cases(self, cases: Iterable[Case], baseline: Baseline) -> None:
        """Make each `must_pass` case run live whose baseline has both passes and failures."""
        for case in cases:
            if case.get("must_pass") and case["id"] in self.unaffected:
                result = baseline.cases[case["id"]]
                if 0 < result.passed < result.trials:
                    del self.unaffected[case["id"]]
                    self.retested_ids.append(case["id"])

    def select_trials(self, cases: Iterable[Case], repetitions: int) -> Recording:
        """Select `repetitions` recorded trials of each unaffected case, for a check's run.

        The summary and rules such as `min_metric` read that run. So the rounding error of each
        flaky case is carried to the next, and every category passes as often as it was recorded to.
        """
        selection: Recording = {}
        remainder = Fraction(1, 2)
        for case in sorted(cases, key=get_case_category):
            if trials := self.unaffected.get(case["id"]):
                passed = [trial for trial in trials.values() if trial.passed]
                failed = [trial for trial in trials.values() if not trial.passed]
                expected_pass_count = Fraction(repetitions * len(passed), len(trials))
                pass_count, remainder = divmod(remainder + expected_pass_count, 1)
                selected = list(islice(cycle(passed), pass_count))
                selected += islice(cycle(failed), repetitions - pass_count)
                selection[case["id"]] = dict(enumerate(selected, 1))
        return selection

    def has_varying_request(self, case_id: str) -> bool:
        """Return whether a case's first request differed between its recorded trials."""
        requests = [
            trial.exchanges[0].request for trial in self.recording.get(case_id, {}).values()
        ]
        return any(request != requests[0] for request in requests)

    def summarize_cause(self) -> str:
        """Return a short sentence that names the most common reason for a case to run live."""
        if self.disabled_reason:
            return f"No case was replayed, because {self.disabled_reason}."
        if not self.differences:
            return (
                "A must_pass case is flaky."
                if self.retested_ids
                else "They have no valid recording."
            )
        [(difference, _)] = Counter(sorted(self.differences.values())).most_common(1)
        sentence = f"First difference: {difference}."
        if any(map(self.has_varying_request, self.differences)):
            sentence += (
                " A request differs in every run. Make any date or random value in it fixed."
            )
        return sentence

    def explain_affected_cases(self, affected_ids: list[str]) -> list[str]:
        """Return sentences that say why the cases with `affected_ids` need to run live."""
        ids_by_difference: dict[str, list[str]] = {}
        for case_id, difference in sorted(self.differences.items()):
            ids_by_difference.setdefault(difference, []).append(case_id)
        groups = sorted(ids_by_difference.items(), key=lambda group: -len(group[1]))
        sentences = [
            f"In {format_count(len(ids), 'case')}, the first difference from the recording is "
            f"{difference}: {format_list(ids)}."
            for difference, ids in groups[:_MAX_LISTED_DIFFERENCES]
        ]
        if self.retested_ids:
            sentences.append(f"These must_pass cases are flaky: {format_list(self.retested_ids)}.")
        explained_ids = {*self.differences, *self.retested_ids}
        if self.disabled_reason:
            sentences.append(self.summarize_cause())
        elif ids := [case_id for case_id in affected_ids if case_id not in explained_ids]:
            case_count = format_count(len(ids), "case")
            sentences.append(
                f"No valid recording has a request of {case_count}: {format_list(ids)}."
            )
        return sentences


def replay_recording(launcher: Launcher, baseline_path: Path, baseline: Baseline | None) -> Replay:
    """Execute each distinct recorded trial of the launcher's cases, with no model request."""
    plan = launcher.plan
    if not plan.is_recorded:
        return Replay(disabled_reason="the suite has `record: false`")
    if not plan.can_record:
        return Replay(disabled_reason="evalkit cannot see the task's model requests")
    if baseline is None:
        return Replay()
    recording = read_recording(get_recording_path(baseline_path), baseline)
    if recording is None:
        return Replay(disabled_reason=f"the recording would exceed {MAX_SIZE_MB} MB")
    replay = Replay(recording)
    replay.unaffected = {
        case["id"]: recording[case["id"]] for case in plan.cases if case["id"] in recording
    }
    source = {
        case_id: dict(enumerate(dict.fromkeys(trials.values()), 1))
        for case_id, trials in replay.unaffected.items()
    }
    if source:
        recorder = create_recorder(launcher, source, is_offline=True)
        with use_placeholder_keys(plan.directory):
            trials = launcher.replay_trials(recorder)
        replay.trials = {source[trial.case_id][trial.repetition]: trial for trial in trials}
        replay.same_output_ids = frozenset(source.keys() - recorder.changed_output_ids)
        replay.add_differences(recorder.differences)
    return replay


def create_recorder(launcher: Launcher, source: Recording, is_offline: bool = False) -> Recorder:
    """Create a recorder that knows which scorers the launcher's options leave out."""
    all_names = launcher.full_plan.scorer_names_by_case
    skipped_scorers = {
        name
        for case_id, selected_names in launcher.plan.scorer_names_by_case.items()
        for name in all_names[case_id]
        if name not in selected_names
    }
    return Recorder(source, is_offline, skipped_scorers)
