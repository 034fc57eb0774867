"""The scorer interface, the base class of the built-in rules, and function scorers."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from evalkit._utils.binding import FunctionBinding, bind_parameters, get_function_name
from evalkit._utils.file_access import observe_reads
from evalkit._utils.fingerprint import compute_fingerprint
from evalkit._utils.text import compute_digest, to_text, truncate_line
from evalkit.cases import Case
from evalkit.errors import ConfigError, TrialError, validate_option_names
from evalkit.pipeline.context import TrialContext
from evalkit.scorers.output_part import MissingPartError, OutputPart, PartOptions


@dataclass(frozen=True, slots=True)
class Score:
    """The result of applying one scorer to one output.

    Attributes:
        value: The measurement: a finite number or a bool.
        passed: Whether the output passed. If None, a bool `value` is the verdict, and any other
            value is recorded without affecting whether the trial passes.
        reason: Explanation of the score, shown in results and reports.
        said: The label that the scorer read from the output, if it is not the entire output.
            Classification metrics use it as the prediction.
    """

    value: float
    passed: bool | None = None
    reason: str = ""
    said: str | None = None


# Scores by name: the scorer's main score first, then any subscores, as `scorer.subscore`.
Scores = dict[str, Score]

PASSING_SCORE = Score(1.0, True)


def build_failing_score(reason: str) -> Score:
    """Build a failing score with the value 0."""
    return Score(0.0, False, reason)


@dataclass(slots=True)
class ScorerInput:
    """The input and output of one trial, as a scorer receives them.

    Attributes:
        input: The trial's input, as text.
        output: The output as the task returned it.
        data: The output, or the selected part of it, as JSON-compatible data.
        text: `data` as text.
        prompt: The task's prompt, if it has one.
        model: The task's model, if it has one.
        missing_part_reason: Why the selected part is missing or empty, or "" if it is not.
    """

    input: str
    output: Any
    data: Any
    text: str
    prompt: str | None
    model: str | None
    missing_part_reason: str = ""

    @property
    def empty_reason(self) -> str:
        """Why there is no text to score, or "" if there is text."""
        is_blank = not self.text or self.text.isspace()
        return self.missing_part_reason or ("the output is empty" if is_blank else "")


class Scorer(ABC):
    """Base class of all scorers. A suite calls `bind` once, then `score` for each trial.

    Attributes:
        name: Name of the main score, and the prefix of each subscore.
        columns: Case columns that the scorer reads. Complete only after `bind`.
        required_columns_text: The columns that a case needs to be scored, for error messages.
        better: Whether a "higher" or a "lower" value is an improvement. None if unspecified.
        subscores: Names of the subscores, without the prefix.
        part: The part of the output that is scored.
        depends_on: Paths, glob patterns and `$VARIABLE`s that the user declared as dependencies.
    """

    name: str
    columns: Sequence[str] = ()
    required_columns_text = ""
    better: Literal["higher", "lower"] | None = "higher"
    subscores: Sequence[str] = ()
    part = OutputPart()
    depends_on: Sequence[str] = ()

    def __repr__(self) -> str:
        return f"<scorer {self.name}>"

    def bind(self, cases: Sequence[Case], column_names: Collection[str], has_fixture: bool) -> Self:
        """Return a scorer that is configured for a suite's cases, without modifying this one.

        Args:
            cases: All cases of the suite.
            column_names: Names of the cases' columns.
            has_fixture: Whether the suite has a `setup` hook, which supplies `fixture`.

        Raises:
            ConfigError: If the scorer cannot be used with these cases.
        """
        return self

    @abstractmethod
    def is_applicable(self, case: Case) -> bool:
        """Return whether the case has anything for this scorer to check.

        Raises:
            ValueError: If a cell that the scorer reads is invalid.
        """

    @abstractmethod
    async def score(self, scorer_input: ScorerInput, case: Case, context: TrialContext) -> Scores:
        """Score the output of one trial of an applicable case."""

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """Hash the code or options that determine the scores, apart from `part`.

        Baselines and labels store the hash, and become stale if it changes.
        """

    @property
    def user_functions(self) -> list[Callable[..., Any]]:
        """The user's callables that the scorer calls, each inside `observe_reads`."""
        return [self.part.extract] if callable(self.part.extract) else []

    def validate_tool_names(self, tool_names: Collection[str]) -> None:  # noqa: B027
        """Raise ConfigError if the scorer's options name a tool that is not in `tool_names`."""

    def with_part(self, part_options: PartOptions) -> Self:
        """Return a copy that scores the part of the output that `part_options` selects."""
        validate_option_names(self.name, part_options, PartOptions.__optional_keys__)
        return self._copy_with(part=OutputPart(**part_options))

    def with_name(self, name: str) -> Self:
        """Return a copy with a different name."""
        return self._copy_with(name=name)

    def _copy_with(self, **attributes: Any) -> Self:
        """Return a shallow copy in which `attributes` are replaced."""
        scorer_copy = copy.copy(self)
        vars(scorer_copy).update(attributes)
        return scorer_copy

    def _extract_part(self, scorer_input: ScorerInput) -> ScorerInput:
        """Narrow `data` and `text` to `self.part`, or set `missing_part_reason`."""
        if not self.part:
            return scorer_input
        try:
            data = self.part.extract_from(scorer_input.data)
        except MissingPartError as error:
            return replace(scorer_input, data=None, text="", missing_part_reason=str(error))
        text = to_text(data)
        reason = "" if text.strip() else f"{self.part} is empty"
        return replace(scorer_input, data=data, text=text, missing_part_reason=reason)


