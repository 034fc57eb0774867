"""A loopback mock of the Anthropic and OpenAI APIs that validates the real SDKs' requests."""

import json
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import provider_streams as streams
import provider_validation as validation

FAKE_API_KEY = "sk-ant-CANARY-0123456789"
API_VERSIONS = ("2026-10-21", "2023-06-01")  # LangChain sends the older version
PRICES = {  # USD per million tokens: (input, output)
    "claude-haiku-4-5": (1, 5),
    "claude-sonnet-5-6": (2, 10),
    "claude-opus-5-6": (4, 20),
    "gpt-4o-mini": (0.15, 0.6),
}


@dataclass
class MockReply:
    """A model's reply. `content` is text, or content blocks."""

    content: str | list = "ok"
    stop_reason: str = "end_turn"
    usage: dict | None = None
    model: str | None = None
    headers: dict = field(default_factory=dict)
    message_overrides: dict = field(default_factory=dict)  # merged into a chat completion message
    body_overrides: dict = field(default_factory=dict)  # merged into the response body
    stream_exception: str | None = None  # the exception type that interrupts a Bedrock stream
    truncate_stream: bool = False  # send only the first half of a stream's events
    on_stream_midpoint: Callable | None = None  # called after half of a stream is sent


@dataclass
class MockRawResponse:
    """An HTTP 200 response whose body is exactly `json`."""

    json: dict
    headers: dict = field(default_factory=dict)


@dataclass
class MockError:
    """An error response. Status 0 drops the connection."""

    status: int
    message: str = "no"
    code: str | None = None
    headers: dict = field(default_factory=lambda: {"retry-after-ms": "1"})


def build_tool_use_reply(name, **arguments):
    block = {"type": "tool_use", "id": f"toolu_{name}", "name": name, "input": arguments}
    return MockReply([{"type": "thinking", "thinking": "", "signature": "s"}, block], "tool_use")


def get_user_text(body):
    last_message = (body.get("messages") or body["input"])[-1]
    return last_message.get("content", last_message.get("output"))


def get_system_text(body):
    messages = body.get("messages") or body.get("input")
    first_message = messages[0] if isinstance(messages, list) else {}
    system = body.get(
        "system", first_message["content"] if first_message.get("role") == "system" else ""
    )
    return system if isinstance(system, str) else system[0]["text"]


def make_concurrency_limited_echo(max_concurrency):
    """Return an echo handler that responds 429 while `max_concurrency` requests are in flight."""
    semaphore = threading.Semaphore(max_concurrency)

    def handle_request(body):
        if not semaphore.acquire(blocking=False):
            return MockError(429)
        time.sleep(0.01)
        semaphore.release()
        return get_user_text(body)

    return handle_request


class TokenRateLimiter:
    """OpenAI's token bucket: a request costs max(max_completion_tokens, estimated input tokens)."""

    def __init__(self, tokens_per_minute):
        self.tokens_per_minute = tokens_per_minute
        self.level = tokens_per_minute  # tokens currently in the bucket
        self.refilled_at = time.monotonic()
        self.lock = threading.Lock()
        self.rejected_count = 0

    def admit(self, body):
        """Return whether the request is admitted, and the rate-limit headers for its response."""
        token_count = max(
            body.get("max_completion_tokens", 0), len(json.dumps(body["messages"])) // 4
        )
        with self.lock:
            now = time.monotonic()
            tokens_per_second = self.tokens_per_minute / 60
            self.level = min(
                self.tokens_per_minute, self.level + (now - self.refilled_at) * tokens_per_second
            )
            self.refilled_at = now
            is_admitted = self.level >= token_count
            self.level -= token_count if is_admitted else 0
            self.rejected_count += not is_admitted
            headers = {
                "x-ratelimit-limit-tokens": str(self.tokens_per_minute),
                "x-ratelimit-remaining-tokens": str(int(self.level)),
            }
            if not is_admitted:
                headers["retry-after-ms"] = str(
                    int((token_count - self.level) / tokens_per_second * 1000) + 1
                )
        return is_admitted, headers


