"""Conversion of a trial's transcript, its turns and tool calls, to displayable steps."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from evalkit._utils.text import sanitize_text, to_text

# The other entry types are "tool_call", and "text" for model text that accompanies a tool call.
TURN_ENTRY_TYPES = {"user", "assistant"}

Transcript = Iterable[Mapping[str, Any]]


class TranscriptStep(NamedTuple):
    """One transcript entry, with its text sanitized for display."""

    role: Literal["user", "assistant", "tool", "failed tool"]
    text: str


def is_transcript(value: Any) -> bool:
    """Return whether `value` is a list of valid transcript entries."""
    return isinstance(value, list) and all(map(_is_entry, value))


def _is_entry(value: Any) -> bool:
    match value:
        case {"type": "tool_call", "name": str(), "arguments": _}:
            return True
        case {"type": "user" | "assistant" | "text", "text": str()}:
            return True
    return False


def is_conversation(transcript: Transcript) -> bool:
    """Return whether the transcript has a user or assistant turn."""
    return any(entry["type"] in TURN_ENTRY_TYPES for entry in transcript)


def build_transcript_steps(transcript: Transcript) -> list[TranscriptStep]:
    """Convert each entry of a transcript to a displayable step."""
    return list(map(_build_step, transcript))


def _build_step(entry: Mapping[str, Any]) -> TranscriptStep:
    """Convert one entry. A tool call's text has its name, its arguments and any result."""
    if entry["type"] == "user":
        return TranscriptStep("user", sanitize_text(entry["text"]))
    if entry["type"] != "tool_call":
        return TranscriptStep("assistant", sanitize_text(entry["text"]))
    text = f"{entry['name']} {to_text(entry['arguments'])}"
    if "result" in entry:
        text += f"\n→ {to_text(entry['result'])}"
    return TranscriptStep("failed tool" if entry.get("failed") else "tool", sanitize_text(text))
