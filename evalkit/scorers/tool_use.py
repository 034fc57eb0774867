"""The `tools_called` scorer, which checks an agent's tool calls and their arguments."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, Unpack

from evalkit._utils.docstrings import document_options
from evalkit._utils.structured import parse_json
from evalkit._utils.text import compute_digest, to_text, truncate_line
from evalkit.cases import Case
from evalkit.errors import ConfigError, TrialError, format_suggestion
from evalkit.pipeline.context import UNSEEN_CALLS, NoTranscript, TrialContext
from evalkit.providers.messages import Json
from evalkit.scorers.base import (
    PASSING_SCORE,
    Score,
    Scorer,
    ScorerInput,
    Scores,
    build_failing_score,
)
from evalkit.scorers.equality import EqualityComparator, can_match_all
from evalkit.scorers.output_part import MissingPartError, PartOptions, try_parse_json

ToolCallSpecs = Sequence[str | Json] | str | None

_EXPECTED_TOOLS_COLUMN = "expected_tools"


@document_options(PartOptions)
def tools_called(
    expected: ToolCallSpecs = None,
    *,
    ordered: bool = False,
    only: bool = False,
    never: ToolCallSpecs = None,
    name: str = "tools_called",
    **part: Unpack[PartOptions],
) -> Scorer:
    """Create a scorer that passes when the agent made each call in the case's `expected_tools`.

    A call is specified as a tool's name, or as `{"name": ..., "arguments": {...}}` with only the
    arguments to check. An empty list expects no calls.

    Args:
        expected: The calls to expect in cases whose `expected_tools` is blank.
        ordered: Whether the expected calls must occur in the listed order.
        only: Whether any other call fails the trial.
        never: Calls that fail the trial, unless the case expects them.
        name: Name of the score.
        **part: The part of the output that lists the agent's calls. Default: the calls are read
            from the transcript.

    Returns:
        A scorer to pass to `Suite`.

    Raises:
        ConfigError: If a call in `expected` or `never` is malformed, or an option is invalid.

    Examples:
        >>> cases = [{"expected_tools": [{"name": "track", "arguments": {"order": 7}}]}]
        >>> output = {"calls": [{"name": "track", "arguments": {"order": 7, "verbose": True}}]}
        >>> scorer = ek.tools_called(never="refund", field="calls")
        >>> ek.Suite(cases, lambda: output, [scorer]).run(progress=False).pass_rate
        1.0
    """
    try:
        default_specs = _parse_call_specs(expected)
        forbidden_specs = _parse_call_specs(never)
        return _ToolCallScorer(default_specs, ordered, only, forbidden_specs, name).with_part(part)
    except ValueError as error:
        raise ConfigError(f"{name}: {error}.") from None


class _ToolCallScorer(Scorer):
    """Implementation of `tools_called`.

    A spec is a dict with a tool's `name` and, optionally, the `arguments` that a call must have.
    """

    columns = (_EXPECTED_TOOLS_COLUMN,)
    required_columns_text = _EXPECTED_TOOLS_COLUMN

    def __init__(
        self,
        default_specs: list[Json] | None,
        ordered: bool,
        only: bool,
        forbidden_specs: list[Json] | None,
        name: str,
    ) -> None:
        self.name = name
        self._default_specs = default_specs
        self._forbidden_specs = forbidden_specs
        self._ordered = ordered
        self._only = only

    def is_applicable(self, case: Case) -> bool:
        return self._get_expected_specs(case) is not None or bool(self._forbidden_specs)

    def compute_fingerprint(self) -> str:
        options = ["tools_called", self._default_specs, self._ordered, self._only]
        if self._forbidden_specs:
            options.append(self._forbidden_specs)
        return compute_digest(options)

    def validate_tool_names(self, tool_names: Collection[str]) -> None:
        """Reject an unknown tool in `never`, since a misspelled name would pass every case."""
        for spec in self._forbidden_specs or ():
            if spec["name"] not in tool_names:
                hint = format_suggestion(spec["name"], tool_names)
                raise ConfigError(
                    f"{self.name}: never names {spec['name']!r}, which is not a tool. {hint}"
                )

    async def score(self, scorer_input: ScorerInput, case: Case, context: TrialContext) -> Scores:
        """Check the calls in the selected part of the output, or else those in the transcript."""
        if self.part:
            part = self._extract_part(scorer_input)
            if part.data is None:
                return {self.name: build_failing_score(part.missing_part_reason)}
            calls = self._collect_previous_calls(context) + _parse_output_calls(part.data)
        else:
            calls = [entry for entry in context.transcript if entry["type"] == "tool_call"]
            if not context.sees_tools:
                raise TrialError(f"The transcript has no tool calls to check: {UNSEEN_CALLS}")
        return {self.name: self._check_calls(calls, self._get_expected_specs(case))}

    def _get_expected_specs(self, case: Case) -> list[Json] | None:
        """Return the specs in the case's `expected_tools`, or else the default specs."""
        cell = case.get(_EXPECTED_TOOLS_COLUMN)
        return self._default_specs if cell is None else _parse_call_specs(cell)

    def _collect_previous_calls(self, context: TrialContext) -> list[Json]:
        """Return the calls listed in a conversation's replies, except the last (the output)."""
        if isinstance(context.transcript, NoTranscript):
            return []
        replies = [entry["text"] for entry in context.transcript if entry["type"] == "assistant"]
        calls = []
        for reply in replies[:-1]:
            with suppress(MissingPartError):
                calls += _parse_output_calls(self.part.extract_from(reply))
        return calls

    def _check_calls(self, calls: list[Json], expected_specs: list[Json] | None) -> Score:
        """Score the agent's calls. If `expected_specs` is None, only `never` is checked."""
        forbidden_calls = [
            call
            for call in calls
            if not _is_match_for_any(expected_specs, call)
            and _is_match_for_any(self._forbidden_specs, call)
        ]
        if forbidden_calls:
            reason = f"called {_format_calls(forbidden_calls)}, which it never should"
            return build_failing_score(reason)
        if expected_specs is None:
            return PASSING_SCORE
        if self._ordered:
            has_expected_calls = _can_match_in_order(expected_specs, calls)
        else:
            has_expected_calls = can_match_all(expected_specs, calls, _is_match)
        allows_extra_calls = bool(expected_specs) and not self._only
        if has_expected_calls and (allows_extra_calls or len(calls) == len(expected_specs)):
            return PASSING_SCORE
        reason = f"expected {_format_calls(expected_specs)}, got {_format_calls(calls)}"
        return build_failing_score(reason)


