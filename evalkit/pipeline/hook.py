"""The adapter for a Python app's own calls: a hook on `send` in httpx and httpx2.

A context variable attributes each call to its trial, and is carried into thread pools.
"""

import asyncio
import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from importlib.machinery import PathFinder
from typing import Any

from evalkit._utils.file_access import current_observer
from evalkit.errors import RunStopped
from evalkit.pipeline.app_requests import CallRecorder, is_billed_path, parse_model_call
from evalkit.pipeline.context import TrialContext, current_trial
from evalkit.pipeline.relay import Relay, RequestRefused
from evalkit.pipeline.sdk_transport import RUN_HEADER

_HTTP_MODULES = ("httpx2", "httpx")
_UNSEEN_CALL_MESSAGE = (
    "The budget cannot be kept: a model was called from a thread or task that belongs to no "
    "trial. Use a ThreadPoolExecutor or asyncio.to_thread, and wait for its work."
)

_current_hook: ContextVar["CallHook | None"] = ContextVar("evalkit_hook", default=None)
_is_from_main_thread: ContextVar[bool] = ContextVar("evalkit_main_thread", default=False)
_open_hooks: set["CallHook"] = set()
_install_lock = threading.Lock()


class CallHook(CallRecorder):
    """An async context manager that intercepts the model calls of the code inside it.

    It does nothing unless the pipeline has `intercepts_calls`, and `install_hook` was called.
    """

    was_interrupted = False

    async def __aenter__(self) -> None:
        is_enabled = self.pipeline.intercepts_calls
        self._token = _current_hook.set(self if is_enabled else None)
        if is_enabled:
            _open_hooks.add(self)

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        trial = self.scope.trial
        _current_hook.reset(self._token)
        self.was_interrupted = error_type is asyncio.CancelledError or trial.was_stopped
        _open_hooks.discard(self)
        await self.pipeline.close_scope(self.scope)
        if trial.has_unseen_calls and self.pipeline.budget:
            raise self.pipeline.stop(RunStopped(_UNSEEN_CALL_MESSAGE), trial)


def may_be_blocked_by_other_trial(context: TrialContext) -> bool:
    """Return whether a trial may be waiting, at a lock of the app's, for another's delayed call."""
    requests = [
        request
        for hook in _open_hooks.copy()
        if hook.pipeline is context.pipeline
        for request in hook.scope.pending_tasks.copy()
    ]
    has_own_request = any(request.scope.trial is context.state for request in requests)
    return not has_own_request and not all(request.is_sending for request in requests)


def install_hook() -> None:
    """Patch the HTTP clients for the life of the process. The hook is idle outside trials."""
    with _install_lock:
        _install_once()


@functools.cache
def _install_once() -> None:
    ThreadPoolExecutor.submit = _propagate_trial(ThreadPoolExecutor.submit)  # type: ignore[method-assign]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_detach_from_run)
    for name in _HTTP_MODULES:
        if name in sys.modules:
            _patch_clients(sys.modules[name])
    sys.meta_path.insert(0, _PatchingFinder())


def _detach_from_run() -> None:
    """Disable the hook in a forked process, which does not have the pipeline's thread."""
    _open_hooks.clear()
    _current_hook.set(None)


class _PatchingFinder:
    """Patches an HTTP module when it is imported, so that evalkit need not import it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name in _HTTP_MODULES else None
        if spec:
            execute_module = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute_module(module)
                _patch_clients(module)

            spec.loader.exec_module = execute_and_patch
        return spec


@functools.cache  # `httpx` may be an alias of `httpx2`
def _patch_clients(httpx: Any) -> None:
    """Replace the `send` method of the blocking and the async client of the module `httpx`."""
    send, send_async = httpx.Client.send, httpx.AsyncClient.send

    @functools.wraps(send)
    def intercept(client: Any, request: Any, *, stream: bool = False, **options: Any) -> Any:
        if (relay := _create_relay(httpx, client, request)) is None:
            return send(client, request, stream=stream, **options)
        response = relay.run(functools.partial(send, client, stream=True, **options))
        if not stream:
            response.read()
        return response

    @functools.wraps(send_async)
    async def intercept_async(
        client: Any, request: Any, *, stream: bool = False, **options: Any
    ) -> Any:
        if (relay := _create_relay(httpx, client, request)) is None:
            return await send_async(client, request, stream=stream, **options)
        send_attempt = functools.partial(send_async, client, stream=True, **options)
        response = await relay.run_async(send_attempt)
        if not stream:
            await response.aread()
        return response

    httpx.Client.send = intercept
    httpx.AsyncClient.send = intercept_async


def _create_relay(httpx: Any, client: Any, request: Any) -> Relay | None:
    """Return the relay for a trial's model call, or None for any other request.

    Raises:
        RequestRefused: If the trial was interrupted, or the budget cannot cover the request.
    """
    hook = _current_hook.get()
    if not (hook or _open_hooks) or request.method != "POST" or RUN_HEADER in request.headers:
        return None
    url = str(request.url)
    content = request.read() if isinstance(request.stream, httpx.ByteStream) else None
    if (call := parse_model_call(url, content or b"")) is None:
        # Another service may have the same path, but is not called by an SDK or with a model.
        may_be_billed = (
            "x-stainless-lang" in request.headers or content is None or b'"model"' in content
        )
        if hook and may_be_billed and is_billed_path(url):
            try:
                hook.record_unpriced_call(url)
            except RunStopped as error:
                raise RequestRefused(str(error)) from None
        return None
    if hook and hook.was_interrupted:
        raise RequestRefused(str(hook.pipeline.state.stop_error or "The trial has ended."))
    if hook is None or hook not in _open_hooks:
        if hook or not (current_trial.get() or _is_outside_trials()):
            for candidate in filter(None, [hook, *_open_hooks.copy()]):  # any may have caused it
                candidate.scope.trial.has_unseen_calls = True
        return None
    # The transport's type is in the cache key, so that a mock's reply never passes for a model's.
    call = call._replace(url=url + type(client._transport).__name__)
    return Relay(httpx, request, call, hook)


def _is_outside_trials() -> bool:
    """Return whether the current code is known to work for no trial, as a notebook's cell is."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    return current_trial.get() is None and (is_main_thread or _is_from_main_thread.get())


def _propagate_trial(submit: Any) -> Any:
    """Wrap `ThreadPoolExecutor.submit`, so that a job stays in the trial that submitted it."""

    @functools.wraps(submit)
    def submit_in_trial(
        pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not _open_hooks:
            return submit(pool, function, *args, **kwargs)
        trial, hook, is_outside = current_trial.get(), _current_hook.get(), _is_outside_trials()
        observer = current_observer.get()

        def run_job() -> Any:
            current_observer.set(observer)
            current_trial.set(trial)
            _current_hook.set(hook)
            _is_from_main_thread.set(is_outside)
            return function(*args, **kwargs)

        return submit(pool, lambda: copy_context().run(run_job))

    return submit_in_trial
