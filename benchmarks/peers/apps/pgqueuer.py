"""pgqueuer, on PostgreSQL through asyncpg. Its tasks are async only."""

import asyncio
import json
from functools import partial

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Job, PgQueuer, Queries

from benchmarks.harness.stamps import SPAN, mark
from benchmarks.peers.apps import SHOP_TASKS, URL, settings

new_loop = uvloop.new_event_loop
single: Queries
pooled: Queries


async def work() -> None:
    queuer = PgQueuer(AsyncpgDriver(await asyncpg.connect(URL)))

    @queuer.entrypoint("amark")
    async def amark(job: Job) -> None:
        mark(int(job.payload))

    @queuer.entrypoint("span", concurrency_limit=1)
    async def span(job: Job) -> None:
        mark(2 * int(job.payload))
        await asyncio.sleep(SPAN)
        mark(2 * int(job.payload) + 1)

    async def nap(job: Job) -> None:
        number, seconds = json.loads(job.payload)
        await asyncio.sleep(seconds)
        mark(number)

    for name in SHOP_TASKS:
        queuer.entrypoint(name)(nap)
    await queuer.run(**settings())


async def connect() -> None:
    global single, pooled
    single = Queries(AsyncpgDriver(await asyncpg.connect(URL)))
    pooled = Queries(AsyncpgPoolDriver(await asyncpg.create_pool(URL)))
    await single.install()


async def _one(task: str, number: int) -> None:
    await single.enqueue(task, b"%d" % number)


async def _nap(task: str, number: int, seconds: float, size: float | None) -> None:
    await pooled.enqueue(task, json.dumps([number, seconds]).encode())


async def _concurrent(number: int) -> None:
    await pooled.enqueue("amark", b"%d" % number)


async def _many(calls: list[tuple[int]]) -> None:
    await single.enqueue(["amark"] * len(calls), [b"%d" % call for call in calls], [0] * len(calls))


enqueue = {task: partial(_one, task) for task in ("amark", "span")}
aenqueue = {"amark": _concurrent} | {task: partial(_nap, task) for task in SHOP_TASKS}
enqueue_many = {"amark": _many}


async def unsettled() -> int:
    return (await single.driver.fetch("SELECT count(*) FROM pgqueuer"))[0]["count"]


if __name__ == "__main__":  # in place of `pgq run`, which fails with current releases of Typer
    uvloop.run(work())
