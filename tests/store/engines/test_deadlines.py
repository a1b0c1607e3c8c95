"""A silent connection is dropped, and work that is merely long is not."""

from contextlib import ExitStack, closing

import pytest

from sooner.errors import StoreUnavailable
from sooner.store import Store, open_store
from sooner.store.engines.database import MAX_CONNECTIONS
from tests.proxy import Proxy
from tests.servers import wait_for
from tests.store.driver import Driver, job


@pytest.fixture(autouse=True)
def _short_silence(monkeypatch):
    monkeypatch.setattr("sooner.store.engines.postgres.connection.SILENCE_SECONDS", 0.3)


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def jobs(proxy, schema):
    with closing(open_store(f"{proxy.url}?schema={schema}")) as store:
        yield Driver(store)


def test_one_silent_connection_costs_one_call_and_takes_the_others_along(jobs, proxy):
    with jobs.store.db.session(), jobs.store.db.session(), jobs.store.db.session():
        pass
    proxy.silence()
    with pytest.raises(StoreUnavailable, match="did not answer"):
        jobs.add("lost")
    jobs.add("next")
    assert jobs.states() == {"next": "ready"}


def test_silence_in_a_transaction_is_an_outage(jobs, proxy):
    with pytest.raises(StoreUnavailable), jobs.store.db.transaction() as session:
        proxy.silence()
        session.now()


def test_a_statement_that_the_server_is_working_on_is_waited_for(jobs):
    assert jobs.query("SELECT 1 FROM pg_sleep(1.2)") == [(1,)]


def test_a_dedicated_connection_cuts_off_even_honest_work(jobs):
    db = jobs.store.db.dedicated(0.5)
    with closing(db), pytest.raises(StoreUnavailable), db.session() as session:
        session.query("SELECT 1 FROM pg_sleep(600)")
    sleeping = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    wait_for(lambda: not jobs.query(sleeping))


@pytest.mark.parametrize("server", ["direct"], indirect=True)
def test_a_listener_notices_silence_and_only_silence(jobs, proxy):
    with closing(jobs.store.db.listen("work")) as listener:
        jobs.query("SELECT 1 FROM pg_sleep(0.4)")
        assert listener.read() == []
        jobs.add("a")
        wait_for(listener.read)
        proxy.silence()
        with pytest.raises(StoreUnavailable, match="silent"):
            wait_for(listener.read)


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
