"""Times enqueueing and draining empty jobs through `django.tasks`, beside plain Sooner.

    python benchmarks/django_backend.py [--jobs N] [--url postgresql://...]

Without --url, Django's database and the store are SQLite files. With it, both are in that
database, where the benchmark makes a schema for each run and drops it.
"""

import argparse
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import django
import psycopg
from django.db import transaction
from django.tasks import default_task_backend
from psycopg.conninfo import conninfo_to_dict

from sooner import App
from sooner.core.records import Selection

SETTINGS = """
INSTALLED_APPS = ["sooner.integrations.django"]
DATABASES = {{"default": {database!r}}}
TASKS = {{"default": {{
    "BACKEND": "sooner.integrations.django.SoonerBackend",
    "OPTIONS": {{"URL": {url!r}, "MODULES": ["with_django"]}},
}}}}
"""
PLAIN = "import sooner\napp = sooner.App({url!r})\ntask = app.task\n"
WITH_DJANGO = "from django.tasks import task\n"
TASKS = """
@task
def sync(number): ...
@task
async def asynchronous(number): ...
"""
WORKERS = {
    "plain": ["sooner", "worker", "plain:app", "--burst"],
    "with_django": ["django", "sooner", "worker", "--burst"],
}


@contextmanager
def places(server: str | None, folder: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield Django's database and the store's URL."""
    if server is None:
        yield {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}, str(folder / "sooner.db")
        return
    schema = f"benchmark_{secrets.token_hex(4)}"
    database = {"ENGINE": "django.db.backends.postgresql", "OPTIONS": conninfo_to_dict(server)}
    database["NAME"] = database["OPTIONS"].pop("dbname")
    try:
        yield database, f"{server}{'&' if '?' in server else '?'}schema={schema}"
    finally:
        with psycopg.connect(server, autocommit=True) as connection:
            connection.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE")


def rate(name: str, jobs: int, call: Callable[[int], object]) -> None:
    call(0)
    began = time.perf_counter()
    for number in range(1, jobs):
        call(number)
    print(f"{name:46} {(jobs - 1) / (time.perf_counter() - began):9,.0f} a second")


def run_worker(module: str) -> None:
    subprocess.run([sys.executable, "-m", *WORKERS[module]], check=True, capture_output=True)


def drain(name: str, app: App, jobs: int) -> None:
    """Time from the first job's start to the last one's end, so without the worker's start-up."""
    run_worker(name.split(".")[0])
    done = app.store.jobs.find(Selection(states=("succeeded",), task=name), limit=jobs)
    assert len(done) == jobs
    seconds = max(job.finished_at for job in done) - min(job.started_at for job in done)
    print(f"{f'{name}: drain':46} {jobs / seconds:9,.0f} a second")


def measure(module: str, app: App, jobs: int) -> None:
    tasks = import_module(module)
    for kind in ("sync", "asynchronous"):
        name, task = f"{module}.{kind}", getattr(tasks, kind)
        rate(f"{name}: enqueue", jobs, task.enqueue)
        drain(name, app, jobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--url")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, places(options.url, Path(name)) as (database, url):
        os.chdir(name)
        sys.path.insert(0, name)
        Path("settings.py").write_text(SETTINGS.format(database=database, url=url))
        Path("plain.py").write_text(PLAIN.format(url=url) + TASKS)
        Path("with_django.py").write_text(WITH_DJANGO + TASKS)
        os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
        django.setup()

        measure("plain", import_module("plain").app, options.jobs)
        measure("with_django", default_task_backend.app, options.jobs)
        task = import_module("with_django").sync
        result = task.enqueue(0)
        run_worker("with_django")
        rate("with_django.sync: refresh a result", options.jobs, lambda _: result.refresh())
        atomically = transaction.atomic(task.enqueue)
        rate("with_django.sync: enqueue, each in atomic()", options.jobs, atomically)


if __name__ == "__main__":
    main()
