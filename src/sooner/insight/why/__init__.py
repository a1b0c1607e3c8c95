"""Why one job waits, or waited."""
