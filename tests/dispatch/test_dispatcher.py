"""The dispatcher on a real store, with the test in place of the processes."""

import math
import time
from contextlib import closing, suppress
from itertools import permutations
from types import SimpleNamespace

import pytest

from sooner.core.attempts import Outcome
from sooner.core.kinds import Kind
from sooner.core.limits import LimitRule
from sooner.core.records import NewJob, Selection, WorkerSpec
from sooner.dispatch import periodic
from sooner.dispatch.dispatcher import Dispatcher
from sooner.dispatch.in_flight import MAX_BYTES
from sooner.dispatch.periodic import Periodic
from sooner.errors import StoreError, StoreFull, StoreUnavailable
from sooner.scheduling.planner import FRESH, RELEASE_AFTER, Capacity
from sooner.scheduling.policies import Settings
from sooner.store import open_store
from sooner.worker.job_log import JobLog
from tests.servers import wait_for

ROOMY = Capacity(8, prefetch_seconds=1.0, prefetch_jobs=1000)


@pytest.fixture
def dispatcher(store):
    with closing(start(store)) as dispatcher:
        yield dispatcher


def start(store, policy="learned"):
    return Dispatcher(store, WorkerSpec("worker", slots=8), Settings(policy), lease=3600)


def enqueue(store, task, *ids, payload="{}", **options):
    for id_ in ids:
        store.enqueue([NewJob(id_, Kind("default", 0, task), payload, **options)])


def ids(batches):
    return [claim.id for batch in batches for claim in batch.claims]


def end(batches, seconds=1e-5, ending="succeeded", **fields):
    now = time.time()
    return [
        Outcome(claim.seq, claim.token, ending, now, now + seconds, **fields)
        for batch in batches
        for claim in batch.claims
    ]


def run(dispatcher, seconds=1e-5, **fields):
    dispatcher.refresh()
    dispatcher.report(end(batches := dispatcher.claim(ROOMY), seconds, **fields))
    dispatcher.settle()
    return ids(batches)


@pytest.mark.parametrize("then", ["tick", "close"])
def test_a_gates_opening_is_recorded_however_soon_the_worker_stops(store, then):
    def closed_for():
        with store.db.session() as session:
            return session.column("SELECT until - since FROM sooner.hold WHERE reason = 'gate'")

    with closing(start(store)) as worker:
        worker.tick()
        worker.claim(ROOMY, gated={"default"})
        worker.tick()
        time.sleep(0.1)  # not long enough for a renewal of the lease
        worker.claim(ROOMY)
        if then == "tick":  # all that a worker which is then killed has done
            assert worker.wake_at == 0
            worker.tick()
            assert closed_for()[0] > 0.09
    assert closed_for()[0] > 0.09


@pytest.mark.parametrize("calls", list(permutations(["tick", "claim", "settle"])), ids="-".join)
def test_a_job_runs_whatever_the_order_of_the_calls(sqlite_url, calls):
    with closing(open_store(sqlite_url)) as store, closing(start(store)) as worker:
        enqueue(store, "task", "a")
        for call in calls * 2:
            if call == "claim":
                worker.report(end(worker.claim(ROOMY)))
            else:
                getattr(worker, call)()
        assert store.jobs.get("a").state == "succeeded"


def test_a_stopping_worker_claims_nothing_and_is_not_woken_to(store, dispatcher):
    enqueue(store, "task", "a", "b")
    assert ids(dispatcher.claim(Capacity(1))) == ["a"]
    assert dispatcher.claim_at == 0
    dispatcher.tick(stopping=True)
    assert (dispatcher.claim_at, dispatcher.claim(ROOMY)) == (math.inf, [])


def test_a_tick_tells_a_cancelled_job_from_one_that_was_taken_away(store, dispatcher):
    enqueue(store, "task", "a", "b")
    cancelled, taken = dispatcher.claim(ROOMY)
    store.control.cancel(Selection(ids=("a",)))
    store.claims.settle(end([taken]))
    stops = {cancelled.claims[0].key: "cancelled", taken.claims[0].key: "disowned"}
    assert dispatcher.tick() == stops


