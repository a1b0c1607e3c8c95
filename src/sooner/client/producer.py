"""Storing jobs: in batches, in shared commits, and under queues' caps."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct

from sooner.client.backend import Backend
from sooner.client.job import Job
from sooner.client.transactions import ajoin, join
from sooner.codec.secrets import compared
from sooner.codec.values import same_json
from sooner.core.records import NewJob, Selection, fold_key
from sooner.errors import InvalidInput, JobNotFound, QueueFull
from sooner.support.threads import in_thread

if TYPE_CHECKING:
    import asyncio

RECOUNT_SECONDS = 1.0


class InsertBatch(Struct):
    """Jobs that are stored all or not at all, and their handles."""

    jobs: list[NewJob]
    handles: list[Job[Any]]
    connection: object = None

    @classmethod
    def joined(cls, batches: "Sequence[InsertBatch]") -> Self:
        jobs = [job for batch in batches for job in batch.jobs]
        return cls(jobs, [handle for batch in batches for handle in batch.handles])


class _Block(InsertBatch):
    """The enqueues of one `with app.batch()` block, or of one step, which are stored at its end."""

    outer: "_Block | None" = None  # the block around a batch's block, if there is one
    of_step: bool = False
    open: bool = True

    def add(self, batch: InsertBatch) -> bool:
        """Collect jobs to store when this block (a batch or a step) ends, or return False.

        False means that the caller must store them. That happens if a step gave them `connection=`,
        or if the block has already ended, since an asyncio task started in it can outlive it.
        """
        if not self.open or (self.of_step and batch.connection is not None):
            return False
        if batch.connection is not None and batch.connection is not self.connection:
            raise InvalidInput("within a batch, give connection= to app.batch() itself")
        self.jobs += batch.jobs
        self.handles += batch.handles
        return True


class Batch:
    """Collects the app's enqueues within a `with` block, and stores them together at its end.

    It keeps no jobs itself, so it can be entered again, and by several threads at once.
    """

    def __init__(self, producer: "Producer", connection: object) -> None:
        self._producer = producer
        self._connection = connection

    def __enter__(self) -> Self:
        self._producer.block.set(_Block([], [], self._connection, self._producer.block.get()))
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        held = self._leave()
        if error is None:
            self._producer.send(held)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, error: type[BaseException] | None, *_: object) -> None:
        held = self._leave()
        if error is None:
            await self._producer.asend(held)

    def _leave(self) -> InsertBatch:
        block = self._producer.block.get()
        assert block is not None
        block.open = False
        self._producer.block.set(block.outer)
        return block


class Producer:
    def __init__(self, backend: Backend, caps: Mapping[str, int]) -> None:
        self.backend = backend
        self._caps = caps
        self._lengths: dict[str, tuple[int, float]] = {}  # queue: (ready jobs, when to recount)
        # Batches awaiting the next commit, keyed by (event loop, whether they may wait for a lock).
        self._pending: dict[object, list[tuple[InsertBatch, asyncio.Future[None]]]] = {}
        self._flushes: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly
        self.block: ContextVar[_Block | None] = ContextVar("sooner.batch", default=None)

    @contextmanager
    def held(self) -> Iterator[InsertBatch]:
        """Collect a step's enqueues to store with its result, except those with `connection=`."""
        before = self.block.set(block := _Block([], [], of_step=True))
        try:
            yield block
        finally:
            block.open = False
            self.block.reset(before)

    def in_step(self) -> bool:
        """Say whether the caller runs within a step, perhaps in a batch inside it."""
        block = self.block.get()
        while block and not block.of_step:
            block = block.outer
        return block is not None

    def send(self, batch: InsertBatch) -> list[Job[Any]]:
        """Store jobs, or add them to the open batch, step or transaction. Return their handles."""
        if not batch.jobs or ((block := self.block.get()) and block.add(batch)):
            return batch.handles
        if batch.connection is None:
            self.store(batch)
        else:
            join(self.backend, batch.connection, partial(self.store, batch))
        return batch.handles

    async def asend(self, batch: InsertBatch) -> list[Job[Any]]:
        if not batch.jobs or ((block := self.block.get()) and block.add(batch)):
            return batch.handles
        if batch.connection is None:
            await self._store_soon(batch)
        else:
            await ajoin(self.backend, batch.connection, partial(self.store, batch))
        return batch.handles

    def _store_soon(self, batch: InsertBatch) -> "asyncio.Future[None]":
        """Queue a batch to be stored. Batches that arrive during one commit share the next."""
        import asyncio

        loop = asyncio.get_running_loop()
        stored = loop.create_future()
        # A job with `id=` or `after=` may have to wait for another transaction, so such jobs are
        # committed separately, where they cannot delay ordinary jobs.
        key = (loop, any(job.named or job.after for job in batch.jobs))
        if key not in self._pending:
            self._pending[key] = []
            flush = loop.create_task(self._flush(key))
            self._flushes.add(flush)
            flush.add_done_callback(self._flushes.discard)
        self._pending[key].append((batch, stored))
        return stored

    async def _flush(self, key: object) -> None:
        try:
            while waiting := self._pending[key]:
                self._pending[key] = []
                errors = await in_thread(partial(self._store_each, [item[0] for item in waiting]))
                for (_, stored), error in zip(waiting, errors, strict=True):
                    if not stored.done():
                        stored.set_exception(error) if error else stored.set_result(None)
        finally:
            del self._pending[key]

    def _store_each(self, batches: list[InsertBatch]) -> list[Exception | None]:
        """Store batches together. If one is refused, halve the list until it fails alone."""
        try:
            self.store(InsertBatch.joined(batches))
        except Exception as error:
            if len(batches) == 1 or not isinstance(error, InvalidInput | JobNotFound | QueueFull):
                return [error] * len(batches)
            half = len(batches) // 2
            return self._store_each(batches[:half]) + self._store_each(batches[half:])
        return [None] * len(batches)

    def store(self, batch: InsertBatch, connection: object = None, **hooks: Any) -> None:
        if self.backend.hints.wanted:
            self.backend.hints.refresh(self.backend.store, batch.jobs)
        if self._caps:
            self._check_caps(batch.jobs)
        enqueue = self.backend.store.enqueue
        if states := enqueue(batch.jobs, connection=connection, same=self._same, **hooks):
            for job, handle in zip(batch.jobs, batch.handles, strict=True):
                handle.existed = job.existed
                handle.state = states.get(handle.id, handle.state)

    def _same(self, task: str, one: str, other: str) -> bool:
        codec = self.backend.codecs.get(task)
        return codec.same(one, other) if codec else same_json(compared(one), compared(other))

    def _check_caps(self, jobs: list[NewJob]) -> None:
        """Raise `QueueFull` if these jobs would take a queue past its `max_ready`.

        Counting is slow, so a count is reused for a second, with this process's enqueues added.
        """
        for queue in {job.kind.queue for job in jobs}:
            if (cap := self._caps.get(queue)) is None:
                continue
            due = [job for job in jobs if job.kind.queue == queue and not (job.delay or job.after)]
            runs = {fold_key(job) or job.id for job in due}
            adding = len(runs) or 1  # even a delayed job is refused if the queue is full
            length, trusted_until = self._lengths.get(queue, (0, -math.inf))
            store, now = self.backend.store, time.monotonic()
            if now > trusted_until or length + adding > cap:
                committing = store.enqueue.ready_on_commit(queue)
                length = store.jobs.count(Selection(states=("ready",), queue=queue))
                length += len(committing)
                trusted_until = now + RECOUNT_SECONDS
                # A job that reuses an id, or coalesces with a ready job, takes no room.
                named = tuple(job.id for job in jobs if job.named)
                adding -= store.jobs.count(Selection(ids=named, queue=queue)) if named else 0
                adding -= store.enqueue.ready_primaries(due)
                adding -= len(committing & {fold_key(job) for job in due})
            if adding > 0 and length + adding > cap:
                raise QueueFull(
                    f"cannot add {adding} to queue {queue!r}: {length} jobs are ready in it, and"
                    f" its cap is {cap}; send fewer, try later, or add workers"
                )
            self._lengths[queue] = (length + max(0, adding), trusted_until)
