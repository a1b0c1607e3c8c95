"""`manage.py sooner`: the `sooner` command, on the project's tasks and store."""

import argparse
import os
from typing import Any

import click
from django.core.exceptions import ImproperlyConfigured
from django.core.management import BaseCommand, CommandError, CommandParser

from sooner import cli
from sooner.errors import SoonerError
from sooner.integrations.django.backend import APP, SoonerBackend, backend_named
from sooner.support.text import printable

NAME = "manage.py sooner"


class Command(BaseCommand):
    help = "Runs Sooner's worker, or another of its commands, on this project's store."
    requires_system_checks = ()  # the commands must work even when the project's checks fail

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--backend", help="The entry of TASKS to use, if there are several.")
        parser.add_argument(
            "line",
            nargs=argparse.REMAINDER,
            metavar="COMMAND ...",
            help=f"One of {', '.join(cli.COMMANDS)}. Each takes --help.",
        )

    def handle(self, *, line: list[str], backend: str | None, **options: Any) -> None:
        # These options may also follow the command. Django has already acted on --settings and
        # --pythonpath, so they are only removed.
        late = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for option in ("--backend", "--settings", "--pythonpath"):
            late.add_argument(option)
        given, line = late.parse_known_args(line)
        try:
            chosen = backend_named(given.backend or backend)
            if line[:1] == ["worker"]:
                self._worker(chosen).main(line[1:], f"{NAME} worker")
            else:
                os.environ["SOONER_URL"] = chosen.bridge.url
                os.environ["SOONER_WORKER_COMMAND"] = f"{NAME} worker"
                cli.main.main(line, NAME)
        except (ImproperlyConfigured, SoonerError) as error:
            raise CommandError(printable(str(error), lines=True)) from error
        except SystemExit as end:
            if end.code:
                raise

    def _worker(self, backend: SoonerBackend) -> click.Command:
        """Return the `sooner worker` command without `app` and `url`, which settings supply."""
        from sooner.cli.worker import worker

        def run(**options: Any) -> None:
            assert worker.callback is not None
            self.check()
            if not (tasks := backend.bridge.discover()):
                raise CommandError(
                    "this project has no tasks: define them in an installed app's tasks.py,"
                    f" or name their modules in TASKS[{backend.alias!r}]['OPTIONS']['MODULES']"
                )
            if backend.queues and (unknown := set(options["queues"]) - backend.queues):
                raise CommandError(
                    f"there is no queue {unknown.pop()!r} in TASKS[{backend.alias!r}]['QUEUES']:"
                    f" choose from {', '.join(sorted(backend.queues))}"
                )
            os.environ["SOONER_DJANGO_BACKEND"] = backend.alias  # for the worker's processes
            modules = dict.fromkeys(task.func.__module__ for task in tasks)
            os.environ["SOONER_DJANGO_MODULES"] = " ".join(modules)
            worker.callback(app=f"{APP}.worker:app", url=None, **options)

        kept = [each for each in worker.params if each.name not in ("app", "url")]
        return click.Command("worker", params=kept, callback=run, help="Run this project's jobs.")
