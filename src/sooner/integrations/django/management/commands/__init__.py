"""The commands that Sooner adds to manage.py."""
