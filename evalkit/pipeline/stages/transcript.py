"""The stage that builds an app's transcript from its requests and their replies."""

from dataclasses import dataclass

from evalkit.pipeline.failures import RequestError
from evalkit.pipeline.request import CallScope, ModelRequest, Stage
from evalkit.providers.messages import Reply, build_tool_call_entry
from evalkit.providers.request_bodies import iter_tool_results


@dataclass
class TranscriptStage:
    """Records each reply's text and tool calls, the tools' results, and the last failure."""

    next_stage: Stage

    async def send(self, request: ModelRequest) -> Reply:
        """Record the tool results in `request`, send it, and record its outcome."""
        if not request.policy.replays_responses:
            return await self.next_stage.send(request)
        scope = request.scope
        if scope.open_tool_calls:
            for call_id, fields in iter_tool_results(request.body):
                # An id may recur in later turns, so the request's last result for it applies.
                scope.open_tool_calls.get(call_id, {}).update(fields)
            entries = scope.open_tool_calls.items()
            scope.open_tool_calls = {key: entry for key, entry in entries if "result" not in entry}
        request_index = len(scope.entry_counts)
        scope.entry_counts.append(0)
        try:
            reply = await self.next_stage.send(request)
        except RequestError as error:
            # The provider has not failed if it rejects a request, or the app abandons its response.
            if error.status != 200 and not error.is_invalid_request:
                scope.last_failure = error
            raise
        scope.last_failure = None
        scope.model_names.update((request.model.name, reply.model))
        _insert_entries(scope, request_index, reply)
        return reply


def _insert_entries(scope: CallScope, request_index: int, reply: Reply) -> None:
    """Insert a reply in the order of the requests, which does not depend on cache hits."""
    if scope.transcript is None:
        return
    entries = list(reply.server_calls)
    if reply.text:
        entries.append({"type": "text", "text": reply.text})
    for call in reply.tool_calls:
        scope.open_tool_calls[call.id] = build_tool_call_entry(call.name, call.arguments)
        entries.append(scope.open_tool_calls[call.id])
    index = len(scope.transcript) - sum(scope.entry_counts[request_index:])
    scope.transcript[index:index] = entries
    scope.entry_counts[request_index] = len(entries)
