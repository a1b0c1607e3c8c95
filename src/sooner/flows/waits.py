"""`sleep`, `receive`, `join` and `task.call()`: waits that take no slot, and replay exactly."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self, TypeVar, overload

import msgspec

from sooner.client.context import job_for
from sooner.client.job import Job
from sooner.client.task import Enqueuer
from sooner.codec.codecs import MESSAGES, Unfit, ValueCodec, decode_untyped
from sooner.codec.convert import secret_names
from sooner.codec.secrets import MissingKey
from sooner.core import checks
from sooner.core.records import FINAL_STATES
from sooner.errors import InvalidInput, JobError, JobNotFound
from sooner.flows.definition import Step
from sooner.flows.flow import Flow
from sooner.flows.journal import exceptions, version_2
from sooner.flows.journal.arguments import short_hash
from sooner.flows.journal.writer import retrying
from sooner.flows.order.calls import current_step, origin, within
from sooner.flows.order.pending import Pending, Wait
from sooner.flows.step_call import StepCall
from sooner.store.flows.entries import Entry
from sooner.support.threads import in_thread

R = TypeVar("R")

MAX_COPIED = 64 << 10  # bytes of results that a join stores; more are re-read on each resume

Timeout = checks.Seconds | None


def sleep(seconds: checks.Seconds) -> None:
    """Free the job's slot, and resume it after this long."""
    for each in _sleeps(seconds):
        each.block()


async def asleep(seconds: checks.Seconds) -> None:
    for each in _sleeps(seconds):
        await each.await_()


@overload
def receive(name: str, timeout: Timeout = None) -> Any: ...
@overload
def receive(name: str, timeout: Timeout = None, *, type: type[R]) -> R: ...
def receive(name: str, timeout: Timeout = None, *, type: Any = Any) -> Any:
    """Return the next value given to `job.send(name, value)`, or raise TimeoutError."""
    return _Receive([name], timeout, type).block().value()


@overload
async def areceive(name: str, timeout: Timeout = None) -> Any: ...
@overload
async def areceive(name: str, timeout: Timeout = None, *, type: type[R]) -> R: ...
async def areceive(name: str, timeout: Timeout = None, *, type: Any = Any) -> Any:
    return (await _Receive([name], timeout, type).await_()).value()


def receive_any(names: Iterable[str], timeout: Timeout = None) -> tuple[str, Any]:
    """Return the name and the value of the next message that has one of these names."""
    wait = _Receive(names, timeout).block()
    return wait.entry.name, wait.value()


async def areceive_any(names: Iterable[str], timeout: Timeout = None) -> tuple[str, Any]:
    wait = await _Receive(names, timeout).await_()
    return wait.entry.name, wait.value()


def join(jobs: Iterable[Job[R]]) -> list[R]:
    """Wait until all of these have ended, and return their results in order.

    If any did not succeed, raise what `result()` does for the first of those.
    """
    wait = _Join(jobs)
    if wait.must_read_again:
        wait.read_jobs()
    return wait.block().values()


async def ajoin(jobs: Iterable[Job[R]]) -> list[R]:
    wait = _Join(jobs)
    if wait.must_read_again:
        with within(wait.entry):  # as in a step, the thread below is not recorded for replay
            await in_thread(wait.read_jobs)
    return (await wait.await_()).values()


def call(child: Enqueuer[..., Any], args: Any, kwargs: Any, *, is_async: bool) -> Any:
    """Carry out `task.call()`: a step that enqueues one child, and a join of that child."""

    async def awaited() -> Any:
        return (await ajoin([await StepCall(step, job, args, kwargs).make()]))[0]

    job, step = _open_flow("call").job, Step.enqueuing(child, is_async)
    return awaited() if is_async else join([StepCall(step, job, args, kwargs).make()])[0]


def _open_flow(call: str) -> Flow:
    job = job_for(call)
    flow: Flow = job.host.open(job)
    if current_step.get():
        cause = f"{call}() cannot suspend a step half-way: call it from the task itself"
        flow.halt.fail("InvalidWait", cause)
    return flow


