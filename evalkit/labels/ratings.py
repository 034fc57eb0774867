"""Pairing and parsing the ratings that `ek.agreement` receives."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import isfinite
from typing import Any, Literal

from evalkit._utils.redaction import replace_lone_surrogates
from evalkit.cases import parse_bool
from evalkit.errors import ConfigError

RatingType = Literal["pass/fail", "nominal", "scale"]

_PASS_RATINGS = (1, "Y", "y")  # True and 1.0 compare equal to 1
_FAIL_RATINGS = (0, "N", "n")


def parse_ratings(
    human: Iterable[Any], judge: Iterable[Any]
) -> tuple[RatingType, Sequence[Any], Sequence[Any]]:
    """Pair two raters' values, detect the type of rating, and convert the values to that type.

    `ek.agreement` documents the rules and the errors.

    Returns:
        The type of rating, the human ratings and the judge's ratings.
    """
    pairs = [pair for pair in _pair_ratings(human, judge) if None not in pair]
    if not pairs:
        raise ConfigError("No item has a rating from both the human and the judge.")
    human_ratings, judge_ratings = zip(*pairs, strict=True)
    all_ratings = human_ratings + judge_ratings
    if all(rating in _PASS_RATINGS or rating in _FAIL_RATINGS for rating in all_ratings):
        human_passed = [rating in _PASS_RATINGS for rating in human_ratings]
        judge_passed = [rating in _PASS_RATINGS for rating in judge_ratings]
        return "pass/fail", human_passed, judge_passed
    if any(isinstance(rating, str) for rating in all_ratings):
        human_names = [format_level(rating) for rating in human_ratings]
        judge_names = [format_level(rating) for rating in judge_ratings]
        return "nominal", human_names, judge_names
    if any(isinstance(rating, bool) for rating in all_ratings):
        raise ConfigError(
            "The ratings mix pass/fail with a scale. Convert the scale to pass/fail first, as in "
            "`scores >= 4`."
        )
    return "scale", human_ratings, judge_ratings


def _pair_ratings(human: Iterable[Any], judge: Iterable[Any]) -> Iterable[tuple[Any, Any]]:
    """Align and parse the two raters' ratings, dropping pairs that contain None or NaN."""
    import pandas as pd

    if any(isinstance(ratings, str | dict | pd.DataFrame) for ratings in (human, judge)):
        raise ConfigError("Give each rater's ratings as a Series or a list.")
    if not (isinstance(human, pd.Series) and isinstance(judge, pd.Series)):
        human = list(human)
        judge = list(judge)
        if len(human) != len(judge):
            raise ConfigError(
                f"There are {len(human)} human ratings and {len(judge)} of the judge's."
            )
    human_series = pd.Series(human, dtype=object)
    judge_series = pd.Series(judge, dtype=object)
    if not human_series.index.equals(judge_series.index):
        if not (human_series.index.is_unique and judge_series.index.is_unique):
            raise ConfigError("The two Series cannot be paired, since an index has duplicates.")
        human_series, judge_series = human_series.align(judge_series, join="inner")
    is_complete = human_series.notna().to_numpy() & judge_series.notna().to_numpy()
    return zip(
        map(_parse_rating, human_series[is_complete]),
        map(_parse_rating, judge_series[is_complete]),
        strict=True,
    )


def _parse_rating(value: Any) -> bool | float | str | None:
    """Parse a value's text as a number, a bool or a nominal label. Blank text gives None.

    Parsing the text makes a CSV's "4" or "TRUE" the same rating as 4 or True.
    """
    text = str(value).strip()
    with suppress(ValueError):
        number = float(text)
        return number if isfinite(number) else text
    if len(text) > 1:  # a single letter such as "F" is more likely a multiple-choice answer
        with suppress(ValueError):
            return parse_bool(text)
    return replace_lone_surrogates(text) or None


def format_level(level: bool | float | str) -> str:
    """Return a rating's display name, such as "pass" for True and "4" for 4.0."""
    if isinstance(level, bool):
        return "pass" if level else "fail"
    return level if isinstance(level, str) else f"{level:.12g}"
