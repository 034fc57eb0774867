"""One labeller's session on a sample: the labelling widget's logic, without the user interface."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from evalkit._utils.transcripts import TranscriptStep, build_transcript_steps
from evalkit.cases.attachment import get_attachment_references
from evalkit.display.case_view import format_case_cells
from evalkit.errors import ConfigError
from evalkit.labels.grading import amend_label, convert_to_current_scales
from evalkit.labels.label_file import (
    Label,
    LabelFile,
    Verdict,
    get_default_labeller,
    get_labels_path,
)
from evalkit.labels.sampling import Population, PopulationItem, Sample
from evalkit.records.run import RunRecord
from evalkit.scorers.rubric import RubricTemplate


@dataclass(frozen=True)
class LabelCard:
    """One output, as it is shown to a labeller.

    Attributes:
        position: Position in the sample, starting at 1.
        case_id: ID of the case.
        input: The input, as text.
        output: The output, as text.
        columns: The other case columns that the scorer reads, except those that the rubric quotes.
        files: The case's attachments, as paths relative to the session's `dir`.
        steps: The conversation, or the tool calls if the scorer reads them.
        rubric: The rubric, rendered from the case, or None if the scorer has none.
        criteria: Each criterion's anchor text by score, rendered from the case.
        pass_at: The minimum total score that passes, if the rubric defines one.
        note: The label's note, or the draft note if there is no label yet.
        label: This labeller's label, or None until they have answered.
        verdict: The scorer's verdict, or None until the labeller has answered.
    """

    position: int
    case_id: str
    input: str
    output: str
    columns: dict[str, str]
    files: list[str]
    steps: list[TranscriptStep]
    rubric: str | None
    criteria: dict[str, dict[int, str]]
    pass_at: float | None
    note: str
    label: Label | None
    verdict: Verdict | None


@dataclass(frozen=True)
class Progress:
    """One labeller's progress through a sample.

    Attributes:
        labelled: Number of outputs that they have labelled.
        skipped: Number of outputs that they skipped in this session and have not labelled since.
        total: Number of outputs in the sample.
        agreed: Number of their labels that agree with the scorer.
        agreement: Their agreement with the scorer, weighted by the sampling. None with no labels.
    """

    labelled: int
    skipped: int
    total: int
    agreed: int
    agreement: float | None


class _UndoEntry(NamedTuple):
    """The index of a changed item, and its label before the change (None if it had none)."""

    item_index: int
    previous_label: Label | None


class LabelSession:
    """A cursor over a sample of a run's outputs, which saves one labeller's answers.

    It starts at the first output that the labeller has not labelled.

    Args:
        run: The run whose outputs are labelled.
        scorer: Name of the scorer. Defaults to the run's only judge, else its only scorer.
        labeller: Name to save labels under. Defaults to git's `user.name`, else the login name.
        size: Number of outputs in the sample. Defaults to 10% of them and at least 20.
        seed: Seed of the sampling order.

    Attributes:
        scorer: Name of the scorer.
        labeller: Name of the labeller.
        dir: The suite's directory.
        path: Path of the label file.

    Raises:
        ConfigError: If the scorer is unknown, ambiguous or gave no verdicts, or `size` is below 1.
        DataError: If the label file is unreadable or invalid.
    """

    def __init__(
        self,
        run: RunRecord,
        scorer: str | None = None,
        labeller: str | None = None,
        *,
        size: int | None = None,
        seed: int = 0,
    ) -> None:
        population = Population(run, scorer)
        self.scorer = population.scorer
        self.labeller = (labeller or "").strip() or get_default_labeller(run.dir)
        self.dir = run.dir
        self._population = population
        self._sample = Sample(population, size, seed)
        self._items = self._sample.items
        self._file = LabelFile(get_labels_path(run.dir, run.suite))
        self.path = self._file.path

        labels = population.filter_applicable_labels(self._file.read_labels())
        # This labeller's labels, by item key.
        self._labels = {label.item: label for label in labels if label.labeller == self.labeller}
        self._initially_labelled_keys = {label.item for label in labels}  # by any labeller
        self._inherited_keys = self._sample.find_inherited_keys(labels)
        self._skipped_keys: set[str] = set()
        self._draft_notes: dict[str, str] = {}  # for outputs that have no label yet
        self._undo_stack: list[_UndoEntry] = []
        self._stratum_trial_counts = {
            stratum: sum(population.items[key].trial_count for key in keys)
            for stratum, keys in population.strata.items()
        }
        self._index = -1
        self._max_visited_index = -1
        self._move_to_next_unlabelled()

    @property
    def current(self) -> LabelCard | None:
        """The output to label, or None when every output has been labelled or skipped."""
        return self._build_card(self._index) if self._index < len(self._items) else None

    @property
    def progress(self) -> Progress:
        """The counts and current agreement of this labeller's labels in this sample."""
        labelled_items = [item for item in self._items if item.key in self._labels]
        agreed_keys = {
            item.key for item in labelled_items if self._labels[item.key].passed == item.stratum
        }
        stratum_rates = []
        stratum_weights = []
        for stratum, trial_count in self._stratum_trial_counts.items():
            if items := [item for item in labelled_items if item.stratum == stratum]:
                agreements = [item.key in agreed_keys for item in items]
                stratum_rates.append(fmean(agreements, [item.trial_count for item in items]))
                stratum_weights.append(trial_count)
        return Progress(
            labelled=len(labelled_items),
            skipped=len(self._skipped_keys.difference(self._labels)),
            total=len(self._items),
            agreed=len(agreed_keys),
            agreement=fmean(stratum_rates, stratum_weights) if labelled_items else None,
        )

    def answer(
        self,
        passed: bool | None = None,
        criteria: Mapping[str, int] | None = None,
        note: str | None = None,
    ) -> LabelCard:
        """Save a label for the current output to disk, and move to the next output.

        Args:
            passed: The verdict. By default it is derived from `criteria`, which must then score
                every criterion.
            criteria: Scores by criterion. By default, a previous answer's scores are preserved if
                the verdict is unchanged.
            note: The note. By default, the previous note or the draft note is preserved.

        Returns:
            The card that was just answered, which now includes the scorer's verdict.

        Raises:
            ConfigError: If the sample is finished, the answer is invalid for the rubric, or the
                label was changed elsewhere after this session loaded it.
            DataError: If the label file cannot be read, locked or written.
        """
        index = self._index
        item = self._get_current_item()
        if note is None:
            note = self._get_note(item)
        previous_label = self._labels.get(item.key)
        if previous_label:
            label = amend_label(previous_label, self._population.setup, passed, criteria, note)
            self._save_label(item, label)
            self._move_forward()
        else:
            inherited_keys = self._list_inherited_keys(item)
            label = self._sample.build_label(
                item, self.labeller, passed, criteria or {}, note, after=inherited_keys
            )
            self._save_label(item, label)
            self._inherited_keys.difference_update(inherited_keys)
            self._move_to_next_unlabelled()
        self._undo_stack.append(_UndoEntry(index, previous_label))
        return self._build_card(index)

    def note(self, text: str) -> None:
        """Set the current output's note, without moving.

        The note is saved immediately if the output has a label, and otherwise with the answer.

        Args:
            text: The note, which replaces any previous one.

        Raises:
            ConfigError: If the sample is finished, or the label was changed elsewhere.
            DataError: If the label file cannot be read, locked or written.
        """
        item = self._get_current_item()
        label = self._labels.get(item.key)
        if label is None:
            self._draft_notes[item.key] = text
        elif text != label.note:
            amended = amend_label(label, self._population.setup, label.passed, None, text)
            self._save_label(item, amended)
            self._undo_stack.append(_UndoEntry(self._index, label))

    def skip(self) -> None:
        """Move forward without answering. The output is shown again in the next session."""
        if self._index < len(self._items):
            self._skipped_keys.add(self._get_current_item().key)
            self._move_forward()

    def back(self) -> None:
        """Move to the previous output, whose answer can then be changed."""
        self._index = max(self._index - 1, 0)

    def undo(self) -> bool:
        """Revert the last saved answer or note, on disk too, and move to its output.

        Returns:
            False if this session has no change to revert, otherwise True.

        Raises:
            ConfigError: If the label was changed elsewhere.
            DataError: If the label file cannot be read, locked or written.
        """
        if not self._undo_stack:
            return False
        index, previous_label = self._undo_stack[-1]
        item = self._items[index]
        reverted_label = self._labels[item.key]
        self._save_label(item, previous_label)
        if previous_label is None:
            self._inherited_keys.update(reverted_label.draw.after)
            self._draft_notes[item.key] = reverted_label.note
        self._undo_stack.pop()
        self._index = index
        return True

    def _get_current_item(self) -> PopulationItem:
        """Return the item at the cursor. Raise `ConfigError` if the sample is finished."""
        if self._index == len(self._items):
            raise ConfigError("The sample is finished. Go back, or open a larger one with size=.")
        return self._items[self._index]

    def _get_note(self, item: PopulationItem) -> str:
        """Return the item's saved note if it has a label, otherwise its draft note or ""."""
        label = self._labels.get(item.key)
        return label.note if label else self._draft_notes.get(item.key, "")

    def _list_inherited_keys(self, item: PopulationItem) -> list[str]:
        """Return `SampleDraw.after` for a new label on `item`.

        These are the outputs that were labelled in another draw, and that the stratum's sampling
        order reaches once `item` is labelled.
        """
        if not self._inherited_keys:
            return []
        completed_keys = self._initially_labelled_keys.union(
            self._labels, self._skipped_keys, [item.key]
        )
        prefix = self._sample.list_completed_prefix(item.stratum, completed_keys)
        return [key for key in prefix if key in self._inherited_keys]

    def _move_forward(self) -> None:
        """Move by one output if the labeller has gone back, else to the next unlabelled one."""
        if self._index < self._max_visited_index:
            self._index += 1
        else:
            self._move_to_next_unlabelled()

    def _move_to_next_unlabelled(self) -> None:
        """Move to the next output that has no label, or past the end if there is none."""
        self._index += 1
        while self._index < len(self._items) and self._items[self._index].key in self._labels:
            self._index += 1
        self._max_visited_index = max(self._max_visited_index, self._index)

    def _save_label(self, item: PopulationItem, label: Label | None) -> None:
        """Write the item's label to the file, or delete it if `label` is None.

        Raises:
            ConfigError: If another session or an import has changed the label. This session then
                adopts the stored label and discards the item's undo history, so a retry succeeds.
        """
        label_key = (label or self._labels[item.key]).unique_key
        with self._file.edit_labels() as stored_labels:
            stored_label = stored_labels.pop(label_key, None)
            if stored_label and self._is_changed_elsewhere(stored_label):
                self._labels[item.key] = stored_label
                self._undo_stack = [
                    entry for entry in self._undo_stack if self._items[entry.item_index] is not item
                ]
                raise ConfigError("That was not saved: your answer was changed elsewhere since.")
            if label:
                stored_labels[label_key] = label
        if label:
            self._labels[item.key] = label
        else:
            del self._labels[item.key]

    def _is_changed_elsewhere(self, stored_label: Label) -> bool:
        """Return whether a label on disk is applicable and differs from this session's copy."""
        cached = self._labels.get(stored_label.item)
        if cached and (cached.at, cached.note) == (stored_label.at, stored_label.note):
            return False
        return bool(self._population.filter_applicable_labels([stored_label]))

    def _build_card(self, index: int) -> LabelCard:
        """Build the card of the item at `index`, hiding the verdict unless it has a label."""
        item = self._items[index]
        case = item.case
        label = self._labels.get(item.key)
        setup = self._population.build_item_setup(item)
        rubric_columns = RubricTemplate(self._population.setup.rubric or "", "The rubric").columns
        extra_columns = [name for name in setup.columns if name not in ("input", *rubric_columns)]
        cells = format_case_cells(case)
        return LabelCard(
            position=index + 1,
            case_id=item.trial.case_id,
            input=item.input,
            output=item.trial.output or "",
            files=get_attachment_references(case),
            steps=build_transcript_steps(self._population.get_visible_transcript(item)),
            columns={name: cells[name] for name in extra_columns if name in cells},
            rubric=setup.rubric,
            criteria=setup.criteria,
            pass_at=setup.pass_at,
            note=self._get_note(item),
            label=convert_to_current_scales([label], setup)[0] if label else None,
            verdict=item.verdict if label else None,
        )
