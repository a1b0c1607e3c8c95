"""`size="auto"`: learning which arguments predict a job's run time."""
