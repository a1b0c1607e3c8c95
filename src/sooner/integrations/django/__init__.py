"""Sooner as a backend for `django.tasks`."""

from sooner.integrations.django.backend import SoonerBackend
from sooner.integrations.django.limits import limit
from sooner.integrations.django.options import task_options

__all__ = ["SoonerBackend", "limit", "task_options"]