class Rule(Scorer):
    """A built-in scorer that checks the output against a value from the case or its options.

    Subclasses implement `_get_expected` and `_check_output`. An empty output fails every rule.

    Args:
        name: Name of the score.
        fingerprint_options: JSON-compatible data with every option that affects the score.
        columns: Case columns that the rule reads.
    """

    def __init__(self, name: str, fingerprint_options: Any, columns: Sequence[str]) -> None:
        self.name = name
        self.columns = list(columns)
        self.required_columns_text = " or ".join(columns)
        self._fingerprint_options = fingerprint_options
        self._fingerprint_columns = list(columns)  # unlike `columns`, not changed by `bind`

    @abstractmethod
    def _get_expected(self, case: Case) -> Any:
        """Return the value to check the output against, or None to skip the case."""

    @abstractmethod
    def _check_output(self, scorer_input: ScorerInput, expected: Any) -> Score:
        """Score a non-empty output against an expected value."""

    def is_applicable(self, case: Case) -> bool:
        """Return whether there is an expected value for the case."""
        return self._get_expected(case) is not None

    async def score(self, scorer_input: ScorerInput, case: Case, context: TrialContext) -> Scores:
        """Score the selected part of the output."""
        return {self.name: self._score_output(self._extract_part(scorer_input), case)}

    def compute_fingerprint(self) -> str:
        """Hash the options and columns that were passed to the constructor."""
        return compute_digest([self._fingerprint_options, self._fingerprint_columns])

    def _score_output(self, scorer_input: ScorerInput, case: Case) -> Score:
        """Fail an empty output, and compare any other with the case."""
        if reason := scorer_input.empty_reason:
            return build_failing_score(reason)
        return self._compare_with_case(scorer_input, case)

    def _compare_with_case(self, scorer_input: ScorerInput, case: Case) -> Score:
        """Score a non-empty output against the case's expected value."""
        return self._check_output(scorer_input, self._get_expected(case))


