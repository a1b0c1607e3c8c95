"""The entry in INSTALLED_APPS, which brings `manage.py sooner`. It has no models."""

from django.apps import AppConfig


class SoonerConfig(AppConfig):
    name = "sooner.integrations.django"
    label = "sooner"
