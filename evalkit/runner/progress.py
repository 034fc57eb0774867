"""Progress display: a bar in a terminal or notebook, and outage messages in a log."""

import asyncio
import html
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from evalkit._utils.text import sanitize_text, truncate_line
from evalkit.pipeline.outage import OutageStatus

_INITIAL_DELAY_S = 0.3  # a run that finishes sooner displays nothing
_REFRESH_INTERVAL_S = 0.1
_LOG_INTERVAL_S = 30
_MAX_TITLE_CHARS = 30


class ProgressSource(Protocol):
    """The state of a run that a progress display reads."""

    completed_count: int
    total_count: int

    @property
    def outage_status(self) -> OutageStatus | None:
        """The provider outage that the run is waiting on, if any."""


class _TerminalBar:
    """A tqdm progress bar, which is erased when it is closed."""

    def __init__(self, title: str, run: ProgressSource) -> None:
        from tqdm import tqdm

        self._bar = tqdm(
            desc=title,
            unit="trial",
            leave=False,
            total=run.total_count,
            initial=run.completed_count,
            miniters=0,
        )

    def update(self, run: ProgressSource) -> None:
        if outage := run.outage_status:  # replaces the bar, whose rate would be misleading
            self._bar.display(sanitize_text(f"{run.completed_count}/{run.total_count} {outage}"))
        else:
            self._bar.update(run.completed_count - self._bar.n)

    def close(self) -> None:
        self._bar.close()


class _NotebookBar:
    """An HTML progress bar in a notebook cell's output.

    A widget would be saved with the notebook, and would display an error when it is reopened.
    """

    def __init__(self, title: str, run: ProgressSource) -> None:
        from IPython.display import DisplayHandle

        self._title = title
        self._handle = DisplayHandle()  # type: ignore[no-untyped-call]
        self._mime_bundle = self._render_mime_bundle(run)
        self._handle.display(self._mime_bundle, raw=True)  # type: ignore[no-untyped-call]

    def _render_mime_bundle(self, run: ProgressSource) -> dict[str, str]:
        text = f"{self._title}: {run.completed_count:,} of {run.total_count:,} trials"
        if outage := run.outage_status:
            text += f". {outage}"
        attributes = f'value="{run.completed_count}" max="{run.total_count}"'
        bar = f'<progress {attributes} style="vertical-align: middle"></progress>'
        return {"text/html": f"{bar} {html.escape(text)}", "text/plain": text}

    def update(self, run: ProgressSource) -> None:
        mime_bundle = self._render_mime_bundle(run)
        if mime_bundle != self._mime_bundle:
            self._mime_bundle = mime_bundle
            self._handle.update(mime_bundle, raw=True)  # type: ignore[no-untyped-call]

    def close(self) -> None:
        self._handle.update({"text/html": "", "text/plain": ""}, raw=True)  # type: ignore[no-untyped-call]


class _OutageLog:
    """Prints a line to stderr when an outage starts, periodically during it, and when it ends."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._logged_outage: OutageStatus | None = None

    def update(self, run: ProgressSource) -> None:
        outage = run.outage_status
        if outage and not self._was_logged_recently(outage):
            counts = f"{run.completed_count:,} of {run.total_count:,}"
            self._print_line(f"{counts} trials are done. {outage}.")
            self._logged_outage = outage
        elif self._logged_outage and not outage:
            self._print_line(f"No longer waiting for {self._logged_outage.model}.")
            self._logged_outage = None

    def _was_logged_recently(self, outage: OutageStatus) -> bool:
        if self._logged_outage is None:
            return False
        elapsed_s = outage.waited_s - self._logged_outage.waited_s  # negative for a new outage
        return 0 <= elapsed_s < _LOG_INTERVAL_S

    def _print_line(self, line: str) -> None:
        print(sanitize_text(f"[{self._title}] {line}"), file=sys.stderr, flush=True)

    def close(self) -> None:
        """Do nothing: printed lines are not erased."""


_Display = _TerminalBar | _NotebookBar | _OutageLog


def _create_display(title: str, run: ProgressSource) -> _Display:
    """Create the display that suits the environment: a notebook, a terminal or a log."""
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return _NotebookBar(title, run)
    if sys.stderr and sys.stderr.isatty():
        return _TerminalBar(title, run)
    return _OutageLog(title)


@contextmanager
def show_progress(title: str, run: ProgressSource) -> Iterator[None]:
    """Display the progress of `run` until the block exits. Requires a running event loop."""
    loop = asyncio.get_running_loop()
    display: _Display | None = None
    timer: asyncio.TimerHandle
    # `refresh` is in a reference cycle, so a strong reference would keep every trial in memory.
    run = weakref.proxy(run)

    def refresh() -> None:
        nonlocal display, timer
        display = display or _create_display(truncate_line(title, _MAX_TITLE_CHARS), run)
        display.update(run)
        timer = loop.call_later(_REFRESH_INTERVAL_S, refresh)

    timer = loop.call_later(_INITIAL_DELAY_S, refresh)
    try:
        yield
    finally:
        timer.cancel()
        if display:
            display.close()
