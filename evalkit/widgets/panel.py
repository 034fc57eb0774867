"""The base class of the widgets: the browser sends commands, and the kernel replies with a view."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from IPython.display import publish_display_data

from evalkit._utils.redaction import format_error
from evalkit.display.palette import STATUS_COLORS
from evalkit.storage.versioned_format import JsonObject as JsonObject

# The script and stylesheet for transcripts and attachments, which the report also loads.
# The path is relative to the static directory, and has no extension.
TRIAL_VIEW_ASSET_STEM = "../../display/templates/trial_view"
_STATIC_DIRECTORY = Path(__file__).parent / "static"
_STATUS_CSS_VARIABLES = " ".join(f"--{status}: {color};" for status, color in STATUS_COLORS.items())


def read_static_files(*paths: str) -> str:
    """Read files from the static directory, and concatenate them in order."""
    return "\n".join((_STATIC_DIRECTORY / path).read_text(encoding="utf-8") for path in paths)


class Panel(anywidget.AnyWidget):
    """A widget whose state is in the kernel, and which the browser only renders.

    The browser sends `{"command": name, "arguments": {...}}`. The panel calls the handler of that
    command, and then publishes a new `view`. A subclass implements `_build_view`, and sets `_esm`
    to its JavaScript module.

    Args:
        command_handlers: The function to call for each command name.
        **traits: Initial values of the subclass's traits.

    Attributes:
        view: The data that the browser renders. Its strings become text nodes, so they are never
            parsed as HTML or LaTeX.
    """

    _css = f".ekw-panel {{ {_STATUS_CSS_VARIABLES} }}\n" + read_static_files(
        "widgets.css", f"{TRIAL_VIEW_ASSET_STEM}.css"
    )
    view = traitlets.Dict().tag(sync=True)

    def __init__(
        self, command_handlers: Mapping[str, Callable[..., object]], **traits: Any
    ) -> None:
        super().__init__(**traits)
        self._command_handlers = command_handlers
        self._lock = threading.RLock()  # cells, browser commands and runs use different threads
        self.on_msg(self._dispatch_command)
        self._refresh_view()

    def _ipython_display_(self) -> None:
        """Display the widget, then the notice that replaces it in a notebook with no kernel."""
        widget_data, metadata = self._repr_mimebundle_() or ({}, {})
        notice_data = {"text/html": read_static_files("no_kernel_notice.html")}
        for data in (widget_data, notice_data):
            publish_display_data(data, metadata)  # type: ignore[no-untyped-call]

    def _build_view(self) -> JsonObject:
        """Build the data that the browser renders."""
        raise NotImplementedError

    def _dispatch_command(self, _widget: object, message: JsonObject, _buffers: object) -> None:
        """Call the handler of a command from the browser."""
        self._run_action(lambda: self._command_handlers[message["command"]](**message["arguments"]))

    def _run_action(self, action: Callable[[], object]) -> None:
        """Call `action` under the lock, and then publish the view.

        An exception is published under the view's `error` key, because Jupyter only logs an
        exception from a callback.
        """
        with self._lock:
            try:
                action()
                self._refresh_view()
            except Exception as error:
                view = self.view
                with suppress(Exception):  # `_build_view` may be what raised `error`
                    view = self._build_view()
                self._publish_view(view | {"error": format_error(error)})

    def _refresh_view(self) -> None:
        """Rebuild the view, and send it to the browser."""
        self._publish_view(self._build_view())

    def _publish_view(self, view: JsonObject) -> None:
        """Send `view` to the browser, with the next sequence number.

        traitlets sends only changed values, so without the number, a command that changes nothing
        would get no reply.
        """
        self.view = view | {"sequence_number": self.view.get("sequence_number", 0) + 1}