class _Call(Wait):
    """A wait that the flow calls, either by blocking on it or by awaiting it."""

    def __init__(self, flow: Flow, entry: Entry, seconds: float | None) -> None:
        super().__init__(entry)
        self.flow = flow
        self.error: BaseException | None = None  # the live exception, if this run raised it
        self._is_replayed = entry.finished
        if not entry.finished:
            flow.set_deadline(entry, seconds)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Leave the job to a worker that has the key, if this one cannot decrypt what came."""
        try:
            yield
        except MissingKey as error:
            if self._is_replayed:
                self.flow.halt.lacks_key(error)
            self.flow.halt.now("interrupted")  # this run did work, so it counts as an attempt

    def block(self) -> Self:
        flow = self.flow
        if not self.entry.finished:
            flow.raise_if_cancelled(self.entry)
            with flow.halt.storing():
                self._wait()
        flow.take_turn(self.entry)
        return self._checked()

    async def await_(self) -> Self:
        sequencer = self.flow.sequencer_here(self.entry)
        if not self.entry.finished and self.flow.cancel.raised:
            self.flow.raise_if_cancelled(self.entry)
        with sequencer.watch.calling():
            await sequencer.turn(self.entry, self)
        return self._checked()

    def _wait(self) -> None:
        flow, pending = self.flow, Pending(self.flow.run, self.flow.writer)
        pending.add(self)
        flow.start_waiting(self.entry)
        while True:
            with flow.turns.polling:
                polled_at = pending.poll([self])
                pending.end_poll([self], polled_at)
                if self.due_at <= polled_at:
                    return flow.finish(self.entry, self, int(flow.run.on_side_thread))
            if (seconds := pending.stay(flow.replay_seconds)) is None:
                flow.suspend([self])
            time.sleep(seconds)

    def _checked(self) -> Self:
        if self.entry.error:
            error, self.error = self.error, None
            raise self.flow.raising(self.entry, error)
        return self


def _sleeps(seconds: checks.Seconds) -> Iterable[_Call]:
    """Yield the sleep to wait for. If an earlier run stored a shorter one, yield the rest too."""
    length, flow = checks.seconds(seconds, "a sleep"), _open_flow("sleep")
    first = last = flow.begin("sleep", "", None)
    yield _Call(flow, first, length)
    end = first.started_at + length
    while max(last.until or end, flow.run.now()) < end - 0.01 and not flow.run.fast_forward:
        last = flow.begin("sleep", "", f"the rest of {last.key}")
        yield _Call(flow, last, end - last.started_at)
    origin.set(first.key)


class _Receive(_Call):
    def __init__(self, names: Iterable[str], timeout: Timeout, type_: Any = Any) -> None:
        self._codec = None if type_ is Any else ValueCodec(type_)
        seconds = None if timeout is None else checks.seconds(timeout, "timeout")
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise InvalidInput(f"receive_any() takes a list of names, got {names!r:.60}")
        self.names = tuple(sorted({checks.name(name, "a message's name") for name in names}))
        if not self.names:
            raise InvalidInput("receive_any() needs at least one name")
        flow, text = _open_flow("receive"), "\n".join(self.names)
        super().__init__(flow, entry := flow.begin("receive", text, text), seconds)
        if entry.finished and entry.result is None and entry.error is None:
            self._time_out()  # Sooner 0.2 stored a timeout as no result and no error

    def finish(self) -> None:
        """A message that does not fit is the call's exception, so a retry takes the next one."""
        if self.message:
            self.entry.name = self.message.name
            try:
                self.entry.result = self._to_store(self.message.value)
            except Unfit as error:
                self._raise(self._unfit(error))
        else:
            self._time_out()

    def _to_store(self, text: str) -> str:
        """Check a message, and encrypt its secrets, since a sender may have given plain JSON."""
        if self._codec:
            with suppress(MissingKey):  # `value` meets this again, and leaves the job to others
                value = self._codec.decode(text.encode())
                if secret_names("", self._codec.type, []):
                    return MESSAGES.encode(value).decode()
        return text

    def _time_out(self) -> None:
        names, job = " or ".join(map(repr, self.names)), self.flow.run.claim.id
        self._raise(TimeoutError(f"no message {names} was sent to job {job} in time"))

    def _raise(self, error: Exception) -> None:
        self.error, self.entry.error = error, exceptions.encode(error)

    def _unfit(self, error: Unfit) -> InvalidInput:
        return InvalidInput(f"the message {self.entry.name!r}{error}")

    def value(self) -> Any:
        text = (self.entry.result or "").encode()
        try:
            with self.decoding():
                return self._codec.decode(text) if self._codec else decode_untyped(text)
        except Unfit as error:
            raise self._unfit(error) from None


