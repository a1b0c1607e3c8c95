"""`size="auto"`: learning which arguments foretell a job's run time."""
