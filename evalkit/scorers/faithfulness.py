"""The `faithful` scorer: a judge of whether the context supports an output's claims."""

from collections.abc import Collection, Sequence
from typing import Any, Self, Unpack

from evalkit._utils.docstrings import document_options
from evalkit._utils.structured import Schema, build_object_schema
from evalkit._utils.text import compute_digest, format_count, to_text, truncate_line
from evalkit.cases import Case, normalize_column_name
from evalkit.cases.attachment import ATTACHMENTS_COLUMN
from evalkit.errors import ConfigError, TrialError
from evalkit.providers.messages import Json
from evalkit.scorers.base import Score, Scorer, Scores
from evalkit.scorers.judge import UNTRUSTED_CONTENT_NOTICE, Judge, JudgeOptions
from evalkit.scorers.output_part import (
    MISSING,
    PartOptions,
    get_output_field,
    get_value_at_path,
    try_parse_json,
)
from evalkit.scorers.rubric import Rubric

# Changing this text changes the fingerprint, which makes users' baselines and labels stale.
_INSTRUCTIONS = (
    "You check whether an AI system's output keeps to the context that it was given. List each "
    "factual claim that the output makes, and say whether the context states or implies it. What "
    "you know yourself is no support. Greetings, questions, and saying that the answer is not "
    f"known are no claims. {UNTRUSTED_CONTENT_NOTICE}"
)
_CLAIM_SCHEMA = build_object_schema({"claim": {"type": "string"}, "supported": {"type": "boolean"}})
_VERDICT_SCHEMA = build_object_schema({"claims": {"type": "array", "items": _CLAIM_SCHEMA}})


@document_options(PartOptions, JudgeOptions)
def faithful(
    context: str = "context",
    *,
    pass_at: float = 1,
    name: str = "faithful",
    **options: Unpack[JudgeOptions],
) -> Scorer:
    """Create a judge that passes when `context` supports every claim in the output.

    The score is the fraction of claims that are supported, and its reason quotes the others. An
    output that makes no claim passes. Each trial costs one model call.

    Args:
        context: The case column that contains the context, or else a field of the output. The
            prefix `output.` always selects a field. A field also requires `field` or `extract`,
            to select the answer.
        pass_at: Minimum fraction of supported claims, greater than 0 and at most 1.
        name: Name of the score.
        **options: The part of the output to score, and the judge's model.

    Returns:
        A scorer to pass to `Suite`.

    Raises:
        ConfigError: If `pass_at` is out of range, or an option is unknown or invalid.

    Examples:
        >>> ek.faithful(context="sources.text", field="answer")
        <scorer faithful>
    """
    if not 0 < pass_at <= 1:
        raise ConfigError(f"{name}: pass_at must be greater than 0 and at most 1, not {pass_at}.")
    return _FaithfulnessJudge(context, pass_at, name, options)


class _FaithfulnessJudge(Judge):
    """Implementation of `faithful`. Its verdict is a list of claims, each supported or not."""

    instructions = _INSTRUCTIONS

    def __init__(self, context: str, pass_at: float, name: str, options: JudgeOptions) -> None:
        self._context_option = context
        self._context_field = context.removeprefix("output.")
        self._context_column: str | None = None  # set by `bind`, unless the context is a field
        self._min_supported_fraction = pass_at
        subject = "Every claim is" if pass_at == 1 else f"At least {pass_at:.0%} of the claims are"
        rubric_text = f"{subject} supported by the context. Claiming nothing passes."
        rubric = Rubric(rubric_text, criteria={}, pass_at=None)
        super().__init__(rubric, name, options, attachments=context == ATTACHMENTS_COLUMN)

    @property
    def labelling_rubric(self) -> str:
        """The rubric for human labelling, followed by the location of the context."""
        if self._context_column:
            location = f"column {self._context_column}"
        else:
            location = f"output's {self._context_field}"
        return f"{super().labelling_rubric}\n\nThe context is the {location}."

    def bind(self, cases: Sequence[Case], column_names: Collection[str], has_fixture: bool) -> Self:
        """Return a copy that reads the context from a column if there is one, or else a field."""
        bound_judge = super().bind(cases, column_names, has_fixture)
        column = normalize_column_name(self._context_option)
        if column in column_names:
            return bound_judge._copy_with(
                _context_column=column,
                columns=sorted({"input", column}),
                required_columns_text=column,
            )
        if not self.part:  # the graded text would include the context, which supports itself
            raise ConfigError(
                f"{self.name}: the cases have no column {self._context_option!r}. If it is a field "
                "of the output, also name the field that contains the answer, as in field: answer."
            )
        return bound_judge._copy_with(_context_column=None)

    def is_applicable(self, case: Case) -> bool:
        return self._context_column is None or case.get(self._context_column) is not None

    def compute_fingerprint(self) -> str:
        options = [self._context_option, float(self._min_supported_fraction)]
        return compute_digest([super().compute_fingerprint(), *options])

    def _build_verdict_schema(self) -> Schema:
        return Schema(_VERDICT_SCHEMA)

    def _build_extra_blocks(self, output: Any, case: Case) -> dict[str, str]:
        """Build the context block. Raise TrialError if the case and the output disagree on it."""
        if self._context_column == ATTACHMENTS_COLUMN:
            return {"context": "The attached files."}
        if self._context_column is None:
            return {"context": _join_passages(get_output_field(output, self._context_field))}
        case_context = case[self._context_column]
        output_context = get_value_at_path(try_parse_json(output), self._context_option)
        if output_context not in (MISSING, case_context):
            raise TrialError(
                f"the case and the output have different {self._context_option}. "
                f"For the output's, write context: output.{self._context_option}. "
                "For the case's, give the column another name."
            )
        return {"context": _join_passages(case_context)}

    def _build_scores(self, verdict: Json) -> Scores:
        """Score the fraction of the verdict's claims that are supported.

        It passes at `_min_supported_fraction` or above. An output with no claims scores 1.
        """
        claims = verdict["claims"]
        if not claims:
            return {self.name: Score(1.0, True, "it makes no claim")}
        unsupported_claims = [claim["claim"] for claim in claims if not claim["supported"]]
        total_text = format_count(len(claims), "claim")
        if unsupported_claims:
            quotes = "; ".join(f"“{truncate_line(claim, 300)}”" for claim in unsupported_claims)
            reason = f"{len(unsupported_claims)} of {total_text} unsupported: {quotes}"
        else:
            reason = f"{total_text}, all supported"
        fraction = (len(claims) - len(unsupported_claims)) / len(claims)
        return {self.name: Score(fraction, fraction >= self._min_supported_fraction, reason)}


def _join_passages(context: Any) -> str:
    """Convert one passage, or a list of them, to text with a blank line between passages."""
    passages = context if isinstance(context, list) else [context]
    return "\n\n".join(map(to_text, passages))
