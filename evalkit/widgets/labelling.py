"""The labelling widget: grade a blind sample of a run's outputs, by keyboard."""

from dataclasses import asdict

from evalkit._utils.text import compute_digest, sanitize_text
from evalkit.display.case_view import create_preview_loader
from evalkit.errors import ConfigError
from evalkit.labels.session import LabelCard, LabelSession
from evalkit.results.run import Run
from evalkit.widgets.panel import TRIAL_VIEW_ASSET_STEM, JsonObject, Panel, read_static_files

_MAX_IMAGE_SIDE_PX = 1000  # large enough for the labeller to read what the model read


def label(
    run: Run, scorer: str | None = None, labeller: str | None = None, *, size: int | None = None
) -> "Labelling":
    """Create a widget for grading a random sample of a run's outputs.

    The scorer's verdict on an output is hidden until the labeller has answered. Each label is
    saved immediately to `<suite name>.labels.jsonl` in the suite's directory, where
    `Run.agreement` reads it.

    Args:
        run: The run whose outputs to label.
        scorer: Name of the scorer whose verdicts the labels check. Default: the run's only judge,
            or its only scorer if it has no judge.
        labeller: Name under which the labels are saved. Default: git's `user.name`, or else the
            login name.
        size: Number of outputs in the sample. Default: 10% of the outputs, and at least 20.

    Returns:
        The widget, which opens at the first output that `labeller` has not labelled. A script can
        label through its `session` attribute.

    Raises:
        ConfigError: If `scorer` is unknown, is omitted but ambiguous, or has passed or failed no
            output; or if `size` is less than 1.
        DataError: If the labels file cannot be parsed.

    Examples:
        >>> cases = [{"input": "hi", "expected": "HI"}, {"input": "bye", "expected": "BYE"}]
        >>> run = ek.Suite(cases, str.upper, ek.exact()).run(progress=False)
        >>> widget = ek.label(run, labeller="example")  # in a notebook, display it and press P or F
        >>> card = widget.session.answer(True)
        >>> widget.session.progress.labelled
        1
    """
    return Labelling(LabelSession(run.record, scorer, labeller, size=size))


class Labelling(Panel):
    """The widget that `label` returns.

    Args:
        session: The labelling session to display.

    Attributes:
        session: The session, which holds the sample and saves the labels. A script can use it.
    """

    _esm = read_static_files("dom.js", f"{TRIAL_VIEW_ASSET_STEM}.js", "labelling.js")

    def __init__(self, session: LabelSession) -> None:
        self.session = session
        self._last_answered_card: LabelCard | None = None
        self._load_preview = create_preview_loader(session.dir, _MAX_IMAGE_SIDE_PX)
        super().__init__(
            {
                "save_answer": self._save_answer,
                "save_note": self._save_note,
                "skip": session.skip,
                "back": session.back,
                "undo": self._undo_answer,
            }
        )

    def __repr__(self) -> str:
        progress = self.session.progress
        counts = f"{progress.labelled} of {progress.total}"
        return f"<Labelling {self.session.scorer}: {counts} labelled>"

    def _save_answer(
        self, position: int, passed: bool | None, criteria: dict[str, int], note: str | None
    ) -> None:
        """Label the output at `position`, and advance. A `note` of None keeps the existing one."""
        self._require_current_position(position, "answer")
        self._last_answered_card = self.session.answer(passed, criteria, note and note.strip())

    def _save_note(self, position: int, text: str) -> None:
        """Set the note of the output at `position`, without advancing."""
        self._require_current_position(position, "note")
        self.session.note(text.strip())

    def _require_current_position(self, position: int, input_name: str) -> None:
        """Raise ConfigError unless the browser's `position` is that of the session's output."""
        card = self.session.current
        if card is None or card.position != position:
            raise ConfigError(
                f"The {input_name} for output {position} was not saved: "
                "another view or cell changed the current output."
            )

    def _undo_answer(self) -> None:
        """Revert the last saved answer or note, or raise ConfigError if there is none."""
        if not self.session.undo():
            raise ConfigError("There is nothing to undo. Go back to change an earlier answer.")
        self._last_answered_card = None

    def _build_view(self) -> JsonObject:
        card = self.session.current
        feedback_card = card if card and card.label else self._last_answered_card
        return {
            "scorer": self.session.scorer,
            "labeller": self.session.labeller,
            "labels_file_name": self.session.path.name,
            "progress": asdict(self.session.progress),
            "card": card and self._serialize_card(card),
            "card_key": card and self._compute_card_key(card),
            "feedback": _build_feedback(feedback_card),
        }

    def _compute_card_key(self, card: LabelCard) -> str:
        """Compute the key of a card's draft note in the browser, which is the same in any cell."""
        session = self.session
        return compute_digest(
            [session.path, session.scorer, session.labeller, card.case_id, card.output]
        )

    def _serialize_card(self, card: LabelCard) -> JsonObject:
        """Convert a card to JSON, without the scorer's verdict.

        Mappings become lists of pairs, because JavaScript reorders integer-like object keys.
        """
        saved_scores = card.label.criteria if card.label else {}
        criteria = [
            [name, [(score, sanitize_text(anchor)) for score, anchor in sorted(anchors.items())]]
            for name, anchors in card.criteria.items()
        ]
        return {
            "position": card.position,
            "case_id": sanitize_text(card.case_id),
            "input": sanitize_text(card.input),
            "output": sanitize_text(card.output),
            "columns": [(name, sanitize_text(text)) for name, text in card.columns.items()],
            "files": [self._load_preview(reference) for reference in card.files],
            "steps": card.steps,
            "rubric": card.rubric and sanitize_text(card.rubric),
            "criteria": criteria,
            "pass_at": card.pass_at,
            "passed": card.label and card.label.passed,
            "scores": [saved_scores.get(name) for name in card.criteria],
            "note": sanitize_text(card.note),
        }


def _build_feedback(card: LabelCard | None) -> JsonObject | None:
    """Pair an answered card's label with the scorer's verdict. Return None if it is unanswered.

    No other function sends a verdict to the browser, so the labelling stays blind.
    """
    if not (card and card.label and card.verdict):
        return None
    return {
        "position": card.position,
        "label": {"passed": card.label.passed, "criteria": card.label.criteria},
        "verdict": {"passed": card.verdict.passed, "criteria": card.verdict.criteria},
        "reason": sanitize_text(card.verdict.reason),
    }
