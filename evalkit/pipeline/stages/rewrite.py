"""The stage in which blame and mutation testing read and modify an app's requests."""

from dataclasses import dataclass

from evalkit.pipeline.request import ModelRequest, Stage
from evalkit.providers.messages import Reply


@dataclass
class RewriteStage:
    """Passes each request to its scope's `on_request`, before the cache computes its key."""

    next_stage: Stage

    async def send(self, request: ModelRequest) -> Reply:
        """Rewrite `request` in place, and send it."""
        if request.scope.on_request:
            request.scope.on_request(request)
        return await self.next_stage.send(request)
