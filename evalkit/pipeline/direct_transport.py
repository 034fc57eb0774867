"""The transport of evalkit's own requests when an API key and a URL are the whole configuration.

Importing an SDK takes over a second, and it then takes longer than all the stages together to
send each request. With nothing else to configure, it would add only the headers set here.
"""

import json
import os
from urllib.parse import quote

from evalkit._utils.network import HttpClient, get_host
from evalkit.pipeline.failures import RequestError
from evalkit.pipeline.request import ModelRequest, Response
from evalkit.pipeline.sdk_transport import RUN_HEADER, build_final_body, read_api_key
from evalkit.providers.model import Model

_READ_TIMEOUT_S = 600  # the SDKs' default


def needs_sdk(model: Model) -> bool:
    """Return whether `model` has a configuration that only its SDK can interpret.

    That is a client, a cloud, credentials other than a key, or any other variable of the SDK's.
    """
    provider = model.provider
    if model.client or provider.default_url is None or read_api_key(model) is None:
        return True
    prefix = f"{provider.sdk.upper()}_"
    # A profile in the config directory is used only if there is no key.
    known_names = {model.key_variable, provider.key_variable, provider.url_variable}
    known_names.add(f"{prefix}CONFIG_DIR")
    return any(name.startswith(prefix) for name in os.environ.keys() - known_names)


class DirectTransport:
    """Posts the requests to one model with the HTTP client that the proxy also uses."""

    def __init__(self, model: Model, run_id: str) -> None:
        self._url = str(model.url or model.provider.default_url).rstrip("/") + model.provider.path
        self._host = get_host(self._url)
        self._headers = model.provider.required_headers | {
            "Authorization": f"Bearer {read_api_key(model)}",
            "Content-Type": "application/json",
            "User-Agent": "evalkit",
            RUN_HEADER: quote(run_id),
        }
        self._client: HttpClient | None = None

    async def prepare(self) -> str:
        """Create the HTTP client, and return the server's host and port."""
        self._client = self._client or HttpClient(self._url, self._headers, _READ_TIMEOUT_S)
        return self._host

    async def close(self) -> None:
        """Close the HTTP client."""
        if self._client:
            await self._client.close()

    async def send(self, request: ModelRequest) -> Response:
        """POST `request`, and read the whole response."""
        assert self._client
        content = json.dumps(build_final_body(request), allow_nan=False).encode()
        try:
            async with self._client.request(
                "POST", self._url, data=content, allow_redirects=True
            ) as response:
                headers = {name.lower(): value for name, value in response.headers.items()}
                return Response(response.status, headers, await response.read())
        except self._client.errors as error:
            raise RequestError.from_exception(self._host, error) from None
