"""A model's name, server, credentials and price."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from evalkit._utils.redaction import register_secrets
from evalkit.errors import ConfigError
from evalkit.providers import registry
from evalkit.providers.base import Provider
from evalkit.providers.messages import Reply, Request, Usage
from evalkit.providers.prices import Price, PriceKey, compute_reply_cost, compute_token_cost

_SECRET_HEADER_PATTERN = re.compile(r"auth|key|token|secret|cookie", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Model:
    """A model, and how to reach and price it.

    Attributes:
        label: Id of a Claude model, or a provider prefix and a name, such as "openai:NAME".
        base_url: URL of the API server, or None for the default.
        client: The user's SDK client, which has its own URL and key.
        price: The user's price, in USD per million tokens of each kind.
        api_key_env: Name of the environment variable with the API key, or None for the default.
        sample: A representative request, which can determine the API to use.

    Raises:
        ConfigError: If `label` or `price` is invalid, or the arguments conflict.
    """

    label: str
    base_url: str | None = field(default=None, repr=False)
    client: Any = field(default=None, repr=False)
    price: Mapping[str, float] | None = None
    api_key_env: str | None = None
    sample: Request | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.label, str) or not self.name:
            raise ConfigError(f"model must be a name like 'claude-haiku-5-5', not {self.label!r}.")
        if self.client is not None and (self.base_url or self.api_key_env):
            raise ConfigError("A client has its own URL and key: drop base_url and api_key_env.")
        if self.price is not None:
            Price.parse(self.price)

    def with_sample_request(self, sample: Request) -> "Model":
        """Return a copy for requests like `sample`, and register its secret headers for redaction.

        Raises:
            ConfigError: If the provider would reject such requests.
        """
        model = replace(self, sample=sample)
        for name in sample.params.keys() & {"extra_headers", "extra_body", "extra_query"}:
            if not isinstance(sample.params[name], dict | None):
                raise ConfigError(f"params: {name} must give names and their values.")
        for name, value in (sample.params.get("extra_headers") or {}).items():
            if _SECRET_HEADER_PATTERN.search(name):
                register_secrets(str(value).rpartition(" ")[2])  # without a scheme like "Bearer"
        model.provider.validate_request(sample)
        return model

    def with_label(self, label: str) -> "Model":
        """Return another model, which keeps the URL, client and key if it has the same provider.

        The price is never kept.
        """
        (old, _), (new, _) = map(registry.parse_label, (self.label, label))
        if new.url_variable in (old.url_variable, self.provider.url_variable):
            return replace(self, label=label, price=None)
        return Model(label)

    @cached_property
    def name(self) -> str:
        """The model's name at its provider, without the prefix."""
        return registry.parse_label(self.label)[1]

    @cached_property
    def provider(self) -> Provider:
        """The provider that handles this model's requests."""
        provider, _ = registry.parse_label(self.label)
        return registry.get_provider(provider.resolve_prefix(self.name, self.client, self.sample))

    @property
    def key_variable(self) -> str | None:
        """Name of the environment variable with the API key, if there is one."""
        return self.api_key_env or self.provider.key_variable

    @property
    def url(self) -> str | None:
        """The configured base URL, or None if the SDK's default applies."""
        if self.client is not None:
            return str(self.client.base_url)
        return self.base_url or os.environ.get(self.provider.url_variable) or None

    @property
    def server(self) -> str | None:
        """A key that distinguishes servers of one model name. None for the vendor's own API."""
        return self.url or (None if self.provider.prefix == self.provider.sdk else self.label)

    @cached_property
    def _user_price(self) -> Price | None:
        return None if self.price is None else Price.parse(self.price)

    def compute_cost(
        self, usage: Usage, batched: bool = False, tier: str | None = None
    ) -> float | None:
        """Compute the cost of tokens.

        Args:
            usage: The token counts.
            batched: Whether the request uses a batch API.
            tier: The service tier or speed, such as "flex" or "fast". None is the standard one.

        Returns:
            The cost in USD, or None if the model has no known price.
        """
        return compute_token_cost(self._build_price_key(batched, tier), usage)

    def add_cost(self, reply: Reply, tier: str | None = None) -> Reply:
        """Set the reply's `cost_usd`, `list_cost_usd` and `is_cost_partial`.

        The user's price has precedence, then the cost that the response states, and then the
        published price.

        Args:
            reply: The reply, which is modified.
            tier: The tier that the request asked for. One that the response states overrides it.

        Returns:
            `reply`.
        """
        if reply.cost_usd is not None and not self._user_price:
            reply.list_cost_usd = reply.cost_usd
        elif reply.usage:
            stated_tier = reply.billing.tier if reply.billing else None
            key = self._build_price_key(reply.batched, stated_tier or tier)
            costs = compute_reply_cost(key, reply)
            reply.cost_usd, reply.list_cost_usd, reply.is_cost_partial = costs
        return reply

    def _build_price_key(self, batched: bool, tier: str | None) -> PriceKey:
        price_list = self.provider.price_list
        return PriceKey(self.name, price_list, self.url, self._user_price, batched, tier)
