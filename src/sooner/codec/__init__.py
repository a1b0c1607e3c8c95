"""Arguments and results as JSON, typed by their annotations."""
