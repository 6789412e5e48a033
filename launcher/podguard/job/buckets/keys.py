"""The keys and the endpoint that the `AWS_*` variables and profiles give, and their client."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from podguard_entrypoint.errors import UsageError
from podguard_entrypoint.files.access import Access, BucketError
from podguard_entrypoint.files.bucket import BucketTree
from podguard_entrypoint.files.result_store import ResultStore
from podguard_entrypoint.protocol.buckets import timeout_for

from ...model.plan import BucketKeys
from ...providers import keys
from ...system import text
from ...system.clock import Timeouts
from ...system.trace import passing_over

if TYPE_CHECKING:
    from podguard_entrypoint.files.s3 import S3Client

_USUAL = Timeouts()
SETTINGS = (
    *("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_CA_BUNDLE"),
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"),
)
"""The variables that hold no secret."""
FROM_VARIABLES = "AWS_ACCESS_KEY_ID"
_RENEW_BEFORE = 1800
_OF_THIS_MACHINE = ("iam-role", "container-role")


def find(profile: str | None = None) -> BucketKeys:
    """Return what the AWS command line would use, but never this machine's own role.

    Raises UsageError.
    """
    import botocore.session
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        with tempfile.TemporaryDirectory() as scratch:
            session = botocore.session.Session(profile=profile)
            _recode_unreadable_files(session, Path(scratch))
            for name in _OF_THIS_MACHINE:
                session.get_component("credential_provider").remove(name)
            access, credentials = _where(session), session.get_credentials()
            frozen = credentials and credentials.get_frozen_credentials()
    except (BotoCoreError, ClientError, ValueError) as error:
        problem = " ".join(str(error).split()).replace(f"{scratch}/", "")
        raise UsageError(f"your AWS settings cannot be used: {problem}") from None
    if not frozen:
        return BucketKeys(access)
    key, secret, token = (_checked(each) for each in frozen[:3])
    expiry = getattr(credentials, "_expiry_time", None)
    return BucketKeys(
        access._replace(key=key, secret=secret, token=token),
        None
        if credentials.method == "env"
        else session.get_config_variable("profile") or "default",
        expiry.timestamp() if expiry else None,
    )


def renewed(known: BucketKeys) -> BucketKeys:
    """Return the keys or, if they expire soon, fresh ones that their profile gives."""
    is_due = known.expires and known.expires - time.time() < _RENEW_BEFORE
    with passing_over(UsageError):
        if is_due and known.profile and known.access:
            fresh = find(known.profile)
            if (new := fresh.access) and new.key:
                access = known.access._replace(key=new.key, secret=new.secret, token=new.token)
                return replace(fresh, access=access)
    return known


def origin_of(known: BucketKeys) -> str:
    return f"profile {known.profile}" if known.profile else FROM_VARIABLES


def disclosure(known: BucketKeys) -> str:
    """Say what the pod is given, and for which store."""
    access = known.access or Access()
    store = access.endpoint or "Amazon S3"
    if store.startswith("http:"):
        store += ", without TLS"
    if not access.key:
        return f"None are set, so the pod reads anonymously from {store}"
    return f"Those of {origin_of(known)} go to the pod, but not to the job; for {store}"


def connect(keys: BucketKeys, timeouts: Timeouts = _USUAL) -> S3Client:
    """Return a client for the store, or raise BucketError."""
    from podguard_entrypoint.files.s3 import S3Client  # which is slow, and seldom needed

    try:
        return S3Client(renewed(keys).access or Access(), timeout_for(timeouts.bucket))
    except ValueError as error:  # botocore's word for an endpoint that is no address
        raise BucketError(str(error)) from None


def results_in(url: str, keys: BucketKeys, timeouts: Timeouts = _USUAL) -> ResultStore[BucketTree]:
    return ResultStore(BucketTree(connect(keys, timeouts), url))


def _recode_unreadable_files(session: Any, scratch: Path) -> None:
    """Give botocore a plain copy of a file that it cannot read, as one that Windows has marked."""
    from botocore.configloader import raw_config_parse
    from botocore.exceptions import ConfigNotFound, ConfigParseError

    for setting in ("config_file", "credentials_file"):
        try:
            with contextlib.suppress(ConfigNotFound):
                raw_config_parse(session.get_config_variable(setting))
        except ConfigParseError as error:
            copy = scratch / setting.removesuffix("_file")
            copy.write_text(text.read(Path(error.kwargs["path"])), errors="replace")
            session.set_config_variable(setting, str(copy))


def _where(session: Any) -> Access:
    from botocore.configprovider import ConfiguredEndpointProvider

    region = os.environ.get("AWS_REGION", "").strip() or session.get_config_variable("region")
    endpoint = None
    if not session.get_config_variable("ignore_configured_endpoint_urls"):
        named = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3")
        endpoint = (named.provide() or "").strip() or None
    if endpoint and urlsplit(endpoint).scheme not in ("http", "https"):
        raise ValueError("Invalid endpoint: it must begin with https:// or http://")
    ca_bundle = session.get_config_variable("ca_bundle")
    if ca_bundle and not os.path.isfile(ca_bundle := os.path.abspath(ca_bundle)):
        raise ValueError(f"there is no CA bundle {ca_bundle}")
    style = (session.get_config_variable("s3") or {}).get("addressing_style")
    return Access(None, None, None, region or None, endpoint, style, ca_bundle or None)


def _checked(secret: str | None) -> str | None:
    secret = secret.strip() if secret else None
    if secret and not (secret.isascii() and secret.isprintable()):
        raise UsageError("your AWS keys hold characters that no key has")
    if secret and secret[0] == secret[-1] and secret[0] in "'\"":
        raise UsageError("your AWS keys are in quotes, which would count as part of them")
    if secret and keys.is_among([secret]):
        raise UsageError("your AWS keys hold your account key, which must not enter a pod")
    return secret
