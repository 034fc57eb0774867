"""The exceptions that evalkit raises, and helpers for their messages."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

_MAX_LISTED_OPTIONS = 12


class EvalkitError(Exception):
    """Base class of every evalkit error. The command line prints its message and exits with 2.

    Attributes:
        spent_usd: What the failed operation spent on model calls, or None if that is unknown.
    """

    spent_usd: float | None = 0.0


class ConfigError(EvalkitError):
    """The suite cannot run as configured. Raised before any model call."""


class DataError(EvalkitError):
    """A file cannot be read or written. The message names the file, the line and the cause."""


class BaselineError(EvalkitError):
    """The baseline is missing or stale, or a run was rejected as a baseline."""


class StoreError(EvalkitError):
    """The run store is corrupt, full or from a newer evalkit, or lacks the requested run."""


class ReportError(EvalkitError):
    """The report notebook failed."""


class TrialError(EvalkitError):
    """One trial has no usable result. The run records the message and continues."""


class RunStopped(EvalkitError):
    """The run cannot continue, for example because of invalid credentials or an exhausted budget.

    Attributes:
        run_id: Id of the run under which the finished trials are saved, or None if there is none.
    """

    run_id: str | None = None


class BudgetExhausted(RunStopped):
    """The next request does not fit in `budget_usd`, which all runs of a command share."""


def validate_option_names(
    owner: str, names: Iterable[object], valid_names: Collection[str]
) -> None:
    """Raise a ConfigError that starts with `owner` if one of `names` is not in `valid_names`."""
    for name in names:
        if name not in valid_names:
            suggestion = format_suggestion(str(name), valid_names)
            raise ConfigError(f"{owner} has no option {name!r}. {suggestion}")


def format_suggestion(name: str, options: Iterable[str]) -> str:
    """Return a sentence that suggests the option closest to `name`, or else lists the options."""
    options_by_casefold = {option.casefold(): option for option in options}
    if not options_by_casefold:
        return "There are none."
    if matches := get_close_matches(name.casefold(), options_by_casefold, n=1):
        return f"Did you mean {options_by_casefold[matches[0]]!r}?"
    listing = ", ".join(sorted(options_by_casefold.values())[:_MAX_LISTED_OPTIONS])
    if len(options_by_casefold) > _MAX_LISTED_OPTIONS:
        listing += f" and {len(options_by_casefold) - _MAX_LISTED_OPTIONS} more"
    return f"Choose from: {listing}."
