"""Inputs from a bucket, and results and checkpoints to one, without the launcher in between.

The agent decides what is to move. A child process moves it, with a library that lies in podguard's
own folder.
"""
