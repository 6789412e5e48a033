"""Being a container's first process: starting its command, and ending its pod."""
