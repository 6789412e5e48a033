"""Typed messages between the launcher and the agent. Neither end's code is imported here."""
