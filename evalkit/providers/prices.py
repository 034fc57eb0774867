"""Prices of tokens and server tools, from the user or from genai-prices."""

import functools
import math
import operator
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

from evalkit.errors import ConfigError, format_suggestion
from evalkit.providers.messages import Reply, Usage

_MAX_FLAT_RATE_TOKENS = 32_000  # some models charge higher rates for a longer prompt
_UNITS_PER_USD = 10**18  # integer arithmetic is exact, and faster than Decimal
_RATE_CACHE_TTL_S = 1800  # some rates depend on the time of day
_BEDROCK_ID_PATTERN = re.compile(r"arn:|([\w-]+\.)?anthropic\.")
# Ollama's tags (deepseek-r1:8b) and Hugging Face's names (Qwen/Qwen3-8B).
_LOCAL_NAME_PATTERN = re.compile(r".*:|(?=.*/).*[A-Z]")
# Units of `Billing` that genai-prices supports. It emits a warning for any other.
_PRICED_UNITS = {"web_searches", "storage_searches", "input_audio_tokens", "output_audio_tokens"}
# Tiers that never cost more than the standard rates. Scale Tier is prepaid capacity.
_TIERS_WITHOUT_SURCHARGE = {None, "auto", "default", "standard", "on_demand", "scale", "flex"}


class Price(NamedTuple):
    """A user's price of a model, in USD per million tokens."""

    input: float
    output: float
    cache_read: float
    cache_write: float

    @classmethod
    def parse(cls, rates: Mapping[str, float]) -> "Price":
        """Validate a `price` option. The cache rates default to the input rate.

        Raises:
            ConfigError: If a key is unknown or missing, or a rate is invalid.
        """
        for key, value in rates.items():
            if key not in cls._fields:
                suggestion = format_suggestion(key, cls._fields)
                raise ConfigError(f"price has no key {key!r}. {suggestion}")
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise ConfigError(f"price: {key} must be USD per million tokens, not {value!r}.")
        if not {"input", "output"} <= rates.keys():
            raise ConfigError("price needs `input` and `output`, in USD per million tokens.")
        return cls(**{"cache_read": rates["input"], "cache_write": rates["input"], **rates})


class PriceKey(NamedTuple):
    """Everything that selects the rates of a request.

    Attributes:
        model: Name of the model.
        price_list: The genai-prices id of the API's provider.
        url: Base URL of the server, or None for the provider's default.
        user_price: The user's price, which overrides the published token rates.
        batched: Whether the request uses a batch API.
        tier: The service tier or speed, such as "flex" or "fast".
    """

    model: str
    price_list: str | None
    url: str | None
    user_price: Price | None
    batched: bool
    tier: str | None


