"""One call of a batched task. The executor sees one attempt, and middleware one for each job."""

import asyncio
import inspect
import logging
from collections.abc import Coroutine
from contextlib import AsyncExitStack, ExitStack
from time import monotonic
from typing import Any, NoReturn

from msgspec.structs import replace

from sooner.client.context import CurrentJob
from sooner.client.control_flow import Defer, GiveUp, Retry, unwrapped
from sooner.client.job import running
from sooner.client.task import Task
from sooner.core.attempts import Claim, Failure, Outcome, StopReason
from sooner.core.kinds import Kind
from sooner.errors import SoonerError
from sooner.flows.host import Host
from sooner.flows.run import Runner
from sooner.worker.child import middleware
from sooner.worker.child.attempt import Attempt, InvalidResult, run_on

log = logging.getLogger("sooner.jobs")


class NotInBatch(SoonerError, GiveUp):
    """A batched task has used what belongs to a single job."""


class _NoJournal(Host):
    def stop(self, job: CurrentJob) -> None:
        pass

    def open(self, job: CurrentJob) -> NoReturn:
        raise NotInBatch(
            f"{job.task} is batched, so it cannot run steps, wait, emit or report progress:"
            " do that in a flow that calls it"
        )


class Item(Attempt):
    """One job of the call."""

    error: BaseException | None = None  # What this job ends with, if not with its result.
    shared = False  # The error is the call's, and this job may not be to blame for it.
    stack: ExitStack | AsyncExitStack | None = None

    def outcome(self) -> Outcome:
        try:
            return self.failed(self.error) if self.error else self._succeeded(self.job.result)
        except InvalidResult as error:
            self.error = error
            return self.failed(error)

    def _announce(self, error: BaseException | None) -> None:
        super()._announce(error)
        if self.shared and self.job.outcome == "failed":
            self.job.outcome = "retry"


class BatchAttempt(Attempt):
    """Its outcome is the call's, and holds those of the jobs that ended in their own way."""

    def __init__(
        self,
        task: Task[..., Any],
        kind: Kind,
        claim: Claim,
        predicted: float | None,
        offset: float,
        runner: Runner | None = None,
    ) -> None:
        super().__init__(task, kind, claim, predicted, offset)
        assert claim.batch
        self._alone = len(claim.batch.called) == 1 and not claim.batch.waiting
        self.items = [Item(task, *job, predicted, offset) for job in claim.batch.called]
        jobs = [item.job for item in self.items]
        # Jobs that the call enqueues inherit only the tenant and metadata that all its jobs share.
        call, tenants = self.job, {job.kind.tenant for job in jobs}
        call.kind = kind._replace(tenant=tenants.pop() if len(tenants) == 1 else "")
        call.meta = {k: v for k, v in call.meta.items() if all(j.meta.get(k) == v for j in jobs)}
        for job in (call, *jobs):
            job.batch, job.host = jobs, _NoJournal(task.producer, job.host.claim, 0, offset)

    def run(self, loop: asyncio.AbstractEventLoop | None = None) -> Outcome:
        try:
            self._run(loop).send(None)  # For a sync task it awaits nothing, so it needs no loop.
        except StopIteration as end:
            outcome: Outcome = end.value
        return outcome

    def arun(self) -> Coroutine[Any, Any, Outcome]:
        return self._run(None)

    def stop(self, reason: StopReason) -> None:
        super().stop(reason)
        for item in self.items:
            item.stop(reason)

    async def _run(self, loop: asyncio.AbstractEventLoop | None) -> Outcome:
        self._start, items, values = monotonic(), [], []
        for item in self.items:
            try:
                args, kwargs = item._begin(None)
                if item.job.backend.hooks.middleware and self.task.is_async:
                    item.stack = await middleware.aenter(item.job, item._announce)
                elif item.job.backend.hooks.middleware:
                    item.stack = middleware.enter(item.job, item._announce, loop)
                items.append(item)
                values += [*args, *kwargs.values()]
            except BaseException as error:
                item.error = error
        running.set(self.job)
        failed: list[Item] = []
        try:
            for item, result in zip(items, await self._call(values, loop), strict=True):
                if isinstance(result, BaseException):
                    item.error = result
                else:
                    item.job.result = result
        except BaseException as error:
            failed = items or self.items
            for item in failed:
                item.error, item.shared = error, not (self._alone or _is_for_all(error))
        for item in reversed(self.items):
            item.error = await self._leave(item)
        # Middleware may have replaced the call's error. It is the call's all the same.
        cause = failed[0].error if failed else None
        outcome = self.failed(cause) if cause else self._succeeded(None)
        if outcome.error and len({item.job.tenant for item in self.items}) > 1:
            failure = Failure.from_json(outcome.error)  # None of its jobs will store the text.
            log.warning("a call of %s for several tenants failed: %s", self.task.name, failure)
        outcome.for_all = cause is not None and _is_for_all(cause)
        times = {"started_at": outcome.started_at, "finished_at": outcome.finished_at}
        with_call = set(failed if cause else ())
        own = [item for item in self.items if item not in with_call]
        outcome.jobs = [replace(item.outcome(), **times) for item in own]
        return outcome

    async def _call(self, values: list[Any], loop: asyncio.AbstractEventLoop | None) -> Any:
        if self.stop_reason:  # The stop was raised in a job's middleware.
            raise asyncio.CancelledError
        count = len(values)  # The task may change the list.
        results = self.task.function(values) if values else []
        if inspect.iscoroutine(results):
            results = await results if self.task.is_async else run_on(loop, results)
        if results is None and self.task.codec.result.type in (Any, type(None)):
            return [None] * count
        length = len(results) if isinstance(results, list | tuple) else None
        if length != count:
            got = f"a {type(results).__name__}" if length is None else f"{length} result(s)"
            raise InvalidResult(
                f"{self.task.name} was given {count} item(s) and returned {got}: return a list"
                " with a result or an exception for each item, in their order"
            )
        return results

    async def _leave(self, item: Item) -> BaseException | None:
        """Run the rest of a job's middleware, and return the error that the job ends with."""
        error = item.error
        exc_info = (type(error), error, error.__traceback__) if error else (None, None, None)
        running.set(item.job)
        try:
            if isinstance(item.stack, AsyncExitStack):
                await item.stack.__aexit__(*exc_info)
            elif item.stack:
                item.stack.__exit__(*exc_info)
        except BaseException as raised:
            return raised
        return error


def _is_for_all(error: BaseException) -> bool:
    return isinstance(unwrapped(error), Defer | Retry | InvalidResult)
