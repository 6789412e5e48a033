"""Takes a run from its plan to its end. A detached supervisor drives it, and anyone may watch."""
