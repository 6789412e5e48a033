"""Which offer to rent next, and when to stop renting. Nothing here does I/O."""
