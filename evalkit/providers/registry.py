"""Lookup of providers by prefix, model label or URL path."""

import re

from evalkit.errors import ConfigError

# Importing a provider's module registers it. These two import the modules of their base classes.
from evalkit.providers import anthropic_clouds, openai_responses  # noqa: F401
from evalkit.providers.base import REGISTERED, Provider

# Ids whose colon does not end a prefix: us.anthropic.claude-haiku-4-5-20251001-v1:0 and ARNs.
_BEDROCK_ID_PATTERN = re.compile(r"arn:|[^:]*(anthropic\.|claude-)")


def get_provider(prefix: str) -> Provider:
    """Return the provider that is registered under `prefix`."""
    return REGISTERED[prefix]


def parse_label(label: str) -> tuple[Provider, str]:
    """Split a label into its provider and model name. The default provider is Anthropic.

    Raises:
        ConfigError: If the label has an unknown prefix.
    """
    prefix, colon, name = label.strip().partition(":")
    if colon and prefix in REGISTERED:
        return REGISTERED[prefix], name.strip()
    if not colon or _BEDROCK_ID_PATTERN.match(label.strip()):
        return REGISTERED["anthropic"], label.strip()
    prefixes = ", ".join(REGISTERED)
    raise ConfigError(
        f"The model {label!r} names no provider that evalkit knows: {prefixes}. "
        "For any OpenAI-compatible server, give `openai:NAME` and its base_url."
    )


def find_provider_by_path(path: str) -> Provider | None:
    """Return the provider whose model requests are posted to this URL path, or None."""
    return next((item for item in REGISTERED.values() if item.matches_path(path)), None)
