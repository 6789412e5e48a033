"""Speed and memory against their targets, each beside its baseline in the same run."""
