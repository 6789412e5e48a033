"""Adds the gate and a node affinity to Kubernetes manifests. It talks to no cluster."""
