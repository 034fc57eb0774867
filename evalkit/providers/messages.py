"""Provider-independent types for model requests and replies."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from evalkit.cases.attachment import Attachment

Json = dict[str, Any]


class Usage(NamedTuple):
    """Token counts.

    `input` excludes cache reads and writes. `cache_write` includes `cache_write_1h`.
    """

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0

    @property
    def prompt(self) -> int:
        """The number of input tokens, cache reads and writes included."""
        return self.input + self.cache_read + self.cache_write


@dataclass(frozen=True, slots=True)
class Text:
    """A text part of a message."""

    text: str


@dataclass(slots=True)
class Message:
    """A chat message of text and attachments."""

    role: str
    parts: list[Text | Attachment]

    @property
    def plain_text(self) -> str | None:
        """The text if it is the only part, or else None. Every API accepts it as a string."""
        if len(self.parts) == 1 and isinstance(part := self.parts[0], Text):
            return part.text
        return None


class ToolCall(NamedTuple):
    """A model's request to execute a tool."""

    id: str
    name: str
    arguments: Any


def build_tool_call_entry(name: str, arguments: Any) -> Json:
    """Build the transcript entry of a tool call."""
    return {"type": "tool_call", "name": name, "arguments": arguments}


class ToolResult(NamedTuple):
    """The output of a tool call, or its error message if `failed` is true."""

    call: ToolCall
    text: str
    failed: bool


@dataclass(slots=True)
class AssistantTurn:
    """A model's earlier reply, and the results of any tool calls in it.

    Attributes:
        content: The reply's `turn`, in the provider's format. It must be sent back unchanged.
        results: One result for each tool call.
    """

    content: Any
    results: list[ToolResult]


@dataclass(slots=True)
class RawMessage:
    """A chat message of a case that is already in an API's format."""

    json: Json


Turn = Message | AssistantTurn | RawMessage


def encode_message(
    message: Message | RawMessage, encode_attachment: Callable[[Attachment], Json]
) -> Json:
    """Return a message as JSON. Only its attachments have a different format in each API."""
    if isinstance(message, RawMessage):
        return message.json
    if (text := message.plain_text) is not None:
        return {"role": message.role, "content": text}
    parts = [
        {"type": "text", "text": part.text} if isinstance(part, Text) else encode_attachment(part)
        for part in message.parts
    ]
    return {"role": message.role, "content": parts}


def join_text(content: str | list[Json] | None) -> str:
    """Return the text of a JSON message's content, without thinking or any other type of part."""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content or [] if part.get("type", "text") == "text")


def parse_chat_message(message: Json) -> Turn:
    """Return a Message for a role with plain text, and a RawMessage for anything else."""
    if message.keys() == {"role", "content"} and isinstance(message["content"], str):
        return Message(message["role"], [Text(message["content"])])
    return RawMessage(message)


@dataclass(slots=True)
class Request:
    """A model request, before it is encoded for a provider."""

    system: str | None
    messages: list[Turn]
    max_tokens: int
    schema: Json | None = None
    tools: list[Json] = field(default_factory=list)  # name, description, input_schema
    params: Json = field(default_factory=dict)
    shared_system: bool = True  # `system` is the same for every case, so it is worth caching
    max_tokens_is_default: bool = False

    @property
    def attachments(self) -> list[Attachment]:
        """The attachments of all messages."""
        parts = (part for turn in self.messages if type(turn) is Message for part in turn.parts)
        return [part for part in parts if isinstance(part, Attachment)]


class Billing(NamedTuple):
    """What a response states about its price, besides its token totals.

    Attributes:
        tier: The service tier or speed that served the request, if the response states it.
        units: Counts of what has a price of its own, such as "web_searches", by the unit's name
            in genai-prices. A unit that genai-prices lacks makes the cost partial.
        iterations: The model and usage of each separately priced inference, or an empty list if
            there was only one. A model of None is the one that the request named.
    """

    tier: str | None
    units: dict[str, int]
    iterations: list[tuple[str | None, Usage]]