def test_a_lower_lane_gets_its_share_of_the_starts_under_a_limit(store):
    for lane in (1, 0):
        store.enqueue([NewJob(f"{lane}-{n}", Kind("default", lane, "a"), "{}") for n in range(12)])
    spec = WorkerSpec("worker", slots=8, limits={"a": (LimitRule("one", concurrency=1),)})
    with closing(Dispatcher(store, spec, Settings(lane_share=0.25), lease=3600)) as worker:
        started = [id_ for _ in range(10) for id_ in run(worker, 0.01)]
    assert len(started) == 10 and 2 <= sum(id_[0] == "0" for id_ in started) <= 4


def test_heads_are_read_again_while_another_worker_moves_them(store):
    enqueue(store, "a", "a1", "a2")
    others = [f"other{n}" for n in range(20)]  # more kinds than are all read for every plan
    enqueue(store, "b", "b1")
    enqueue(store, "c", "c1")
    enqueue(store, "b", "b2")
    for name in others:
        enqueue(store, name, name, f"{name} again")
    with closing(start(store, "fifo")) as ours, closing(start(store, "fifo")) as theirs:
        ours.refresh()
        theirs.refresh()
        assert ids(theirs.claim(Capacity(1))) == ["a1"]
        assert ids(ours.claim(Capacity(1))) == ["a2"]  # not the one planned, which shows a rival
        theirs.refresh()
        assert ids(theirs.claim(Capacity(1))) == ["b1"]
        time.sleep(2 * FRESH)
        assert ids(ours.claim(Capacity(1))) == ["c1"]


def test_kind_that_turns_slow_is_no_longer_prefetched_before_any_job_of_it_ends(store, dispatcher):
    enqueue(store, "task", "learned")
    run(dispatcher)
    enqueue(store, "task", "slow")
    dispatcher.refresh()
    assert [batch.tiny for batch in dispatcher.claim(ROOMY)] == [True]
    for _ in range(2):
        time.sleep(2 * RELEASE_AFTER)
        dispatcher.claim(ROOMY)
    enqueue(store, "task", *"abc")
    dispatcher.refresh()
    assert ids(dispatcher.claim(Capacity(1, 1.0, 1000))) == ["a"]


def test_run_that_is_cut_short_by_a_kill_teaches_nothing(store, dispatcher):
    enqueue(store, "task", "job")
    for ending in ("lost", "crashed"):
        assert run(dispatcher, 2.0, ending=ending, retry_in=0.0) == ["job"]
    run(dispatcher, 20.0)
    dispatcher.close()
    [history] = store.estimates.load().values()
    assert history.mean == pytest.approx(20.0)


@pytest.mark.parametrize("coalesce", [False, True])
def test_claims_keep_to_a_budget_in_bytes_and_to_the_order(store, dispatcher, coalesce):
    enqueue(store, "task", "learned")
    run(dispatcher)
    for id_ in "abcde":
        payload = f'"{id_ * (MAX_BYTES * 2 // 5)}"'
        enqueue(store, "task", id_, payload=payload, coalesce=id_ if coalesce else None)
    claims = ["".join(run(dispatcher)) for _ in range(4)]
    assert ("".join(claims), claims[0], max(map(len, claims))) == ("abcde", "ab", 2)
    assert {store.jobs.get(id_).attempt for id_ in "abcde"} == {1}


def refuse_results(store, text):
    with store.db.session() as session:
        if store.db.many_writers:
            session.query(f"ALTER TABLE sooner.job ADD CHECK (result <> '{text}')")
        else:
            session.query(
                f"CREATE TRIGGER refuse BEFORE UPDATE ON job WHEN new.result = '{text}'"
                " BEGIN SELECT RAISE(ABORT, 'refused'); END"
            )


def test_outcome_that_the_store_keeps_refusing_fails_its_job_and_no_other(store, dispatcher):
    refuse_results(store, "13")
    enqueue(store, "task", *"abcd")
    dispatcher.refresh()
    outcomes = end(dispatcher.claim(ROOMY), result="1")
    outcomes[2].result = "13"
    dispatcher.report(outcomes)
    with pytest.raises(StoreError):
        dispatcher.settle()
    enqueue(store, "task", "later")
    assert run(dispatcher) == ["later"]
    wait_for(lambda: dispatcher.settle() and not dispatcher.unsettled)
    states = {id_: store.jobs.get(id_).state for id_ in "abcd"}
    assert states == {"a": "succeeded", "b": "succeeded", "c": "failed", "d": "succeeded"}
    assert store.jobs.get("c").error.type == "OutcomeRefused"


