"""How many connections a worker and a producer hold, on a full server and behind proxies."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest

from sooner.errors import StoreUnavailable
from sooner.store import open_store
from sooner.store.engines import pool
from sooner.store.engines.notifications import PollingListener
from tests.conftest import or_skip
from tests.project import Project
from tests.proxy import DisguisingProxy, Proxy
from tests.servers import PgBouncer, wait_for
from tests.store.driver import Driver, job

BUSY = """
    if sys.argv[1:2] == ["worker"]:
        sooner.worker.dispatch_thread.WIDE_SECONDS = 1.0
    app.schedules()

    @app.on_startup
    def read_the_store():
        app.schedules()

    @app.on_failure
    def mourn(job):
        note("failed", double.enqueue(1).result(60))

    @app.task(retries=0)
    def fail():
        raise ValueError

    @app.task(priority=1)
    def double(n: int) -> int:
        return 2 * n

    @sooner.step
    def work(n: int) -> int:
        sooner.current_job().emit(n)
        return n

    @sooner.step
    def spawn(n: int) -> sooner.Job[int]:
        return double.enqueue(n)

    @app.task
    def flow(n: int) -> int:
        sooner.current_job().report(0.5)
        return sum(work(i) for i in range(5)) + sooner.join([spawn(n)])[0]

    @app.task(timeout=60)
    def apart(n: int) -> int:
        return double.using(id=f"double {n}").enqueue(n).result(60)
"""


@pytest.fixture
def proxy(postgres):
    with Proxy(postgres.port) as proxy:
        yield proxy


def test_a_worker_holds_four_connections_at_most_and_two_when_idle(
    tmp_path, postgres, proxy, schema
):
    with closing(Project(tmp_path, f"{postgres.url}?schema={schema}")) as project:
        shop = project.tasks(BUSY)
        source = tmp_path / "shop.py"  # only the worker goes through the proxy
        source.write_text(source.read_text().replace(postgres.url, proxy.url))
        worker = project.worker("--processes", 2, "--slots", 12)
        waiting, flows = shop.apart.enqueue(4), shop.flow.enqueue_many([(n,) for n in range(40)])
        shop.fail.enqueue_many([()] * 5)
        assert [each.result(60) for each in flows] == [10 + 2 * n for n in range(40)]
        assert [event.value for event in flows[0].stream()] == [*range(5)]
        assert waiting.result(60) == 8
        wait_for(lambda: project.notes("failed") == ["2"] * 5)
        assert proxy.most <= 4
        wait_for(lambda: proxy.connections == 2)
        assert "unavailable" not in worker.log


def test_a_producers_idle_connections_close_and_it_opens_another(proxy, schema, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.05)
    with closing(open_store(f"{proxy.url}?schema={schema}")) as store:
        for name in "ab":
            with store.db.session(), store.db.session():
                store.enqueue([job(name)])
            wait_for(lambda: proxy.connections == 0)
        assert proxy.most >= 3
        assert Driver(store).states() == {"a": "ready", "b": "ready"}


def test_a_producer_that_forks_has_no_thread_left_to_close_its_connections(postgres_url):
    script = f"""if True:
        import os, threading, sooner
        sooner.App({postgres_url!r}).schedules()
        assert threading.active_count() == 2
        if os.fork():
            assert threading.active_count() == 1 and os.wait()[1] == 0
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_narrow_pool_opens_another_connection_for_a_caller_that_is_held_up(store):
    store.db.pool.wide_until = 0.0
    with store.db.session():
        store.enqueue([job("a")])
    assert store.jobs.get("a").state == "ready"


@pytest.fixture
def limited(postgres, admin, schema):
    """A store's URL, and a way to set how many connections the server takes for it."""
    admin.execute(f"CREATE ROLE {schema} LOGIN PASSWORD 'hunter2'")
    admin.execute(f"GRANT CREATE ON DATABASE postgres TO {schema}")
    url = postgres.url.replace("postgres@", f"{schema}:hunter2@") + f"?schema={schema}"
    return url, lambda most: admin.execute(f"ALTER ROLE {schema} CONNECTION LIMIT {most}")


