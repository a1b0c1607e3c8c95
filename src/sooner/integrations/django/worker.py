"""The app that each process of a worker loads. Importing this module sets Django up."""

import logging
import os

import django
from django.apps import apps
from django.db import connections

from sooner.integrations.django.backend import backend_named

# A connection can die between jobs. With this, Django tries it before each job's first query.
for database in connections.settings.values():
    database["CONN_HEALTH_CHECKS"] = True
if not apps.ready:
    django.setup()

# The worker tells of each job's end itself, at a rate that a log can bear.
_log = logging.getLogger("django.tasks")
_log.setLevel(_log.level or logging.WARNING)

_bridge = backend_named(os.environ.get("SOONER_DJANGO_BACKEND")).bridge
_bridge.prepare_worker()
connections.close_all()  # any that importing the project has opened

app = _bridge.app
