"""Decoding and pricing of the usage that a task reports for its own model calls."""

from collections.abc import Mapping
from typing import Any

from evalkit.errors import TrialError
from evalkit.providers.base import REGISTERED, Provider
from evalkit.providers.messages import Json, Reply
from evalkit.providers.model import Model


def decode_sdk_message(value: Any, price: Mapping[str, float] | None) -> Reply | None:
    """Decode and price an SDK's response object. Return None for any other value."""
    sdk = type(value).__module__.partition(".")[0]
    for provider in REGISTERED.values():
        field, expected = provider.response_marker
        if provider.sdk == sdk and getattr(value, field, None) == expected:
            reply = provider.decode_reply(value.model_dump(warnings=False))
            return _add_cost(reply, provider, price)
    return None


def decode_reported_usage(
    usage: Json, model: str | None, price: Mapping[str, float] | None
) -> Reply:
    """Decode and price a `usage` object in any provider's format.

    Args:
        usage: The reported object. Its `cost_usd`, if present, overrides any price.
        model: Name or label of the model, if it was reported.
        price: The user's price, in USD per million tokens.

    Returns:
        A reply without text.

    Raises:
        TrialError: If a count or the cost is not a non-negative number.
    """
    invalid_usage_error = TrialError(f"The reply's usage must hold numbers, not {usage!r}.")
    tokens = billing = None
    try:
        for provider in REGISTERED.values():
            if tokens := provider.decode_usage(usage):
                billing = provider.decode_billing({"usage": usage})
                break
    except (LookupError, TypeError, AttributeError):
        raise invalid_usage_error from None
    cost = usage.get("cost_usd")
    if not all(isinstance(n, int | float) and n >= 0 for n in (*(tokens or ()), cost or 0)):
        raise invalid_usage_error
    reply = Reply("", None, model, tokens, billing=billing)
    if cost is not None:
        reply.cost_usd = reply.list_cost_usd = cost
        return reply
    return _add_cost(reply, None, price)


def _add_cost(reply: Reply, provider: Provider | None, price: Mapping[str, float] | None) -> Reply:
    """Price a reply by the model that it names. Without `provider`, the name selects one."""
    name = reply.model or "unnamed"
    if not any(name.startswith(f"{prefix}:") for prefix in REGISTERED):
        default_prefix = "anthropic" if "claude" in name else "openai"
        name = f"{provider.prefix if provider else default_prefix}:{name}"
    return Model(name, price=price).add_cost(reply)
