"""Each verdict and each cause, brought about on a live queue with a real worker."""

import json
import time

import msgspec
import pytest

from sooner import waits
from tests.insight.report.captures import write
from tests.servers import wait_for

TASKS = """
@app.task
def nap(seconds: float):
    time.sleep(seconds)

@app.task
def block(name: str):
    note(name)
    until(name)

@app.task(backoff=3600)
def flaky():
    raise OSError("no disk")

@app.task
def postpone():
    raise sooner.Defer(3600)

@app.task(backoff=0.2)
def stumble(name: str):
    tries = len(list(HERE.glob(f"{name}.*.try")))
    (HERE / f"{name}.{tries}.try").touch()
    if tries < 2:
        raise [OSError("no disk"), sooner.Defer(3600)][tries]

@app.task(concurrency=1)
def solo():
    until("solo")

@app.task(rate="1/h")
def rare():
    pass

@app.gate("gated")
def is_open():
    return (HERE / "gate.allowed").exists()
"""
JOBS = 24  # enough for a verdict
A_WHILE = 0.8  # more than a worker's clock lags the store's
HOUR = 3600.0
TIMES = {
    "job": "enqueued_at due_at ready_at started_at finished_at",
    "attempt": "ready_at started_at finished_at",
    "worker_session": "started_at",
    "hold": "since until",
}


def now(shop):
    with shop.app.store.db.session() as session:
        return session.now()


def insert_an_hour(store, log, at):
    """Move all that came before `at` into the past, so that a stall is nothing beside the wait."""
    with store.db.session() as session:
        for table, columns in TIMES.items():
            for name in columns.split():
                sql = f"UPDATE sooner.{table} SET {name} = {name} - :hour WHERE {name} < :at"
                session.query(sql, hour=HOUR, at=at)
    events = [json.loads(line) for line in log.read_text().splitlines() if '"run_seconds"' in line]
    for event in events:
        if event["started_at"] < at <= event["started_at"] + event["run_seconds"]:
            event["run_seconds"] += HOUR
        for name in ("enqueued_at", "ready_at", "started_at"):
            event[name] -= HOUR * (event[name] < at)
    write(log, events)


def quiet(project, shop):
    """Each situation returns its jobs, and a moment at which it held them all up."""
    return [shop.nap.enqueue(0) for _ in range(JOBS)], None


def put_off(project, shop):
    jobs = [shop.stumble.enqueue(name) for name in "abc"]
    wait_for(lambda: all((job.refresh().attempts, job.state) == (2, "scheduled") for job in jobs))
    moment = now(shop)
    while shop.app.store.maintenance.fast_forward() is not None:
        shop.app.store.maintenance.promote()
    return jobs, moment


def backlog(project, shop, priority=0):
    jobs = [shop.block.using(priority=priority).enqueue("slot")]
    wait_for(lambda: project.notes("slot"))
    jobs += shop.nap.enqueue_many([(0.005,)] * JOBS)
    moment = now(shop)
    time.sleep(A_WHILE)
    project.allow("slot")
    return jobs, moment


def overtaken(project, shop):
    return backlog(project, shop, priority=10)


def gated(project, shop):
    jobs = shop.nap.using(queue="gated").enqueue_many([(0,)] * JOBS)
    moment = now(shop)
    time.sleep(A_WHILE)
    project.allow("gate")
    return jobs, moment


@pytest.mark.parametrize(
    ("verdict", "situation", "floor", "words"),
    [
        ("none", quiet, 10, "within the pick-up floor"),  # for a busy test machine
        ("deferred", put_off, None, "3 of 3 jobs were put off"),
        ("saturated", backlog, None, "this lane's own work"),
        ("starved", overtaken, None, "shop.block in lane 10"),
        ("held", gated, None, "gate closed"),
    ],
    ids=["none", "deferred", "saturated", "starved", "held"],
)
def test_the_store_and_the_log_give_a_situation_its_verdict(
    project, verdict, situation, floor, words
):
    shop = project.tasks(TASKS)
    worker = project.worker("--slots", 1, "--log-format", "json")
    shop.nap.using(priority=20).enqueue(0.005).result(60)
    jobs, moment = situation(project, shop)
    for job in jobs:
        job.result(60)
    worker.terminate()
    assert worker.wait(60) == 0
    log = project.folder / "worker-0.log"
    if moment:
        insert_an_hour(shop.app.store, log, moment)

    stored = waits.report(shop.app.store, floor=floor)
    logged = waits.report_logs([log], floor=floor)
    lane = stored.by_lane[-1]
    assert (lane.lane, lane.verdict, logged.by_lane[-1].verdict) == ("0", verdict, verdict)
    assert words in lane.evidence
    assert sum(lane.causes.values()) >= lane.wait.max - 1e-4
    assert figures(logged) == pytest.approx(figures(stored), abs=1e-5)


