"""Sooner: a job queue that runs short jobs first, under a bound on every wait."""
