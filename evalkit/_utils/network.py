"""An async HTTP client that follows the environment's proxy and certificate settings."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from evalkit._utils.redaction import register_secrets
from evalkit._utils.threads import run_on_loop

_CONNECT_TIMEOUT_S = 10


class HttpClient:
    """A connection pool for the server at `url`. Create and use it on one event loop.

    It keeps no cookies, so trials share no session. By default it follows no redirect, which
    would send custom headers to a host that the suite does not name.

    Args:
        url: Any URL on the server.
        headers: Headers for every request.
        read_timeout_s: Time limit on each read, or None for no limit.

    Attributes:
        request: aiohttp's `request(method, url, **options)`.
        errors: The exception classes that a failed request raises.
    """

    def __init__(
        self, url: str, headers: Mapping[str, str], read_timeout_s: float | None = None
    ) -> None:
        import aiohttp

        ssl_context: Any = True
        if urlsplit(url).scheme == "https":
            import httpx2

            ssl_context = httpx2.create_ssl_context()  # trusts the certificates that the SDKs do
        self._loop = asyncio.get_running_loop()
        self._session = aiohttp.ClientSession(
            headers=headers,
            connector=aiohttp.TCPConnector(limit=0, ssl=ssl_context),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(
                sock_connect=_CONNECT_TIMEOUT_S, sock_read=read_timeout_s
            ),
        )
        self.request = partial(self._session.request, allow_redirects=False, proxy=find_proxy(url))
        self.errors = (aiohttp.ClientError, TimeoutError, ValueError)

    async def close(self) -> None:
        """Close the connections. This may be called on any event loop."""
        await run_on_loop(self._session.close(), self._loop)


def get_host(url: str) -> str:
    """Return the host and port of `url`, without any user name or password."""
    return urlsplit(url).netloc.rpartition("@")[2]


def find_proxy(url: str) -> str | None:
    """Return the proxy that the environment sets for `url`, and register its password as a secret.

    aiohttp's `trust_env` is not used, because it would also send the credentials in .netrc.
    """
    proxies = getproxies()
    proxy = proxies.get(urlsplit(url).scheme) or proxies.get("all")
    if not proxy or proxy_bypass(get_host(url)):
        return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    register_secrets(unquote(urlsplit(proxy).password or ""))
    return proxy
