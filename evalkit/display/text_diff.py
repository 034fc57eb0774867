"""Word-level and line-level diffs of two texts, rendered as HTML.

templates/text_diff.js has the equivalent functions for rows that are rendered in the browser.
"""

import re
from collections.abc import Sequence
from difflib import Match, SequenceMatcher

from markupsafe import Markup

from evalkit._utils.text import sanitize_text

# A word or any other single character, with its leading space. Each CJK character is one word.
# The pattern is slow to compile, so `re` compiles it on first use.
_WORD_PATTERN = r"(?s) ?(?:[^\W\u2e80-\ud7af]+|.)"
_MAX_MATCHED_WORDS = 1_000  # matching takes quadratic time
_MIN_MATCH_CHARS = 5  # a shorter match, such as a comma or "the", only fragments a change
_DIFF_LINE_HTML = Markup(
    '<div class="ek-line ek-{}"><span class="ek-gutter">{}</span>'
    '<span class="ek-gutter">{}</span><span>{}</span></div>'
)


def find_first_difference(before: Sequence[str] | None, after: Sequence[str]) -> int:
    """Return the index of the first character or word that differs.

    The result is 0 if the sequences are equal or `before` is None.
    """
    if before is None or before == after:
        return 0
    for index, (before_item, after_item) in enumerate(zip(before, after, strict=False)):
        if before_item != after_item:
            return index
    return min(len(before), len(after))


def extract_excerpt(text: str, focus_index: int = 0, max_chars: int = 160) -> str:
    """Return at most `max_chars` of `text` around `focus_index`, plus "…" at each truncated end."""
    start = 0
    if focus_index > max_chars // 2:
        start = focus_index - max_chars // 4
        start += text[start:focus_index].find(" ") + 1  # advance to a word boundary, if any
    end = start + max_chars
    prefix = "…" if start and text else ""
    suffix = "…" if len(text) > end else ""
    return prefix + text[start:end] + suffix


def render_word_diff(before: str, after: str) -> tuple[Markup, Markup]:
    """Render both texts as HTML, with removed words in <del> and added words in <ins>.

    No element spans a line break, so the results can be split into lines.
    """
    before_words = re.findall(_WORD_PATTERN, sanitize_text(before))
    after_words = re.findall(_WORD_PATTERN, sanitize_text(after))
    matches = _find_matching_blocks(before_words, after_words)
    return (
        _mark_unmatched_words(before_words, [(match.a, match.size) for match in matches], "del"),
        _mark_unmatched_words(after_words, [(match.b, match.size) for match in matches], "ins"),
    )


def _find_matching_blocks(before_words: list[str], after_words: list[str]) -> list[Match]:
    """Return the runs of words common to both lists, in order.

    The first block is the common prefix and the last is the common suffix, even if empty. Between
    them, only the first `_MAX_MATCHED_WORDS` of each list are matched.
    """
    if before_words == after_words:
        prefix_size = len(before_words)
    else:
        prefix_size = find_first_difference(before_words, after_words)
    suffix_size = find_first_difference(
        before_words[prefix_size:][::-1], after_words[prefix_size:][::-1]
    )
    before_end = len(before_words) - suffix_size
    after_end = len(after_words) - suffix_size
    before_middle = before_words[prefix_size:before_end][:_MAX_MATCHED_WORDS]
    after_middle = after_words[prefix_size:after_end][:_MAX_MATCHED_WORDS]
    matcher = SequenceMatcher(None, before_middle, after_middle, autojunk=False)
    middle_blocks = [
        Match(prefix_size + before_start, prefix_size + after_start, size)
        for before_start, after_start, size in matcher.get_matching_blocks()
        if len("".join(before_middle[before_start : before_start + size])) >= _MIN_MATCH_CHARS
    ]
    return [Match(0, 0, prefix_size), *middle_blocks, Match(before_end, after_end, suffix_size)]


def _mark_unmatched_words(words: list[str], blocks: list[tuple[int, int]], tag: str) -> Markup:
    """Join `words` as HTML, wrapping in `tag` those outside the `(start, size)` blocks."""
    fragments: list[str] = []
    previous_end = 0
    for start, size in blocks:
        unmatched = str(Markup.escape("".join(words[previous_end:start])))
        fragments.append(re.sub(r"( ?)([^\n]+)", rf"\1<{tag}>\2</{tag}>", unmatched))
        fragments.append(Markup.escape("".join(words[start : start + size])))
        previous_end = start + size
    return Markup("".join(fragments))


def render_prompt_diff(before: str, after: str, context_lines: int = 1) -> Markup:
    """Render a unified diff with line numbers and marked words. It is empty if no line differs."""
    before_lines = sanitize_text(before).splitlines()
    after_lines = sanitize_text(after).splitlines()
    rows: list[Markup] = []
    for hunk in SequenceMatcher(None, before_lines, after_lines).get_grouped_opcodes(context_lines):
        if rows:
            rows.append(_DIFF_LINE_HTML.format("gap", "", "", "⋯"))
        for operation, before_start, before_end, after_start, after_end in hunk:
            before_block: Sequence[str] = before_lines[before_start:before_end]
            after_block: Sequence[str] = after_lines[after_start:after_end]
            if operation == "equal":
                rows += _render_diff_lines(after_block, after_start, "same", "")
                continue
            if operation == "replace":
                marked_texts = render_word_diff("\n".join(before_block), "\n".join(after_block))
                before_block, after_block = (text.split("\n") for text in marked_texts)
            rows += _render_diff_lines(before_block, before_start, "removed", "−")
            rows += _render_diff_lines(after_block, after_start, "added", "+")
    return Markup('<div class="ek-diff">{}</div>').format(Markup().join(rows)) if rows else Markup()


def _render_diff_lines(
    lines: Sequence[str], start_index: int, style: str, sign: str
) -> list[Markup]:
    """Render consecutive diff lines with the class `ek-<style>`. `start_index` is zero-based."""
    return [
        _DIFF_LINE_HTML.format(style, line_number, sign, line)
        for line_number, line in enumerate(lines, start_index + 1)
    ]
