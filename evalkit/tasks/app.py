"""The base class of the tasks that make their own model calls: functions, commands and servers."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from evalkit.cases import Case
from evalkit.errors import TrialError
from evalkit.pipeline.context import TrialContext
from evalkit.pipeline.request import CallScope, ModelRequest
from evalkit.providers.reported_usage import decode_reported_usage
from evalkit.tasks.instructions import CasePlaceholders, RequestRewriter, SentRequest
from evalkit.tasks.task import Task


class AppTask(Task):
    """A task whose model calls evalkit intercepts, or learns of from the usage that it reports.

    Attributes:
        rewriter: Modifies the app's requests. Set by `with_texts`.
    """

    exposes_calls = True
    supports_executor = True
    rewriter: RequestRewriter | None = None

    def with_texts(self, texts: Mapping[str, str]) -> Self:
        """Copy the task with its prompt replaced, or with its outgoing model requests rewritten.

        Args:
            texts: The new "prompt", and any texts that `RequestRewriter` takes.

        Returns:
            The modified copy.
        """
        return super().with_texts(texts)._copy_with(rewriter=RequestRewriter(texts))

    def _create_scope(self, case: Case, context: TrialContext) -> CallScope:
        """Create the scope for the model calls of one execution."""
        scope = CallScope(context.state, context.calls, context.transcript)
        if self.rewriter or context.sent_requests is not None:
            scope.on_request = partial(self._intercept_request, case, context)
        return scope

    def _intercept_request(self, case: Case, context: TrialContext, request: ModelRequest) -> None:
        """Rewrite and record, as configured, a request that the app is about to send."""
        if self.rewriter:
            self.rewriter.apply(request, CasePlaceholders(case, self.columns))
        if context.sent_requests is not None:
            context.sent_requests.append(SentRequest.from_request(request))

    def _require_successful_calls(self, scope: CallScope) -> None:
        """Raise TrialError after a failed call: the app's fallback text would pass many scorers."""
        if scope.last_failure:
            raise TrialError(
                f"{self!r} returned although its model call failed. {scope.last_failure}"
            )

    async def _add_reported_usage(
        self, report: Mapping[str, Any], scope: CallScope, context: TrialContext
    ) -> None:
        """Count a report's "usage", an object or a list, except for intercepted models."""
        replies = []
        for usage in report["usage"] if isinstance(report["usage"], list) else [report["usage"]]:
            model = usage.get("model") or report.get("model") or self.model
            # A report may prefix the name, as in "anthropic:NAME" or "anthropic/NAME".
            names = filter(None, scope.model_names)
            if not any(model is None or str(model).endswith(name) for name in names):
                replies.append(decode_reported_usage(usage, model, self.price))
        await context.add_reported_replies(replies)


def is_usage(value: Any) -> bool:
    """Return whether `value` is a usage object, or a list of them."""
    return all(isinstance(item, dict) for item in (value if isinstance(value, list) else [value]))
