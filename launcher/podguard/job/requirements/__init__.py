"""Reads what a project asks to have installed, in any of its formats, and runs none of its code."""