def test_outage_fails_no_outcome_and_stops_claims_once_many_are_kept(
    store, dispatcher, monkeypatch
):
    monkeypatch.setattr("sooner.dispatch.completer.MAX_KEPT", 1)
    enqueue(store, "task", "a", "b")
    dispatcher.refresh()
    dispatcher.report(end(dispatcher.claim(Capacity(1))))
    tries = []

    def away(*_):
        tries.append(1)
        raise StoreUnavailable("away")

    with monkeypatch.context() as patch:
        patch.setattr("sooner.store.jobs.claims.settle", away)
        while len(tries) < 10:
            with suppress(StoreUnavailable):
                dispatcher.settle()
            time.sleep(0.01)
        assert dispatcher.claim(ROOMY) == []
    wait_for(lambda: dispatcher.settle() and not dispatcher.unsettled)
    assert (store.jobs.get("a").state, run(dispatcher)) == ("succeeded", ["b"])


def test_slow_pruning_holds_up_no_claim(local):
    shop = local.tasks("""
        if "shop:app" in sys.argv:
            from sooner.store.maintenance.upkeep import Maintenance
            Maintenance.prune = lambda *_: note("pruning") or until("never")

        @app.task
        def ping(): return "pong"
    """)
    local.worker()
    wait_for(lambda: local.notes("pruning"))
    assert shop.ping.enqueue().result(30) == "pong"


def test_poll_slows_down_when_it_has_grown_slow_but_not_for_one_hiccup(monkeypatch):
    clock, durations, rests = [0.0], [0.001, 0.5, 0.001, 0.2, 0.2], []
    monkeypatch.setattr(periodic, "time", SimpleNamespace(monotonic=lambda: clock[-1]))
    poll = Periodic()
    while durations:
        clock.append(began := max(poll.at, clock[-1]))
        poll.run_if_due(lambda: clock.append(clock[-1] + durations.pop(0)), 0.1)
        rests.append(poll.at - began)
    assert rests == pytest.approx([0.1, 0.1, 0.1, 0.1, 4.0])


def test_result_that_finds_the_disk_full_waits_for_room(store, dispatcher, monkeypatch):
    enqueue(store, "task", "large")
    settle, tries = store.claims.settle, []

    def full_at_first(outcomes):
        tries.append(outcomes)
        if outcomes[0].result and len(tries) < 7:  # a failure in its place would fit
            raise StoreFull("the disk is full")
        return settle(outcomes)

    monkeypatch.setattr(store.claims, "settle", full_at_first)
    with suppress(StoreFull):
        run(dispatcher, result="1")
    wait_for(lambda: dispatcher.settle() and not dispatcher.unsettled)
    assert store.jobs.get("large").state == "succeeded"


@pytest.mark.parametrize(("ending", "retry_in"), [("succeeded", None), ("failed", 5.0)])
def test_a_cancelled_job_is_logged_and_counted_as_cancelled_however_its_task_ended(
    store, caplog, ending, retry_in
):
    enqueue(store, "work", "a")
    with closing(start(store)) as worker:
        worker.refresh()
        batches = worker.claim(ROOMY)
        store.control.cancel(Selection())
        worker.report(end(batches, ending=ending, retry_in=retry_in))
        with caplog.at_level("INFO", "sooner.jobs"):
            JobLog(WorkerSpec("worker"), as_json=False).record(worker.settle())
    [line] = (record for record in caplog.records if record.name == "sooner.jobs")
    assert line.levelname == "INFO" and line.message.startswith("work a cancelled after")
    assert store.estimates.load() == store.estimates.totals("succeeded") == {}


@pytest.mark.parametrize("ending", ["succeeded", "failed"])
def test_calls_that_fold_into_one_run_count_once_however_it_ends(store, ending):
    enqueue(store, "work", *"abc", coalesce="key")
    with closing(start(store)) as worker:
        run(worker, ending=ending)
    assert store.estimates.totals(ending) == {"work": 1}
