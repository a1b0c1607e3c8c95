"""A silent connection is dropped, and work that is merely long is not."""

from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from sooner.errors import StoreUnavailable
from sooner.store import Store, open_store
from sooner.store.engines.database import MAX_CONNECTIONS
from sooner.store.engines.postgres import connection
from tests.proxy import Proxy
from tests.servers import wait_for
from tests.store.driver import Driver, job


def shorten_silence(monkeypatch):
    """Call this as late as possible: from then on, a server that stalls passes for a silent one."""
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 0.3)


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def jobs(proxy, schema):
    with closing(open_store(f"{proxy.url}?schema={schema}")) as store:
        yield Driver(store)


def test_one_silent_connection_costs_one_call_and_takes_the_others_along(jobs, proxy, monkeypatch):
    with jobs.store.db.session(), jobs.store.db.session(), jobs.store.db.session():
        pass
    proxy.silence()
    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable, match="did not answer"):
        shorten_silence(patch)
        jobs.add("lost")
    jobs.add("next")
    assert jobs.states() == {"next": "ready"}


def test_silence_in_a_transaction_is_an_outage(jobs, proxy, monkeypatch):
    with pytest.raises(StoreUnavailable), jobs.store.db.transaction() as session:
        proxy.silence()
        shorten_silence(monkeypatch)
        session.now()


def test_a_statement_that_the_server_is_working_on_is_waited_for(jobs, admin, monkeypatch):
    statement = "SELECT 1 FROM pg_advisory_xact_lock(7)"
    is_working, answers = connection.Connection._is_working, []

    def finish_once_seen_working_twice(self):
        wait_for(lambda: admin.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
        answers.append(is_working(self))
        if answers.count(True) == 2:
            monkeypatch.undo()
            admin.execute("SELECT pg_advisory_unlock(7)")
        return answers[-1]

    jobs.query(statement)  # so that it is prepared already
    admin.execute("SELECT pg_advisory_lock(7)")
    monkeypatch.setattr(connection.Connection, "_is_working", finish_once_seen_working_twice)
    shorten_silence(monkeypatch)
    assert jobs.query(statement) == [(1,)]
    assert False not in answers


def test_a_dedicated_connection_cuts_off_even_honest_work(jobs):
    db = jobs.store.db.dedicated(0.5)
    with closing(db), pytest.raises(StoreUnavailable), db.session() as session:
        session.query("SELECT 1 FROM pg_sleep(600)")
    sleeping = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    wait_for(lambda: not jobs.query(sleeping))


@pytest.mark.parametrize("server", ["direct"], indirect=True)
def test_a_listener_notices_silence_and_only_silence(jobs, proxy, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("sooner.store.engines.postgres.listener.time", clock)

    def read_later():
        clock.now += connection.SILENCE_SECONDS + 1
        return listener.read()

    with closing(jobs.store.db.listen("work")) as listener:
        assert read_later() == []
        jobs.add("a")
        wait_for(listener.read)
        wait_for(lambda: not listener.read() and listener._connection.idle)  # the ping is answered
        proxy.silence()
        assert read_later() == []
        with pytest.raises(StoreUnavailable, match="silent"):
            read_later()


def test_a_listener_catches_up_though_its_ping_is_unanswered(postgres_url):
    with closing(open_store(postgres_url)) as store, closing(store.db.listen("work")) as listener:
        listener._connection.server.send_query(b"SELECT pg_sleep(0.1)")  # stands for a slow ping
        Driver(store).add("a")
        listener.catch_up()
        assert listener.read()


def test_a_dedicated_connection_does_not_wait_for_the_pool(store):
    store.db.patience = 0.1
    with ExitStack() as held, closing(store.db.dedicated(30)) as db:
        for _ in range(MAX_CONNECTIONS):
            held.enter_context(store.db.session())
        Store(db).enqueue([job("a")])
        with pytest.raises(StoreUnavailable, match="stuck or busy"):
            store.jobs.get("a")


def test_a_wait_for_a_lock_ends(store):
    store.enqueue([job("a")])
    touch = "UPDATE sooner.job SET attempt = 1"
    with store.db.transaction() as holder, closing(store.db.dedicated(0.2)) as db:
        holder.query(touch)
        with pytest.raises(StoreUnavailable), db.session() as session:
            session.query(touch)
