"""`sleep`, `receive` and `join`: waits that hold no slot, and end the same way on every resume."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar, overload

import msgspec
from msgspec.structs import replace

from sooner.client import checks
from sooner.client.codec import Unfit, ValueCodec, decode_untyped
from sooner.client.context import CurrentJob
from sooner.client.control_flow import Suspended
from sooner.client.flow import QUIET_SECONDS
from sooner.client.job import Job, running
from sooner.client.journal import decode_exception, encode_exception, retrying
from sooner.client.step_keys import NO_ARGUMENTS, digest, scope
from sooner.client.threads import in_thread
from sooner.errors import InvalidInput, JobError, JobNotFound, SoonerError
from sooner.store.steps import StepKind, StepRecord

R = TypeVar("R")

POLL_SECONDS = 0.25  # of a wait whose job stays on its slot, as other branches are running steps
SHORT_SLEEP = 0.25  # a sleep up to this long keeps its slot, if a resume would take longer
MAX_COPIED = 64 << 10  # bytes of children's results; more are read from them on each resume


def sleep(seconds: checks.Seconds) -> None:
    """Free the job's slot, and resume it after this long."""
    _Sleep(seconds).wait()


async def asleep(seconds: checks.Seconds) -> None:
    await _Sleep(seconds).await_()


@overload
def receive(name: str, timeout: checks.Seconds | None = None) -> Any: ...
@overload
def receive(name: str, timeout: checks.Seconds | None = None, *, type: type[R]) -> R: ...
def receive(name: str, timeout: checks.Seconds | None = None, *, type: Any = Any) -> Any:
    """Return the next value given to `job.send(name, value)`, or raise TimeoutError."""
    return _Receive(name, timeout, type).wait()


@overload
async def areceive(name: str, timeout: checks.Seconds | None = None) -> Any: ...
@overload
async def areceive(name: str, timeout: checks.Seconds | None = None, *, type: type[R]) -> R: ...
async def areceive(name: str, timeout: checks.Seconds | None = None, *, type: Any = Any) -> Any:
    return await _Receive(name, timeout, type).await_()


def join(jobs: Iterable[Job[R]]) -> list[R]:
    """Wait until all of these have ended, and return their results in order.

    If any did not succeed, raise what `result()` does for the first of those.
    """
    return list(_Join(jobs).wait())


async def ajoin(jobs: Iterable[Job[R]]) -> list[R]:
    return list(await _Join(jobs).await_())


class _Wait(ABC):
    """A wait is a stored record. Each run polls it, and suspends the job unless it is over."""

    def __init__(
        self, kind: StepKind, name: str, seconds: float | None, key: str | None = None
    ) -> None:
        job: CurrentJob | None = running.get(None)
        if job is None:
            raise SoonerError(
                f"{kind}() suspends a job, and there is none here: enqueue the task,"
                " and in a test run it with sooner.testing.run_jobs"
            )
        self.job, self.flow = job, job.host.open_flow()
        if scope.get():
            cause = f"{kind}() cannot suspend a step half-way: call it from the task itself"
            self.flow.fail("InvalidWait", cause)
        key = key or self.flow.keys.next(f"{kind} {name}", NO_ARGUMENTS)
        now = self.flow.now()
        until = None if seconds is None else now + seconds
        self.record = StepRecord(key, name, kind, job.attempt, now, None, until)

    def wait(self) -> Any:
        if not self._replay():
            with self.flow.storing():
                if not self._poll():
                    self.flow.halt(Suspended("suspended"))
        return self.value()

    async def await_(self) -> Any:
        import asyncio

        flow, polling = self.flow, None
        await flow.aload()
        over = self._replay()
        if not over and self.record.attempt is None:  # let the code cancel it again, as it did
            with flow.busy(waiting=True):
                await asyncio.sleep(QUIET_SECONDS)
        try:
            while not over:
                with flow.busy(waiting=True), flow.storing():
                    polling = asyncio.ensure_future(in_thread(self._poll))
                    over = await asyncio.shield(polling)
                if not over and await flow.quiet(POLL_SECONDS):
                    flow.halt(Suspended("suspended"))
        except asyncio.CancelledError:
            if polling and not flow.halted:
                await asyncio.wait([polling])
                self.abandon()
            raise
        return self.value()

    def abandon(self) -> None:
        """Keep a wait that the task has cancelled from holding the job or taking its messages."""
        if self.record.finished_at is None:
            self.flow.journal.save_later(replace(self.record, attempt=None))

    def _replay(self) -> bool:
        """Take up the wait as an earlier run left it, and say whether it is over."""
        self.record = self.flow.stored(self.record.key) or self.record
        if self.record.finished_at is None:
            self.flow.begin(f"{self.record.kind}()")
        return self.record.finished_at is not None

    def _poll(self) -> bool:
        new = self.record.finished_at is None
        self.poll()
        if new and self.record.succeeded:
            self.job.regain_retries()
        return self.record.finished_at is not None

    def poll(self) -> None:
        self.record = self.flow.journal.poll(self.record)

    @abstractmethod
    def value(self) -> Any: ...


