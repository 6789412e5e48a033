"""The exit codes that only the launcher has. Those of a verdict are in the entrypoint's report."""

EXIT_NO_POD, EXIT_LIMIT, EXIT_PROVIDER, EXIT_NOT_GONE = 85, 86, 87, 88
