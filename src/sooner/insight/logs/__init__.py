"""Reading waits from logs."""