def compute_token_cost(key: PriceKey, usage: Usage) -> float | None:
    """Return the cost of `usage` in USD, or None if the model has no known price."""
    if key.user_price:
        return sum(map(operator.mul, usage, key.user_price)) / (2e6 if key.batched else 1e6)
    try:
        is_short = usage.prompt <= _MAX_FLAT_RATE_TOKENS
        if is_short and (rates := _derive_flat_rates(key, time.time() // _RATE_CACHE_TTL_S)):
            return _apply_rates(rates, usage) / _UNITS_PER_USD
        return float(_look_up_cost(key, usage))
    except LookupError:
        return None


def compute_reply_cost(key: PriceKey, reply: Reply) -> tuple[float | None, float | None, bool]:
    """Price every charge of a reply, which must have usage.

    Args:
        key: The requested model and the effective tier. If that model has no price and no local
            name, the model that the reply names is priced instead.
        reply: The reply.

    Returns:
        The cost and the list cost in USD, both None if no tokens can be priced, and whether they
        omit a charge.
    """
    assert reply.usage
    costs = _compute_inference_costs(key, reply.usage)
    if costs is None and reply.model and not _is_local_name(key.model):
        key = key._replace(model=reply.model)
        costs = _compute_inference_costs(key, reply.usage)
    _, units, iterations = reply.billing or (None, {}, [])
    if not (units or iterations):
        return costs or (None, None, False)
    charges = [_compute_inference_costs(_switch_model(key, m), usage) for m, usage in iterations]
    charges = charges or [costs]
    if not any(charges):
        return None, None, False
    charges += [_compute_unit_fee(key, reply.usage, *unit) for unit in units.items()]
    cost, list_cost, partial_count = map(sum, zip(*filter(None, charges), strict=True))
    return cost, list_cost, bool(partial_count) or None in charges


def _switch_model(key: PriceKey, model: str | None) -> PriceKey:
    """Return the key of an iteration's model. The user's price applies only to the original."""
    return key._replace(model=model, user_price=None) if model and model != key.model else key


def _compute_inference_costs(key: PriceKey, usage: Usage) -> tuple[float, float, bool] | None:
    """Return the cost, the list cost and whether a surcharge is omitted, or None if unpriced."""
    if (cost := compute_token_cost(key, usage)) is None:
        return None
    list_cost = cost
    if key.batched or usage.prompt != usage.input:
        uncached_usage = Usage(usage.prompt, usage.output)
        list_cost = compute_token_cost(key._replace(batched=False), uncached_usage) or 0.0
    if key.tier in _TIERS_WITHOUT_SURCHARGE or key.user_price:
        return cost, list_cost, False
    # genai-prices silently applies the standard rates to a tier that it has no rates for.
    return cost, list_cost, 0 < cost == compute_token_cost(key._replace(tier=None), usage)


def _compute_unit_fee(
    key: PriceKey, usage: Usage, unit: str, count: int
) -> tuple[float, float, bool] | None:
    """Return what `count` of `unit` adds, as `_compute_inference_costs` does, or None if unpriced.

    A token unit, such as "input_audio_tokens", is a subset of `usage`. It adds the difference from
    the text rate, which may be zero, and the user's price already covers it.
    """
    is_token_unit = unit.endswith("_tokens")
    if is_token_unit and key.user_price:
        return 0.0, 0.0, False
    with suppress(LookupError, ValueError):  # ValueError: the counts are inconsistent
        if unit in _PRICED_UNITS:
            fee = float(_look_up_cost(key, usage, **{unit: count}) - _look_up_cost(key, usage))
            return (fee, fee, False) if fee or is_token_unit else None
    return None


def _is_local_name(model: str) -> bool:
    return bool(_LOCAL_NAME_PATTERN.match(model)) and not _BEDROCK_ID_PATTERN.match(model)


@functools.lru_cache(maxsize=256)
def _find_price_list(model: str, api_price_list: str | None, url: str | None) -> str | None:
    """Return the genai-prices id of the server at `url`, or else of the model's vendor, or None."""
    from genai_prices.data_snapshot import get_snapshot

    snapshot = get_snapshot()
    with suppress(LookupError):
        if url:
            return snapshot.find_provider(None, None, url).id
    candidates = ["aws" if _BEDROCK_ID_PATTERN.match(model) else api_price_list]
    if ":" not in model and model.islower():  # a local model must not get a hosted price
        candidates += [None, "openrouter"] if "/" in model else [None]  # None matches by name
    for candidate in candidates:
        with suppress(LookupError):
            return snapshot.find_provider_model(model, None, candidate, None)[0].id
    return None


@functools.lru_cache(maxsize=256)
def _derive_flat_rates(key: PriceKey, period: float) -> list[int] | None:
    """Return the rate of each field of Usage and then of a request, to avoid a lookup per reply.

    The result is None if the rates change below `_MAX_FLAT_RATE_TOKENS`. `period` only expires the
    cache entry.
    """
    request_usd = _look_up_cost(key, Usage())
    single_tokens = [Usage(1), Usage(output=1), Usage(cache_read=1), Usage(cache_write=1)]
    token_usd = [_look_up_cost(key, usage) - request_usd for usage in single_tokens]
    write_1h_usd = _look_up_cost(key, Usage(cache_write=1, cache_write_1h=1)) - request_usd
    token_usd.append(write_1h_usd - token_usd[-1])
    rates = [int(usd * _UNITS_PER_USD) for usd in (*token_usd, request_usd)]
    max_usage = Usage(_MAX_FLAT_RATE_TOKENS - 3000, 100_000, 1000, 2000, 1000)
    is_exact = _apply_rates(rates, max_usage) == _look_up_cost(key, max_usage) * _UNITS_PER_USD
    return rates if is_exact else None


def _apply_rates(rates: list[int], usage: Usage) -> int:
    return sum(map(operator.mul, rates, usage), rates[-1])


def _look_up_cost(key: PriceKey, usage: Usage, **units: int) -> Decimal:
    """Return the cost in genai-prices' bundled data. Raise LookupError for an unknown model."""
    import genai_prices

    model = key.model.removeprefix("models/")  # Gemini's model list has this prefix
    if (price_list := _find_price_list(model, key.price_list, key.url)) is None:
        raise LookupError(model)
    counts = units | {
        "input_tokens": usage.prompt,  # unlike Anthropic, genai-prices includes cached tokens
        "output_tokens": usage.output,
        "cache_read_tokens": usage.cache_read,
        "cache_write_tokens": usage.cache_write,
        "cache_write_1h_tokens": usage.cache_write_1h,
    }
    tier_context = {"speed": key.tier, "service_tier": key.tier} if key.tier else None
    context = {"processing": "batch"} if key.batched else tier_context
    billed = genai_prices.Usage(**{name: count for name, count in counts.items() if count})
    price = genai_prices.calc_price(billed, model, provider_id=price_list, price_context=context)
    return price.total_price
