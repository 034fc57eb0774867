"""Normalization of prose, so that typography, markup and digit grouping do not affect matching."""

import functools
import html
import re
import unicodedata

# Scripts without spaces between words, and Korean, which attaches particles to its words.
UNSPACED_SCRIPT_RANGES = (
    "\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u3005-\u30ff\u3130-\u318f"
    "\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
)
SPACED_SCRIPT_LETTER = rf"[^\W\d_{UNSPACED_SCRIPT_RANGES}]"
_WORD_CHARACTER = rf"[^\W{UNSPACED_SCRIPT_RANGES}]"

_CHARACTER_REPLACEMENTS = {
    **dict.fromkeys("‘’‚‛′ʼ´‹›", "'"),
    **dict.fromkeys("“”„‟″«»「」『』", '"'),
    **dict.fromkeys("‐‑‒–−", "-"),
    **dict.fromkeys("—―", " - "),  # a dash separates words, whereas a hyphen joins them
    **dict.fromkeys("⁄∕", "/"),
    **dict.fromkeys("\u2028\u2029\x85", "\n"),
    **dict.fromkeys("٫。", "."),
    "٬": ",",
    "٪": "%",
    "º": "°",
    "™": "™",  # NFKC would give "TM", which would extend the preceding word
}
_NON_ASCII_REGEX = "[^\x00-\x7f]+"
_SUPERSCRIPT_REGEX = "[⁺⁻⁰¹²³⁴-⁹]+"
_NUMBER_SUBSCRIPT_REGEX = r"[₀-₉](?<=[0-9].)"
# Chinese and Japanese have no space after a clause, even between two numbers.
_CJK_CLAUSE_END_REGEX = r"[，。](?<=\d.)(?=\d)(?!(?<=，)\d{3}(?!\d))"
_SPACE_BEFORE_PERCENT_REGEX = r" %(?<=\d..)(?! ?\d)"  # excludes the modulo operator, as in 7 % 2
_DOUBLE_HYPHEN_REGEX = r"(?<=[\w ])---?(?= )|(?<=\w)---?(?=\w)"

MARKUP_CHARACTER_REGEX = r"[*_`~\\<&${]"
_LATEX_STYLE_COMMAND = r"\\(?:boxed|fbox|text(?:bf|it|rm|tt)?|math(?:bf|it|rm)|emph|underline|mbox)"
# Each rule is (trigger, regex, replacement). For speed, it is skipped if the trigger is absent.
_MARKUP_RULES = [
    # HTML
    ("<", r"(?i)</?(?:b|i|u|em|strong|mark|code)>", ""),
    ("<", r"(?i)<br ?/?>", "\n"),
    ("<", r"<sup>([-\d]+)</sup>", r"^\1"),
    # LaTeX, and backslash escapes
    ("{", r"(?<=\d)\{([,.])\}", r"\1"),
    ("$", r"\$((?:\\\$)?[-\d.,]+(?:\\%)?)\$(?!\d)", r"\1"),
    ("\\", rf"{_LATEX_STYLE_COMMAND}\{{([^{{}}]*)\}}", r"\1"),
    ("\\", rf"{_LATEX_STYLE_COMMAND}\{{([^{{}}]*)\}}", r"\1"),  # repeated for nested commands
    ("\\", r"(?<=,)\\!|\\[()\[\]]", ""),
    ("\\", r"\\[,;: ]", " "),
    ("\\", r"""\\([-$%&#*_.!+"'`~])""", r"\1"),
    # Markdown. An asterisk between spaces or between digits is an operator, and is kept.
    ("*", r"\*\*(?:(?<![\w*]..)|(?=[\d.,]++\*\*(?![\w*])))([\d.,]++)\*\*", r"\1"),
    ("*", r"\*(?<!\*\*)(?!(?<=\d.)\**+\d|(?<=\s.)\**+\s)\**", ""),
    ("_", rf"_(?<!__)(?:(?<!{_WORD_CHARACTER}_)_*|_*+(?!{_WORD_CHARACTER}))", ""),
    ("`", r"`+", ""),
    ("~", r"~~", ""),
    # LaTeX's non-breaking space, after a digit
    ("~", r"(?<=\d)~(?=\d{3}(?!\d)|[^\W\d])", " "),
]
_LINK_REGEX = rf"""(?x)
    (?<!{_WORD_CHARACTER})(?<![.)\]])  # excludes citations and indexes: 42[1](url), rows[0][1]
    \[(?P<text>[^\[\]]++)\]
    (?:\((?:[^()\s]|\([^()\s]*+\))*+(?:[ ]"[^"\n]*+")?\) | \[[\w -]*+\])
    | <a\s[^<>]*+> | </a>
"""
_HTML_ENTITY_REGEX = r"&(?:[a-z]{2,8}|#\d{1,6}|#[xX][0-9a-fA-F]{1,5});"

