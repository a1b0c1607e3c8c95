"""What 100,000 stored schedules cost an idle worker, and how fast it ticks those that are due."""

import argparse
import logging
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

import psutil

import sooner
from benchmarks.harness.console import describe_machine, print_table
from tests.servers import Postgres, wait_for

COUNT = 100_000
IDLE_SECONDS = 4.0
COPY = """
    INSERT INTO sooner.schedule
    SELECT new.name, expression, zone, task, next_at, set_at, version, options, payload
    FROM sooner.schedule, {rows name TEXT} AS new WHERE schedule.name = 'first'
"""

app = sooner.App()


@app.task(name="digest", queue="unserved")
def digest(account: str) -> None: ...


def idle_cpu(worker: subprocess.Popen) -> str:
    time.sleep(1.0)
    process = psutil.Process(worker.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(IDLE_SECONDS)
    return f"{(sum(process.cpu_times()[:2]) - before) / IDLE_SECONDS:.1%}"


def measure(url: str) -> list[str]:
    app.use(url)
    command = [sys.executable, "-m", "sooner", "worker", "benchmarks.schedules", "--url", url]
    with subprocess.Popen([*command, "--queue", "other"], stderr=subprocess.DEVNULL) as worker:
        try:
            wait_for(app.store.workers.live)
            none = idle_cpu(worker)
            app.schedule("first", "@yearly", digest, args=("acme",))
            with app.store.db.session() as session:
                session.query(COPY, rows=[(f"s{n}",) for n in range(1, COUNT)])
            many = idle_cpu(worker)
            with app.store.db.session() as session:
                session.query("UPDATE sooner.schedule SET next_at = {now}")
            time.sleep(4.0)
            with app.store.db.session() as session:
                sql = "SELECT count(*), max(enqueued_at) - min(enqueued_at) FROM sooner.job"
                [(ticks, seconds)] = session.query(sql)
        finally:
            worker.terminate()
    app.close()
    return [none, many, f"{ticks / seconds:,.0f}"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    logging.disable(logging.WARNING)
    with TemporaryDirectory() as folder, Postgres() as server:
        rows = [["SQLite", *measure(f"{folder}/sooner.db")], ["PostgreSQL", *measure(server.url)]]
    describe_machine(["sqlite", "postgres"])
    print_table(["Store", "Idle CPU, none", f"Idle CPU, {COUNT:,}", "Ticks a second"], rows)


if __name__ == "__main__":
    main()
