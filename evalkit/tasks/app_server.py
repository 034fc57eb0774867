"""The server of an `Http` task with a `start_command`, and the attribution of its model calls."""

import asyncio
import logging
import os
import secrets
import shlex
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from time import monotonic, sleep
from urllib.parse import urlsplit

from evalkit.errors import RunStopped, TrialError
from evalkit.pipeline.app_requests import CallRecorder
from evalkit.pipeline.call_log import CallLog
from evalkit.pipeline.core import Pipeline
from evalkit.pipeline.request import CallScope, TrialState
from evalkit.tasks.external import CallTimeoutError
from evalkit.tasks.subprocesses import (
    create_app_environment,
    format_output_excerpt,
    kill_process_group,
    resolve_executable,
)

logger = logging.getLogger("evalkit")

_START_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 5
_CRASH_TIMEOUT_S = 1  # for a process to exit after it has closed its connections
_POLL_INTERVAL_S = 0.05
_UNTRACED_WARNING = (
    "Trials run one at a time, because the app's model requests do not say which trial they belong "
    "to. For concurrency, have the app copy the `traceparent` header of each incoming request to "
    "its model requests, as OpenTelemetry's HTTP instrumentation does."
)


class RequestAttribution:
    """Decides which trial each of a server's model requests belongs to.

    Trials run one at a time until one of them has had all its requests traced, by a forwarded
    `traceparent`. If an untraced request arrives while several trials are in progress, it is
    attributed to none of them, and they are repeated one at a time.

    Attributes:
        background: Receives the requests that belong to no trial, such as those at start-up.
    """

    def __init__(self, pipeline: Pipeline, price: Mapping[str, float] | None) -> None:
        self.background = CallRecorder(pipeline, CallScope(TrialState("", 1), CallLog()), price)
        self._trace_prefix = secrets.token_hex(8)  # tells our trace ids from the app's own
        self._recorders: dict[str, CallRecorder] = {}  # of the trials in progress, by trace id
        self._has_traced_trial = self._has_untraced_request = False
        self._queue_head = asyncio.Lock()
        self._trial_ended = asyncio.Event()

    @property
    def is_concurrent(self) -> bool:
        """Whether the requests of simultaneous trials can be told apart."""
        is_traced = self._has_traced_trial and not self._has_untraced_request
        return is_traced or not self.background.pipeline.intercepts_calls

    @asynccontextmanager
    async def register_trial(self, recorder: CallRecorder) -> AsyncIterator[str]:
        """Wait until the trial may run, and yield the `traceparent` that identifies it."""
        with recorder.scope.calls.pause():
            async with self._queue_head:
                while self._recorders and not self.is_concurrent:
                    self._trial_ended.clear()
                    await self._trial_ended.wait()
        trace_id = self._trace_prefix + secrets.token_hex(8)
        self._recorders[trace_id] = recorder
        try:
            yield f"00-{trace_id}-{secrets.token_hex(8)}-01"
        finally:
            del self._recorders[trace_id]
            self._has_traced_trial |= bool(recorder.scope.model_names)
            self._trial_ended.set()

    def find_recorder(self, headers: Mapping[str, str]) -> CallRecorder:
        """Return the recorder for a model request. This is called on the pipeline's loop."""
        recorders = self._recorders.copy()
        trace_id = headers.get("traceparent", "")[3:35]
        if trace_id.startswith(self._trace_prefix) or not recorders:
            return recorders.get(trace_id, self.background)
        if not self._has_untraced_request and self.background.pipeline.concurrency != 1:
            logger.warning(_UNTRACED_WARNING)
        self._has_untraced_request = True
        if len(recorders) == 1:
            return next(iter(recorders.values()))
        for recorder in recorders.values():
            recorder.scope.trial.must_repeat = True
        return self.background


