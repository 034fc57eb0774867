"""Dataclasses that record a run and its trials. Their field names are part of the stored format."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from evalkit._utils.project_files import hash_dependency
from evalkit._utils.redaction import redact_data, redact_text
from evalkit._utils.text import format_list, to_text
from evalkit.cases.attachment import (
    ATTACHMENTS_COLUMN,
    get_attachment_references,
    strip_attachment_digest,
)
from evalkit.pipeline.unattributed_cost import UnattributedCost

Status = Literal["pass", "fail", "error"]
Direction = Literal["higher", "lower"]
Vote = Literal["majority", "all", "any"]
TaskKind = Literal["prompt", "function", "recorded", "http", "command"]
Purpose = Literal["run", "accept", "check", "rescore", "extra"]

DEFAULT_VARIANT = "default"
NO_CATEGORY = "(none)"
NO_VOTE_WARNING = "No scorer gave a pass or a fail, only numbers, so the pass rate says nothing."


class ScoreRow(NamedTuple):
    """One score of one trial.

    Attributes:
        scorer: Name of the scorer, or `scorer.subscore` for one of its subscores.
        value: Numeric score. None if the scorer raised an exception.
        passed: Whether the output passed. None if the score has no pass or fail verdict.
        reason: The scorer's explanation, or the error message if it raised.
    """

    scorer: str
    value: float | None
    passed: bool | None
    reason: str


@dataclass(slots=True)
class Trial:
    """One execution of the task on one case, with its scores.

    Token counts and costs are None when they are unknown, never 0. Costs are in US dollars.

    Attributes:
        run_id: Id of the run that the trial belongs to.
        suite: Name of the suite.
        variant: Name of the suite's variant.
        case_id: Id of the case.
        category: Category of the case, or "(none)".
        repetition: Number of the trial within its case, from 1.
        status: "error" if the task, a hook or a scorer raised, else "fail" if any scorer failed
            the output, else "pass".
        input: The case's input, as text.
        output: The task's output, as JSON text if it is structured. None if there is no output.
        error: Error message, if `status` is "error".
        stop_reason: Why the model ended its last reply.
        model: Id of the model that replied, as the provider reported it.
        latency_s: Duration of the task in seconds, excluding queueing and retry delays.
        input_tokens: The task's input tokens, excluding prompt cache reads and writes.
        output_tokens: The task's output tokens.
        cache_read_tokens: Input tokens read from the provider's prompt cache.
        cache_write_tokens: Input tokens written to the provider's prompt cache.
        cost_usd: Cost of the task's replies when they were generated, even if now cached.
        judge_cost_usd: The same for the replies to scorers and to a simulated user.
        spent_usd: What this run paid for the trial. Cached replies are free.
        cached: Whether all of the task's replies came from the reply cache.
        list_cost_usd: The task's cost before batch and prompt cache discounts.
        saved_usd: What those discounts saved in this run, including on judge calls.
        retries: Number of times that a model request was retried.
        structured: Whether `output` is the JSON encoding of a value other than a string.
        scores: One `ScoreRow` per score and subscore.
        transcript: The conversation turns and tool calls, in order.
        said: The answer that each scorer extracted from the output, by score name.
        expected: The case's columns whose names start with "expected".
        judge_models: Ids of the models that replied to each scorer, and to "simulated user".
    """

    run_id: str
    suite: str
    variant: str
    case_id: str
    category: str
    repetition: int
    status: Status = "error"
    input: str = ""
    output: str | None = None
    error: str | None = None
    stop_reason: str | None = None
    model: str | None = None
    latency_s: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    cost_usd: float | None = None
    judge_cost_usd: float | None = None
    spent_usd: float | None = None
    cached: bool = False
    list_cost_usd: float | None = None
    saved_usd: float = 0.0
    retries: int = 0
    structured: bool = False
    scores: list[ScoreRow] = field(default_factory=list)
    transcript: list[dict[str, Any]] = field(default_factory=list)
    said: dict[str, str] = field(default_factory=dict)
    expected: dict[str, Any] = field(default_factory=dict)
    judge_models: dict[str, list[str]] = field(default_factory=dict)

    @property
    def tokens(self) -> int | None:
        """The task's total token count, including prompt cache reads and writes."""
        if self.input_tokens is None:
            return None
        cache_tokens = (self.cache_read_tokens or 0) + (self.cache_write_tokens or 0)
        return self.input_tokens + cache_tokens + (self.output_tokens or 0)

    def to_dict(self) -> dict[str, Any]:
        """Convert the trial to JSON-serializable data.

        Returns:
            One key per field, except that the columns in `expected` become top-level keys.
        """
        data = {name: getattr(self, name) for name in self.__slots__}
        data["scores"] = [score._asdict() for score in self.scores]
        expected: dict[str, Any] = redact_data(data.pop("expected"))
        return data | expected


