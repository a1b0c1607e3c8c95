"""Work grows no faster than a graph does. It is counted by the engine itself, not timed.

SOONER_GRAPH=10000 runs these at the size that is promised.
"""

import os
from contextlib import contextmanager

import psycopg
import pytest

from sooner.core.records import Selection
from tests.conftest import or_skip
from tests.servers import Postgres
from tests.store.driver import HOUR, job

SIZE = int(os.environ.get("SOONER_GRAPH", 120))

_ROWS_READ = """
    SELECT sum(pg_stat_get_tuples_returned(oid)) FROM pg_class
    WHERE relnamespace = CAST(CAST(:schema AS TEXT) AS regnamespace)
"""


@pytest.fixture(scope="module")
def postgres():
    """A server with nothing else on it: any other snapshot keeps dead rows in the count."""
    with or_skip(), Postgres() as server:
        with psycopg.connect(server.url, autocommit=True) as connection:
            connection.execute("ALTER SYSTEM SET autovacuum = off")
            connection.execute("SELECT pg_reload_conf()")
        yield server


@contextmanager
def counting(jobs):
    """Yield a function that says how much work the store's one connection has done."""
    db = jobs.store.db
    if hasattr(db, "schema"):

        def rows_read():
            if int(db.value("SELECT current_setting('server_version_num')")) >= 150000:
                jobs.query("SELECT pg_stat_force_next_flush()")
            else:  # a backend sends its counts at most twice a second, and they show as seldom
                for _ in range(2):
                    jobs.query("SELECT 1 FROM pg_sleep(0.6)")
            return jobs.query(_ROWS_READ, schema=db.schema)[0][0]

        yield rows_read
    else:
        steps = []
        with db.session() as session:
            session._connection.set_progress_handler(lambda: bool(steps.append(1)), 100)
        yield lambda: len(steps)


def chain(names):
    return [job(name, after=names[at - 1 : at]) for at, name in enumerate(names)]


def run_a_chain(jobs, names):
    jobs.store.enqueue(chain(names))
    assert [claim.id for claim in jobs.drain()] == names


def fail_a_chain_and_retry_it(jobs, names):
    jobs.store.enqueue(chain(names))
    jobs.end(jobs.claim(), "failed")
    assert jobs[names[-1]].state == "cancelled"
    assert jobs.store.control.retry(Selection()) == len(names)
    assert jobs.store.control.cancel(Selection()) == len(names)


def fan_out(jobs, names):
    jobs.add(names[0])
    for name in names[1:]:
        jobs.add(name, after=names[:1])
    assert len(jobs.drain()) == len(names)


def fan_in(jobs, names):
    jobs.store.enqueue([*map(job, names[:-1]), job(names[-1], after=names[:-1])])
    assert [claim.id for claim in jobs.drain(1)] == names


def fold(jobs, names):
    for name in names:
        jobs.add(name, coalesce="key")
    assert len(jobs.drain()) == 1


@pytest.mark.parametrize("shape", [run_a_chain, fail_a_chain_and_retry_it, fan_out, fan_in, fold])
def test_four_times_the_jobs_take_about_four_times_the_work(jobs, shape):
    work = []
    with counting(jobs) as done:
        for size in (SIZE // 4, SIZE):
            before = done()
            shape(jobs, [f"j{n}" for n in range(size)])
            jobs.wait(2 * HOUR)
            jobs.prune(seconds=HOUR)
            work.append(done() - before)
            assert jobs.counts() == {}
            jobs.worker = jobs.register()
            jobs.query("ANALYZE")  # as autovacuum would: the planner now takes the tables for empty
    assert 2 < work[1] / work[0] < 6  # a square would make it 16
