"""Empty jobs through `django.tasks`. On PostgreSQL, the store is in Django's own database."""

import subprocess
from contextlib import closing

from psycopg.conninfo import conninfo_to_dict

from benchmarks.harness.bench import Bench, Figures
from benchmarks.harness.trial import Trial
from sooner.core.records import Selection
from sooner.store import open_store

SETTINGS = """
INSTALLED_APPS = ["sooner.integrations.django"]
DATABASES = {{"default": {database!r}}}
TASKS = {{"default": {{
    "BACKEND": "sooner.integrations.django.SoonerBackend",
    "OPTIONS": {{"URL": {url!r}, "MODULES": ["shop"]}},
}}}}
"""
TASKS = """
import time
from django.db import transaction
from django.tasks import task
from benchmarks.harness import stamps

@task
def mark(number):
    stamps.mark(number)

def produce(jobs):
    mark.enqueue(0)
    for first, enqueue in (0, mark.enqueue), (jobs, transaction.atomic(mark.enqueue)):
        began = time.perf_counter()
        for number in range(first, first + jobs):
            enqueue(number)
        print(jobs / (time.perf_counter() - began))
"""


def _database(trial: Trial) -> dict[str, object]:
    if trial.engine == "sqlite":
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": "django.db"}
    options = conninfo_to_dict(trial.url)
    name = options.pop("dbname")
    return {"ENGINE": "django.db.backends.postgresql", "NAME": name, "OPTIONS": options}


def empty_jobs(bench: Bench) -> Figures:
    """Enqueue and drain through django.tasks, which needs Python 3.12."""
    jobs = bench.sized(5_000)
    with Trial(bench.servers, bench.engine, 2 * jobs) as trial:
        settings = SETTINGS.format(database=_database(trial), url=trial.url)
        (trial.folder / "settings.py").write_text(settings)
        (trial.folder / "shop.py").write_text(TASKS)
        trial.env["DJANGO_SETTINGS_MODULE"] = "settings"
        script = f"import django; django.setup(); import shop; shop.produce({jobs})"
        producer = trial.spawn(f"-c '{script}'", stdout=subprocess.PIPE)
        rates = [*map(float, producer.stdout)]
        if producer.wait():
            raise trial.failure("the producer failed")
        yield "enqueues/s", rates[0]
        yield "enqueues/s, each in atomic()", rates[1]
        trial.start_worker("-m django sooner worker")
        store = trial.enter_context(closing(open_store(trial.url)))
        yield "drain, jobs/s", trial.drain(lambda: store.jobs.count(Selection(states=("running",))))


MEASURES = (empty_jobs,)
