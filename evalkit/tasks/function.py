"""The task that calls a Python function."""

from collections.abc import AsyncGenerator, Callable, Collection, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from evalkit._utils.binding import (
    FunctionBinding,
    bind_parameters,
    get_function_name,
    get_named_parameters,
)
from evalkit._utils.fingerprint import compute_fingerprint
from evalkit.cases import Case
from evalkit.errors import ConfigError, TrialError
from evalkit.pipeline.context import TrialContext
from evalkit.pipeline.hook import CallHook
from evalkit.pipeline.request import CallScope
from evalkit.providers.answers import extract_answer
from evalkit.providers.messages import build_tool_call_entry
from evalkit.providers.reported_usage import decode_sdk_message
from evalkit.tasks.app import AppTask, is_usage

_DEFAULT_ASYNC_CONCURRENCY = 64


class Function(AppTask):
    """A task that calls a function, and passes it a prompt and a model id.

    Variants, blame and the workbench can then change the prompt and the model. A function that
    needs none of the keyword arguments can be given to `Suite` directly.

    Args:
        function: A blocking or async function. Its parameters receive the case's columns by name,
            and a single unmatched parameter receives `input`. It returns or yields text or
            JSON-like data, or returns an SDK's message or `{"output", "usage", "model"}`.
        prompt: Text or a Path, passed as text to the function's `prompt` parameter. A file is
            read once, when the task is created.
            Default: that parameter's default, if it is a string.
        model: Model id, passed to the function's `model` parameter. Default: that parameter's
            default, if it is a string.
        price: USD per million tokens, such as `{"input": 1, "output": 5}`, for every model that
            the function calls or reports. Default: each model's published price.

    Attributes:
        function: The wrapped function.
        prompt: Text of the prompt, or None.
        prompt_file: The file that the prompt was read from, or None.
        model: The model id, or None.
        price: The price override, or None.

    Raises:
        ConfigError: If `function` has no signature, or `prompt` is a file name given as a string.
        DataError: If `prompt` is a Path that cannot be read.

    Examples:
        >>> def greet(input, prompt):
        ...     return f"{prompt} {input}"
        >>> task = ek.Function(greet, prompt="Dear")
        >>> suite = ek.Suite([{"input": "Ada", "expected": "Dear Ada"}], task, [ek.exact()])
        >>> suite.run(progress=False).pass_rate
        1.0
    """

    kind = "function"
    _binding: FunctionBinding

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        prompt: str | Path | None = None,
        model: str | None = None,
        price: Mapping[str, float] | None = None,
    ) -> None:
        defaults = {
            parameter.name: parameter.default
            for parameter in get_named_parameters(function)
            if type(parameter.default) is str
        }
        self.function = function
        self.price = price
        self.model = model or defaults.get("model")
        self._set_prompt(defaults.get("prompt") if prompt is None else prompt)

    def __repr__(self) -> str:
        return f"{get_function_name(self.function)}()"

    def bind(self, cases: Sequence[Case], column_names: Collection[str], has_fixture: bool) -> Self:
        """Match the function's parameters to the columns, the prompt, the model and the fixture.

        Args:
            cases: Unused.
            column_names: Names of the cases' columns.
            has_fixture: Whether the suite has a `setup` function.

        Returns:
            A copy that is ready to execute.

        Raises:
            ConfigError: If a required parameter has no match, or the task has a prompt or a model
                that no parameter receives.
        """
        option_names = [name for name in ("prompt", "model") if getattr(self, name) is not None]
        injected_names = [*option_names, "fixture"] if has_fixture else option_names
        binding = bind_parameters(
            self.function, column_names, injected_names, fallback_name="input"
        )
        for name in option_names:
            if name not in binding.injected_parameters.values():
                raise ConfigError(
                    f"A {name} was given, but {self!r} has no `{name}` parameter to receive it."
                )
        return self._copy_with(
            _binding=binding,
            columns=sorted(set(binding.column_parameters.values())),
            concurrency=_DEFAULT_ASYNC_CONCURRENCY if binding.is_async else self.concurrency,
        )

    async def execute(self, case: Case, context: TrialContext) -> Any:
        """Call the function for one case, and record the model calls that it makes.

        Args:
            case: The case's values, by column.
            context: The trial's context.

        Returns:
            The function's output, extracted from any SDK message or usage report.

        Raises:
            TrialError: If the function returns None, or returns after a model call that failed.
        """
        injected_values = {"prompt": self.prompt, "model": self.model, "fixture": context.fixture}
        call = self._binding.build_call(case, injected_values)
        scope = self._create_scope(case, context)
        async with CallHook(context.pipeline, scope, self.price):
            output = await context.call(call, self._binding.is_async)
            # Most outputs are strings, and the type test is much faster than the ABC test.
            if type(output) is not str and isinstance(output, Generator | AsyncGenerator):
                output = await _collect_stream(output, context)
        self._require_successful_calls(scope)
        return output if type(output) is str else await self._extract_output(output, scope, context)

    def get_fingerprint_data(self) -> Any:
        """Return the input of the task's fingerprint.

        Returns:
            The fingerprint of the function's code, the prompt and the model id.
        """
        return [compute_fingerprint(self.function), self.prompt, self.model]

    async def _extract_output(self, output: Any, scope: CallScope, context: TrialContext) -> Any:
        """Extract the output from a usage report or an SDK message. Return any other value as is.

        The usage is added to the trial's, unless `scope` has already recorded that call.
        """
        if _is_usage_report(output):
            await self._add_reported_usage(output, scope, context)
            output = output["output"]
        if output is None:
            raise TrialError(f"{self!r} returned None.")
        reply = None if isinstance(output, str) else decode_sdk_message(output, self.price)
        if reply is None:
            return output
        if not any(recorded.id == reply.id for recorded in context.calls.replies if recorded.wire):
            await context.add_reported_replies([reply])
            tool_entries = [
                build_tool_call_entry(call.name, call.arguments) for call in reply.tool_calls
            ]
            context.transcript += reply.server_calls + tool_entries
        return extract_answer(reply).text


async def _collect_stream(stream: Any, context: TrialContext) -> Any:
    """Consume a generator. Return its items as one string if all are strings, or else as a list."""
    if isinstance(stream, Generator):
        chunks = await context.call(lambda: list(stream), is_async=False)
    else:
        chunks = [chunk async for chunk in stream]
    chunks = [chunk for chunk in chunks if chunk is not None]  # a chat stream's last delta is None
    return "".join(chunks) if all(isinstance(chunk, str) for chunk in chunks) else chunks


def _is_usage_report(output: Any) -> bool:
    """Return whether `output` is a dict of exactly "output", "usage" and, optionally, "model"."""
    return (
        isinstance(output, dict)
        and output.keys() - {"model"} == {"output", "usage"}
        and is_usage(output["usage"])
    )
