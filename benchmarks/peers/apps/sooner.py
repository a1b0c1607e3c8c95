"""Sooner, with its defaults. `--against` runs this on other versions too."""

import sooner
from benchmarks.harness.stamps import amark, mark, nap, span
from benchmarks.peers.apps import SHOP_TASKS, TENANTS, URL

app = sooner.App(URL)
app.task(name="mark")(mark)
app.task(name="amark")(amark)
app.task(name="span")(span)
if TENANTS:
    each = app.limit("each", concurrency=2, rate="10/s", per_tenant=True)
    app.task(name="limited", tenant=lambda number: number, limits=[each])(mark)
for name in SHOP_TASKS:
    app.task(name=name, size=lambda number, seconds, size: size)(nap)

enqueue = {name: task.enqueue for name, task in app.tasks.items()}
aenqueue = {name: task.aenqueue for name, task in app.tasks.items()}
enqueue_many = {name: task.enqueue_many for name, task in app.tasks.items()}


def unsettled() -> int:
    return len(app.store.jobs.running_queues())
