"""Parsing of numerals in prose. A numeral is parsed completely or not at all."""

import functools
import re
from decimal import Decimal
from typing import NamedTuple

from evalkit.scorers.normalization import SPACED_SCRIPT_LETTER, get_pattern, normalize_prose

_MULTIPLIERS_BY_EXPONENT = {
    2: "hundred 百",
    3: "thousand k K 千 천",
    4: "万 萬 만",
    5: "lakh",
    6: "million M",
    7: "crore",
    8: "亿 億 억",
    9: "billion bn B",
    12: "trillion",
}
_EXPONENTS_BY_MULTIPLIER = {
    multiplier: exponent
    for exponent, multipliers in _MULTIPLIERS_BY_EXPONENT.items()
    for multiplier in multipliers.split()
}

# Fragments of the regexes below.
_CURRENCY_SYMBOL = "[$¢-¥֏؋৳฿៛₠-⃀]"
_MULTIPLIER_WORD = (
    r"(?:[ ]?(?i:dozen|hundred|thousand|[mb]illion|trillion|lakh|crore)s?|k|[ ]?bn)\b"
)
_CJK_MULTIPLIER = "[百千천万萬만亿億억]+(?![克米瓦卡分])"  # excludes units such as 千克 (kilogram)
_BRACED_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*+\}"
_ANY_EXPONENT = (
    rf"(?:\^|\*\*)(?:{_BRACED_GROUP}|\(-?[\d./]+\)|[-+]?\d+(?:\.\d+)?|{SPACED_SCRIPT_LETTER})"
)
_INTEGER_EXPONENT = r"(?:\^|\*\*)[{(]?([-+]?\d{1,3})[})]?"
_TIMES_SIGN = r"[ ]?(?:[x×*·⋅]|\\times|\\cdot)[ ]?"
_DECIMAL = r"(?:\d+(?:[.,]\d+)?|\.\d+)"

_LATEX_FRACTION_REGEX = r"\\[dtc]?frac ?(?:\{(-?[\d.]+)\}|(\d)) ?(?:\{(-?[\d.]+)\}|(\d))"
_LATEX_DEGREES_REGEX = r"\^\{?\\circ\}?"
_LATEX_COMMAND_BEFORE_NUMBER_REGEX = r"\\[a-z]+(?=-?\d)"

# Matches the full extent of one numeral, even if it has no single value, so that a part of it is
# never parsed as a number.
_NUMERAL_REGEX = rf"""(?x)
    # Digits that are not a numeral: those of a name or a unit (A12, GPT-4, v1.2, x_1, m^2),
    (?P<ignored>(?<={SPACED_SCRIPT_LETTER})(?<!USD|EUR|GBP|JPY|CNY|INR|CHF)[-_]?\d++(?:[.,]\d+)*+
      | {_ANY_EXPONENT} | _{_BRACED_GROUP}
      # and those of a citation, a URL or a margin of error.
      | (?<=[\w.)\]])\[\d++\] | 【[\d:]++†[^】]{{0,200}}】 | ://\S++ | (?:±|\+/-|\\pm)[ ]?[\d.]++)
    # A LaTeX expression, which is a numeral that is not evaluated.
    | \\(?:[dtc]?frac|binom|sqrt(?:\[\d+\])?)(?:{_BRACED_GROUP}){{1,2}}
    # Any other numeral: a sign, a currency, the digits and their separators, then a multiplier.
    | (?P<minus>(?<![\d)%}}])(?<!{SPACED_SCRIPT_LETTER})-|(?<=[={{])[ ]?-[ ]|[负負]
        |(?<=\b[Nn]egative)[ ]|(?<=\b[Mm]inus)(?<!\d.minus)(?<!or.minus)[ ])?
      (?P<currency>(?:(?<=-)[A-Z]{{1,3}})?{_CURRENCY_SYMBOL}[ ]?|(?<=-)[A-Z]{{3}}[ ]?)?
      (?P<minus_after_currency>-(?<!\d-))?
      (?P<magnitude>
        (?:√\(?|\\sqrt[ ]|(?<=π)/|(?<=\\pi)/|(?<![\w.)\]])\.)?
        \d++(?:[ ]\d+(?=/\d))?
        (?:
          (?:[-.,/:_'xh]|[ ]/[ ]|/-|[eE][-+]?|{_TIMES_SIGN}(?=10(?:\^|\*\*))|{_CJK_MULTIPLIER})
          \d++
        )*+
        (?:{_ANY_EXPONENT})?
        (?:[ ]?(?:π|\\pi\b))?
      )
      (?P<multiplier>(?:{_MULTIPLIER_WORD}|{_CJK_MULTIPLIER}|(?(currency)[KMB]\b|(?!)))*+)
"""
_SCIENTIFIC_REGEX = rf"({_DECIMAL})(?:[eE]([-+]?\d{{1,3}})|{_TIMES_SIGN}10{_INTEGER_EXPONENT})?"
_POWER_REGEX = rf"({_DECIMAL}){_INTEGER_EXPONENT}"
_FRACTION_REGEX = rf"(?:(\d+) )?({_DECIMAL}) ?/ ?(-?{_DECIMAL})"
_MULTIPLIER_REGEX = "|".join(sorted(_EXPONENTS_BY_MULTIPLIER, key=len, reverse=True))
_DIGIT_REGEX = r"[\d¼-¾⅐-⅞]"


