"""The tasks of a Celery app, recorded as jobs that Sooner reads and never runs."""
