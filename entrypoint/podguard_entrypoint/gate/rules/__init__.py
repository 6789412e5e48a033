"""Judges facts. Nothing here does I/O, beyond looking up the tables."""
