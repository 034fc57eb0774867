"""The difference between two prompts, as sentence-level edits that can be reverted separately."""

import re
from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import product, zip_longest

from evalkit._utils.redaction import redact_text
from evalkit.records.blame import Edit
from evalkit.tasks.instructions import SENTENCE_END_PATTERN

# A line is wrapped if it is long and ends mid-sentence, and the next one starts in lower case with
# something other than a label such as "bug:".
_WRAPPED_LINE_PATTERN = re.compile(r".{50,}[\w,]\s*")
_CONTINUATION_PATTERN = re.compile(r"\s*(?![\w -]{1,30}:)[a-z]")

_TextPair = tuple[str, str]  # before and after; one is empty for an addition or a deletion


def split_paragraphs(prompt: str) -> list[str]:
    """Split a prompt into lines, but keep lines that wrap in mid-sentence together."""
    paragraphs: list[str] = []
    previous_line = ""
    for line in prompt.split("\n"):
        if _WRAPPED_LINE_PATTERN.fullmatch(previous_line) and _CONTINUATION_PATTERN.match(line):
            paragraphs[-1] += "\n" + line
        else:
            paragraphs.append(line)
        previous_line = line
    return paragraphs


def split_sentences(paragraph: str) -> list[str]:
    """Split a paragraph into sentences. A list item's number stays with its first sentence."""
    return [sentence for sentence in SENTENCE_END_PATTERN.split(paragraph.strip()) if sentence]


def rebuild_paragraph(paragraph: str, sentences: Sequence[str]) -> list[str]:
    """Return `sentences` as one line with the indent of `paragraph`, or no line if all are ""."""
    text = " ".join(filter(None, sentences))
    return [paragraph.removesuffix(paragraph.lstrip()) + text] if text else []


def compute_similarity(first: str, second: str) -> float:
    """Compute the Jaccard similarity of the sets of words in two texts, ignoring case."""
    first_words, second_words = _extract_words(first), _extract_words(second)
    return len(first_words & second_words) / max(len(first_words | second_words), 1)


@lru_cache(maxsize=4096)  # alignment compares each text with many others
def _extract_words(text: str) -> frozenset[str]:
    """Return the distinct words of `text`, in lower case."""
    return frozenset(re.findall(r"\w+", text.lower()))


class PromptDiff:
    """The edits that turn one prompt into another. A change of whitespace alone is not an edit.

    Args:
        before: The old prompt.
        after: The new prompt.
        name: Name of the text, for `Edit.text`.

    Attributes:
        edits: The edits, in the order of the prompt.
    """

    def __init__(self, before: str, after: str, name: str = "prompt") -> None:
        self.edits: list[Edit] = []
        # Each paragraph's old text, new text and sentence pairs, with a pair's index in `edits`.
        self._paragraphs: list[tuple[str, str, list[tuple[_TextPair, int | None]]]] = []
        # The trailing newline distinguishes a blank paragraph from a missing one.
        old_paragraphs = [f"{paragraph}\n" for paragraph in split_paragraphs(before)]
        new_paragraphs = [f"{paragraph}\n" for paragraph in split_paragraphs(after)]
        line_number, line_count = 1, after.count("\n") + 1
        for old, new in _align_texts(old_paragraphs, new_paragraphs, min_similarity=0):
            pairs: list[tuple[_TextPair, int | None]] = []
            for pair in _align_texts(split_sentences(old), split_sentences(new)):
                # A baseline stores its prompt with credentials redacted.
                is_edited = pair[0].split() != redact_text(pair[1]).split()
                pairs.append((pair, len(self.edits) if is_edited else None))
                if is_edited:
                    offset = new.count("\n", 0, max(new.find(pair[1]), 0))
                    self.edits.append(Edit(min(line_number + offset, line_count), *pair, text=name))
            line_number += new.count("\n")
            self._paragraphs.append((old, new, pairs))

    def revert_edits(self, indexes: Collection[int]) -> str:
        """Return the new prompt, with the edits at `indexes` reverted."""
        lines = []
        for old, new, pairs in self._paragraphs:
            if any(index in indexes for _, index in pairs):
                sentences = [pair[0] if index in indexes else pair[1] for pair, index in pairs]
                lines += rebuild_paragraph(old if old.strip() else new, sentences)
            elif new:
                lines.append(new.removesuffix("\n"))
        return "\n".join(lines)


def _align_texts(
    old: list[str], new: list[str], min_similarity: float = 0.5
) -> Iterator[_TextPair]:
    """Pair the texts of two lists in order: the equal texts first, and the rest by similarity."""
    matcher = SequenceMatcher(None, old, new, autojunk=False)
    for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        yield from _pair_similar(old[old_start:old_end], new[new_start:new_end], min_similarity)


def _pair_similar(old: list[str], new: list[str], min_similarity: float) -> Iterator[_TextPair]:
    """Pair each old text with the new text that it most likely became."""
    if not old or not new or len(old) == len(new):
        yield from zip_longest(old, new, fillvalue="")
        return
    old_index, new_index = max(
        product(range(len(old)), range(len(new))),
        key=lambda indexes: compute_similarity(old[indexes[0]], new[indexes[1]]),
    )
    if compute_similarity(old[old_index], new[new_index]) < min_similarity:
        yield " ".join(old), " ".join(new)  # a complete rewrite is one edit
        return
    yield from _pair_similar(old[:old_index], new[:new_index], min_similarity)
    yield old[old_index], new[new_index]
    yield from _pair_similar(old[old_index + 1 :], new[new_index + 1 :], min_similarity)
