"""A real Django project in a temporary folder. Django's settings are global, so it is only ever
run in other processes."""

import os
import secrets
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import psycopg

from tests.integrations.django import fork_server
from tests.project import Worker
from tests.servers import wait_for

EXAMPLE = Path(__file__).parents[3] / "examples" / "django"
BACKEND = "sooner.integrations.django.SoonerBackend"

PRELUDE = """\
import asyncio, datetime, os, time
import django
os.environ["DJANGO_SETTINGS_MODULE"] = "mysite.settings"
django.setup()
from django.db import connection, transaction
from django.tasks import default_task_backend as backend
from django.tasks.exceptions import *
from django.utils import timezone
from shop.models import Order
from lab.tasks import *
from lab.tools import *
"""


def postgres_database(server, **settings):
    name = f"site_{secrets.token_hex(6)}"
    with psycopg.connect(server.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    place = {"HOST": "127.0.0.1", "PORT": server.port, "USER": "postgres", "NAME": name}
    return {"ENGINE": "django.db.backends.postgresql", "OPTIONS": {}, **place, **settings}


class Site:
    """The example project, with the app `lab` added."""

    def __init__(self, folder, *, database=None, options=None, extra="", migrate=True):
        self.folder = folder
        self.workers = []
        # Without bytecode, each of the many short processes would compile Django afresh.
        dropped = ("SOONER_URL", "PYTHONDONTWRITEBYTECODE")
        self.env = {key: value for key, value in os.environ.items() if key not in dropped}
        leftovers = shutil.ignore_patterns("*.sqlite3", "sooner.db*", "__pycache__")
        shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True, ignore=leftovers)
        shutil.copytree(Path(__file__).with_name("lab"), folder / "lab")
        self.add_settings(f"""
            INSTALLED_APPS += ["lab"]
            ALLOWED_HOSTS += ["testserver"]
            DATABASES["default"].update({database or {}!r})
            TASKS["default"].update(QUEUES=["default", "mail"], OPTIONS={options or {}!r})
        """)
        self.add_settings(extra)
        if migrate:
            fork_server.run(folder, self.env, "manage.py", "migrate", "--skip-checks")

    def add_settings(self, source):
        with (self.folder / "mysite" / "settings.py").open("a") as file:
            file.write(textwrap.dedent(source) + "\n")

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))

    def run(self, source):
        """Run a script, whose assertions are the test's, and return what it printed."""
        self.write("script.py", PRELUDE + textwrap.dedent(source))
        return fork_server.run(self.folder, self.env, "script.py")

    def manage(self, *arguments, check=True, cwd=None):
        command = [sys.executable, self.folder / "manage.py", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=cwd or self.folder, env=self.env, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def worker(self, *options):
        command = [sys.executable, "manage.py", "sooner", "worker", *options]
        log = self.folder / f"worker-{len(self.workers)}.log"
        self.workers.append(worker := Worker(command, log, cwd=self.folder, env=self.env))
        wait_for(lambda: "slot(s)" in worker.log or worker.poll() is not None)
        assert not worker.poll(), worker.log
        return worker

    def drain(self, *options):
        worker = self.worker("--burst", *options)
        assert worker.wait(90) == 0, worker.log
        return worker.log

    def close(self):
        for worker in self.workers:
            worker.destroy()
            print(worker.log[-5000:])  # shown if a test failed
