"""Finds out at home what a job will install in its pod, and runs no package's code to do so."""
