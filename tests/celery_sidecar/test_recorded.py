"""Recorded jobs in the store, on both engines."""

import time
from itertools import permutations

import pytest
from msgspec.structs import replace

from sooner.scheduling.kind import Kind
from sooner.store.recorded import Recorded
from sooner.store.records import NewJob, Retention, Selection, WorkerSpec
from sooner.store.sightings import MAX_ATTEMPTS, Run, Shift, Sighting, merged
from sooner.waits import report, why
from sooner.waits.stored import read_store

KIND = Kind("q", 0, "celery:shop.work")
SHIFT = Shift("celery@host", 1000)
SPEC = WorkerSpec(SHIFT.name, ("q",), (KIND.task,), 2, policy="celery:shadow")


def seen(name, ready, start=None, end=None, ending=None, shift=SHIFT):
    run = Run(ready, start, end, None, ending)
    return Sighting(f"celery:{name}", KIND, ready, run, shift if start else None)


@pytest.fixture
def recorded(store):
    return Recorded(store)


def test_sightings_give_one_history_in_every_order():
    first, second = Run(10, 11, 12, 1, "failed"), Run(11.9, 13, 14, 2, "succeeded")
    told = [Run(10), Run(10, 11, worker=1), first, Run(11.9), Run(11.9, 13, worker=2), second]
    for order in permutations(told):
        runs = []
        for run in order + order:
            runs = merged(runs, run)
        assert runs == [first, second]


def test_a_second_delivery_of_a_message_is_another_attempt():
    runs = merged([Run(10, 11, worker=1)], Run(10, 11.2, 12, 1, "succeeded"))
    assert [run.ending for run in runs] == ["lost", "succeeded"]


def test_a_task_that_retries_for_ever_keeps_its_latest_attempts():
    runs = []
    for at in range(1, 3 * MAX_ATTEMPTS):
        runs = merged(runs, Run(at, at + 0.1, at + 0.2, 1, "deferred"))
    assert (len(runs), runs[-1].ready_at) == (MAX_ATTEMPTS, at)


def test_sightings_that_come_late_and_twice_are_merged_in_the_store(store, recorded):
    t = time.time() - 100
    told = [
        seen("a", t + 2, t + 3, t + 4, "succeeded"),
        seen("a", t, t + 1),
        seen("a", t + 2),
        seen("a", t, t + 1, t + 2.1, "failed"),
        seen("a", t),
    ]
    for sighting in told + told:
        Recorded(store).record([sighting])
    recorded.record([seen("b", t)])
    recorded.renew(SHIFT, SPEC, 60)
    job = store.jobs.get("celery:a")
    assert (job.state, job.attempt) == ("succeeded", 2)
    assert job.enqueued_at == pytest.approx(t, abs=1e-4)
    assert [attempt.ending for attempt in store.jobs.attempts(job.id)] == ["failed"]
    ledger = read_store(store)
    assert (len(ledger.attempts.job), len(ledger.workers), ledger.horizon) == (3, 1, 0)


def test_no_worker_or_operator_can_take_a_recorded_job(project, store, recorded):
    t = time.time() - 100
    recorded.record([seen("ready", t), seen("running", t, t), seen("failed", t, t, t, "failed")])
    before = store.jobs.counts()
    assert store.maintenance.rescue(time.time()) == []
    assert store.control.retry(Selection()) == store.control.cancel(Selection()) == 0
    shop = project.tasks("""
        @app.task(queue="q")
        def work(): ...
    """)
    shop.work.enqueue()
    assert "celery:" not in project.drain()
    assert store.jobs.counts() == {**before, "succeeded": 1}


