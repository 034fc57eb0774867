"""The environment of an app's process, and its async execution, using threads.

Not every event loop supports asyncio's subprocesses: that of ipykernel 6 on Windows does not.
"""

import asyncio
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from evalkit._utils.redaction import redact_text
from evalkit._utils.threads import ThreadPool
from evalkit.errors import ConfigError, TrialError
from evalkit.pipeline.app_requests import CallRecorder
from evalkit.pipeline.core import Pipeline

READ_CHUNK_BYTES = 65536
_MAX_REPLY_BYTES = 32_000_000
_OUTPUT_HEAD_LENGTH, _OUTPUT_TAIL_LENGTH = 1000, 500
_PIPE_BUFFER_BYTES = 4096  # a write of this size does not block, even if nothing reads it


def validate_reply_size(reply: bytearray) -> None:
    """Raise a TrialError if the reply of an HTTP or command task exceeds the size limit."""
    if len(reply) > _MAX_REPLY_BYTES:
        raise TrialError(f"The reply is over the limit of {_MAX_REPLY_BYTES // 10**6} MB.")


def parse_argv(argv: Sequence[str | Path]) -> list[str]:
    """Convert a command's arguments to strings. Raise ConfigError unless it is a non-empty list."""
    if isinstance(argv, str) or not argv:
        raise ConfigError('A command is a list of arguments, such as ["node", "app.js"].')
    return [str(argument) for argument in argv]


def resolve_executable(name: str, cwd: Path) -> str:
    """Return a program's path: from PATH for a bare name, or else relative to `cwd`."""
    if path := shutil.which(name if Path(name).name == name else cwd / name):
        return str(path)
    raise ConfigError(f"The command {name!r} was not found, or is not executable.")


def format_output_excerpt(output: bytes) -> str:
    """Return the redacted start and end of a process's output, for an error message.

    Node prints an exception's message before its stack trace, and Python after it.
    """
    text = redact_text(output.decode(errors="replace")).strip()
    if len(text) <= _OUTPUT_HEAD_LENGTH + _OUTPUT_TAIL_LENGTH:
        return text
    return f"{text[:_OUTPUT_HEAD_LENGTH]} … {text[-_OUTPUT_TAIL_LENGTH:]}"


async def create_app_environment(
    pipeline: Pipeline,
    cwd: Path,
    find_recorder: Callable[[Mapping[str, str]], CallRecorder],
    cleanups: ExitStack,
) -> dict[str, str]:
    """Return the environment variables for an app's process.

    If the run intercepts calls, they direct the app to the proxy, until `cleanups` is closed.

    Args:
        pipeline: The run's pipeline.
        cwd: The app's working directory. Its `.env` files may name the providers' URLs.
        find_recorder: Returns the recorder for a model request, given its headers.
        cleanups: Receives the revocation of the app's token.
    """
    environment = os.environ | {"EVALKIT_RUN_ID": pipeline.run_id}
    if not pipeline.intercepts_calls:
        return environment
    from evalkit.pipeline.proxy import Proxy  # imports aiohttp

    proxy = pipeline.get_resource(Proxy, lambda: Proxy(cwd))
    await pipeline.call(proxy.start())
    return environment | cleanups.enter_context(proxy.issue_token(find_recorder))


async def run_subprocess(
    argv: Sequence[str], stdin: bytes, cwd: Path, env: Mapping[str, str], exit_timeout_s: float
) -> tuple[int, bytes, bytes]:
    """Run a program, and return its exit code, standard output and standard error.

    On cancellation or an error, the program is killed, and given `exit_timeout_s` to exit.
    """
    process = subprocess.Popen(
        argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        cwd=cwd,
        env=env,
        start_new_session=True,  # so that its children can be killed with it
    )
    assert process.stdin and process.stdout and process.stderr
    threads = ThreadPool(4)  # one for each pipe, and one to wait for the exit
    try:
        jobs: list[partial[Any]] = [
            partial(_read_pipe, process.stdout),
            partial(_read_pipe, process.stderr),
        ]
        if len(stdin) <= _PIPE_BUFFER_BYTES:
            _write_pipe(process.stdin, stdin)
        else:
            jobs.append(partial(_write_pipe, process.stdin, stdin))
        stdout, stderr, *_ = await asyncio.gather(*map(threads.call, jobs))
        if process.poll() is None:
            await threads.call(process.wait)
        return process.returncode, stdout, stderr
    except BaseException:
        kill_process_group(process)
        # The pipes' threads are not awaited: a child that left the session may hold them open.
        with suppress(subprocess.TimeoutExpired):
            await threads.call(partial(process.wait, exit_timeout_s))
        raise
    finally:
        threads.close()


def _read_pipe(pipe: IO[bytes]) -> bytes:
    """Read a pipe to its end, within the reply size limit, and close it."""
    data = bytearray()
    with pipe:
        while chunk := pipe.read(READ_CHUNK_BYTES):
            data += chunk
            validate_reply_size(data)
    return bytes(data)


def _write_pipe(pipe: IO[bytes], data: bytes) -> None:
    """Write to a pipe and close it. Errors are ignored, as a program need not read its input."""
    with suppress(OSError), pipe:
        pipe.write(data)


def kill_process_group(process: subprocess.Popen[bytes]) -> None:
    """Kill a process and, on POSIX, its children. Do nothing if it has already exited."""
    with suppress(ProcessLookupError, PermissionError):
        if os.name == "posix":
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
