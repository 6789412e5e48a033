"""Puts the simulated card under every Python that has this folder on its path."""

import simcard

simcard.install()
