"""Forecasts when jobs will start, by simulating the scheduling policy on the waiting jobs."""
