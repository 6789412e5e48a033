"""HTTP for the launcher: one User-Agent, the user's proxy, and no redirect or retry unasked."""

from __future__ import annotations

import ipaddress
import os
import socket
import urllib.request
from collections.abc import Mapping
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3

from podguard_entrypoint.web import CA_VARIABLES, USER_AGENT, tls_context

Response = urllib3.BaseHTTPResponse
_PROXIES = ("http_proxy", "https_proxy", "no_proxy")
NETWORK_VARIABLES = (*CA_VARIABLES, *_PROXIES, *map(str.upper, _PROXIES))
"""What decides how a request leaves this machine."""


class NoAnswerError(Exception):
    """No whole answer came. If `sent` is false, the request cannot have had any effect."""

    def __init__(self, message: str, *, sent: bool = True) -> None:
        super().__init__(message)
        self.sent = sent


def request(
    method: str,
    url: str,
    *,
    timeout: float,
    headers: Mapping[str, str] | None = None,
    body: bytes | None = None,
    stream: bool = False,
    fingerprint: str | None = None,
) -> Response:
    """Send one request. With a `fingerprint`, trust the certificate that has it and no other."""
    try:
        parts = urlsplit(url)
        proxy = _proxy_for(parts.scheme, parts.hostname or "")
        pool = _pool(parts.scheme, proxy, fingerprint, *map(os.environ.get, CA_VARIABLES))
        return pool.request(
            method,
            url,
            body=body,
            headers={"User-Agent": USER_AGENT, **(headers or {})},
            timeout=urllib3.Timeout(connect=min(timeout, 10), read=timeout),
            retries=False,
            redirect=False,
            preload_content=not stream,
        )
    except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
        unsent = isinstance(error, urllib3.exceptions.ConnectTimeoutError | ValueError)
        raise NoAnswerError(describe(error), sent=not unsent) from None


def describe(error: BaseException) -> str:
    """Name the root cause, without the URL and the object addresses that urllib3 wraps it in."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _proxy_for(scheme: str, host: str) -> str | None:
    if is_loopback(host) or urllib.request.proxy_bypass(host):
        return None
    proxy = urllib.request.getproxies().get(scheme)
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"  # as curl reads host:port


@cache
def _pool(
    scheme: str, proxy: str | None, fingerprint: str | None, *_authorities: str | None
) -> urllib3.PoolManager:
    """Return the connections for these settings. Other authorities need new ones."""
    options: dict[str, Any] = {"maxsize": 96}
    if fingerprint:
        options.update(cert_reqs="CERT_NONE", assert_fingerprint=fingerprint)
    elif scheme == "https":
        options.update(ssl_context=tls_context())
    if proxy is None:
        return urllib3.PoolManager(**options)
    login = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login)) if login else None
    return urllib3.ProxyManager(proxy, proxy_headers=headers, **options)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
