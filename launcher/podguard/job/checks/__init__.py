"""Looks at home for what would make a job fail in its first minute on the meter."""
