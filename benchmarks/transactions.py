"""What a transactional enqueue costs an application's own commits, on PostgreSQL.

Sixteen processes each insert an order and commit, over and over, with a flush that takes 5 ms.
Each transaction also inserts a plain row of about a job's size, or else enqueues a job.
"""

import multiprocessing
import time
import uuid

import psycopg

import sooner
from benchmarks.harness.bench import Bench, Figures, on
from benchmarks.harness.trial import Trial
from sooner.store import open_store

CLIENTS = 16
SLOW_FLUSH = "-c commit_delay=5000 -c commit_siblings=0"
TABLES = """
    CREATE TABLE orders (id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY, total INTEGER);
    CREATE TABLE outbox (
        seq BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id TEXT UNIQUE, body TEXT
    );
"""

app = sooner.App()


@app.task
def ship(order: int) -> None: ...


def commit_for(url: str, enqueues: bool, start: float, end: float) -> int:
    """Return how many transactions were committed between the two times."""
    app.use(url)
    count = 0
    with psycopg.connect(url, options=SLOW_FLUSH) as connection:
        while time.monotonic() < end:
            [(order,)] = connection.execute("INSERT INTO orders (total) VALUES (1) RETURNING id")
            if enqueues:
                ship.using(connection=connection).enqueue(order)
            else:
                row = uuid.uuid4().hex, f"{order:150}"
                connection.execute("INSERT INTO outbox (id, body) VALUES (%s, %s)", row)
            connection.commit()
            count += start <= time.monotonic() < end
    return count


@on("postgres")
def commits(bench: Bench) -> Figures:
    """Commits a second with an enqueue in each transaction, beside a plain INSERT."""
    clients, seconds, rates = bench.sized(CLIENTS), max(0.2, 3 * bench.size), []
    with (
        Trial(bench.servers, bench.engine, 1) as trial,
        multiprocessing.get_context("fork").Pool(clients) as pool,
    ):
        with psycopg.connect(trial.url) as connection:
            connection.execute(TABLES)
        open_store(trial.url).close()
        for enqueues in (False, True):
            start = time.monotonic() + 1  # for all to connect
            runs = [(trial.url, enqueues, start, start + seconds)] * clients
            rates.append(sum(pool.starmap(commit_for, runs, chunksize=1)) / seconds)
    yield "with a plain INSERT", rates[0]
    yield "with an enqueue", rates[1]
    yield "ratio", rates[1] / rates[0]


MEASURES = (commits,)
