"""Scripts that run in a server's own Python environment, which need not have hotseat installed."""
