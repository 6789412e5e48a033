"""The user's project: which files and variables go to the pod, and how it is set up there."""
