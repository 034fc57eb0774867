"""OpenTelemetry spans and events in the GenAI conventions. They hold no prompts or outputs."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

_NO_SPAN = nullcontext()
_TARGET_ATTRIBUTE_BY_OPERATION = {
    "invoke_workflow": "gen_ai.agent.name",
    "chat": "gen_ai.request.model",
    "execute_tool": "gen_ai.tool.name",
}


class SpanFactory:
    """Creates spans and events that share `attributes`. Nearly free when tracing is disabled.

    Args:
        tracer: An OpenTelemetry tracer, or None to create no spans.
        logger: An OpenTelemetry logger, or None if events are not logged.
        attributes: Attributes to set on every span and event.
    """

    def __init__(self, tracer: Any, logger: Any, attributes: dict[str, Any]) -> None:
        self._tracer = tracer
        self._logger = logger
        self._attributes = attributes
        self.is_tracing_enabled = tracer is not None
        self.is_logging_enabled = logger is not None

    @classmethod
    def from_run_id(cls, run_id: str) -> "SpanFactory":
        """Create a run's factory, using the providers that the application has registered."""
        return cls(_find_tracer(), _find_logger(), {"evalkit.run.id": run_id})

    def with_trial_attributes(self, case_id: str, repetition: int) -> "SpanFactory":
        """Return a factory whose spans and events also identify one trial."""
        if self._tracer is None and self._logger is None:
            return self
        trial_attributes = {"evalkit.case.id": case_id, "evalkit.repetition": repetition}
        return SpanFactory(self._tracer, self._logger, self._attributes | trial_attributes)

    def start_span(
        self, operation: str, target: str = "", attributes: dict[str, Any] | None = None
    ) -> AbstractContextManager[Any]:
        """Return a context manager that yields a new span, or None if tracing is disabled.

        Args:
            operation: Name of the operation. "invoke_workflow" starts a new trace.
            target: Name of the workflow, model or tool. Only for the GenAI operations
                "invoke_workflow", "chat" and "execute_tool".
            attributes: Additional attributes of this span.
        """
        if self._tracer is None:
            return _NO_SPAN
        return self._open_span(operation, target, attributes or {})

    def log_evaluation(
        self,
        span: Any,
        response_id: str | None,
        name: str,
        value: float | None,
        passed: bool | None,
        error: BaseException | None = None,
    ) -> None:
        """Log one score as an event of `span`. Its reason is omitted, as it quotes the output."""
        from opentelemetry.trace import set_span_in_context

        attributes = {
            "gen_ai.evaluation.name": name,
            "gen_ai.evaluation.score.value": value,
            "gen_ai.evaluation.score.label": {True: "pass", False: "fail", None: None}[passed],
            "gen_ai.response.id": response_id,
            "error.type": error and type(error).__name__,
        }
        attributes = {key: item for key, item in attributes.items() if item is not None}
        self._logger.emit(
            event_name="gen_ai.evaluation.result",
            timestamp=time.time_ns(),
            context=set_span_in_context(span) if span else None,
            attributes=self._attributes | attributes,
        )

    @contextmanager
    def _open_span(self, operation: str, target: str, attributes: dict[str, Any]) -> Iterator[Any]:
        """Yield a new current span, and mark it as failed if the block raises."""
        from opentelemetry.context import Context
        from opentelemetry.trace import SpanKind

        attributes = self._attributes | attributes
        if target:
            attributes[_TARGET_ATTRIBUTE_BY_OPERATION[operation]] = target
            attributes["gen_ai.operation.name"] = operation
        with self._tracer.start_as_current_span(
            f"{operation} {target}".strip(),
            context=Context() if operation == "invoke_workflow" else None,
            kind=SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL,
            attributes=attributes,
            record_exception=False,  # an exception's message may quote a case
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Exception as error:
                mark_span_failed(span, error)
                raise


def _find_tracer() -> Any:
    """Return a tracer from the application's tracer provider, or None if it has none."""
    if "opentelemetry.trace" in sys.modules or "OTEL_PYTHON_TRACER_PROVIDER" in os.environ:
        from opentelemetry import trace

        provider = trace.get_tracer_provider()
        if not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
            return provider.get_tracer("evalkit")
    return None


def _find_logger() -> Any:
    """Return a logger from the application's logger provider, or None if it has none."""
    # An application that set a provider has imported this module, named `_logs` before 1.46.
    if logs := sys.modules.get("opentelemetry.logs") or sys.modules.get("opentelemetry._logs"):
        provider = logs.get_logger_provider()
        if not type(provider).__name__.startswith(("Proxy", "NoOp")):
            return provider.get_logger("evalkit")
    return None


def mark_span_failed(span: Any, error: BaseException) -> None:
    """Set the error status on `span`, with the type of `error` but not its message."""
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", type(error).__name__)
    span.set_status(StatusCode.ERROR)
