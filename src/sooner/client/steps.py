"""`@sooner.step`: a function whose result is stored with the job that calls it."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar, overload

from msgspec.structs import replace

from sooner.client import checks
from sooner.client.codec import Codec, Unfit
from sooner.client.context import CurrentJob
from sooner.client.control_flow import Defer, GiveUp, Suspended
from sooner.client.job import handles_of, running
from sooner.client.journal import decode_exception, encode_exception
from sooner.client.producer import InsertBatch
from sooner.client.step_keys import Arguments, Scope, current_branch, digest, quick_digest, scope
from sooner.client.task import name_of
from sooner.client.threads import in_thread
from sooner.errors import InvalidInput
from sooner.store.steps import StepRecord

P = ParamSpec("P")
R = TypeVar("R")

_NOT_STORED: Any = object()


@overload
def step(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def step(*, name: str | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def step(function: Callable[..., Any] | None = None, /, *, name: str | None = None) -> Any:
    """Store the function's result with the job that calls it, so that it is not run again.

    Outside a job it is a plain function. Give `name` its old name if you rename or move it.
    """
    if function is None:
        return functools.partial(step, name=name)
    if not callable(function):
        raise InvalidInput(f"@step takes a function, got {function!r:.60}: use @step(name=...)")
    known_as = name_of(function, in_class=True) if name is None else checks.name(name, "name")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidInput(f"the step {known_as} is a generator, which cannot be stored")
    codec = Codec(function, known_as)
    is_async = any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function))))

    # Not `async def`: a call takes its number as it is made, and not when it is first awaited.
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (job := running.get(None)) is None:
            return function(*args, **kwargs)
        each = _Call(job, known_as, codec, (args, kwargs))
        return each.arun(function) if is_async else each.run(function)

    mark = getattr(inspect, "markcoroutinefunction", None)  # from Python 3.12
    return mark(call) if is_async and mark else call


class _Call:
    def __init__(self, job: CurrentJob, name: str, codec: Codec, arguments: Arguments) -> None:
        self._job = job
        self._flow = job.host.open_flow()
        self._name = name
        self._codec = codec
        self._arguments = arguments
        self._key = self._flow.keys.next(name, arguments)
        self._path = self._flow.keys.path()
        self._digest = quick_digest(name, arguments)
        self._outermost = scope.get() is None
        self._started_at = 0.0

    def run(self, function: Callable[..., Any]) -> Any:
        flow, (args, kwargs) = self._flow, self._arguments
        if (value := self._replay()) is not _NOT_STORED:
            return value
        if self._outermost and flow.should_give_way() and flow.may_leave_at_once:
            flow.halt(Suspended("yielded"))
        with flow.busy(), flow.storing():
            with self._running() as jobs:
                value = function(*args, **kwargs)
            flow.journal.save(self._finished(value), jobs)
        self._job.regain_retries()
        return value

    async def arun(self, function: Callable[..., Any]) -> Any:
        flow, (args, kwargs) = self._flow, self._arguments
        await flow.aload()
        if (value := self._replay()) is not _NOT_STORED:
            return value
        if self._outermost and flow.should_give_way():
            await flow.quiet(math.inf)
            flow.halt(Suspended("yielded"))
        with flow.busy(), flow.storing():
            with self._running() as jobs:
                value = await function(*args, **kwargs)
            await in_thread(functools.partial(flow.journal.save, self._finished(value), jobs))
        self._job.regain_retries()
        return value

    def _replay(self) -> Any:
        flow, journal = self._flow, self._flow.journal
        varies = journal.order.varies(self._name)
        self._key = journal.finder.key_of(self._key, self._path, self._digest, varies=varies)
        record = flow.stored(self._key)
        if record and record.retried and record.path != self._path:
            record = None  # it may have been another call that raised here
        if noted := journal.order.note(self._name, self._digest, record):
            journal.save_later(record := noted)
            self._digest = noted.arguments or ""
        if record and record.result is not None:
            try:
                with handles_of(flow.backend):
                    return self._codec.result.decode(record.result.encode())
            except Unfit as error:
                flow.fail(
                    "StepChanged",
                    f"the stored result of the step {self._name}{error}. Restore its return type,"
                    " or rename the step to have it run again, and retry the job",
                )
        if record and record.error and (raised := decode_exception(record.error)):
            self._note_raised(record)
            raise raised
        flow.begin(self._name)
        return _NOT_STORED

    @contextmanager
    def _running(self) -> Iterator[InsertBatch]:
        flow = self._flow
        self._started_at = flow.now()
        inner = Scope(self._key, current_branch(), self._path)
        try:
            with inner.entered(), flow.host.producer.held() as jobs:
                yield jobs
        except (Defer, GiveUp):
            raise
        except Exception as error:
            record = self._record(error=encode_exception(error))
            self._note_raised(record)
            flow.journal.save_later(record)
            raise

    def _note_raised(self, record: StepRecord) -> None:
        self._flow.raised[self._name].append((digest(self._arguments), record))
        self._flow.keys.note_raised(self._key)

    def _finished(self, value: object) -> StepRecord:
        flow, most = self._flow, self._flow.backend.max_payload
        try:
            with handles_of(flow.backend):
                result = self._codec.result.encode(value)
            if len(result) > most:
                raise Unfit(f" takes {len(result):,} bytes, and the limit is {most:,}")
        except Unfit as error:
            flow.fail("InvalidResult", f"the result of the step {self._name}{error}")
        if earlier := flow.raised.get(self._name):
            # The job's code tried this call until it worked. A retry must not try it once more.
            same = digest(self._arguments)
            while earlier and earlier[-1][0] == same:
                flow.journal.save_later(replace(earlier.pop()[1], attempt=None))
        return self._record(result=result.decode())

    def _record(self, result: str | None = None, error: str | None = None) -> StepRecord:
        run = self._job.attempt, self._started_at, self._flow.now()
        call = self._digest, self._path
        return StepRecord(self._key, self._name, "step", *run, None, result, error, *call)