class FunctionScorer(Scorer):
    """A scorer that calls a user's function. See `scorer` for the arguments."""

    # Both are set by `bind`.
    _binding: FunctionBinding
    _expected_columns: Sequence[str]  # `expected*` columns whose parameter has no default

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        better: Literal["higher", "lower"] | None = None,
        version: str | float | None = None,
        depends_on: str | Path | Sequence[str | Path] = (),
    ) -> None:
        if better not in ("higher", "lower", None):
            raise ConfigError(f'better must be "higher" or "lower", not {better!r}.')
        entries = depends_on if isinstance(depends_on, list | tuple) else [depends_on]
        if not all(entry and isinstance(entry, str | Path) for entry in entries):
            raise ConfigError(f"depends_on must be paths or $VARIABLE names, not {depends_on!r}.")
        if not isinstance(version, str | int | float | None):
            raise ConfigError(f"version must be a string or a number, not {version!r}.")
        self.depends_on = list(map(str, entries))
        self.version = None if version is None else str(version)
        self.function = function
        self.name = name or get_function_name(function)
        self.better = better

    def bind(self, cases: Sequence[Case], column_names: Collection[str], has_fixture: bool) -> Self:
        """Return a copy in which each parameter is matched to a column or an injected value."""
        injected_names = ["output", "prompt", "model", "transcript"]
        if has_fixture:
            injected_names.append("fixture")
        binding = bind_parameters(
            self.function, column_names, injected_names, fallback_name="output"
        )
        if not binding.column_parameters and not binding.injected_parameters:
            raise ConfigError(
                f"The scorer {self.name} takes no arguments. Give it an `output` parameter."
            )
        expected_columns = [
            column
            for parameter, column in binding.column_parameters.items()
            if column.startswith("expected") and parameter not in binding.optional_parameters
        ]
        return self._copy_with(
            _binding=binding,
            _expected_columns=expected_columns,
            columns=sorted(set(binding.column_parameters.values())),
            required_columns_text=" and ".join(expected_columns),
        )

    def is_applicable(self, case: Case) -> bool:
        """Return False if the function requires `expected*` columns and all of them are blank."""
        columns = self._expected_columns
        return not columns or any(case.get(column) is not None for column in columns)

    async def score(self, scorer_input: ScorerInput, case: Case, context: TrialContext) -> Scores:
        """Call the function. If it returns a mapping, each key becomes a subscore."""
        injected_values = {
            "output": scorer_input.output,
            # If the task has no prompt or model, use the case's column of that name.
            "prompt": case.get("prompt") if scorer_input.prompt is None else scorer_input.prompt,
            "model": case.get("model") if scorer_input.model is None else scorer_input.model,
            "transcript": context.transcript,
            "fixture": context.fixture,
        }
        call = self._binding.build_call(case, injected_values)
        with observe_reads(self.function):
            result = await context.call(call, self._binding.is_async)
        if isinstance(result, Mapping) and result:
            return {f"{self.name}.{key}": _convert_to_score(value) for key, value in result.items()}
        return {self.name: _convert_to_score(result)}

    def compute_fingerprint(self) -> str:
        """Hash the function's code and bound arguments, `version` and the names in `depends_on`."""
        names = sorted(Path(entry).name for entry in self.depends_on)  # a path may be absolute
        return compute_digest([compute_fingerprint(self.function), self.version, names])

    @property
    def user_functions(self) -> list[Callable[..., Any]]:
        """The function."""
        return [self.function]


def scorer(
    function: Callable[..., Any],
    *,
    name: str | None = None,
    better: Literal["higher", "lower"] | None = None,
    version: str | float | None = None,
    depends_on: str | Path | Sequence[str | Path] = (),
) -> Scorer:
    """Wrap a function as a scorer, to set its name, its direction or its dependencies.

    A suite also accepts a plain function as a scorer.

    Args:
        function: A blocking or async function. Its parameters are filled by name from `output`,
            `prompt`, `model`, `transcript`, `fixture` and the case's columns. A single unmatched
            parameter receives the output. It returns a bool (pass or fail), a number (recorded,
            with no verdict), a `Score`, or a dict of those (one subscore per key).
        name: Name of the score. Default: the function's name.
        better: Whether a "higher" or a "lower" number is an improvement. Default: unspecified,
            so a significant change in either direction makes the baseline outdated.
        version: Changing it makes the baseline and labels stale. Use it for a change that evalkit
            cannot observe, such as one in a database.
        depends_on: Files, directories and glob patterns, relative to the suite's directory, and
            environment variables, as "$NAME". A change in any makes the baseline and labels stale.
            Project files that the function imports or opens count without being listed.

    Returns:
        A scorer to pass to `Suite`.

    Raises:
        ConfigError: If `better`, `version` or `depends_on` is invalid.

    Examples:
        >>> length = ek.scorer(lambda output: len(output), name="length", better="lower")
        >>> suite = ek.Suite([{"input": "hello"}], lambda input: input.upper(), [length])
        >>> suite.run(progress=False).scores[["scorer", "value"]].values.tolist()
        [['length', 5.0]]
    """
    return FunctionScorer(function, name, better, version, depends_on)


def _convert_to_score(result: Any) -> Score:
    """Convert a function's return value to a `Score`, or raise TrialError if it is invalid."""
    score = result if isinstance(result, Score) else Score(result)
    value = _unwrap_numpy_scalar(score.value)
    passed = _unwrap_numpy_scalar(score.passed)
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise TrialError(f"returned {truncate_line(repr(value))}, not a bool, a number or a Score.")
    if not isinstance(passed, bool | None):
        raise TrialError(f"returned passed={truncate_line(repr(passed))}, not a bool.")
    if passed is None and isinstance(value, bool):
        passed = value
    return Score(float(value), passed, str(score.reason or ""), score.said and str(score.said))


def _unwrap_numpy_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to the built-in type. Return any other value unchanged."""
    return value.item() if getattr(value, "shape", None) == () else value
