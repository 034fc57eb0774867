"""Bridges between blocking code and asyncio that patch neither."""

import asyncio
import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from evalkit.errors import ConfigError

ResultT = TypeVar("ResultT")

_QUEUE_POLL_INTERVAL_S = 0.5  # on Windows, Ctrl-C cannot interrupt a wait that has no timeout
_loop_start_lock = threading.Lock()

_LoopPair = tuple[asyncio.AbstractEventLoop, asyncio.AbstractEventLoop]  # source and target
_unsent_callbacks: dict[_LoopPair, list[Callable[[], object]]] = {}


def get_background_loop(name: str = "evalkit-loop") -> asyncio.AbstractEventLoop:
    """Return the event loop of the thread `name`, starting it on first use.

    All blocking evalkit calls share the default one. It outlives each call, so a user's async
    client stays usable between calls.
    """
    with _loop_start_lock:
        return _start_loop(name, os.getpid())


@functools.cache
def _start_loop(name: str, pid: int) -> asyncio.AbstractEventLoop:
    """Start an event loop on a daemon thread, once per process.

    `pid` is only the cache key: a forked child inherits the loop, but not its thread.
    """
    if sys.platform == "win32":  # ipykernel 6 sets a default loop that is limited to 512 sockets
        loop = asyncio.ProactorEventLoop()
    else:
        loop = asyncio.new_event_loop()
    threading.Thread(target=_run_loop, args=[loop], name=name, daemon=True).start()
    return loop


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Run `loop` forever, and restart it whenever a task stops it, as with `sys.exit`.

    Without the restart, the callers that await its tasks would hang.
    """
    while True:
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def get_running_loop_or_none() -> asyncio.AbstractEventLoop | None:
    """Return the event loop that is running on the current thread, if any."""
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None


async def run_on_loop(
    coroutine: Coroutine[Any, Any, ResultT], loop: asyncio.AbstractEventLoop
) -> ResultT:
    """Run `coroutine` on `loop`, with the caller's context variables, and return its result.

    Cancelling the caller cancels the coroutine, without waiting for it.
    """
    caller_loop = asyncio.get_running_loop()
    finished: asyncio.Future[None] = caller_loop.create_future()
    context = contextvars.copy_context()
    tasks: list[asyncio.Task[ResultT]] = []  # empty until the other thread creates the task

    def notify_caller() -> None:
        if finished.cancelled():
            _ = tasks[0].cancelled() or tasks[0].exception()  # or asyncio logs it as unretrieved
        else:
            finished.set_result(None)

    def start_task() -> None:
        tasks.append(loop.create_task(coroutine, context=context))
        tasks[0].add_done_callback(lambda _: call_on_loop(notify_caller, caller_loop))

    call_on_loop(start_task, loop)
    try:
        await finished
    except asyncio.CancelledError:
        call_on_loop(lambda: tasks[0].cancel(), loop)
        raise
    return tasks[0].result()


def call_on_loop(callback: Callable[[], object], loop: asyncio.AbstractEventLoop) -> None:
    """From one event loop, schedule `callback` on another. Callbacks keep their order.

    Waking a thread costs more than most callbacks do, so those of one iteration are sent together.
    """
    key = (asyncio.get_running_loop(), loop)
    if key not in _unsent_callbacks:
        _unsent_callbacks[key] = []
        key[0].call_soon(_send_callbacks, key)
    _unsent_callbacks[key].append(callback)


def _send_callbacks(key: _LoopPair) -> None:
    callbacks, target_loop = _unsent_callbacks.pop(key), key[1]
    with suppress(RuntimeError):  # the target is closed, so nothing waits for them
        target_loop.call_soon_threadsafe(lambda: list(map(target_loop.call_soon, callbacks)))


class Worker:
    """A queue of blocking calls, which one thread executes in order.

    `start_worker` gives it a thread of its own. `run_coroutine` uses the calling thread.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None means stop
        self._last_future: Future[Any] | None = None

    @property
    def is_busy(self) -> bool:
        """Whether the most recent call is still queued or running."""
        return self._last_future is not None and not self._last_future.done()

    def serve(self) -> None:
        """Execute the queued calls on the current thread until `close` is called."""
        while True:
            with suppress(Empty):
                job = self._jobs.get(timeout=_QUEUE_POLL_INTERVAL_S)
                if job is None:
                    return
                job()

    async def call(self, function: Callable[[], ResultT]) -> ResultT:
        """Call `function` on the worker's thread, with the caller's context variables."""
        future: Future[tuple[Any, BaseException | None]] = Future()
        context = contextvars.copy_context()

        def run_job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result((context.run(function), None))
                except BaseException as error:
                    # Passed as a result, because futures reject some, such as StopIteration.
                    future.set_result((None, error))

        self._last_future = future
        self._jobs.put(run_job)
        result, error = await asyncio.wrap_future(future)
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        """Make `serve` return after the calls that are already queued."""
        self._jobs.put(None)

    def run_coroutine(
        self, coroutine: Coroutine[Any, Any, ResultT], loop: asyncio.AbstractEventLoop | None = None
    ) -> ResultT:
        """Run `coroutine` on `loop`, or on the background loop, and block until it returns.

        Meanwhile, the current thread executes this worker's calls. Ctrl-C cancels the coroutine
        and waits for its cleanup. A second Ctrl-C does not wait.

        Raises:
            ConfigError: If called from that loop, which would deadlock.
        """
        loop = loop or get_background_loop()
        if get_running_loop_or_none() is loop:
            coroutine.close()
            raise ConfigError("A blocking evalkit call cannot be made from an async task.")
        tasks: list[asyncio.Task[ResultT]] = []  # empty until the loop's thread creates the task

        def start_task() -> None:
            tasks.append(loop.create_task(coroutine))
            tasks[0].add_done_callback(lambda _: self.close())

        loop.call_soon_threadsafe(start_task)
        try:
            self.serve()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            if not (tasks and tasks[0].done()):
                self.serve()
            raise
        return tasks[0].result()


class ThreadPool:
    """A pool that runs at most `size` blocking calls at a time.

    Its threads are daemons, so a hung call never prevents the process from exiting.
    """

    def __init__(self, size: int) -> None:
        self._semaphore = asyncio.Semaphore(size)
        self._idle_workers: list[Worker] = []
        self._is_closed = False

    async def call(self, function: Callable[[], ResultT]) -> ResultT:
        """Call `function` on an idle thread, or on a new one, and return its result."""
        async with self._semaphore:
            worker = self._idle_workers.pop() if self._idle_workers else start_worker()
            try:
                return await worker.call(function)
            finally:
                # A busy worker's call timed out. Python cannot stop a thread, so it is abandoned.
                if worker.is_busy or self._is_closed:
                    worker.close()
                else:
                    self._idle_workers.append(worker)

    def close(self) -> None:
        """Stop the idle threads now, and each busy one when its call returns."""
        self._is_closed = True
        for worker in self._idle_workers:
            worker.close()


def start_worker() -> Worker:
    """Create a Worker that runs on a new daemon thread."""
    worker = Worker()
    threading.Thread(target=worker.serve, name="evalkit-worker", daemon=True).start()
    return worker
