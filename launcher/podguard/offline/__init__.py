"""Answers about builds and logs that need neither a GPU nor a pod."""
