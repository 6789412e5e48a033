"""As much of `nvidia-smi` as scripts use to say which GPU they run on."""

from __future__ import annotations

import sys

from . import settings
from .limits import NotSimulatedError


def main() -> None:
    card, words = settings(), " ".join(sys.argv[1:]).replace("--query-gpu ", "--query-gpu=").split()
    query = next((word.partition("=")[2] for word in words if word.startswith("--query-gpu=")), "")
    unit = "" if any("nounits" in word for word in words) else " MiB"
    if words and not query and words[0] not in ("-L", "--list-gpus"):
        sys.exit(str(NotSimulatedError(f"nvidia-smi {' '.join(words)}")))
    if query and not any("noheader" in word for word in words):
        print(query.replace(",", ", "))
    for index in range(card["count"]):
        memory = f"{card['vram_gb'] * 1024}{unit}"
        facts = {
            **dict.fromkeys(("name", "gpu_name"), card["name"]),
            **dict.fromkeys(("memory.total", "memory.free"), memory),
            "index": str(index),
            "memory.used": f"0{unit}",
            "compute_cap": f"{card['sm'] // 10}.{card['sm'] % 10}",
            "driver_version": card.get("driver") or "[N/A]",
        }
        row = ", ".join(facts.get(name, "[N/A]") for name in query.split(","))
        print(row if query else f"GPU {index}: {card['name']} (simulated)")
