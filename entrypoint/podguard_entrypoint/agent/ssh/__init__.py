"""The pod's side of `podguard ssh`: OpenSSH's own server, on a socket pair in place of a port."""
