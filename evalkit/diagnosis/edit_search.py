"""The search for the edits that broke cases, which reverts edits and runs the cases again."""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import cycle, islice

from evalkit.records.blame import Edit

# Runs one trial per case id with the edits at the given indexes reverted, and returns the id of
# each trial that recovered.
TryRevert = Callable[[Collection[int], Sequence[str]], list[str]]

MIN_RECOVERY_RATE = 0.75  # an edit that recovers this share of its cases needs no confirmation
SAMPLE_SIZE = 8  # the maximum number of cases on which every edit is tried
_MAX_CANDIDATES = 8  # limits the cost of confirmation
_CONFIRMATION_SIZE = 3  # trials per round, both with and without the edit
_MAX_CONFIRMATION_ROUNDS = 4


class EditSearch:
    """Attributes broken cases to edits, and records the results in the edits themselves.

    Args:
        edits: The edits since the baseline.
        case_ids: Ids of the broken cases, in the order in which to try them.
        try_revert: The function that runs trials.
        max_trials: The budget for finding candidates. Only an edit that recovers some of the
            cases, but under `MIN_RECOVERY_RATE` or beside another edit, costs further trials.
    """

    def __init__(
        self, edits: list[Edit], case_ids: list[str], try_revert: TryRevert, max_trials: int
    ) -> None:
        self._edits = edits
        self._case_ids = case_ids
        self._try_revert = try_revert
        self._remaining_trials = max_trials
        # For each edit, whether each case that was tried recovered.
        self._results: list[dict[str, bool]] = [{} for _ in edits]

    def run(self) -> bool:
        """Set `broken_cases` of each cause, and return whether they explain the regression."""
        self._try_suspects(self._bisect_edits())
        cause_indexes = self._select_causes()
        if len(cause_indexes) > 1:  # the budget may have ended before each case had a cause
            for index in cause_indexes:
                self._try_edit(index, self._exclude_recovered(self._case_ids, cause_indexes))
        unattributed_ids = {case_id for results in self._results for case_id in results}
        tried_count = len(unattributed_ids)
        for index in cause_indexes:
            self._edits[index].broken_cases = self._select_recovered(index, unattributed_ids)
            unattributed_ids -= set(self._edits[index].broken_cases)
        return (
            bool(cause_indexes) and len(unattributed_ids) <= (1 - MIN_RECOVERY_RATE) * tried_count
        )

    def _bisect_edits(self) -> list[int]:
        """Halve the edits until the budget has a trial for each, and return their indexes."""
        suspects = list(range(len(self._edits)))
        while len(suspects) > self._remaining_trials > 1:
            sample_size = max(1, self._remaining_trials // (2 * len(suspects).bit_length()))
            sample, middle = self._case_ids[:sample_size], len(suspects) // 2
            self._remaining_trials -= len(sample)
            has_cause = 2 * len(self._try_revert(suspects[:middle], sample)) >= len(sample)
            suspects = suspects[:middle] if has_cause else suspects[middle:]
        return suspects[: self._remaining_trials]

    def _try_suspects(self, suspects: list[int]) -> None:
        """Try every suspect on a sample, and then the other cases in batches that double in size.

        In a batch, the most likely suspect goes first, and each later one gets only the cases that
        have not recovered. So a case usually costs one trial, however many suspects there are.
        """
        start = max(1, min(SAMPLE_SIZE, self._remaining_trials // (2 * len(suspects))))
        for index in suspects:
            self._try_edit(index, self._case_ids[:start])
        while batch := self._case_ids[start : 2 * start]:
            for index in self._sort_by_rank(suspects):
                self._try_edit(
                    index, self._exclude_recovered(batch, suspects)[: self._remaining_trials]
                )
            start *= 2

    def _select_causes(self) -> list[int]:
        """Return the indexes of the causes. Each recovers cases that no earlier one does."""
        cause_indexes: list[int] = []
        ranked_indexes = self._sort_by_rank(range(len(self._edits)))
        for index in ranked_indexes[:_MAX_CANDIDATES]:
            edit = self._edits[index]
            unattributed_ids = self._exclude_recovered(self._case_ids, cause_indexes)
            case_ids = self._select_recovered(index, unattributed_ids)
            is_dominant = (
                index == ranked_indexes[0] and edit.recovered >= MIN_RECOVERY_RATE * edit.tried
            )
            if case_ids and (is_dominant or self._confirm_cause(index, case_ids)):
                cause_indexes.append(index)
        return cause_indexes

    def _confirm_cause(self, index: int, case_ids: list[str]) -> bool:
        """Return whether new trials of `case_ids` recover with the edit reverted, and not without.

        Flaky cases recover under any edit, so this is a sequential test of the difference in
        recoveries. It confirms at 5 of 6 trials, 6 of 9 or 7 of 12, and rejects if the
        difference is under the number of rounds.
        """
        remaining_ids = cycle(case_ids)
        difference = 0
        for round_number in range(1, _MAX_CONFIRMATION_ROUNDS + 1):
            sample = list(islice(remaining_ids, _CONFIRMATION_SIZE))
            difference += len(self._try_revert([index], sample)) - len(self._try_revert([], sample))
            if not round_number <= difference < round_number + 3:
                return difference > round_number
        return False

    def _try_edit(self, index: int, case_ids: list[str]) -> None:
        """Revert one edit, and record the result of each case that it has not been tried on."""
        edit, results = self._edits[index], self._results[index]
        if case_ids := [case_id for case_id in case_ids if case_id not in results]:
            recovered_ids = set(self._try_revert([index], case_ids))
            results.update((case_id, case_id in recovered_ids) for case_id in case_ids)
            edit.tried, edit.recovered = len(results), sum(results.values())
            self._remaining_trials -= len(case_ids)

    def _select_recovered(self, index: int, case_ids: Iterable[str]) -> list[str]:
        """Return, sorted, the `case_ids` that recovered when the edit at `index` was reverted."""
        return sorted(filter(self._results[index].get, case_ids))

    def _exclude_recovered(self, case_ids: list[str], indexes: list[int]) -> list[str]:
        """Return the `case_ids` that none of the edits at `indexes` has recovered."""
        results = [self._results[index] for index in indexes]
        return [key for key in case_ids if not any(result.get(key) for result in results)]

    def _sort_by_rank(self, indexes: Iterable[int]) -> list[int]:
        """Sort edit indexes, the most likely cause first."""
        return sorted(indexes, key=lambda index: compute_rank(self._edits[index]))


def compute_rank(edit: Edit) -> tuple[int, bool, float]:
    """Compute a sort key that puts causes first, and then the edits with most recoveries."""
    # The added failure prevents a single recovery by chance from outranking 19 of 20.
    return -len(edit.broken_cases), not edit.tried, -edit.recovered / (edit.tried + 1)
