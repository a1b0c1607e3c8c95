"""The temporary store, workers and tasks that a replay runs on."""
