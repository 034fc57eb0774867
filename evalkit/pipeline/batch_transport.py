"""The transport that collects requests into Message Batches, and never submits one twice.

A batch is written to the ledger before it is submitted. If the process dies or the connection drops
before its id arrives, the provider's list of batches shows whether it was created.
"""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Coroutine, Sized
from functools import partial
from itertools import count
from typing import Any, Protocol

from evalkit.errors import RunStopped
from evalkit.pipeline.failures import RequestError
from evalkit.pipeline.request import ModelRequest, Response
from evalkit.pipeline.sdk_transport import SdkTransport, build_final_body
from evalkit.providers.messages import BatchSubmission, Json

logger = logging.getLogger("evalkit")

_MAX_BATCH_REQUESTS, _MAX_BATCH_BYTES = 100_000, 200_000_000
_MAX_SUBMISSIONS = 3  # of a request that expires or fails
_IDLE_TIMEOUT_S = 0.5  # a batch is submitted when no request has joined it for this long
_MAX_CLOCK_SKEW_S = 60
_FIRST_POLL_INTERVAL_S, _MAX_POLL_INTERVAL_S = 0.2, 60

# Returns the delay after a failed attempt with this number, or raises if there should be no retry.
RetrySchedule = Callable[[ModelRequest, RequestError, int], float]
_ResultsTask = asyncio.Task[dict[str, Json]]  # returns a batch's results, by request id


class BatchLedger(Protocol):
    """Durable storage for the batches of a run."""

    def submissions(self) -> list[BatchSubmission]:
        """Return the batches that the run may collect."""

    def save_submission(self, submission: BatchSubmission) -> None:
        """Add or update a batch."""


async def wait_until_idle(queue: Sized) -> None:
    """Wait until `queue` has stopped growing."""
    size = 0
    while size != len(queue):
        size = len(queue)
        await asyncio.sleep(_IDLE_TIMEOUT_S)


