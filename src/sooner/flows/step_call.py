"""One call of a step: replayed from the journal, or else run, checked and stored."""

import asyncio
import functools
import inspect
import time
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from sooner.client.context import CurrentJob
from sooner.client.job import handles_of
from sooner.client.producer import InsertBatch
from sooner.client.retries import decide
from sooner.codec.codecs import Unfit
from sooner.codec.secrets import MissingKey
from sooner.codec.values import ATOMS
from sooner.errors import SoonerError
from sooner.flows import transactions
from sooner.flows.definition import Step
from sooner.flows.flow import Flow
from sooner.flows.journal import exceptions, version_2
from sooner.flows.journal.arguments import UsedUp, captured_by, differing
from sooner.flows.order.calls import within
from sooner.store.engines.callers.drivers import Driver
from sooner.store.engines.callers.open_transactions import OnCommit
from sooner.store.flows.entries import Entry
from sooner.support.threads import in_thread


class StepCall:
    def __init__(
        self, step: Step, job: CurrentJob, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._step, self._args, self._kwargs = step, args, kwargs
        self._flow: Flow = job.host.open(job)
        self._given = step.arguments(args, kwargs)
        self._error: BaseException | None = None  # the exception itself, if this run raised it
        self._failures = 0
        self._jobs = InsertBatch([], [])
        old_digest = functools.partial(version_2.step_digest, step.name, args, kwargs)
        self._digests = self._digest(step.keys)
        self._entry: Entry = self._flow.begin(
            "step", step.name, self._digests, step.keys, old_digest
        )

    def make(self) -> Any:
        """Return the step's result, or an awaitable if that is what its function returns."""
        flow, entry, step = self._flow, self._entry, self._step
        awaited_by_0_2 = not entry.number and inspect.iscoroutinefunction(
            inspect.unwrap(step.function)
        )
        if step.is_async or entry.awaitable or awaited_by_0_2:
            return self._await(None)
        if not entry.finished:
            with flow.halt.storing():
                if (work := self._run()) is not None:
                    entry.awaitable = True
                    return self._await(work)
        if not entry.scope:
            flow.take_turn(entry)
        return self._outcome()

    def _run(self) -> Awaitable[Any] | None:
        """Run and store a sync step. If its function returns an awaitable, return that."""
        flow, entry = self._flow, self._entry
        alike = entry.name, entry.arguments, entry.origin
        if any((e.name, e.arguments, e.origin) == alike for e in list(flow.running)):
            self._refuse(
                "is running on two threads with equal arguments, so a resume could not tell whose"
                " result is whose: give each call an argument of its own"
            )
        flow.admit(entry)
        try:
            if flow.writer.behind or (flow.run.killable and not flow.writer.has_journal):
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
                if not entry.scope:  # a cancel ends the step's retries
                    flow.raise_if_cancelled(entry)
            ended = self._ended(value)
            ended.outside = int(flow.run.on_side_thread)
            if connections := self._connections():
                with self._refusing():
                    if transactions.save_within(flow.backend, connections, self._within(ended)):
                        return None
            self._save(ended)
        finally:
            flow.end_step(entry)
            flow.turns.wake()
        return None

    async def _await(self, work: Awaitable[Any] | None) -> Any:
        flow, entry = self._flow, self._entry
        if entry.scope:  # a step nested in another step needs no place in the replay order
            if not entry.finished:
                flow.admit(entry)
                if ended := await self._arun(work):
                    await in_thread(functools.partial(self._save, ended))
            return self._outcome()
        sequencer = flow.sequencer_here(entry)
        with sequencer.watch.calling():
            if not entry.finished:
                try:
                    await sequencer.admit(entry)
                    ended = await self._arun(work)
                except BaseException as error:
                    if inspect.iscoroutine(work):
                        work.close()
                    if entry not in flow.running:  # the step never started
                        flow.abandon(entry, error)
                    sequencer.arrive(entry)
                    raise
                if ended:
                    sequencer.save(entry, ended, self._save)
                else:
                    sequencer.arrive(entry)
                await sequencer.turn(entry, ran=True)
            else:
                await sequencer.turn(entry)
        return self._outcome()

    async def _arun(self, work: Awaitable[Any] | None) -> Entry | None:
        """Run an async step with its retries. Return its outcome, or None if already recorded."""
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
                with within(self._entry):
                    await asyncio.sleep(pause)
            entry.interrupted = task.cancelling() > cancels and not entry.scope
            ended = self._ended(value)
            with within(self._entry), self._refusing(), flow.halt.storing():
                connections, save = self._connections(), self._within(ended)
                if connections and await transactions.asave_within(flow.backend, connections, save):
                    return None
        except asyncio.CancelledError as error:
            if flow.halt.why or entry.scope or task.cancelling() <= cancels:
                raise
            self._error, entry.interrupted = error, True
            flow.undo(error, entry.key)
            flow.finish(entry)
            return None
        return ended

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
        """Record the hashes of all arguments, not just those in key=, as key= may change later."""
        if self._step.keys is not None:
            self._digests = self._digest(None)
        if self._entry.number:
            self._entry.arguments = self._digests

    @contextmanager
    def _trying(self, *, again: bool = True) -> Iterator[None]:
        """Wrap one try of the step, collecting the jobs that it enqueues and its exception."""
        flow, earlier = self._flow, self._jobs
        if again:
            flow.output.places.pop(self._entry.key, None)  # count the step's events from 0 again
        self._error = None
        try:
            with within(self._entry), flow.run.producer.held() as self._jobs:
                if not again:  # keep what a sync wrapper enqueued before returning an awaitable
                    self._jobs.jobs += earlier.jobs
                    self._jobs.handles += earlier.handles
                yield
        except Exception as error:
            self._error, self._jobs = error, InsertBatch([], [])
            flow.undo(error, self._entry.key)

    def _pause_before_retry(self) -> float | None:
        flow = self._flow
        if self._error is None or flow.halt.why:
            return None
        ending, seconds = decide(self._error, self._step.config, self._failures)
        self._failures += 1
        if ending != "failed" or seconds is None:
            return None
        flow.journal.rewind(self._entry)
        return 0.0 if flow.run.fast_forward else seconds

    def _ended(self, value: object) -> Entry:
        """Return a copy of the step's journal entry, with its result or exception filled in."""
        flow, ended = self._flow, replace(self._entry)
        may_change = not ATOMS.issuperset(map(type, self._given.values()))
        if may_change and (changed := differing(self._digests, self._digest(None))):
            self._refuse(
                f"changed its argument {changed[0]!r}, which a resume would leave as it was:"
                " change a copy, and return that"
            )
        ended.finished_at = flow.run.now()
        if isinstance(self._error, Exception):
            ended.error = exceptions.encode(self._error)
        else:
            codec, what = self._step.codec.result, f"the result of the step {ended.name}"
            try:
                with handles_of(flow.backend):
                    ended.result = codec.encode(value, what, flow.backend.max_payload).decode()
            except Unfit as error:
                flow.halt.fail("InvalidResult", str(error))
        with flow.halt.storing():
            flow.writer.count(ended)
        return ended

    def _connections(self) -> list[Any]:
        if self._error:
            return []
        captured = captured_by(self._step.function).values()
        return transactions.connections_of([*self._args, *self._kwargs.values(), *captured])

    def _within(self, ended: Entry) -> transactions.Save:
        def save(driver: Driver | OnCommit) -> None:
            self._flow.writer.save_within(self._entry, ended, self._jobs, driver)
            if not self._flow.cancel.raised:
                self._flow.late_children += self._jobs.jobs

        return save

    def _save(self, ended: Entry) -> None:
        flow = self._flow
        if ended.error and flow.halt.why:  # drop an error after the run ended, so a retry reruns it
            return
        # Only progress resets the job's retries. A call whose key= differs in each attempt, leaving
        # stored calls unused, must not count, or its job would retry for ever.
        advances = not (ended.error or ended.scope or flow.journal.has_left_over(ended.name))
        try:
            missed = flow.writer.save(self._entry, ended, self._jobs, advances=advances)
        except SoonerError as refusal:  # a refused enqueue becomes the step's own exception
            if not self._jobs.jobs:
                raise
            self._error, self._jobs = refusal, InsertBatch([], [])
            self._save(self._ended(None))
            return
        if ended.error:
            flow.reactions.stored(self._entry)
        flow.has_stored_step |= not ended.scope
        if advances:
            flow.advance()
        if missed and not flow.cancel.raised:  # the children of a clean-up are meant to run
            flow.writer.cancel_missed(self._jobs.jobs)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except transactions.Uncommitted as error:
            self._refuse(str(error))

    def _refuse(self, why: str) -> None:
        self._flow.halt.fail("InvalidStep", f"the step {self._step.name} {why}")

    def _outcome(self) -> Any:
        """Return the step's result, decoded from JSON as on a resume, or raise its exception."""
        flow, entry = self._flow, self._entry
        if entry.result is None:
            error, self._error = self._error, None
            raise flow.raising(entry, error)
        if entry.interrupted:
            flow.reactions.saw(entry)
        try:
            with handles_of(flow.backend):
                return self._step.codec.result.decode(entry.result.encode())
        except MissingKey as missing:
            flow.halt.lacks_key(missing)
        except Unfit as error:
            flow.halt.changed(
                entry,
                f"has a stored result that{error}. Restore its return type, or rename the step to"
                " have it run again, and retry the job",
            )
