"""pgqueuer, on PostgreSQL through asyncpg. Its tasks are async only."""

import sys

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Job, PgQueuer, Queries

from benchmarks.harness.stamps import mark
from benchmarks.peers.apps import URL

new_loop = uvloop.new_event_loop
single: Queries
pooled: Queries


async def work(batch_size: int) -> None:
    queuer = PgQueuer(AsyncpgDriver(await asyncpg.connect(URL)))

    @queuer.entrypoint("amark")
    async def amark(job: Job) -> None:
        mark(int(job.payload))

    await queuer.run(batch_size=batch_size)


async def connect() -> None:
    global single, pooled
    single = Queries(AsyncpgDriver(await asyncpg.connect(URL)))
    pooled = Queries(AsyncpgPoolDriver(await asyncpg.create_pool(URL)))
    await single.install()


async def _one(number: int) -> None:
    await single.enqueue("amark", b"%d" % number)


async def _concurrent(number: int) -> None:
    await pooled.enqueue("amark", b"%d" % number)


async def _many(calls: list[tuple[int]]) -> None:
    await single.enqueue(["amark"] * len(calls), [b"%d" % call for call in calls], [0] * len(calls))


enqueue, aenqueue, enqueue_many = {"amark": _one}, {"amark": _concurrent}, {"amark": _many}


async def unsettled() -> int:
    return (await single.driver.fetch("SELECT count(*) FROM pgqueuer"))[0]["count"]


if __name__ == "__main__":  # in place of `pgq run`, which fails with current releases of Typer
    uvloop.run(work(int(sys.argv[1].removeprefix("--batch-size="))))