def test_pruning_takes_old_recorded_jobs_in_any_state_and_none_of_sooners_own(store, recorded):
    store.enqueue([NewJob(name, Kind("q", 0, "own"), "{}") for name in ("own", "celery:taken")])
    store.control.cancel(Selection(ids=("own",)))
    old, now = time.time() - 1000, time.time()
    endings = ("succeeded", "failed", "cancelled", "expired")
    recorded.record([seen(ending, old, old, old, ending) for ending in endings])
    recorded.record([seen("failed", old - 1, old - 1, old - 1, "failed"), seen("purged", old)])
    recorded.record([seen("new", now, now, now, "failed"), seen("taken", now, now)])

    def kept(retention):
        assert not recorded.prune(retention)
        return {job.id: job.state for job in store.jobs.find(Selection(), limit=10)}

    own = {"own": "cancelled", "celery:taken": "ready"}
    assert kept(Retention(seconds=500)) == {**own, "celery:new": "failed"}
    assert kept(Retention(seconds=1e-6)) == own
    with store.db.session() as session:
        assert not session.query(
            "SELECT 1 FROM sooner.attempt UNION SELECT 1 FROM sooner.worker_session"
        )


def test_pruning_keeps_the_store_near_its_count(store, recorded):
    t = time.time() - 5000
    recorded.record([seen(n, t + n, t + n, t + n + 0.5, "succeeded") for n in range(2500)])
    while recorded.prune(Retention(jobs=100)):
        pass
    assert store.jobs.counts()["succeeded"] == 101


def test_an_end_that_is_never_told_is_presumed_until_it_is(store, recorded):
    t, dead = time.time() - 10_000, Shift("celery@gone", 1000)
    recorded.renew(SHIFT, SPEC, 60)
    recorded.renew(other := Shift("celery@other", 1000), replace(SPEC, name=other.name), 60)
    recorded.record(
        [
            seen("active", t, t),
            seen("elsewhere", t, t, shift=other),
            seen("untold", t, t),
            seen("orphan", t, t, shift=dead),
            seen("purged", t),
            seen("waiting", t + 8000),
            seen("later", t + 9000, t + 9000, t + 9001, "succeeded"),
        ]
    )
    recorded.end_unseen(SHIFT, ["celery:active"])

    def states(*names):
        return [store.jobs.get(f"celery:{name}").state for name in names]

    assert states("active", "elsewhere", "waiting") == ["running", "running", "ready"]
    assert states("untold", "orphan", "purged") == ["failed", "failed", "expired"]
    recorded.record([seen("untold", t, t, t + 5, "succeeded"), seen("purged", t, t + 9500)])
    assert states("untold", "purged") == ["succeeded", "running"]


def test_one_process_gets_a_turn_and_its_figures_go_stale(store, recorded):
    assert [Recorded(store).take_turn("cut", 600) for _ in range(3)] == [True, False, False]
    recorded.post({"a": 1.0, "b": 2.0})
    recorded.post({"b": 3.0})
    assert recorded.figures(max_age=600) == {"b": 3.0}
    assert recorded.figures(max_age=-1) == {}


def test_traffic_tells_what_arrived_ran_and_waits(recorded):
    t = float(int(time.time()) - 100)
    quick = replace(seen("quick", t + 1, t + 2, t + 3, "succeeded"), predicted=0.5)
    recorded.record([seen("old", t), quick, seen("new", t + 5), seen("busy", t + 1, t + 4)])
    traffic = recorded.traffic()
    assert (traffic.arrivals, traffic.arrivals_since, traffic.oldest) == ({KIND: 4}, t, {KIND: t})
    assert [(start - t, favoured) for _, _, start, _, favoured in traffic.runs] == [
        (4, False),
        (2, True),
    ]


def test_advice_on_recorded_jobs_names_nothing_of_sooners_own_worker(store, recorded):
    t = time.time() - 100
    recorded.record([seen("waiting", t)])
    assert "no Celery worker" in why(store, "celery:waiting").summary

    recorded.renew(SHIFT, replace(SPEC, slots=1), 60)
    urgent = replace(seen("urgent", t, t, t + 50, "succeeded"), kind=KIND._replace(priority=5))
    recorded.record([urgent, seen("waiting", t, t + 50, t + 51, "succeeded")])
    [starved] = [row for row in report(store).by_lane if row.verdict == "starved"]
    assert "Add slots" in starved.advice and "--lane-share" not in starved.advice
