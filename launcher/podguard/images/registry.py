"""Reads an OCI registry, with the logins of Docker's config file and its credential helpers."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
import re
import subprocess
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlencode, urljoin, urlsplit

import urllib3

from podguard_entrypoint.errors import UsageError

from ..system import engine, text, trace, transport
from .image import (
    DOCKER_HUB,
    Chunks,
    Image,
    NoSuchImageError,
    Reference,
    UnreadableImageError,
    cpu_name,
)

_HELPER_TIMEOUT = 5
IDENTITY_TOKEN = "<token>"
_MANIFESTS = ", ".join(
    (
        "application/vnd.oci.image.index.v1+json",
        "application/vnd.oci.image.manifest.v1+json",
        "application/vnd.docker.distribution.manifest.list.v2+json",
        "application/vnd.docker.distribution.manifest.v2+json",
    )
)
_TIMEOUT = 4
_LAYER_TIMEOUT = 60
_MAX_REDIRECTS = 5
_MAX_DOCUMENT = 16 << 20
_CHUNK = 1 << 18


class Login(NamedTuple):
    user: str
    secret: str

    @property
    def header(self) -> str:
        return "Basic " + base64.b64encode(f"{self.user}:{self.secret}".encode()).decode()


def login_for(registry: str) -> Login | None:
    """Return the login that `docker pull` would use. Other registries' entries are not read."""
    path = engine.config_folder() / "config.json"
    if not path.is_file():
        return None
    from docker import auth

    def ours(table: Mapping[str, Any] | None) -> Any:
        entries = (table or {}).items()
        return next((e for name, e in entries if auth.resolve_index_name(name) == registry), None)

    try:
        config = json.loads(text.read(path))
        helper = ours(config.get("credHelpers")) or config.get("credsStore")
        server = auth.INDEX_URL if registry == auth.INDEX_NAME else registry
        if helper and (login := _ask_helper(helper, server)):
            return login
        entry = ours(config.get("auths")) or {}
        if entry.get("identitytoken"):
            return Login(IDENTITY_TOKEN, entry["identitytoken"])
        if entry.get("auth"):
            return Login(*auth.decode_auth(entry["auth"]))
        user = entry.get("username")
        return Login(user, entry.get("password", "")) if user else None
    except (UsageError, ValueError, AttributeError, TypeError):
        raise UnreadableImageError(f"{path} is not a valid Docker config") from None


