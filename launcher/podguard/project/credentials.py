"""Which files look like credentials. It is a guess, and errs on the side of keeping one at home."""

from __future__ import annotations

import re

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
_LOGIN = re.compile(
    rb"""(?i)(secret\w*|password|token|api_?key|\bauth)["']?[ \t]*[:=][ \t]*["']?"""
    rb"""(?=[\w+/=-]*\d)(?=[\w+/=-]*[a-z])[\w+/=-]{20,}["',\s]"""
)
_HOLDS_SETTINGS = re.compile(r"\.?[^.]+|.*\.(json|ini|cfg|conf)")
_LARGEST_LOGIN, _START = 2048, 1 << 14


def is_named_like_one(name: str, *, is_folder: bool = False) -> bool:
    """A folder counts only if it is hidden, since a package may well be called `token`."""
    may_count = name.startswith(".") or not is_folder
    return name in NEVER_FOR_SHARING or bool(may_count and _LIKELY.fullmatch(name))


def holds_one(path: str, name: str) -> bool:
    """Whether a file has a private key, or is a short one of settings with a login."""
    try:
        with open(path, "rb", buffering=0) as file:
            start = file.read(_START)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    may_be_a_login = len(start) <= _LARGEST_LOGIN and _HOLDS_SETTINGS.fullmatch(name)
    return bool(_PRIVATE_KEY.search(start) or (may_be_a_login and _LOGIN.search(start + b"\n")))
