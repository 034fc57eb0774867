"""The label record and its file: sorted, self-contained JSON lines that git can merge."""

import getpass
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from evalkit._utils import files
from evalkit._utils.redaction import redact_data, register_secrets
from evalkit._utils.text import compute_digest
from evalkit.errors import DataError
from evalkit.records.run import RunRecord, ScoreRow, ScorerSetup
from evalkit.storage.versioned_format import VersionedFormat, encode_json_lines

LabelKey = tuple[str, str, str, str, str]  # see `Label.unique_key`
ScaleBounds = dict[str, tuple[int, int]]  # the lowest and highest score, by criterion

LABEL_FORMAT = VersionedFormat(
    1, DataError, merge_conflict_hint="Delete the conflict markers and keep both sides' lines."
)
DEFAULT_SUITE_NAME = "suite"  # for a suite that has neither a name nor a cases file


@dataclass(frozen=True)
class Verdict:
    """The result of one version of a scorer on one output.

    Attributes:
        fingerprint: Fingerprint of the scorer version.
        passed: Whether the output passed, or None if the scorer gave no verdict.
        value: The numeric score, if any.
        reason: The scorer's explanation.
        criteria: Scores by criterion.
        at: UTC timestamp of the rejudging, or "" if the output was never rejudged.
        files: Hashes of the scorer's project files. See `ScorerSetup.files`.
    """

    fingerprint: str
    passed: bool | None
    value: float | None = None
    reason: str = ""
    criteria: dict[str, float] = field(default_factory=dict)
    at: str = ""
    files: dict[str, str] = field(default_factory=dict)

    def is_current(self, setup: ScorerSetup) -> bool:
        """Return whether the verdict comes from the version of the scorer that `setup` records."""
        return self.fingerprint == setup.fingerprint and not setup.find_changed_files(self.files)

    @classmethod
    def from_score_rows(cls, rows: list[ScoreRow], scorer: str, setup: ScorerSetup) -> "Verdict":
        """Extract the verdict of `scorer` from a trial's scores."""
        total_row = None
        criteria = {}
        prefix = f"{scorer}."
        for row in rows:
            if row.scorer == scorer:
                total_row = row
            elif row.scorer.startswith(prefix) and row.value is not None:
                criteria[row.scorer.removeprefix(prefix)] = row.value
        if total_row is None:
            return cls(setup.fingerprint, passed=None, criteria=criteria)
        passed, value, reason = total_row.passed, total_row.value, total_row.reason
        return cls(setup.fingerprint, passed, value, reason, criteria, files=setup.files)


@dataclass(frozen=True)
class SampleDraw:
    """How an output was sampled, which determines its label's weight.

    Attributes:
        population: Hash of all the run's outputs.
        stratum: Hash of the outputs that received the same verdict as this one.
        size: Number of outputs in the stratum.
        chance: Inclusion probability of the output, had the whole sample been labelled.
        trials: Number of trials that produced this exact output.
        after: Keys of outputs that precede this one in the sampling order, and were not asked about
            because they already had a label from another draw.
    """

    population: str
    stratum: str
    size: int
    chance: float
    trials: int
    after: list[str]


@dataclass(frozen=True)
class Label:
    """One labeller's grade of one output, under one scorer's rubric.

    Attributes:
        scorer: Name of the scorer.
        case_id: ID of the case.
        item: The item key: a hash of the case ID, the input and the output, and of the transcript
            if the scorer reads it.
        labeller: Name of the labeller.
        passed: The labeller's verdict.
        criteria: The labeller's scores, by criterion.
        note: The labeller's note.
        at: UTC timestamp of the answer.
        input: The input, as text.
        output: The output, as text.
        structured: Whether `output` is JSON that encodes a structured value.
        category: Category of the case.
        case: The case's ID, input and category, and the columns that the task and scorer read.
        judge: The scorer's verdict on the output.
        draw: How the output was sampled.
        scales: Each criterion's lowest and highest score when the answer was given. Empty if they
            are unknown.
        transcript: The transcript, if the labeller was shown it.
    """

    scorer: str
    case_id: str
    item: str
    labeller: str
    passed: bool
    criteria: dict[str, int]
    note: str
    at: str
    input: str
    output: str
    structured: bool
    category: str
    case: dict[str, Any]
    judge: Verdict
    draw: SampleDraw
    scales: ScaleBounds = field(default_factory=dict)
    transcript: list[dict[str, Any]] = field(default_factory=list)

    @property
    def unique_key(self) -> LabelKey:
        """The file's sort key. A label replaces an older one that has the same key."""
        # `input` is included because `item` omits an input whose column has another name.
        return self.scorer, self.case_id, self.item, self.labeller, self.input

    def matches_case(self, case: Mapping[str, Any], columns: Iterable[str]) -> bool:
        """Return whether `case` is unchanged in those of `columns` that the label stores.

        Stored values are redacted, so values that differ are compared again after redaction.
        """
        return all(
            self.case[name] == case.get(name)
            or compute_digest(redact_data(self.case[name]))
            == compute_digest(redact_data(case.get(name)))
            for name in columns
            if name in self.case
        )


