"""Tying jobs to a caller's transaction on a database that is not the store's."""
