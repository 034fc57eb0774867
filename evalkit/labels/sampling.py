"""Stratified sampling of a run's outputs for labelling.

An output's position in its stratum is derived from a hash of its content. As a result, two
labellers get the same sample, a larger sample extends a smaller one, and a later run asks again
only about outputs that changed.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from math import ceil
from typing import Any

from evalkit._utils.redaction import redact_data, register_secrets, replace_lone_surrogates
from evalkit._utils.text import compute_digest, format_list, to_text
from evalkit._utils.transcripts import is_conversation
from evalkit.cases.feedback import find_input_column
from evalkit.errors import ConfigError, format_suggestion
from evalkit.labels.agreement import UnscoredTrialCounts
from evalkit.labels.grading import get_scale_bounds, resolve_human_verdict
from evalkit.labels.label_file import (
    Label,
    SampleDraw,
    Verdict,
    filter_suite_labels,
    get_utc_timestamp,
)
from evalkit.records.run import RunRecord, ScorerSetup, Trial
from evalkit.scorers.rubric import RubricTemplate
from evalkit.stats.corrected_rate import compute_label_allocation

MIN_SAMPLE_SIZE = 20  # the lower limit of the default size, which is 10% of the outputs
_BLOCK_SIZE = 10


@dataclass(slots=True)
class PopulationItem:
    """One distinct output of one case.

    Attributes:
        key: The item key, from `compute_item_key`.
        trial: The first trial that produced the output and has a verdict.
        raw_case: The case, not redacted.
        verdict: The scorer's verdict in `trial`. Later repetitions do not change it.
        trial_count: Number of trials that produced the output.
    """

    key: str
    trial: Trial
    raw_case: dict[str, Any]
    verdict: Verdict
    trial_count: int = 0

    @property
    def case(self) -> dict[str, Any]:
        """The case with credentials redacted, which is safe to display and save."""
        return dict(redact_data(self.raw_case))

    @property
    def input_column(self) -> str:
        """The name of the input column. A recorded log may use a name such as `question`."""
        return find_input_column(self.raw_case, self.trial.output)

    @property
    def input(self) -> str:
        """The input, as text."""
        return self.trial.input or to_text(self.case.get(self.input_column))

    @property
    def stratum(self) -> bool:
        """The key of the item's stratum: whether the scorer passed it."""
        return bool(self.verdict.passed)


def compute_item_key(trial: Trial, scorer: ScorerSetup | None = None) -> str:
    """Hash a trial's case ID, input and output, and its transcript if `scorer` reads that."""
    parts: list[Any] = [
        trial.case_id,
        replace_lone_surrogates(trial.input),
        replace_lone_surrogates(trial.output or ""),
    ]
    if scorer and scorer.reads_transcript:
        parts.append(trial.transcript)
    return compute_digest(parts, 16)


def _resolve_scorer_name(run: RunRecord, name: str | None) -> str:
    """Validate a scorer name. For None, return the run's only judge, else its only scorer."""
    scorers = run.setup.scorers
    if name is None:
        candidates = [name for name, scorer in scorers.items() if scorer.model] or list(scorers)
        if len(candidates) != 1:
            raise ConfigError(
                f"Select a scorer with scorer=: this run has {format_list(candidates)}."
            )
        return candidates[0]
    if name not in scorers:
        raise ConfigError(f"This run has no scorer {name!r}. {format_suggestion(name, scorers)}")
    return name