def get_labels_path(directory: str | Path, suite_name: str) -> Path:
    """Return the path of a suite's label file."""
    return Path(directory) / f"{files.to_safe_file_stem(suite_name)}.labels.jsonl"


def load_suite_labels(run: RunRecord) -> list[Label]:
    """Load every label of the run's suite, including those made on other runs."""
    return filter_suite_labels(run, LabelFile(get_labels_path(run.dir, run.suite)).read_labels())


def filter_suite_labels(run: RunRecord, labels: list[Label]) -> list[Label]:
    """Select the labels that belong to the run's suite.

    A named suite has its own file, so all labels are returned. Unnamed suites share a file, so
    labels are matched by case ID and input. For a run of a subset of the cases, the result is every
    label that was sampled from the same population as a matching label.
    """
    if run.suite != DEFAULT_SUITE_NAME or not labels:
        return labels
    register_secrets()
    cases_by_id = {case["id"]: case for case in run.cases}

    def matches_run(label: Label) -> bool:
        case = cases_by_id.get(label.case_id)
        input_columns = ["input"] if "input" in label.case else label.case.keys() - {"category"}
        return case is not None and label.matches_case(case, input_columns)

    matching_labels = [label for label in labels if matches_run(label)]
    if not run.is_subset:
        return matching_labels
    population_ids = {label.draw.population for label in matching_labels}
    return [label for label in labels if label.draw.population in population_ids]


def get_utc_timestamp() -> str:
    """Return the current UTC time as fixed-width ISO 8601 text, which sorts chronologically."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


def get_default_labeller(directory: str | Path) -> str:
    """Return git's `user.name` in `directory`, or the login name if that is unavailable."""
    with suppress(OSError):
        result = subprocess.run(
            ["git", "-C", directory, "config", "user.name"], capture_output=True
        )
        if name := result.stdout.decode(errors="replace").strip():
            return name
    return getpass.getuser()


class LabelFile:
    """A reader and editor of one label file.

    The widget saves after every answer, so lines are cached and only changed ones are parsed or
    encoded again.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._content = b""
        self._labels: dict[LabelKey, Label] = {}
        self._lines: dict[LabelKey, bytes] = {}

    def read_labels(self) -> list[Label]:
        """Read the labels on disk. Of two with the same key, as after a merge, the newer is used.

        Raises:
            DataError: If the file exists but is unreadable or invalid.
        """
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            content = b""
        except OSError as error:
            raise DataError(f"{self.path}: could not be read: {error.strerror}.") from error
        if content != self._content:
            cached_labels = {line: self._labels[key] for key, line in self._lines.items()}
            entries = [
                (cached_labels.get(line) or _parse_label(line, f"{self.path}, line {number}"), line)
                for number, line in enumerate(content.splitlines(), 1)
                if line.strip()
            ]
            # Oldest first, so that the newest duplicate overwrites the others.
            entries.sort(key=lambda entry: (entry[0].at, entry[0].judge.at, entry[1]))
            self._labels = {label.unique_key: label for label, _ in entries}
            self._lines = {label.unique_key: line for label, line in entries}
            self._content = content
        return list(self._labels.values())

    @contextmanager
    def edit_labels(self) -> Iterator[dict[LabelKey, Label]]:
        """Lock the file, yield its labels as a mutable dict, and write them atomically on exit.

        Nothing is written if the block raises an exception.
        """
        with files.lock_file(self.path):
            self.read_labels()
            labels = self._labels.copy()
            yield labels
            labels = dict(sorted(labels.items()))
            lines = {
                key: self._lines[key] if self._labels.get(key) is label else _encode_label(label)
                for key, label in labels.items()
            }
            content = b"\n".join([*lines.values(), b""])
            if content != self._content:
                with files.replace_atomically(self.path) as temporary_path:
                    temporary_path.write_bytes(content)
            self._content = content
            self._labels = labels
            self._lines = lines


def _encode_label(label: Label) -> bytes:
    """Encode a label as one JSON line, without the line terminator."""
    data = {"version": LABEL_FORMAT.version, **asdict(label)}
    hashes = data["judge"].pop("files")  # the fingerprint already covers the Python modules
    if data_hashes := {name: hashes[name] for name in sorted(hashes) if not name.endswith(".py")}:
        data["judge"]["files"] = data_hashes
    return encode_json_lines(data).rstrip().encode()


def _parse_label(line: bytes, location: str) -> Label:
    """Parse and validate one line. `location` is the file and line number, for error messages."""
    data = LABEL_FORMAT.decode_json(line, location)
    data = LABEL_FORMAT.migrate(data, data.get("version"), location)
    label = LABEL_FORMAT.parse_dataclass(Label, data, location)
    if min(label.draw.size, label.draw.trials) < 1:
        raise LABEL_FORMAT.build_error(location, "draw.size and draw.trials must be at least 1")
    return label
