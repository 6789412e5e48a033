"""The services that a world answers as."""
