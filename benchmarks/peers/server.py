"""A loopback Messages server with a latency, a rate limit, failures and an outage.

It prints its port, and replies with the last word of each prompt. GET /stats returns its counters,
and resets them.
"""

import argparse
import asyncio
import random
import socket
import time
from collections import Counter
from datetime import UTC, datetime

from aiohttp import web

parser = argparse.ArgumentParser()
parser.add_argument("--latency", type=float, default=0)
parser.add_argument("--rate", type=float, default=0, help="requests per second, and the burst size")
parser.add_argument("--no-headers", action="store_true", help="omit the rate-limit headers")
parser.add_argument("--slots", type=int, default=10**6, help="maximum concurrent requests")
parser.add_argument("--failures", type=float, default=0, help="fraction of requests that fail")
parser.add_argument("--outage", type=float, default=0, help="seconds of status 529")
parser.add_argument("--outage-after", type=int, default=0, help="requests before the outage")
settings = parser.parse_args()
counts = Counter()
rng = random.Random(0)
semaphore = asyncio.Semaphore(settings.slots)
bucket = {"tokens": settings.rate, "updated_at": time.monotonic()}
outage = {"ends_at": 0.0}


def try_acquire_token():
    """Take a token from the bucket. Return whether there was one, and the rate-limit headers."""
    current_time = time.monotonic()
    rate = settings.rate
    tokens = min(rate, bucket["tokens"] + (current_time - bucket["updated_at"]) * rate)
    is_admitted = tokens >= 1
    if is_admitted:
        tokens -= 1
    bucket.update(tokens=tokens, updated_at=current_time)
    reset_at = datetime.fromtimestamp(time.time() + 1 - tokens / rate, UTC)
    limits = {"limit": int(rate * 60), "remaining": int(tokens), "reset": reset_at.isoformat()}
    headers = {f"anthropic-ratelimit-requests-{key}": str(value) for key, value in limits.items()}
    return is_admitted, {} if settings.no_headers else headers


def build_error_response(status, error_type, headers=None):
    body = {"type": "error", "error": {"type": error_type, "message": error_type}}
    return web.json_response(body, status=status, headers=headers)


async def handle_request(request):
    if request.method == "GET":
        response = web.json_response(counts)
        counts.clear()
        return response
    body = await request.json()
    if counts["requests"] == settings.outage_after:
        outage["ends_at"] = time.monotonic() + settings.outage
    counts["requests"] += 1
    if time.monotonic() < outage["ends_at"]:
        counts["rejected"] += 1
        return build_error_response(529, "overloaded_error")
    is_admitted, headers = try_acquire_token() if settings.rate else (True, {})
    if not is_admitted:
        counts["rejected"] += 1
        return build_error_response(429, "rate_limit_error", headers | {"retry-after": "1"})
    if rng.random() < settings.failures:
        status = rng.choice([500, 529, None])  # None drops the connection
        if status is None:
            request.transport.abort()
        return build_error_response(status or 500, "api_error")
    if settings.latency:
        async with semaphore:
            await asyncio.sleep(settings.latency)
    content = body["messages"][-1]["content"]
    text = content if isinstance(content, str) else content[0]["text"]
    message = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": body["model"],
        "content": [{"type": "text", "text": text.split()[-1]}],
        "stop_reason": "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": len(text) // 4, "output_tokens": rng.randint(5, 300)},
    }
    return web.json_response(message, headers=headers)


async def serve():
    runner = web.ServerRunner(web.Server(handle_request, access_log=None))
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener, backlog=2048).start()
    print(listener.getsockname()[1], flush=True)
    await asyncio.Event().wait()


asyncio.run(serve())