class _Join(_Call):
    """A join is identified by its jobs' ids, so changed code cannot get other jobs' results."""

    def __init__(self, jobs: Iterable[Job[Any]]) -> None:
        handles = list(jobs) if isinstance(jobs, Iterable) else None
        if handles is None or not all(isinstance(job, Job) for job in handles):
            raise InvalidInput("join() takes a list of the handles that enqueue returns")
        flow = _open_flow("join")
        if loose := [job for job in handles if not job.repeatable]:
            flow.halt.fail(
                "InvalidJoin",
                f"a job of {loose[0].task} comes from outside any step's result, so a resume"
                " would not find it again: enqueue it in a @sooner.step that returns its handle",
            )
        self.ids = tuple(job.id for job in handles)
        self._tasks = [job.task for job in handles]
        self._results: list[str] | None = None
        self._unsuccessful: list[str] = []
        old_digest = partial(version_2.join_digest, list(self.ids))
        entry = flow.begin("join", "", short_hash("\n".join(self.ids).encode()), None, old_digest)
        super().__init__(flow, entry, None)
        if not self.ids:
            self._results, self.came_at = [], entry.started_at
        elif entry.result and entry.result.startswith("[") and not entry.error:
            self._results = msgspec.json.decode(entry.result)

    @property
    def must_read_again(self) -> bool:
        return self.entry.finished and not self.entry.error and self._results is None

    def read_jobs(self) -> None:
        flow, jobs = self.flow, self.flow.backend.store.jobs
        records = {record.id: record for record in retrying(jobs.get_many, set(self.ids))}
        self.unfinished = [r.id for r in records.values() if r.state not in FINAL_STATES]
        if self.unfinished:  # a joined job was retried after it was seen to have ended
            return
        self._unsuccessful = [r.id for r in records.values() if r.state != "succeeded"]
        try:
            for id_ in self.ids:
                if id_ not in records:
                    flow.writer.check_not_undone()
                    raise JobNotFound(f"cannot join job {id_}: it never existed, or it was deleted")
                if records[id_].state != "succeeded" or records[id_].error:
                    Job.of(flow.backend, records[id_]).outcome(0)
            self._results = [bytes(records[id_].result).decode() for id_ in self.ids]
        except (JobError, JobNotFound) as error:
            if self.entry.finished:
                raise
            self.error = error.with_traceback(None)
            vars(error)["joined"] = True
        self.came_at = max([self.entry.started_at, *(r.finished_at or 0 for r in records.values())])

    def finish(self) -> None:
        stored: object = self._results
        if isinstance(self.error, Exception):
            self.entry.error, stored = exceptions.encode(self.error), self._unsuccessful
        elif sum(len(each) + 3 for each in self._results or ()) > MAX_COPIED:
            stored = {"ids": self.ids}
        self.entry.result = msgspec.json.encode(stored).decode()

    def values(self) -> list[Any]:
        decode = self.flow.backend.decode_result
        with self.decoding():
            return list(map(decode, self._tasks, map(str.encode, self._results or ())))
