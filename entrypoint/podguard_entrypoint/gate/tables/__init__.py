"""Look-ups in the data files, which hold every fact that ages."""

from __future__ import annotations

import json
import os
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=None)
def load(name: str) -> Any:
    """Return `NAME.json`. Going through the module's loader also works inside a zip file."""
    loader: Any = __spec__.loader
    return json.loads(loader.get_data(os.path.join(os.path.dirname(__file__), f"{name}.json")))
