"""Files, locks, processes, connections, time, units and the debug log."""
