"""In a fleet, a worker that is woken for nothing stops listening, and workers share the polling."""

import time
from contextlib import ExitStack, closing
from unittest.mock import Mock

import psycopg
import pytest

from sooner.core.attempts import Outcome
from sooner.core.records import WorkerSpec
from sooner.dispatch import waking
from sooner.dispatch.dispatcher import Dispatcher
from sooner.scheduling.planner import Capacity
from sooner.scheduling.policies import Settings
from tests.servers import wait_for
from tests.store.driver import job

pytestmark = pytest.mark.parametrize("url", ["postgres"], indirect=True)

SPEC = WorkerSpec("worker", slots=1)


@pytest.fixture
def fleet(store, monkeypatch):
    """Start two workers that count `size` in all. They poll only when something makes them."""
    monkeypatch.setattr(waking, "MUTE_SECONDS", 3600)
    monkeypatch.setattr(waking, "MISSES_A_SECOND", 1e-9)
    monkeypatch.setattr(waking.Waking, "poll_seconds", lambda self, busy: 3600)
    monkeypatch.setattr("sooner.dispatch.session.renewal_interval", lambda lease: 3600)
    with ExitStack() as stack:

        def start(size):
            for _ in range(size - 2):
                store.workers.register(SPEC, 3600)
            pair = [Dispatcher(store, SPEC, Settings(), lease=3600) for _ in range(2)]
            for worker in pair:
                stack.enter_context(closing(worker)).refresh()
            for worker in pair:
                assert not look(worker)
            return pair

        yield start


def look(worker, slots=1):
    """Do what a worker does when it wakes, and return the claims."""
    if worker.listener:
        worker.listener.catch_up()
    worker.tick()
    return [claim for batch in worker.claim(Capacity(slots)) for claim in batch.claims]


def end(worker, claim):
    worker.report([Outcome(*claim.key, "succeeded", time.time() - 1, time.time())])
    worker.settle()


def race(store, winner, loser, jobs, slots=1):
    """Let `winner` take each job. Return how many of their notifications reached `loser`."""
    heard = 0
    for number in range(jobs):
        store.enqueue([job(f"race{number}")])
        [claim] = wait_for(lambda: look(winner))
        end(winner, claim)
        assert not look(loser, slots)
        heard += loser._notified
    return heard


@pytest.mark.parametrize("slots", [1, 0], ids=["slower", "full"])
def test_a_worker_that_is_woken_for_nothing_is_no_longer_notified(store, fleet, slots):
    winner, loser = fleet(30)
    assert race(store, winner, loser, 20, slots) <= waking.MAX_MISSES + 2


def test_in_a_small_fleet_every_worker_goes_on_listening(store, fleet):
    winner, loser = fleet(waking.FEW_WORKERS)
    race(store, winner, loser, 20)
    store.enqueue([job("next")])
    assert [claim.id for claim in wait_for(lambda: look(loser))] == ["next"]


def test_other_queues_traffic_keeps_no_idle_worker_from_listening(store, fleet):
    for _ in range(30):
        store.workers.register(quiet := WorkerSpec("quiet", ("quiet",), slots=1), 3600)
    busy, _ = fleet(2)
    with closing(Dispatcher(store, quiet, Settings(), lease=3600)) as worker:
        assert not look(worker)
        race(store, busy, worker, 20)
        store.enqueue([job("next", queue="quiet")])
        assert [claim.id for claim in wait_for(lambda: look(worker))] == ["next"]


def test_a_full_worker_that_did_not_listen_finds_what_came_and_listens_once_idle(store, fleet):
    other, worker = fleet(30)
    store.enqueue([job("long")])
    [long] = wait_for(lambda: look(worker))
    race(store, other, worker, 20, slots=0)
    store.enqueue([job("unheard", task="new")])
    end(worker, long)
    [unheard] = wait_for(lambda: look(worker))
    assert unheard.id == "unheard"
    end(worker, unheard)
    wait_for(lambda: not look(worker) and not worker._waking.muted)
    store.enqueue([job("heard", task="newer")])
    assert [claim.id for claim in wait_for(lambda: look(worker))] == ["heard"]


def test_an_idle_worker_that_does_not_listen_still_learns_of_a_pause(store, fleet):
    winner, loser = fleet(30)
    race(store, winner, loser, 20)
    store.control.pause("queue", "default")
    wait_for(lambda: not look(loser) and loser._throttles.paused)
    assert loser._waking.muted


def test_a_worker_listens_again_after_a_while(store, fleet, monkeypatch):
    winner, loser = fleet(30)
    monkeypatch.setattr(waking, "MUTE_SECONDS", 0.05)
    race(store, winner, loser, 10)
    store.enqueue([job("next")])
    assert [claim.id for claim in wait_for(lambda: look(loser))] == ["next"]


@pytest.mark.parametrize("tenant", ["", "acme"])
def test_whoever_finds_a_callers_jobs_by_polling_wakes_the_others(store, postgres, fleet, tenant):
    finder, other = fleet(30)
    with psycopg.connect(postgres.url) as caller:
        store.enqueue([job(id_, tenant=tenant) for id_ in "ab"], connection=caller)
    assert not look(other)
    finder.refresh()
    assert [claim.id for claim in wait_for(lambda: look(other))] == ["a"]


def test_the_polls_of_an_idle_fleet_add_up_to_those_of_a_few_workers(store):
    with ExitStack() as stack:
        worker = waking.Waking(store, SPEC.serves, time.monotonic)
        stack.callback(worker.unsubscribe)
        worker.read()
        assert worker.poll_seconds(busy=False) == 0.1
        for worker.workers in (30, 100):
            assert 40 <= worker.workers / worker.poll_seconds(busy=False) <= 54
            assert worker.poll_seconds(busy=True) <= 0.25


def test_a_fleets_worker_reads_run_times_less_often_only_while_it_is_idle(store, fleet):
    worker, _ = fleet(30)
    worker._statistics._estimates = estimates = Mock(wraps=store.estimates)
    worker._session.now = lambda now=worker._statistics._loaded_at: now + 1
    worker._exchange_statistics()
    assert estimates.load.call_count == 0
    store.enqueue([job("next")])
    wait_for(lambda: look(worker))
    worker._exchange_statistics()
    assert estimates.load.call_count == 1
