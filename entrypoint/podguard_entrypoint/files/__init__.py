"""Moves files between this machine, a pod and a bucket: one `Tree`, and one `sync`."""
