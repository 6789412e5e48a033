"""A run: a state machine in SQLite, which a detached supervisor drives and anyone may watch."""
