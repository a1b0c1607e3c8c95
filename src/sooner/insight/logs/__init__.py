"""Reads waits from logs."""
