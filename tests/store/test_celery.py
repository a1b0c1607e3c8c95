"""Recorded jobs in the store, on both engines."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import permutations

import pytest
from msgspec.structs import replace

from sooner.core.kinds import Kind
from sooner.core.records import NewJob, Retention, Selection, WorkerSpec
from sooner.insight.report.stored import read_store
from sooner.insight.status import status
from sooner.store import database_at, open_store
from sooner.store.celery import records, traffic, upkeep
from sooner.store.celery.events import MAX_ATTEMPTS, TaskDelivery, TaskEvent, merged
from sooner.store.fleet.workers import ExternalWorker
from sooner.store.migrate import MIGRATIONS
from sooner.waits import report, why

KIND = Kind("q", 0, "celery:shop.work")
WORKER = ExternalWorker("celery", 1, 1000.0)
SPEC = WorkerSpec("celery@host", ("q",), (KIND.task,), 2, policy="celery:shadow")


def reported(name, ready, start=None, end=None, ending=None, worker=WORKER):
    delivery = TaskDelivery(ready, start, end, worker.id if start else None, ending)
    return TaskEvent(f"celery:{name}", KIND, ready, delivery)


def test_events_give_one_history_in_every_order():
    first, second = (
        TaskDelivery(10, 11, 12, 1, "failed"),
        TaskDelivery(11.9, 13, 14, 2, "succeeded"),
    )
    told = [
        TaskDelivery(10),
        TaskDelivery(10, 11, worker=1),
        first,
        TaskDelivery(11.9),
        TaskDelivery(11.9, 13, worker=2),
        second,
    ]
    for order in permutations(told):
        runs = []
        for run in order + order:
            runs = merged(runs, run)
        assert runs == [first, second]


def test_a_second_delivery_of_a_message_is_another_attempt():
    runs = merged([TaskDelivery(10, 11, worker=1)], TaskDelivery(10, 11.2, 12, 1, "succeeded"))
    assert [run.ending for run in runs] == ["lost", "succeeded"]


def test_a_task_that_retries_for_ever_keeps_its_latest_attempts():
    runs = []
    for at in range(1, 3 * MAX_ATTEMPTS):
        runs = merged(runs, TaskDelivery(at, at + 0.1, at + 0.2, 1, "deferred"))
    assert (len(runs), runs[-1].ready_at) == (MAX_ATTEMPTS, at)


def test_events_that_come_late_and_twice_are_merged_in_the_store(store):
    t = time.time() - 100
    told = [
        reported("a", t + 2, t + 3, t + 4, "succeeded"),
        reported("a", t, t + 1),
        reported("a", t + 2),
        reported("a", t, t + 1, t + 2.1, "failed"),
        reported("a", t),
    ]
    for event in told + told:
        records.record(store.db, [event])
    records.record(store.db, [reported("b", t)])
    store.workers.register(SPEC, 60, WORKER)
    job = store.jobs.get("celery:a")
    assert (job.state, job.attempt) == ("succeeded", 2)
    assert job.enqueued_at == pytest.approx(t, abs=1e-4)
    assert [attempt.ending for attempt in store.jobs.attempts(job.id)] == ["failed"]
    ledger = read_store(store)
    assert (len(ledger.attempts.job), len(ledger.workers), ledger.horizon) == (3, 1, 0)


def test_no_worker_or_operator_can_take_a_recorded_job(project, store):
    t = time.time() - 100
    records.record(
        store.db,
        [reported("ready", t), reported("running", t, t), reported("failed", t, t, t, "failed")],
    )
    before = store.jobs.counts()
    assert (store.leases.in_use()[0], store.leases.rescue([], time.time())) == ([], 0)
    assert store.control.retry(Selection()) == store.control.cancel(Selection()) == 0
    shop = project.tasks("""
        @app.task(queue="q")
        def work(): ...
    """)
    shop.work.enqueue()
    assert "celery:" not in project.drain()
    assert store.jobs.counts() == {**before, "succeeded": 1}


def test_pruning_takes_old_recorded_jobs_in_any_state_and_none_of_sooners_own(store):
    store.enqueue([NewJob(name, Kind("q", 0, "own"), "{}") for name in ("own", "celery:taken")])
    store.control.cancel(Selection(ids=("own",)))
    old, now = time.time() - 1000, time.time()
    endings = ("succeeded", "failed", "cancelled", "expired")
    records.record(store.db, [reported(ending, old, old, old, ending) for ending in endings])
    records.record(
        store.db, [reported("failed", old - 1, old - 1, old - 1, "failed"), reported("purged", old)]
    )
    records.record(
        store.db, [reported("new", now, now, now, "failed"), reported("taken", now, now)]
    )

    def kept(retention):
        list(upkeep.clean(store.db, retention))
        return {job.id: job.state for job in store.jobs.find(Selection(), limit=10)}

    own = {"own": "cancelled", "celery:taken": "ready"}
    assert kept(Retention(seconds=500)) == {**own, "celery:new": "failed"}
    assert kept(Retention(seconds=1e-6)) == own
    with store.db.session() as session:
        assert not session.query(
            "SELECT 1 FROM sooner.attempt UNION SELECT 1 FROM sooner.worker_session"
        )


def test_pruning_keeps_the_store_near_its_count(store):
    t = time.time() - 5000
    records.record(
        store.db, [reported(n, t + n, t + n, t + n + 0.5, "succeeded") for n in range(2500)]
    )
    list(upkeep.clean(store.db, Retention(jobs=100)))
    assert store.jobs.counts()["succeeded"] == 100


def test_an_end_that_is_never_told_is_presumed_until_it_is(store):
    t, dead = time.time() - 10_000, WORKER._replace(id=2)
    store.workers.register(SPEC, 60, WORKER)
    store.workers.register(SPEC, 60, other := WORKER._replace(id=3))
    records.record(
        store.db,
        [
            reported("active", t, t),
            reported("elsewhere", t, t, worker=other),
            reported("untold", t, t),
            reported("orphan", t, t, worker=dead),
            reported("purged", t),
            reported("waiting", t + 8000),
            reported("later", t + 9000, t + 9000, t + 9001, "succeeded"),
        ],
    )
    upkeep.end_unseen_runs(store.db, WORKER.id, ["celery:active"])
    upkeep.end_unseen_waits(store.db, longest=1e6)

    def states(*names):
        return [store.jobs.get(f"celery:{name}").state for name in names]

    assert states("active", "elsewhere", "waiting") == ["running", "running", "ready"]
    assert states("untold", "orphan", "purged") == ["failed", "failed", "expired"]
    records.record(
        store.db, [reported("untold", t, t, t + 5, "succeeded"), reported("purged", t, t + 9500)]
    )
    assert states("untold", "purged") == ["succeeded", "running"]


def test_one_process_gets_a_turn_and_its_cuts_go_stale(store):
    assert [traffic.take_turn(store.db, "cut", 600) for _ in range(3)] == [True, False, False]
    traffic.save(store.db, "cuts", "old")
    traffic.save(store.db, "cuts", "new")
    assert traffic.load(store.db, "cuts", max_age=600) == "new"
    assert traffic.load(store.db, "cuts", max_age=-1) is None


def test_a_task_past_its_expiry_is_presumed_expired_until_a_start_is_reported(store):
    t = time.time() - 100
    retry = [reported("retry", t, t, t + 1, "failed"), reported("retry", t + 1)]
    events = [reported("dropped", t), reported("started", t), reported("running", t, t), *retry]
    records.record(store.db, [replace(event, expires_at=t + 5) for event in events])
    records.record(store.db, [replace(reported("timely", t), expires_at=t + 5000)])
    assert [upkeep.expire(store.db) for _ in range(2)] == [True, False]
    records.record(store.db, [reported("started", t, t + 4)])
    jobs = store.jobs.find(Selection(), limit=9)
    assert {job.id.removeprefix("celery:"): job.state for job in jobs} == {
        **dict.fromkeys(("dropped", "retry"), "expired"),
        **dict.fromkeys(("started", "running"), "running"),
        "timely": "ready",
    }


def test_processes_that_report_the_same_tasks_at_once_lose_no_event(store):
    t = time.time() - 1000
    lives = [(t,), (t, t + 1, t + 2, "failed"), (t + 2,), (t + 2, t + 3, t + 4, "succeeded")]
    together = threading.Barrier(len(lives))

    def report_all(life):
        for batch in range(10):
            together.wait(60)
            records.record(store.db, [reported(f"{batch}.{n}", *life) for n in range(30)])

    with ThreadPoolExecutor(len(lives)) as pool:
        list(pool.map(report_all, lives))
    jobs = store.jobs.find(Selection(), limit=400)
    assert [(job.state, job.attempt) for job in jobs] == [("succeeded", 2)] * 300


def test_traffic_tells_what_arrived_ran_and_waits(store):
    t = float(int(time.time()) - 100)
    quick = replace(reported("quick", t + 1, t + 2, t + 3, "succeeded"), predicted=0.5)
    records.record(
        store.db,
        [reported("old", t), quick, reported("new", t + 5), reported("busy", t + 1, t + 4)],
    )
    found = traffic.read_traffic(store.db)
    assert (found.arrivals, found.arrivals_since, found.oldest) == ({KIND: 4}, t, {KIND: t})
    assert [(start - t, favoured) for _, _, start, _, favoured, _ in found.runs] == [
        (4, False),
        (2, True),
    ]


def test_advice_on_recorded_jobs_names_nothing_of_sooners_own_worker(store):
    t = time.time() - 100
    records.record(store.db, [reported("waiting", t)])
    assert "no Celery worker" in why(store, "celery:waiting").summary

    store.workers.register(SPEC, 60, WORKER)
    store.workers.register(replace(SPEC, slots=1), 60, WORKER)
    assert [worker.spec.slots for worker in store.workers.live()] == [1]
    urgent = replace(reported("urgent", t, t, t + 50, "succeeded"), kind=KIND._replace(priority=5))
    records.record(store.db, [urgent, reported("waiting", t, t + 50, t + 51, "succeeded")])
    [starved] = [row for row in report(store).by_lane if row.verdict == "starved"]
    assert "Add slots" in starved.advice and "--lane-share" not in starved.advice


def test_records_of_version_1_open_whole_and_go_on_being_updated(url):
    t = float(int(time.time()) - 100)
    rows = f"""
        INSERT INTO sooner.kind VALUES (7, 'q', 0, 'celery:shop.work', '', -1, NULL, NULL, {t});
        INSERT INTO sooner.worker
            (id, name, queues, tasks, slots, reserve, policy, started_at, seen_at, lease_until)
        VALUES (3, 'old', '["q"]', '["celery:shop.work"]', 2, 0, 'celery:shadow', {t}, {t}, {t});
        INSERT INTO sooner.job
            (seq, id, kind, state, attempt, enqueued_at, ready_at, lease_until, payload)
        VALUES (1, 'celery:a', 7, 'ready', 1, {t}, {t + 2}, 1e18, '[]');
        INSERT INTO sooner.attempt VALUES (1, 1, {t}, {t + 1}, {t + 2}, 3, 'failed', NULL);
        INSERT INTO sooner.mark VALUES ('celery:figure slots q', 2);
    """
    with closing(database_at(url)) as db, db.transaction() as session:
        session.script(MIGRATIONS[0].read_text() + rows)
    with closing(open_store(url)) as store:
        assert status(store).external == {KIND.task: "celery"}
        assert traffic.read_traffic(store.db).oldest == {KIND: t + 2}
        records.record(store.db, [reported("a", t + 2, t + 3, t + 4, "succeeded")])
        job = store.jobs.get("celery:a")
        assert (job.state, job.attempt, job.enqueued_at) == ("succeeded", 2, t)
        assert store.jobs.workers(job.id)[1] == "old"
        list(upkeep.clean(store.db, Retention(seconds=1)))
        assert not store.jobs.count(Selection()) and not status(store).external