@dataclass(slots=True)
class Reply:
    """A decoded model response. The cache stores the fields by position, so only append new ones.

    Attributes:
        text: The text of the reply.
        stop_reason: Why generation stopped, in Anthropic's vocabulary for every provider.
        model: Name of the model that answered, as the response states it.
        usage: Token counts, summed over all iterations, or None if the response has none.
        tool_calls: The tool calls that the client must execute.
        turn: The assistant turn in the provider's format, to send back unchanged in later
            requests. None if `text` is sufficient.
        latency_s: Duration of the request.
        cost_usd: The cost, or None if it is unknown.
        list_cost_usd: The cost without the effects of batching and prompt caching.
        batched: Whether the reply came from a batch API.
        cached: Whether the reply came from evalkit's cache, or from a recording.
        id: The provider's id of the response.
        error: The error object of a response that failed with HTTP status 200.
        wire: `[content type, body]` of the HTTP response that an app's client received, which a
            cache hit replays. The body's bytes are decoded as Latin-1, to be stored as JSON.
            None for a Prompt's reply.
        server_calls: Transcript entries of the tool calls that the provider executed itself.
        is_cost_partial: Whether the response shows charges that `cost_usd` omits.
        billing: What the response states about its price, besides `usage`.
    """

    text: str
    stop_reason: str | None
    model: str | None = None
    usage: Usage | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    turn: Any = None
    latency_s: float | None = None
    cost_usd: float | None = None
    list_cost_usd: float | None = None
    batched: bool = False
    cached: bool = False
    id: str | None = None
    error: Json | None = None
    wire: Any = None
    server_calls: list[Json] = field(default_factory=list)
    is_cost_partial: bool = False
    billing: Billing | None = None

    @classmethod
    def failed(cls, error: Any) -> "Reply":
        """Create the reply of a response that reports `error`, an error object or a message."""
        details = error if isinstance(error, dict) else {"message": str(error)}
        return cls("", "error", error=details)

    def to_row(self) -> list[Any]:
        """Return the field values in the cache's order."""
        return list(_get_reply_fields(self))

    @classmethod
    def from_row(cls, row: list[Any]) -> "Reply":
        """Restore a cached reply from the JSON form of `to_row`."""
        reply = cls(*row)
        reply.usage = Usage(*row[3]) if row[3] else None
        reply.tool_calls = [ToolCall(*call) for call in row[4]]
        if reply.billing:
            tier, units, iterations = reply.billing
            reply.billing = Billing(tier, units, [(m, Usage(*usage)) for m, usage in iterations])
        reply.cached = True
        return reply

    def to_dict(self) -> Json:
        """Return the fields by name, without the empty ones."""
        values = zip(self.__slots__, self.to_row(), strict=True)
        return {
            name: value for name, value in values if value is not False and value not in (None, [])
        }

    @classmethod
    def from_dict(cls, data: Json) -> "Reply":
        """Restore a recorded reply from the JSON form of `to_dict`."""
        fields: Json = {"stop_reason": None} | data
        return cls.from_row(cls(**fields).to_row())


_get_reply_fields = attrgetter(*Reply.__slots__)


def build_text_message(role: str, text: str) -> Message:
    """Build a text message. Blank text, which APIs reject, is replaced with "(nothing)"."""
    return Message(role, [Text(text if text.strip() else "(nothing)")])


def build_reply_turns(reply: Reply) -> list[Turn]:
    """Return the turns that represent a final reply in the next request of a conversation."""
    turns: list[Turn] = [AssistantTurn(reply.turn, [])] if reply.turn else []
    if not (turns and reply.text.strip()):  # Claude rejects a turn that ends with thinking
        turns.append(build_text_message("assistant", reply.text))
    return turns


class RateLimit(NamedTuple):
    """The state of one rate limit, from a response's headers."""

    kind: str  # requests, tokens, input-tokens or output-tokens
    per_minute: float
    remaining: float
    full_in_s: float | None = None  # seconds until `remaining` is fully replenished


@dataclass
class BatchSubmission:
    """A batch of requests. `batch_id` is None until the provider has acknowledged it."""

    keys: list[str]
    submitted_at: float
    batch_id: str | None = None