_DIGIT_SEQUENCE_REGEX = r"[0-9][0-9,.'_ ]{3,}[0-9]"
_GROUPED_NUMBER_REGEX = r"""(?xa)
    (?<!\w)(?<![^A-Za-z.]\.)(?<!\d[,'])[1-9]\d{0,2}(?:
        ([,'_])\d{3}(?:\1\d{3})*+(?!\1\d)   # 1,250,000 and 1'250'000
      | (?:,\d\d(?=,))++,\d{3}(?!,\d)       # 12,50,000 (Indian grouping)
      | (?:\.\d{3})++(?=,\d)                # 1.250,50
      | (?:\.\d{3}){2,}+(?!\.\d)            # 1.250.000, but not 1.250, which is a decimal
    )(?!\d)
    # Spaces are separators only if all adjacent groups have 3 digits, unlike in a phone number.
    | (?<![\w.+/:^])(?<!\d[-,' ])[1-9]\d{0,2}(?:[ ]\d{3})++(?![-/ ]?\d)
"""


@functools.cache
def get_pattern(regex: str) -> re.Pattern[str]:
    """Return the compiled form of a regex constant, compiling it on first use.

    Character classes with large Unicode ranges are too slow to compile at import. The cache in
    `re` is bounded, so users' patterns could evict them.
    """
    return re.compile(regex)


def strip_links(text: str) -> str:
    """Replace each Markdown or HTML link with its visible text."""
    if "]" not in text and "</a>" not in text:
        return text
    return get_pattern(_LINK_REGEX).sub(r"\g<text>", text)


def normalize_prose(
    text: str, *, ignore_case: bool = False, keep_markup: bool = False, keep_links: bool = False
) -> str:
    """Convert text to one line with plain punctuation, no markup, and no digit separators.

    Args:
        text: The text to normalize.
        ignore_case: Whether to also fold the letter case.
        keep_markup: Whether to keep Markdown, HTML and LaTeX, including links.
        keep_links: Whether to keep links, with their URLs, while removing other markup.
    """
    if not (keep_markup or keep_links):
        text = strip_links(text)
    if not keep_markup and "&" in text:
        text = get_pattern(_HTML_ENTITY_REGEX).sub(lambda match: html.unescape(match[0]), text)
    if not text.isascii():
        text = _normalize_unicode(text)
    if not keep_markup:
        text = _strip_markup(text)
    text = get_pattern(_DIGIT_SEQUENCE_REGEX).sub(_remove_digit_separators, text)
    text = text.replace("\n> ", "\n")  # a blockquote has a marker on each continuation line
    text = " ".join(text.split())
    text = get_pattern(_SPACE_BEFORE_PERCENT_REGEX).sub("%", text)
    return _fold_case(text) if ignore_case else text


def _strip_markup(text: str) -> str:
    """Remove emphasis and escapes, and convert a double hyphen to a spaced dash."""
    if get_pattern(MARKUP_CHARACTER_REGEX).search(text):
        for trigger, regex, replacement in _MARKUP_RULES:
            if trigger in text:
                text = get_pattern(regex).sub(replacement, text)
    if "--" in text:
        text = get_pattern(_DOUBLE_HYPHEN_REGEX).sub(" - ", text)
    return text


def _remove_digit_separators(digit_sequence: re.Match[str]) -> str:
    """Return a matched digit sequence without its group separators: 1,250 becomes 1250.

    `_GROUPED_NUMBER_REGEX` is slow, so it is applied only to the match and to the two characters
    on each side that its lookarounds need.
    """
    start, end = digit_sequence.span()
    prefix = digit_sequence.string[max(0, start - 2) : start]
    suffix = digit_sequence.string[end : end + 2]
    text = get_pattern(_GROUPED_NUMBER_REGEX).sub(
        lambda number: re.sub(r"\D", "", number[0]), prefix + digit_sequence[0] + suffix
    )
    return text[len(prefix) : len(text) - len(suffix)]


def _fold_case(text: str) -> str:
    """Fold the letter case, and map the Turkish dotted and dotless i to a plain i."""
    return text.casefold().replace("i\u0307", "i").replace("ı", "i")


def _normalize_unicode(text: str) -> str:
    """Replace non-ASCII punctuation, digits and compatibility characters with plain ones."""
    text = get_pattern(_CJK_CLAUSE_END_REGEX).sub(r"\g<0> ", text)
    text = get_pattern(_NUMBER_SUBSCRIPT_REGEX).sub(r"_\g<0>", text)
    text = get_pattern(_NON_ASCII_REGEX).sub(_normalize_non_ascii_span, text)
    return unicodedata.normalize("NFC", text)


def _normalize_non_ascii_span(span: re.Match[str]) -> str:
    """Normalize consecutive non-ASCII characters. A superscript gets a caret: ² becomes ^2."""
    text = get_pattern(_SUPERSCRIPT_REGEX).sub(lambda exponent: f"^{exponent[0]}", span[0])
    return "".join(map(_normalize_character, text))


@functools.cache
def _normalize_character(character: str) -> str:
    """Return the plain equivalent of a character, which is "" for an invisible one."""
    if character in _CHARACTER_REPLACEMENTS:
        return _CHARACTER_REPLACEMENTS[character]
    if unicodedata.category(character) == "Cf" or character in "\ufe0e\ufe0f":
        return ""  # soft hyphens, zero-width spaces, direction marks and variation selectors
    if character.isdecimal():
        return str(int(character))
    compatibility_form = unicodedata.normalize("NFKC", character)
    replacement = "".join(_CHARACTER_REPLACEMENTS.get(c, c) for c in compatibility_form)
    is_fraction = character.isnumeric() and "/" in replacement
    return f" {replacement}" if is_fraction else replacement  # 1½ must not become 11/2