class MockProvider(ThreadingHTTPServer):
    """The mock API server. By default it echoes the last message of each request.

    To script it, call `set_replies`, or set `reply_handler` to a function that takes the request
    body and returns text, a JSON value, a `MockReply`, a `MockRawResponse` or a `MockError`.
    """

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reply_handler = get_user_text
        self.requests, self.request_headers, self.request_paths = [], [], []
        self.usage_records = []  # the model and usage of each reply
        self.routes = {}  # other endpoints: path -> function from request body to response body
        self.openai_key = None  # None accepts any key, as a local server does
        self.token_rate_limiter = None
        self.cached_prefixes = set()
        self.should_think = False  # start each Claude reply with a signed thinking block
        self.thinking_signatures = set()
        self.batches = {}  # batch ID -> (requests, creation time)
        self.batch_headers = []
        self.should_end_batches = True
        self.batch_responses_to_drop = 0
        self._serve()

    def _serve(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def set_replies(self, *replies):
        """Respond with `replies` in order, then repeat the last one."""
        queue = list(replies)
        self.reply_handler = lambda body: queue.pop(0) if len(queue) > 1 else queue[0]

    @property
    def billed_usd(self):
        total_micro_usd = 0
        for model, usage in self.usage_records:
            input_tokens = usage.get("input_tokens", usage.get("prompt_tokens"))
            output_tokens = usage.get("output_tokens", usage.get("completion_tokens"))
            total_micro_usd += input_tokens * PRICES[model][0] + output_tokens * PRICES[model][1]
        return total_micro_usd / 1e6

    def handle_error(self, request, client_address):
        """Suppress the traceback: a cancelled run closes its connections mid-response."""

    def _generate_reply(self, body):
        reply = self.reply_handler(body)
        if isinstance(reply, MockReply | MockRawResponse | MockError):
            return reply
        return MockReply(reply if isinstance(reply, str) else json.dumps(reply))

    def create_message(self, body, batched=False):
        """Return the scripted reply, and its response body (None unless it is a `MockReply`)."""
        error_message = validation.find_messages_request_error(body, batched)
        if self.should_think and not error_message:
            error_message = validation.find_thinking_error(body, self.thinking_signatures)
        if error_message:
            return MockError(400, error_message), None
        has_cache_control = (
            isinstance(body.get("system"), list) and "cache_control" in body["system"][0]
        )
        was_cached = get_system_text(body) in self.cached_prefixes
        reply = self._generate_reply(body)
        if not isinstance(reply, MockReply):
            return reply, None
        usage = {"input_tokens": len(json.dumps(body["messages"])) // 4, "output_tokens": 10}
        prefix_tokens = len(get_system_text(body)) // 4
        if has_cache_control:
            usage_key = "cache_read_input_tokens" if was_cached else "cache_creation_input_tokens"
            usage[usage_key] = prefix_tokens
            self.cached_prefixes.add(get_system_text(body))
        else:
            usage["input_tokens"] += prefix_tokens
        is_text = isinstance(reply.content, str)
        blocks = [{"type": "text", "text": reply.content}] if is_text else reply.content
        if self.should_think:
            signature = validation.compute_thinking_signature(body, body["messages"])
            self.thinking_signatures.add(signature)
            thinking_block = {"type": "thinking", "thinking": "", "signature": signature}
            blocks = [thinking_block, *(block for block in blocks if block["type"] != "thinking")]
        return reply, {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": reply.model or body["model"],
            "content": blocks,
            "stop_reason": reply.stop_reason,
            "usage": reply.usage or usage,
        }

    def _count_openai_prompt_tokens(self, body):
        """Return the prompt token count and cache details. Long prefixes are always cached."""
        system = get_system_text(body)
        prefix_tokens = len(system) // 4 if len(system) >= 4096 else 0
        cached_tokens = prefix_tokens if system in self.cached_prefixes else 0
        self.cached_prefixes.add(system)
        return 20 + prefix_tokens, {"cached_tokens": cached_tokens}

    def create_chat_completion(self, body):
        if error_message := validation.find_chat_request_error(body):
            return MockError(400, error_message), None
        is_admitted, rate_limit_headers = (
            self.token_rate_limiter.admit(body) if self.token_rate_limiter else (True, {})
        )
        if not is_admitted:
            return MockError(
                429, "Rate limit reached on tokens per minute", headers=rate_limit_headers
            ), None
        reply = self._generate_reply(body)
        if not isinstance(reply, MockReply):
            return reply, None
        reply = replace(reply, headers=reply.headers | rate_limit_headers)
        message = {"role": "assistant", "content": reply.content}
        if isinstance(reply.content, list):
            call = reply.content[-1]
            function = {"name": call["name"], "arguments": json.dumps(call["input"])}
            calls = [{"id": call["id"], "type": "function", "function": function}]
            message = {"role": "assistant", "content": None, "tool_calls": calls}
        finish_reasons = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
        finish_reason = finish_reasons.get(reply.stop_reason, reply.stop_reason)
        prompt_tokens, details = self._count_openai_prompt_tokens(body)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": 10,
            "prompt_tokens_details": details,
        }
        return reply, {
            "id": "chat_1",
            "object": "chat.completion",
            "created": 0,
            "service_tier": _get_served_tier(body),
            "model": reply.model or body["model"],
            "choices": [
                {
                    "index": 0,
                    "message": message | reply.message_overrides,
                    "finish_reason": finish_reason,
                }
            ],
            "usage": reply.usage or usage,
        }

    def create_response(self, body):
        if error_message := validation.find_responses_request_error(body):
            return MockError(400, error_message), None
        reply = self._generate_reply(body)
        if not isinstance(reply, MockReply):
            return reply, None
        reasoning_item = {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [],
            "encrypted_content": "sealed",
        }
        if isinstance(reply.content, list):
            call = reply.content[-1]
            item = {"type": "function_call", "id": "fc_1", "call_id": call["id"]}
            item |= {"name": call["name"], "arguments": json.dumps(call["input"])}
        else:
            content = [{"type": "output_text", "text": reply.content, "annotations": []}]
            item = {"type": "message", "id": "msg_1", "role": "assistant", "content": content}
        is_truncated = reply.stop_reason == "max_tokens"
        prompt_tokens, details = self._count_openai_prompt_tokens(body)
        usage = {
            "input_tokens": prompt_tokens,
            "output_tokens": 10,
            "input_tokens_details": details,
        }
        return reply, {
            "id": "resp_1",
            "object": "response",
            "model": reply.model or body["model"],
            "status": "incomplete" if is_truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "error": None,
            "service_tier": _get_served_tier(body),
            "output": [reasoning_item, item],
            "usage": reply.usage or usage,
        }

    def get_batch(self, batch_id):
        requests, created_at = self.batches[batch_id]
        succeeded_count = len(requests) * self.should_end_batches
        counts = dict.fromkeys(["errored", "canceled", "expired"], 0)
        counts |= {"processing": len(requests) - succeeded_count, "succeeded": succeeded_count}
        results_url = f"{self.url}/v1/messages/batches/{batch_id}/results"
        return {
            "id": batch_id,
            "type": "message_batch",
            "created_at": datetime.fromtimestamp(created_at, UTC).isoformat(),
            "processing_status": "ended" if self.should_end_batches else "in_progress",
            "request_counts": counts,
            "results_url": results_url if succeeded_count else None,
        }

    def iter_batch_results(self, batch_id):
        for request in reversed(self.batches[batch_id][0]):
            reply, message = self.create_message(request["params"], batched=True)
            result = {"type": "succeeded", "message": message}
            result = result if message else {"type": "errored", "error": _build_error_body(reply)}
            yield json.dumps({"custom_id": request["custom_id"], "result": result})


def _get_served_tier(body):
    """Return the `service_tier` that OpenAI states in its response to a request."""
    requested_tier = body.get("service_tier", "auto")
    return {"auto": "default", "fast": "priority"}.get(requested_tier, requested_tier)


def _build_error_body(error):
    error_type = "invalid_request_error" if error.status == 400 else "api_error"
    details = {"details": {"error_code": error.code}, "code": error.code} if error.code else {}
    return {"type": "error", "error": {"type": error_type, "message": error.message, **details}}


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def send(self, data, status=200, headers=None, on_midpoint=None):
        payload = json.dumps(data) if isinstance(data, dict) else data
        payload = payload.encode() if isinstance(payload, str) else payload
        self.send_response(status)
        default_headers = {"content-type": "application/json", "content-length": str(len(payload))}
        for name, value in (default_headers | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if on_midpoint:
            self.wfile.write(payload[: len(payload) // 2])
            payload = payload[len(payload) // 2 :]
            on_midpoint()
        self.wfile.write(payload)

    def do_GET(self):
        server = self.server
        path_segments = self.path.partition("?")[0].split("/")[4:]
        if not path_segments:
            self.send(
                {"data": [server.get_batch(key) for key in server.batches], "has_more": False}
            )
        elif len(path_segments) == 1:
            self.send(server.get_batch(path_segments[0]))
        else:
            self.send("\n".join(server.iter_batch_results(path_segments[0])) + "\n")

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        path = unquote(self.path.partition("?")[0])
        if path == "/v1/messages/batches":
            server.batch_headers.append(self.headers)
            return self.create_batch(body["requests"])
        server.requests.append(body)
        server.request_headers.append(self.headers)
        server.request_paths.append(self.path)
        if path in server.routes:
            return self.send(server.routes[path](body))
        is_openai = path.endswith(("/chat/completions", "/responses"))
        reply, response_body = (
            self.handle_openai_request(path, body)
            if is_openai
            else self.handle_claude_request(path, body)
        )
        if isinstance(reply, MockError):
            self.close_connection = not reply.status
            return (
                self.send(_build_error_body(reply), reply.status, reply.headers)
                if reply.status
                else None
            )
        if response_body:
            response_body |= reply.body_overrides
            server.usage_records.append((response_body["model"], response_body["usage"]))
        if response_body and (body.get("stream") or path.endswith("-stream")):
            return self.stream(path, body, reply, response_body)
        return self.send(response_body or reply.json, headers=reply.headers)

    def handle_openai_request(self, path, body):
        server = self.server
        if server.openai_key and self.headers["authorization"] != f"Bearer {server.openai_key}":
            return MockError(401, "Incorrect API key provided"), None
        return (
            server.create_response(body)
            if path.endswith("/responses")
            else server.create_chat_completion(body)
        )

    def handle_claude_request(self, path, body):
        if (
            FAKE_API_KEY
            not in (self.headers["authorization"] or self.headers["x-api-key"] or "").split()
        ):
            return MockError(401, f"invalid key {self.headers['authorization']}"), None
        cloud_path_match = re.search(r"/models?/(.+)(/invoke|:\w*[rR]awPredict)", path)
        if cloud_path_match:  # Bedrock and Vertex put the model name in the path
            cloud_only_fields = {"anthropic_version", "anthropic_beta"}
            body = {key: body[key] for key in body.keys() - cloud_only_fields}
            body["model"] = cloud_path_match[1]
            return self.server.create_message(body | {"stream": "stream" in path})
        if self.headers["anthropic-version"] not in API_VERSIONS:
            return MockError(400, "wrong API version"), None
        return self.server.create_message(body)

    def stream(self, path, body, reply, response_body):
        if "choices" in response_body:
            with_usage = body.get("stream_options", {}).get("include_usage")
            events = list(streams.iter_chat_events(response_body, with_usage))
        else:
            iter_events = (
                streams.iter_response_events
                if "output" in response_body
                else streams.iter_message_events
            )
            events = list(iter_events(response_body))
        if reply.truncate_stream or reply.stream_exception:
            events = events[: len(events) // 2]
        if path.startswith("/model/"):
            content_type = "application/vnd.amazon.eventstream"
            payload = streams.encode_aws_event_stream(events, reply.stream_exception)
        else:
            content_type = "text/event-stream"
            payload = streams.encode_server_sent_events(events)
            if "choices" in response_body and not reply.truncate_stream:
                payload += b"data: [DONE]\n\n"
        self.send(
            payload,
            headers=reply.headers | {"content-type": content_type},
            on_midpoint=reply.on_stream_midpoint,
        )

    def create_batch(self, requests):
        server = self.server
        custom_ids = [request["custom_id"] for request in requests]
        if len(set(custom_ids)) < len(custom_ids) or not all(
            re.fullmatch(r"[\w-]{1,64}", key) for key in custom_ids
        ):
            return self.send(_build_error_body(MockError(400, "bad custom_id")), 400)
        batch_id = f"msgbatch_{len(server.batches)}"
        server.batches[batch_id] = requests, time.time()
        if server.batch_responses_to_drop:
            server.batch_responses_to_drop -= 1
            self.close_connection = True
            return None
        return self.send(server.get_batch(batch_id))
