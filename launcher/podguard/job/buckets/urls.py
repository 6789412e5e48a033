"""The values of `--input` and `--output` that name a bucket."""

from __future__ import annotations

import posixpath
import re

from podguard_entrypoint.errors import UsageError

_SCHEME = re.compile(r"([A-Za-z][\w+.-]+)://")
_S3 = re.compile(r"(?i:s3)://([\w.-]+)(?:/(.*))?", re.S | re.A)
_HINTS = {"http": "--setup can download a file", "https": "--setup can download a file"}


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text) or text.lower().startswith("s3:/"))


def output_of(text: str) -> str:
    """Return the URL without a slash at its end. Raises UsageError."""
    url = _checked("--output", text).rstrip("/")
    if {"", ".", ".."} & set(url.split("/")[2:]):
        raise UsageError(f"--output {text}: a folder in it is called '', '.' or '..'")
    return url


def input_of(text: str) -> tuple[str, str]:
    """Return the path in the job's folder, with any slash at its end, and the URL."""
    found = re.fullmatch(r"(.+?)=(\w[\w+.-]+:/.*)", text, re.S)
    if is_url(text) or not found:
        raise UsageError(f"--input takes PATH=URL, such as data=s3://bucket/folder, not {text!r}")
    path, url = posixpath.normpath(found[1]), _checked("--input", found[2])
    if path.split("/")[0] in ("", "..", "~"):
        raise UsageError(f"--input {found[1]}: the path must lie inside the job's folder")
    if found[1].endswith("/") or path == ".":
        path += "/"
    return path, url


def _checked(option: str, url: str) -> str:
    scheme = found[1].lower() if (found := _SCHEME.match(url)) else "s3"
    if scheme != "s3":
        hint = _HINTS.get(scheme) if option == "--input" else None
        hint = hint or "AWS_ENDPOINT_URL names a store other than Amazon's"
        raise UsageError(f"{option} takes s3://BUCKET/PATH, not {scheme}://; {hint}")
    if not (parts := _S3.fullmatch(url)) or not url.isprintable():
        shown = re.sub(r"//[^/]*@", "//...@", url)  # keys in a URL stay out of messages
        raise UsageError(f"{option} takes s3://BUCKET/PATH, not {shown!r}")
    return f"s3://{parts[1]}/{parts[2] or ''}"
