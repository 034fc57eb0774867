"""The workbench widget: edit a prompt, run it, and see which cases changed."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Unpack

import traitlets

from evalkit._utils.docstrings import document_options
from evalkit._utils.redaction import format_error
from evalkit._utils.text import format_count
from evalkit.errors import ConfigError, EvalkitError, RunStopped
from evalkit.optimization.launcher import TrackingLauncher
from evalkit.optimization.proposals import Writer
from evalkit.records.run import AttemptTag
from evalkit.results.run import Run, RunHandle
from evalkit.runner.options import ExecutionOptions, RunOptions, SelectionOptions
from evalkit.suite.iteration import (
    HOLDOUT_SELECTION,
    UNSUPPORTED_ITERATION_OPTIONS,
    ComparisonTarget,
    Iteration,
)
from evalkit.suite.suite import Suite
from evalkit.widgets.attempt_view import (
    AttemptView,
    build_attempt_row,
    build_progress,
    format_cost_estimate,
    format_suggestion_cost,
)
from evalkit.widgets.panel import JsonObject, Panel, read_static_files

_DEFAULT_CLAUDE_MODELS = ("claude-haiku-5-5", "claude-sonnet-5-6", "claude-opus-5-6")
_CASE_CHOICE_LABELS = {"all": "All cases", "sample": "A sample", "failures": "Last failures"}
_PROGRESS_INTERVAL_S = 0.15
_POLL_INTERVAL_S = 1.0
_ESTIMATE_DEBOUNCE_S = 0.4
_MAX_PRELOADED_ATTEMPTS = 12


@document_options(SelectionOptions, ExecutionOptions, unsupported=UNSUPPORTED_ITERATION_OPTIONS)
def workbench(
    suite: Suite,
    *,
    models: Iterable[str] | None = None,
    writer: Writer = None,
    **options: Unpack[RunOptions],
) -> "Workbench":
    """Create a widget for editing a suite's prompt, running it, and comparing the attempts.

    Each attempt runs in the background and is stored, so it is still listed after a kernel
    restart. `suite` is not modified. `Iteration` does the same from a script.

    Args:
        suite: The suite whose prompt to edit.
        models: Model ids to offer in the model picker, in addition to the task's. Default: the
            current Claude models if the task uses a Claude model, and otherwise none.
        writer: What revises the prompt when Suggest is pressed: a model id, a `Prompt`, or a
            function that takes the prompt and its failures and returns a new prompt. Default: the
            task's model.
        **options: Options of `Suite.run`. They apply to each attempt separately.

    Returns:
        The widget. Its `run` is the displayed attempt, and its `suite` has the editor's prompt
        and model.

    Raises:
        ConfigError: If an option is unknown, unsupported or invalid, or every case is in the
            holdout split.

    Examples:
        >>> def greet(input, prompt):
        ...     return f"{prompt}, {input}"
        >>> cases = [{"input": "Ada", "expected": "Hello, Ada"}]
        >>> suite = ek.Suite(cases, ek.Function(greet, prompt="Hi"), ek.exact())
        >>> bench = ek.workbench(suite, repetitions=3)  # in a notebook, display it and press Run
        >>> bench.prompt = "Hello"  # the same as typing in the editor
        >>> bench.suite.run(progress=False).pass_rate
        1.0
    """
    return Workbench(Iteration(suite, **options), models, writer)


class Workbench(Panel):
    """The widget that `workbench` returns.

    Args:
        iteration: The iteration to display.
        models: Model ids for the model picker, as for `workbench`.
        writer: What revises the prompt for Suggest, as for `workbench`.

    Attributes:
        iteration: The `Iteration` that runs and stores the attempts.
        prompt: The text in the editor.
        model: The model id in the picker. Empty if the task has no model.
        cases: The key of `Iteration.choices` that is selected in the case picker.
    """

    _esm = read_static_files("dom.js", "attempt.js", "workbench.js")
    prompt = traitlets.Unicode().tag(sync=True)
    model = traitlets.Unicode().tag(sync=True)
    cases = traitlets.Unicode("all").tag(sync=True)
    # These are separate from `view`, so that updating them does not render the results again.
    progress = traitlets.Dict().tag(sync=True)  # empty unless an attempt is running
    cost_estimate = traitlets.Dict().tag(sync=True)
    is_suggesting = traitlets.Bool().tag(sync=True)

    def __init__(
        self, iteration: Iteration, models: Iterable[str] | None = None, writer: Writer = None
    ) -> None:
        task = iteration.suite.task
        if models is None:
            models = _DEFAULT_CLAUDE_MODELS if (task.model or "").startswith("claude-") else ()
        self.iteration = iteration
        self._writer = writer
        self._models = [task.model, *models]
        self._has_prompt = task.prompt is not None or task.kind == "prompt"
        self._is_displayed = False
        self._active_handle: RunHandle | None = None  # of the run whose progress is displayed
        self._suggestion_launcher: TrackingLauncher | None = None  # of the latest Suggest
        self._view_cache: dict[tuple[int, ComparisonTarget | None], tuple[object, AttemptView]] = {}
        self._view_cache_lock = threading.Lock()
        self._estimate_request_id = 0
        self._estimate_lock = threading.Lock()

        saved_prompt = iteration.reload_prompt()
        self._select_attempt(max(iteration.attempts, default=None))
        command_handlers: dict[str, Callable[..., object]] = {
            "start_background_tasks": self._start_background_tasks,
            "start_attempt": self._start_attempt,
            "start_holdout": self._start_holdout,
            "start_suggestion": self._start_suggestion,
            "cancel": self._cancel_active_work,
            "select_attempt": self._select_attempt,
            "show_more_cases": self._show_more_cases,
            "save_prompt": iteration.save,
            "reload_prompt": self._reload_prompt,
            "restore_attempt": self._restore_attempt,
            "set_parent": self._set_parent,
        }
        super().__init__(command_handlers, prompt=saved_prompt or "", model=task.model or "")
        self._track_running_attempt()

    def __repr__(self) -> str:
        attempts = format_count(len(self.iteration.attempts), "attempt")
        return f"<Workbench for {self.iteration.suite.name}: {attempts}>"

    @property
    def suite(self) -> Suite:
        """A variant of the suite with the editor's prompt and model, such as for `check`."""
        prompt, model = self._resolve_overrides(self.prompt, self.model)
        return self.iteration.create_variant("workbench", prompt, model)

    @property
    def run(self) -> Run:
        """The run of the displayed attempt.

        Raises:
            ConfigError: If there is no attempt yet.
        """
        if self._selected_number is None:
            raise ConfigError("The workbench has no attempt yet. Press Run.")
        return self.iteration.run_of(self._selected_number)

    def _resolve_overrides(self, prompt: str, model: str) -> tuple[str | None, str | None]:
        """Return the prompt and model for a variant, each None if the task does not have one."""
        return (prompt if self._has_prompt else None), (model or None)

    # Commands from the browser

    def _start_background_tasks(self) -> None:
        """Start polling and preloading, once. A widget that is never displayed does neither."""
        if not self._is_displayed:
            self._is_displayed = True
            _start_daemon_thread(self._poll_external_changes)
            self._start_preloading()

    def _start_attempt(self, prompt: str, model: str, cases: str) -> None:
        """Start an attempt, unless a run is in progress."""
        if self._active_handle is None:
            self.iteration.start(*self._resolve_overrides(prompt, model), cases)
            self._track_running_attempt()

    def _start_holdout(self, number: int) -> None:
        """Start scoring attempt `number` on the holdout cases, unless a run is in progress."""
        if self._active_handle is None:
            self.iteration.start_holdout(number)
            self._track_running_attempt()

    def _start_suggestion(self, number: int) -> None:
        """Start a request for a revision of attempt `number`, unless one is in progress."""
        if not self.is_suggesting:
            launcher = self.iteration.create_suggestion_launcher(number)
            self._suggestion_launcher = launcher
            self.is_suggesting = True
            _start_daemon_thread(partial(self._request_revision, number, launcher))

    def _cancel_active_work(self) -> None:
        """Cancel the suggestion and the run that are in progress, if any."""
        if self._suggestion_launcher and self.is_suggesting:
            self._suggestion_launcher.cancel()
        if self._active_handle:
            self._active_handle.cancel()

    def _select_attempt(self, number: int | None, target: ComparisonTarget | None = None) -> None:
        """Display attempt `number`, compared with `target` or else with its default target."""
        self._selected_number = number
        self._comparison_target = target
        self._extra_page_counts = Counter[str]()

    def _show_more_cases(self, list_name: str) -> None:
        """Display one more page of a case list, such as "broken"."""
        self._extra_page_counts[list_name] += 1

    def _reload_prompt(self) -> None:
        """Load the prompt file into the editor."""
        self.prompt = self.iteration.reload_prompt() or ""

    def _restore_attempt(self, number: int) -> None:
        """Load an attempt's prompt and model into the editor, and make it the next one's parent."""
        attempt = self.iteration.restore(number)
        self.prompt = attempt.prompt or ""
        self.model = attempt.model or ""

    def _set_parent(self, number: int) -> None:
        """Set the next attempt's parent. The browser sends this when it restores a draft."""
        self.iteration.parent = number

    # Background work

    def _request_revision(self, number: int, launcher: TrackingLauncher) -> None:
        """Wait for the writer's revision of attempt `number`, and start it unless cancelled."""
        # The writer is called outside the lock. The future defers its exception to `_run_action`.
        revision = Future[str]()
        try:
            revision.set_result(self.iteration.suggest_revision(number, self._writer, launcher))
        except Exception as error:
            revision.set_exception(error)

        def finish_suggestion() -> None:
            self.is_suggesting = False
            if not launcher.is_cancelled:
                self._start_revision(number, revision.result())

        self._run_action(finish_suggestion)

    def _start_revision(self, number: int, prompt: str) -> None:
        """Start `prompt` as a child of attempt `number`, with that attempt's model and cases.

        The editor's text and parent do not change, because the user may have continued typing.
        """
        editor_parent = self.iteration.parent
        attempt = self.iteration.restore(number)
        try:
            self.iteration.start(prompt, attempt.model, attempt.cases)
        finally:
            self.iteration.parent = editor_parent
        self._track_running_attempt()

    def _track_running_attempt(self) -> None:
        """Start displaying the progress of this kernel's latest run, whichever cell started it."""
        if self.iteration.running and self._active_handle is None:
            tag, handle = list(self.iteration.running.items())[-1]
            self._active_handle = handle
            self.progress = build_progress(tag, handle)
            _start_daemon_thread(partial(self._stream_progress, tag, handle))

    def _stream_progress(self, tag: AttemptTag, handle: RunHandle) -> None:
        """Update `progress` until the run ends, and then display its results."""
        while not handle.done:
            with suppress(BaseException):  # a timeout; `_finish_run` reports any other error
                handle.result(_PROGRESS_INTERVAL_S)
            self.progress = build_progress(tag, handle)
        self._run_action(partial(self._finish_run, tag, handle))

    def _finish_run(self, tag: AttemptTag, handle: RunHandle) -> None:
        """Display the results of a run that has ended, and raise its exception if it has one."""
        try:
            self.iteration.refresh()
            if tag.cases != HOLDOUT_SELECTION:
                self._select_attempt(tag.number)
            self._refresh_view()
        finally:
            self._active_handle = None
            self.progress = {}
        self._track_running_attempt()
        self._start_preloading()
        with suppress(RunStopped):  # the attempt's caveats already state the reason
            handle.result()

    def _poll_external_changes(self) -> None:
        """Refresh the view when the prompt file changes, or a cell starts an attempt.

        Returns when the widget is closed.
        """
        while self.comm:
            has_untracked_run = self.iteration.running and self._active_handle is None
            displayed_file_state = self.view["prompt_file_state"]
            if has_untracked_run or self.iteration.prompt_file_state != displayed_file_state:
                self._run_action(self._track_running_attempt)
            time.sleep(_POLL_INTERVAL_S)

    def _start_preloading(self) -> None:
        """Compute the cost estimate and the latest attempts' views in the background."""
        if self._is_displayed:
            self._schedule_cost_estimate()
            _start_daemon_thread(self._preload_attempt_views)

    def _preload_attempt_views(self) -> None:
        """Fill the view cache for the latest attempts, newest first."""
        for number in sorted(self.iteration.attempts, reverse=True)[:_MAX_PRELOADED_ATTEMPTS]:
            with self._lock:
                pass  # wait for any command in progress, which has priority
            with suppress(EvalkitError):  # raised again and reported if the attempt is selected
                self._get_attempt_view(number, None)

    @traitlets.observe("prompt", "model", "cases")
    def _schedule_cost_estimate(self, _change: object = None) -> None:
        """Update `cost_estimate` after a debounce delay, superseding any pending update."""
        self._estimate_request_id += 1
        if self._is_displayed:
            update = partial(self._update_cost_estimate, self._estimate_request_id)
            _start_daemon_thread(update, delay_s=_ESTIMATE_DEBOUNCE_S)

    def _update_cost_estimate(self, request_id: int) -> None:
        """Set `cost_estimate` from the controls, unless a later request supersedes this one."""
        with self._estimate_lock:
            if request_id != self._estimate_request_id:
                return
            try:
                prompt, model = self._resolve_overrides(self.prompt, self.model)
                estimate = self.iteration.estimate(prompt, model, self.cases)
                result = {"text": format_cost_estimate(estimate)}
            except Exception as error:
                result = {"error": format_error(error)}
            if request_id == self._estimate_request_id:
                # The id makes the value change, so that an equal estimate is sent too.
                self.cost_estimate = result | {"request_id": request_id}

    # The view

    def _get_attempt_view(self, number: int, target: ComparisonTarget | None) -> AttemptView:
        """Return an attempt's view from the cache, rebuilding it if a dependency has changed.

        It depends on the baseline, on `target`, and on the attempts up to `number`.
        """
        iteration = self.iteration
        attempts = [
            attempt
            for attempt in (*iteration.attempts.values(), *iteration.holdout_attempts.values())
            if attempt.number <= number or attempt.number == target
        ]
        dependencies = (attempts, iteration.baseline_mtime_ns)
        key = (number, target)

        def is_cached() -> bool:
            return key in self._view_cache and self._view_cache[key][0] == dependencies

        if not is_cached():
            with self._view_cache_lock:
                if not is_cached():  # the preloading thread may have built it in the meantime
                    self._view_cache[key] = (dependencies, AttemptView(iteration, number, target))
        return self._view_cache[key][1]

    def _serialize_selected_attempt(self) -> JsonObject | None:
        """Convert the selected attempt's results to JSON. Return None if none is selected."""
        if self._selected_number not in self.iteration.attempts:
            return None
        attempt_view = self._get_attempt_view(self._selected_number, self._comparison_target)
        results = attempt_view.to_json(self._extra_page_counts)
        return results | {"has_explicit_target": self._comparison_target is not None}

    def _build_view(self) -> JsonObject:
        iteration = self.iteration
        task = iteration.suite.task
        attempts = iteration.attempts.values()
        parent_attempt = iteration.attempts.get(iteration.parent)
        models = [*self._models, *(attempt.model for attempt in attempts)] if task.model else []
        case_choices = [
            [key, f"{_CASE_CHOICE_LABELS.get(key, key.removeprefix('category='))} ({len(ids):,})"]
            for key, ids in iteration.choices().items()
        ]
        suggestion_cost = None
        if self._suggestion_launcher and not self.is_suggesting:
            suggestion_cost = format_suggestion_cost(self._suggestion_launcher)
        return {
            "suite_name": iteration.suite.name,
            "suite_directory": str(iteration.suite.dir),
            "task": repr(task),
            "has_prompt": self._has_prompt,
            "has_writer": self._has_prompt and bool(self._writer or task.model),
            "has_baseline": iteration.baseline is not None,
            "prompt_file_name": task.prompt_file and task.prompt_file.name,
            "prompt_file_state": iteration.prompt_file_state,
            "saved_prompt": iteration.saved_prompt or "",
            "parent": iteration.parent,
            "parent_prompt": parent_attempt and parent_attempt.prompt,
            "models": list(dict.fromkeys(filter(None, models))),
            "case_choices": case_choices,
            "running_attempts": [
                {"number": tag.number, "cases": tag.cases} for tag in iteration.running
            ],
            "attempts": [
                build_attempt_row(attempt, iteration.holdout_attempts.get(attempt.number))
                for attempt in attempts
            ],
            "selected_attempt": self._serialize_selected_attempt(),
            "suggestion_cost": suggestion_cost,
        }


def _start_daemon_thread(function: Callable[[], None], delay_s: float = 0) -> None:
    """Call `function` in a new daemon thread, after `delay_s` seconds."""
    thread = threading.Timer(delay_s, function)
    thread.daemon = True
    thread.start()
