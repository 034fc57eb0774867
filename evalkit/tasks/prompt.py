"""The task that sends a prompt to a model."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from evalkit._utils.fingerprint import compute_fingerprint
from evalkit._utils.redaction import register_secrets
from evalkit._utils.structured import Schema
from evalkit._utils.text import to_text
from evalkit._utils.threads import ThreadPool, Worker, get_running_loop_or_none
from evalkit.cases import Case, read_text
from evalkit.cases.attachment import ATTACHMENTS_COLUMN, Attachment, coerce_attachments
from evalkit.errors import ConfigError, TrialError
from evalkit.pipeline.context import TrialContext, current_trial, pinned_worker
from evalkit.pipeline.core import Pipeline
from evalkit.pipeline.request import TrialState
from evalkit.providers.answers import InvalidResponseError
from evalkit.providers.messages import (
    AssistantTurn,
    Json,
    Message,
    Reply,
    Request,
    Text,
    Turn,
    build_reply_turns,
    parse_chat_message,
)
from evalkit.providers.model import Model
from evalkit.tasks.task import ExpectedCalls, Task
from evalkit.tasks.tools import build_tools_by_name, execute_tool_call
from evalkit.templates.includes import IncludeLoader
from evalkit.templates.template import Template

_DEFAULT_USER_TEMPLATE = "{{ input }}"
_DEFAULT_MAX_TOKENS = 8192
_USER_TEMPLATE_KEY = "user template"


class Prompt(Task):
    """A task that makes one model call per case, or a bounded loop of calls if it has tools.

    A Prompt is also callable. Called inside a function task, it is rate-limited, cached and
    costed with that trial.

    Args:
        model: Id of a Claude model, or a provider prefix and a name, such as "openai:gpt-6-luna".
        system: The system prompt, as text or a Path: a Jinja template over the case's columns.
        user: The user message, as a Jinja template. The default sends the column `input`, which
            may be a list of chat messages.
        max_tokens: Limit on output tokens, thinking included. A truncated reply is an error.
            Default: 8,192.
        schema: A JSON Schema or a pydantic model. The output is then the parsed JSON.
        params: Additional arguments of the SDK's `create` method, such as `extra_headers`.
        tools: The tools that the model may call. Each is a function with a docstring and
            annotations, or a JSON tool definition in Claude's or OpenAI's format.
        handler: Function `(name, arguments)` that executes the tools given as JSON definitions.
        max_turns: Limit on model requests in the tool loop. Exceeding it is an error.
        base_url: URL of the API server. Default: the provider's.
        api_key_env: Name of the environment variable with the API key. Default: the provider's.
        client: An SDK client to send the requests, blocking or async, such as `AnthropicBedrock()`.
        price: USD per million tokens, with the keys "input" and "output", and optionally
            "cache_read" and "cache_write". Default: the model's published price.
        dir: Directory of the files that the templates include. If `system` is a Path, its
            directory is used instead.

    Attributes:
        model: Id of the model.
        prompt: Text of the system prompt, or None.
        prompt_file: The file that the system prompt was read from, or None.
        max_tokens: Limit on output tokens.
        max_turns: Limit on model requests in the tool loop.
        params: Additional arguments of each request.
        schema: The output schema, or None.
        tools: The tools, by name.

    Raises:
        ConfigError: If a template, the schema, a tool or another argument is invalid.
        DataError: If `system` is a Path that cannot be read.

    Examples:
        >>> task = ek.Prompt(
        ...     "claude-haiku-5-5",
        ...     system="Classify the ticket as billing or bug. The customer's plan is {{ plan }}.",
        ...     user="Ticket: {{ input }}",
        ... )
        >>> cases = [{"input": "I was charged twice", "plan": "pro", "expected": "billing"}]
        >>> suite = ek.Suite(cases, task, [ek.exact()])
        >>> task("The app crashes", plan="free")  # doctest: +SKIP
        'bug'
    """

    kind = "prompt"
    concurrency = 512  # the rate limiter decides how many requests are in flight
    paced_model: Model

    def __init__(
        self,
        model: str,
        system: str | Path | None = None,
        user: str = _DEFAULT_USER_TEMPLATE,
        *,
        max_tokens: int | None = None,
        schema: Any = None,
        params: Mapping[str, Any] | None = None,
        tools: Sequence[Callable[..., Any] | Mapping[str, Any]] = (),
        handler: Callable[..., Any] | None = None,
        max_turns: int = 10,
        base_url: str | None = None,
        api_key_env: str | None = None,
        client: Any = None,
        price: Mapping[str, float] | None = None,
        dir: str | Path = ".",
    ) -> None:
        self.max_tokens = _DEFAULT_MAX_TOKENS if max_tokens is None else max_tokens
        self._max_tokens_is_default = max_tokens is None
        self.max_turns = max_turns
        if self.max_tokens < 1 or max_turns < 1:
            raise ConfigError("max_tokens and max_turns must be at least 1.")
        self.params = dict(params or {})
        self.schema = None if schema is None else Schema(schema)
        self.tools = build_tools_by_name(tools, handler)
        self._include_directory = Path(dir).absolute()
        super()._set_prompt(system)
        self._compile_templates(user, loaded_files={})
        self._configure_model(Model(model, base_url, client, price, api_key_env))

    def __repr__(self) -> str:
        return f"Prompt({self.model!r})"

    def __call__(self, input: Any = None, **values: Any) -> Any:
        """Call the model, and block until it replies. In async code, use `acall`.

        Args:
            input: Value of the template variable `input`.
            **values: Values of the other template variables, and optionally `attachments`.

        Returns:
            The reply's text, or the parsed JSON if the Prompt has a schema.

        Raises:
            ConfigError: If a template variable has no value, or the caller is an async task.
            TrialError: If the model gives no usable reply.
            RunStopped: If the credentials are rejected, or a spend limit is reached.
        """
        context = current_trial.get()
        if context and get_running_loop_or_none() is context.loop:
            raise ConfigError("In an async function, use `await prompt.acall(...)`.")
        worker = Worker()  # the calling thread executes blocking tools while it waits
        loop = context.loop if context else None
        return worker.run_coroutine(self._call_model(input, values, worker), loop)

    async def acall(self, input: Any = None, **values: Any) -> Any:
        """Call the model from async code.

        Args:
            input: Value of the template variable `input`.
            **values: Values of the other template variables, and optionally `attachments`.

        Returns:
            The reply's text, or the parsed JSON if the Prompt has a schema.

        Raises:
            ConfigError: If a template variable has no value.
            TrialError: If the model gives no usable reply.
            RunStopped: If the credentials are rejected, or a spend limit is reached.
        """
        context = current_trial.get()
        if context is None or get_running_loop_or_none() is context.loop:
            return await self._call_model(input, values)
        # The task started its own event loop, but the request must be sent from the run's.
        return await asyncio.to_thread(self, input, **values)

    @property
    def has_tools(self) -> bool:
        """Whether the model has tools."""
        return bool(self.tools)

    @property
    def templates(self) -> dict[str, str]:
        """The user template and the text of each included file, by name."""
        source = self._user_template.source if self._user_template else _DEFAULT_USER_TEMPLATE
        return {_USER_TEMPLATE_KEY: source} | self._included_files

    @property
    def text_files(self) -> dict[str, Path]:
        """The prompt's file and the included files, by name."""
        included_paths = {name: self._include_directory / name for name in self._included_files}
        return super().text_files | included_paths

    def with_texts(self, texts: Mapping[str, str]) -> Self:
        """Copy the task with some of its templates replaced.

        Args:
            texts: The new texts, by name: "prompt", "user template" or an included file's name.

        Returns:
            The modified copy.
        """
        task = self._copy_with()
        sources = self.templates | dict(texts)
        if "prompt" in sources:
            task.prompt = sources.pop("prompt")
            task.prompt_file = None
        user_source = sources.pop(_USER_TEMPLATE_KEY)
        task._compile_templates(user_source, loaded_files=sources)
        return task

    def bind(self, cases: Sequence[Case], column_names: Collection[str], has_fixture: bool) -> Self:
        """Check that every template variable is a column.

        Args:
            cases: Unused.
            column_names: Names of the cases' columns.
            has_fixture: Unused.

        Returns:
            A copy whose `columns` are those that the templates read, and any attachments.

        Raises:
            ConfigError: If a template variable is not a column.
        """
        self._validate_columns(column_names)
        user_columns = self._user_template.columns if self._user_template else {"input"}
        columns = self._system_template.columns | user_columns
        if ATTACHMENTS_COLUMN in column_names:
            columns.add(ATTACHMENTS_COLUMN)
        return self._copy_with(columns=sorted(columns))

    def get_fingerprint_data(self) -> Any:
        """Return the input of the task's fingerprint.

        Returns:
            The model id, the templates, the schema, the request options and the tools.
        """
        tools = [
            [tool.definition, compute_fingerprint(tool.function)] for tool in self.tools.values()
        ]
        user_source = self._user_template.source if self._user_template else None
        texts: list[Any] = [self.prompt, user_source, self.schema.json if self.schema else None]
        if self._included_files:
            texts.append(self._included_files)
        return [self.model, texts, self.max_tokens, self.params, tools, self.max_turns]

    def build_request(self, values: Mapping[str, Any]) -> Request:
        """Render the templates into a request, without sending it.

        Args:
            values: A case, or other values of the template variables.

        Returns:
            The first request of the trial.
        """
        content = self._user_template.render(values) if self._user_template else values.get("input")
        turns = _build_turns(content)
        if attachments := values.get(ATTACHMENTS_COLUMN):
            turns = _add_attachments(turns, attachments)
        return self._create_request(self._system_template.render(values) or None, turns)

    def estimate_calls(self, case: Case) -> list[ExpectedCalls]:
        """Predict the model calls of one trial, for a cost estimate.

        Args:
            case: The case's values, by column.

        Returns:
            One series, of one call, or of up to `max_turns` calls if the model has tools.
        """
        max_count = self.max_turns if self.tools else 1
        return [ExpectedCalls(self.paced_model, self.build_request(case), max_count=max_count)]

    async def execute(self, case: Case, context: TrialContext) -> Any:
        """Send the prompt for one case, and execute any tool calls.

        Args:
            case: The case's values, by column.
            context: The trial's context.

        Returns:
            The final reply's text, or the parsed JSON if the Prompt has a schema.
        """
        output, _ = await self.run_tool_loop(self.build_request(case), context, batchable=True)
        return output

    async def run_tool_loop(
        self, request: Request, context: TrialContext, batchable: bool
    ) -> tuple[Any, list[Turn]]:
        """Send a request, and execute the model's tool calls until it gives a final reply.

        Args:
            request: The first request.
            context: The trial's context, whose transcript receives the tool calls.
            batchable: Whether the request may be sent through the provider's batch API.

        Returns:
            The output, and all turns so far: tool calls, their results and the final reply.

        Raises:
            TrialError: If the model still calls tools after `max_turns` requests.
        """
        for turn_number in range(1, self.max_turns + 1):
            reply, output = await context.ask(
                self.paced_model, request, self._parse_reply, batchable=batchable
            )
            context.transcript += reply.server_calls
            if not reply.tool_calls:
                return output, request.messages + build_reply_turns(reply)
            if reply.text:
                context.transcript.append({"type": "text", "text": reply.text})
            if turn_number < self.max_turns:
                results = [
                    await execute_tool_call(call, self.tools, context) for call in reply.tool_calls
                ]
                turns = [*request.messages, AssistantTurn(reply.turn, results)]
                request = replace(request, messages=turns)
        raise TrialError(f"The model was still calling tools after max_turns ({self.max_turns}).")

    @property
    def _included_files(self) -> dict[str, str]:
        """The text of each file that either template includes, by name."""
        user_files = self._user_template.files if self._user_template else {}
        return self._system_template.files | user_files

    def _set_prompt(self, prompt: str | Path | None) -> None:
        """Replace the system prompt. The user template's included files are not read again."""
        super()._set_prompt(prompt)
        user_files = self._user_template.files if self._user_template else {}
        self._compile_templates(self.templates[_USER_TEMPLATE_KEY], loaded_files=user_files)

    def _compile_templates(self, user_source: str, loaded_files: Mapping[str, str]) -> None:
        """Compile the system and user templates, reading included files not in `loaded_files`.

        A prompt given as text keeps the include directory of the prompt that it replaces. The
        default user template is stored as None, so that a list of chat messages stays a list.
        """
        if self.prompt_file:
            self._include_directory = self.prompt_file.parent
        includes = IncludeLoader(self._include_directory, read_text, loaded_files)
        system_label = str(self.prompt_file or "The system prompt")
        self._system_template = Template(self.prompt or "", system_label, includes)
        self._user_template: Template | None = None
        if user_source.strip() != _DEFAULT_USER_TEMPLATE:
            self._user_template = Template(user_source, "The user template", includes)

    def _set_model(self, model: str) -> None:
        self._configure_model(self.paced_model.with_label(model))

    def _configure_model(self, model: Model) -> None:
        """Check that `model` accepts this task's requests, and make it the task's model."""
        if "model" in self.params:
            raise ConfigError("Give the model as `model`. In params, it would be priced wrongly.")
        self.paced_model = model.with_sample_request(self._create_request(None, []))
        self.model = model.label

    def _validate_columns(self, column_names: Collection[str]) -> None:
        """Raise a ConfigError if a template reads a variable that is not in `column_names`."""
        self._system_template.validate_columns(column_names)
        if self._user_template:
            self._user_template.validate_columns(column_names)
        elif "input" not in column_names and ATTACHMENTS_COLUMN not in column_names:
            raise ConfigError(
                "The cases have no `input` column. Map one with `columns`, or name others in the "
                f"user template. The columns are: {', '.join(sorted(column_names))}."
            )

    def _create_request(self, system: str | None, turns: list[Turn]) -> Request:
        """Combine rendered messages with the task's schema, tools and request options."""
        return Request(
            system,
            turns,
            self.max_tokens,
            self.schema.json if self.schema else None,
            [tool.definition for tool in self.tools.values()],
            self.params,
            shared_system=not self._system_template.variable_names,
            max_tokens_is_default=self._max_tokens_is_default,
        )

    def _parse_reply(self, reply: Reply) -> tuple[Reply, Any]:
        """Return the reply and its output: parsed JSON if the schema applies, or else its text."""
        if self.schema is None or reply.tool_calls or reply.stop_reason == "refusal":
            return reply, reply.text
        try:
            return reply, self.schema.parse(reply.text)
        except ValueError as error:
            raise InvalidResponseError(
                f"is not JSON that fits the schema: {error}", reply
            ) from None

    async def _call_model(self, input: Any, values: Json, worker: Worker | None = None) -> Any:
        """Execute a direct call, as a part of the current trial if there is one.

        Blocking tools run on `worker`, if it is given.
        """
        if input is not None:
            values = {"input": input, **values}
        self._validate_columns(values)
        if attachments := values.get(ATTACHMENTS_COLUMN):
            values = values | {ATTACHMENTS_COLUMN: coerce_attachments(attachments)}
        if worker:
            pinned_worker.set(worker)
        if context := current_trial.get():
            request = self.build_request(values)
            output, _ = await self.run_tool_loop(request, context, batchable=False)
            return output
        register_secrets()
        pipeline = Pipeline("none")
        threads = ThreadPool(1)
        try:
            return await self.execute(values, TrialContext(pipeline, TrialState("", 1), threads))
        finally:
            threads.close()
            await pipeline.close()


def _build_turns(content: Any) -> list[Turn]:
    """Convert a list of chat messages to turns, and any other value to one user message."""
    messages = content if isinstance(content, list) else []
    if messages and all(isinstance(message, dict) and "role" in message for message in messages):
        return list(map(parse_chat_message, messages))
    return [Message("user", [Text(to_text(content))])]


def _add_attachments(turns: list[Turn], attachments: Sequence[Attachment]) -> list[Turn]:
    """Add attachments to the last turn if it is the user's, or else as a new user message.

    They precede the text, because models answer best with the question after the files.
    """
    *preceding_turns, last_turn = turns
    if not isinstance(last_turn, Message) or last_turn.role != "user":
        return [*turns, Message("user", [*attachments])]
    is_blank = not (last_turn.plain_text or "").strip()  # APIs reject a blank text part
    parts = [] if is_blank else last_turn.parts
    return [*preceding_turns, Message("user", [*attachments, *parts])]
