"""The app that each process of a worker loads. Importing this module sets Django up."""

import logging
import os
from importlib import import_module

import django
from django.apps import apps
from django.db import connections

from sooner.integrations.django.backend import backend_named
from sooner.integrations.django.discovery import import_task_modules

# A connection can die between jobs. With this, Django tries it before each job's first query.
for database in connections.settings.values():
    database["CONN_HEALTH_CHECKS"] = True
if not apps.ready:
    django.setup()

# Django would log a line for every job. The worker has its own log, which limits its rate.
_log = logging.getLogger("django.tasks")
_log.setLevel(_log.level or logging.WARNING)

_bridge = backend_named(os.environ.get("SOONER_DJANGO_BACKEND")).bridge
import_task_modules(_bridge.config.modules)
# The supervisor lists the task modules, as some are imported only by the system checks that it ran.
for name in os.environ.get("SOONER_DJANGO_MODULES", "").split():
    import_module(name)
_bridge.prepare_worker()
connections.close_all()  # any that importing the project has opened

app = _bridge.app
