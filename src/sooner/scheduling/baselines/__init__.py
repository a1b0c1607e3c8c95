"""Policies to compare the learned one with."""
