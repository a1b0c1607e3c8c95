"""What a transactional enqueue costs an application's own commits, on PostgreSQL.

Sixteen processes each insert an order and commit, over and over, with a flush that takes 5 ms.
Each transaction also inserts a plain row of about a job's size, or else enqueues a job.
"""

import argparse
import logging
import multiprocessing
import statistics
import time
import uuid
from contextlib import closing

import psycopg

import sooner
from benchmarks.harness.console import describe_machine, figure, print_table
from tests.servers import Postgres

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
    commits = 0
    with psycopg.connect(url, options=SLOW_FLUSH) as connection:
        while time.monotonic() < end:
            [(order,)] = connection.execute("INSERT INTO orders (total) VALUES (1) RETURNING id")
            if enqueues:
                ship.using(connection=connection).enqueue(order)
            else:
                row = uuid.uuid4().hex, f"{order:150}"
                connection.execute("INSERT INTO outbox (id, body) VALUES (%s, %s)", row)
            connection.commit()
            commits += start <= time.monotonic() < end
    return commits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3.0, help="of each run")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    describe_machine(["postgres"])
    logging.getLogger("sooner").setLevel(logging.ERROR)
    rates: dict[bool, list[float]] = {False: [], True: []}
    with Postgres() as server, multiprocessing.get_context("fork").Pool(CLIENTS) as clients:
        with psycopg.connect(server.url) as connection:
            connection.execute(TABLES)
        with closing(sooner.App(server.url)) as creator:
            creator.store.jobs.counts()
        for enqueues in [False, True] * options.rounds:
            start = time.monotonic() + 1  # for all to connect
            run = server.url, enqueues, start, start + options.seconds
            commits = clients.starmap(commit_for, [run] * CLIENTS, chunksize=1)
            rates[enqueues].append(sum(commits) / options.seconds)
    rows = [
        (name, figure(statistics.median(runs)), ", ".join(map(figure, runs)))
        for name, runs in zip(("a plain INSERT", "an enqueue"), rates.values(), strict=True)
    ]
    print_table(("With", "Commits a second", "Each run"), rows)
    ratio = statistics.median(rates[True]) / statistics.median(rates[False])
    print(f"\nThe ratio is {ratio:.2f}.")


if __name__ == "__main__":
    main()
