"""The task that holds a multi-turn conversation between an agent and a scripted or model user."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from evalkit._utils.binding import SharedList
from evalkit._utils.text import compute_digest, to_text, truncate_line
from evalkit.cases import Case
from evalkit.cases.attachment import ATTACHMENTS_COLUMN
from evalkit.cases.cells import to_json_value
from evalkit.cases.python_literals import parse_container_literal
from evalkit.errors import ConfigError, TrialError
from evalkit.pipeline.context import TrialContext
from evalkit.providers.answers import InvalidResponseError
from evalkit.providers.messages import Json, Reply, Request, build_text_message
from evalkit.providers.model import Model
from evalkit.tasks.external import ExternalTask
from evalkit.tasks.function import Function
from evalkit.tasks.prompt import Prompt
from evalkit.tasks.task import ExpectedCalls, Task

# Sends the next user message of one conversation to the agent, and returns the agent's output.
MessageSender = Callable[[str], Awaitable[Any]]

_AGENT_ATTRIBUTES = (
    *("kind", "concurrency", "prompt", "prompt_file", "model", "paced_model"),
    *("price", "exposes_calls", "supports_executor"),
)
_INJECTED_COLUMNS = ("messages", "conversation_id")
_LIST_LITERAL_PREFIXES = ('["', "['", "[{", "[“", "[]")
_DEFAULT_SIMULATOR_INPUT = "Begin."
_DONE_MARKER_PATTERN = r"(?i)[*_`]*\[DONE\][*_`.]*"  # with any Markdown around it
_SIMULATOR_SYSTEM_PROMPT = (
    "You are playing a user who talks to an assistant. Write only what the user says, one message "
    "at a time, and never answer for the assistant. Once the user has what they came for, or would "
    "give up, write just [DONE]"
)


class Conversation(Task):
    """A task that sends a case's `turns` to an agent, one at a time. The output is its last reply.

    `turns` lists the user's messages. Without that column or a simulated user, `input` is the only
    message. The trial's transcript has every turn and tool call.

    Args:
        agent: The system under test: a Prompt, an Http, a Command, or a function that takes
            `messages` or `conversation_id`.
        user: A Prompt without a schema or tools, which simulates the user. It continues after the
            scripted turns, until it writes "[DONE]". Default: only the scripted turns are sent.
        max_turns: Number of agent replies after which a simulated conversation ends. Scripted
            turns count towards it, but are always sent.

    Attributes:
        agent: The agent, as a task.
        user: The simulated user, or None.
        max_turns: Number of agent replies after which a simulated conversation ends.

    Raises:
        ConfigError: If `agent` or `user` is of an unsupported type, or `max_turns` is below 1.

    Examples:
        >>> def agent(messages):
        ...     return f"{len(messages)} messages"
        >>> cases = [{"turns": ["Hello", "Where is order 7?"], "expected": "3 messages"}]
        >>> ek.Suite(cases, ek.Conversation(agent), [ek.exact()]).run(progress=False).pass_rate
        1.0
    """

    def __init__(
        self, agent: Task | Callable[..., Any], *, user: Prompt | None = None, max_turns: int = 8
    ) -> None:
        agent = agent if isinstance(agent, Task) else Function(agent)
        if not isinstance(agent, Prompt | ExternalTask | Function):
            raise ConfigError(f"An agent is a Prompt, Http, Command or function, not {agent!r}.")
        if user is not None and (not isinstance(user, Prompt) or user.schema or user.tools):
            raise ConfigError("A simulated user is an ek.Prompt, with no schema or tools.")
        if max_turns < 1:
            raise ConfigError("max_turns must be at least 1.")
        self.user = user
        self.max_turns = max_turns
        self._set_agent(agent)

    def __repr__(self) -> str:
        return f"Conversation({self.agent!r})"

    @property
    def task_under_test(self) -> Task:
        """The agent."""
        return self.agent

    @property
    def simulator_fingerprint(self) -> str | None:
        """The fingerprint of the simulated user, or None if there is none."""
        if self.user is None:
            return None
        user_data = self.user.get_fingerprint_data()
        return compute_digest([_SIMULATOR_SYSTEM_PROMPT, user_data, self.max_turns])

    @property
    def models(self) -> list[Model]:
        """The models that evalkit calls for the agent and the simulated user."""
        return self.agent.models + (self.user.models if self.user else [])

    @property
    def has_tools(self) -> bool:
        """Whether the agent declares tools."""
        return self.agent.has_tools

    @property
    def templates(self) -> dict[str, str]:
        """The agent's templates, by name."""
        return self.agent.templates

    def with_overrides(self, prompt: str | Path | None, model: str | None) -> Self:
        """Copy the task with a different prompt or model for the agent. The user is unchanged.

        Args:
            prompt: The new prompt, as text or a Path. None keeps the current one.
            model: The new model id. None keeps the current one.

        Returns:
            The modified copy.
        """
        return self._copy_with_agent(self.agent.with_overrides(prompt, model))

    def with_texts(self, texts: Mapping[str, str]) -> Self:
        """Copy the task with some of the agent's texts replaced.

        Args:
            texts: The new texts, by name: "prompt", or a key of `templates`.

        Returns:
            The modified copy.
        """
        return self._copy_with_agent(self.agent.with_texts(texts))

    def get_fingerprint_data(self) -> Any:
        """Return the input of the task's fingerprint.

        Returns:
            The agent's fingerprint data, and the simulated user's fingerprint.
        """
        return ["conversation", self.agent.get_fingerprint_data(), self.simulator_fingerprint]

    def bind(self, cases: Sequence[Case], column_names: Collection[str], has_fixture: bool) -> Self:
        """Bind the agent and the simulated user, and validate the turns of every case.

        Args:
            cases: The suite's cases.
            column_names: Names of the cases' columns.
            has_fixture: Whether the suite has a `setup` function.

        Returns:
            A copy that is ready to execute.

        Raises:
            ConfigError: If the agent or the user cannot be bound, or a case has invalid turns.
        """
        agent = self.agent.bind(cases, {*column_names, "input", *_INJECTED_COLUMNS}, has_fixture)
        if isinstance(agent, ExternalTask):
            agent = agent.with_extra_columns(_INJECTED_COLUMNS)
        if isinstance(agent, Function) and set(agent.columns).isdisjoint(_INJECTED_COLUMNS):
            raise ConfigError(f"{agent!r} needs a `messages` parameter, to see the conversation.")
        columns = {"turns", "input", *agent.columns}
        user = self.user
        if user:
            user = user.bind(cases, {*column_names, "input"} - {ATTACHMENTS_COLUMN}, has_fixture)
            columns.update(user.columns)
        for case in cases:
            if not self._parse_scripted_turns(case) and not user:
                raise ConfigError(f"Case {case['id']} has no `turns`, and no user is simulated.")
        return self._copy_with_agent(agent, user=user, columns=sorted(columns & set(column_names)))

    def estimate_calls(self, case: Case) -> list[ExpectedCalls]:
        """Predict the model calls of one trial. A simulated user is assumed to use half its turns.

        Args:
            case: The case's values, by column.

        Returns:
            The series of calls of the simulated user, if any, and then of the agent.
        """
        script = self._parse_scripted_turns(case)
        max_turn_count = self._get_max_turn_count(script)
        likely_turn_count = (len(script) + max_turn_count + 1) // 2
        first_turn = case | {"input": script[0] if script else _DEFAULT_SIMULATOR_INPUT}
        user_calls = []
        if self.user:
            likely_count = likely_turn_count - len(script) + 1  # the last call replies "[DONE]"
            user_calls = [
                calls._replace(likely_count=likely_count, max_count=max_turn_count)
                for calls in self.user.estimate_calls(first_turn | {ATTACHMENTS_COLUMN: None})
            ]
        return user_calls + [
            calls._replace(
                likely_count=likely_turn_count, max_count=max_turn_count * calls.max_count
            )
            for calls in self.agent.estimate_calls(first_turn)
        ]

    async def execute(self, case: Case, context: TrialContext) -> Any:
        """Run the conversation of one case.

        Args:
            case: The case's values, by column.
            context: The trial's context, whose transcript receives every turn.

        Returns:
            The agent's last output.

        Raises:
            TrialError: If the simulated user refuses, or ends before its first message.
        """
        if isinstance(self.agent, Prompt):
            send_message = _create_prompt_sender(self.agent, case, context)
        else:
            send_message = _create_app_sender(self.agent, case, context)
        history: list[str] = []
        output = None
        async for user_text in self._iter_user_messages(case, history, context):
            context.transcript.append({"type": "user", "text": user_text})
            output = await send_message(user_text)
            agent_text = _format_output(output)
            history += [user_text, agent_text]
            if context.transcript[-1] == {"type": "text", "text": agent_text}:
                context.transcript.pop()  # the agent's last model call recorded the same text
            context.transcript.append({"type": "assistant", "text": agent_text})
        return output

    def _set_agent(self, agent: Task) -> None:
        """Set the agent, and copy from it the attributes that describe the task under test."""
        self.agent = agent
        for name in _AGENT_ATTRIBUTES:
            setattr(self, name, getattr(agent, name))

    def _copy_with_agent(self, agent: Task, **attributes: Any) -> Self:
        """Return a shallow copy with the agent and `attributes` replaced."""
        task = self._copy_with(**attributes)
        task._set_agent(agent)
        return task

    def _parse_scripted_turns(self, case: Case) -> list[str]:
        """Return the user messages that a case specifies, which precede any simulated ones.

        Raises:
            ConfigError: If `turns` is malformed, or the case has an `input` that nothing would use.
        """
        turns = case.get("turns", None if self.user else case.get("input"))
        if isinstance(turns, str) and turns.lstrip().startswith(_LIST_LITERAL_PREFIXES):
            turns = parse_container_literal(turns)
            if not isinstance(turns, list):
                raise ConfigError(f"Case {case['id']}: its `turns` are not a valid JSON list.")
        if turns is None:
            return []
        script = []
        for turn in turns if isinstance(turns, list) else [turns]:
            content = turn.get("content") if _has_role(turn, "user") else turn
            if isinstance(content, dict | list) or not to_text(content).strip():
                content_json = truncate_line(to_text([content])[1:-1])  # quotes a blank string
                raise ConfigError(
                    f"Case {case['id']}: each of `turns` must be the text of a user message, "
                    f"not {content_json}."
                )
            script.append(to_text(content))
        if "turns" in case and not self.user and case.get("input") not in (None, "", *script):
            raise ConfigError(
                f"Case {case['id']}: its `input` would not be sent. Put it in `turns`."
            )
        return script

    def _get_max_turn_count(self, script: list[str]) -> int:
        """Return the maximum number of user messages, scripted and simulated together."""
        return max(len(script), self.max_turns if self.user else 0)

    async def _iter_user_messages(
        self, case: Case, history: list[str], context: TrialContext
    ) -> AsyncIterator[str]:
        """Yield the scripted messages, and then the simulated ones.

        After each, the caller must append the message and the agent's reply to `history`.
        """
        script = self._parse_scripted_turns(case)
        for text in script:
            yield text
        for _ in range(self._get_max_turn_count(script) - len(script)):
            text, is_done = await self._simulate_user_message(case, history, context)
            if text:
                yield text
            if is_done:
                return

    async def _simulate_user_message(
        self, case: Case, history: list[str], context: TrialContext
    ) -> tuple[str, bool]:
        """Request the simulated user's next message, outside the task's cost and latency.

        Returns:
            The message, which is empty if there is none, and whether the user is done.
        """
        assert self.user
        values = {"input": _DEFAULT_SIMULATOR_INPUT} | case | {ATTACHMENTS_COLUMN: None}
        request = self.user.build_request(values)
        # The roles are swapped: to the simulator, its own messages are the assistant's.
        turns = map(build_text_message, cycle(["assistant", "user"]), history)
        system = "\n\n".join(filter(None, [_SIMULATOR_SYSTEM_PROMPT, request.system]))
        request = replace(request, system=system, messages=[*request.messages, *turns])
        parse = partial(_parse_simulator_reply, is_first=not history)
        try:
            with context.exclude_from_task() as simulator_context:
                return await simulator_context.ask(self.user.paced_model, request, parse)
        except InvalidResponseError as error:  # its text must not become the agent's output
            raise TrialError(f"The simulated user failed. {error}") from None


