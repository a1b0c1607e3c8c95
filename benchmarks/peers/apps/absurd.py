"""Absurd, on PostgreSQL. A job is a task with no steps."""

import psycopg
from absurd_sdk import Absurd, TaskContext
from absurdctl import BUNDLED_SCHEMA_SQL

from benchmarks.harness import stamps
from benchmarks.peers.apps import URL, settings

connection = psycopg.connect(URL, autocommit=True)
app = Absurd(connection)


@app.register_task("mark")
def mark(number: int, context: TaskContext) -> None:
    stamps.mark(number)


async def connect() -> None:
    connection.execute(BUNDLED_SCHEMA_SQL)
    app.create_queue()


enqueue = {"mark": lambda number: app.spawn("mark", number)}


def unsettled() -> int:
    running = "SELECT count(*) FROM absurd.r_default WHERE state = 'running'"
    return connection.execute(running).fetchone()[0]


if __name__ == "__main__":
    app.start_worker(**settings())
