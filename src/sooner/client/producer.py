"""Building jobs and storing them: in batches, in shared commits, and under queues' caps."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sooner.client.backend import Backend
from sooner.client.job import Job, running
from sooner.client.options import Options
from sooner.client.transactions import ajoin, join
from sooner.codec.values import same_json
from sooner.core import checks, metadata
from sooner.core.kinds import Kind, size_bin
from sooner.core.records import NewJob, Selection, first_state, fold_key
from sooner.errors import InvalidArguments, InvalidInput, JobNotFound, QueueFull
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


class _Block:
    """The enqueues of one `with app.batch()` block."""

    def __init__(self, connection: object, outer: "_Block | None") -> None:
        self.held = InsertBatch([], [], connection)
        self.outer = outer
        self.open = True
        self.of_step = False

    def add(self, batch: InsertBatch) -> bool:
        """Return False if the block has ended: an asyncio task started in it can outlive it."""
        if not self.open or (self.of_step and batch.connection is not None):
            return False
        if batch.connection is not None and batch.connection is not self.held.connection:
            raise InvalidInput("within a batch, give connection= to app.batch() itself")
        self.held.jobs += batch.jobs
        self.held.handles += batch.handles
        return True


class Batch:
    """Holds back the app's enqueues within a `with` block, and stores them together at its end.

    It keeps no jobs itself, so it can be entered again, and by several threads at once.
    """

    def __init__(self, producer: "Producer", connection: object) -> None:
        self._producer = producer
        self._connection = connection

    def __enter__(self) -> Self:
        self._producer.block.set(_Block(self._connection, self._producer.block.get()))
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
        return block.held


class Producer:
    def __init__(self, backend: Backend, caps: Mapping[str, int]) -> None:
        self.backend = backend
        self._caps = caps
        self._lengths: dict[str, tuple[int, float]] = {}  # a queue's length, and until when
        self._outboxes: dict[object, list[tuple[InsertBatch, asyncio.Future[None]]]] = {}
        self._flushes: set[asyncio.Task[None]] = set()
        self.block: ContextVar[_Block | None] = ContextVar("sooner.batch", default=None)

    def build(
        self,
        task: str,
        options: Options,
        payloads: Sequence[bytes],
        derive: Callable[[NewJob], None] | None = None,
        auto: Sequence[Mapping[str, Any]] = (),
    ) -> InsertBatch:
        """Make a job and a handle of each encoded call. Every job is made here.

        `derive` fills in whatever follows from a job's arguments. For a task with `size="auto"`,
        `auto` holds the arguments of each call by name.
        """
        backend, parent = self.backend, running.get(None)
        tenant, inherited = options.tenant or "", parent and parent.tenant
        if (priority := options.priority) is None:
            priority = parent.priority if parent and self._in_step() else 0
        kind = Kind(options.queue, priority, task, options.label, size_bin(options.size), tenant)
        meta = options.meta
        if parent and parent.meta:
            meta = metadata.encode(parent.meta | metadata.decode(meta))
        delay, at, slack = options.timing()
        template = NewJob(
            id="",
            kind=kind,
            payload="",
            size=options.size,
            delay=delay,
            at=at,
            slack=slack,
            expires=options.expires,
            coalesce=options.coalesce,
            lock=options.lock,
            after=options.after,
            strict=not options.even_if_failed,
            meta=meta,
            named=options.id is not None,
        )
        # A task that this app lacks may have size="auto" where it is defined.
        hinted = options.size is None and (auto or task not in backend.codecs)
        jobs: list[NewJob] = []
        for id_, payload in zip(_new_ids(len(payloads)), payloads, strict=True):
            if len(payload) > backend.max_payload:
                raise InvalidArguments(
                    f"cannot enqueue {task}: its arguments take {len(payload):,} bytes, and the"
                    f" limit is {backend.max_payload:,}; pass a reference, or raise"
                    " App(max_payload=...)"
                )
            job = replace(template, id=options.id or id_, payload=payload.decode())
            if hinted:
                backend.hints.give(job, auto[len(jobs)] if auto else None)
            if derive:
                derive(job)
            if slack is not None and job.coalesce is None:  # then only equal calls are one
                job.coalesce = _call_key(payload)
            if inherited and not job.kind.tenant:
                job.kind = job.kind._replace(tenant=inherited)
            if backend.hooks.on_enqueue:
                backend.hooks.stamp(job)
            jobs.append(job)
        handles: list[Job[Any]] = [
            Job(backend, job.id, task, first_state(job), job.kind.tenant) for job in jobs
        ]
        if template.named:
            handles[0].repeatable = True
        return InsertBatch(jobs, handles, options.connection)

    @contextmanager
    def held(self) -> Iterator[InsertBatch]:
        """Hold back a step's enqueues for its checkpoint, but not those of another transaction."""
        block = _Block(None, None)
        block.of_step, before = True, self.block.set(block)
        try:
            yield block.held
        finally:
            block.open = False
            self.block.reset(before)

    def send(self, batch: InsertBatch) -> None:
        if self._batched(batch):
            return
        if batch.connection is None:
            self.store(batch)
        else:
            join(self.backend, batch.connection, partial(self.store, batch))

    async def asend(self, batch: InsertBatch) -> None:
        """Calls that overlap on one loop share a commit, and so its sync to disk."""
        import asyncio

        if self._batched(batch):
            return
        if batch.connection is not None:
            await ajoin(self.backend, batch.connection, partial(self.store, batch))
            return
        loop = asyncio.get_running_loop()
        stored = loop.create_future()
        # A job that names an id may have to wait for another transaction. Plain ones must not.
        key = (loop, any(job.named or job.after for job in batch.jobs))
        if key not in self._outboxes:
            self._outboxes[key] = []
            flush = loop.create_task(self._flush(key))
            self._flushes.add(flush)
            flush.add_done_callback(self._flushes.discard)
        self._outboxes[key].append((batch, stored))
        await stored

    def _in_step(self) -> bool:
        block = self.block.get()
        while block and not block.of_step:
            block = block.outer
        return block is not None

    def _batched(self, batch: InsertBatch) -> bool:
        block = self.block.get()
        return not batch.jobs or (block is not None and block.add(batch))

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
        return codec.same(one, other) if codec else same_json(one, other)

    def _check_caps(self, jobs: list[NewJob]) -> None:
        """Between counts, a queue's length is its last count plus what this process has added."""
        for queue in {job.kind.queue for job in jobs}:
            if (cap := self._caps.get(queue)) is None:
                continue
            due = [job for job in jobs if job.kind.queue == queue and not (job.delay or job.after)]
            runs = {fold_key(job) or job.id for job in due}
            adding = len(runs) or 1  # jobs that are not ready yet need only that it is not full
            length, trusted_until = self._lengths.get(queue, (0, -math.inf))
            store, now = self.backend.store, time.monotonic()
            if now > trusted_until or length + adding > cap:
                length = store.jobs.count(Selection(states=("ready",), queue=queue))
                trusted_until = now + RECOUNT_SECONDS
                # A repeat or a fold adds nothing, so it is taken even when the queue is full.
                named = tuple(job.id for job in jobs if job.named)
                adding -= store.jobs.count(Selection(ids=named, queue=queue)) if named else 0
                adding -= store.enqueue.ready_primaries(due)
            if adding > 0 and length + adding > cap:
                raise QueueFull(
                    f"cannot add {adding} to queue {queue!r}: {length} jobs are ready in it, and"
                    f" its cap is {cap}; send fewer, try later, or add workers"
                )
            self._lengths[queue] = (length + max(0, adding), trusted_until)


def _call_key(payload: bytes) -> str:
    """Alike whatever the order of the keys, at any depth. Numbers keep all their digits."""
    arguments = msgspec.json.Decoder(float_hook=msgspec.Raw).decode(payload)
    return checks.key(msgspec.json.encode(arguments, order="sorted").decode())


def _new_ids(count: int) -> list[str]:
    """Ids start with the time, and a list's are in order, so they land at the index's end."""
    millisecond = f"{time.time_ns() // 1_000_000:011x}"
    noise = os.urandom(8 * count).hex()
    return sorted([millisecond + noise[at : at + 15] for at in range(0, 16 * count, 16)])