class ScoringInput(NamedTuple):
    """An existing output to score outside of the run that produced it.

    Attributes:
        case: The case that the output answers.
        text: The output.
        is_json: Whether `text` is the JSON encoding of a structured output.
        transcript: The conversation turns and tool calls that led to the output.
    """

    case: dict[str, Any]
    text: str
    is_json: bool = False
    transcript: Sequence[dict[str, Any]] = ()


@dataclass(frozen=True)
class ScorerSetup:
    """The properties of a scorer that runs, baselines and labels record.

    Attributes:
        fingerprint: Hash of the scorer's code, options, rubric and judge model.
        columns: The case columns that the scorer reads.
        model: The judge's model. None if the scorer is not a judge.
        rubric: The rubric text shown to a person who labels outputs.
        criteria: For each criterion of the rubric, the description of each score.
        pass_at: Minimum total over the criteria that passes.
        better: Whether higher or lower scores are better. None if that is unknown.
        reads_transcript: Whether the scorer is a judge that is shown the transcript.
        is_function: Whether the scorer is a user's function, whose score range and handling of
            output types are unknown.
        subscores: Names of the subscores. Each is reported as `scorer.subscore`.
        files: Hash of each project file that the scorer imports or reads, by its path relative to
            the suite. The files that it reads are known only after a run.
    """

    fingerprint: str
    columns: list[str]
    model: str | None = None
    rubric: str | None = None
    criteria: dict[str, dict[int, str]] = field(default_factory=dict)
    pass_at: float | None = None
    better: Direction | None = None
    reads_transcript: bool = False
    is_function: bool = False
    subscores: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict, compare=False)

    def find_changed_files(self, recorded: Mapping[str, str]) -> list[str]:
        """Return the files that have different hashes in `files` and in `recorded`."""
        return [name for name, digest in recorded.items() if self.files.get(name, digest) != digest]

    def rehash_files(self, names: Iterable[str], directory: Path) -> "ScorerSetup":
        """Return a copy with the current hashes of those of `names` that `files` lacks."""
        hashes = {name: hash_dependency(name, directory) for name in set(names) - set(self.files)}
        return replace(self, files=self.files | hashes)


@dataclass(frozen=True)
class Setup:
    """The task and scorers that a run or baseline was measured with.

    Attributes:
        kind: Type of the task.
        fingerprint: Hash of the task's prompt, model, options and code.
        columns: The case columns that the task and the setup hook read, excluding the output
            column of a `Recorded` task.
        scorers: The scorers, by name.
        model: The requested model, which may differ from the id that the provider reports.
        prompt: The task's prompt.
        templates: The task's texts other than the prompt, by name.
        simulator: Fingerprint of a conversation's simulated user.
    """

    kind: TaskKind
    fingerprint: str
    columns: list[str]
    scorers: dict[str, ScorerSetup]
    model: str | None = None
    prompt: str | None = None
    templates: dict[str, str] = field(default_factory=dict)
    simulator: str | None = None

    @property
    def is_app(self) -> bool:
        """Whether the task builds its own model requests."""
        return self.kind in ("function", "http", "command")

    @property
    def texts(self) -> dict[str, str]:
        """The prompt and the templates, by name."""
        return self.templates if self.prompt is None else {"prompt": self.prompt} | self.templates

    def rehash_files(self, earlier: "Setup | None", directory: Path) -> "Setup":
        """Return a copy with the current hashes of the files that scorers read in `earlier`."""
        scorers = dict(self.scorers)
        for name, scorer in earlier.scorers.items() if earlier else ():
            if name in scorers:
                scorers[name] = scorers[name].rehash_files(scorer.files, directory)
        return replace(self, scorers=scorers)

    def merge_files(self, other: "Setup") -> "Setup":
        """Return a copy that also has the files that its scorers read for the cases of `other`."""
        scorers = {
            name: replace(scorer, files=other.scorers.get(name, scorer).files | scorer.files)
            for name, scorer in self.scorers.items()
        }
        return replace(self, scorers=scorers)

    def diff_scorers(self, later: "Setup") -> dict[str, str]:
        """Return a phrase such as "was removed" for each scorer that differs in `later`, by name.

        A simulated user counts as a scorer, because it also determines what passes.
        """
        changes = {name: "was removed" for name in self.scorers if name not in later.scorers}
        for name, after in later.scorers.items():
            before = self.scorers.get(name)
            if before is None:
                changes[name] = "is new"
            elif before.model != after.model:
                changes[name] = f"changed its judge from {before.model} to {after.model}"
            elif changed_files := after.find_changed_files(before.files):
                changes[name] = f"changed in {format_list(changed_files)}"
            elif after.fingerprint != before.fingerprint:
                is_legacy = after.files and not before.files
                changes[name] = "changed, or dates from evalkit 0.2" if is_legacy else "changed"
            elif before.better and before.better != after.better:
                changes[name] = f"no longer takes {before.better} for better"
        if self.simulator != later.simulator:
            changes["simulated user"] = "changed"
        return changes


