"""`@sooner.step`: a function whose result is stored with the job that calls it."""

import asyncio
import functools
import inspect
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack, overload

from sooner.client import checks
from sooner.client.codec import Codec, Unfit
from sooner.client.context import CurrentJob
from sooner.client.control_flow import GiveUp
from sooner.client.job import handles_of, running
from sooner.client.options import RetryOn, TaskConfig
from sooner.client.producer import InsertBatch
from sooner.client.retries import decide
from sooner.client.task import Task, name_of
from sooner.client.threads import in_thread
from sooner.errors import InvalidArguments, InvalidInput, SoonerError
from sooner.flows import exceptions, transactions, version_2
from sooner.flows.arguments import Digests, UsedUp, captured_by, differing
from sooner.flows.branches import current_step, origin
from sooner.flows.flow import Flow
from sooner.store.engines.drivers import Driver
from sooner.store.flows.entries import Entry

P = ParamSpec("P")
R = TypeVar("R")

Cancelled = asyncio.CancelledError  # in a sync flow too, so that one `except` serves both

# In the environment of a process that runs jobs, and so of the processes that they start.
_RUNS_JOBS = "SOONER_RUNS_JOBS"


class StepOptions(TypedDict, total=False):
    name: str | None  # by default `module.function`
    key: Iterable[str] | None  # the parameters that tell its calls apart; by default, all
    retries: int  # before the flow sees its exception
    backoff: checks.Seconds
    retry_on: RetryOn | None


class NoJournal(SoonerError, GiveUp):
    """A job has called a step where nothing would store it."""



