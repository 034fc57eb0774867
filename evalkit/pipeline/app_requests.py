"""Parsing of the HTTP requests that an app wrote, for the hook and the proxy alike."""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from evalkit._utils.redaction import register_secrets
from evalkit.errors import RunStopped
from evalkit.pipeline.core import Pipeline
from evalkit.pipeline.request import APP_POLICY, CallScope, ModelRequest, Transport
from evalkit.providers.base import Provider
from evalkit.providers.messages import Json
from evalkit.providers.model import Model
from evalkit.providers.openai_chat import OpenAIEmbeddings
from evalkit.providers.registry import find_provider_by_path

_EMBEDDINGS = OpenAIEmbeddings()
_INPUT_KEYS = frozenset({"messages", "input", "prompt"})
_UNPRICED_PATH_PATTERN = r"/(completions|compact|batches|videos|(audio|images|videos)/\w+)$"
# A gateway may select the model by a header. Others, such as a trace id, differ in every run.
_ROUTING_HEADER_PATTERN = re.compile(r"beta|model|provider|deployment|config|route|target")
_KEY_HEADERS = ("authorization", "api-key", "x-api-key")
_MIN_KEY_LENGTH = 16  # a local server's placeholder, such as "not-needed", is not a secret
_get_model = functools.lru_cache(maxsize=64)(Model)


class ModelCall(NamedTuple):
    """An app's HTTP request that asks a model for a reply."""

    url: str
    provider: Provider
    base_url: str
    model_name: str
    body: Json


def parse_model_call(url: str, content: bytes) -> ModelCall | None:
    """Parse a POST request. Return None if it is not a model call whose reply can be priced."""
    if (route := _parse_url(url)) is None:
        return None
    provider, base_url, model_in_url = route
    try:
        body = json.loads(content)
    except ValueError:
        return None
    if not isinstance(body, dict) or _INPUT_KEYS.isdisjoint(body) or body.get("background"):
        return None
    # A prompt that is stored at the provider names its model there.
    default_name = "unknown" if isinstance(body.get("prompt"), dict) else None
    name = body.get("model") or model_in_url or default_name
    return ModelCall(url, provider, base_url, name, body) if isinstance(name, str) else None


def is_billed_path(url: str) -> bool:
    """Return whether a model API bills a POST to `url`."""
    return bool(_parse_url(url) or re.search(_UNPRICED_PATH_PATTERN, urlsplit(url).path))


@functools.lru_cache(maxsize=256)
def _parse_url(url: str) -> tuple[Provider, str, str | None] | None:
    """Return the API that `url` belongs to, its base URL, and the model if the path names one."""
    scheme, authority, path, *_ = urlsplit(url)
    path = unquote(path)
    provider = _EMBEDDINGS if _EMBEDDINGS.matches_path(path) else find_provider_by_path(path)
    if provider is None:
        return None
    base_url = f"{scheme}://{authority.rpartition('@')[2]}{path.removesuffix(provider.path)}"
    model_match = re.search(r"/models?/(.+)[/:]", path)
    return provider, base_url, model_match[1] if model_match else None


@dataclass(eq=False, slots=True)
class CallRecorder:
    """Attributes an app's model calls to one scope of one trial.

    Attributes:
        pipeline: The pipeline that the calls go through.
        scope: The destination of their replies.
        price: The task's price for all of its calls, if it declares one.
    """

    pipeline: Pipeline
    scope: CallScope
    price: Mapping[str, float] | None = None

    def build_request(
        self, call: ModelCall, headers: Mapping[str, str], transport: Transport
    ) -> ModelRequest:
        """Convert `call` for the pipeline. Only its routing `headers` enter the cache key."""
        for name in _KEY_HEADERS:
            _register_key(headers.get(name, ""))
        label = f"{call.provider.prefix}:{call.model_name}"
        if self.price:
            model = Model(label, call.base_url, price=self.price)
        else:
            model = _get_model(label, call.base_url)
        routing_names = filter(_ROUTING_HEADER_PATTERN.search, headers)
        options = {"headers": {name: headers[name] for name in routing_names}}
        return ModelRequest(
            model, call.provider, call.body, call.url, options, APP_POLICY, self.scope, transport
        )

    def record_unpriced_call(self, url: str) -> None:
        """Mark the trial's cost as partial. Under a budget, raise `RunStopped` instead."""
        self.scope.trial.has_unpriced_calls = True
        if log := self.scope.trial.exchange_log:
            log.is_replayable = False  # the call bypasses the stages
        if self.pipeline.budget:
            path = urlsplit(url).path
            message = f"The budget cannot be kept: the app calls {path}, and its cost is unknown."
            raise self.pipeline.stop(RunStopped(message), self.scope.trial)


def encode_body(request: ModelRequest, original: bytes) -> bytes:
    """Return the bytes to send: the app's `original`, unless evalkit has modified the request."""
    if request.was_rewritten or request.overrides:
        return json.dumps(request.build_body()).encode()
    return original


@functools.lru_cache(maxsize=64)
def _register_key(header_value: str) -> None:
    """Register an app's API key for redaction, since it may come from a vault."""
    key = header_value.removeprefix("Bearer ")
    if len(key) >= _MIN_KEY_LENGTH and " " not in key:
        register_secrets(key)
