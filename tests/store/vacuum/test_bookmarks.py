"""A bookmark only saves reading: whatever is written behind it is still found."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import rule, run_state_machine_as_test

from sooner.core.records import Selection
from sooner.store.vacuum import upkeep
from sooner.store.vacuum.bookmarks import BOOKMARK
from tests.servers import wait_for
from tests.store.driver import HOUR, ids, job
from tests.store.test_machine import Machine


def polled(jobs):
    return {kind.task for kind in jobs.store.claims.poll().lines}


def has_bookmark(jobs):
    return bool(jobs.query(f"SELECT id FROM {BOOKMARK}"))


def test_a_job_that_commits_late_is_found_ahead_of_newer_ones(jobs, postgres, move_on):
    with psycopg.connect(postgres.url) as caller:
        late = [job("late"), job("other", task="other"), job("locked", task="locked", lock="k")]
        jobs.store.enqueue([*late, job("delayed", delay=HOUR)], connection=caller)
        jobs.end(jobs.start("early"))
        jobs.add("newer")
        for _ in range(2):
            move_on()
    assert has_bookmark(jobs)
    assert jobs.store.maintenance.admit() == 1
    assert polled(jobs) == {"work", "other", "locked"}
    assert jobs.store.claims.poll().due == jobs["delayed"].ready_at
    move_on()
    assert ids(jobs.claim(task="work")) == ["late", "newer"]


def test_a_released_job_is_found_in_its_old_place(jobs, move_on):
    claim = jobs.start("old")
    jobs.end(jobs.start("newer"))
    for _ in range(2):
        move_on()
    assert list(jobs.store.workers.held(jobs.worker)) == [claim.key]
    assert polled(jobs) == set()
    jobs.end(claim, "unstarted", 0)
    assert polled(jobs) == {"work"}
    move_on()
    assert ids(jobs.claim()) == ["old"]


def test_a_bookmark_that_a_restore_has_rewritten_is_ignored(jobs, move_on):
    jobs.start("running")
    jobs.add("ready")
    move_on()
    jobs.query("DELETE FROM sooner.front")  # in another cluster, its transaction ids mean nothing
    jobs.query("UPDATE sooner.bookmark SET running = NULL")
    assert polled(jobs) == {"work"}
    assert jobs.store.jobs.count(Selection(states=("running",))) == 1


def test_a_writer_that_waits_for_a_new_generation_writes_to_it(jobs):
    waiting = """
        SELECT 1 FROM pg_locks WHERE relation = 'sooner.worker_session'::regclass AND NOT granted
    """
    with ThreadPoolExecutor() as pool, jobs.store.db.transaction() as session:
        session.query("LOCK TABLE sooner.worker_session IN EXCLUSIVE MODE")
        renewal = pool.submit(jobs.store.workers.renew, jobs.worker, HOUR)
        newcomer = pool.submit(jobs.register)
        wait_for(lambda: len(session.query(waiting)) == 2)
        table = "worker_session"
        session.query(upkeep._NEXT_GENERATION % table, name=table, number=0, next=0)
    assert renewal.result()
    assert {each.id for each in jobs.store.workers.live()} == {jobs.worker, newcomer.result()}


def test_workers_keep_a_bookmark_only_while_a_transaction_is_old(jobs, report, monkeypatch):
    monkeypatch.setattr(upkeep, "HELD_SECONDS", 0.0)
    dead_rows = upkeep.DeadRows(jobs.store.db)
    jobs.add("one")
    dead_rows.step_past()
    assert not has_bookmark(jobs)
    dead_rows.step_past()
    assert has_bookmark(jobs)
    report.commit()
    wait_for(lambda: dead_rows.step_past() or not has_bookmark(jobs))


def test_the_store_does_as_its_model_does_while_bookmarks_move(store, move_on, monkeypatch):
    news, session = [], store.db.session

    @contextmanager
    def overheard():
        with session() as opened:
            yield opened
            news.append(opened.notification)

    class Bookmarked(Machine):
        def __init__(self):
            super().__init__(store.db, news)
            move_on()

        @rule()
        def move_the_bookmark(self):
            move_on()

    monkeypatch.setattr(store.db, "session", overheard)
    run_state_machine_as_test(
        Bookmarked,
        settings=settings(
            max_examples=int(os.environ.get("SOONER_EXAMPLES", 4)),
            stateful_step_count=50,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
