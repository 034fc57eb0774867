"""Saving a prompt in its file's format, and recovering a prompt that the store redacted."""

import codecs
import re
from contextlib import suppress
from dataclasses import replace
from itertools import chain, combinations, islice, product
from pathlib import Path

from evalkit._utils.files import write_text_atomically
from evalkit._utils.redaction import REDACTED, redact_text, register_secrets
from evalkit.errors import ConfigError
from evalkit.records.run import Setup
from evalkit.runner.plan import Plan

_MAX_RECOVERY_ATTEMPTS = 50
_CONTEXT_CHARACTERS = 12


def write_prompt_file(path: Path, prompt: str) -> None:
    """Write `prompt` to `path`, with the line endings and byte-order mark of the existing file."""
    old_content = path.read_bytes() if path.exists() else b""
    first_line_ending = re.search(rb"\r\n?|\n", old_content)
    line_ending = first_line_ending[0].decode() if first_line_ending else "\n"
    byte_order_mark = "\ufeff" if old_content.startswith(codecs.BOM_UTF8) else ""
    write_text_atomically(path, byte_order_mark + re.sub(r"\r\n?|\n", line_ending, prompt))


def recover_redacted_prompt(setup: Setup, source_text: str, plan: Plan) -> str | None:
    """Return the unredacted prompt of a stored run, or None if it cannot be recovered.

    The credentials in `source_text` are substituted for the "[redacted]" markers, first in their
    order and then in any order. The run's fingerprint, computed before redaction, confirms a match.
    """
    segments = (setup.prompt or "").split(REDACTED)
    marker_count = len(segments) - 1
    if not marker_count:
        return setup.prompt
    secrets = _extract_redacted_values(source_text)
    substitutions = chain(
        combinations(secrets, marker_count),
        product([REDACTED, *secrets], repeat=marker_count),  # a marker may be literal text
    )
    for values in islice(substitutions, _MAX_RECOVERY_ATTEMPTS):
        prompt = "".join(chain.from_iterable(zip(segments, [*values, ""], strict=True)))
        with suppress(ConfigError):  # the task may no longer accept that prompt or model
            task = plan.task.with_overrides(prompt, setup.model)
            if replace(plan, task=task).setup.fingerprint == setup.fingerprint:
                return prompt
    return None


def _extract_redacted_values(text: str) -> list[str]:
    """Return the substrings that redaction removes from `text`, in order."""
    register_secrets()
    segment_patterns = map(re.escape, redact_text(text).split(REDACTED))
    match = re.fullmatch("(.+?)".join(segment_patterns), text, re.DOTALL)
    return list(match.groups()) if match else []


def find_redaction_contexts(text: str) -> set[tuple[str, str]]:
    """Return ("after", preceding text) and ("before", following text) for each "[redacted]".

    The context distinguishes a marker that redaction inserted from one that the author wrote.
    """
    contexts = set()
    for marker in re.finditer(re.escape(REDACTED), text):
        contexts.add(("after", text[: marker.start()][-_CONTEXT_CHARACTERS:]))
        contexts.add(("before", text[marker.end() :][:_CONTEXT_CHARACTERS]))
    return contexts
