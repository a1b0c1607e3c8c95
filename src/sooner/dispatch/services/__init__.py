"""A worker's background work."""
