"""Validation of a reply's stop reason, and extraction of its answer."""

import re
from dataclasses import replace

from evalkit._utils.text import truncate_line
from evalkit.errors import TrialError
from evalkit.providers.base import Provider
from evalkit.providers.messages import Json, Reply

_VALID_STOP_REASONS = ("end_turn", "stop_sequence", "tool_use", "refusal")
_PROBLEMS_BY_STOP_REASON = {
    "max_tokens": "was truncated at max_tokens. Raise max_tokens: thinking counts towards it",
    "model_context_window_exceeded": "was truncated: the model's context window is full",
    "schema_enforcement_failed": "could not be made to fit the schema",
    "pause_turn": "was paused before it was finished",
    "error": "broke off with an error",
    None: "has no stop reason, so it may be unfinished",
}
_CODE_FENCE_PATTERN = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class InvalidResponseError(TrialError):
    """A reply was received, but has no usable answer. Such a reply is never cached.

    Args:
        problem: The predicate of a sentence that starts with "The reply".
        reply: The invalid reply.

    Attributes:
        text: The text of the reply.
    """

    def __init__(self, problem: str, reply: Reply) -> None:
        super().__init__(f"The reply {problem}.")
        self.text = reply.text


def extract_answer(
    reply: Reply, provider: Provider | None = None, schema: Json | None = None
) -> Reply:
    """Return the reply with only the answer as its text.

    Args:
        reply: The decoded reply. It is not modified.
        provider: The provider that encoded `schema`.
        schema: The request's output schema. With it, a Markdown code fence is removed too.

    Raises:
        InvalidResponseError: If the reply may be unfinished, or contains only thinking.
    """
    if reply.stop_reason not in _VALID_STOP_REASONS:
        default = f"stopped with {truncate_line(str(reply.stop_reason))!r}, so it may be unfinished"
        raise InvalidResponseError(_PROBLEMS_BY_STOP_REASON.get(reply.stop_reason, default), reply)
    if reply.stop_reason == "tool_use" and not reply.tool_calls:
        raise InvalidResponseError("stopped to call a tool, but called none", reply)
    text = _strip_thinking(reply)
    if provider and schema:
        fence_match = _CODE_FENCE_PATTERN.fullmatch(text.strip())
        text = provider.restore_output(fence_match[1] if fence_match else text, schema)
    return reply if text == reply.text else replace(reply, text=text)


def _strip_thinking(reply: Reply) -> str:
    """Return the reply's text without a leading `<think>` element."""
    if "think>" not in reply.text:
        return reply.text
    thinking, closing_tag, answer = reply.text.partition("</think>")
    has_opening_tag = thinking.lstrip().startswith("<think>")
    if has_opening_tag and not (reply.tool_calls or answer.strip()):
        raise InvalidResponseError("holds thinking, and no answer", reply)
    # Some chat templates put the opening tag in the prompt. The closing tag then starts a line.
    was_opened_in_prompt = closing_tag and thinking.endswith("\n") and "<think>" not in thinking
    return answer.lstrip() if has_opening_tag or was_opened_in_prompt else reply.text
