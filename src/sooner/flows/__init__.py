"""Flows: jobs that store the outcomes of their steps and waits, to replay them on a resume."""