class Numeral(NamedTuple):
    """A numeral in a text.

    Attributes:
        text: The numeral after normalization.
        value: Its value, or None for a form that is not evaluated, such as a date, a time, a range
            or a root.
    """

    text: str
    value: Decimal | None


def find_last_numeral(text: str) -> Numeral | None:
    """Return the last numeral in a text, or None if there is none."""
    digit_pattern = get_pattern(_DIGIT_REGEX)
    # Normalization is slow, so it is applied one sentence at a time, from the end.
    sentences = text.replace("\n\n", ". ").split(". ")
    for sentence in filter(digit_pattern.search, reversed(sentences)):
        matches = list(get_pattern(_NUMERAL_REGEX).finditer(_normalize_math(sentence)))
        for match in reversed(matches):
            if not match["ignored"] and digit_pattern.search(match[0]):
                return Numeral(match[0].strip(), _evaluate_numeral(match))
    return None


@functools.lru_cache(maxsize=1024)
def parse_single_number(text: str) -> Decimal | None:
    """Return the value of a text that is exactly one number, or else None.

    A decimal comma is rejected: in a dataset that has "12,5", "1,250" would be ambiguous.
    """
    match = get_pattern(_NUMERAL_REGEX).fullmatch(_normalize_math(text).removesuffix("%").strip())
    return _evaluate_numeral(match) if match and "," not in match[0] else None


def _normalize_math(text: str) -> str:
    """Normalize prose, and convert simple LaTeX fractions and degree signs to plain text."""
    text = normalize_prose(text)
    if "\\" not in text:
        return text
    text = get_pattern(_LATEX_FRACTION_REGEX).sub(_convert_latex_fraction, text)
    text = get_pattern(_LATEX_DEGREES_REGEX).sub("°", text)
    return get_pattern(_LATEX_COMMAND_BEFORE_NUMBER_REGEX).sub(r"\g<0> ", text)


def _convert_latex_fraction(match: re.Match[str]) -> str:
    """Format a matched LaTeX fraction as "1/2", with a space after a preceding digit or letter."""
    previous_character = match.string[match.start() - 1 : match.start()]
    fraction = "/".join(filter(None, match.groups()))
    return f" {fraction}" if previous_character.isalnum() else fraction


def _evaluate_numeral(match: re.Match[str]) -> Decimal | None:
    """Compute the value of a `_NUMERAL_REGEX` match, or None if it is not a single number."""
    try:
        value = _parse_magnitude(match["magnitude"] or "")
    except ArithmeticError:  # for example, 1/0
        return None
    if value is None:
        return None
    multiplier_text = match["multiplier"]
    if len(multiplier_text) > 1:  # the one-letter multipliers are case-sensitive
        multiplier_text = multiplier_text.lower()
    for multiplier in get_pattern(_MULTIPLIER_REGEX).findall(multiplier_text):
        value = value.scaleb(_EXPONENTS_BY_MULTIPLIER[multiplier])
    if "dozen" in multiplier_text:
        value *= 12
    is_negative = bool(match["minus"]) != bool(match["minus_after_currency"])  # two signs cancel
    return value.copy_negate() if is_negative else value


def _parse_magnitude(text: str) -> Decimal | None:
    """Parse a decimal, scientific notation, a power or a fraction. Return None for other forms."""
    text = text.replace(",", ".")  # group separators were removed, so this is a decimal comma
    if match := get_pattern(_SCIENTIFIC_REGEX).fullmatch(text):
        return Decimal(f"{match[1]}e{match[2] or match[3] or 0}")
    if match := get_pattern(_POWER_REGEX).fullmatch(text):
        return Decimal(match[1]) ** int(match[2])
    if match := get_pattern(_FRACTION_REGEX).fullmatch(text):
        integer_part, numerator, denominator = map(Decimal, match.groups("0"))
        return integer_part + numerator / denominator
    return None
