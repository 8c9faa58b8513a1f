"""The load that a run puts on the cluster."""
