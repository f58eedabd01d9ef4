"""Leases as their holders see them: options, waiting, yielding, and the lease of the current context."""