class Registry:
    def __init__(self, reference: Reference, url: str | None = None) -> None:
        self._reference = reference
        host = "registry-1.docker.io" if reference.registry == DOCKER_HUB else reference.registry
        plain = transport.is_loopback(urlsplit(f"//{host}").hostname or "")
        self._url = url or f"{'http' if plain else 'https'}://{host}"
        self._authorization: str | None = None
        self.needed_login = False

    def image(self, cpu: str) -> Image:
        """Return the image for this CPU, or else for whichever the registry has."""
        try:
            manifest = self._document("manifests", self._reference.version)
            while "manifests" in manifest:
                manifest = self._document("manifests", _choose(manifest["manifests"], cpu))
            digest = manifest["config"]["digest"]
            config = self._document("blobs", digest)
            return Image(
                digest=digest,
                cpu=cpu_name(config.get("architecture") or "amd64"),
                config=config.get("config") or {},
                history=tuple(step.get("created_by", "") for step in config.get("history") or ()),
                diff_ids=tuple(config["rootfs"]["diff_ids"]),
                download_bytes=sum(layer["size"] for layer in manifest["layers"]),
                layers=tuple(partial(self._layer, e["digest"]) for e in manifest["layers"][::-1]),
            )
        except (KeyError, TypeError, ValueError, AttributeError):
            raise self._error("sent something that is no image") from None

    def _document(self, kind: str, name: str) -> Any:
        with contextlib.closing(self._get(kind, name, _TIMEOUT)) as response:
            try:
                data = response.read(_MAX_DOCUMENT)
            except urllib3.exceptions.HTTPError as error:
                raise self._error(f"broke off: {transport.describe(error)}") from None
        if name.startswith("sha256:") and hashlib.sha256(data).hexdigest() != name[7:]:
            raise self._error("sent a document that does not match its digest")
        return json.loads(data)

    def _layer(self, digest: str) -> Chunks:
        with contextlib.closing(self._get("blobs", digest, _LAYER_TIMEOUT)) as response:
            try:
                yield from response.stream(_CHUNK, decode_content=False)
            except urllib3.exceptions.HTTPError as error:
                raise self._error(f"broke off a layer: {transport.describe(error)}") from None

    def _get(self, kind: str, name: str, timeout: float) -> transport.Response:
        url = f"{self._url}/v2/{self._reference.repository}/{kind}/{name}"
        response = self._follow(url, timeout)
        # Ask without a login first: that tells whether a provider needs one to pull the image.
        for with_login in (self.needed_login, True):
            if response.status in (401, 403):
                challenge = response.headers.get("WWW-Authenticate", "")
                response.close()
                if self._authorise(challenge, with_login=with_login):
                    response = self._follow(url, timeout)
        if response.status == 200:
            return response
        response.close()
        if response.status == 404 and name == self._reference.version:
            registry, repository = self._reference.registry, self._reference.repository
            raise NoSuchImageError(f"{registry} has no image {repository}:{name}")
        reasons = {
            401: "has no such image, or wants a login for it (docker login)",
            403: "does not let you read the image",
            429: "is rate-limiting this machine",
        }
        raise self._error(reasons.get(response.status, f"answered {response.status}"))

    def _follow(self, url: str, timeout: float) -> transport.Response:
        for _ in range(_MAX_REDIRECTS):
            headers = {"Accept": _MANIFESTS}
            if self._authorization and urlsplit(url)[:2] == urlsplit(self._url)[:2]:
                headers["Authorization"] = self._authorization
            response = self._request("GET", url, timeout=timeout, headers=headers, stream=True)
            location = response.get_redirect_location()
            if not location:
                return response
            response.close()
            url = urljoin(url, location)
        raise self._error("redirects without end")

    def _authorise(self, challenge: str, *, with_login: bool) -> bool:
        """Answer a challenge, and return whether there is anything new to try."""
        login = login_for(self._reference.registry) if with_login else None
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        self.needed_login = login is not None
        if with_login and login is None:
            return False
        if not challenge.lower().startswith("bearer") or "realm" not in fields:
            self._authorization = login.header if login else None
            return login is not None
        scope = f"repository:{self._reference.repository}:pull"
        query = {"service": fields.get("service", ""), "scope": scope}
        if login and login.user == IDENTITY_TOKEN:
            query |= {"grant_type": "refresh_token", "refresh_token": login.secret}
            headers = {"Content-Type": "application/x-www-form-urlencoded"}
            form = urlencode(query | {"client_id": "podguard"}).encode()
            answer = self._request("POST", fields["realm"], headers=headers, body=form)
        else:
            url = fields["realm"] + ("&" if "?" in fields["realm"] else "?") + urlencode(query)
            answer = self._request("GET", url, headers=login and {"Authorization": login.header})
        token = answer.json() if answer.status == 200 else {}
        self._authorization = f"Bearer {token.get('token') or token.get('access_token')}"
        return bool(token)

    def _request(
        self, method: str, url: str, timeout: float = _TIMEOUT, **options: Any
    ) -> transport.Response:
        try:
            return transport.request(method, url, timeout=timeout, **options)
        except transport.NoAnswerError as error:
            raise self._error(f"cannot be reached ({error})") from None

    def _error(self, what: str) -> UnreadableImageError:
        return UnreadableImageError(f"{self._reference.registry} {what}")


def _ask_helper(helper: str, server: str) -> Login | None:
    """Run a credential helper. The SDK would do so without a deadline, and on our stderr."""
    try:
        done = subprocess.run(
            [f"docker-credential-{helper}", "get"],
            input=server.encode(),
            capture_output=True,
            timeout=_HELPER_TIMEOUT,
            check=True,
        )
        answer = json.loads(done.stdout)
        return Login(answer["Username"], answer["Secret"])
    except (OSError, subprocess.SubprocessError, ValueError, KeyError) as error:
        trace.note_error(error)
        return None


def _choose(manifests: list[dict[str, Any]], cpu: str) -> str:
    def rank(entry: dict[str, Any]) -> tuple[bool, bool]:
        platform = entry.get("platform") or {}
        return platform.get("os") == "linux", cpu_name(platform.get("architecture", "")) == cpu

    return str(max(manifests, key=rank)["digest"])
