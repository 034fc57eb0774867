"""Searching prose for terms and labels, with word boundaries, number boundaries and negation."""

import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence

from evalkit.scorers.normalization import (
    MARKUP_CHARACTER_REGEX,
    SPACED_SCRIPT_LETTER,
    UNSPACED_SCRIPT_RANGES,
    get_pattern,
    normalize_prose,
    strip_links,
)

_MAX_CONTEXT_CHARACTERS = 60  # examined on each side of a match

_UNSPACED_SCRIPT_REGEX = f"[{UNSPACED_SCRIPT_RANGES}]"
# Arabic and Hebrew attach particles such as "the", "and" and "in" to the next word.
_PARTICLE_PREFIX_REGEX = r"(?<!\w)(?=.)(?:[وف]?(?:[بك]?ال|لل|[بكل])|[وف]|ו?ש?[בכלמ]?ה?)$"
_NEGATIVE_PREFIX_REGEX = r"(?i)\b(?:non|un)-$"
_NUMBER_REGEX = (
    rf"(?:(?<![\d)%-])(?<!{SPACED_SCRIPT_LETTER})-)?(?:(?<![\w.])\.)?\d+(?:[.,/]\d+)*(?:k\b)?"
)
_HYPHENATED_PREFIX_REGEX = rf"(?:{SPACED_SCRIPT_LETTER}|\d)-"
_HYPHENATED_SUFFIX_REGEX = rf"-(?:{SPACED_SCRIPT_LETTER}|\d)"
_CONTRACTION_SUFFIX_REGEX = r"(?<=\w')[dmst]"

_PRECEDING_NEGATION_REGEX = (
    r"not|no|never|neither|nor|cannot|rather than|instead of"
    r"|nicht|kein|keine[mnrs]?|niet|geen|inte|ikke|nie|pas|non|não|tidak|bukan|không|не|нет"
    r"|غير|ليس|ليست|لا|לא|.*(?:不是|不属于|不太|[不非无無未]|没有|沒有|ไม่ใช่|ไม่)"
)
# Words allowed between a negation and its label. "Only" is excluded: "not only" does not negate.
_FILLER_WORD_REGEX = (
    "an?|the|any|be|been|at|all|about|really|very|quite|entirely|completely|exactly|actually"
    "|considered|deemed|longer|une?|una|uma?|eine?|es|è|é"
)
# In Japanese, Korean, Hindi and Turkish, the negation follows the label.
_FOLLOWING_NEGATION_REGEX = (
    r"""["']? ?(?:(?:では|じゃ|で)(?:ない|なく|ありません)|(?:하지|지) ?않|[이가] ?아[니닙닌]"""
    r"|नहीं|değil)"
)
_OR_SEPARATOR_REGEX = r"""["']? or (?:an? |the )?["']?"""

# The labels "a", "I" and "no" are also common English words. They are treated as such before any
# word except these, which typically follow a label, as in "A is correct".
_ORDINARY_WORD_LOOKAHEAD = (
    r"(?= (?!(?:is|was|seems|looks|fits|best|and|or|nor|but|because|since|as|so|if|for|in|on|to"
    r"|with|here|not|an?|the|this|that|it|there|we|you|he|she|they)\b)[a-z]{2})"
)
# For each such label: a regex for its use as an ordinary word, and a word to substitute for it.
_AMBIGUOUS_LABEL_SUBSTITUTIONS = {
    "a": (rf"(?:(?<![\w'])a|^A|(?<=[.!?] )A){_ORDINARY_WORD_LOOKAHEAD}", "an"),
    "i": (rf"\bI(?:{_ORDINARY_WORD_LOOKAHEAD}|(?='[a-z]))", "we"),
    "no": (rf"\b[Nn]o{_ORDINARY_WORD_LOOKAHEAD}", "not"),
}


