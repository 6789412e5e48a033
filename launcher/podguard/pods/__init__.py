"""Rents, finds, stops and deletes pods, and talks to their agents. Nothing here decides a run."""
