"""Docker's logins are read as the `docker` command reads them."""

import base64
import json
import os
from pathlib import Path

import pytest

from podguard.images import registry as credentials
from podguard.images.image import DOCKER_HUB, UnreadableImageError
from tests.support import write

STORED = {"auth": base64.b64encode(b"me:a:b").decode()}


@pytest.mark.parametrize(
    ("registry", "config", "login"),
    [
        ("r.test", {"auths": {"https://r.test/v2/": STORED}}, ("me", "a:b")),
        (DOCKER_HUB, {"auths": {"https://index.docker.io/v1/": STORED}}, ("me", "a:b")),
        ("r.test", {"auths": {"r.test": {"username": "me", "password": "p"}}}, ("me", "p")),
        ("r.test", {"auths": {"r.test": {"identitytoken": "t"}}}, ("<token>", "t")),
        ("r.test", {"auths": {"r.test": STORED}, "credsStore": "absent"}, ("me", "a:b")),
        ("r.test", {"auths": {"r.test": STORED}, "credsStore": "slow"}, ("me", "a:b")),
        ("r.test", {"auths": {"other.test": STORED, "r.test": {}}}, None),
        ("r.test", {"auths": {"a": {"auth": ""}, "b": None, "r.test": STORED}}, ("me", "a:b")),
        ("r.test", {"auths": {"r.test": {**STORED, "identitytoken": ""}}}, ("me", "a:b")),
        ("r.test", {"auths": {"r.test": STORED}, "credHelpers": None}, ("me", "a:b")),
        ("r.test", {"currentContext": "default"}, None),
    ],
)
def test_logins(monkeypatch, registry, config, login):
    files = {".docker/config.json": json.dumps(config).encode("utf-16")}
    write({**files, "docker-credential-slow": "#!/bin/sh\nexec sleep 3"}, Path.home())
    (Path.home() / "docker-credential-slow").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.home()}:{os.environ['PATH']}")
    monkeypatch.setattr(credentials, "_HELPER_TIMEOUT", 0.5)
    assert credentials.login_for(registry) == login


@pytest.mark.parametrize("content", ["{", "[]", '{"auths": {"r.test": {"auth": "?"}}}'])
def test_a_config_that_is_not_valid_is_named(content):
    write({".docker/config.json": content}, Path.home())
    with pytest.raises(UnreadableImageError, match=r"config\.json"):
        credentials.login_for("r.test")