class TermMatcher:
    """A text that is normalized once and can then be searched for several terms."""

    def __init__(self, text: str, ignore_case: bool) -> None:
        self._text = text
        self._ignore_case = ignore_case
        self._normalized_texts = [normalize_prose(text, ignore_case=ignore_case)]
        if strip_links(text) != text:  # also search the URLs of links
            text_with_links = normalize_prose(text, ignore_case=ignore_case, keep_links=True)
            self._normalized_texts.append(text_with_links)

    def contains_term(self, term: str) -> bool:
        """Return whether `term` occurs at the start of a word without splitting a number.

        Markup in a term must be present in the text. A term with no letter or digit, such as "—"
        or "**", is searched for literally.
        """
        if not any(map(str.isalnum, term)):
            return unicodedata.normalize("NFC", term) in unicodedata.normalize("NFC", self._text)
        texts = list(self._normalized_texts)
        if get_pattern(MARKUP_CHARACTER_REGEX).search(term) or "--" in term:
            texts += [normalize_prose(self._text, ignore_case=self._ignore_case, keep_markup=True)]
        variants = _build_term_variants(term, self._ignore_case)
        return any(
            any(_find_term_spans(variant, f" {text} ")) for text in texts for variant in variants
        )


@functools.lru_cache(maxsize=4096)
def _build_term_variants(term: str, ignore_case: bool) -> set[str]:
    """Normalize a term and return its dash variants.

    A leading or trailing space is kept, because users add one to require a word boundary.
    """
    normalized_term = normalize_prose(term, ignore_case=ignore_case, keep_markup=True)
    prefix = " " if term[0].isspace() else ""
    suffix = " " if term[-1].isspace() else ""
    return _build_dash_variants(prefix + normalized_term + suffix)


def _build_dash_variants(term: str) -> set[str]:
    """Return a term as it is, without spaces around its dashes, and with them."""
    unspaced_term = term.replace(" - ", "-")
    return {term, unspaced_term, re.sub(r"(?<=\w)-(?=\w)", " - ", unspaced_term)}


def normalize_label(text: str) -> str:
    """Normalize a label or a text that may name one: fold case, expand "n't", replace "_"."""
    text = normalize_prose(text, ignore_case=True).replace("n't ", " not ")
    return " ".join(text.replace("_", " ").split()) if "_" in text else text


class LabelMatcher:
    """A set of classification labels to search texts for.

    Args:
        labels: The labels, each normalized with `normalize_label`.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        variant_label_pairs = [
            (variant, label) for label in labels if label for variant in _build_dash_variants(label)
        ]
        # Longest first, so that "card" does not match within "card arrival". At equal length, a
        # label's exact spelling precedes a variant of another label.
        self._variant_label_pairs = sorted(
            variant_label_pairs, key=lambda pair: (-len(pair[0]), pair[0] != pair[1])
        )
        self._substitutions = [
            substitution
            for label, substitution in _AMBIGUOUS_LABEL_SUBSTITUTIONS.items()
            if label in labels
        ]

    def find_mentions(self, text: str) -> tuple[set[str], set[str]]:
        """Return the labels that `text` names, and the labels that it negates ("not safe")."""
        for regex, replacement in self._substitutions:
            lines = map(normalize_prose, text.splitlines())
            text = "\n".join(get_pattern(regex).sub(replacement, line) for line in lines)
        text = f" {normalize_label(text)} "
        named_labels: set[str] = set()
        negated_labels: set[str] = set()
        negation_end = None
        for start, end, label in sorted(self._find_label_spans(text)):
            # In "not billing or shipping", the negation extends to the second label.
            extends_negation = negation_end is not None and (
                get_pattern(_OR_SEPARATOR_REGEX).fullmatch(text, negation_end, start)
            )
            if extends_negation or _is_negated(text, start, end):
                negated_labels.add(label)
                negation_end = end
            else:
                named_labels.add(label)
        return named_labels, negated_labels

    def _find_label_spans(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Yield `(start, end, label)` for each non-overlapping, complete-word match."""
        matched_indexes: set[int] = set()
        for variant, label in self._variant_label_pairs:
            if variant not in text:  # fast path for datasets with many labels
                continue
            for start, end in _find_term_spans(variant, text):
                indexes = range(start, end)
                if _is_complete_word(text, start, end) and matched_indexes.isdisjoint(indexes):
                    matched_indexes.update(indexes)
                    yield start, end, label


