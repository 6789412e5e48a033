"""Buckets as seen from home: their URLs, the keys to them, and the proof that they work."""
