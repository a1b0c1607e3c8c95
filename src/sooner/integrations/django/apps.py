"""The entry in INSTALLED_APPS, which brings `manage.py sooner`. It has no models."""

import sys

from django.apps import AppConfig

from sooner.support.signals import obey_term_as_init

if sys.argv[1:2] == ["sooner"]:  # Django imports the project's models before it runs the command.
    obey_term_as_init()


class SoonerConfig(AppConfig):
    name = "sooner.integrations.django"
    label = "sooner"
