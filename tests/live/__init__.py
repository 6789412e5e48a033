"""Tries, on one cheap pod, what podguard assumes of a provider without its documentation's word.

`python -m tests.live` uses the same settings as `podguard run`, and spends at most 50 cents.
"""
