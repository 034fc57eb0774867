"""The stage that wraps each uncached request, with its retries, in an OpenTelemetry span."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from evalkit._utils.telemetry import SpanFactory
from evalkit.pipeline.request import ModelRequest, Stage
from evalkit.providers.messages import Json, Reply


@dataclass
class TracingStage:
    """Creates "chat" spans with the attributes of the GenAI conventions."""

    next_stage: Stage
    spans: SpanFactory

    async def send(self, request: ModelRequest) -> Reply:
        """Send `request` inside a span, if its policy is traced."""
        if not request.policy.is_traced:
            return await self.next_stage.send(request)
        trial = request.scope.trial
        spans = self.spans.with_trial_attributes(trial.case_id, trial.repetition)
        with spans.start_span("chat", request.model.name, _describe_request(request)) as span:
            reply = await self.next_stage.send(request)
            span.set_attributes(_describe_reply(reply))
        return reply


def _describe_request(request: ModelRequest) -> Json:
    attributes = {
        "gen_ai.provider.name": request.provider.get_trace_name(request.model.client),
        "gen_ai.request.max_tokens": request.max_tokens,
    }
    if (url := urlsplit(request.model.url or "")).hostname:
        attributes["server.address"] = url.hostname
        attributes["server.port"] = url.port or (443 if url.scheme == "https" else 80)
    return attributes


def _describe_reply(reply: Reply) -> Json:
    attributes: Json = {
        "response.id": reply.id,
        "response.model": reply.model,
        "response.finish_reasons": reply.stop_reason and [reply.stop_reason],
    }
    if usage := reply.usage:
        attributes["usage.input_tokens"] = usage.prompt
        attributes["usage.output_tokens"] = usage.output
        attributes["usage.cache_read.input_tokens"] = usage.cache_read
        attributes["usage.cache_write.input_tokens"] = usage.cache_write
    return {f"gen_ai.{name}": value for name, value in attributes.items() if value is not None}
