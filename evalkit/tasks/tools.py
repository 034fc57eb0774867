"""The tools that a Prompt's model can call: Python functions, or JSON definitions and a handler."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, get_type_hints

from evalkit._utils.binding import get_function_name, is_async_callable
from evalkit._utils.redaction import format_error
from evalkit._utils.structured import Schema
from evalkit._utils.text import to_text, truncate_line
from evalkit.errors import ConfigError, RunStopped
from evalkit.pipeline.context import TrialContext
from evalkit.providers.messages import Json, ToolCall, ToolResult


class Tool(ABC):
    """A function that a model can call.

    A parameter named `fixture` is hidden from the model, and receives the result of `setup`.

    Attributes:
        function: The function that executes a call.
        name: The name by which the model calls the tool.
        definition: The name, description and input schema that are sent to the model.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        description: str | None,
        schema: Mapping[str, Any],
    ) -> None:
        self.function = function
        self.name = name
        self.definition: Json = {
            "name": name,
            "description": description or "",
            "input_schema": dict(schema),
        }
        self._has_fixture_parameter = "fixture" in inspect.signature(function).parameters

    @abstractmethod
    def _bind_arguments(self, arguments: Any) -> partial[Any]:
        """Apply the model's arguments to the function. Raise ValueError if they are invalid."""

    async def call(self, arguments: Any, context: TrialContext) -> Any:
        """Validate the model's arguments, call the function, and return its result."""
        call = self._bind_arguments(arguments)
        if self._has_fixture_parameter:
            call = partial(call, fixture=context.fixture)
        return await context.call(call, is_async_callable(self.function))


class _FunctionTool(Tool):
    """A tool whose description is a function's docstring, and whose schema is its annotations."""

    def __init__(self, function: Callable[..., Any]) -> None:
        import pydantic

        name = get_function_name(function)
        unwrapped_function = getattr(function, "func", function)  # for a functools.partial
        hints = get_type_hints(unwrapped_function, include_extras=True)
        fields: Json = {
            p.name: (hints.get(p.name, str), ... if p.default is p.empty else p.default)
            for p in inspect.signature(function).parameters.values()
            if p.name != "fixture" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        config = pydantic.ConfigDict(extra="forbid")
        self._arguments_model = pydantic.create_model(name, __config__=config, **fields)
        schema = self._arguments_model.model_json_schema()
        super().__init__(function, name, inspect.getdoc(unwrapped_function), schema)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the function, because a generated pydantic model cannot be pickled."""
        return _FunctionTool, (self.function,)

    def _bind_arguments(self, arguments: Any) -> partial[Any]:
        return partial(self.function, **dict(self._arguments_model.model_validate(arguments)))


class _SchemaTool(Tool):
    """A tool defined in Claude's or OpenAI's JSON format, and run by `handler(name, arguments)`."""

    def __init__(self, definition: Mapping[str, Any], handler: Callable[..., Any] | None) -> None:
        fields = definition.get("function", definition)  # OpenAI's format nests them
        if not isinstance(fields, Mapping):
            fields = {}
        name = fields.get("name")
        schema = fields.get("input_schema", fields.get("parameters"))
        if not isinstance(name, str) or not isinstance(schema, Mapping):
            raise ConfigError(
                "A tool needs a `name`, and `input_schema` or `parameters`: "
                + truncate_line(to_text(definition))
            )
        if handler is None:
            raise ConfigError(f"The tool {name} needs a `handler(name, arguments)`.")
        try:
            inspect.signature(handler).bind_partial("name", {})
        except TypeError:
            handler_name = get_function_name(handler)
            raise ConfigError(f"{handler_name}() must take (name, arguments).") from None
        self._schema = Schema(dict(schema))
        super().__init__(handler, name, fields.get("description"), schema)

    def _bind_arguments(self, arguments: Any) -> partial[Any]:
        return partial(self.function, self.name, self._schema.parse(to_text(arguments)))


def build_tools_by_name(
    definitions: Sequence[Callable[..., Any] | Mapping[str, Any]],
    handler: Callable[..., Any] | None,
) -> dict[str, Tool]:
    """Build a Tool from each function or JSON definition. `handler` executes the latter."""
    if handler and not any(isinstance(definition, Mapping) for definition in definitions):
        raise ConfigError("`handler` executes tools that are JSON schemas, but `tools` has none.")
    tools = (
        _SchemaTool(definition, handler)
        if isinstance(definition, Mapping)
        else _FunctionTool(definition)
        for definition in definitions
    )
    return {tool.name: tool for tool in tools}


async def execute_tool_call(
    call: ToolCall, tools: dict[str, Tool], context: TrialContext
) -> ToolResult:
    """Execute one tool call, and add it to the transcript.

    An exception becomes a failed result, which is sent to the model as it would be in production.
    """
    failed = False
    try:
        with context.spans.start_span("execute_tool", call.name):
            if call.name not in tools:
                raise LookupError(f"There is no tool named {call.name!r}.")
            text = to_text(await tools[call.name].call(call.arguments, context))
    except RunStopped:
        raise
    except Exception as error:
        text = format_error(error)
        failed = True
    entry = {"name": call.name, "arguments": call.arguments, "result": text, "failed": failed}
    context.transcript.append({"type": "tool_call", **entry})
    return ToolResult(call, text, failed)
