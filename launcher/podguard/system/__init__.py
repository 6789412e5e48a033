"""Files, locks, processes, connections, time and units. Nothing here knows about GPUs or runs."""
