"""The keyword options shared by all functions that run a suite, and their validation."""

from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Executor
from typing import Any, TypedDict

from evalkit.errors import ConfigError, format_suggestion
from evalkit.records.run import Trial

CaseFilter = str | Iterable[str] | Mapping[str, Any] | None


class SelectionOptions(TypedDict, total=False):
    """Options that select what a run executes.

    Attributes:
        only: Cases to run: an id, a `"column=value"` filter, or a list of those. A case must
            match one value of every column that is named. Default: all cases.
        scorers: Names of the scorers to apply. A case that none of them applies to is skipped.
            Default: all scorers.
        judges: False skips the judge scorers, except on `must_pass` cases. Default: True.
        repetitions: Number of trials per case. Default: the suite's, or 3 or more for `accept`.
    """

    only: CaseFilter
    scorers: Iterable[str] | str | None
    judges: bool | None
    repetitions: int | None


class ExecutionOptions(TypedDict, total=False):
    """Options that control how a run executes.

    Attributes:
        id: Id of the new run, which must be unused. Default: a UUID.
        resume: Id of a stored run to continue. Only its unfinished and errored trials are run.
            `check` and `accept` refuse if the project's files have changed since it started.
        on_trial: Function called with each `Trial` after it is saved.
        concurrency: Maximum number of trials in progress. Default: adapts to the rate limit for
            a prompt; 64 for async functions, 16 for blocking functions and HTTP, 8 for commands.
        cache: Whether to reuse and store model replies. Default: True, but False for `accept`
            and `check`.
        budget_usd: Spending limit in US dollars. The run stops before it would exceed the limit,
            and can be resumed. Default: no limit.
        batch: Whether to use Anthropic's Message Batches, which cost half and take up to a day.
            Default: False.
        executor: A `concurrent.futures.Executor`, such as a process pool or Dask's, that executes
            the task. Default: this process.
        progress: Whether to show a progress bar. Default: True, but False for `start`.
    """

    id: str | None
    resume: str | None
    on_trial: Callable[[Trial], object] | None
    concurrency: int | None
    cache: bool | None
    budget_usd: float | None
    batch: bool | None
    executor: Executor | None
    progress: bool | None


class RunOptions(SelectionOptions, ExecutionOptions, total=False):
    """All selection and execution options. A value of None means the option's default."""


SELECTION_OPTION_NAMES = SelectionOptions.__optional_keys__

# For each option that has a fixed type: that type, and its description in error messages.
_OPTION_TYPES: dict[str, tuple[Any, str]] = {
    "resume": (str, "a run's id"),
    "on_trial": (Callable, "a function"),
    "executor": (Executor, "a concurrent.futures.Executor"),
    **dict.fromkeys(("judges", "cache", "batch", "progress"), (bool, "True or False")),
}


def validate_run_options(options: RunOptions, unsupported: Collection[str] = ()) -> None:
    """Raise `ConfigError` for an unknown, unsupported or invalid option.

    Args:
        options: The options to validate.
        unsupported: Names of the options that the calling function would ignore.
    """
    values = {name: value for name, value in options.items() if value is not None}
    if unsupported_names := values.keys() & set(unsupported):
        raise ConfigError(f"The option {min(unsupported_names)} does not apply here. Remove it.")
    if unknown_names := options.keys() - RunOptions.__optional_keys__:
        name = min(unknown_names)
        suggestion = format_suggestion(name, RunOptions.__optional_keys__ - set(unsupported))
        raise ConfigError(f"There is no option {name!r}. {suggestion}")
    for name, (option_type, description) in _OPTION_TYPES.items():
        if name in values and not isinstance(values[name], option_type):
            raise ConfigError(f"{name} must be {description}, not {values[name]!r}.")
    for name in ("repetitions", "concurrency"):
        value = values.get(name, 1)
        if not isinstance(value, int) or value < 1:
            raise ConfigError(f"{name} must be a positive integer, not {value!r}.")
    if "id" in values and "resume" in values:
        raise ConfigError("Pass id to start a new run or resume to continue one, not both.")
    if "id" in values and not str(values["id"]).strip():
        raise ConfigError("A run's id cannot be blank.")