def _parse_output_calls(data: Any) -> list[Json]:
    """Convert the calls that an output lists to dicts with `name` and `arguments`.

    Each call is a tool's name, or an object in the format of evalkit, Anthropic or OpenAI.

    Raises:
        TrialError: If a call has none of these formats.
    """
    if not data:
        return []
    calls = []
    for item in data if isinstance(data, list) else [data]:
        call = item.get("function", item) if isinstance(item, dict) else {"name": item}
        if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
            raise TrialError(
                f"{truncate_line(to_text(call))} is not a name or {{name, arguments}}."
            )
        arguments = call.get("arguments") or call.get("input") or call.get("args")
        calls.append({"name": call["name"], "arguments": try_parse_json(arguments)})
    return calls


def _parse_call_specs(value: Any) -> list[Json] | None:
    """Convert a name, a spec, a list of them, or their JSON text to a list of specs.

    Raises:
        ValueError: If a spec is malformed.
    """
    if value is None:
        return None
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = parse_json(value)
    items = value if isinstance(value, list | tuple) else [value]
    specs = [{"name": item} if isinstance(item, str) else item for item in items]
    for spec in specs:
        has_valid_keys = isinstance(spec, dict) and spec.keys() - {"arguments"} == {"name"}
        if not has_valid_keys or not isinstance(spec.get("arguments", {}), dict):
            raise ValueError(f"{truncate_line(to_text(spec))} is not a name or {{name, arguments}}")
    return specs


def _is_match(spec: Json, call: Json) -> bool:
    """Return whether a call has the spec's name and every argument that the spec lists."""
    arguments = call["arguments"] if isinstance(call["arguments"], dict) else {}
    return spec["name"] == call["name"] and all(
        key in arguments and EqualityComparator().is_equal(arguments[key], expected_value)
        for key, expected_value in spec.get("arguments", {}).items()
    )


def _is_match_for_any(specs: list[Json] | None, call: Json) -> bool:
    """Return whether a call matches at least one of `specs`."""
    return any(_is_match(spec, call) for spec in specs or ())


def _can_match_in_order(specs: list[Json], calls: list[Json]) -> bool:
    """Return whether `specs` match a subsequence of `calls`."""
    remaining_calls = iter(calls)  # each search resumes after the previous match
    return all(any(_is_match(spec, call) for call in remaining_calls) for spec in specs)


def _format_calls(calls: list[Json]) -> str:
    """Format calls or specs as `name(arguments)`, on one truncated line."""
    texts = (f"{call['name']}({to_text(call.get('arguments') or None)})" for call in calls)
    return truncate_line(", ".join(texts), 300) or "no call"
