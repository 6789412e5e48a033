"""Files, locks, processes, connections and time. Nothing here knows about GPUs or runs."""
