"""Runs real kernels in a child process and compares their results with the CPU's."""
