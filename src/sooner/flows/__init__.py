"""Flows: jobs whose steps and waits are journalled, so that a resume sees what it saw before."""