@overload
def step(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def step(**options: Unpack[StepOptions]) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def step(function: Callable[..., Any] | None = None, /, **options: Unpack[StepOptions]) -> Any:
    """Store the function's result with the job that calls it, so that it is not run again.

    Outside a job it is a plain function. Give `name` its old name if you rename or move it.
    """
    if function is None:
        return functools.partial(step, **options)
    if not callable(function):
        raise InvalidInput(f"@step takes a function, got {function!r:.60}: use @step(name=...)")
    made = Step(function, options)

    # Not `async def`: a call takes its place as it is made, and not when it is first awaited.
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        job = running.get(None)
        if job is not None and not job.host.forked:
            return make_call(made, args, kwargs)
        if job is not None or _RUNS_JOBS in os.environ:
            raise NoJournal(
                f"the step {made.name} was called on a thread or in a process that has no job's"
                " journal, so a resume would run it again: use asyncio.to_thread, or"
                " contextvars.copy_context().run, or put the whole pool inside one step"
            )
        return function(*args, **kwargs)

    mark = getattr(inspect, "markcoroutinefunction", None)  # from Python 3.12
    return mark(call) if made.is_async and mark else call


def make_call(step: "Step", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _Call(step, running.get(), args, kwargs).make()


@contextmanager
def refuse_strays() -> Iterator[None]:
    """While jobs run, a step that is called with no current job has strayed from one of them."""
    outermost, os.environ[_RUNS_JOBS] = _RUNS_JOBS not in os.environ, "1"
    try:
        yield
    finally:
        if outermost:
            os.environ.pop(_RUNS_JOBS, None)


class Step:
    def __init__(self, function: Callable[..., Any], options: StepOptions) -> None:
        given: dict[str, Any] = dict(options)
        name, key = given.pop("name", None), given.pop("key", None)
        self.name = name_of(function, in_class=True) if name is None else checks.name(name, "name")
        if unknown := given.keys() - StepOptions.__annotations__.keys():
            choices = ", ".join(StepOptions.__annotations__)
            raise InvalidInput(f"a step has no option {unknown.pop()!r}: choose from {choices}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput(f"the step {self.name} is a generator, which cannot be stored")
        self.function = function
        self.is_async = inspect.iscoroutinefunction(function)
        self.config = TaskConfig.of({"retries": 0} | given)  # type: ignore[arg-type]
        self.codec = self.binder = Codec(function, self.name)
        captured = captured_by(function)
        self.keys = None if key is None else self._checked(key, captured)
        # What a flow's own closure captures is read at each call. Any other step's captured values
        # are like globals, which may be caches and counters, so they count as they first were.
        self.captures = bool(captured) and running.get(None) is not None
        self.constants = {} if self.captures else _as_they_are(self.name, captured)

    @staticmethod
    def of_task(task: Task[..., Any], enqueue: Callable[..., Any]) -> "Step":
        """Make a step that has a task's name and parameters, and returns the handle of its job."""
        made = copy(_enqueuing())
        made.name, made.function, made.binder = task.name, enqueue, task.codec
        made.is_async = inspect.iscoroutinefunction(enqueue)
        return made

    def _checked(self, key: Iterable[str], captured: Iterable[str]) -> tuple[str, ...]:
        names = [key] if isinstance(key, str) else list(key) if isinstance(key, Iterable) else [key]
        known = [*self.codec.signature.parameters, *captured]
        for name in names:
            if name not in known:
                raise InvalidInput(
                    f"key= takes names of parameters, and the step {self.name} has no {name!r:.60}"
                )
        return tuple(sorted(names))

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, object]:
        try:
            given = self.binder.by_name(args, kwargs)
        except InvalidArguments:  # a decorator may supply the rest; or else the call will say so
            given = {str(at): value for at, value in enumerate(args)} | kwargs
        return captured_by(self.function) | given if self.captures else given


@functools.cache
def _enqueuing() -> Step:
    return Step(lambda: None, {"name": "call"})


def _as_they_are(step: str, captured: dict[str, object]) -> dict[str, object]:
    constants: dict[str, object] = {}
    for name, value in captured.items():
        try:
            constants[name] = Digests().of(step, {name: value})
        except UsedUp:
            constants[name] = None
    return constants


class _Call:
    def __init__(
        self, step: Step, job: CurrentJob, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._step, self._args, self._kwargs = step, args, kwargs
        self._flow: Flow = job.host.open(job)
        self._given = step.arguments(args, kwargs)
        self._error: BaseException | None = None  # as it was raised, in this run
        self._failures = 0
        self._jobs = InsertBatch([], [])
        old_digest = functools.partial(version_2.step_digest, step.name, args, kwargs)
        self._digests = self._digest(step.keys)
        self._entry = self._flow.begin("step", step.name, self._digests, step.keys, old_digest)

    def make(self) -> Any:
        """Whether it is async is known from what the function returns, or once returned."""
        flow, entry, step = self._flow, self._entry, self._step
        awaited_by_0_2 = not entry.number and inspect.iscoroutinefunction(
            inspect.unwrap(step.function)
        )
        if step.is_async or entry.awaitable or awaited_by_0_2:
            return self._await(None)
        if not entry.finished:
            with flow.storing():
                if (work := self._run()) is not None:
                    entry.awaitable = True
                    return self._await(work)
        if not entry.scope:
            flow.take_turn(entry)
        return self._outcome()

    def _run(self) -> Awaitable[Any] | None:
        flow, entry = self._flow, self._entry
        self._refuse_twin()
        self._start() if entry.scope else flow.admit(entry)
        try:
            if flow.writer.behind:
                flow.writer.flush()
            self._note_arguments()
            while True:
                value = None
                with self._trying():
                    value = self._step.function(*self._args, **self._kwargs)
                if inspect.isawaitable(value):
                    return value
                if (pause := self._pause_before_retry()) is None:
                    break
                time.sleep(pause)
            ended = self._ended(value)
            ended.outside = int(flow.is_on_side_thread)
            with self._refusing():
                connections, save = self._connections(), self._within(ended)
                if not (connections and transactions.save_within(flow.backend, connections, save)):
                    self._save(ended)
        finally:
            flow.end_step(entry)
        return None

    async def _await(self, work: Awaitable[Any] | None) -> Any:
        flow, entry = self._flow, self._entry
        if entry.scope:  # its outer step is all that the flow sees
            if not entry.finished:
                self._start()
                if ended := await self._arun(work):
                    await in_thread(functools.partial(self._save, ended))
            return self._outcome()
        sequencer = flow.sequencer_here(f"the step {entry.name}")
        with sequencer.calling():
            if not entry.finished:
                try:
                    await sequencer.admit(entry)
                    ended = await self._arun(work)
                except BaseException as error:
                    if inspect.iscoroutine(work):
                        work.close()
                    if entry not in flow.running and not flow.halted:  # it never started
                        flow.reactions.saw(entry, error)
                    sequencer.arrive(entry)
                    raise
                if ended:
                    sequencer.save(entry, functools.partial(self._save, ended))
                else:
                    sequencer.arrive(entry)
                await sequencer.turn(entry, ran=True)
            else:
                await sequencer.turn(entry)
        return self._outcome()

    async def _arun(self, work: Awaitable[Any] | None) -> Entry | None:
        """Run the step, and return its ending if that has yet to be stored."""
        flow, entry, task = self._flow, self._entry, asyncio.current_task()
        assert task
        if work is None:
            self._note_arguments()
        cancels, entry.interrupted = task.cancelling(), False
        try:
            while True:
                value = None
                with self._trying(again=work is None):
                    value = await (work or self._step.function(*self._args, **self._kwargs))
                work, pause = None, self._pause_before_retry()
                if pause is None or task.cancelling() > cancels:
                    break
                with self._inside():
                    await asyncio.sleep(pause)
            entry.interrupted = task.cancelling() > cancels and not entry.scope
            ended = self._ended(value)
            with self._inside(), self._refusing(), flow.storing():
                connections, save = self._connections(), self._within(ended)
                if connections and await transactions.asave_within(flow.backend, connections, save):
                    return None
        except asyncio.CancelledError as error:
            if flow.halted or entry.scope or task.cancelling() <= cancels:
                raise
            self._error, entry.interrupted = error, True
            flow.undo(flow.reactions.to_undo(error, entry.key))
            flow.finish(entry, None, 0)
            return None
        return ended

    def _start(self) -> None:
        """Start a step within a step, which is neither ordered nor held to the stored calls."""
        self._entry.attempt, self._entry.started_at = self._flow.job.attempt, self._flow.now()

    def _refuse_twin(self) -> None:
        entry = self._entry
        alike = entry.name, entry.arguments, entry.origin
        if any((e.name, e.arguments, e.origin) == alike for e in list(self._flow.running)):
            self._refuse(
                "is running on two threads with equal arguments, so a resume could not tell whose"
                " result is whose: give each call an argument of its own"
            )

    def _digest(self, names: Iterable[str] | None) -> str:
        step, given = self._step, self._given
        if step.constants:
            given = step.constants | given
        if names is not None:
            given = {name: given[name] for name in names if name in given}
        try:
            return self._flow.digests.of(step.name, given)
        except UsedUp:
            self._refuse("was given an iterator, which a resume would not use up: pass a list")
            raise

    def _note_arguments(self) -> None:
        if self._step.keys is not None:
            self._digests = self._digest(None)
        if self._entry.number:
            self._entry.arguments = self._digests

    @contextmanager
    def _inside(self) -> Iterator[None]:
        outer, before = current_step.set(self._entry), origin.set(self._entry.key)
        try:
            yield
        finally:
            origin.reset(before)
            current_step.reset(outer)

    @contextmanager
    def _trying(self, *, again: bool = True) -> Iterator[None]:
        """Run the function once, holding back the jobs that it enqueues and its exception."""
        flow, earlier = self._flow, self._jobs
        if again:
            flow.emitter.begin_again(self._entry)
        self._error = None
        try:
            with self._inside(), flow.host.producer.held() as self._jobs:
                if not again:  # a wrapper has run, and what it returned is now awaited
                    self._jobs.jobs += earlier.jobs
                    self._jobs.handles += earlier.handles
                yield
        except Exception as error:
            self._error, self._jobs = error, InsertBatch([], [])
            flow.undo(flow.reactions.to_undo(error, self._entry.key))

    def _pause_before_retry(self) -> float | None:
        flow = self._flow
        if self._error is None or flow.halted or flow.cancel_is_due:
            return None
        ending, seconds = decide(self._error, self._step.config, self._failures)
        self._failures += 1
        if ending != "failed" or seconds is None:
            return None
        flow.journal.rewind(self._entry.key)
        return 0.0 if flow.host.fast_forward else seconds

    def _ended(self, value: object) -> Entry:
        flow, ended = self._flow, copy(self._entry)
        if changed := differing(self._digests, self._digest(None)):
            self._refuse(
                f"changed its argument {changed[0]!r}, which a resume would leave as it was:"
                " change a copy, and return that"
            )
        ended.finished_at = flow.now()
        if isinstance(self._error, Exception):
            ended.error = exceptions.encode(self._error)
        else:
            most, codec = flow.backend.max_payload, self._step.codec.result
            try:
                with handles_of(flow.backend):
                    if len(result := codec.encode(value)) > most:
                        raise Unfit(f" takes {len(result):,} bytes, and the limit is {most:,}")
            except Unfit as error:
                flow.fail("InvalidResult", f"the result of the step {ended.name}{error}")
            ended.result = result.decode()
        with flow.storing():
            flow.writer.count(ended)
        return ended

    def _connections(self) -> list[Any]:
        if self._error:
            return []
        captured = () if self._step.captures else captured_by(self._step.function).values()
        return transactions.connections_of([*self._given.values(), *captured])

    def _within(self, ended: Entry) -> Callable[[Driver | None], None]:
        return functools.partial(self._flow.writer.save_within, self._entry, ended, self._jobs)

    def _save(self, ended: Entry) -> None:
        flow = self._flow
        if ended.error and flow.halted:  # the flow will never see it
            return
        # A step that gets a new key in each attempt must not win its job retries for ever.
        advances = not (ended.error or ended.scope or flow.journal.has_left_over(ended.name))
        try:
            flow.writer.save(self._entry, ended, self._jobs, advances=advances)
        except SoonerError as refusal:
            if not self._jobs.jobs:
                raise
            self._error, self._jobs = refusal, InsertBatch([], [])
            return self._save(self._ended(None))
        if ended.error:
            flow.reactions.stored(self._entry)
        if not ended.scope:
            flow.stored_step(advances=advances)
        if not flow.is_cleaning_up:
            flow.writer.cancel_if_cancelled(self._jobs)
        return None

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except transactions.Uncommitted as error:
            self._refuse(str(error))

    def _refuse(self, why: str) -> None:
        self._flow.fail("InvalidStep", f"the step {self._step.name} {why}")

    def _outcome(self) -> Any:
        """Even on the first run a result is decoded, so that it is exactly what a resume gets."""
        flow, entry = self._flow, self._entry
        if entry.result is None:
            error, self._error = self._error, None
            raise flow.raising(entry, error)
        if entry.interrupted:
            flow.reactions.saw(entry)
        try:
            with handles_of(flow.backend):
                return self._step.codec.result.decode(entry.result.encode())
        except Unfit as error:
            flow.changed(
                entry,
                f"has a stored result that{error}. Restore its return type, or rename the step to"
                " have it run again, and retry the job",
            )
