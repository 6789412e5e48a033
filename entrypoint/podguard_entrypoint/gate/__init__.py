"""Is this GPU fit for this software? Probes gather facts, rules judge them, kernels prove it."""
