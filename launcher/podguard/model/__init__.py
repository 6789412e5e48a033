"""What is stored of a run: all that any process needs to resume it."""
