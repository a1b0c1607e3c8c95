"""A child's calls on its supervisor's connections. Here both ends are in one process."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from sooner import App, step
from sooner.errors import StoreError, StoreUnavailable
from sooner.store import open_store
from sooner.store.engines.postgres import engine, relay
from sooner.store.flows.entries import Entry
from sooner.store.flows.events import EventRow
from sooner.store.flows.journal import Checkpoint, ClaimLost
from sooner.testing import run_jobs
from tests.servers import wait_for
from tests.store.driver import Driver, job

WAITING = "SELECT 1 FROM pg_locks WHERE NOT granted"


@pytest.fixture
def jobs(server, schema):
    with closing(open_store(f"{server.url}?schema={schema}")) as store:
        yield Driver(store)


@pytest.fixture
def child(jobs, server, schema):
    door, _ = jobs.store.db.serve_worker()
    jobs.store.db.pool.widen(3600)
    # This URL has a key of its own, so this store is relayed and the first is not.
    url = f"{server.url}?schema={schema}&application_name=child&hostaddr=127.0.0.1"
    engine.use_relay(os.dup(door), key := engine.PostgreSQL(url)._key)
    with closing(engine._doors[key]), closing(open_store(url)) as store:
        yield store
    del engine._doors[key]


def save(store, claim, result="1"):
    entry = Entry("key", "step", "work", 1, 1, 0.0, finished_at=1.0, result=result)
    store.journals.save(claim, Checkpoint([entry], begins=True))


def test_a_child_opens_no_connection_and_its_errors_reach_it(child, admin):
    child.enqueue([job("a")])
    assert child.jobs.get("a").state == "ready"
    with child.db.session() as session:
        with pytest.raises(StoreError, match="division by zero"):
            session.query("SELECT 1 / :zero", zero=0)
        with pytest.raises(StoreError, match="division by zero"), session.transaction():
            session.query("DELETE FROM sooner.job")
            session.query("SELECT 1 / :zero", zero=0)
        assert session.column("SELECT id FROM sooner.job") == ["a"]
    names = admin.execute("SELECT application_name FROM pg_stat_activity").fetchall()
    assert ("child",) not in names


def test_a_step_takes_one_trip_to_the_supervisor_and_four_if_it_enqueues(jobs, child, monkeypatch):
    trips, call = [], relay.RelayedConnection._call
    monkeypatch.setattr(
        relay.RelayedConnection, "_call", lambda *args: trips.append(args[1]) or call(*args)
    )
    with closing(App(f"{child.db.location}&hostaddr=127.0.0.1")) as app:
        other = app.task(name="other")(lambda: None)

        @app.task
        def flow() -> list[int]:
            counts = []
            for work in (lambda: None, other.enqueue):
                trips.clear()
                step(name="work")(work)()
                counts.append(len(trips) - trips.count("post"))  # nothing waits for a post
            return counts

        job = flow.enqueue()
        run_jobs(app)
        assert job.result(0) == [1, 4]


def test_a_child_that_stalls_in_a_transaction_holds_up_no_claim_and_no_step(jobs, child):
    with child.db.transaction() as session:
        session.now()
        save(child, claim := jobs.start("a"))
    assert len(child.journals.load(claim.seq)) == 1


def test_a_stalled_transaction_is_rolled_back_and_none_of_it_runs_later(jobs, child, monkeypatch):
    jobs.add("a")
    monkeypatch.setattr(relay, "SILENCE_SECONDS", 0.05)
    with pytest.raises(StoreUnavailable, match="stalled"), child.db.transaction() as session:
        session.query("UPDATE sooner.job SET attempt = 1")
        jobs.query("UPDATE sooner.job SET attempt = attempt + 10")  # waits for the rollback
        with pytest.raises(StoreUnavailable):
            session.query("UPDATE sooner.job SET attempt = 2")
        session.query("UPDATE sooner.job SET attempt = 3")
    assert child.jobs.get("a").attempt == 10


@pytest.mark.parametrize("trouble", [None, "refused", "lost"])
def test_checkpoints_share_a_commit_and_fail_alone(jobs, child, postgres, admin, schema, trouble):
    first, odd, *others = claims = [jobs.start(name) for name in "abcd"]
    odd.token += trouble == "lost"
    with ThreadPoolExecutor(4) as threads, psycopg.connect(postgres.url) as blocker:
        blocker.execute(f"SELECT 1 FROM {schema}.job WHERE id = 'a' FOR UPDATE")
        saves = [threads.submit(save, child, first)]
        wait_for(lambda: admin.execute(WAITING).fetchall())
        saves += [threads.submit(save, child, claim) for claim in others]
        odd_save = threads.submit(save, child, odd, "\0" if trouble == "refused" else "1")
        wait_for(lambda: len(jobs.store.db._relay._commits) == 3)
    assert [each.result() for each in saves] == [None] * 3
    expected = {None: type(None), "refused": StoreError, "lost": ClaimLost}[trouble]
    assert type(odd_save.exception()) is expected
    stored = [len(child.journals.load(claim.seq)) for claim in claims]
    assert stored == [1, not trouble, 1, 1]
    assert jobs.query("SELECT count(flow_since) FROM sooner.job") == [(sum(stored),)]
    commits = jobs.query("SELECT DISTINCT CAST(xmin AS TEXT) FROM sooner.journal")
    assert len(commits) == (3 if trouble == "refused" else 2)


def test_events_are_stored_once_and_no_entry_is_stored_past_a_gap_in_them(jobs, child):
    claim, entry = jobs.start("a"), Entry("key", "step", "work", 1, 1, 0.0)
    one, two, three = (EventRow(n, n, 1, 0.0, "", None, None, None, "0") for n in (1, 2, 3))
    for _ in range(2):  # as when a reply is lost
        child.journals.save(claim, Checkpoint([], events=[one]))
    for entries in ([], [entry]):
        with pytest.raises(ClaimLost):
            child.journals.save(claim, Checkpoint(entries, events=[three]))
    assert child.journals.load(claim.seq) == []
    for _ in range(2):
        child.journals.save(claim, Checkpoint([entry], events=[two]))
    claim.token += 1
    with pytest.raises(ClaimLost):
        child.journals.save(claim, Checkpoint([], events=[three]))
    assert jobs.query("SELECT number FROM sooner.event ORDER BY 1") == [(1,), (2,)]


def test_an_enqueue_that_waits_for_an_open_transaction_lets_others_by(jobs, child, postgres, admin):
    with ThreadPoolExecutor() as threads, psycopg.connect(postgres.url) as users:
        child.enqueue([job("a", named=True)], connection=users)
        repeat = threads.submit(child.enqueue, [job("a", named=True)])
        wait_for(lambda: admin.execute(WAITING).fetchall(), every=0.001)
        child.enqueue([job("b", named=True)])
        assert not repeat.done()
    assert repeat.result() == {"a": "ready"}
