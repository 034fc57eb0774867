"""Binding of the parameters of a user's function, by name, to case columns and injected values."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any

from evalkit.errors import ConfigError, format_suggestion


@dataclass(frozen=True)
class FunctionBinding:
    """A function, and the source of each of its arguments.

    Attributes:
        function: The user's function.
        column_parameters: Maps a parameter to the case column that it receives.
        injected_parameters: Maps a parameter to the name of a value that evalkit supplies.
        optional_parameters: The parameters that have a default.
        positional_parameters: The positional-only parameters, in order.
        is_async: Whether `function` is a coroutine function.
    """

    function: Callable[..., Any]
    column_parameters: dict[str, str]
    injected_parameters: dict[str, str]
    optional_parameters: frozenset[str]
    positional_parameters: tuple[str, ...]
    is_async: bool

    def build_call(
        self, case: Mapping[str, Any], injected_values: Mapping[str, Any]
    ) -> Callable[[], Any]:
        """Return the function with its arguments for one case applied.

        For a blank cell, a parameter gets its default. Without one, it gets "" for the column
        `input` and None for any other.
        """
        arguments = {
            parameter: injected_values[name] for parameter, name in self.injected_parameters.items()
        }
        for parameter, column in self.column_parameters.items():
            value = case.get(column)
            if value is not None:
                arguments[parameter] = value if type(value) is str else _copy_containers(value)
            elif parameter not in self.optional_parameters:
                arguments[parameter] = "" if column == "input" else None
        if not self.positional_parameters:
            return partial(self.function, **arguments)
        positional_arguments = [
            arguments.pop(name) for name in self.positional_parameters if name in arguments
        ]
        return partial(self.function, *positional_arguments, **arguments)


class SharedList(list[Any]):
    """A list that is passed to a function without being copied, so its changes persist."""


def _copy_containers(value: Any) -> Any:
    """Copy nested lists and dicts, so that a function cannot modify the case."""
    if isinstance(value, list) and not isinstance(value, SharedList):
        return [_copy_containers(item) for item in value]
    if isinstance(value, dict):
        return {key: _copy_containers(item) for key, item in value.items()}
    return value


def bind_parameters(
    function: Callable[..., Any],
    columns: Collection[str],
    injected_names: Collection[str],
    fallback_name: str | None = None,
) -> FunctionBinding:
    """Match each parameter of `function` to the injected value or the column of the same name.

    Args:
        function: The user's function.
        columns: Names of the cases' columns.
        injected_names: Names of the values that evalkit supplies. They take priority over columns.
        fallback_name: The column or injected value for the only required parameter without a
            match. If all parameters are optional and none matches, the first one gets it.

    Raises:
        ConfigError: If a required parameter has no match.
    """
    parameters = get_named_parameters(function)
    names = [parameter.name for parameter in parameters]
    optional_names = frozenset(p.name for p in parameters if p.default is not p.empty)
    preset_names = (
        function.keywords.keys() - injected_names if isinstance(function, partial) else ()
    )
    available_names = {*columns, *injected_names}

    sources = {
        name: source
        for name in names
        for source in (name.lower(), name)  # headers are lowercased, but an exact match wins
        if source in available_names and name not in preset_names
    }
    unmatched_names = [name for name in names if name not in sources and name not in optional_names]

    if fallback_name in available_names and fallback_name not in sources.values():
        if names and not sources and not unmatched_names and names[0] not in preset_names:
            unmatched_names = names[:1]
        if len(unmatched_names) == 1 and not _is_misspelled_expected(unmatched_names[0], columns):
            sources[unmatched_names.pop()] = fallback_name
    if unmatched_names:
        raise _build_unmatched_error(function, unmatched_names[-1], available_names)

    return FunctionBinding(
        function,
        column_parameters={
            name: source for name, source in sources.items() if source not in injected_names
        },
        injected_parameters={
            name: source for name, source in sources.items() if source in injected_names
        },
        optional_parameters=optional_names,
        positional_parameters=tuple(p.name for p in parameters if p.kind is p.POSITIONAL_ONLY),
        is_async=is_async_callable(function),
    )


def _is_misspelled_expected(name: str, columns: Collection[str]) -> bool:
    """Return whether `name` is close to the name of one of the `expected*` columns."""
    expected_columns = [column for column in columns if column.startswith("expected")]
    return bool(get_close_matches(name, expected_columns, cutoff=0.85))


def _build_unmatched_error(
    function: Callable[..., Any], name: str, available_names: Collection[str]
) -> ConfigError:
    """Build the error for the required parameter `name`, which matches no available name."""
    if name in ("prompt", "model"):
        advice = f"Give it with ek.Function(..., {name}=...), or under `task` in a suite file."
    else:
        advice = f"{format_suggestion(name, available_names)} To rename a column, use `columns`."
    function_name = get_function_name(function)
    return ConfigError(f"{function_name}() takes {name!r}, which no case has. {advice}")


def get_named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters of `function`, except `*args` and `**kwargs`.

    Raises:
        ConfigError: If `function` is not callable, or has no signature.
    """
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError) as error:
        message = f"Expected a function with named parameters, not {function!r}."
        raise ConfigError(message) from error
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def get_function_name(function: Callable[..., Any]) -> str:
    """Return the name of a function, of the function in a partial, or of a callable's class."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def is_async_callable(function: Callable[..., Any]) -> bool:
    """Return whether `function` is a coroutine function, or has an async `__call__`."""
    return any(map(inspect.iscoroutinefunction, [function, type(function).__call__]))