@dataclass(frozen=True)
class AttemptTag:
    """Marks a run as an attempt in the workbench.

    Attributes:
        number: Number of the attempt, from 1.
        cases: Name of the case selection that the attempt ran.
        parent: Number of the attempt whose prompt this one was edited from, or 0 if none.
    """

    number: int
    cases: str
    parent: int


@dataclass
class RunRecord:
    """A run's metadata, cases and trials.

    Attributes:
        id: Id of the run.
        suite: Name of the suite.
        variant: Name of the suite's variant.
        setup: The task and scorers.
        cases: The selected cases.
        trials: The finished trials, ordered by case and then by repetition.
        repetitions: Number of trials per case.
        vote: How many of a case's trials must pass for the case to pass.
        purpose: The operation that created the run. "extra" marks additional trials, such as
            those of the gate, blame and mutation testing, of which only the spend is stored.
        complete: Whether every planned trial has finished.
        started: Start time, as ISO 8601 in UTC.
        duration_s: Wall-clock duration in seconds, summed over the original run and its resumes.
        dataset_hash: Hash of `cases`.
        commit: The git commit that was checked out, if the suite is in a repository.
        dir: Directory that contains the suite's baseline and labels.
        folder: `dir` relative to the root of its git repository.
        is_subset: Whether only some of the suite's cases or scorers were selected.
        attempt: The workbench attempt that this run is, if any.
        stopped: Why the run is incomplete, if that is known.
        losses: Requests and costs that no trial accounts for.
    """

    id: str
    suite: str
    variant: str
    setup: Setup
    cases: list[dict[str, Any]]
    trials: list[Trial] = field(default_factory=list)
    repetitions: int = 1
    vote: Vote = "majority"
    purpose: Purpose = "run"
    complete: bool = False
    started: str = ""
    duration_s: float = 0.0
    dataset_hash: str = ""
    commit: str | None = None
    dir: str = "."
    folder: str | None = None
    is_subset: bool = False
    attempt: AttemptTag | None = None
    stopped: str | None = None
    losses: UnattributedCost = field(default_factory=UnattributedCost)

    @property
    def planned_trial_count(self) -> int:
        """The number of trials that the run has when it is complete."""
        return len(self.cases) * self.repetitions

    @property
    def is_missing_instructions(self) -> bool:
        """Whether an app called a model, but its instructions were not extracted.

        Extraction needs requests from every case within one uninterrupted execution.
        """
        if not self.setup.is_app or self.setup.templates:
            return False
        return any(trial.model and trial.transcript for trial in self.trials)


@dataclass
class StoredRun:
    """An entry of the run history.

    Attributes:
        run: The run's metadata. Its cases and trials are not loaded.
        totals: The result of `compute_run_totals`. Empty if the run is in progress or was killed.
        verdict: The gate's verdict, if the run was a check.
    """

    run: RunRecord
    totals: dict[str, Any]
    verdict: str | None = None


def get_case_category(case: Mapping[str, Any]) -> str:
    """Return the case's category, or `NO_CATEGORY` if it is missing or empty."""
    return NO_CATEGORY if case.get("category") in (None, "") else str(case["category"])


def format_case_input(case: Mapping[str, Any], columns: Iterable[str]) -> str:
    """Format a case's input for display, with credentials redacted.

    Args:
        case: The case.
        columns: The columns that the task reads.

    Returns:
        The `input` column if the case has one. Otherwise the values of `columns` as JSON, or the
        attachments' names if the task reads nothing else.
    """
    if "input" in case:
        return redact_text(to_text(case["input"]))
    values = {column: case.get(column) for column in columns if column != "input"}
    if attachments := get_attachment_references(case):
        values.pop(ATTACHMENTS_COLUMN, None)
        if not values:
            return redact_text(", ".join(map(strip_attachment_digest, attachments)))
    return redact_text(to_text(values or None))


def get_expected_values(case: Mapping[str, Any]) -> dict[str, Any]:
    """Return the case's columns whose names start with "expected"."""
    return {name: value for name, value in case.items() if name.startswith("expected")}


def group_by_case(trials: Iterable[Trial]) -> dict[str, list[Trial]]:
    """Group trials by case id, keeping their order."""
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.case_id, []).append(trial)
    return groups


def has_only_numeric_scores(trials: Iterable[Trial]) -> bool:
    """Return whether the trials have scores, and none of them has a pass or fail verdict."""
    verdicts = {row.passed for trial in trials for row in trial.scores if row.value is not None}
    return verdicts == {None}


def compute_required_passes(vote: Vote, repetitions: int) -> int:
    """Compute how many of a case's trials must pass for the case to pass."""
    return {"majority": repetitions // 2 + 1, "all": repetitions, "any": 1}[vote]


def compute_case_status(trials: Sequence[Trial], vote: Vote) -> Status:
    """Return "pass" if enough trials passed, else "error" if any errored, else "fail"."""
    if len(trials) == 1:
        return trials[0].status
    statuses = [trial.status for trial in trials]
    if statuses.count("pass") >= compute_required_passes(vote, len(statuses)):
        return "pass"
    return "error" if "error" in statuses else "fail"
