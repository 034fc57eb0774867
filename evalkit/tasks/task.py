"""The base class of all tasks, which is their interface to the runner."""

import asyncio
import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Collection, Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, NamedTuple, Self

from evalkit._utils.redaction import format_error
from evalkit.cases import Case, read_text
from evalkit.errors import ConfigError, TrialError
from evalkit.pipeline.context import TrialContext
from evalkit.pipeline.hook import may_be_blocked_by_other_trial
from evalkit.providers.messages import Request
from evalkit.providers.model import Model

_PROMPT_FILE_NAME_PATTERN = r"[\w./\\:~-]+\.(md|txt|j2|jinja2?|prompt)"
_QUEUE_POLL_INTERVAL_S = 0.1  # between checks of whether a trial is blocked by other trials
_MIN_POLL_INTERVAL_S = 0.01


class ExpectedCalls(NamedTuple):
    """A predicted series of calls to one model, in which each request includes earlier replies."""

    model: Model
    first_request: Request
    likely_count: int = 1
    max_count: int = 1


class Task(ABC):
    """A system under test, which produces one output for each case.

    Attributes:
        kind: The type of task, as stored with a run.
        concurrency: Default limit on concurrent trials. It is low, because the capacity of a
            user's app is unknown.
        prompt: Text of the prompt under test, if there is one.
        prompt_file: The file that `prompt` was read from, if any.
        model: Id of the model under test, if it is known.
        paced_model: The model that evalkit calls, if the task is itself a model call.
        columns: The case columns that the task reads. Set by `bind`.
        price: The price of the model calls that the task makes itself, if it declares one.
        exposes_calls: Whether the task makes its own model calls, and evalkit can intercept them.
        supports_executor: Whether the task can run on an executor's workers. A prompt only waits
            for the network, so it stays in this process and shares one rate limiter.
        may_make_no_calls: Whether a budgeted run continues if the task shows no model call.
    """

    kind: Literal["prompt", "function", "recorded", "http", "command"]
    concurrency = 16
    prompt: str | None = None
    prompt_file: Path | None = None
    model: str | None = None
    paced_model: Model | None = None
    columns: Sequence[str] = ()
    price: Mapping[str, float] | None = None
    exposes_calls = False
    supports_executor = False
    may_make_no_calls = False

    @abstractmethod
    def bind(self, cases: Sequence[Case], column_names: Collection[str], has_fixture: bool) -> Self:
        """Validate the task against a suite, and prepare it for `execute`.

        Args:
            cases: The suite's cases.
            column_names: Names of the cases' columns.
            has_fixture: Whether the suite has a `setup` function.

        Returns:
            A task that is ready to execute. This one is not modified.

        Raises:
            ConfigError: If the task cannot run on these cases.
        """

    @abstractmethod
    async def execute(self, case: Case, context: TrialContext) -> Any:
        """Produce the output for one case.

        Args:
            case: The case's values, by column.
            context: The trial's context, which records model calls and the transcript.

        Returns:
            The output, as text or JSON-like data.
        """

    @abstractmethod
    def get_fingerprint_data(self) -> Any:
        """Return the input of the task's fingerprint, which baselines store.

        Returns:
            JSON-like data that changes whenever the task does.
        """

    def execute_with_timeout(
        self, case: Case, context: TrialContext, timeout_s: float | None
    ) -> Awaitable[Any]:
        """Call `execute`, measure its latency, and enforce a timeout.

        Args:
            case: The case's values, by column.
            context: The trial's context.
            timeout_s: Time limit in seconds, or None for no limit. Time spent in queues or
                waiting to retry does not count.

        Returns:
            An awaitable of the output, which raises TrialError after a timeout.
        """
        if timeout_s is None:
            return self._execute_timed(case, context)
        return self._execute_until_timeout(case, context, timeout_s)

    async def _execute_until_timeout(
        self, case: Case, context: TrialContext, timeout_s: float
    ) -> Any:
        """Execute in a new asyncio task, and cancel it once the latency exceeds `timeout_s`."""
        execution = asyncio.ensure_future(self._execute_catching_exit(case, context))
        limit_s = timeout_s
        poll_interval_s = _QUEUE_POLL_INTERVAL_S if context.pipeline.intercepts_calls else timeout_s
        try:
            while not execution.done():
                remaining_s = limit_s - context.calls.compute_elapsed_s()
                if remaining_s <= 0:
                    raise TrialError(f"Timed out after {timeout_s:g} s.")
                wait_s = max(min(remaining_s, poll_interval_s), _MIN_POLL_INTERVAL_S)
                wait_start = perf_counter()
                await asyncio.wait([execution], timeout=wait_s)
                if may_be_blocked_by_other_trial(context):
                    limit_s += perf_counter() - wait_start
            return execution.result()
        finally:
            if execution.cancel():
                await asyncio.wait([execution])

    async def _execute_timed(self, case: Case, context: TrialContext) -> Any:
        """Call `execute` while the trial's latency timer runs."""
        context.calls.start()
        try:
            return await self.execute(case, context)
        finally:
            context.calls.stop()

    async def _execute_catching_exit(self, case: Case, context: TrialContext) -> Any:
        """Execute, and convert SystemExit and KeyboardInterrupt to TrialError.

        Either would stop the event loop if it escaped from an asyncio task.
        """
        try:
            return await self._execute_timed(case, context)
        except (SystemExit, KeyboardInterrupt) as error:
            raise TrialError(format_error(error)) from error

    @property
    def task_under_test(self) -> "Task":
        """The agent if this is a conversation, and otherwise the task itself."""
        return self

    @property
    def simulator_fingerprint(self) -> str | None:
        """The fingerprint of the simulated user, or None if there is none."""
        return None

    @property
    def models(self) -> list[Model]:
        """The models that evalkit itself calls for this task."""
        return [self.paced_model] if self.paced_model else []

    @property
    def has_tools(self) -> bool:
        """Whether the task declares tools that its model may call."""
        return False

    @property
    def templates(self) -> dict[str, str]:
        """The texts other than `prompt` that are sent to the model, by name."""
        return {}

    @property
    def text_files(self) -> dict[str, Path]:
        """The file that each text was read from, by "prompt" or by its key in `templates`."""
        return {"prompt": self.prompt_file} if self.prompt_file else {}

    def estimate_calls(self, case: Case) -> list[ExpectedCalls]:
        """Predict the model calls of one trial, for a cost estimate.

        Args:
            case: The case's values, by column.

        Returns:
            One item per series of calls. Empty if the calls cannot be predicted.
        """
        return []

    def with_overrides(self, prompt: str | Path | None, model: str | None) -> Self:
        """Copy the task with a different prompt or model.

        Args:
            prompt: The new prompt, as text or a Path. None keeps the current one.
            model: The new model id. None keeps the current one.

        Returns:
            The modified copy.
        """
        task = self._copy_with()
        if prompt is not None:
            task._set_prompt(prompt)
        if model is not None and model != self.model:
            task._set_model(model)
        return task

    def with_texts(self, texts: Mapping[str, str]) -> Self:
        """Copy the task with some of its texts replaced.

        Args:
            texts: The new texts, by name: "prompt", or a key of `templates`.

        Returns:
            The modified copy.
        """
        return self.with_overrides(texts.get("prompt"), None)

    def _set_prompt(self, prompt: str | Path | None) -> None:
        """Set `prompt` and `prompt_file`. Reject a string that looks like a file name."""
        if isinstance(prompt, str) and re.fullmatch(_PROMPT_FILE_NAME_PATTERN, prompt):
            raise ConfigError(
                f"The prompt would be the literal text {prompt!r}. To read that file, give "
                f"Path({prompt!r}), or `system_file` in a suite file."
            )
        self.prompt_file = prompt.absolute() if isinstance(prompt, Path) else None
        self.prompt = read_text(prompt) if isinstance(prompt, Path) else prompt

    def _set_model(self, model: str) -> None:
        self.model = model

    def _copy_with(self, **attributes: Any) -> Self:
        """Return a shallow copy with `attributes` replaced."""
        task = copy.copy(self)
        vars(task).update(attributes)
        return task
