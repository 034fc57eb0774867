"""The task that runs a program for each case."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from evalkit.errors import TrialError
from evalkit.pipeline.app_requests import CallRecorder
from evalkit.tasks.external import ExternalTask, limit_call_duration
from evalkit.tasks.subprocesses import (
    create_app_environment,
    format_output_excerpt,
    parse_argv,
    resolve_executable,
    run_subprocess,
)

_PROCESS_EXIT_TIMEOUT_S = 2


class Command(ExternalTask):
    """A task that runs a program for each case, with a JSON object on its standard input.

    The object has the case's `columns`, and `prompt`, `model` and `fixture` if the suite has them.
    The program prints text, any JSON, or `{"output": ..., "usage": ..., "model": ...}`. A nonzero
    exit code is an error. No shell is involved, and case data never enters the arguments.

    `ANTHROPIC_BASE_URL` and `OPENAI_BASE_URL` direct the program's model calls through evalkit's
    proxy, which costs, budgets, caches, paces and transcribes them.

    Args:
        argv: The program and its arguments, such as `["node", "app.js"]`.
        cwd: Working directory of the program. Default: the current directory.
        columns: The columns to send.
        output: Dotted path to the output in a JSON reply, such as "data.0.text".
            Default: the key "output" if the reply has it, or else the whole reply.
        price: USD per million tokens, such as `{"input": 1, "output": 5}`, for every model
            that the program calls or reports. Default: each model's published price.

    Attributes:
        argv: The program and its arguments, as strings.
        cwd: The absolute working directory.
        columns: Normalized names of the columns that are sent.
        output: The path to the output, or None.
        price: The price override, or None.

    Raises:
        ConfigError: If `argv` is empty, or is a string.

    Examples:
        >>> import sys
        >>> script = "import json, sys; print(json.load(sys.stdin)['input'].upper())"
        >>> task = ek.Command([sys.executable, "-c", script])
        >>> suite = ek.Suite([{"input": "hi", "expected": "HI"}], task, [ek.exact()])
        >>> suite.run(progress=False).pass_rate
        1.0
    """

    kind = "command"
    concurrency = 8

    def __init__(
        self,
        argv: Sequence[str | Path],
        *,
        cwd: str | Path | None = None,
        columns: Sequence[str] = ("input",),
        output: str | None = None,
        price: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(columns, output, price)
        self.argv = parse_argv(argv)
        self.cwd = Path(cwd or ".").resolve()

    def __repr__(self) -> str:
        return f"Command({self.argv[0]!r})"

    def get_fingerprint_data(self) -> Any:
        """Return the input of the task's fingerprint.

        Returns:
            The arguments, the columns, the output path, the prompt and the model.
        """
        return [self.argv, self.columns, self.output, self.prompt, self.model]

    def _validate_environment(self) -> None:
        resolve_executable(self.argv[0], self.cwd)

    async def _send_payload(self, payload: bytes, recorder: CallRecorder) -> bytes:
        """Run the program with the payload as its input, and return its standard output."""
        argv = [resolve_executable(self.argv[0], self.cwd), *self.argv[1:]]
        with ExitStack() as cleanups:
            with recorder.scope.calls.pause():
                environment = await create_app_environment(
                    recorder.pipeline, self.cwd, lambda headers: recorder, cleanups
                )
            async with limit_call_duration():
                exit_code, stdout, stderr = await run_subprocess(
                    argv, payload + b"\n", self.cwd, environment, _PROCESS_EXIT_TIMEOUT_S
                )
        if exit_code:
            excerpt = format_output_excerpt(stderr)
            raise TrialError(f"{self!r} exited with {exit_code}. {excerpt}".strip())
        return stdout
