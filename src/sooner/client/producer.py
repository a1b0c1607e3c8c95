"""Getting jobs into the store: in batches, in shared commits, and under queues' caps."""

import math
import time
from collections.abc import Mapping
from contextvars import ContextVar, Token
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct

from sooner.client.job import Job
from sooner.client.threads import in_thread
from sooner.client.values import same_json
from sooner.errors import InvalidInput, JobNotFound, QueueFull
from sooner.store.engines.database import OnLoop
from sooner.store.records import NewJob, Selection

if TYPE_CHECKING:
    import asyncio

    from sooner.client.app import App

RECOUNT_SECONDS = 1.0


class InsertBatch(Struct):
    """Jobs that are stored all or not at all, and their handles."""

    jobs: list[NewJob]
    handles: list[Job[Any]]
    connection: object = None


class Batch:
    """Holds back the app's enqueues within a `with` block, and stores them together at its end."""

    def __init__(self, producer: "Producer", connection: object) -> None:
        self._producer = producer
        self._parcel = InsertBatch([], [], connection)
        self._token: Token[Batch | None] | None = None

    def add(self, parcel: InsertBatch) -> bool:
        """Return False if the block has ended: an asyncio task started in it can outlive it."""
        if self._token is None:
            return False
        if parcel.connection is not None and parcel.connection is not self._parcel.connection:
            raise InvalidInput("within a batch, give connection= to app.batch() itself")
        self._parcel.jobs += parcel.jobs
        self._parcel.handles += parcel.handles
        return True

    def __enter__(self) -> Self:
        self._token = self._producer.batch.set(self)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._leave() and error is None:
            self._producer.send(self._parcel)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._leave() and error is None:
            await self._producer.asend(self._parcel)

    def _leave(self) -> bool:
        assert self._token is not None
        self._producer.batch.reset(self._token)
        self._token = None
        return bool(self._parcel.jobs)


class Producer:
    def __init__(self, app: "App", caps: Mapping[str, int]) -> None:
        self._app = app
        self._caps = caps
        self._lengths: dict[str, tuple[int, float]] = {}  # a queue's length, and until when
        self._outboxes: dict[object, list[tuple[InsertBatch, asyncio.Future[None]]]] = {}
        self._flushes: set[asyncio.Task[None]] = set()
        self.batch: ContextVar[Batch | None] = ContextVar("sooner.batch", default=None)

    def send(self, parcel: InsertBatch) -> None:
        if not self._batched(parcel):
            self._store(parcel)

    async def asend(self, parcel: InsertBatch) -> None:
        """Calls that overlap on one loop share a commit, and so its sync to disk."""
        import asyncio

        if self._batched(parcel):
            return
        loop = asyncio.get_running_loop()
        if parcel.connection is not None:
            parcel.connection = OnLoop(parcel.connection, loop)
            await in_thread(partial(self._store, parcel))
            return
        stored = loop.create_future()
        # A job that names an id may have to wait for another transaction. Plain ones must not.
        key = (loop, any(job.named or job.after for job in parcel.jobs))
        if key not in self._outboxes:
            self._outboxes[key] = []
            flush = loop.create_task(self._flush(key))
            self._flushes.add(flush)
            flush.add_done_callback(self._flushes.discard)
        self._outboxes[key].append((parcel, stored))
        await stored

    def _batched(self, parcel: InsertBatch) -> bool:
        batch = self.batch.get()
        return not parcel.jobs or (batch is not None and batch.add(parcel))

    async def _flush(self, key: object) -> None:
        try:
            while outbox := self._outboxes[key]:
                self._outboxes[key] = []
                errors = await in_thread(partial(self._store_each, [item[0] for item in outbox]))
                for (_, stored), error in zip(outbox, errors, strict=True):
                    if not stored.done():
                        stored.set_exception(error) if error else stored.set_result(None)
        finally:
            del self._outboxes[key]

    def _store_each(self, parcels: list[InsertBatch]) -> list[Exception | None]:
        """Store parcels together. If one is refused, halve the list until it fails alone."""
        jobs = [job for parcel in parcels for job in parcel.jobs]
        try:
            self._store(
                InsertBatch(jobs, [handle for parcel in parcels for handle in parcel.handles])
            )
        except Exception as error:
            if len(parcels) == 1 or not isinstance(error, InvalidInput | JobNotFound | QueueFull):
                return [error] * len(parcels)
            half = len(parcels) // 2
            return self._store_each(parcels[:half]) + self._store_each(parcels[half:])
        return [None] * len(parcels)

    def _store(self, parcel: InsertBatch) -> None:
        if self._caps:
            self._check_caps(parcel.jobs)
        enqueue = self._app.store.enqueue
        if states := enqueue(parcel.jobs, connection=parcel.connection, same=self._same):
            for handle in parcel.handles:
                handle.state = states.get(handle.id, handle.state)

    def _same(self, task: str, one: str, other: str) -> bool:
        known = self._app.tasks.get(task)
        return known.codec.same(one, other) if known else same_json(one, other)

    def _check_caps(self, jobs: list[NewJob]) -> None:
        """Between counts, a queue's length is its last count plus what this process has added."""
        for queue in {job.kind.queue for job in jobs}:
            if (cap := self._caps.get(queue)) is None:
                continue
            due = [job for job in jobs if job.kind.queue == queue and not (job.delay or job.after)]
            runs = {j.id if j.coalesce is None else (j.kind.task, j.coalesce) for j in due}
            adding = len(runs) or 1  # jobs that are not ready yet need only that it is not full
            length, trusted_until = self._lengths.get(queue, (0, -math.inf))
            store, now = self._app.store, time.monotonic()
            if now > trusted_until or length + adding > cap:
                length = store.jobs.count(Selection(states=("ready",), queue=queue))
                trusted_until = now + RECOUNT_SECONDS
                # A repeat or a fold adds nothing, so it is taken even when the queue is full.
                named = tuple(job.id for job in jobs if job.named)
                adding -= store.jobs.count(Selection(ids=named, queue=queue)) if named else 0
                adding -= store.enqueue.ready_twins(due)
            if adding > 0 and length + adding > cap:
                raise QueueFull(
                    f"cannot add {adding} to queue {queue!r}: {length} jobs are ready in it, and"
                    f" its cap is {cap}; send fewer, try later, or add workers"
                )
            self._lengths[queue] = (length + max(0, adding), trusted_until)
