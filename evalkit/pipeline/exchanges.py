"""The model requests and responses of one trial, in the form that a recording stores."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlsplit

from evalkit._utils.network import get_host
from evalkit._utils.text import compute_digest
from evalkit.providers.messages import Json
from evalkit.providers.model import Model
from evalkit.providers.request_bodies import iter_property_orders, iter_system_slots

# The parts of a request in the order in which they are compared, with their names in messages.
_PART_NAMES = {
    "model": "the model",
    "server": "the server",
    "system": "the system prompt",
    "tools": "a tool definition",
    "parameters": "a parameter",
    "messages": "a message",
}
_MESSAGE_KEYS = ("system", "instructions", "messages", "input")


class Exchange(NamedTuple):
    """One model request and its response.

    Attributes:
        request: The result of `hash_request`.
        response: The result of `Reply.to_dict`. Empty until a reply arrives.
    """

    request: dict[str, str]
    response: Json


@dataclass
class ExchangeLog:
    """The exchanges of one trial, and the earlier ones that may answer its requests.

    Attributes:
        unused: The earlier exchanges that have not answered a request yet.
        is_offline: Whether a request that matches none of them is refused instead of sent.
        exchanges: The trial's exchanges, in the order of their requests.
        reused_count: Number of requests that an earlier exchange answered.
        difference: A phrase that names the first request part that matched no earlier exchange.
        is_replayable: False if a model call is missing from `exchanges`, or cannot be stored.
    """

    unused: list[Exchange]
    is_offline: bool = False
    exchanges: list[Exchange] = field(default_factory=list)
    reused_count: int = 0
    difference: str | None = None
    is_replayable: bool = True

    def add_request(self, request: dict[str, str]) -> Exchange:
        """Append an exchange for `request`, with an earlier response if one matches."""
        exchange = next((earlier for earlier in self.unused if earlier.request == request), None)
        if exchange:
            self.unused.remove(exchange)
            self.reused_count += 1
        else:
            exchange = Exchange(request, {})
            self.difference = self.difference or self._describe_difference(request)
        self.exchanges.append(exchange)
        return exchange

    def _describe_difference(self, request: dict[str, str]) -> str:
        """Name the first part in which `request` differs from the most similar unused one."""
        if not self.unused:
            return "the number of requests"
        differing_parts = [
            [name for part, name in _PART_NAMES.items() if earlier.request[part] != request[part]]
            for earlier in self.unused
        ]
        return f"{min(differing_parts, key=len)[0]} of request {len(self.exchanges) + 1}"


def hash_request(model: Model, body: Json, options: Json) -> dict[str, str]:
    """Hash each part of a request. Together the hashes cover all that can affect its reply.

    Args:
        model: The model that the request is sent to.
        body: The request's JSON body.
        options: Its routing "headers" and its query "params".
    """
    parameters = {
        key: value for key, value in body.items() if key not in ("model", "tools", *_MESSAGE_KEYS)
    }
    parts = {
        "model": [model.label, dict(model.price or {})],  # the cost rule needs the price
        "server": _find_explicit_server(model),
        "system": [container[key] for container, key in iter_system_slots(body)],
        "tools": _with_property_orders([body.get("tools")]),
        "parameters": _with_property_orders(
            [parameters, options.get("headers"), options.get("params")]
        ),
        "messages": [body.get(key) for key in _MESSAGE_KEYS],
    }
    return {name: compute_digest(part) for name, part in parts.items()}


def _with_property_orders(data: list[object]) -> list[object]:
    """Add the order of each schema's properties, which affects a reply but not a digest."""
    return [data, list(iter_property_orders(data))]


def _find_explicit_server(model: Model) -> str | None:
    """Return the model's base URL, without a prefix that is the default or the SDK's variable.

    The environment differs between a developer's machine and CI, and is not part of a change.
    """
    if not model.url:
        return None
    location = _get_location(model.url)
    for url in (os.environ.get(model.provider.url_variable), model.provider.default_url):
        if url and location.startswith(prefix := _get_location(url)):
            return location.removeprefix(prefix) or None
    return model.url


def _get_location(url: str) -> str:
    """Return the host and the path of `url`, with one trailing slash."""
    return f"{get_host(url)}{urlsplit(url).path.rstrip('/')}/"