def test_on_a_full_server_callers_share_the_connection_that_they_have(limited):
    url, allow = limited
    with closing(open_store(url)) as store, ThreadPoolExecutor() as threads:
        allow(0)
        with store.db.session():
            enqueue = threads.submit(store.enqueue, [job("a")])
            wait_for(lambda: enqueue.done() or store.db.pool._line)
        enqueue.result()
        assert store.jobs.get("a").state == "ready"
        store.close()
        with pytest.raises(StoreUnavailable, match="has no connection to spare") as raised:
            store.enqueue([job("b")])
        assert "hunter2" not in str(raised.value)


def test_a_worker_outlasts_a_full_server_and_no_step_runs_twice(tmp_path, limited, admin, schema):
    url, allow = limited
    with closing(Project(tmp_path, url)) as project:
        shop = project.tasks("""
            @sooner.step
            def charge() -> int:
                note("charged")
                until("end")
                return 7

            @app.task
            def order() -> int:
                return charge()
        """)
        worker, order = project.worker("--processes", 1, "--lease", 60), shop.order.enqueue()
        wait_for(lambda: project.notes("charged"))
        allow(0)
        kick = "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE usename = %s"
        wait_for(lambda: not admin.execute(kick, [schema]).fetchall())
        project.allow("end")
        wait_for(lambda: "has no connection to spare" in worker.log)
        allow(-1)
        assert order.result(60) == 7
        assert (order.refresh().attempts, project.notes("charged")) == (1, [""])


@pytest.mark.parametrize("kind", ["session", "disguising", "transaction"])
def test_a_proxy_that_keeps_sessions_gets_notifications_and_prepared_statements(
    postgres, schema, kind, caplog, monkeypatch
):
    monkeypatch.setattr("sooner.store.engines.postgres.connection.ECHO_SECONDS", 30.0)
    caplog.set_level(logging.INFO, "sooner")
    with or_skip(), ExitStack() as stack:
        front = (
            DisguisingProxy(postgres.port) if kind == "disguising" else PgBouncer(postgres, kind)
        )
        stack.enter_context(front)
        with psycopg.connect(front.url) as plain:
            assert plain.execute("SELECT pg_backend_pid()").fetchone() != (plain.info.backend_pid,)
        store = stack.enter_context(closing(open_store(f"{front.url}?schema={schema}")))
        listener = stack.enter_context(closing(store.db.listen("work")))
        store.enqueue([job("a")])
        pooled = kind == "transaction"
        assert isinstance(listener, PollingListener) == pooled
        assert ("behind a pooler" in caplog.text) == pooled
        assert bool(store.db.query("SELECT 1 FROM pg_prepared_statements")) != pooled
        assert pooled or wait_for(listener.read)


def test_a_pooler_that_changes_to_transaction_mode_costs_one_call(postgres, schema):
    with (
        or_skip(),
        PgBouncer(postgres, "session") as pooler,
        closing(open_store(f"{pooler.url}?schema={schema}")) as store,
    ):
        store.enqueue([job("a")])
        # Reads send no notification, which could be the first to meet the change.
        assert store.jobs.get("a")
        console = pooler.url.rpartition("/")[0] + "/pgbouncer"
        with psycopg.connect(console, autocommit=True) as operator:
            operator.execute("SET pool_mode = 'transaction'")
            operator.execute("RECONNECT")
        with pytest.raises(StoreUnavailable, match="stopped keeping sessions"):
            store.jobs.get("a")
            store.jobs.get("a")  # the pooler may switch only after a client's transaction
        store.enqueue([job(id_) for id_ in "bcd"])
        assert len(store.jobs.get_many(set("bcd"))) == 3
        assert not store.db.query("SELECT 1 FROM pg_prepared_statements")