def _parse_simulator_reply(reply: Reply, is_first: bool) -> tuple[str, bool]:
    """Return the simulated user's message without the "[DONE]" marker, and whether it had one.

    Raises:
        InvalidResponseError: If the reply cannot continue the conversation. It is then not cached.
    """
    if reply.stop_reason == "refusal" or not reply.text.strip():
        raise InvalidResponseError("was refused or is empty", reply)
    text, marker_count = re.subn(_DONE_MARKER_PATTERN, "", reply.text)
    if marker_count and not any(map(str.isalnum, text)):
        if is_first:
            raise InvalidResponseError("ended the conversation before it began", reply)
        text = ""
    return text.strip(), marker_count > 0


def _create_prompt_sender(agent: Prompt, case: Case, context: TrialContext) -> MessageSender:
    """Create a sender that only appends to the first request.

    Claude rejects a thinking block if the system prompt or any turn before it has changed, so the
    system prompt is rendered once, and replies are sent back in the provider's format.
    """
    history: Request | None = None

    async def send_message(text: str) -> Any:
        nonlocal history
        if history is None:
            request = agent.build_request(case | {"input": text})
        else:  # only the first message has the attachments
            request = agent.build_request(case | {"input": text, ATTACHMENTS_COLUMN: None})
            request = replace(history, messages=history.messages + request.messages)
        output, turns = await agent.run_tool_loop(request, context, batchable=False)
        history = replace(request, messages=turns)
        return output

    return send_message


def _create_app_sender(agent: Task, case: Case, context: TrialContext) -> MessageSender:
    """Create a sender that passes `messages` and `conversation_id` to a function or external app.

    What a function appends to `messages`, such as its tool calls, persists to the next turn.
    """
    messages: list[Json] = SharedList()
    injected_values = {"messages": messages, "conversation_id": uuid4().hex}

    async def send_message(text: str) -> Any:
        messages.append({"role": "user", "content": text})
        output = await agent.execute(case | injected_values | {"input": text}, context)
        if not _has_role(messages[-1], "assistant"):
            messages.append({"role": "assistant", "content": _format_output(output)})
        return output

    return send_message


def _has_role(message: Any, role: str) -> bool:
    """Return whether `message` is a dict or an SDK message object with this role."""
    if type(message) is dict:
        return message.get("role") == role
    return getattr(message, "role", None) == role


def _format_output(output: Any) -> str:
    """Convert an agent's output to the text of a message."""
    return to_text(to_json_value(output))