class Population:
    """The distinct outputs that one scorer graded in one run, stratified by its verdict.

    Attributes:
        scorer: Name of the scorer.
        setup: The scorer's recorded configuration.
        label_columns: The case columns that a label stores, in addition to the input column.
        items: The outputs, by item key.
        passed_count: Number of trials that the scorer passed.
        trial_count: Denominator of the pass rate: the trials with a verdict or an error.
        unscored_counts: Counts of the trials that have no verdict.
        strata: Sorted item keys of the scorer's passes (True) and fails (False).
        id: Hash of all item keys.
        stratum_ids: Hash of each stratum's item keys.
    """

    def __init__(self, run: RunRecord, scorer: str | None = None) -> None:
        self.scorer = _resolve_scorer_name(run, scorer)
        register_secrets()
        self.setup = run.setup.scorers[self.scorer]
        self.label_columns = ["id", "category", *run.setup.columns, *self.setup.columns]
        self.items: dict[str, PopulationItem] = {}
        self.passed_count = 0
        self._run = run
        self.unscored_counts = self._add_trials(run)
        self.trial_count = self.unscored_counts.trials
        self.strata: dict[bool, list[str]] = {True: [], False: []}
        for key in sorted(self.items):
            self.strata[self.items[key].stratum].append(key)
        self.id = compute_digest(sorted(self.items), 8)
        self.stratum_ids = {passed: compute_digest(keys, 8) for passed, keys in self.strata.items()}

    def _add_trials(self, run: RunRecord) -> UnscoredTrialCounts:
        """Populate `items` and `passed_count`, and return the counts of trials with no verdict."""
        cases_by_id = {case["id"]: case for case in run.cases}
        unanswered_count = 0
        scorer_error_keys = []
        for trial in run.trials:
            verdict = Verdict.from_score_rows(trial.scores, self.scorer, self.setup)
            if trial.output is None:
                unanswered_count += 1
            elif verdict.passed is not None:
                key = compute_item_key(trial, self.setup)
                if key not in self.items:
                    self.items[key] = PopulationItem(
                        key, trial, cases_by_id[trial.case_id], verdict
                    )
                self.items[key].trial_count += 1
                if verdict.passed:
                    self.passed_count += 1
            elif any(row.scorer == self.scorer and row.value is None for row in trial.scores):
                scorer_error_keys.append(compute_item_key(trial, self.setup))

        unjudged_count = 0
        for key in scorer_error_keys:
            if key in self.items:  # judged in another repetition, so a label covers this trial too
                self.items[key].trial_count += 1
            else:
                unjudged_count += 1
        judged_count = sum(item.trial_count for item in self.items.values())
        return UnscoredTrialCounts(
            trials=unanswered_count + unjudged_count + judged_count,
            unanswered=unanswered_count,
            unjudged=unjudged_count,
            unfinished=run.planned_trial_count - len(run.trials) if run.trials else 0,
        )

    def get_visible_transcript(self, item: PopulationItem) -> list[dict[str, Any]]:
        """Return the item's transcript if the scorer reads it or it is a conversation, else []."""
        transcript = item.trial.transcript
        return transcript if self.setup.reads_transcript or is_conversation(transcript) else []

    def build_item_setup(self, item: PopulationItem) -> ScorerSetup:
        """Return `setup` with its rubric and score anchors rendered from the item's case."""

        def render_template(text: str) -> str:
            return RubricTemplate(text, f"The rubric of {self.scorer}").render(item.case)

        criteria = {
            name: {score: render_template(anchor) for score, anchor in anchors.items()}
            for name, anchors in self.setup.criteria.items()
        }
        rubric = self.setup.rubric and render_template(self.setup.rubric)
        return replace(self.setup, rubric=rubric, criteria=criteria)

    def filter_applicable_labels(self, labels: Iterable[Label]) -> list[Label]:
        """Select the labels of this suite and scorer that are not outdated.

        A label is outdated if this run has its output, but the input or a column that the scorer
        reads, such as `expected`, has changed since it was made.
        """

        def is_current(label: Label) -> bool:
            item = self.items.get(label.item)
            if item is None:
                return True
            return label.matches_case(item.raw_case, [item.input_column, *self.setup.columns])

        scorer_labels = [label for label in labels if label.scorer == self.scorer]
        return list(filter(is_current, filter_suite_labels(self._run, scorer_labels)))


