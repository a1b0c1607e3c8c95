"""Sooner as a backend for `django.tasks`."""

from sooner.integrations.django.backend import SoonerBackend, limit, task_options

__all__ = ["SoonerBackend", "limit", "task_options"]
