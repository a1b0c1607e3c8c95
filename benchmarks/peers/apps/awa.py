"""awa, on PostgreSQL with its queue storage. Its tasks are async only."""

import asyncio
from dataclasses import dataclass

import uvloop
from awa import AsyncClient, Job

from benchmarks.harness.stamps import mark
from benchmarks.peers.apps import URL, settings

new_loop = uvloop.new_event_loop
client: AsyncClient


@dataclass
class Mark:
    number: int


async def work() -> None:
    worker = AsyncClient(URL)

    @worker.task(Mark)
    async def amark(job: Job) -> None:
        mark(job.args.number)

    await worker.start([{"name": "default", **settings()}], poll_interval_ms=10)
    await asyncio.Event().wait()


async def connect() -> None:
    global client
    client = AsyncClient(URL)
    await client.migrate()
    await client.install_queue_storage()


async def _one(number: int) -> None:
    await client.insert(Mark(number))


async def _many(calls: list[tuple[int]]) -> None:
    await client.enqueue_many_copy([Mark(*call) for call in calls])


enqueue, aenqueue, enqueue_many = {"amark": _one}, {"amark": _one}, {"amark": _many}


def unsettled() -> int:
    return 0  # in its favour: after a drain, `queue_stats()` can take minutes


if __name__ == "__main__":
    uvloop.run(work())
