"""Rents, finds, stops and deletes pods. Nothing here knows of jobs or their results."""