class AppServer:
    """The process that serves `url` during one run. It starts with the first trial.

    Args:
        argv: The command that starts the server.
        cwd: Its working directory.
        url: The task's URL. The server is ready once its port accepts a connection.
        pipeline: The run's pipeline, whose proxy the server is directed to.
        price: The task's price override.
    """

    def __init__(
        self,
        argv: Sequence[str],
        cwd: Path,
        url: str,
        pipeline: Pipeline,
        price: Mapping[str, float] | None,
    ) -> None:
        parts = urlsplit(url)
        self._address = (parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))
        self._argv = argv
        self._cwd = cwd
        self._pipeline = pipeline
        self._attribution = RequestAttribution(pipeline, price)
        self._startup: asyncio.Task[None] | None = None
        self._process_cleanups = ExitStack()
        self._must_restart = False

    @asynccontextmanager
    async def serve_trial(self, recorder: CallRecorder) -> AsyncIterator[str]:
        """Wait until the server is ready for a trial, and yield the trial's `traceparent`."""
        with recorder.scope.calls.pause():
            await self._pipeline.call(self._wait_until_ready())  # start-up requests are no trial's
        async with self._attribution.register_trial(recorder) as traceparent:
            with recorder.scope.calls.pause():
                await self._pipeline.call(self._wait_until_ready())
            try:
                yield traceparent
            except (asyncio.CancelledError, CallTimeoutError):
                # The server may continue this trial's work, and its requests would be the next's.
                self._must_restart = not self._attribution.is_concurrent
                raise
            except Exception as error:
                if not isinstance(error, TrialError):  # the connection failed, perhaps by a crash
                    await self._require_running()
                raise

    async def close(self) -> None:
        """Stop the server, and count the cost of the requests that belonged to no trial."""
        if self._startup:
            self._startup.cancel()
            await asyncio.gather(self._startup, return_exceptions=True)
        await asyncio.to_thread(self._process_cleanups.close)
        scope = self._attribution.background.scope
        await self._pipeline.close_scope(scope)
        costs_usd = [reply.cost_usd or 0.0 for reply in scope.calls.replies if not reply.cached]
        self._pipeline.state.unattributed_cost.discarded_usd += sum(costs_usd)

    async def _wait_until_ready(self) -> None:
        if self._startup is None or self._must_restart:
            self._must_restart = False
            self._startup = asyncio.create_task(self._start())
        await asyncio.shield(self._startup)

    async def _start(self) -> None:
        """Stop any previous process, start a new one, and wait until its port is open."""
        cleanups, (host, port) = self._process_cleanups, self._address
        await asyncio.to_thread(cleanups.close)
        if await self._is_listening():
            raise RunStopped(
                f"Port {port} of {host} is already in use, so start_command cannot serve it. "
                "Stop the server that is running there, or remove start_command."
            )
        environment = await create_app_environment(
            self._pipeline, self._cwd, self._attribution.find_recorder, cleanups
        )
        self._log_file = cleanups.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        self._process = process = subprocess.Popen(
            [resolve_executable(self._argv[0], self._cwd), *self._argv[1:]],
            stdin=subprocess.DEVNULL,
            stdout=self._log_file,
            stderr=subprocess.STDOUT,
            cwd=self._cwd,
            env=environment,
            start_new_session=True,  # so that its children can be stopped with it
        )
        cleanups.callback(_stop_process, process)
        if os.name == "posix":
            cleanups.enter_context(_stop_if_orphaned(process))
        deadline = monotonic() + _START_TIMEOUT_S
        while not await self._is_listening():
            if process.poll() is not None:
                raise self._build_error(
                    f"exited with {process.returncode} without listening on {host}:{port}"
                )
            if monotonic() > deadline:
                raise self._build_error(
                    f"did not listen on {host}:{port} within {_START_TIMEOUT_S} s"
                )
            await asyncio.sleep(_POLL_INTERVAL_S)

    async def _require_running(self) -> None:
        """Raise `RunStopped` if the process has exited, or is about to."""
        with suppress(subprocess.TimeoutExpired):
            exit_code = await asyncio.to_thread(self._process.wait, _CRASH_TIMEOUT_S)
            raise self._build_error(f"exited with {exit_code} during the run")

    def _build_error(self, problem: str) -> RunStopped:
        """Return an error that names the command and quotes its output."""
        self._log_file.seek(0)
        excerpt = format_output_excerpt(self._log_file.read())
        message = f"The start_command `{shlex.join(self._argv)}` {problem}."
        return RunStopped(f"{message} Its output:\n{excerpt}" if excerpt else message)

    async def _is_listening(self) -> bool:
        try:
            _, writer = await asyncio.open_connection(*self._address)
        except OSError:
            return False
        writer.close()
        return True


@contextmanager
def _stop_if_orphaned(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Terminate the process group if this process dies inside the block, as in a kernel restart.

    A shell waits for the end of a pipe, which the operating system closes however this one ends.
    """
    argv = ["sh", "-c", 'read line; kill -s TERM -- "-$0"', str(process.pid)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, start_new_session=True) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    """Ask a process and its children to exit, and kill whatever remains."""
    if os.name == "posix":
        deadline = monotonic() + _STOP_TIMEOUT_S
        with suppress(OSError):  # raised once the group is empty
            os.killpg(process.pid, signal.SIGTERM)
            while monotonic() < deadline:  # a wrapper such as npm may exit before its child
                sleep(_POLL_INTERVAL_S)
                process.poll()
                os.killpg(process.pid, 0)
    kill_process_group(process)
    process.wait()