class Sample:
    """A stratified random sample, ordered so that every prefix is also such a sample.

    Args:
        population: The outputs to sample from.
        size: Number of outputs, limited to the size of the population. Defaults to 10% of the
            population and at least `MIN_SAMPLE_SIZE`.
        seed: Seed of the order.

    Attributes:
        population: The outputs that were sampled from.
        items: The sampled outputs, in labelling order.
    """

    def __init__(self, population: Population, size: int | None = None, seed: int = 0) -> None:
        if not population.items:
            raise ConfigError(f"{population.scorer} passed or failed no output in this run.")
        if size is None:
            size = max(ceil(len(population.items) / 10), MIN_SAMPLE_SIZE)
        elif size < 1:
            raise ConfigError(f"size must be at least 1, not {size}.")
        self.population = population
        rng = random.Random(seed)
        # Multiplying by an odd number permutes the 64-bit keys, differently for each seed.
        multiplier = rng.getrandbits(64) | 1
        self._ordered_keys = {
            stratum: sorted(keys, key=lambda key: int(key, 16) * multiplier % 2**64)
            for stratum, keys in population.strata.items()
        }
        self.items = self._interleave_strata(min(size, len(population.items)), rng)
        self._sampled_counts = Counter(item.stratum for item in self.items)

    def _interleave_strata(self, size: int, rng: random.Random) -> list[PopulationItem]:
        """Take `size` items from the two strata, in blocks that have the allocated proportions.

        Each block is shuffled, because a fixed pattern would reveal the scorer's verdicts.
        """
        strata = self.population.strata
        fail_fraction = compute_label_allocation(len(strata[False]), len(strata[True]))
        fail_count = round(_BLOCK_SIZE * fail_fraction)
        block = [False] * fail_count + [True] * (_BLOCK_SIZE - fail_count)
        remaining_keys = {stratum: iter(keys) for stratum, keys in self._ordered_keys.items()}
        items: list[PopulationItem] = []
        while len(items) < size:
            for stratum in sorted(block, key=lambda _: rng.random()):
                if key := next(remaining_keys[stratum], None):
                    items.append(self.population.items[key])
        return items[:size]

    def list_completed_prefix(self, stratum: bool, completed_keys: Container[str]) -> list[str]:
        """List the stratum's keys in sampling order, up to the first not in `completed_keys`."""
        return list(takewhile(completed_keys.__contains__, self._ordered_keys[stratum]))

    def find_inherited_keys(self, labels: Collection[Label]) -> set[str]:
        """Return the labelled item keys that no label yet records as drawn from these strata.

        Those outputs were labelled in another run's sample. A new label lists them in `draw.after`
        to count them as part of this one.
        """
        stratum_ids = self.population.stratum_ids.values()
        drawn_keys = {
            key
            for label in labels
            if label.draw.population == self.population.id and label.draw.stratum in stratum_ids
            for key in (label.item, *label.draw.after)
        }
        return {label.item for label in labels} - drawn_keys

    def build_label(
        self,
        item: PopulationItem,
        labeller: str,
        passed: bool | None,
        criteria: Mapping[str, float],
        note: str = "",
        after: Iterable[str] = (),
    ) -> Label:
        """Validate an answer, and build a label that is usable without the run.

        `after` becomes `SampleDraw.after`. See `resolve_human_verdict` for the validation.
        """
        population = self.population
        stratum_size = len(population.strata[item.stratum])
        stored_columns = {item.input_column, *population.label_columns}
        return Label(
            scorer=population.scorer,
            case_id=item.trial.case_id,
            item=item.key,
            labeller=labeller,
            passed=resolve_human_verdict(population.setup, passed, criteria),
            criteria={name: int(score) for name, score in criteria.items()},
            note=note,
            at=get_utc_timestamp(),
            input=item.input,
            output=item.trial.output or "",
            structured=item.trial.structured,
            category=item.trial.category,
            case={name: value for name, value in item.case.items() if name in stored_columns},
            judge=item.verdict,
            draw=SampleDraw(
                population=population.id,
                stratum=population.stratum_ids[item.stratum],
                size=stratum_size,
                chance=self._sampled_counts[item.stratum] / stratum_size,
                trials=item.trial_count,
                after=list(after),
            ),
            scales=get_scale_bounds(population.setup),
            transcript=population.get_visible_transcript(item),
        )


def compute_inclusion_probabilities(
    sample: Sample | None, labels: list[Label]
) -> dict[str, dict[str, float]]:
    """Compute each labelled output's inclusion probability, by population ID and then item key.

    The probability is the fraction of the output's stratum that was actually labelled, which is
    valid however early the labellers stopped. If the judge's verdicts have changed, an output may
    have been in several strata, and the largest probability is used.

    Args:
        sample: A sample of the current run, if it has outputs. Labels from other runs count toward
            it if they cover a prefix of its order.
        labels: The applicable labels.
    """
    labelled_keys = {label.item for label in labels}
    # Keyed by (population ID, stratum ID, stratum size).
    keys_by_stratum: dict[tuple[str, str, int], set[str]] = defaultdict(set)
    for label in labels:
        draw = label.draw
        keys = keys_by_stratum[draw.population, draw.stratum, draw.size]
        keys.add(label.item)
        keys.update(labelled_keys.intersection(draw.after))
    if sample:
        population = sample.population
        for stratum, stratum_id in population.stratum_ids.items():
            keys = keys_by_stratum[population.id, stratum_id, len(population.strata[stratum])]
            keys.update(sample.list_completed_prefix(stratum, labelled_keys))

    probabilities_by_population: dict[str, dict[str, float]] = {}
    for (population_id, _, stratum_size), keys in sorted(keys_by_stratum.items()):
        probabilities = probabilities_by_population.setdefault(population_id, {})
        for key in sorted(keys):
            probabilities[key] = max(probabilities.get(key, 0), len(keys) / stratum_size)
    return probabilities_by_population
