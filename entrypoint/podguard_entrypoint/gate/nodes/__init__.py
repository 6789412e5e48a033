"""The gate for a job on several nodes: each is checked, and then the way between them."""
