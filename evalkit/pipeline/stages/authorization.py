"""The stage that tells a key without permission from a 403 that concerns only one case."""

import asyncio
from dataclasses import dataclass

from evalkit.errors import RunStopped
from evalkit.pipeline.failures import RequestError
from evalkit.pipeline.request import ModelRequest, Stage
from evalkit.pipeline.run_state import RunState
from evalkit.providers.messages import Reply
from evalkit.providers.model import Model

_MAX_FORBIDDEN_REQUESTS = 8
_POLL_INTERVAL_S = 0.02


@dataclass
class AuthorizationStage:
    """Stops the run when several requests to a model got status 403, and none has succeeded."""

    next_stage: Stage
    model: Model
    state: RunState
    _last_error: RequestError | None = None
    _forbidden_count: int = 0
    _in_flight_count: int = 0

    @property
    def forbidden_error(self) -> RunStopped | None:
        """The reason to stop the run, if the model has answered only with status 403."""
        if self._last_error is None or self.model.label in self.state.answered_models:
            return None
        return build_credentials_error(self.model, self._last_error)

    async def send(self, request: ModelRequest) -> Reply:
        """Send `request`. After a 403, keep its permit until the other requests show the cause."""
        self._in_flight_count += 1
        try:
            return await self.next_stage.send(request)
        except RequestError as error:
            has_other_cause = error.status != 403 or error.is_moderation or error.is_spend_limit
            if has_other_cause or not request.policy.handles_all_failures:
                raise
            self._last_error = forbidden = error
            self._forbidden_count += 1
        finally:
            self._in_flight_count -= 1
        while self.forbidden_error and self._in_flight_count:  # a 403 arrives sooner than a reply
            await asyncio.sleep(_POLL_INTERVAL_S)
        if self._forbidden_count >= _MAX_FORBIDDEN_REQUESTS and self.forbidden_error:
            raise self.forbidden_error
        raise forbidden


def build_credentials_error(model: Model, error: RequestError) -> RunStopped:
    """Return the error that stops a run whose credentials for `model` were rejected."""
    return RunStopped(f"{str(error).rstrip('.')}. Check {model.key_variable or 'the credentials'}.")
