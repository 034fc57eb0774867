"""Detection of other tools' assertions, which must not be compared as expected text."""

import re
from typing import Any

from evalkit._utils.text import to_text, truncate_line

_TOOL_BY_ASSERTION_COLUMN = {"assert": "promptfoo", "evaluators": "pydantic-evals"}
_TYPES_WITHOUT_ARGUMENT = (
    r"i?contains-(json|html|sql|xml)|is-(json|html|sql|xml|refusal|valid-[\w-]+)|answer-relevance"
    r"|context-(recall|relevance|faithfulness)|select-best"
)
_TYPES_WITH_ARGUMENT = (
    r"i?contains|equals|regex|similar|grade|javascript|python|ruby|fn|eval|factuality|levenshtein"
    r"|latency|cost|perplexity|bleu|classifier|moderation|webhook|file|package|[a-z]+(-[a-z]+)+"
)
# In promptfoo's `__expected` columns, text is an expected answer unless it has such a prefix.
_PROMPTFOO_PREFIX_PATTERN = (
    rf"(not-)?(({_TYPES_WITHOUT_ARGUMENT})(?=[:(]|$)|({_TYPES_WITH_ARGUMENT})(?=(\([\d.]+\))?:))"
)


def is_assertion_column(column: str) -> bool:
    """Return whether promptfoo or pydantic-evals stores assertions in a column of this name."""
    return column in _TOOL_BY_ASSERTION_COLUMN or column.startswith("__expected")


def reject_unsupported_assertion(column: str, value: Any) -> Any:
    """Return `value`, a cell of an assertion column, or raise ValueError if it is an assertion."""
    if column in _TOOL_BY_ASSERTION_COLUMN:
        tool = _TOOL_BY_ASSERTION_COLUMN[column]
        assertion_type = _get_first_assertion_type(value)
    elif isinstance(value, str) and (match := re.match(_PROMPTFOO_PREFIX_PATTERN, value)):
        tool = "promptfoo"
        assertion_type = match[0]
    else:
        return value
    raise ValueError(
        f"{column!r} holds {tool}'s {truncate_line(assertion_type, 40)!r} check, which is not an "
        "expected value. Write it as one of the suite's scorers, such as contains, regex or judge"
    )


def _get_first_assertion_type(assertions: Any) -> str:
    """Return the first assertion's `type` (promptfoo), or its name (pydantic-evals)."""
    assertion = assertions[0] if isinstance(assertions, list) and assertions else assertions
    if isinstance(assertion, dict):
        return to_text(assertion.get("type") or next(iter(assertion), ""))
    return to_text(assertion)
