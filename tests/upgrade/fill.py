"""Run by Sooner 0.1 in the project's folder: leave some of everything in the store, and list it."""

import json
import time

import msgspec
from shop import app, echo, gather, metered, paused
from sooner.scheduling.kind import Kind
from sooner.store.exchange import Order
from sooner.store.recorded import Recorded
from sooner.store.records import Failure, Limit, Line, Outcome, Selection, WorkerSpec
from sooner.store.sightings import Run, Shift, Sighting
from starlette.testclient import TestClient

from sooner.scheduling.estimator import History
from sooner.store import kinds
from sooner.web import Site

store, now = app.store, time.time()
worker = store.workers.register(WorkerSpec("gone:1"), 0)
BOOM = Failure("ValueError", "boom", "Traceback: café").to_json()


def add(id, task=echo, **options):
    return task.using(id=id, **options).enqueue(id)


def lines():
    return [Line(record.id, 1) for record in store.kinds.read()]


def start(id):
    add(id)
    [claim] = store.exchange.claim(Order(worker, lines())).claims
    return claim


def end(claim, ending, **fields):
    store.exchange.settle([Outcome(claim.seq, claim.token, ending, now, now + 1, **fields)])


end(start("succeeded"), "succeeded", result='"kept"')
end(start("failed"), "failed", error=BOOM)
end(start("backing off"), "failed", error=BOOM, retry_in=0.001)
add("cancelled").cancel()
add("doomed", after=["failed"])
add("expired", expires=0.001)
time.sleep(0.01)
store.upkeep.expire()
start("abandoned")
add("rated", metered)
store.exchange.claim(Order(worker, limited={metered.name: (Limit(rate=100), lines())}))

add("ready", priority=7, label="acme")
add("later", delay=3600)
add("parent")
add("child", gather, after=["succeeded", "parent"])
add("grandchild", gather, after=["child"])
add("cleanup", after=["failed"], even_if_failed=True)
add("survivor", coalesce="key", label="first")
add("duplicate", coalesce="key", label="second", priority=5)
add("paused task", paused)
add("paused queue", queue="closed")
app.pause(task=paused.name)
app.pause(queue="closed")
store.upkeep.mark("cron shop.yearly")

learned = Kind("default", 0, echo.name, "learned")
lessons = msgspec.convert(json.loads(input()), History)
store.kinds.teach({store.kinds.ids({learned})[0][learned]: lessons})

celery, shift = Kind("celery", 0, "celery:send", ""), Shift("celery@host", int(now))
Recorded(store).record(
    [
        Sighting("celery:waiting", celery, now, Run(now)),
        Sighting("celery:running", celery, now, Run(now, now), shift),
        Sighting("celery:done", celery, now, Run(now, now, now + 1, None, "succeeded"), shift),
    ]
)

with TestClient(Site(app, token="t" * 32), headers={"Authorization": "Bearer " + "t" * 32}) as api:
    api.post("/v1/jobs", json={"task": "remote", "queue": "http", "id": "pulled"})
    [pulled] = api.post("/v1/pull", json={"queues": ["http"], "lease": 3600, "wait": 30}).json()

kinds.MAX_KINDS = 0
add("no room for its label", label="late")

with store.db.session() as session:
    own_labels = session.column("SELECT id FROM sooner.job WHERE label IS NOT NULL ORDER BY id")
    tables = {
        table: sorted(session.query(f"SELECT * FROM sooner.{table}"), key=repr)
        for table in ("attempt", "dependency", "hold", "mark")
    }
jobs = {job.id: job for job in store.jobs.find(Selection(), limit=100)}
listing = {"jobs": jobs, "tables": tables, "own_labels": own_labels, "token": pulled["token"]}
print(msgspec.json.encode(listing).decode())
