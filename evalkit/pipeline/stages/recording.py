"""The stage that records a trial's requests and responses, and replays earlier ones."""

import json
from dataclasses import dataclass
from urllib.parse import urlsplit

from evalkit._utils.redaction import is_free_of_secrets
from evalkit.pipeline.exchanges import hash_request
from evalkit.pipeline.failures import RequestNotRecorded
from evalkit.pipeline.request import ModelRequest, Stage
from evalkit.pipeline.run_state import RunState
from evalkit.pipeline.stages.cache import account_for_stored_reply, has_fragmented_secret
from evalkit.providers.messages import Reply


@dataclass
class RecordingStage:
    """Adds each request to its trial's `exchange_log`, if the trial has one."""

    next_stage: Stage
    state: RunState

    async def send(self, request: ModelRequest) -> Reply:
        """Return the log's earlier response to `request`, or else send it and log the reply.

        Raises:
            RequestNotRecorded: If there is no earlier response, and the log is offline.
        """
        log = request.scope.trial.exchange_log
        if log is None:
            return await self.next_stage.send(request)
        # The query of an app's request is only in its URL, which is its cache namespace.
        options = {"params": urlsplit(request.cache_namespace or "").query} | request.options
        exchange = log.add_request(hash_request(request.model, request.body, options))
        # Responses are copied in both directions, because a tool may modify its arguments.
        if exchange.response:
            reply = Reply.from_dict(json.loads(json.dumps(exchange.response)))
            return account_for_stored_reply(request, reply, self.state)
        if log.is_offline:
            raise RequestNotRecorded
        reply = await self.next_stage.send(request)
        encoded_reply = json.dumps(reply.to_dict(), ensure_ascii=False)
        exchange.response.update(json.loads(encoded_reply))
        # A redacted response would change what the app and the scorers see.
        if not is_free_of_secrets(encoded_reply) or has_fragmented_secret(request, reply):
            log.is_replayable = False
        return reply
