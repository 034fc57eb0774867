"""The stage that repeats failed requests. No other layer of evalkit retries one."""

import asyncio
import logging
from dataclasses import dataclass

from evalkit.errors import RunStopped
from evalkit.pipeline.failures import (
    MAX_ATTEMPTS,
    RequestError,
    compute_retry_delay_s,
    parse_retry_after_s,
)
from evalkit.pipeline.rate_limiter import RateLimiter
from evalkit.pipeline.request import ModelRequest, Stage
from evalkit.pipeline.stages.authorization import build_credentials_error
from evalkit.providers.messages import Reply

logger = logging.getLogger("evalkit")

_MAX_THROTTLED_ATTEMPTS = 20
_MAX_ATTEMPTS_WITHOUT_RESPONSE = 4
_MAX_RETRY_DELAY_S = 120


@dataclass
class RetryStage:
    """Retries the requests to one model, as far as each request's policy allows.

    A request that is rejected after evalkit added a field to it is sent again without that field,
    so that an app which works in production also works under evalkit.
    """

    next_stage: Stage
    limiter: RateLimiter
    _rejected_fields: frozenset[str] = frozenset()

    async def send(self, request: ModelRequest) -> Reply:
        """Send `request` until it succeeds, or until its failure is final."""
        request.rejected_fields = self._rejected_fields
        request.attempt_count = 0
        while True:
            request.overrides = {}
            try:
                reply = await self.next_stage.send(request)
            except RequestError as error:
                added_fields = request.overrides.keys() - request.body.keys()
                if added_fields and error.is_invalid_request and not request.has_started_streaming:
                    named_fields = {name for name in added_fields if name in error.details}
                    request.rejected_fields |= named_fields or added_fields
                    continue
                # The probes during an outage do not use up attempts.
                if not (request.attempt_count and self.limiter.breaker.outage):
                    request.attempt_count += 1
                delay_s = self.compute_delay_s(request, error, request.attempt_count)
            else:
                self._rejected_fields |= request.rejected_fields
                return reply
            request.scope.calls.retries += 1
            await asyncio.sleep(delay_s)

    def compute_delay_s(
        self, request: ModelRequest, error: RequestError, attempt_count: int
    ) -> float:
        """Return the delay before the next attempt.

        Raises:
            RequestError: If there should be no further attempt.
            RunStopped: If no other request would succeed either.
        """
        self._require_retryable(request, error)
        breaker = self.limiter.breaker
        if outage := breaker.outage:
            breaker.postpone_probe(parse_retry_after_s(error.headers) or 0.0)
            logger.info("%s. %s", outage, error)
            return 0.0  # the rate limiter holds the request back
        if breaker.has_timed_out:
            error.args = (f"{error} (gave up after waiting {breaker.timeout_s:g} s)",)
            raise error
        if not self.limiter.has_response and attempt_count >= _MAX_ATTEMPTS_WITHOUT_RESPONSE:
            raise RunStopped(str(error))
        is_throttled = error.status == 429 or (error.is_provider_down and breaker.timeout_s)
        if attempt_count >= (_MAX_THROTTLED_ATTEMPTS if is_throttled else MAX_ATTEMPTS):
            error.args = (f"{error} (gave up after {attempt_count} tries)",)
            raise error
        delay_s = compute_retry_delay_s(error.headers, attempt_count)
        logger.info("Retrying in %.1f s. %s", delay_s, error)
        return delay_s

    def _require_retryable(self, request: ModelRequest, error: RequestError) -> None:
        """Raise `error` or `RunStopped`, unless the policy allows another attempt."""
        if error.is_spend_limit:
            raise RunStopped(f"A spend limit was reached. {error}")
        if error.status == 401:
            raise build_credentials_error(request.model, error)
        if request.policy.handles_all_failures:
            if error.status == 404:
                raise RunStopped(f"{error} Check the model's name and the base URL.")
        # The app may have a fallback for a server that has never responded.
        elif not (error.status == 429 or (error.is_provider_down and self.limiter.has_response)):
            raise error
        if not error.is_transient or request.has_started_streaming:
            raise error
        if (delay_s := parse_retry_after_s(error.headers) or 0) > _MAX_RETRY_DELAY_S:
            raise RunStopped(f"{error} It asks for a wait of {delay_s:.0f} s; resume after that.")
