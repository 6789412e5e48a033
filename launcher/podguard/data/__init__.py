"""Facts that age and that only the launcher needs."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any


@cache
def load(name: str) -> Any:
    return json.loads(Path(__file__).with_name(f"{name}.json").read_bytes())
