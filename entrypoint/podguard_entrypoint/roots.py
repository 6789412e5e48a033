"""The root certificates that we bring, since an image, or Python on macOS, may have none."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
from pathlib import Path
from typing import Any

FILE = "roots.pem"
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.S)


def read() -> bytes:
    """Return those that were packed with this package, else certifi's, else none."""
    loader: Any = __spec__.loader  # which also reads inside a zip file
    with contextlib.suppress(OSError):
        return bytes(loader.get_data(os.path.join(os.path.dirname(__file__), FILE)))
    for module in ("certifi", "pip._vendor.certifi"):
        with contextlib.suppress(ImportError, OSError):
            bundle = Path(importlib.import_module(module).where()).read_bytes()
            return b"\n".join(_CERTIFICATE.findall(bundle))
    return b""
