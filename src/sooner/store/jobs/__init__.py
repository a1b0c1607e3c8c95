"""A job's state transitions, from its enqueue to its end."""