def _is_negated(text: str, start: int, end: int) -> bool:
    """Return whether a negation directly precedes or follows `text[start:end]`."""
    preceding_text = text[max(0, start - _MAX_CONTEXT_CHARACTERS) : start].rstrip("\"' ")
    words = [word.lstrip("\"'([-") for word in preceding_text.split()[-5:]]
    while words and get_pattern(_FILLER_WORD_REGEX).fullmatch(words[-1]):
        words.pop()
    negation_pattern = get_pattern(_PRECEDING_NEGATION_REGEX)
    if any(negation_pattern.fullmatch(" ".join(words[-word_count:])) for word_count in (1, 2)):
        return True
    return get_pattern(_FOLLOWING_NEGATION_REGEX).match(text, end) is not None


def _find_term_spans(term: str, text: str) -> Iterator[tuple[int, int]]:
    """Yield `(start, end)` for each occurrence that starts a word and does not split a number.

    `text` must have a space at each end, so that the adjacent characters always exist.
    """
    start = text.find(term)
    while start >= 0:
        end = start + len(term)
        splits_number = _is_inside_number(text, start) or _is_inside_number(text, end)
        if not splits_number and _is_word_start(text, start):
            yield start, end
        start = text.find(term, start + 1)


def _is_inside_number(text: str, index: int) -> bool:
    """Return whether a term boundary before `text[index]` would split a number."""
    adjacent = text[max(0, index - 1) : index + 1]
    if " " in adjacent or not (adjacent[0].isdigit() or adjacent[-1].isdigit()):
        return False
    if adjacent.isdigit():
        return True
    window_start = max(0, index - _MAX_CONTEXT_CHARACTERS)
    window_end = index + _MAX_CONTEXT_CHARACTERS
    for number in get_pattern(_NUMBER_REGEX).finditer(text, window_start, window_end):
        if number.start() < index < number.end():
            # A list, a date or an IP address consists of separate numbers.
            has_several_separators = sum(map(number[0].count, ".,/")) > 1
            is_before_zero_decimals = text[index : number.end()].rstrip("0") == "."  # 50.00 is 50
            return not (has_several_separators or is_before_zero_decimals)
    return False


def _is_word_start(text: str, index: int) -> bool:
    """Return whether a word starts at `index`.

    A word may start after an Arabic or Hebrew particle, but not after "non-" or "un-".
    """
    character = text[index]
    previous_character = text[index - 1]
    if previous_character == " ":
        return True
    if character.isdigit():
        return not _is_spaced_script_letter(previous_character)
    if not _is_spaced_script_letter(character):
        return True
    if _is_spaced_script_letter(previous_character):
        return _is_preceded_by(_PARTICLE_PREFIX_REGEX, text, index)
    return not _is_preceded_by(_NEGATIVE_PREFIX_REGEX, text, index)


def _is_complete_word(text: str, start: int, end: int) -> bool:
    """Return whether a span from `_find_term_spans` is a complete word.

    For example, "bug" is not complete in "bugs", "bug-free" or "anti-bug".
    """
    next_character = text[end]
    if get_pattern(_CONTRACTION_SUFFIX_REGEX).fullmatch(text, start, end):  # the "d" of "I'd"
        return False
    if end - start == 1 and next_character in "+-":  # the grade "A-" is not the label "A"
        return False
    hyphenated_prefix = get_pattern(_HYPHENATED_PREFIX_REGEX).match(text, max(0, start - 2))
    has_prefix = text[start - 1].isdigit() or hyphenated_prefix
    if has_prefix and not _is_unspaced_script(text[start]):
        return False
    has_suffix = (
        next_character.isdigit()
        or _is_spaced_script_letter(next_character)
        or get_pattern(_HYPHENATED_SUFFIX_REGEX).match(text, end)
    )
    return not has_suffix or _is_unspaced_script(text[end - 1])


def _is_unspaced_script(character: str) -> bool:
    """Return whether a character is from a script in which a word may start anywhere."""
    return get_pattern(_UNSPACED_SCRIPT_REGEX).match(character) is not None


def _is_spaced_script_letter(character: str) -> bool:
    """Return whether a character is a letter of a script that separates words with spaces.

    Combining marks count as letters, because Unicode classifies Hindi's vowel signs as marks.
    """
    return unicodedata.category(character)[0] in "LM" and not _is_unspaced_script(character)


def _is_preceded_by(regex: str, text: str, index: int) -> bool:
    """Return whether `regex`, which must end in `$`, matches the text just before `index`."""
    window_start = max(0, index - _MAX_CONTEXT_CHARACTERS)
    return get_pattern(regex).search(text, window_start, index) is not None
