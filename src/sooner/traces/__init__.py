"""Recorded or generated workloads: reading, simulating and replaying them."""