def figures(report):
    rows = (*report.by_queue, *sorted(report.by_task, key=lambda row: row.task), *report.by_lane)
    spreads = [spread for row in rows for spread in (row.wait, row.never_deferred, row.run)]
    counts = [count for row in rows for count in (row.n, row.deferred)]
    return counts + [value for spread in spreads for value in msgspec.structs.astuple(spread)]


def explained(job, cause):
    """Wait for the cause, as a worker takes a moment to act on a job and to record a hold."""
    found = wait_for(lambda: (found := job.why()).cause == cause and found)
    assert sum(found.causes.values()) == pytest.approx(found.wait, abs=1e-4)
    assert max(map(len, str(found).splitlines())) <= 80
    return found


def test_a_waiting_job_names_its_cause(project):
    shop = project.tasks(TASKS)
    first = shop.nap.enqueue(0)
    assert "no worker is running" in explained(first, "no_worker").summary
    project.worker("--slots", 3, "--reserve", 2)
    first.result(60)

    delayed = shop.nap.using(delay=3600).enqueue(0)
    assert explained(delayed, "scheduled").estimated_start == pytest.approx(
        time.time() + 3600, abs=120
    )
    child = shop.nap.using(after=[delayed]).enqueue(0)
    assert explained(child, "dependency").waiting_for == {delayed.id: "scheduled"}
    failing = explained(shop.flaky.enqueue(), "backoff")
    assert (failing.timeline[0].error, failing.predicted) == ("OSError: no disk", None)
    explained(shop.postpone.enqueue(), "defer")
    explained(shop.nap.using(queue="gated").enqueue(0), "gate")
    explained(shop.rare.enqueue_many([(), ()])[1], "limit")
    explained(shop.solo.enqueue_many([(), ()])[1], "limit")
    sweeps = shop.block.using(priority=-1).enqueue_many([("sweep",), ("sweep",)])
    explained(sweeps[1], "reserved")
    assert "has been running" in explained(sweeps[0], None).summary

    unknown = shop.app.task(name="shop.newer")(lambda: None).enqueue()
    assert "knows the task shop.newer" in explained(unknown, "no_worker").summary

    shop.app.pause(queue="mail")
    survivor, folded = (shop.nap.using(queue="mail", coalesce="k").enqueue(0) for _ in range(2))
    assert explained(survivor, "paused").folds == 1
    assert explained(folded, "paused").folded_into == survivor.id
    assert "sooner jobs resume --queue mail" in survivor.why().summary
    project.sooner("jobs", "resume", "--queue", "mail")
    folded.result(60)
    told = json.loads(project.sooner("why", folded.id, "--json").stdout)
    assert (told["state"], told["cause"]) == ("succeeded", None)
    assert told["causes"]["paused"] > 0


def test_a_queued_job_is_told_what_is_ahead_and_later_what_was(project):
    shop = project.tasks(TASKS)
    project.worker("--slots", 1)
    taught = shop.nap.enqueue(0.02)
    taught.result(60)
    shop.block.enqueue("slot")
    wait_for(lambda: project.notes("slot"))
    last = shop.nap.enqueue_many([(0.02,)] * 10)[-1]
    wait_for(lambda: last.why().predicted)  # the worker has shared what it learned

    found = explained(last, "queued")
    [ahead] = found.ahead
    assert (ahead.task, ahead.jobs, found.behind[0].task) == ("shop.nap", 9, "shop.block")
    assert ahead.seconds == pytest.approx(9 * taught.why().run, rel=0.1)
    assert found.forecast.status == "unknown"  # no job of shop.block has ever ended

    project.allow("slot")
    last.result(60)
    after = last.why()
    assert after.causes["queued"] >= found.causes["queued"] + 9 * 0.02
    assert {each.task for each in after.behind} == {"shop.block", "shop.nap"}
    assert after.run >= 0.02
    assert after.predicted >= 0.02


def test_a_job_that_nothing_blocked_was_never_deferred(project):
    shop = project.tasks(TASKS)
    parent = shop.nap.enqueue(0)
    project.drain()
    shop.nap.using(after=[parent]).enqueue(0)
    shop.nap.using(coalesce="key").enqueue(0)
    [lane] = waits.report(shop.app.store).by_lane
    assert (lane.n, lane.deferred) == (3, 0)
