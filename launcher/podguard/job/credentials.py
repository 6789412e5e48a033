"""Which files look like credentials. It is a guess, and errs on the side of keeping one at home."""

from __future__ import annotations

import re
from collections.abc import Iterable

from podguard_entrypoint.errors import UsageError

NEVER_FOR_SHARING = frozenset(
    {".env", ".netrc", ".pypirc", ".git-credentials", ".ssh", ".aws", ".gnupg", ".kube", ".runpod"}
    | {"id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"}
)
"""A file or folder of such a name stays at home even if it has been committed."""
_LIKELY = re.compile(
    r"(?!.*[._-](example|sample|template|dist)\b)"
    r"(\.env([._~-].*|rc)?|.+\.env|.+\.(p12|pfx|ppk)"
    # A file of settings, or of no kind, that is named for what it guards
    r"|(.*[._-])?(secrets?|credentials?|token|passw(or)?ds?|api[._-]?keys?|kaggle)"
    r"(\.(json|ya?ml|toml|ini|cfg|conf|txt))?"
    # Where a tool keeps its login
    r"|\.(\w+pass|npmrc|s3cfg|boto|docker|azure|secrets))"
    r"(~|\.(bak|old|orig|save))?",
    re.I,
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\n)+[\w+/:, -]{20}")
_GUARDED = (
    rb"""(?i)(secret\w*|passw(or)?d|token|(api|access)_?key|\bauth)["']?[ \t]*[:=][ \t]*["']?"""
)
_ANY_LOGIN = re.compile(_GUARDED + rb"[\w+/]")
_RANDOM_LOGIN = re.compile(_GUARDED + rb"[\w+/=-]*?(?=[a-z\d]*\d)(?=[a-z\d]*[a-z])[a-z\d]{16}")
_HOLDS_SETTINGS = re.compile(r"\.?[^.]+|.*\.(json|ini|cfg|conf)")
_PART_OF_SUCH_A_NAME = re.compile(
    r"(?i)(^|/)(\.|id_)|env|secret|cred|token|pass|key|kaggle|\.p[e1fp]"
)
_LARGEST_LOGIN, _START = 2048, 1 << 14


def is_named_like_one(name: str, *, is_folder: bool = False) -> bool:
    """A folder counts only if it is hidden, since a package may well be called `token`."""
    may_count = name.startswith(".") or not is_folder
    return name in NEVER_FOR_SHARING or bool(may_count and _LIKELY.fullmatch(name))


def may_be_among(names: Iterable[str]) -> bool:
    """Whether any of many committed files needs a closer look."""
    return bool(_PART_OF_SUCH_A_NAME.search("/".join(names)))


def stays_although_committed(path: str, name: str) -> bool:
    """The user has shared it already, so a mere name is not enough, but for a few."""
    is_suspect = is_named_like_one(name) or name.endswith((".pem", ".key"))
    return name in NEVER_FOR_SHARING or (is_suspect and holds_one(path, name))


def holds_one(path: str, name: str) -> bool:
    """Whether a file has a private key, or is one of settings with a login."""
    try:
        with open(path, "rb", buffering=0) as file:
            start = file.read(_START)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if _PRIVATE_KEY.search(start):
        return True
    if is_named_like_one(name):
        return bool(_ANY_LOGIN.search(start))
    may_be_a_login = len(start) <= _LARGEST_LOGIN and _HOLDS_SETTINGS.fullmatch(name)
    return bool(may_be_a_login and _RANDOM_LOGIN.search(start))
