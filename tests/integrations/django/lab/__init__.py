"""A Django app that is copied into each site under test."""
