"""Recording of the trials that one command executes, and their comparison with earlier ones."""

from collections.abc import Collection
from dataclasses import dataclass, field

from evalkit.pipeline.context import TrialContext
from evalkit.pipeline.exchanges import Exchange, ExchangeLog
from evalkit.pipeline.request import TrialState
from evalkit.records.case_results import find_scorer_name
from evalkit.records.run import Trial


@dataclass(frozen=True, eq=False)
class RecordedTrial:
    """What is needed to replay one trial, and to tell whether the replay differs.

    Attributes:
        output: The task's whole output, redacted.
        scores: The value and the verdict of each score, by name.
        exchanges: The model requests of the task, the hooks and the scorers, with their responses.
    """

    output: str | None
    scores: dict[str, list[float | bool | None]]
    exchanges: list[Exchange]

    @property
    def passed(self) -> bool:
        """Whether no score failed the output."""
        return all(verdict is not False for _, verdict in self.scores.values())


# Trials by case id, and then by repetition. Equivalent trials of a case may be one object.
Recording = dict[str, dict[int, RecordedTrial]]


def merge_recordings(older: Recording, newer: Recording) -> Recording:
    """Combine two recordings. Where both have a trial, that of `newer` is used."""
    return {key: older.get(key, {}) | newer.get(key, {}) for key in older | newer}


@dataclass
class Recorder:
    """Records each trial, and answers its requests from the same trial of `source`.

    Attributes:
        source: The earlier trials whose responses are reused.
        is_offline: Whether a request that `source` cannot answer fails instead of being sent.
        skipped_scorers: Names of the scorers that `source` may have, but this command omits.
        recording: The finished trials that can be replayed.
        differences: For each case with a trial that differs from `source`, a phrase that names the
            first difference, such as "the output".
        changed_output_ids: Ids of the cases with a trial whose output differs from `source`.
        reused_response_count: Number of requests that `source` answered.
    """

    source: Recording = field(default_factory=dict)
    is_offline: bool = False
    skipped_scorers: Collection[str] = ()
    recording: Recording = field(default_factory=dict)
    differences: dict[str, str] = field(default_factory=dict)
    changed_output_ids: set[str] = field(default_factory=set)
    reused_response_count: int = 0

    def create_log(self, state: TrialState) -> ExchangeLog:
        """Create the log of a trial that is about to start. One that is repeated reuses nothing."""
        earlier_trial = state.reads_cache and self.source.get(state.case_id, {}).get(
            state.repetition
        )
        return ExchangeLog(list(earlier_trial.exchanges) if earlier_trial else [], self.is_offline)

    def add_trial(self, trial: Trial, context: TrialContext) -> None:
        """Record a finished trial if it can be replayed, and compare it with its source."""
        log = context.state.exchange_log
        assert log
        self.reused_response_count += log.reused_count
        # Values are rounded as in a baseline, since the last digits may differ between machines.
        scores = {
            name: [value and float(f"{value:.6g}"), passed]
            for name, value, passed, _ in trial.scores
        }
        exchanges = [exchange for exchange in log.exchanges if exchange.response]
        recorded_trial = RecordedTrial(trial.output, scores, exchanges)
        # A reply without an exchange is one that the app only reported.
        has_every_call = not context.state.has_unseen_calls and len(context.replies) <= len(
            exchanges
        )
        is_replayable = log.is_replayable and has_every_call and trial.status != "error"
        if exchanges and is_replayable:
            self.recording.setdefault(trial.case_id, {})[trial.repetition] = recorded_trial
        if earlier_trial := self.source.get(trial.case_id, {}).get(trial.repetition):
            if trial.output != earlier_trial.output:
                self.changed_output_ids.add(trial.case_id)
            difference = self._find_difference(earlier_trial, recorded_trial, log)
            if difference or not is_replayable:
                self.differences.setdefault(trial.case_id, difference or "the number of requests")

    def _find_difference(
        self, before: RecordedTrial, after: RecordedTrial, log: ExchangeLog
    ) -> str | None:
        """Name the first difference between a trial and its replay, or return None."""
        if after.output != before.output:
            # A refused request of the task leaves no output. Otherwise the output came first.
            return log.difference if after.output is None and log.difference else "the output"
        if log.difference:
            return log.difference
        for name in sorted(before.scores | after.scores):
            is_skipped = name not in after.scores and find_scorer_name(name, self.skipped_scorers)
            if not is_skipped and before.scores.get(name) != after.scores.get(name):
                return f"the score {name}"
        has_every_score = before.scores.keys() == after.scores.keys()
        return "the number of requests" if log.unused and has_every_score else None