class _Sleep(_Wait):
    def __init__(self, seconds: checks.Seconds) -> None:
        super().__init__("sleep", "", length := checks.seconds(seconds, "a sleep"))
        self.record.arguments, self.record.path = str(length), self.flow.keys.path()

    def _replay(self) -> bool:
        own = self.record
        own.key = self.flow.journal.finder.key_of(own.key, own.path, own.arguments or "")
        return super()._replay()

    def poll(self) -> None:
        left = (self.record.until or 0.0) - self.flow.now()
        if self.flow.journal.resumed and 0 < left <= min(
            SHORT_SLEEP, self.flow.replay_seconds or 0.0
        ):
            time.sleep(left)
        super().poll()

    def value(self) -> None:
        return None


class _Receive(_Wait):
    def __init__(self, name: str, timeout: checks.Seconds | None, type_: Any) -> None:
        seconds = None if timeout is None else checks.seconds(timeout, "timeout")
        super().__init__("receive", checks.name(name, "a message's name"), seconds)
        self._type = type_

    def value(self) -> Any:
        name, result = self.record.name, self.record.result
        if result is None:
            raise TimeoutError(f"no message {name!r} was sent to job {self.job.id} in time")
        if self._type is Any:
            return decode_untyped(result.encode())
        try:
            return ValueCodec(self._type).decode(result.encode())
        except Unfit as error:
            raise InvalidInput(f"the message {name!r}{error}") from None


class _Join(_Wait):
    """A join's key is made of its jobs' ids, so changed code cannot get other jobs' results."""

    def __init__(self, jobs: Iterable[Job[Any]]) -> None:
        handles = list(jobs) if isinstance(jobs, Iterable) else None
        if handles is None or not all(isinstance(job, Job) for job in handles):
            raise InvalidInput("join() takes a list of the handles that enqueue returns")
        self._ids = [job.id for job in handles]
        self._tasks = [job.task for job in handles]
        self._results: list[str] = []
        super().__init__("join", "", None, key=f"join {digest(((self._ids,), {}))}")
        if loose := [job for job in handles if not job.repeatable]:
            self.flow.fail(
                "InvalidJoin",
                f"a job of {loose[0].task} comes from outside any step's result, so a resume"
                " would not find it again: enqueue it in a @sooner.step that returns its handle",
            )

    def _replay(self) -> bool:
        if super()._replay() and self.record.result:
            self._results = msgspec.json.decode(self.record.result)
        return bool(self.record.result or self.record.error)

    def poll(self) -> None:
        flow, store = self.flow, self.flow.backend.store
        if self.record.key not in flow.journal.records:
            retrying(partial(store.steps.keep, flow.host.claim, self._ids))
        if pending := retrying(partial(store.jobs.unfinished, self._ids)):
            flow.joining[self.record.key] = list(pending)
            super().poll()
        else:
            flow.joining.pop(self.record.key, None)
            self._finish()

    def abandon(self) -> None:
        super().abandon()
        self.flow.joining[self.record.key] = []

    def _finish(self) -> None:
        flow = self.flow
        finished = replace(self.record, attempt=self.job.attempt, finished_at=flow.now())
        try:
            self._results = self._read()
        except JobError as error:
            error.joined = True
            self.record = replace(finished, error=encode_exception(error))
            flow.journal.save_later(self.record)
        except TimeoutError:  # one has been retried just now
            self.poll()
        else:
            if self.record.finished_at is None:
                if sum(map(len, self._results)) + 3 * len(self._results) <= MAX_COPIED:
                    finished.result = msgspec.json.encode(self._results).decode()
                self.record = finished
                flow.journal.save(finished)

    def _read(self) -> list[str]:
        backend = self.flow.backend
        found = retrying(partial(backend.store.jobs.get_many, set(self._ids)))
        records = {record.id: record for record in found}
        for id_ in self._ids:
            if id_ not in records:
                self.flow.journal.check_not_undone()
                raise JobNotFound(f"cannot join job {id_}: it never existed, or it was deleted")
            if records[id_].state != "succeeded" or records[id_].error:
                Job.of(backend, records[id_]).outcome(0)
        return [bytes(records[id_].result).decode() for id_ in self._ids]

    def value(self) -> list[Any]:
        if self.record.error and (error := decode_exception(self.record.error)):
            self.flow.keys.note_raised(self.record.key)
            raise error
        decode = self.flow.backend.decode_result
        return list(map(decode, self._tasks, map(str.encode, self._results)))
