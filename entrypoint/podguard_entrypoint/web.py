"""The few HTTP requests that are made from inside a pod."""

from __future__ import annotations

import contextlib
import json
import os
import re
import ssl
import urllib.error
import urllib.request
from typing import Any, Mapping

from . import __version__, roots

# Cloudflare, which stands in front of RunPod and Discord, refuses urllib's own name.
USER_AGENT = f"podguard/{__version__}"
CA_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_TIMEOUT = 20
_DISCORD_LIMIT = 1900


def request(method: str, url: str, body: Any = None, key: str | None = None) -> tuple[int, bytes]:
    """Return the status and body of the answer; status 0 means that none came."""
    headers = {"User-Agent": USER_AGENT, **({"Authorization": f"Bearer {key}"} if key else {})}
    data = None if body is None else json.dumps(body).encode()
    if data:
        headers["Content-Type"] = "application/json"
    try:
        prepared = urllib.request.Request(url, data, headers, method=method)
        context = tls_context() if prepared.type == "https" else None
        with urllib.request.urlopen(prepared, timeout=_TIMEOUT, context=context) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, b""
    except Exception:  # urllib raises half a dozen families, and each means "no answer"
        return 0, b""


def notify(url: str, text: str, report: Mapping[str, Any]) -> bool:
    """Post a report. Slack shows its `text`, Discord its `content`; other receivers get it all."""
    body = {**report, "text": text, "content": text[:_DISCORD_LIMIT]}
    return any(200 <= request("POST", url, body)[0] < 300 for _ in range(2))


def is_url(text: str) -> bool:
    return bool(re.fullmatch(r"https?://[^\s/]+\S*", text))


def tls_context() -> ssl.SSLContext:
    """Trust the system's authorities, those that the user names, and the roots that we bring."""
    context = ssl.create_default_context()
    for path in filter(None, map(os.environ.get, CA_VARIABLES)):
        with contextlib.suppress(OSError):
            context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
    if own := roots.read():
        context.load_verify_locations(cadata=own.decode())
    return context