class BatchTransport:
    """Batches the requests that share the SDK client and the headers of `first_request`.

    A request's id in a batch is its `cache_key`, followed by the number of the submission.
    """

    def __init__(
        self, first_request: ModelRequest, ledger: BatchLedger, retries: RetrySchedule
    ) -> None:
        assert isinstance(first_request.transport, SdkTransport)
        self.prepare = first_request.transport.prepare
        self._sdk_transport = first_request.transport
        self._batches = first_request.transport.client.messages.batches
        self._headers = first_request.options.get("headers", {})
        self._compute_retry_delay_s = partial(retries, first_request)
        self._ledger = ledger
        self._stored = {key: batch for batch in ledger.submissions() for key in batch.keys}
        self._stored_results: dict[float, _ResultsTask] = {}  # by submission time
        self._open_bodies: dict[str, Json] = {}
        self._open_byte_count = 0
        self._open_results: _ResultsTask | None = None
        self._tasks: list[_ResultsTask] = []

    def was_submitted(self, key: str) -> bool:
        """Return whether an earlier process submitted the request with this key."""
        return f"{key}-1" in self._stored

    def close(self) -> None:
        """Cancel all submission and polling."""
        for task in self._tasks:
            task.cancel()

    async def send(self, request: ModelRequest) -> Response:
        """Add `request` to a batch, and return its result as a response."""
        body = build_final_body(request)
        for submission_number in range(1, _MAX_SUBMISSIONS + 1):
            result = await self._get_result(f"{request.cache_key}-{submission_number}", body)
            if result["type"] == "succeeded":
                return Response(200, {}, json.dumps(result["message"]).encode())
            error = result.get("error", {}).get("error", {})
            if result["type"] == "canceled" or error.get("type") == "invalid_request_error":
                break
        message = f"The batch request {result['type']}. {error.get('message', '')}"
        raise RequestError(message.strip(), 400)

    async def _get_result(self, request_id: str, body: Json) -> Json:
        """Return a request's result from a stored batch, or else from the open one."""
        if stored := self._stored.get(request_id):
            if stored.submitted_at not in self._stored_results:
                self._stored_results[stored.submitted_at] = self._start_task(self._resume(stored))
            results = await asyncio.shield(self._stored_results[stored.submitted_at])
            if request_id in results:
                return results[request_id]
        size = len(json.dumps(body))
        if (
            self._open_results is None
            or len(self._open_bodies) >= _MAX_BATCH_REQUESTS
            or self._open_byte_count + size > _MAX_BATCH_BYTES
        ):
            self._open_bodies, self._open_byte_count = {}, 0
            self._open_results = self._start_task(self._submit(self._open_bodies))
        self._open_bodies[request_id] = body
        self._open_byte_count += size
        return (await asyncio.shield(self._open_results)).get(request_id, {"type": "is missing"})

    def _start_task(self, coroutine: Coroutine[Any, Any, dict[str, Json]]) -> _ResultsTask:
        self._tasks.append(asyncio.create_task(coroutine))
        return self._tasks[-1]

    async def _submit(self, bodies: dict[str, Json]) -> dict[str, Json]:
        """Create a batch once `bodies` is complete, and return its results."""
        await wait_until_idle(bodies)
        if bodies is self._open_bodies:
            self._open_results = None
        submission = BatchSubmission(list(bodies), time.time())
        self._ledger.save_submission(submission)
        requests = [{"custom_id": key, "params": body} for key, body in bodies.items()]
        create = partial(self._batches.create, requests=requests, extra_headers=self._headers)
        attempt_counts = count(1)
        while submission.batch_id is None:
            try:
                submission.batch_id = (await self._sdk_transport.call(create)).id
            except RequestError as error:
                await asyncio.sleep(self._compute_retry_delay_s(error, next(attempt_counts)))
                submission.batch_id = await self._find_batch_id(submission)
        logger.info("Submitted batch %s, of %d requests.", submission.batch_id, len(bodies))
        return await self._resume(submission)

    async def _resume(self, submission: BatchSubmission) -> dict[str, Json]:
        """Wait for a batch to end, and return its results. Empty if it was never created."""
        submission.batch_id = submission.batch_id or await self._find_batch_id(submission)
        self._ledger.save_submission(submission)
        if submission.batch_id is None:
            return {}
        interval_s = _FIRST_POLL_INTERVAL_S
        retrieve = partial(self._batches.retrieve, submission.batch_id)
        while (batch := await self._call_with_retry(retrieve)).processing_status != "ended":
            interval_s = min(interval_s * 1.5, _MAX_POLL_INTERVAL_S)
            await asyncio.sleep(interval_s)
        download = partial(self._sdk_transport.client.get, batch.results_url, cast_to=bytes)
        rows = map(json.loads, filter(None, (await self._call_with_retry(download)).split(b"\n")))
        return {row["custom_id"]: row["result"] for row in rows}

    async def _find_batch_id(self, submission: BatchSubmission) -> str | None:
        """Return the unclaimed batch of the same size that was created nearest to `submission`."""
        page = await self._call_with_retry(partial(self._batches.list, limit=1000))
        claimed_ids = {stored.batch_id for stored in self._ledger.submissions()}
        offsets_s = {
            batch.id: batch.created_at.timestamp() - submission.submitted_at
            for batch in page.data
            if batch.id not in claimed_ids
            and sum(batch.request_counts.model_dump().values()) == len(submission.keys)
        }
        candidate_ids = [key for key in offsets_s if offsets_s[key] > -_MAX_CLOCK_SKEW_S]
        return min(candidate_ids, key=lambda key: abs(offsets_s[key]), default=None)

    async def _call_with_retry(self, method: Callable[[], Any]) -> Any:
        """Query a batch, or else stop the run: resuming from error rows would pay twice."""
        attempt_counts = count(1)
        while True:
            try:
                return await self._sdk_transport.call(method)
            except RequestError as error:
                try:
                    await asyncio.sleep(self._compute_retry_delay_s(error, next(attempt_counts)))
                except RequestError:
                    message = f"A batch cannot be reached, and continues at the provider. {error}"
                    raise RunStopped(message) from None
